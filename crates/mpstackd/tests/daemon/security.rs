//! Who gets service from the tunnel, and what others see of it.

use std::{
    io::{self, Read, Write},
    net::{Shutdown, TcpStream},
    thread,
};

use anyhow::Result;
use mpstack_lab::live::{
    http::HttpServer,
    testbed::{Transport, live_test},
};
use socket2::{Domain, Protocol, Socket, Type};

use crate::rig::{CARRIERS, CLIENT_FLAGS, PATIENCE, Rig, WEB, assert_reset, status, status_until};

fn dial_tunnel(rig: &Rig) -> Result<TcpStream> {
    rig.bed
        .router()
        .connect(Transport::Tcp, "10.9.0.2:4500".parse()?)
}

#[test]
fn a_wrong_key_gets_no_service_and_a_hint() {
    live_test(|| {
        let rig = Rig::new()?;
        let (server, other) = (rig.server("")?, rig.file("other"));
        rig.bed.client().run(&format!("mpstackd keygen {other}"))?;
        let client = rig.bed.client().mpstackd(&format!(
            "client {CLIENT_FLAGS} --key-file {other} --log-level trace"
        ))?;
        assert_eq!(rig.socks_reply(WEB)?.0, 1);
        assert_eq!(status(rig.bed.server())?["connections"]["total"], 0);
        server.wait_for_log("does not hold our key", PATIENCE)?;
        client.wait_for_log("same key file", PATIENCE)?;
        assert!(
            !client
                .stderr()
                .contains(&std::fs::read_to_string(other)?[20..40])
        );
        Ok(())
    });
}

/// A relay in the router passes on one flow, records what the client sent, and closes both sides
/// cleanly in mid-stream.
#[test]
fn cuts_replays_junk_and_silence_get_nothing() {
    live_test(|| {
        let rig = Rig::new()?;
        let _server = rig.server("")?;
        let silent = dial_tunnel(&rig)?;

        let tap = rig
            .bed
            .router()
            .listen(Transport::Tcp, "10.9.0.1:4500".parse()?)?;
        let _client = rig.daemon(
            rig.bed.client(),
            "client --server 10.9.0.1:4500 --socks 1080 --warm 0",
        )?;
        let (backend, address) = rig.backend()?;
        let to_server = dial_tunnel(&rig)?;
        let recording = thread::scope(|scope| {
            let application = scope.spawn(|| rig.socks(&address));
            let (to_client, _) = tap.accept()?;
            let (mut down_from, mut down_to) = (to_server.try_clone()?, to_client.try_clone()?);
            scope.spawn(move || io::copy(&mut down_from, &mut down_to));
            let (mut up_from, mut up_to) = (to_client.try_clone()?, &to_server);
            let recorder = scope.spawn(move || {
                let (mut recording, mut buffer) = (Vec::new(), [0; 1024]);
                while let Ok(len @ 1..) = up_from.read(&mut buffer) {
                    recording.extend_from_slice(&buffer[..len]);
                    up_to.write_all(&buffer[..len]).ok();
                }
                recording
            });
            let (near, (far, _)) = (application.join().unwrap()?, backend.accept()?);
            to_client.shutdown(Shutdown::Both)?;
            to_server.shutdown(Shutdown::Both)?;
            assert_reset(&near);
            assert_reset(&far);
            anyhow::Ok(recorder.join().unwrap())
        })?;

        let junk = b"GET / HTTP/1.1\r\nHost: 10.9.0.2\r\nUser-Agent: a browser\r\n\r\n";
        let mut intruders = vec![silent];
        for bytes in [&recording[..], &recording[..50], &recording[..20], junk] {
            let mut intruder = dial_tunnel(&rig)?;
            intruder.write_all(bytes)?;
            intruders.push(intruder);
        }
        intruders.iter().for_each(assert_reset);
        let status = status_until(rig.bed.server(), |status| {
            status["connections"]["per_worker"][0] == 0
        })?;
        assert_eq!(status["counters"]["tunnel_handshakes_failed"], 5);
        assert_eq!(status["connections"]["total"], 1);
        Ok(())
    });
}

#[test]
fn a_capture_shows_neither_payload_nor_destination() {
    const SECRET: &[u8] = b"attack at dawn";
    const ETH_P_ALL: u16 = 3;
    live_test(|| {
        let rig = Rig::new()?;
        let (backend, address) = rig.backend()?;
        let all = Protocol::from(i32::from(ETH_P_ALL.to_be()));
        let capture = rig
            .bed
            .router()
            .enter(|| Socket::new(Domain::PACKET, Type::RAW.nonblocking(), Some(all)))??;
        let exchange = |mut near: TcpStream| {
            let (mut far, _) = backend.accept()?;
            near.write_all(SECRET)?;
            far.write_all(SECRET)?;
            far.read_exact(&mut [0; SECRET.len()])?;
            near.read_exact(&mut [0; SECRET.len()])?;
            let (mut seen, mut frame) = (Vec::new(), [0; 2048]);
            while let Ok(len) = (&capture).read(&mut frame) {
                seen.extend_from_slice(&frame[..len]);
            }
            anyhow::Ok(
                [SECRET, b"localhost"]
                    .map(|word| seen.windows(word.len()).any(|bytes| bytes == word)),
            )
        };
        for carrier in CARRIERS {
            let mut server = rig.server(&format!(
                "--carrier {carrier} --expose 10.9.0.2:80={address}"
            ))?;
            let mut client = rig.client(&format!(
                "--carrier {carrier} --forward 8080=10.9.0.2:80 --warm 0"
            ))?;
            assert_eq!(
                exchange(rig.socks(&address.replace("127.0.0.1", "localhost"))?)?,
                [false, false]
            );
            // The same capture does see through a plain forward.
            assert_eq!(exchange(rig.local(8080)?)?, [true, false]);
            client.terminate()?;
            server.terminate()?;
            while (&capture).read(&mut [0]).is_ok() {}
        }
        Ok(())
    });
}

#[test]
fn without_allow_the_server_reaches_only_public_addresses_of_others() {
    live_test(|| {
        let rig = Rig::new()?;
        rig.bed
            .server()
            .ip("address add 203.0.113.7/32 dev eth0\naddress add 169.254.7.7/32 dev lo")?;
        rig.bed.router().ip("address add 203.0.113.8/32 dev lo")?;
        let _public = HttpServer::start(
            rig.bed
                .router()
                .listen(Transport::Tcp, "0.0.0.0:8000".parse()?)?,
        )?;
        let _server = rig.daemon(rig.bed.server(), "server --listen 10.9.0.2:4500")?;
        let _client = rig.client("")?;
        let inner = "127.0.0.1 localhost 2130706433 0.0.0.0 [::1] [::ffff:127.0.0.1] 10.9.0.1 \
                     [fd00:9::2] 169.254.7.7 203.0.113.7";
        for host in inner.split(' ') {
            assert_eq!(rig.socks_reply(&format!("{host}:8000"))?.0, 2, "{host}");
        }
        assert_eq!(rig.web.connections(), 0);
        rig.socks("203.0.113.8:8000").map(drop)
    });
}
