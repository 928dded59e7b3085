//! Clients with their own keys, and the ports that they publish.

use std::{
    fs,
    io::{self, Read},
    net::UdpSocket,
    thread,
    time::Duration,
};

use anyhow::{Result, bail};
use mpstack_lab::live::{
    http::{HttpClient, HttpServer, Transfer},
    testbed::{Process, Signal, Transport, live_test},
};

use crate::rig::{PATIENCE, Rig, WEB, assert_reset, in_parallel, status, status_until};

const NORTH: &str = "[[client]]\nname = 'north'\nkey_file = 'key'\nports = '8100-8109'\n";
const SOUTH: &str = "[[client]]\nname = '<b>\"x\"'\nkey_file = 'south'\n";

fn configure(rig: &Rig, clients: &str) -> Result<()> {
    let base =
        "role = 'server'\nlisten = '10.9.0.2:4500'\nallow = '127.0.0.1'\nadmin = 9100\ndrain = 0";
    Ok(fs::write(
        rig.file("server.toml"),
        format!("{base}\n{clients}"),
    )?)
}

fn start_server(rig: &Rig) -> Result<Process> {
    rig.bed
        .server()
        .mpstackd(&format!("run --config {}", rig.file("server.toml")))
}

/// A second household, on the same host.
fn start_south(rig: &Rig, flags: &str) -> Result<Process> {
    let key = rig.file("south");
    rig.bed.client().mpstackd(&format!(
        "client --server 10.9.0.2:4500 --key-file {key} --socks 1081 --admin 9101 --warm 1 {flags}"
    ))
}

fn south_reply(rig: &Rig, to: &str) -> Result<(u8, std::net::TcpStream)> {
    rig.socks_reply_at(1081, to)
}

fn ask_echo(socket: &UdpSocket, question: &[u8]) -> Result<()> {
    socket.set_read_timeout(Some(Duration::from_millis(500)))?;
    let mut answer = [0; 4000];
    for _ in 0..2 * PATIENCE.as_secs() {
        socket.send(question)?;
        while let Ok(len) = socket.recv(&mut answer) {
            if answer[..len] == *question {
                return Ok(());
            }
        }
    }
    bail!("no echo")
}

#[test]
fn one_household_publishes_and_is_revoked_while_the_other_goes_on() {
    live_test(|| {
        let rig = Rig::new()?;
        rig.keygen("south")?;
        configure(&rig, &format!("{NORTH}{SOUTH}"))?;
        let _home = HttpServer::start(rig.lan().listen(Transport::Tcp, "10.7.0.2:80".parse()?)?)?;
        let echo = rig.lan().enter(|| UdpSocket::bind("10.7.0.2:7"))??;
        thread::spawn(move || {
            let mut datagram = [0; 4000];
            while let Ok((len, from)) = echo.recv_from(&mut datagram) {
                echo.send_to(&datagram[..len], from).ok();
            }
        });
        let mut server = start_server(&rig)?;
        let _north = rig.client(
            "--warm 2 --publish 8100=10.7.0.2:80 --publish 8100/udp=10.7.0.2:7 --publish 8101=10.7.0.2:1",
        )?;
        let south = start_south(&rig, "--publish 8100=127.0.0.1:22")?;
        south.wait_for_log(
            "port 8100 is not published: the server does not allow it",
            PATIENCE,
        )?;
        let table = rig.bed.client().run("mpstackd status --admin 9101")?;
        assert!(
            table.contains("port 8100 to 127.0.0.1:22: refused"),
            "{table}"
        );

        // The ports return after a restart of the server.
        let all_open = || {
            status_until(rig.bed.server(), |it| {
                it["clients"][0]["ports"][2] == "8101"
            })
        };
        all_open()?;
        server.terminate()?;
        server = start_server(&rig)?;
        all_open()?;
        rig.warmed(2)?;

        let outside = rig.bed.router();
        let visit = |port: u16| outside.connect(Transport::Tcp, ([10, 9, 0, 2], port).into());
        if let Ok(nowhere) = visit(8101) {
            assert_reset(&nowhere);
        }
        let (mut web, caller) = (
            HttpClient::new(visit(8100)?),
            outside.enter(|| UdpSocket::bind("0.0.0.0:0"))??,
        );
        caller.connect("10.9.0.2:8100")?;
        web.get(500_000)?;
        [&b""[..], b"hello", &[7; 3000]]
            .iter()
            .try_for_each(|it| ask_echo(&caller, it))?;
        status_until(rig.bed.server(), |it| {
            let count = |name: &str| it["datagrams"]["counts"][name].as_u64();
            ask_echo(&caller, b"outside TCP").is_ok() && count("sent") > count("sent_in_tcp")
        })?;
        rig.bed.cut(0)?;
        web.post(500_000)?;
        ask_echo(&caller, b"again")?;

        let (mut other, flow) = (HttpClient::new(south_reply(&rig, WEB)?.1), rig.socks(WEB)?);
        other.get(100_000)?;
        let clients = &status(rig.bed.server())?["clients"];
        assert!(
            clients[0]["name"] == "north" && clients[1]["name"] == "<b>\"x\"",
            "{clients}"
        );
        assert!(
            clients[0]["bytes_received"].as_u64() > Some(500_000),
            "{clients}"
        );
        assert!(
            clients[1]["bytes_received"].as_u64() < Some(1000),
            "{clients}"
        );

        let download = Transfer::download(other)?;
        configure(&rig, SOUTH)?;
        server.signal(Signal::SIGHUP)?;
        assert_reset(web.stream());
        assert_reset(&flow);
        assert!(visit(8100).is_err());
        rig.client_until(|_| {
            rig.bed
                .server()
                .bind_udp(([10, 9, 0, 2], 8100).into())
                .is_ok()
        })?;
        assert_eq!(rig.socks_reply(WEB)?.0, 1);
        download.wait_for_more(1_000_000)?;
        Ok(download.stop()?)
    });
}

