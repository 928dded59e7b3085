//! A reload has the effect of a fresh start, and leaves alone what it does not change.

use std::{fs, net::TcpStream, time::Duration};

use anyhow::{Result, ensure};
use mpstack_lab::live::{
    http::{HttpClient, Transfer},
    testbed::{Namespace, Transport, live_test},
};
use rand::{Rng, SeedableRng, seq::IndexedRandom};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

use crate::{rig::*, udp::*};

/// Each config takes one line of each row.
type Choices = &'static [&'static [&'static str]];

const COMMON: Choices = &[
    &["admin = 9100\ndrain = 0\nkey_file = 'key'"],
    &["", "scheduler = 'minrtt'", "duplicates = 5"],
    &["", "max_connections = 77"],
    &["", "admin_host = 'router.lan'"],
];

const CLIENT: Choices = &[
    &["role = 'client'\nstate_dir = 'state'"],
    &[
        "server = '10.9.0.2:4500'",
        "server = ['10.9.0.2:4501', '10.9.0.2:4500']",
        "server = ['10.9.0.2:4500', '10.9.0.2:4501']",
    ],
    &["socks = 1080", "socks = 1081", "http_proxy = 1080"],
    &[
        "",
        "transparent = 'lan0'",
        "transparent = 'lan0'\ndatagrams = false",
        "transparent = 'lan0'\nbypass = '10.9.0.2'",
        "transparent = 'lan0'\nbypass_source = '10.7.0.2'",
        "transparent_host = true",
    ],
    &["", "when_down = 'direct'"],
    &[
        "",
        "forward = '8002=10.9.0.2:8000'",
        "forward_udp = '8002=localhost:7'",
    ],
    &[
        "",
        "publish = '8100=10.7.0.2:80'",
        "publish = ['8100/udp=10.7.0.2:7', '8101=10.7.0.2:80']",
    ],
    &["warm = 1", "warm = 2"],
    &[
        "",
        "path = 'wan2'",
        "path = ['wan1', 'wan2,backup']",
        "path = ['wan1,metered', 'wan2,cap=1GB']",
    ],
];

const SERVER: Choices = &[
    &["role = 'server'\nlisten = '10.9.0.2:4500'"],
    &["", "datagrams = false"],
    &["allow = '127.0.0.1'", "allow = '10.9.0.2'"],
    &["", "ports = '8100'", "ports = '8100-8101'"],
    &[
        "",
        "expose = '10.9.0.2:80=127.0.0.1:8000'",
        "expose = '10.9.0.2:80=127.0.0.1:1'",
    ],
    &["", "[[client]]\nname = 'south'\nkey_file = 'south'"],
];

fn draw(choices: Choices, random: &mut impl Rng) -> String {
    let rows = COMMON.iter().chain(choices);
    Vec::from_iter(rows.map(|row| *row.choose(random).unwrap())).join("\n")
}

/// Whether a connection from `host` gets a page.
fn gets_a_page(host: &Namespace, to: &str) -> bool {
    let connect = || TcpStream::connect_timeout(&to.parse().unwrap(), Duration::from_secs(2));
    let stream = host.enter(connect).unwrap();
    stream.is_ok_and(|stream| HttpClient::new(stream).get(1).is_ok())
}

/// Whether the echo sees the server's address, or `None` if it does not answer.
fn datagram_is_bonded(host: &Namespace, to: &str) -> Option<bool> {
    let (socket, mut answer) = (bind(host, "0.0.0.0:0").ok()?, [0; 100]);
    socket.send_to(b"", to).ok()?;
    let length = socket.recv(&mut answer).ok()?;
    Some(is_bonded(read_echo(&answer[..length]).ok()?.0))
}

/// What both daemons report and what traffic finds, without the figures that vary.
fn observe(rig: &Rig) -> Result<Value> {
    let (home, far) = (rig.bed.client(), rig.bed.server());
    let columns = |list: &Value, keys: &[&str]| {
        let row = |item: &Value| Vec::from_iter(keys.iter().map(|&key| item[key].clone()));
        Vec::from_iter(list.as_array().into_iter().flatten().map(row))
    };
    let report = |host: &Namespace| {
        let status = status(host)?;
        let named = "env -i curl -qsf -H Host:router.lan http://127.0.0.1:9100/status";
        anyhow::Ok(json!({
            "listening": status["listening"],
            "scheduler": status["scheduler"],
            "limit": status["connections"]["limit"],
            "reload": status["reload"],
            "servers": columns(&status["tunnel"]["servers"], &["server", "state"]),
            "when_down": status["tunnel"]["when_down"],
            "datagrams": status["datagrams"]["state"],
            "paths": columns(&status["paths"], &["name", "state", "metered", "cap_bytes"]),
            "published": columns(&status["published"], &["port", "to", "state"]),
            "clients": columns(&status["clients"], &["name", "ports"]),
            "named": host.run(named).is_ok(),
        }))
    };
    let is_relayed = |host| {
        let total = || anyhow::Ok(status(home)?["connections"]["total"].take());
        let before = total()?;
        anyhow::Ok((gets_a_page(host, "10.9.0.2:8000"), total()? != before))
    };
    Ok(json!({
        "client": report(home)?,
        "server": report(far)?,
        "tcp": [is_relayed(rig.lan())?, is_relayed(home)?],
        "udp": [datagram_is_bonded(rig.lan(), ECHO), datagram_is_bonded(home, ECHO)],
        "forward": gets_a_page(home, "127.0.0.1:8002"),
        "expose": gets_a_page(rig.bed.router(), "10.9.0.2:80"),
        "socks": rig.bed.client().run("env -i curl -qs -m 5 -x socks5://127.0.0.1:1080 http://127.0.0.1:8000/").is_ok(),
    }))
}

fn household() -> Result<Rig> {
    let rig = Rig::new()?;
    rig.make_router()?;
    rig.keygen("south")?;
    serve_echo(rig.bed.server(), "[::]:7")?;
    Ok(rig)
}

#[test]
fn random_configs_in_turn_work_as_after_a_fresh_start() {
    live_test(|| {
        in_parallel(0..2, |&seed| {
            let mut random = ChaCha8Rng::seed_from_u64(seed);
            let start = |rig: &Rig, [server, client]: &[String; 2]| {
                anyhow::Ok([
                    rig.run(rig.bed.server(), "server.toml", server)?,
                    rig.run(rig.bed.client(), "client.toml", client)?,
                ])
            };
            let mut next = || [draw(SERVER, &mut random), draw(CLIENT, &mut random)];
            let reloaded = household()?;
            let _daemons = start(&reloaded, &next())?;
            for _ in 0..8 {
                let (configs, fresh) = (next(), household()?);
                fs::write(reloaded.file("server.toml"), &configs[0])?;
                fs::write(reloaded.file("client.toml"), &configs[1])?;
                reloaded.bed.server().run("mpstackd reload")?;
                reloaded.bed.client().run("mpstackd reload")?;
                let _fresh = start(&fresh, &configs)?;
                fresh.client_until(|status| status["tunnel"]["state"] == "up")?;
                let both = || anyhow::Ok([observe(&fresh)?, observe(&reloaded)?]);
                if fresh
                    .client_until(|_| both().is_ok_and(|[a, b]| a == b))
                    .is_err()
                {
                    let [expected, found] = both()?;
                    ensure!(expected == found, "{configs:#?}\n{expected}\n{found}");
                }
            }
            Ok(())
        })
    });
}

#[test]
fn a_reload_spares_open_flows_and_lists_what_waits_for_a_restart() {
    live_test(|| {
        let (rig, base) = (
            household()?,
            "role = 'client'\nkey_file = 'key'\nserver = '10.9.0.2:4500'\ntransparent = 'lan0'\n",
        );
        let (home, _server) = (rig.bed.client(), rig.server(ALLOW)?);
        let _client = rig.run(home, "client.toml", &format!("{base}socks = 1080"))?;
        let download = Transfer::download(HttpClient::new(rig.socks(WEB)?))?;
        let call = bind(rig.lan(), "0.0.0.0:0")?;
        let before = outside(&call, ECHO, 160)?;

        let changes = "http_proxy = 3128\nbypass = '198.51.100.0/24'\nduplicates = 3\ncc = 'bbr'\nworkers = 2";
        fs::write(rig.file("client.toml"), format!("{base}{changes}"))?;
        home.run("mpstackd reload")?;
        let status: Value = serde_json::from_str(&home.run("mpstackd status --json")?)?;
        assert_eq!(status["reload"]["needs_restart"], json!(["cc", "workers"]));
        assert!(rig.local(1080).is_err() && rig.local(3128).is_ok());

        fs::write(rig.file("client.toml"), format!("{base}sokcs = 1"))?;
        let refusal = format!("{:#}", home.run("mpstackd reload").unwrap_err());
        assert!(refusal.contains("unknown key `sokcs`"), "{refusal}");
        let _taken = home.listen(Transport::Tcp, "127.0.0.1:3129".parse()?)?;
        fs::write(rig.file("client.toml"), format!("{base}http_proxy = 3129"))?;
        assert!(home.run("mpstackd reload").is_err() && rig.local(3128).is_ok());
        assert_eq!(outside(&call, ECHO, 160)?, before);
        download.wait_for_more(100_000)?;
        Ok(download.stop()?)
    });
}
