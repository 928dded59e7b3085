//! A slot's packet number space (RFC 9000 12.3) and its keys, which outlast every route that the slot takes.

use mpstack_sched::Instant;

use super::receipts::Receipts;
use crate::datagram::crypto::{Opener, Sealer};
use crate::datagram::wire::{Cost, Frame, FrameReader, Header, TAG_LEN};
use crate::datagram::{Rejection, Route, SessionConfig, Ticket};

/// Where finished packets go.
pub(in crate::datagram) type Output<'a> = dyn FnMut(&Route, &[u8]) + 'a;

/// An authentic packet that has not arrived before.
pub(in crate::datagram) struct Opened<'a> {
    pub timestamp: u32,
    pub is_newest: bool,
    pub frames: FrameReader<'a>,
}

pub(in crate::datagram) struct NumberSpace {
    session: u32,
    slot: u8,
    pub cost: Cost,
    /// The peer may send at any time, so the path's NAT must not forget it.
    pub expects_datagrams: bool,
    pub(super) sealer: Sealer,
    opener: Opener,
    pub(super) receipts: Receipts,
    packet: Vec<u8>,
    pub(super) bytes_sent: u64,
    pub(super) bytes_received: u64,
}

impl NumberSpace {
    pub fn new(
        now: Instant,
        config: &SessionConfig,
        ticket: &Ticket,
        is_client: bool,
        slot: u8,
    ) -> Self {
        Self {
            session: ticket.session_id(),
            slot,
            cost: Cost::default(),
            expects_datagrams: false,
            sealer: Sealer::new(now, config.cipher.clone(), ticket.secret(is_client, slot)),
            opener: Opener::new(config.cipher.clone(), ticket.secret(!is_client, slot)),
            receipts: Receipts::new(),
            packet: Vec::new(),
            bytes_sent: 0,
            bytes_received: 0,
        }
    }

    /// Changes nothing that the peer could see unless the whole packet is in order.
    pub fn open<'a>(
        &mut self,
        now: Instant,
        number: u64,
        packet: &'a mut [u8],
    ) -> Result<Opened<'a>, Rejection> {
        let length = packet.len();
        let (timestamp, frames) = FrameReader::of(self.opener.open(number, packet)?)?;
        if self.receipts.contains(number) {
            return Err(Rejection::Replayed);
        }
        let (mut asks, mut is_urgent) = (false, false);
        for frame in frames.clone() {
            let frame = frame?;
            is_urgent |= frame == Frame::Ping;
            asks |= matches!(frame, Frame::Ping | Frame::Data(..));
        }
        let is_newest = self.receipts.is_newest(number);
        self.receipts.insert(now, number, asks, is_urgent);
        self.bytes_received += length as u64;
        Ok(Opened {
            timestamp,
            is_newest,
            frames,
        })
    }

    pub(super) fn begin(&mut self, now: Instant) {
        let header = Header {
            slot: self.slot,
            cost: self.cost,
            session: self.session,
            number: self.sealer.next_number(),
        };
        header.write(now, &mut self.packet);
    }

    /// What the packet can still take without exceeding `size`.
    pub(super) fn room(&self, size: u16) -> usize {
        usize::from(size).saturating_sub(self.packet.len() + TAG_LEN)
    }

    pub(super) fn put(&mut self, frame: &Frame<'_>) {
        frame.write(&mut self.packet);
    }

    /// Adds the acknowledgement that is owed, if the packet then stays within `size`.
    pub(super) fn put_ack(&mut self, now: Instant, size: u16) {
        if let Some(ack) = self.receipts.take(now, self.room(size)) {
            self.put(&Frame::Ack(ack));
        }
    }

    pub(super) fn pad(&mut self, size: u16) {
        self.packet.resize(usize::from(size) - TAG_LEN, 0);
    }

    /// Sends the packet, and returns its number and size.
    pub(super) fn finish(
        &mut self,
        now: Instant,
        route: &Route,
        out: &mut Output<'_>,
    ) -> (u64, u16) {
        let number = self.sealer.next_number();
        self.sealer.seal(now, &mut self.packet);
        self.bytes_sent += self.packet.len() as u64;
        out(route, &self.packet);
        (number, self.packet.len() as u16)
    }

    /// Answers a packet from an address that may be forged, with at most three times the bytes of
    /// the smallest packet (RFC 9000 8).
    pub fn challenge(&mut self, now: Instant, route: &Route, token: u64, out: &mut Output<'_>) {
        self.begin(now);
        self.put(&Frame::Challenge(token));
        self.put_ack(now, 3 * crate::datagram::wire::OVERHEAD as u16);
        self.finish(now, route, out);
    }

    /// For a slot without a route, which can acknowledge nothing.
    pub fn rest(&mut self) {
        self.receipts.postpone();
    }
}
