//! The Windows client under Wine. `MPSTACKD_EXE` names it.

use std::time::Duration;

use anyhow::{Context, Result};
use mpstack_lab::live::{
    http::HttpServer,
    testbed::{Link, Namespace, Testbed, Transport, live_test},
};

const PATIENCE: Duration = Duration::from_secs(90);
const LINK_MBIT: f64 = 10.0;
/// Of a frame, which is what a link's rate counts.
const PAYLOAD_SHARE: f64 = 1420.0 / 1514.0;

/// Returns Mbit/s. `meanwhile` runs once the download has begun.
fn curl(
    host: &Namespace,
    proxy: &str,
    size: u64,
    meanwhile: impl Fn() -> Result<()>,
) -> Result<f64> {
    let line = format!(
        "-sSf --noproxy none -x {proxy} -o /dev/null -w %{{speed_download}} http://127.0.0.1:8000/bytes/{size}"
    );
    let mut curl = host.spawn("curl", &Vec::from_iter(line.split(' ')))?;
    std::thread::sleep(Duration::from_secs(1));
    meanwhile()?;
    assert!(curl.wait(PATIENCE)?.success(), "{}", curl.stderr());
    Ok(curl.stdout().trim().parse::<f64>()? * 8e-6)
}

#[test]
fn curl_gets_both_links_and_survives_the_cut_of_either() {
    live_test(|| {
        let exe = std::env::var("MPSTACKD_EXE").context("run scripts/test-wine")?;
        let links = [20, 40].map(|rtt| Link::emulated(LINK_MBIT, rtt));
        let bed = links
            .into_iter()
            .fold(Testbed::builder(), |bed, link| bed.path(link))
            .nat(true)
            .build()?;
        let (server, laptop, folder) = (bed.server(), bed.client(), tempfile::tempdir()?);
        let _web = HttpServer::start(server.listen(Transport::Tcp, "127.0.0.1:8000".parse()?)?)?;
        let key = folder.path().join("key").display().to_string();
        server.run(&format!("mpstackd keygen {key}"))?;
        let _server = server.mpstackd(&format!(
            "server --listen 10.9.0.2:4500 --allow 127.0.0.1 --key-file {key}"
        ))?;
        let line = format!(
            "{exe} client --server 10.9.0.2:4500 --socks 1080 --http-proxy 3128 --key-file {key}"
        );
        let client = laptop.spawn("wine", &Vec::from_iter(line.split(' ')))?;
        client.wait_for_line("ready", PATIENCE)?;

        let proxies = ["socks5h://127.0.0.1:1080", "http://127.0.0.1:3128"];
        for proxy in proxies {
            let mbit = curl(laptop, proxy, 15_000_000, || Ok(()))?;
            let share = mbit / (2.0 * LINK_MBIT * PAYLOAD_SHARE);
            println!(
                "{proxy}: {mbit:.1} Mbit/s, {:.0}% of both links",
                share * 100.0
            );
        }
        for link in [0, 1] {
            assert!(bed.uplink_bytes(link)?.received > 10_000_000);
        }
        for (link, proxy) in proxies.into_iter().enumerate() {
            curl(laptop, proxy, 6_000_000, || bed.cut(link))?;
            bed.mend(link)?;
        }
        Ok(())
    });
}
