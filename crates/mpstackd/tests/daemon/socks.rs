//! Flows through the tunnel, opened by SOCKS5.

use std::{
    io::{Read, Write},
    net::Shutdown,
    time::Duration,
};

use mpstack_lab::live::{
    http::{HttpClient, pattern},
    testbed::{Link, live_test},
};
use socket2::SockRef;

use crate::rig::{Rig, WEB, assert_reset, socks_request, status, status_until};

#[test]
fn reply_codes_tell_what_happened_at_the_server() {
    live_test(|| {
        let rig = Rig::new()?;
        rig.bed
            .server()
            .ip("route add unreachable 10.50.0.0/16\nroute add throw 10.51.0.0/16")?;
        let (_server, _client) = (
            rig.server("--allow ::1 --allow 10.48.0.0/12")?,
            rig.client("")?,
        );
        // A label this long fails in the resolver, before any query.
        let unresolvable = format!("{}.invalid:80", "a".repeat(70));
        for (to, code) in [
            (WEB, 0),
            ("[::1]:8000", 0),
            ("localhost:8000", 0),
            ("10.9.0.2:8000", 2),
            ("10.51.0.1:80", 3),
            ("10.50.0.1:80", 4),
            (&unresolvable, 4),
            ("127.0.0.1:1", 5),
        ] {
            assert_eq!(rig.socks_reply(to)?.0, code, "{to}");
        }
        Ok(())
    });
}

#[test]
fn early_data_half_closes_and_resets_pass_through() {
    live_test(|| {
        let rig = Rig::new()?;
        let (_server, _client) = (rig.server("")?, rig.client("")?);
        let (backend, address) = rig.backend()?;

        let mut near = rig.local(1080)?;
        near.write_all(&[&socks_request(&address)?[..], b"early"].concat())?;
        near.shutdown(Shutdown::Write)?;
        let (mut far, mut text) = (backend.accept()?.0, Vec::new());
        far.read_to_end(&mut text)?;
        far.write_all(&text)?;
        drop(far);
        near.read_to_end(&mut text)?;
        assert_eq!(text, b"early\x05\0\x05\0\0\x01\0\0\0\0\0\0early");

        for from_near in [true, false] {
            let ends = (rig.socks(&address)?, backend.accept()?.0);
            let (mut resetting, mut other) = if from_near { ends } else { (ends.1, ends.0) };
            resetting.write_all(b"last words")?;
            SockRef::from(&resetting).set_linger(Some(Duration::ZERO))?;
            drop(resetting);
            other.read_exact(&mut [0; 10])?;
            assert_reset(&other);
        }
        Ok(())
    });
}

#[test]
fn a_stalled_flow_holds_up_no_other() {
    live_test(|| {
        let rig = Rig::new()?;
        let (_server, _client) = (rig.server("")?, rig.client("--warm 1")?);
        let mut stalled = HttpClient::new(rig.socks(WEB)?);
        stalled.request(100_000_000)?;

        // This one is over for the client, while its last bytes wait at the server for a reader.
        let (backend, address) = rig.backend()?;
        SockRef::from(&backend).set_recv_buffer_size(4096)?;
        let mut near = rig.socks(&address)?;
        let (mut far, _) = backend.accept()?;
        far.shutdown(Shutdown::Write)?;
        near.set_write_timeout(Some(Duration::from_millis(200)))?;
        let mut sent = 0;
        while let Ok(len) = near.write(pattern(sent, u64::MAX)) {
            sent += len as u64;
        }
        drop(near);

        (0..5).try_for_each(|_| rig.fetch(500_000))?;
        assert_eq!(std::io::copy(&mut far, &mut std::io::sink())?, sent);
        Ok(stalled.receive(100_000_000, |_| true)?)
    });
}

#[test]
fn a_new_flow_needs_no_handshake_and_its_size_reaches_the_scheduler() {
    live_test(|| {
        let rig = Rig::with_links([Link::emulated(20.0, 10), Link::emulated(20.0, 10)])?;
        let (_server, _client) = (rig.server("--scheduler sos")?, rig.client("--warm 2")?);
        let before = rig.warmed(2)?;
        // From here on no connection can be opened or joined.
        rig.bed.router().nft(
            "table inet closed { chain in { type filter hook forward priority 0; tcp flags & syn == syn drop; }; }",
        )?;
        for _ in 0..4 {
            rig.fetch(300_000)?;
            rig.client_until(|status| status["tunnel"]["warm"] == 2)?;
        }
        let after = status(rig.bed.client())?;
        for path in 0..2 {
            let received = |status: &serde_json::Value| {
                status["paths"][path]["bytes_received"].as_u64().unwrap()
            };
            assert!(received(&after) - received(&before) > 200_000, "{after:#}");
        }
        let objects = &status(rig.bed.server())?["objects"];
        assert!(
            (300_000..301_000).contains(&objects["largest"].as_u64().unwrap()),
            "{objects}"
        );
        Ok(())
    });
}

#[test]
fn past_the_limit_connections_are_refused_and_the_rest_served() {
    live_test(|| {
        let rig = Rig::new()?;
        let _server = rig.server("--max-connections 2")?;
        let _client = rig.client("--max-connections 3")?;
        let (first, second) = (rig.socks(WEB)?, rig.socks(WEB)?);
        assert_eq!(rig.socks_reply(WEB)?.0, 1);
        rig.client_until(|status| status["connections"]["open"] == 2)?;
        let _silent = rig.local(1080)?;
        if let Ok(refused) = rig.local(1080) {
            assert_reset(&refused);
        }
        rig.client_until(|status| status["connections"]["refused"] == 1)?;

        HttpClient::new(first).get(100_000)?;
        status_until(rig.bed.server(), |status| {
            status["connections"]["open"] == 1
        })?;
        rig.client_until(|status| status["connections"]["open"] == 2)?;
        rig.fetch(100_000)?;
        Ok(HttpClient::new(second).get(100_000)?)
    });
}

#[test]
fn abandoned_connections_leave_nothing_behind() {
    live_test(|| {
        let rig = Rig::new()?;
        let (server, client) = (rig.server("")?, rig.client("--warm 0")?);
        let descriptors = || anyhow::Ok((server.open_descriptors()?, client.open_descriptors()?));
        let before = descriptors()?;
        for round in 0..200 {
            match round % 4 {
                0 => rig
                    .local(1080)?
                    .write_all(&socks_request(WEB)?[..round % 13])?,
                1 => rig.local(1080)?.write_all(&socks_request(WEB)?)?,
                2 => HttpClient::new(rig.socks(WEB)?).get_while(50_000_000, |_| false)?,
                _ => rig.fetch(1000)?,
            }
        }
        for host in [rig.bed.client(), rig.bed.server()] {
            status_until(host, |status| {
                status["connections"]["open"] == 0 && status["connections"]["per_worker"][0] == 0
            })?;
        }
        // The last status request may not have been closed yet.
        let after = descriptors()?;
        assert!(
            after.0 <= before.0 + 1 && after.1 <= before.1 + 1,
            "{before:?} then {after:?}"
        );
        Ok(())
    });
}
