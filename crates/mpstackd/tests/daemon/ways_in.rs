//! Real `curl`, through each way in.

use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
};

use anyhow::Result;
use mpstack_lab::live::{
    http::{HttpClient, pattern},
    testbed::{Namespace, Process, Transport, live_test},
};

use crate::rig::{CARRIERS, PATIENCE, Rig, status};

const SIZE: u64 = 200_000;
const ALLOW: &str = "--allow 10.9.0.0/24 --allow fd00:9::/64";
const PROXIES: &str =
    "client --server 10.9.0.2:4500 --socks 10.7.0.1:1080 --http-proxy 10.7.0.1:3128";
const PROXY_URLS: [&str; 2] = ["socks5h://10.7.0.1:1080", "http://10.7.0.1:3128"];

fn https_server(rig: &Rig) -> Result<Process> {
    let (host, folder) = (rig.bed.server(), rig.file(""));
    fs::write(rig.file("file"), pattern(0, SIZE))?;
    host.run(&format!(
        "env -C {folder} openssl req -x509 -newkey ed25519 -nodes -keyout tls.key -out tls.crt \
         -subj /CN=test -addext subjectAltName=IP:10.9.0.2"
    ))?;
    let serve = "openssl s_server -accept 8443 -key tls.key -cert tls.crt -WWW";
    let server = host.spawn(
        "env",
        &["-C", &folder]
            .into_iter()
            .chain(serve.split(' '))
            .collect::<Vec<_>>(),
    )?;
    server.wait_for_line("ACCEPT", PATIENCE)?;
    Ok(server)
}

/// Fetches HTTP over both IP versions, and HTTPS, from the LAN.
fn curl(rig: &Rig, proxy: &str) -> Result<()> {
    let lan = rig.bed.lan().expect("the rig has a LAN");
    let (output, certificate) = (rig.file("output"), rig.file("tls.crt"));
    for url in [
        "http://10.9.0.2:8000/bytes/200000",
        "http://[fd00:9::2]:8000/bytes/200000",
        "https://10.9.0.2:8443/file",
    ] {
        lan.run(&format!(
            "env -i curl -qsSfg -m 30 --cacert {certificate} -o {output} {proxy} {url}"
        ))?;
        assert!(fs::read(&output)? == pattern(0, SIZE), "{url} {proxy}");
        fs::remove_file(&output)?;
    }
    Ok(())
}

#[test]
fn curl_gets_through_every_way_in_on_both_carriers() {
    live_test(|| {
        let rig = Rig::new()?;
        let _https = https_server(&rig)?;
        let firewall = rig.bed.client().run("nft list ruleset")?;
        for carrier in CARRIERS {
            let strays = rig.bed.wrong_source_packets()?;
            let mut server = rig.server(&format!("--carrier {carrier} {ALLOW}"))?;
            let flags = format!("{PROXIES} --transparent lan0 --admin 9100 --carrier {carrier}");
            let mut client = rig.daemon(rig.bed.client(), &flags)?;
            rig.warmed(8)?;
            for proxy in PROXY_URLS {
                curl(&rig, &format!("--proxy {proxy}"))?;
            }
            curl(&rig, "")?;
            assert_eq!(status(rig.bed.server())?["connections"]["total"], 9);
            assert_eq!(rig.bed.wrong_source_packets()?, strays);
            assert!(client.terminate()?.success() && server.terminate()?.success());
            assert_eq!(rig.bed.client().run("nft list ruleset")?, firewall);
        }
        Ok(())
    });
}

/// Starts a daemon as `nobody`; in a user namespace, which has no other user, without capabilities.
fn unprivileged(rig: &Rig, host: &Namespace, arguments: &str) -> Result<Process> {
    let nobody = "--reuid 65534 --regid 65534 --clear-groups";
    let user = host
        .run(&format!("setpriv {nobody} true"))
        .map_or("", |_| nobody);
    let (program, key) = (rig.file("mpstackd"), rig.file("key"));
    let line = format!(
        "{user} --bounding-set -all --inh-caps -all {program} {arguments} --key-file {key} --carrier udp"
    );
    let daemon = host.spawn("setpriv", &line.split_whitespace().collect::<Vec<_>>())?;
    daemon.wait_for_line("ready", PATIENCE)?;
    let process = fs::read_to_string(format!("/proc/{}/status", daemon.id()))?;
    assert!(process.contains("CapEff:\t0000000000000000"));
    Ok(daemon)
}

#[test]
fn the_udp_carrier_needs_no_privilege() {
    live_test(|| {
        let rig = Rig::new()?;
        let _https = https_server(&rig)?;
        // A copy, since the build folder may be closed to other users.
        rig.bed.client().run(&format!(
            "install {} {}",
            env!("CARGO_BIN_EXE_mpstackd"),
            rig.file("")
        ))?;
        fs::set_permissions(rig.file(""), Permissions::from_mode(0o755))?;
        fs::set_permissions(rig.file("key"), Permissions::from_mode(0o644))?;
        let _server = unprivileged(
            &rig,
            rig.bed.server(),
            &format!("server --listen 10.9.0.2:4500 {ALLOW}"),
        )?;
        let _client = unprivileged(&rig, rig.bed.client(), &format!("{PROXIES} --admin 9100"))?;
        rig.warmed(8)?;
        PROXY_URLS
            .iter()
            .try_for_each(|proxy| curl(&rig, &format!("--proxy {proxy}")))
    });
}

#[test]
fn bypassed_ranges_keep_the_ordinary_route() {
    live_test(|| {
        let rig = Rig::new()?;
        let (router, lan) = (rig.bed.client(), rig.bed.lan().expect("the rig has a LAN"));
        // The name would end an nft string, were it not kept as text.
        router.run("ip link set lan0 down")?;
        router.run("ip link set lan0 name l\"a;n")?;
        router.run("ip link set l\"a;n up")?;
        router.run("ip address replace fd00:7::1/64 dev l\"a;n nodad")?;
        router.set_sysctl("net.ipv4.ip_forward", "1")?;
        router.nft("table ip home { chain out { type nat hook postrouting priority 100; ip saddr 10.7.0.0/24 masquerade; }; }")?;
        let _server = rig.server(ALLOW)?;
        let _client = rig.client("--transparent l\"a;n --bypass 10.9.0.0/24")?;
        for (address, tunnelled) in [("10.9.0.2:8000", 0), ("[fd00:9::2]:8000", 1)] {
            HttpClient::new(lan.connect(Transport::Tcp, address.parse()?)?).get(SIZE)?;
            assert_eq!(status(rig.bed.server())?["connections"]["total"], tunnelled);
        }
        Ok(())
    });
}
