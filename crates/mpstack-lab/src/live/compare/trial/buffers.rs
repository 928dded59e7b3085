//! How much the proxies hold: for readers that have stopped, and ahead of a slow uplink.

use std::io::{ErrorKind, Write};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::{Measurement, Session};
use crate::live::http::{HttpClient, Transfer, pattern};

pub const STOPPED_READERS: usize = 1000;
/// Linux doubles what it is asked for, so this makes a buffer of 64 kB.
const SOCKET_BUFFER: usize = 32_000;
const ENDLESS: u64 = 1 << 50;
pub const TIME: Duration = Duration::from_secs(10);

/// Asks for endless downloads and reads none of them. Then times one that is read.
pub fn run_stopped_readers(session: &Session<'_>) -> Result<Measurement> {
    let entrance = session.entrance(0);
    let first = session.connect()?;
    // The kernel's limit on TCP memory is for the whole machine, so keep both applications' socket
    // buffers small.
    session.limit_web_buffer(SOCKET_BUFFER)?;
    let stop_reading = |_| {
        let stream =
            entrance.connect_with(|socket| socket.set_recv_buffer_size(SOCKET_BUFFER / 4))?;
        let mut client = HttpClient::new(stream);
        client.request(ENDLESS)?;
        Ok(client.into_stream())
    };
    session.play(|| {
        let _readers: Vec<_> = (0..STOPPED_READERS)
            .map(stop_reading)
            .collect::<Result<_>>()?;
        sleep(TIME);
        let download = Transfer::download(first)?;
        sleep(TIME / 5);
        let megabits = download.received() as f64 * 8e-6;
        download.stop()?;
        Ok(Measurement {
            goodput_mbit: Some(megabits / (TIME / 5).as_secs_f64()),
            ..Measurement::default()
        })
    })
}

/// The most that an uploader has written and the origin not read, in seconds at the upload's rate.
pub fn run_uploader(session: &Session<'_>) -> Result<Measurement> {
    let _first = session.connect()?;
    let entrance = session.entrance(0);
    let mut stream = entrance.connect_with(|socket| socket.set_send_buffer_size(SOCKET_BUFFER))?;
    let head = format!("POST /sink HTTP/1.1\r\nHost: lab\r\nContent-Length: {ENDLESS}\r\n\r\n");
    session.play(|| {
        stream.write_all(head.as_bytes())?;
        stream.set_write_timeout(Some(Duration::from_millis(20)))?;
        let (began, mut written, mut most_ahead) = (Instant::now(), 0, 0);
        while began.elapsed() < TIME {
            match stream.write(pattern(written, 8192)) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                result => written += result? as u64,
            }
            most_ahead = most_ahead.max(written - session.web.uploaded_bytes());
        }
        let rate = session.web.uploaded_bytes().max(1) as f64 / began.elapsed().as_secs_f64();
        Ok(Measurement {
            goodput_mbit: Some(rate * 8e-6),
            ahead_s: Some(most_ahead as f64 / rate),
            ..Measurement::default()
        })
    })
}
