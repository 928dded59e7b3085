//! Times a fetch on a new SOCKS5 connection, over a near and a far link, against what the links
//! allow.

use std::{
    io::{Read, Write},
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use mpstack_lab::live::{
    http::{HttpClient, HttpServer},
    testbed::{Link, Testbed, Transport, acquire_privilege},
};

const SIZE: u64 = 150_000;
const MBIT: f64 = 100.0;
const NEAR_MS: u64 = 10;
const FAR_MS: u64 = 100;
const UNTIMED: usize = 3;
const TIMED: usize = 20;
const GAP: Duration = Duration::from_millis(150);
/// The greeting, and CONNECT to 127.0.0.1:8000.
const SOCKS_REQUEST: [u8; 13] = [5, 1, 0, 5, 1, 0, 1, 127, 0, 0, 1, 0x1f, 0x40];

fn main() -> Result<()> {
    if let Err(error) = acquire_privilege() {
        eprintln!("cannot run this benchmark here: {error:#}");
        return Ok(());
    }
    // The near link has delivered everything before the far one's first byte could arrive.
    let limit = NEAR_MS as f64 + SIZE as f64 * (1514.0 / 1420.0) * 8.0 / (MBIT * 1e3);
    println!("ms beyond SOCKS5's round trip; the links allow {limit:.1}");
    println!("carrier   first    mean  median");
    for carrier in ["tun", "udp"] {
        let mut times = measure(carrier)?;
        let first = times[0];
        let timed = &mut times[UNTIMED..];
        timed.sort_by(f64::total_cmp);
        let (mean, median) = (timed.iter().sum::<f64>() / TIMED as f64, timed[TIMED / 2]);
        println!("{carrier:7} {first:7.1} {mean:7.1} {median:7.1}");
    }
    Ok(())
}

fn measure(carrier: &str) -> Result<Vec<f64>> {
    let [near, far] = [NEAR_MS, FAR_MS].map(|rtt| Link::emulated(MBIT, rtt));
    let bed = Testbed::builder().path(near).path(far).nat(true).build()?;
    let (client, server) = (bed.client(), bed.server());
    let _web = HttpServer::start(server.listen(Transport::Tcp, "127.0.0.1:8000".parse()?)?)?;
    let folder = tempfile::tempdir()?;
    let key = folder.path().join("key").display().to_string();
    server.run(&format!("mpstackd keygen {key}"))?;
    let both = format!("--key-file {key} --carrier {carrier}");
    let _daemons = [
        server.mpstackd(&format!(
            "server --listen 10.9.0.2:4500 --allow 127.0.0.1 {both}"
        ))?,
        client.mpstackd(&format!(
            "client --server 10.9.0.2:4500 --socks 1080 {both}"
        ))?,
    ];
    sleep(Duration::from_secs(1));

    let fetch = |_| {
        sleep(GAP);
        let start = Instant::now();
        let mut stream = client.connect(Transport::Tcp, "127.0.0.1:1080".parse()?)?;
        stream.write_all(&SOCKS_REQUEST)?;
        let mut replies = [0; 12];
        stream.read_exact(&mut replies)?;
        ensure!(replies[3] == 0, "the SOCKS5 proxy replied {}", replies[3]);
        HttpClient::new(stream).get(SIZE)?;
        Ok(start.elapsed().as_secs_f64() * 1e3 - NEAR_MS as f64)
    };
    (0..UNTIMED + TIMED).map(fetch).collect()
}
