//! Many connections in one group, and the controller that they share by default.

mod low_queue;
mod sharing;

use std::net::SocketAddr;
use std::time::Duration;

use mpstack_core::{ConnectionConfig, Group};
use mpstack_sim::{Network, SimError, Socket};

use crate::support::*;

/// What one client and the server keep for the connections between them.
struct Household {
    client: u8,
    config: ConnectionConfig,
    server: SocketAddr,
}

impl Household {
    fn new(net: &mut Network, client: u8, config: ConnectionConfig) -> Result<Self, SimError> {
        Ok(Self {
            client,
            server: net.open_port(config.clone().group(Group::new()))?,
            config: config.group(Group::new()),
        })
    }

    /// The client's ends of connections that have had time to join.
    fn open(&self, net: &mut Network, count: usize) -> Result<Vec<Socket>, SimError> {
        let mut connect = || net.connect_from(self.client, self.server, self.config.clone());
        let sockets = (0..count).map(|_| Ok(connect()?.0)).collect();
        net.run_for(secs(1))?;
        sockets
    }

    fn download(&self, net: &mut Network, count: usize) -> Result<Vec<Socket>, SimError> {
        let readers = self.open(net, count)?;
        (readers.iter()).for_each(|reader| net.send(reader.peer(), ENDLESS));
        Ok(readers)
    }
}

/// Runs `during`, and returns each reader's Mbit/s meanwhile.
fn rates<T>(
    net: &mut Network,
    readers: &[Socket],
    during: impl FnOnce(&mut Network) -> Result<T, SimError>,
) -> Result<(Vec<f64>, T), SimError> {
    let read = |net: &Network| -> Vec<u64> {
        let statuses = readers.iter().map(|&reader| net.status(reader));
        statuses.map(|status| status.received).collect()
    };
    let (began, before) = (net.now(), read(net));
    let result = during(net)?;
    let seconds = (net.now() - began).as_secs_f64();
    let grown = read(net).into_iter().zip(before);
    let mbit = grown.map(|(after, before)| (after - before) as f64 * 8e-6 / seconds);
    Ok((mbit.collect(), result))
}

/// The 95th percentile of 60 exchanges.
fn chat_p95(net: &mut Network, chat: Socket) -> Result<Duration, SimError> {
    let mut times = Vec::new();
    for _ in 0..60 {
        times.push(exchange(net, chat)?);
        net.run_for(ms(23))?;
    }
    times.sort();
    Ok(times[56])
}

/// The payload that a link of this rate carries, in Mbit/s.
fn payload(mbit: f64) -> f64 {
    mbit * 1420.0 / 1514.0
}
