//! What the HTTP proxy makes of plain requests.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::TcpStream,
};

use anyhow::Result;
use mpstack_lab::live::{http::HttpClient, testbed::live_test};

use crate::rig::{Rig, WEB, assert_reset};

fn read_head(stream: &TcpStream) -> Result<String> {
    let (mut reader, mut head) = (BufReader::with_capacity(1, stream), String::new());
    while !head.ends_with("\r\n\r\n") && reader.read_line(&mut head)? > 0 {}
    Ok(head)
}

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
                    "POST /?q=1 HTTP/1.1\r\nHost: {address}\r\nContent-Length: 2\r\nX-Kept: 1\r\n\r\n"
                );
                assert_eq!(read_head(origin)?, expected);
                origin.read_exact(&mut [0; 2])?;
                origin.write_all(b"HTTP/1.1 204 Fine\r\nKeep-Alive: timeout=5\r\n\r\n")?;
                assert_eq!(read_head(&proxy)?, "HTTP/1.1 204 Fine\r\n\r\n");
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
