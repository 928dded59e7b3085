//! What the HTTP proxy makes of plain requests.

use std::{
    io::{Read, Write},
    net::Shutdown,
    thread,
    time::Duration,
};

use mpstack_lab::live::{
    http::{HttpClient, pattern},
    testbed::live_test,
};

use crate::rig::{Rig, WEB, assert_reset, read_head, reset_when_acknowledged};

#[test]
fn each_request_on_a_connection_goes_to_its_own_origin() {
    live_test(|| {
        let rig = Rig::new()?;
        let (_server, _client) = (rig.server("")?, rig.client("--http-proxy 3128")?);
        let mut proxy = rig.local(3128)?;
        for _ in 0..2 {
            let (backend, address) = rig.backend()?;
            let mut origin = None;
            for _ in 0..2 {
                write!(
                    proxy,
                    "POST http://user@{address}?q=1 HTTP/1.1\r\nHost: other\r\nContent-Length: 2\r\nX-Kept: 1\r\n\
                     Proxy-Authorization: secret\r\nConnection: X-Hop\r\nX-Hop: 1\r\n\r\nhi"
                )?;
                let mut origin = &*origin.get_or_insert_with(|| backend.accept().unwrap().0);
                let expected = format!(
                    "POST /?q=1 HTTP/1.1\r\nHost: {address}\r\nContent-Length: 2\r\nX-Kept: 1\r\n\
                     via: 1.1 mpstackd\r\n\r\n"
                );
                assert_eq!(read_head(origin)?, expected);
                origin.read_exact(&mut [0; 2])?;
                origin.write_all(b"HTTP/1.1 204 Fine\r\nKeep-Alive: timeout=5\r\n\r\n")?;
                assert_eq!(
                    read_head(&proxy)?,
                    "HTTP/1.1 204 Fine\r\nvia: 1.1 mpstackd\r\n\r\n"
                );
            }
        }

        // Bytes right behind a CONNECT belong to the new flow.
        write!(
            proxy,
            "CONNECT {WEB} HTTP/1.1\r\n\r\nGET /bytes/70000 HTTP/1.1\r\n\r\n"
        )?;
        assert!(read_head(&proxy)?.starts_with("HTTP/1.1 200 "));
        let mut web = HttpClient::new(proxy);
        web.receive(70_000, |_| true)?;
        Ok(web.post(3_000_000)?)
    });
}

#[test]
fn failures_have_their_status_or_end_in_a_reset() {
    live_test(|| {
        let rig = Rig::new()?;
        let (_server, _client) = (rig.server("")?, rig.client("--http-proxy 3128")?);
        for (request, code) in [
            ("GET http://10.9.0.2:8000/", 403),
            ("CONNECT 10.9.0.2:8000", 403),
            ("CONNECT 127.0.0.1:1", 502),
            ("GET http://127.0.0.1:99999/", 400),
            ("GET ftp://127.0.0.1/", 400),
            ("CONNECT 127.0.0.1", 400),
            ("GET /", 400),
            ("\x01", 400),
        ] {
            let mut proxy = rig.local(3128)?;
            write!(proxy, "{request} HTTP/1.1\r\n\r\n")?;
            let head = read_head(&proxy)?;
            assert!(
                head.starts_with(&format!("HTTP/1.1 {code} ")),
                "{request}: {head}"
            );
        }

        let (backend, address) = rig.backend()?;
        let mut proxy = rig.local(3128)?;
        write!(proxy, "GET http://{address}/ HTTP/1.0\r\n\r\n")?;
        let (mut origin, _) = backend.accept()?;
        read_head(&origin)?;
        origin.write_all(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n")?;
        drop(origin);
        assert_reset(&proxy);
        Ok(())
    });
}

#[test]
fn a_crowd_of_long_unfinished_heads_loses_its_oldest_and_keeps_nobody_out() {
    live_test(|| {
        let rig = Rig::new()?;
        let (_server, _client) = (rig.server("")?, rig.client("--http-proxy 3128")?);
        let begin = |length| {
            let mut proxy = rig.local(3128)?;
            // A head counts whether or not it is the connection's first.
            write!(proxy, "GET / HTTP/1.1\r\n\r\n")?;
            let refusal = read_head(&proxy)?;
            assert!(refusal.starts_with("HTTP/1.1 400 "), "{refusal}");
            assert_ne!(proxy.read(&mut [0; 500])?, 0);
            write!(proxy, "CONNECT {WEB} HTTP/1.1\r\nX: {}", "x".repeat(length))?;
            anyhow::Ok(proxy)
        };
        let (short, oldest) = (begin(8_000)?, begin(100_000)?);
        let mut crowd = (0..40)
            .map(|_| begin(100_000))
            .collect::<Result<Vec<_>, _>>()?;
        assert_reset(&oldest);
        for mut proxy in [short, crowd.remove(39)] {
            write!(proxy, "\r\n\r\n")?;
            assert!(read_head(&proxy)?.starts_with("HTTP/1.1 200 "));
        }
        Ok(())
    });
}

#[test]
fn the_origin_answers_an_expectation() {
    live_test(|| {
        let rig = Rig::new()?;
        let (_server, _client) = (rig.server("")?, rig.client("--http-proxy 3128")?);
        let (backend, address) = rig.backend()?;
        let ask = || {
            let mut proxy = rig.local(3128)?;
            let rest = "Content-Length: 2\r\nExpect: 100-continue";
            write!(proxy, "PUT http://{address}/ HTTP/1.1\r\n{rest}\r\n\r\n")?;
            let (origin, _) = backend.accept()?;
            assert!(read_head(&origin)?.contains("Expect: 100-continue"));
            anyhow::Ok((proxy, origin))
        };

        let (proxy, mut origin) = ask()?;
        origin.write_all(b"HTTP/1.1 413 Too Large\r\nContent-Length: 0\r\n\r\n")?;
        assert!(read_head(&proxy)?.starts_with("HTTP/1.1 413 "));

        let (mut proxy, mut origin) = ask()?;
        origin.write_all(b"HTTP/1.1 100 Continue\r\n\r\n")?;
        assert!(read_head(&proxy)?.starts_with("HTTP/1.1 100 "));
        proxy.write_all(b"hi")?;
        origin.read_exact(&mut [0; 2])?;

        // Neither side need heed the expectation.
        let (mut proxy, mut origin) = ask()?;
        proxy.write_all(b"hi")?;
        Ok(origin.read_exact(&mut [0; 2])?)
    });
}

#[test]
fn a_half_closed_client_gets_all_that_the_origin_sent() {
    const SIZE: usize = 100_000;
    live_test(|| {
        let rig = Rig::new()?;
        let (_server, _client) = (rig.server("")?, rig.client("--http-proxy 3128")?);
        let (backend, address) = rig.backend()?;
        for promised in [SIZE, SIZE + 1] {
            let mut proxy = rig.local(3128)?;
            write!(proxy, "GET http://{address}/ HTTP/1.1\r\n\r\n")?;
            proxy.shutdown(Shutdown::Write)?;
            let (mut origin, _) = backend.accept()?;
            read_head(&origin)?;
            write!(
                origin,
                "HTTP/1.1 200 OK\r\nContent-Length: {promised}\r\n\r\n"
            )?;
            origin.write_all(pattern(0, SIZE as u64))?;
            reset_when_acknowledged(origin)?;
            thread::sleep(Duration::from_millis(200));

            read_head(&proxy)?;
            let mut body = Vec::new();
            let is_clean = proxy.read_to_end(&mut body).is_ok();
            assert_eq!((body.len(), is_clean), (SIZE, promised == SIZE));
        }
        Ok(())
    });
}
