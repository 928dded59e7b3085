//! A server that goes silent or is gone, and what takes its place.

use std::{
    io::ErrorKind,
    net::{TcpStream, UdpSocket},
    thread,
    time::{Duration, Instant},
};

use mpstack_lab::live::{
    http::{HttpClient, Transfer},
    testbed::{Link, Signal, live_test},
};
use serde_json::Value;

use crate::rig::{CARRIERS, PATIENCE, Rig, WEB, in_parallel, status};

const ORIGIN: &str = "10.9.0.2:8000";

fn is_up_at(server: &str) -> impl Fn(&Value) -> bool {
    move |status| status["tunnel"]["server"] == server && status["tunnel"]["state"] == "up"
}

#[test]
fn the_next_server_takes_over_until_the_first_returns() {
    live_test(|| {
        in_parallel(CARRIERS, |carrier| {
            let (rig, flags) = (Rig::new()?, format!("--carrier {carrier}"));
            let mut first = rig.server(&flags)?;
            let second = format!("server --listen 10.9.0.2:4501 --allow 127.0.0.1 {flags}");
            let _second = rig.daemon(rig.bed.server(), &second)?;
            let client = rig.client(&format!("--server 10.9.0.2:4501 --warm 2 {flags}"))?;
            let mut open = HttpClient::new(rig.socks(WEB)?);

            rig.silence(4500, true)?;
            rig.fetch(100_000)?;
            client.wait_for_log("the tunnel to 10.9.0.2:4500 is down: no answer", PATIENCE)?;
            let seen = rig.client_until(is_up_at("10.9.0.2:4501"))?;
            assert_eq!(seen["tunnel"]["servers"][0]["state"], "down");

            rig.silence(4500, false)?;
            rig.client_until(is_up_at("10.9.0.2:4500"))?;
            open.get(1000)?;
            rig.fetch(1000)?;
            assert_eq!(status(rig.bed.server())?["connections"]["total"], 2);

            first.signal(Signal::SIGKILL)?;
            first.wait(PATIENCE)?;
            rig.fetch(100_000)
        })
    });
}

#[test]
fn a_silent_server_is_named_and_new_connections_fail_at_once() {
    live_test(|| {
        let rig = Rig::new()?;
        let _server = rig.server("--allow 10.9.0.2")?;
        let client = rig.client("--transparent lan0 --warm 2")?;
        let from_lan = || rig.lan().enter(|| TcpStream::connect(ORIGIN));
        rig.warmed(2)?;
        rig.silence(4500, true)?;

        // No flow has to find out.
        let seen = rig.client_until(|status| status["tunnel"]["state"] == "down")?;
        for path in seen["paths"].as_array().unwrap() {
            let reason = path["reason"].as_str().unwrap_or_default();
            assert!(
                path["state"] == "no-server" && reason.contains("10.9.0.2:4500"),
                "{path}"
            );
        }
        // Had each to wait for an answer, these would outlast our patience.
        let start = Instant::now();
        for _ in 0..30 {
            assert_eq!(rig.socks_reply(WEB)?.0, 1);
        }
        while from_lan()?.err().map(|error| error.kind()) != Some(ErrorKind::ConnectionRefused) {
            assert!(start.elapsed() < PATIENCE);
        }
        assert!(start.elapsed() < PATIENCE);
        assert!(
            !client.stderr().contains("is silent"),
            "{}",
            client.stderr()
        );

        rig.silence(4500, false)?;
        rig.client_until(|_| from_lan().is_ok_and(|stream| stream.is_ok()))?;
        rig.fetch(1000)
    });
}

#[test]
fn when_down_direct_goes_around_the_tunnel_but_not_to_this_host() {
    live_test(|| {
        let rig = Rig::new()?;
        let _own = rig
            .bed
            .client()
            .enter(|| std::net::TcpListener::bind("[::]:8000"))??;
        let client = rig.client("--when-down direct --transparent lan0 --warm 2")?;
        let fetch_both_ways = || {
            HttpClient::new(rig.socks(ORIGIN)?).get(300_000)?;
            HttpClient::new(rig.lan().enter(|| TcpStream::connect(ORIGIN))??).post(300_000)?;
            anyhow::Ok(())
        };
        fetch_both_ways()?;
        client.wait_for_log("new connections go direct", PATIENCE)?;
        let own =
            "127.0.0.1 localhost 0.0.0.0 [::1] [::ffff:127.0.0.1] 10.7.0.1 10.1.2.2 [fd00:1:1::2]";
        for host in own.split(' ') {
            assert_eq!(rig.socks_reply(&format!("{host}:8000"))?.0, 2, "{host}");
        }

        let _server = rig.server("--allow 10.9.0.2")?;
        rig.client_until(is_up_at("10.9.0.2:4500"))?;
        fetch_both_ways()?;
        assert_eq!(status(rig.bed.server())?["connections"]["total"], 2);
        rig.silence(4500, true)?;
        fetch_both_ways()
    });
}

#[test]
fn a_crowded_link_is_not_taken_for_a_dead_server() {
    live_test(|| {
        let rig = Rig::with_links([Link::emulated(0.5, 300), Link::emulated(0.25, 600)])?;
        for path in 0..2 {
            let bloat = Duration::from_secs(5);
            rig.bed.reconfigure(path, |_, link| link.queue(bloat))?;
        }
        let (_server, client) = (rig.server("--cc cubic")?, rig.client("--warm 2")?);
        let download = || anyhow::Ok(Transfer::download(HttpClient::new(rig.socks(WEB)?))?);
        let downloads = [download()?, download()?];
        // Somebody else's burst puts 2.5 s of queue before every answer, at once. The client bears
        // a silence of 1.4 s and three round trips, which is 3.2 s here at the least.
        let sender = rig.bed.server().enter(|| UdpSocket::bind("0.0.0.0:0"))??;
        downloads[0].wait_for_more(20_000)?;
        let before = rig.bed.uplink_bytes(0)?.received;
        for (uplink, count) in [("10.1.1.2:9", 125), ("10.1.2.2:9", 62)] {
            (0..count).try_for_each(|_| sender.send_to(&[0; 1200], uplink).map(drop))?;
        }
        thread::sleep(Duration::from_secs(6));
        assert!(rig.bed.uplink_bytes(0)?.received - before > 150_000);
        rig.fetch(1000)?;
        assert!(!client.stderr().contains("is down"), "{}", client.stderr());
        Ok(())
    });
}

#[test]
fn no_new_connection_fails_while_a_server_drains_and_another_stands_by() {
    live_test(|| {
        let rig = Rig::new()?;
        let serve = |port| {
            let flags = format!("server --listen 10.9.0.2:{port} --allow 127.0.0.1 --drain 600");
            rig.daemon(rig.bed.server(), &flags)
        };
        let (mut first, _second) = (serve(4500)?, serve(4501)?);
        let _client = rig.client("--server 10.9.0.2:4501 --warm 4")?;
        let mut open = HttpClient::new(rig.socks(WEB)?);
        thread::scope(|scope| {
            let fetch = |_: &_| (0..40).try_for_each(|_| rig.fetch(1000));
            let fetching = scope.spawn(move || in_parallel(0..4, fetch));
            rig.fetch(1000)?;
            first.signal(Signal::SIGTERM)?;
            fetching.join().unwrap()
        })?;
        Ok(open.get(1000)?)
    });
}
