//! Paths whose MTU shrinks under an open connection.

use anyhow::{Context, Result, ensure};
use mpstack_lab::live::testbed::{Family, Namespace, Testbed, live_test};

use crate::support::*;

#[derive(Clone, Copy, Debug)]
enum Narrowing {
    Uplink,
    ServerInterface,
    RouterWithIcmp,
    RouterInSilence,
}

impl Narrowing {
    /// Narrows the first path, in both directions.
    fn apply(self, bed: &Testbed, mtu: u16) -> Result<()> {
        let router = bed.router();
        let set = |host: &Namespace, link| host.ip(&format!("link set {link} mtu {mtu}"));
        match self {
            Self::Uplink => return set(router, "port1").and(set(bed.client(), "wan1")),
            Self::ServerInterface => return set(router, "servers").and(set(bed.server(), "eth0")),
            Self::RouterWithIcmp => {}
            Self::RouterInSilence => router.nft(
                "add chain inet router icmp_out { type filter hook output priority 0; }
                add rule inet router icmp_out icmp type destination-unreachable drop
                add rule inet router icmp_out icmpv6 type packet-too-big drop",
            )?,
        }
        set(router, "port1")?;
        // A device's MTU binds only what it sends, so this covers the way up.
        let via = format!("dev servers mtu lock {mtu} table 9");
        router.ip(&format!(
            "route add 10.9.0.0/24 {via}\nroute add fd00:9::/64 {via}"
        ))?;
        router.run("ip -4 rule add iif port1 table 9")?;
        router.run("ip -6 rule add iif port1 table 9").map(drop)
    }
}

/// Counts the packets of nearly `mtu` bytes that reach `host` by `link`.
fn count_full_packets(host: &Namespace, link: &str, mtu: u16) -> Result<()> {
    host.nft(&format!(
        "table inet sizes {{
            counter full {{ }}
            chain arriving {{
                type filter hook prerouting priority -500;
                iifname {link} meta length {}-{mtu} counter name full
            }}
        }}",
        mtu - 40
    ))
}

fn full_packets(host: &Namespace) -> Result<u64> {
    let listing = host.run("nft list counter inet sizes full")?;
    let (_, rest) = listing.split_once("packets ").context("no counter")?;
    Ok(rest.split(' ').next().unwrap_or_default().parse()?)
}

fn carries_full_packets(places: &[Narrowing], mtu: u16) -> Result<()> {
    let cases = product(places, product(CARRIERS, Family::ALL));
    for_each(cases, |(place, (pairing, family))| {
        let setup = Setup {
            family,
            ..Setup::behind_nat(pairing)
        };
        setup.start()?.check(|rig| {
            let (_web, mut http) = (rig.serve()?, rig.http()?);
            rig.transfer_on_all(&mut http)?;
            place.apply(&rig.bed, mtu)?;
            let ends = [(rig.bed.client(), "wan1"), (rig.bed.router(), "port1")];
            for (host, link) in ends {
                count_full_packets(host, link, mtu)?;
            }
            // The first round may count what was already on its way.
            rig.transfer_on_all(&mut http)?;
            rig.transfer_on_all(&mut http)?;
            for (host, link) in ends {
                let count = full_packets(host)?;
                ensure!(count > 100, "{count} full packets came by {link}");
            }
            Ok(())
        })
    })
}

/// Without the error, the search for a black hole would settle on 1,280 bytes.
#[test]
fn a_reported_mtu_is_used_in_full() {
    use Narrowing::*;
    live_test(|| carries_full_packets(&[Uplink, ServerInterface, RouterWithIcmp], 1400));
}

#[test]
fn the_smallest_mtu_of_ipv6_is_found_without_icmp() {
    live_test(|| carries_full_packets(&[Narrowing::RouterInSilence], 1280));
}
