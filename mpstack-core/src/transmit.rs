//! Bursts on their way out.

use std::net::{Ipv4Addr, SocketAddr};
use std::ops::Range;

use crate::ConnectionId;
use crate::send_queue::SendQueue;
use crate::wire::{self, FourTuple, Header, HeaderBytes};

/// The burst that an endpoint is about to hand out.
pub(crate) struct Outgoing {
    tuple: FourTuple,
    header: HeaderBytes,
    /// Stream offsets.
    payload: Range<u64>,
    segment_size: usize,
    repeat: bool,
}

impl Default for Outgoing {
    fn default() -> Self {
        let nowhere = SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0));
        Self {
            tuple: FourTuple {
                local: nowhere,
                remote: nowhere,
            },
            header: HeaderBytes::default(),
            payload: 0..0,
            segment_size: 1,
            repeat: false,
        }
    }
}

impl Outgoing {
    pub fn set_control(&mut self, header: &Header) {
        self.set_data(header, 0..0, 1, false);
    }

    pub fn set_data(
        &mut self,
        header: &Header,
        payload: Range<u64>,
        segment_size: u64,
        repeat: bool,
    ) {
        header.write((payload.end - payload.start) as usize, &mut self.header);
        self.tuple = header.tuple;
        self.payload = payload;
        self.segment_size = segment_size as usize;
        self.repeat = repeat;
    }
}

/// One or more TCP segments that share a header. The payload is borrowed from the send queue.
///
/// A device with segmentation offload takes [`header`](Self::header) and [`payload`](Self::payload)
/// as they are. Anything else takes each [`write_segment`](Self::write_segment).
pub struct Transmit<'a> {
    pub(crate) outgoing: &'a Outgoing,
    pub(crate) owner: Option<(ConnectionId, &'a SendQueue)>,
}

impl Transmit<'_> {
    /// The local end. Its address says which uplink the burst must leave by.
    pub fn source(&self) -> SocketAddr {
        self.outgoing.tuple.local
    }

    /// The peer's end.
    pub fn destination(&self) -> SocketAddr {
        self.outgoing.tuple.remote
    }

    /// The IP and TCP headers for the whole burst. The TCP checksum field holds only the sum of the
    /// pseudo-header, as checksum offload expects.
    pub fn header(&self) -> &[u8] {
        self.outgoing.header.as_slice()
    }

    /// Where the TCP header starts in [`header`](Self::header).
    pub fn tcp_offset(&self) -> usize {
        self.outgoing.tuple.ip_header_len()
    }

    /// The payload, in fewer than 70 slices.
    pub fn payload(&self) -> impl Iterator<Item = &[u8]> {
        self.slices(self.outgoing.payload.clone())
    }

    fn slices(&self, range: Range<u64>) -> impl Iterator<Item = &[u8]> {
        self.owner
            .map(|(_, queue)| queue.slices(range))
            .into_iter()
            .flatten()
    }

    /// The payload's length.
    pub fn payload_len(&self) -> usize {
        (self.outgoing.payload.end - self.outgoing.payload.start) as usize
    }

    /// The payload of every segment but the last.
    pub fn segment_size(&self) -> usize {
        self.outgoing.segment_size
    }

    /// The number of segments, at least one.
    pub fn segment_count(&self) -> usize {
        self.payload_len().div_ceil(self.segment_size()).max(1)
    }

    /// Appends segment number `index` to `out`, as a finished IP packet.
    ///
    /// # Panics
    ///
    /// If `index` is not below [`segment_count`](Self::segment_count).
    pub fn write_segment(&self, index: usize, out: &mut Vec<u8>) {
        let skipped = index * self.segment_size();
        assert!(
            index == 0 || skipped < self.payload_len(),
            "the burst has no segment {index}"
        );
        let start = self.outgoing.payload.start + skipped as u64;
        let end = self
            .outgoing
            .payload
            .end
            .min(start + self.segment_size() as u64);
        let packet_start = out.len();
        out.reserve(self.header().len() + (end - start) as usize);
        out.extend_from_slice(self.header());
        self.slices(start..end)
            .for_each(|slice| out.extend_from_slice(slice));
        let is_last = end == self.outgoing.payload.end;
        wire::finish_segment(
            &self.outgoing.tuple,
            &mut out[packet_start..],
            skipped,
            is_last,
        );
    }

    /// The connection that sends it. Resets and other answers that need no state have none.
    pub fn connection(&self) -> Option<ConnectionId> {
        self.owner.map(|(id, _)| id)
    }

    /// The position of its first payload byte in the stream.
    pub fn data_offset(&self) -> Option<u64> {
        (self.payload_len() > 0).then_some(self.outgoing.payload.start)
    }

    /// Whether the payload was sent before, on this subflow or another.
    pub fn is_repeat(&self) -> bool {
        self.outgoing.repeat
    }
}
