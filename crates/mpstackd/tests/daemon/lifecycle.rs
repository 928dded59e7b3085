//! Reloading, draining and being killed.

use std::{
    fs,
    io::{ErrorKind, Read, Write},
    net::Shutdown,
};

use mpstack_lab::live::{
    http::HttpClient,
    testbed::{Signal, Transport, live_test},
};

use crate::rig::{PATIENCE, Rig, WEB, assert_reset, status};

#[test]
fn sighup_changes_paths_and_scheduler_under_an_open_connection() {
    live_test(|| {
        let rig = Rig::new()?;
        let config = rig.file("client.toml");
        let write = |rest: &str| {
            let base = "role = 'client'\nserver = '10.9.0.2:4500'\nkey_file = 'key'\nsocks = 1080\nadmin = 9100";
            fs::write(&config, format!("{base}\n{rest}"))
        };
        write("scheduler = 'minrtt'\n[[path]]\ninterface = 'wan1'")?;
        let _server = rig.server("")?;
        let mut client = rig
            .bed
            .client()
            .mpstackd(&format!("run --config {config}"))?;
        let mut web = HttpClient::new(rig.socks(WEB)?);

        for (bad, complaint) in [
            ("shceduler = 'sttf'", "line 6"),
            ("scheduler = 'sttf'\npath = 'wan9'", "wan9"),
        ] {
            write(bad)?;
            client.signal(Signal::SIGHUP)?;
            client.wait_for_log(complaint, PATIENCE)?;
            let kept = status(rig.bed.client())?;
            assert!(
                kept["scheduler"] == "minrtt" && kept["paths"][0]["name"] == "wan1",
                "{kept:#}"
            );
        }

        write("scheduler = 'STTF'\ncc = 'olia'\n[[path]]\ninterface = 'wan2'")?;
        client.signal(Signal::SIGHUP)?;
        client.wait_for_log("`cc` takes effect at the next start", PATIENCE)?;
        rig.client_until(|status| {
            status["scheduler"] == "sttf" && status["paths"][0]["name"] == "wan2"
        })?;
        rig.bed.cut(0)?;
        Ok(web.get(1_000_000)?)
    });
}

#[test]
fn sigterm_lets_open_connections_finish_and_a_second_one_resets_them() {
    live_test(|| {
        let rig = Rig::new()?;
        let mut server = rig.daemon(
            rig.bed.server(),
            "server --listen 10.9.0.2:4500 --allow 127.0.0.1 --drain 600",
        )?;
        let mut client = rig.daemon(
            rig.bed.client(),
            "client --server 10.9.0.2:4500 --socks 1080 --admin 9100 --drain 600",
        )?;
        let (mut finishing, lingering) = (HttpClient::new(rig.socks(WEB)?), rig.socks(WEB)?);
        client.signal(Signal::SIGTERM)?;
        server.signal(Signal::SIGTERM)?;
        rig.client_until(|status| status["draining"] == true)?;
        finishing.get(5_000_000)?;
        assert!(rig.local(1080).is_err());
        drop(finishing);

        client.signal(Signal::SIGTERM)?;
        assert_reset(&lingering);
        assert!(client.wait(PATIENCE)?.success() && server.wait(PATIENCE)?.success());
        Ok(())
    });
}

#[test]
fn the_tunnel_returns_after_either_daemon_is_killed() {
    live_test(|| {
        // On UDP a new client has new ports, so nobody is there to reset the old one's connections.
        for flags in ["--carrier tun", "--carrier udp --timeout 4"] {
            let rig = Rig::new()?;
            let (mut server, mut client) = (rig.server(flags)?, rig.client(flags)?);
            let (backend, address) = rig.backend()?;
            for kill_server in [true, false] {
                rig.warmed(8)?;
                let (near, (far, _)) = (rig.socks(&address)?, backend.accept()?);
                far.set_read_timeout(Some(PATIENCE))?;
                let (victim, cut, mut survivor) = match kill_server {
                    true => (&mut server, far, near),
                    false => (&mut client, near, far),
                };
                (&cut).write_all(b"x")?;
                survivor.read_exact(&mut [0])?;
                victim.signal(Signal::SIGKILL)?;
                victim.wait(PATIENCE)?;
                assert_reset(&cut);
                *victim = if kill_server {
                    rig.server(flags)?
                } else {
                    rig.client(flags)?
                };
                rig.fetch(100_000)?;
                // The reset answers the next packet, which may have been a late acknowledgement.
                match survivor.write_all(b"anyone there?") {
                    Ok(()) => assert_reset(&survivor),
                    Err(error) => assert_eq!(error.kind(), ErrorKind::ConnectionReset),
                }
            }
        }
        Ok(())
    });
}

