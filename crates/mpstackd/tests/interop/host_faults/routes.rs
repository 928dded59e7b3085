//! Hosts whose routes, rules and addresses are not as DHCP leaves them.

use anyhow::{Result, ensure};
use mpstack_lab::live::http::HttpClient;
use mpstack_lab::live::testbed::{Family, Testbed, Transport, client_ip, live_test};

use super::{apply_fix, doctor, expect_words, wait_for_state};
use crate::support::*;

#[test]
fn a_named_link_is_used_by_its_policy_table() {
    live_test(|| {
        for_each(product(CARRIERS, Family::ALL), |(pairing, family)| {
            let paths = "--path wan1 --path wan2";
            let setup = Setup {
                family,
                client_flags: paths.into(),
                ..Setup::new(pairing)
            };
            let move_routes = |bed: &Testbed| {
                bed.client().ip("route delete default via 10.1.2.1
                    route delete default via fd00:1:2::1
                    route add default via 10.1.2.1 table 200
                    route add default via fd00:1:2::1 table 200")
            };
            setup.start_after(move_routes)?.check(|rig| {
                let (_web, mut http, client) = (rig.serve()?, rig.http()?, rig.bed.client());
                // The kernel's sockets also need a rule, in each family.
                for family in Family::ALL.into_iter().filter(|_| pairing == OVER_UDP) {
                    let (_, report) = doctor(client, &format!("--carrier udp {paths}"))?;
                    expect_words(&report, &["table 200", &client_ip(1, family).to_string()])?;
                    apply_fix(client, &report)?;
                }
                rig.transfer_on_all(&mut http)?;
                wait_for_state(rig, "wan2", "up")?;
                rig.expect_no_protocol_errors()
            })
        })
    });
}

#[test]
fn our_rules_overtake_a_vpn_once_and_go_back_after_it() {
    live_test(|| {
        for_each(product(CARRIERS, Family::ALL), |(pairing, family)| {
            let setup = Setup {
                family,
                ..Setup::new(pairing)
            };
            setup.start()?.check(|rig| {
                let (_web, mut http, client) = (rig.serve()?, rig.http()?, rig.bed.client());
                let ip = if family == Family::V4 {
                    "ip -4"
                } else {
                    "ip -6"
                };
                let rules = || client.run(&format!("{ip} rule"));
                let before = rules()?;
                client.ip("link add wg0 up type veth peer name void\nlink set void up")?;
                client.run(&format!("{ip} route add default dev wg0 table 51820"))?;
                // As wg-quick does: without a priority, so each lands ahead of all others.
                let vpn = [
                    "not fwmark 51820 table 51820",
                    "table main suppress_prefixlength 0",
                ];
                for rule in vpn {
                    client.run(&format!("{ip} rule add {rule}"))?;
                }
                rig.transfer_on_all(&mut http)?;
                let settled = rules()?;
                rig.transfer_on_all(&mut rig.http()?)?;
                ensure!(rules()? == settled, "the rules keep moving");
                let route = client.run(&format!("ip route get {}", rig.public_address().ip()))?;
                ensure!(route.contains("wg0"), "the host's own traffic left the VPN");

                for rule in vpn {
                    client.run(&format!("{ip} rule delete {rule}"))?;
                }
                eventually("our rules to go back", || Ok(rules()? == before))
            })
        })
    });
}

#[test]
fn a_rule_that_cannot_be_overtaken_is_named() {
    live_test(|| {
        Setup::new(TO_LINUX).start()?.check(|rig| {
            rig.bed.client().ip("rule add priority 5 prohibit")?;
            let path = wait_for_state(rig, "wan2", "blocked")?;
            expect_words(&path.to_string(), &["routing rule"])?;
            rig.bed.client().ip("rule delete priority 5")?;
            wait_for_state(rig, "wan2", "up").map(drop)
        })
    });
}

#[test]
fn strict_rp_filter_is_named_on_udp_and_its_fix_works() {
    live_test(|| {
        let strict = |bed: &Testbed| {
            bed.client()
                .set_sysctl("net.ipv4.conf.all.rp_filter", "1")?;
            bed.client().set_sysctl("net.ipv4.conf.wan2.rp_filter", "1")
        };
        Setup::new(OVER_UDP).start_after(strict)?.check(|rig| {
            let (_web, mut http) = (rig.serve()?, rig.http()?);
            http.get(1000)?;
            let path = wait_for_state(rig, "wan2", "blocked")?;
            expect_words(&path.to_string(), &["rp_filter", "loose"])?;
            wait_for_state(rig, "wan1", "up")?;

            let (_, report) = doctor(rig.bed.client(), "--carrier udp")?;
            expect_words(&report, &["rp_filter", "loose"])?;
            apply_fix(rig.bed.client(), &report)?;
            rig.transfer_on_all(&mut http)?;
            wait_for_state(rig, "wan2", "up").map(drop)
        })
    });
}

#[test]
fn a_second_gateway_is_used_on_tun_and_named_on_udp() {
    live_test(|| {
        for_each(CARRIERS, |pairing| {
            let add_modem = |bed: &Testbed| {
                bed.router()
                    .set_sysctl("net.ipv4.conf.all.arp_ignore", "1")?;
                bed.router()
                    .set_sysctl("net.ipv4.conf.all.rp_filter", "0")?;
                bed.router()
                    .ip("link add link port1 name modem up type macvlan
                    address add 10.1.1.254/32 dev modem")?;
                bed.router()
                    .set_sysctl("net.ipv4.conf.modem.rp_filter", "0")?;
                bed.client()
                    .ip("route add default via 10.1.1.254 metric 150")
            };
            let setup = Setup {
                client_flags: "--path wan1 --scheduler roundrobin".into(),
                ..Setup::new(pairing)
            };
            setup.start_after(add_modem)?.check(|rig| {
                let (_web, mut http) = (rig.serve()?, rig.http()?);
                let name = "wan1 via 10.1.1.254";
                if pairing == OVER_UDP {
                    expect_words(
                        &wait_for_state(rig, name, "blocked")?.to_string(),
                        &["macvlan"],
                    )?;
                    let (_, report) = doctor(rig.bed.client(), "--carrier udp")?;
                    return expect_words(&report, &[name, "macvlan"]);
                }
                eventually("data through the second gateway", || {
                    http.post(500_000)?;
                    Ok(rig.bed.router().interface_bytes("modem")?.received > 200_000)
                })?;
                wait_for_state(rig, name, "up").map(drop)
            })
        })
    });
}

/// The router drops every source outside the link's own prefix.
#[test]
fn an_address_that_would_not_be_answered_is_not_sent_from() {
    live_test(|| {
        let cases = [
            (
                Family::V6,
                "address add fd00:dead::2/64 dev wan2 nodad preferred_lft 0",
            ),
            // A global address does not match the server's unique local one.
            (Family::V6, "address add 2001:db8:2::2/64 dev wan2 nodad"),
            // The kernel would borrow the other link's address.
            (
                Family::V6,
                "address change fd00:1:2::2/64 dev wan2 nodad preferred_lft 0",
            ),
            // An address for reaching a modem's page comes first.
            (
                Family::V4,
                "address flush dev wan2 to 10.1.2.0/24
                address add 192.168.100.2/24 dev wan2
                address add 10.1.2.2/24 dev wan2
                route replace default via 10.1.2.1 metric 200",
            ),
        ];
        for_each(product(CARRIERS, cases), |(pairing, (family, change))| {
            let setup = Setup {
                family,
                ..Setup::new(pairing)
            };
            setup
                .start_after(|bed| bed.client().ip(change))?
                .check(|rig| {
                    let (_web, mut http) = (rig.serve()?, rig.http()?);
                    rig.transfer_on_all(&mut http)?;
                    rig.expect_no_protocol_errors()
                })
        })
    });
}

#[test]
fn a_global_server_is_not_sent_to_from_a_unique_local_address() {
    live_test(|| {
        for_each(CARRIERS, |pairing| {
            let setup = Setup {
                client_flags: "--path wan2 --forward 127.0.0.1:81=[2001:db8:9::2]:81".into(),
                server_flags: "--expose [2001:db8:9::2]:81=127.0.0.1:8000".into(),
                ..Setup::new(pairing)
            };
            let go_global = |bed: &Testbed| -> Result<()> {
                bed.server()
                    .ip("address add 2001:db8:9::2/128 dev eth0 nodad")?;
                bed.router().nft("flush chain inet router sources")?;
                bed.router().ip("route add 2001:db8:9::2 via fd00:9::2
                    route add 2001:db8:2::2 via fd00:1:2::2")?;
                // The kernel lists the newest first.
                bed.client().ip("address add 2001:db8:2::2/64 dev wan2 nodad
                    address add fd00:dead::2/64 dev wan2 nodad")
            };
            setup.start_after(go_global)?.check(|rig| {
                let (_web, port) = (rig.serve()?, "127.0.0.1:81".parse()?);
                let stream = rig.bed.client().connect(Transport::Tcp, port)?;
                Ok(HttpClient::new(stream).get(1000)?)
            })
        })
    });
}

#[test]
fn a_link_without_the_servers_family_says_so() {
    live_test(|| {
        for_each(CARRIERS, |pairing| {
            let ipv6_only = |bed: &Testbed| bed.client().ip("address delete 10.1.2.2/24 dev wan2");
            Setup::new(pairing).start_after(ipv6_only)?.check(|rig| {
                let (_web, mut http) = (rig.serve()?, rig.http()?);
                http.get(1000)?;
                wait_for_state(rig, "wan2", "wrong-family")?;
                wait_for_state(rig, "wan1", "up").map(drop)
            })
        })
    });
}

#[test]
fn a_link_whose_router_answers_with_icmp_errors_says_so() {
    live_test(|| {
        for_each(product(CARRIERS, Family::ALL), |(pairing, family)| {
            let offline = |bed: &Testbed| {
                let rule = "iifname port1 reject with icmpx host-unreachable";
                bed.router()
                    .nft(&format!("add rule inet router black_holes {rule}"))
            };
            let setup = Setup {
                family,
                ..Setup::new(pairing)
            };
            setup.start_after(offline)?.check(|rig| {
                let (_web, mut http) = (rig.serve()?, rig.http()?);
                http.get(1000)?;
                wait_for_state(rig, "wan1", "unreachable").map(drop)
            })
        })
    });
}