#[test]
fn sighup_adds_a_client_and_changes_its_terms() {
    live_test(|| {
        let rig = Rig::new()?;
        rig.keygen("south")?;
        configure(&rig, NORTH)?;
        let (mut server, _south) = (start_server(&rig)?, start_south(&rig, "")?);
        assert_eq!(south_reply(&rig, WEB)?.0, 1);

        configure(&rig, &format!("{NORTH}{}", SOUTH.replace("south", "key")))?;
        server.signal(Signal::SIGHUP)?;
        server.wait_for_log("hold the same key", PATIENCE)?;

        configure(
            &rig,
            &format!("{NORTH}{SOUTH}allow = '10.9.0.2'\nmax_connections = 1"),
        )?;
        rig.bed.server().run("mpstackd reload")?;
        assert_eq!(south_reply(&rig, WEB)?.0, 2);
        let (code, only) = south_reply(&rig, "10.9.0.2:8000")?;
        assert_eq!((code, south_reply(&rig, "10.9.0.2:8000")?.0), (0, 1));

        configure(&rig, &format!("{SOUTH}{NORTH}"))?;
        server.signal(Signal::SIGHUP)?;
        status_until(rig.bed.server(), |status| {
            status["clients"][1]["name"] == "north"
        })?;
        assert_eq!(south_reply(&rig, WEB)?.0, 0);
        Ok(HttpClient::new(only).get(1000)?)
    });
}

#[test]
fn a_lan_follows_a_change_in_what_the_server_allows() {
    live_test(|| {
        let rig = Rig::new()?;
        rig.make_router()?;
        configure(&rig, NORTH)?;
        let (mut server, _client) = (
            start_server(&rig)?,
            rig.client("--warm 1 --transparent lan0")?,
        );
        let fetch = || {
            let stream = rig
                .lan()
                .connect(Transport::Tcp, "10.9.0.2:8000".parse()?)?;
            anyhow::Ok(HttpClient::new(stream).get(100)?)
        };
        fetch()?;
        assert_eq!(status(rig.bed.server())?["connections"]["total"], 0);
        configure(&rig, &format!("{NORTH}allow = '10.9.0.2'"))?;
        server.signal(Signal::SIGHUP)?;
        status_until(rig.bed.server(), |status| {
            fetch().is_ok() && status["connections"]["total"] != 0
        })
        .map(drop)
    });
}

