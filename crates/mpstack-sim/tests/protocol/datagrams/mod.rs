//! Datagram sessions: what calls, videos and QUIC get, and what faults and strangers cannot do.

mod calls;
mod fat_flows;
mod frames;
mod paths;
mod security;
mod sharing;

use mpstack_core::{ConnectionConfig, Group};
use mpstack_sim::{LinkConfig, Network, Path, Side, SimError, Socket};

use crate::support::*;

/// Rates down and up in Mbit/s, the round trip and the queue in ms.
fn link(down: f64, up: f64, rtt: u64, queue: u64) -> Path {
    let one_way = |mbit| LinkConfig::new(mbit).delay(ms(rtt) / 2).queue(ms(queue));
    Path::from_links(one_way(down), one_way(up)).nat(secs(30))
}

/// DSL and LTE.
fn home() -> Vec<Path> {
    vec![link(30.0, 6.0, 20, 200), link(40.0, 10.0, 50, 500)]
}

fn lossy(path: Path, share: f64) -> Path {
    path.links(|link| link.loss(share))
}

/// A session that is up, in one group at each end with the connections to come.
fn tunnel_of(
    paths: Vec<Path>,
    config: ConnectionConfig,
    duplicates: Option<f64>,
) -> Result<Network, SimError> {
    let [client, server] = Side::BOTH.map(|_| config.clone().group(Group::new()));
    let mut net = (Network::builder().paths(paths))
        .config_at(Side::Client, client.clone())
        .config_at(Side::Server, server.clone())
        .build();
    net.open_datagrams(&client, &server, duplicates);
    net.run_for(secs(3))?;
    Ok(net)
}

fn tunnel_with(paths: Vec<Path>, duplicates: Option<f64>) -> Result<Network, SimError> {
    tunnel_of(paths, config(), duplicates)
}

fn tunnel(paths: Vec<Path>) -> Result<Network, SimError> {
    tunnel_with(paths, None)
}

/// Starts endless transfers, and returns their readers.
fn transfers(net: &mut Network, from: Side, count: usize) -> Result<Vec<Socket>, SimError> {
    let start = |_| {
        let writer = net.connect()?.0.at(from);
        net.send(writer, ENDLESS);
        Ok(writer.peer())
    };
    (0..count).map(start).collect()
}

fn read_by(net: &Network, readers: &[Socket]) -> u64 {
    readers.iter().map(|&r| net.status(r).received).sum()
}

fn mbit(bytes: u64, seconds: u64) -> f64 {
    bytes as f64 * 8e-6 / seconds as f64
}

/// Runs an echo for so many seconds.
fn measure(
    net: &mut Network,
    mut echo: flows::Echo,
    time: u64,
) -> Result<flows::Quality, SimError> {
    flows::run(net, &mut [&mut echo], secs(time))?;
    echo.is_stopped = true;
    flows::run(net, &mut [&mut echo], secs(2))?;
    let quality = echo.quality(secs(0), net.now());
    println!("{quality:.2?}");
    Ok(quality)
}
