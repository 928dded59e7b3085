//! Packets in the simulated network, and the parsed form that middleboxes edit.

mod ip;
mod segment;
mod show;
mod udp;

use std::time::Duration;

pub(crate) use ip::too_big;
pub use segment::{MptcpOption, Segment};
pub(crate) use show::Shown;
pub(crate) use udp::Datagram;

use crate::Socket;

/// An IP packet on its way.
#[derive(Clone, Debug)]
pub(crate) struct Packet {
    pub bytes: Vec<u8>,
    pub label: Label,
}

/// What the sender knew about a packet. It travels beside the bytes, for measurements.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Label {
    pub path: usize,
    /// The client that it comes from or goes to.
    pub client: u8,
    pub sender: Option<Socket>,
    pub sent_at: Duration,
    pub data_offset: Option<u64>,
    pub payload_len: usize,
    pub is_repeat: bool,
    pub is_udp: bool,
}
