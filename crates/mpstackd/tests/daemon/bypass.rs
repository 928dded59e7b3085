//! Bypass by name, by port and by hardware address.

use std::{io, net::SocketAddr, sync::mpsc, thread};

use anyhow::{Result, ensure};
use mpstack_lab::live::{
    testbed::{Process, Signal, Transport, live_test},
    udp::QuicTransfer,
};
use simple_dns::{CLASS, Name, Packet, Question, TYPE};

use crate::{names::name_server, rig::*, udp::*};

const SITE: &str = "10.9.0.2";

/// OpenSSL's web server on port 443. Gives the source of each connection that says anything.
fn serve_tls(rig: &Rig) -> Result<(Process, mpsc::Receiver<SocketAddr>)> {
    let (host, key, certificate) = (rig.bed.server(), rig.file("tls.key"), rig.file("tls.pem"));
    host.run(&format!(
        "openssl req -x509 -newkey ed25519 -nodes -subj /CN=site -keyout {key} -out {certificate}"
    ))?;
    let flags = [
        "s_server",
        "-www",
        "-accept",
        "127.0.0.1:4443",
        "-key",
        &key,
        "-cert",
        &certificate,
    ];
    let server = host.spawn("openssl", &flags)?;
    let inner = || host.connect(Transport::Tcp, ([127, 0, 0, 1], 4443).into());
    eventually(inner)?;
    let (listener, (sources, seen)) = (
        host.listen(Transport::Tcp, "[::]:443".parse()?)?,
        mpsc::channel(),
    );
    // A thread stays in the namespace where it began.
    host.enter(|| {
        thread::spawn(move || {
            while let Ok((outer, from)) = listener.accept() {
                let sources = sources.clone();
                thread::spawn(move || -> Result<()> {
                    ensure!(outer.peek(&mut [0])? > 0);
                    sources.send((from.ip().to_canonical(), from.port()).into())?;
                    let inner = std::net::TcpStream::connect("127.0.0.1:4443")?;
                    thread::scope(|scope| {
                        scope.spawn(|| {
                            io::copy(&mut &outer, &mut &inner)
                                .map(|_| inner.shutdown(std::net::Shutdown::Write))
                        });
                        io::copy(&mut &inner, &mut &outer)?;
                        Ok(outer.shutdown(std::net::Shutdown::Write)?)
                    })
                });
            }
        })
    })?;
    Ok((server, seen))
}

#[test]
fn the_name_in_a_hello_decides_and_takes_no_other_site_along() {
    live_test(|| {
        let rig = Rig::new()?;
        let (_site, sources) = serve_tls(&rig)?;
        let [mut server, _client] = start(&rig, "", &format!("{TRANSPARENT} --bypass video.test"))?;
        let is_tunnelled = |name: &str, address: &str| {
            let curl = format!("env -i curl -qsSfk --resolve {name}:443:{address} https://{name}/");
            ensure!(rig.lan().run(&curl)?.contains("s_server"));
            Ok(is_bonded(sources.recv_timeout(PATIENCE)?))
        };
        for address in [SITE, "[fd00:9::2]"] {
            for (name, expected) in [
                ("cdn.video.test", false),
                ("other.test", true),
                ("VIDEO.test", false),
                ("myvideo.test", true),
            ] {
                assert_eq!(
                    is_tunnelled(name, address)?,
                    expected,
                    "{name} at {address}"
                );
            }
        }

        // Whoever waits for the site to speak first is not held up, and a closed port stays closed.
        serve_sources(rig.bed.server(), "[::]:22")?;
        assert!(is_bonded(source_of(&try_connect(
            rig.lan(),
            "10.9.0.2:22",
            PATIENCE
        )?)?));
        let refused = try_connect(rig.lan(), "10.9.0.2:23", PATIENCE).unwrap_err();
        assert_eq!(refused.kind(), io::ErrorKind::ConnectionRefused);

        server.terminate()?;
        assert!(!is_tunnelled("cdn.video.test", SITE)?);
        Ok(())
    });
}

#[test]
fn the_name_in_a_browsers_quic_hello_decides() {
    live_test(|| {
        let rig = Rig::new()?;
        let _daemons = start(
            &rig,
            "",
            &format!("{TRANSPARENT} --bypass video.test --bypass lab.test"),
        )?;
        rig.client_until(|status| status["datagrams"]["state"] == "udp")?;
        for (name, port, expected) in [("cdn.video.test", 443, false), ("other.test", 444, true)] {
            let site = bind(rig.bed.server(), &format!("{SITE}:{port}"))?;
            site.set_read_timeout(Some(2 * PATIENCE))?;
            let mut flags = rig.chromium();
            flags.extend([
                format!("--origin-to-force-quic-on={name}:{port}"),
                format!("--host-resolver-rules=MAP *.test {SITE}, MAP * ~NOTFOUND"),
                format!("https://{name}:{port}/"),
            ]);
            let _browser = rig.lan().spawn("env", &flags)?;
            // The hello takes two packets.
            for _ in 0..2 {
                assert_eq!(
                    is_bonded(site.recv_from(&mut [0; 2000])?.1),
                    expected,
                    "{name}"
                );
            }
        }

        rig.bed.server().nft(
            "table inet site { chain c { type filter hook input priority 0; iif lo udp dport 4433 drop; }; }",
        )?;
        let sockets = (
            bind(rig.lan(), "0.0.0.0:0")?,
            bind(rig.bed.server(), "10.9.0.2:4433")?,
        );
        let transfer = QuicTransfer::start(sockets.0, sockets.1, false)?;
        eventually(|| {
            ensure!(transfer.received() > 500_000);
            Ok(())
        })?;
        transfer.stop()
    });
}