#[test]
fn a_client_waits_for_a_server_that_starts_later() {
    live_test(|| {
        let rig = Rig::new()?;
        let _client = rig.client("")?;
        rig.client_until(|status| status["tunnel"]["state"] == "down")?;
        assert_eq!(rig.socks_reply(WEB)?.0, 1);
        let _server = rig.server("")?;
        assert_eq!(rig.warmed(8)?["tunnel"]["state"], "up");
        Ok(())
    });
}

#[test]
fn a_new_flow_gets_past_warm_connections_that_lead_nowhere() {
    live_test(|| {
        let rig = Rig::new()?;
        let (_server, _client) = (rig.server("")?, rig.client("")?);
        rig.warmed(8)?;
        // The old connections vanish without a reset, as when a balancer's server loses power.
        let _standby = rig.daemon(
            rig.bed.server(),
            "server --listen 10.9.0.2:4501 --allow 127.0.0.1",
        )?;
        rig.bed.router().nft(
            "table ip standby {
                chain turn { type nat hook prerouting priority dstnat; tcp dport 4500 dnat to 10.9.0.2:4501; }
                chain lose { type filter hook forward priority 0; tcp dport 4500 drop; }
            }",
        )?;
        rig.fetch(100_000)
    });
}

#[test]
fn a_second_signal_ends_the_wait_for_a_close_that_nobody_answers() {
    live_test(|| {
        let rig = Rig::new()?;
        let backend = rig
            .bed
            .server()
            .listen(Transport::Mptcp, "10.9.0.2:81".parse()?)?;
        let flags = "client --forward 8002=10.9.0.2:81 --admin 9100 --drain 600 --timeout 600";
        let mut client = rig.bed.client().mpstackd(flags)?;
        let (mut near, (far, _)) = (rig.local(8002)?, backend.accept()?);
        far.shutdown(Shutdown::Write)?;
        assert_eq!(near.read(&mut [0])?, 0);
        rig.bed.cut(0)?;
        rig.bed.cut(1)?;
        near.write_all(b"never acknowledged")?;
        drop(near);
        rig.client_until(|status| status["connections"]["open"] == 0)?;

        client.signal(Signal::SIGTERM)?;
        rig.client_until(|status| status["draining"] == true)?;
        client.signal(Signal::SIGTERM)?;
        assert!(client.wait(PATIENCE)?.success());
        Ok(())
    });
}

#[test]
fn sighup_takes_a_new_key_and_ends_the_old_ones_connections() {
    live_test(|| {
        let rig = Rig::new()?;
        let (mut server, mut client) = (rig.server("")?, rig.client("")?);
        let mut web = HttpClient::new(rig.socks(WEB)?);

        // Neither the same key nor a damaged file changes anything.
        server.signal(Signal::SIGHUP)?;
        server.wait_for_log("reloaded the key", PATIENCE)?;
        fs::write(rig.file("key"), "mpstack-key-v1 12")?;
        server.signal(Signal::SIGHUP)?;
        server.wait_for_log("not a usable key file", PATIENCE)?;
        web.get(1000)?;

        fs::remove_file(rig.file("key"))?;
        let keygen = format!("mpstackd keygen {}", rig.file("key"));
        rig.bed.server().run(&keygen)?;
        server.signal(Signal::SIGHUP)?;
        assert_reset(web.stream());
        assert_eq!(rig.socks_reply(WEB)?.0, 1);

        client.signal(Signal::SIGHUP)?;
        client.wait_for_log("reloaded the key", PATIENCE)?;
        rig.fetch(1000)
    });
}

#[test]
fn settings_that_are_likely_mistakes_get_a_warning() {
    live_test(|| {
        let rig = Rig::new()?;
        let server = rig.daemon(rig.bed.server(), "server --listen 4500")?;
        server.wait_for_log("which no other host can reach", PATIENCE)?;
        let client = rig.client("--transparent wan2 --http-proxy 0.0.0.0:3128")?;
        client.wait_for_log("\"wan2\" is an uplink", PATIENCE)?;
        client.wait_for_log("http-proxy on 0.0.0.0:3128 asks for no password", PATIENCE)
    });
}
