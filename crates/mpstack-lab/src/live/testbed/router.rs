//! The router's firewall: source filtering, NAT and black holes.

use std::fmt::Write;

use anyhow::{Context, Result};

use super::Namespace;
use super::addresses::{Family, public_ip, router_port, uplink_subnet};

/// Like a provider, the router drops what leaves by an uplink with another uplink's address.
pub(super) fn install(router: &Namespace, paths: usize, nat: bool) -> Result<()> {
    let mut sources = String::new();
    for path in 0..paths {
        let port = router_port(path);
        let [v4, v6] = Family::ALL.map(|family| uplink_subnet(path, family));
        let drop = "counter name wrong_source drop";
        writeln!(sources, "iifname {port} ip saddr != {v4} {drop}")?;
        writeln!(
            sources,
            "iifname {port} ip6 saddr != {v6} ip6 daddr != {{ ff00::/8, fe80::/10 }} ip6 saddr != fe80::/10 {drop}"
        )?;
    }
    router.nft(&format!(
        "table inet router {{
            counter wrong_source {{ }}
            set cut {{ type ifname; }}
            chain sources {{
                type filter hook prerouting priority -400;
                {sources}
            }}
            chain black_holes {{
                type filter hook forward priority 0;
                iifname @cut drop
                oifname @cut drop
            }}
        }}"
    ))?;
    if nat {
        for path in 0..paths {
            install_nat(router, path, 0)?;
        }
        // Without an entry, as after a change of mapping, a packet would skip NAT.
        router.nft("add rule inet router black_holes ct state invalid drop")?;
    }
    Ok(())
}

/// Gives a path its `generation`th public address. Each generation has a conntrack zone of its
/// own, which makes the router forget every earlier mapping of that path.
pub(super) fn install_nat(router: &Namespace, path: usize, generation: u8) -> Result<()> {
    let port = router_port(path);
    let [v4, v6] = Family::ALL.map(|family| public_ip(path, family, generation));
    let zone = (path + 1) * 256 + usize::from(generation);
    router.nft(&format!(
        "add table inet nat_{port}
        delete table inet nat_{port}
        table inet nat_{port} {{
            chain zone {{
                type filter hook prerouting priority raw;
                iifname {port} ct zone set {zone}
                ip daddr {v4} ct zone set {zone}
                ip6 daddr {v6} ct zone set {zone}
            }}
            chain translate {{
                type nat hook postrouting priority srcnat;
                iifname {port} meta nfproto ipv4 snat ip to {v4}
                iifname {port} meta nfproto ipv6 snat ip6 to {v6}
            }}
        }}"
    ))
}

pub(super) fn set_cut(router: &Namespace, path: usize, cut: bool) -> Result<()> {
    let element = format!("element inet router cut {{ \"{}\" }}", router_port(path));
    if cut {
        router.nft(&format!("add {element}"))
    } else {
        router.nft(&format!("add {element}\ndelete {element}"))
    }
}

pub(super) fn wrong_source_packets(router: &Namespace) -> Result<u64> {
    let listing = router.run("nft list counter inet router wrong_source")?;
    let mut words = listing
        .split_whitespace()
        .skip_while(|&word| word != "packets");
    Ok(words.nth(1).context("nft listed no counter")?.parse()?)
}
