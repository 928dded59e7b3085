//! The usual network, and ways to watch it.

pub mod boxes;
pub mod flows;

use std::{cell::RefCell, rc::Rc, time::Duration};

use mpstack_core::{ConnectionConfig, Health, SubflowState};
use mpstack_sim::{MptcpOption, Network, NetworkBuilder, Path, Segment, Side, SimError, Socket};
use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{IpProtocol, IpRepr};

pub type Outcome = Result<(), SimError>;

pub const A: usize = 0;
pub const B: usize = 1;
pub const MB: u64 = 1_000_000;
/// More than a test ever gets through.
pub const ENDLESS: u64 = 1 << 50;

pub fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

pub fn config() -> ConnectionConfig {
    ConnectionConfig::default()
}

/// A is 50 Mbit/s at 20 ms and B is 30 Mbit/s at 60 ms. Both NATs forget a flow after 60 s.
pub fn usual_paths() -> [Path; 2] {
    [Path::new(50.0, ms(20)), Path::new(30.0, ms(60))].map(|path| path.nat(secs(60)))
}

pub fn usual() -> NetworkBuilder {
    Network::builder().paths(usual_paths())
}

/// Payload that has reached `side` over `path`.
pub fn carried(net: &Network, path: usize, side: Side) -> u64 {
    net.traffic(path, side).payload_delivered
}

/// Runs until `path` has brought `side` more than any probe would.
pub fn wait_until_used(net: &mut Network, path: usize, side: Side, limit: Duration) -> Outcome {
    let goal = carried(net, path, side) + 100_000;
    net.run_until(limit, |net| carried(net, path, side) > goal)
}

/// Runs for `time`, and returns the rate at which `reader` read meanwhile.
pub fn mbit_over(net: &mut Network, reader: Socket, time: Duration) -> Result<f64, SimError> {
    let before = net.status(reader).received;
    net.run_for(time)?;
    Ok((net.status(reader).received - before) as f64 * 8e-6 / time.as_secs_f64())
}

/// Runs for `time`, and returns the longest that `reader` went without a byte.
pub fn longest_gap(
    net: &mut Network,
    reader: Socket,
    time: Duration,
) -> Result<Duration, SimError> {
    let (mut last_read, mut longest) = (net.now(), Duration::ZERO);
    net.run_for_or_until(time, |net| {
        longest = longest.max(net.now() - last_read);
        last_read = last_read.max(net.status(reader).received_at);
        false
    })?;
    Ok(longest.max(net.now() - last_read))
}

/// A 200-byte request and its 200-byte answer.
pub fn exchange(net: &mut Network, client: Socket) -> Result<Duration, SimError> {
    Ok(net.transfer(client, 200)? + net.transfer(client.peer(), 200)?)
}

pub fn transfer_both_ways(net: &mut Network, socket: Socket, bytes: u64) -> Outcome {
    net.send(socket, bytes);
    net.transfer(socket.peer(), bytes)?;
    net.drain(socket)
}

pub fn active_subflows(net: &mut Network, socket: Socket) -> usize {
    let subflows = net.stats(socket).unwrap().subflows.into_iter();
    subflows
        .filter(|subflow| subflow.state == SubflowState::Active)
        .count()
}

pub fn health(net: &mut Network, path: usize) -> Health {
    let (now, ip) = (net.instant(), net.client_ip(path));
    let all = net.endpoint(Side::Client).address_stats(now);
    all.iter().find(|stats| stats.ip == ip).unwrap().health
}

/// An ICMP error of this type and code about `segment`.
pub fn icmp_error(kind: [u8; 2], segment: &Segment) -> Vec<u8> {
    let message = [&kind[..], &[0; 6], &segment.to_bytes()].concat();
    let (from, to) = (segment.destination.ip(), segment.source.ip());
    let protocol = if to.is_ipv4() {
        IpProtocol::Icmp
    } else {
        IpProtocol::Icmpv6
    };
    let header = IpRepr::new(from.into(), to.into(), protocol, message.len(), 64);
    let mut packet = vec![0; header.buffer_len()];
    header.emit(&mut packet[..], &ChecksumCapabilities::default());
    packet[header.header_len()..].copy_from_slice(&message);
    packet
}

pub fn is_multipath(net: &mut Network, socket: Socket) -> bool {
    net.stats(socket).unwrap().multipath
}

/// Finishes both directions, and checks that the connection ends cleanly and leaves nothing behind.
pub fn close_cleanly(net: &mut Network, socket: Socket) -> Outcome {
    let ends = [socket, socket.peer()];
    ends.into_iter().for_each(|end| net.finish(end));
    net.run_until(secs(600), |net| {
        let is_over = |&end: &Socket| net.status(end).ended && net.status(end).closed;
        ends.iter().all(is_over) || net.failed(socket).is_err()
    })?;
    net.failed(socket)?;
    for end in ends {
        assert_eq!(net.status(end).received, net.status(end.peer()).queued);
    }
    ends.into_iter().for_each(|end| net.close(end));
    wait_until_empty(net)
}

/// Runs until neither host holds a connection.
pub fn wait_until_empty(net: &mut Network) -> Outcome {
    net.run_until(secs(600), |net| {
        Side::BOTH
            .iter()
            .all(|&side| net.connection_count(side) == 0)
    })?;
    assert_eq!(
        Side::BOTH.map(|side| net.endpoint(side).buffered_bytes()),
        [0, 0]
    );
    Ok(())
}

/// Every segment that reaches a host from now on.
#[derive(Clone, Default)]
pub struct Capture(Rc<RefCell<Vec<(usize, Side, Segment)>>>);

impl Capture {
    pub fn start(net: &mut Network) -> Self {
        let capture = Self::default();
        let shared = capture.0.clone();
        net.on_delivery(move |delivery| {
            let segment = Segment::parse(delivery.packet);
            shared
                .borrow_mut()
                .extend(segment.map(|segment| (delivery.path, delivery.to, segment)));
        });
        capture
    }

    /// The segments that reached `side`, over one path or any.
    pub fn to(&self, side: Side, path: Option<usize>) -> Vec<Segment> {
        let all = self.0.borrow();
        let wanted = all
            .iter()
            .filter(|(on, to, _)| *to == side && path.is_none_or(|path| path == *on));
        wanted.map(|(.., segment)| segment.clone()).collect()
    }

    /// The options of this subtype that reached `side`.
    pub fn options(&self, side: Side, subtype: MptcpOption) -> Vec<Vec<u8>> {
        let segments = self.to(side, None);
        segments
            .iter()
            .filter_map(|segment| segment.mptcp(subtype))
            .map(Vec::from)
            .collect()
    }
}
