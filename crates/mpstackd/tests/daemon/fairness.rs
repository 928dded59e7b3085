//! One device or household that takes all it can, beside another that wants little.

use std::{
    io::{Read, Write},
    net::UdpSocket,
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use mpstack_lab::live::testbed::{Link, Process, live_test, raise_descriptor_limit};

use crate::{rig::*, udp::*};

/// A server with the further keys `north` and `south`.
fn shared_server(rig: &Rig, settings: &str) -> Result<Process> {
    let mut config = format!(
        "role = 'server'\nlisten = '10.9.0.2:4500'\nkey_file = 'key'\nadmin = 9100\n\
         allow = ['10.9.0.2', '127.0.0.1']\n{settings}\n"
    );
    for name in ["north", "south"] {
        rig.keygen(name)?;
        config += &format!("[[client]]\nname = '{name}'\nkey_file = '{name}'\n");
    }
    rig.run(rig.bed.server(), "server.toml", &config)
}

#[test]
fn a_device_that_fills_the_table_of_flows_leaves_another_its_lookups_and_calls() {
    live_test(|| {
        let rig = Rig::new()?;
        rig.add_device("10.7.0.3")?;
        serve_echo(rig.bed.server(), "10.9.0.2:53")?;
        let _daemons = start(&rig, "", TRANSPARENT)?;
        outside(&bind(rig.lan(), "10.7.0.2:0")?, ECHO, 10)?;
        let mut ports = 1024..;
        while status(rig.bed.client())?["datagrams"]["flows"].as_u64() < Some(4096) {
            rig.lan().enter(|| {
                for port in ports.by_ref().take(150) {
                    let socket = UdpSocket::bind(("10.7.0.2", port))?;
                    (0..2).try_for_each(|_| socket.send_to(b"?", "10.9.0.2:53").map(drop))?;
                    thread::sleep(Duration::from_millis(2));
                }
                anyhow::Ok(())
            })??;
        }
        for to in ["10.9.0.2:53", ECHO].repeat(10) {
            let (other, started) = (bind(rig.lan(), "10.7.0.3:0")?, Instant::now());
            outside(&other, to, 30)?;
            assert!(started.elapsed() < Duration::from_secs(3));
        }
        Ok(())
    });
}

#[test]
fn households_that_fill_the_servers_ports_leave_another_its_call() {
    live_test(|| {
        let rig = Rig::new()?;
        serve_echo(rig.bed.server(), ECHO)?;
        // That makes 250 outside ports.
        let _server = shared_server(&rig, "max_connections = 1000")?;
        let mut hogs = Vec::new();
        for (name, port) in [("north", 5301), ("south", 5302)] {
            hogs.push(rig.bed.client().mpstackd(&format!(
                "client --server 10.9.0.2:4500 --key-file {} --forward-udp {port}={ECHO} --warm 1",
                rig.file(name)
            ))?);
            let to = format!("127.0.0.1:{port}");
            for source in 10_000..10_200 {
                let socket = bind(rig.bed.client(), &format!("127.0.0.1:{source}"))?;
                (0..2).try_for_each(|_| outside(&socket, &to, 1).map(drop))?;
            }
        }
        let _third = rig.client(TRANSPARENT)?;
        let call = bind(rig.lan(), "0.0.0.0:0")?;
        let first = outside(&call, ECHO, 160)?;
        for source in 11_000..11_300 {
            let socket = bind(rig.bed.client(), &format!("127.0.0.1:{source}"))?;
            outside(&socket, "127.0.0.1:5301", 1)?;
        }
        assert_eq!(outside(&call, ECHO, 160)?, first);
        Ok(())
    });
}

#[test]
fn a_household_whose_names_never_resolve_delays_no_other() {
    live_test(|| {
        raise_descriptor_limit()?;
        let rig = Rig::new()?;
        let _silent = bind(rig.bed.server(), "127.0.0.1:53")?;
        let line = format!("server {SERVER_FLAGS}");
        let server = rig.with_name_server(rig.bed.server(), "127.0.0.1", &line)?;
        let other = "client --server 10.9.0.2:4500 --socks 1081 --warm 1";
        let _clients = (rig.client("")?, rig.daemon(rig.bed.client(), other)?);
        let mut waiting = Vec::new();
        for number in 0..700 {
            let mut stream = rig.local(1080)?;
            stream.write_all(&socks_request(&format!("n{number}.test:80"))?)?;
            waiting.push(stream);
        }
        status_until(rig.bed.server(), |status| {
            status["connections"]["open"] == 700
        })?;
        let started = Instant::now();
        assert_eq!(rig.socks_reply_at(1081, "localhost:8000")?.0, 0);
        // Behind the others it would wait for the resolver's 10 s.
        assert!(started.elapsed() < Duration::from_secs(3));
        let threads = std::fs::read_dir(format!("/proc/{}/task", server.id()))?.count();
        assert!(threads < 150, "{threads}");
        Ok(())
    });
}

#[test]
fn two_thousand_connections_at_once_are_all_served() {
    live_test(|| {
        raise_descriptor_limit()?;
        // On bare links each handshake would be over before the next began.
        let rig = Rig::with_links([Link::emulated(100.0, 200), Link::emulated(100.0, 200)])?;
        let (_server, _client) = (rig.server("")?, rig.client("")?);
        rig.warmed(8)?;
        let mut streams = (0..2000)
            .map(|_| rig.local(1080))
            .collect::<Result<Vec<_>>>()?;
        for stream in &mut streams {
            stream.write_all(&socks_request(WEB)?)?;
        }
        for stream in &mut streams {
            let mut replies = [0; 12];
            stream.read_exact(&mut replies)?;
            assert_eq!(replies[3], 0);
        }
        Ok(())
    });
}
