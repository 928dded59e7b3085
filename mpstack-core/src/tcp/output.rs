//! The TCP headers that a subflow sends after its SYN.

use mpstack_sched::Instant;

use super::receiver::Report;
use super::{State, SubflowSeq, Tcb, Timestamps};
use crate::congestion::backed_off;
use crate::wire::{Flags, Header};

/// What is left of a subflow in TIME-WAIT: enough to repeat its last ACK.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TimeWait {
    pub seq: u32,
    pub ack: u32,
    pub timestamps: Timestamps,
}

impl Tcb {
    /// SND.NXT, counting our FIN.
    pub(super) fn send_next(&self) -> SubflowSeq {
        self.sender.scoreboard.next() + u64::from(self.fin_was_sent())
    }

    fn wire_seq(&self, seq: SubflowSeq) -> u32 {
        self.local_isn.wrapping_add(seq.relative())
    }

    fn wire_ack(&self, seq: SubflowSeq) -> u32 {
        self.remote_isn.wrapping_add(seq.relative())
    }

    pub fn timestamp(&self, now: Instant) -> u32 {
        self.timestamps.value(now)
    }

    /// `window` as the header can say it, in bytes.
    fn offerable(&self, window: u64) -> (u16, u64) {
        let shift = self.peer_window_shift.map_or(0, |_| self.window_shift);
        let field = (window >> shift).min(u16::MAX.into());
        (field as u16, field << shift)
    }

    /// Whether the peer's idea of our window is so far behind `window` that it may be held up.
    pub fn owes_window_update(&self, window: u64) -> bool {
        let (_, offerable) = self.offerable(window);
        !self.is_opening()
            && !self.peer_closed()
            && offerable > 2 * (self.offered_end - self.receiver.next())
    }

    fn header(&mut self, now: Instant, seq: SubflowSeq, flags: Flags, window: u64) -> Header {
        let next = self.receiver.next();
        let mut header = Header::new(
            self.tuple,
            self.wire_seq(seq),
            self.wire_ack(next),
            flags | Flags::ACK,
        );
        let (field, offered) = self.offerable(window);
        header.window = field;
        self.offered_end = next + offered;
        header.options.timestamp = self.timestamps.option(now);
        header
    }

    /// A data segment has no room for SACK blocks, so it replaces a pending ACK only if that has none.
    pub fn data_header(
        &mut self,
        now: Instant,
        seq: SubflowSeq,
        push: bool,
        window: u64,
    ) -> Header {
        if !self.receiver.has_blocks() {
            self.receiver.on_ack_sent();
        }
        self.header(now, seq, if push { Flags::PSH } else { Flags::ACK }, window)
    }

    pub fn ack(&mut self, now: Instant, window: u64) -> Header {
        let mut header = self.header(now, self.send_next(), Flags::ACK, window);
        let Report { next, blocks } = self.receiver.take_report();
        header.ack = self.wire_ack(next);
        if self.sender.recovery.peer_sacks {
            header.options.sack = blocks
                .iter()
                .map(|block| (self.wire_ack(block.start), self.wire_ack(block.end)))
                .collect();
        }
        header
    }

    /// Whether the SYN, FIN or join ACK must go now. If so, its timer is started.
    pub fn take_retry(&mut self, now: Instant) -> bool {
        if !std::mem::take(&mut self.retry.due) {
            return false;
        }
        if self.retry.attempts == 0 {
            self.retry.first_sent_at = now;
        }
        let timeout = if self.is_opening() {
            self.handshake_timeout
        } else {
            self.sender.rtt.timeout()
        };
        self.retry.at = Some(now + backed_off(timeout, self.retry.attempts));
        true
    }

    pub fn fin(&mut self, now: Instant, window: u64) -> Header {
        self.receiver.on_ack_sent();
        self.header(now, self.sender.scoreboard.next(), Flags::FIN, window)
    }

    /// Asks for a keepalive or window probe.
    pub fn probe(&mut self) {
        self.probe_due = !self.is_opening();
    }

    /// An empty segment just below the window, which the peer must answer (RFC 9293 3.8.4).
    pub fn take_probe(&mut self, now: Instant, window: u64) -> Option<Header> {
        let seq = self.sender.scoreboard.unacked().previous();
        std::mem::take(&mut self.probe_due).then(|| self.header(now, seq, Flags::ACK, window))
    }

    /// Ends the subflow, and returns the reset that tells the peer if it can know of the subflow.
    pub fn reset(&mut self, now: Instant) -> Option<Header> {
        let peer_knows = self.state != State::SynSent && !self.is_finished();
        let header = peer_knows.then(|| self.header(now, self.send_next(), Flags::RST, 0));
        self.state = State::Closed;
        header
    }

    pub fn time_wait(&self) -> TimeWait {
        TimeWait {
            seq: self.wire_seq(self.send_next()),
            ack: self.wire_ack(self.receiver.next()),
            timestamps: self.timestamps,
        }
    }
}
