//! What users write: the daemon's config and key files, `--path`, scenarios and traces. And what the
//! host keeps or answers: the history, DHCP leases, netlink replies and `nft` listings.

#![no_main]

use std::{path::Path, time::Duration};

use libfuzzer_sys::fuzz_target;
use mpstack_lab::scenario::Scenario;
use mpstack_sim::{Link, LinkConfig, Trace};
use mpstackd::parsers::{self, Key};

fuzz_target!(|input: &[u8]| {
    _ = parsers::config(input);
    _ = Key::parse(input);
    _ = parsers::Invitation::parse(input);
    _ = parsers::history(input);
    parsers::leases(input);
    mpstack_tun::parsers::netlink(input);
    let Ok(text) = str::from_utf8(input) else {
        return;
    };
    mpstack_tun::parsers::nft_chains(text);
    _ = text.parse::<mpstack_tun::PathSpec>();
    if let Ok(trace) = text.parse::<Trace>() {
        carries_a_packet(LinkConfig::from_trace(trace, Duration::from_secs(1)));
    }
    // Naming a trace would make the parser open a file of the fuzzer's choice. A key can be spelt
    // with escapes.
    if !text.contains("trace")
        && !text.contains('\\')
        && let Ok(scenario) = Scenario::parse(text, Path::new("fuzz.toml"))
    {
        for path in &scenario.paths {
            carries_a_packet(path.downlink(Duration::ZERO).loss(0.0));
        }
    }
});

fn carries_a_packet(config: LinkConfig) {
    let mut link = Link::new(config, 0);
    assert!(link.send(Duration::ZERO, (), 1500));
    while link.receive(link.next_wake().unwrap()).is_none() {}
}