#[test]
fn a_client_keeps_to_its_share_of_the_memory() {
    live_test(|| {
        let rig = Rig::new()?;
        configure(&rig, &format!("{NORTH}max_memory = 1"))?;
        let (_server, _client) = (start_server(&rig)?, rig.client("--warm 1 --path wan1")?);
        let (backend, address) = rig.backend()?;
        let mut stalled = Vec::new();
        for _ in 0..4 {
            let (mut writer, (reader, _)) = (rig.socks(&address)?, backend.accept()?);
            thread::spawn(move || io::copy(&mut io::repeat(0), &mut writer));
            // The windows grow while it reads.
            io::copy(&mut (&reader).take(4_000_000), &mut io::sink())?;
            stalled.push(reader);
        }
        thread::sleep(Duration::from_secs(1));
        let client = status(rig.bed.client())?;
        let passed_on = status(rig.bed.server())?["clients"][0]["bytes_received"]
            .as_i64()
            .unwrap();
        let [sent, resent] = [
            &client["paths"][0]["bytes_sent"],
            &client["counters"]["retransmitted_bytes"],
        ]
        .map(|bytes| bytes.as_i64().unwrap());
        let held = sent - resent - passed_on;
        assert!(held < 2_500_000, "the server holds {held} bytes");
        Ok(())
    });
}

#[test]
fn the_last_of_a_thousand_keys_is_served() {
    live_test(|| {
        let rig = Rig::new()?;
        let mut clients = String::new();
        for number in 0..999 {
            fs::write(
                rig.file(&format!("k{number}")),
                format!("mpstack-key-v1 {number:064}"),
            )?;
            clients += &format!("[[client]]\nname = 'c{number}'\nkey_file = 'k{number}'\n");
        }
        configure(&rig, &(clients + NORTH))?;
        let (_server, _client) = (start_server(&rig)?, rig.client("--warm 1")?);
        rig.fetch(1000)?;
        let config = rig.file("server.toml");
        let table = rig
            .bed
            .server()
            .run(&format!("mpstackd status --config {config}"))?;
        let online = table.lines().filter(|line| line.contains(" 0:00:"));
        assert!(online.map(|line| &line[..5]).eq(["north"]), "{table}");
        Ok(())
    });
}

#[test]
fn a_key_that_is_taken_away_is_cut_off_whatever_else_is_wrong() {
    live_test(|| {
        let missing = "[[client]]\nname = 'west'\nkey_file = 'nowhere'\n";
        let cases = [
            (String::new(), false),
            (missing.into(), false),
            ("[[client]]\nname = 'west'\nkey_fiel = ".into(), false),
            (NORTH.into(), true),
            (format!("{NORTH}{missing}max_memory = 'much'"), true),
        ];
        in_parallel(cases, |(clients, deletes_the_file)| {
            let rig = Rig::new()?;
            configure(&rig, NORTH)?;
            let (mut server, _client) = (start_server(&rig)?, rig.client("--warm 1")?);
            let flow = rig.socks(WEB)?;
            configure(&rig, clients)?;
            if *deletes_the_file {
                fs::remove_file(rig.file("key"))?;
            }
            server.signal(Signal::SIGHUP)?;
            assert_reset(&flow);
            assert_eq!(rig.socks_reply(WEB)?.0, 1);
            Ok(())
        })
    });
}

#[test]
fn a_killed_client_does_not_keep_its_successor_at_the_limit() {
    live_test(|| {
        let rig = Rig::new()?;
        configure(&rig, &format!("{NORTH}max_connections = 5"))?;
        let (_server, mut killed) = (start_server(&rig)?, rig.client("--warm 1")?);
        let _held = (0..5).map(|_| rig.socks(WEB)).collect::<Result<Vec<_>>>()?;
        assert_eq!(rig.socks_reply(WEB)?.0, 1);
        killed.signal(Signal::SIGKILL)?;
        killed.wait(PATIENCE)?;
        let _successor = rig.client("--warm 1")?;
        let served = rig.client_until(|_| rig.fetch(1000).is_ok())?;
        assert!(served["uptime_s"].as_f64() < Some(5.0), "{served}");
        Ok(())
    });
}