#[test]
fn a_flow_without_a_name_goes_by_what_dns_has_said() {
    live_test(|| {
        let rig = Rig::new()?;
        name_server(&rig, "10.9.0.1", &[SITE])?;
        serve_sources(rig.bed.server(), "[::]:22")?;
        let _daemons = start(&rig, "", &format!("{TRANSPARENT} --bypass video.test"))?;
        rig.client_until(|status| status["datagrams"]["state"] == "udp")?;
        let look_up = |name| {
            let mut query = Packet::new_query(7);
            (query.questions).push(Question::new(
                Name::new(name)?,
                TYPE::A.into(),
                CLASS::IN.into(),
                false,
            ));
            let (socket, ip) = (bind(rig.lan(), "0.0.0.0:0")?, [10, 9, 0, 2]);
            ask(
                &socket,
                "10.9.0.1:53".parse()?,
                &query.build_bytes_vec()?,
                &ip,
            )
            .map(drop)
        };
        let are_tunnelled = || -> Result<[bool; 2]> {
            let stream = try_connect(rig.lan(), "10.9.0.2:22", PATIENCE)?;
            let seen = [
                source_of(&stream)?,
                outside(&bind(rig.lan(), "0.0.0.0:0")?, ECHO, 100)?,
            ];
            Ok(seen.map(is_bonded))
        };
        assert_eq!(are_tunnelled()?, [true; 2]);
        look_up("game.video.test")?;
        assert_eq!(are_tunnelled()?, [false; 2]);
        look_up("other.test")?;
        assert_eq!(are_tunnelled()?, [true; 2]);
        Ok(())
    });
}

#[test]
fn ports_and_hardware_addresses_follow_a_reload() {
    live_test(|| {
        let rig = Rig::new()?;
        rig.lan().ip("link set eth0 address 02:00:00:00:00:07")?;
        serve_echo(rig.bed.server(), "[::]:7")?;
        for port in [7, 22] {
            serve_sources(rig.bed.server(), &format!("[::]:{port}"))?;
        }
        let _server = rig.server(ALLOW)?;
        let config = "role = 'client'\nkey_file = 'key'\nserver = '10.9.0.2:4500'\ntransparent = 'lan0'\n\
                      admin = 9100\nsocks = 1080\ndrain = 0\n";
        let mut client = rig.run(rig.bed.client(), "c.toml", config)?;
        let are_tunnelled = || -> Result<Vec<bool>> {
            let connect = |to| source_of(&try_connect(rig.lan(), to, PATIENCE)?);
            let seen = [
                connect("10.9.0.2:22")?,
                connect(ECHO)?,
                connect(ECHO_V6)?,
                outside(&bind(rig.lan(), "0.0.0.0:0")?, ECHO, 100)?,
            ];
            Ok(seen.map(is_bonded).into())
        };
        for (line, expected) in [
            ("bypass = ['port:7']", [true, false, false, false]),
            ("bypass_source = ['02:00:00:00:00:08']", [true; 4]),
            ("bypass_source = ['02-00-00-00-00-07']", [false; 4]),
        ] {
            std::fs::write(rig.file("c.toml"), format!("{config}{line}"))?;
            client.signal(Signal::SIGHUP)?;
            eventually(|| {
                ensure!(are_tunnelled()? == expected, "{line}");
                Ok(())
            })?;
        }
        Ok(())
    });
}

#[test]
fn a_name_that_a_proxy_is_told_is_bypassed_too() {
    live_test(|| {
        let rig = Rig::new()?;
        name_server(&rig, "10.9.0.1", &[SITE])?;
        serve_sources(rig.bed.server(), "[::]:22")?;
        let _server = rig.server(ALLOW)?;
        let line = format!("client {CLIENT_FLAGS} --bypass video.test");
        let _client = rig.with_name_server(rig.bed.client(), "10.9.0.1", &line)?;
        assert!(!is_bonded(source_of(&rig.socks("cdn.video.test:22")?)?));
        assert!(is_bonded(source_of(&rig.socks("10.9.0.2:22")?)?));
        Ok(())
    });
}
