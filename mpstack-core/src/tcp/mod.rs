//! One TCP connection (RFC 9293), as a subflow uses it. It carries mappings, not bytes, and knows no
//! MPTCP option.

mod handshake;
mod input;
mod mtu;
mod output;
mod receiver;
mod recovery;
pub(crate) mod reverse_queue;
mod sender;
mod seq;
mod timestamps;

use std::time::Duration;

use mpstack_sched::Instant;

pub(crate) use handshake::{Opening, PeerOffer};
pub(crate) use input::{Accepted, Arrival};
pub(crate) use output::TimeWait;
pub(crate) use receiver::Receiver;
pub(crate) use recovery::{Expiry, Scoreboard};
pub(crate) use sender::Sender;
pub(crate) use seq::{Mapping, SubflowSeq};
pub(crate) use timestamps::Timestamps;

use self::mtu::PathMtu;
use crate::wire::{FourTuple, TCP_HEADER_LEN};

pub(crate) fn earliest(one: Option<Instant>, other: Option<Instant>) -> Option<Instant> {
    match (one, other) {
        (Some(one), Some(other)) => Some(one.min(other)),
        _ => one.or(other),
    }
}

/// RFC 9293 3.3.2. The endpoint stands for LISTEN, and keeps TIME-WAIT in a table of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    SynSent,
    SynReceived,
    Established,
    FinWait1,
    FinWait2,
    CloseWait,
    Closing,
    LastAck,
    TimeWait,
    Closed,
}

/// Sends a SYN, a FIN or the last ACK of a join until it is answered.
#[derive(Debug, Default)]
struct Retry {
    due: bool,
    at: Option<Instant>,
    attempts: u32,
    first_sent_at: Instant,
}

/// The transmission control block.
pub(crate) struct Tcb {
    pub tuple: FourTuple,
    pub sender: Sender,
    pub receiver: Receiver,
    pub last_received_at: Instant,
    state: State,
    local_isn: u32,
    remote_isn: u32,
    timestamps: Timestamps,
    window_shift: u8,
    /// `None` if the peer does not scale windows, and then neither do we.
    peer_window_shift: Option<u8>,
    /// The segment that last set the peer's window (SND.WL1).
    window_seq: SubflowSeq,
    largest_peer_window: u64,
    /// The end of the window that we last offered.
    offered_end: SubflowSeq,
    mtu: PathMtu,
    /// Option bytes that a data segment needs besides the timestamp.
    reserved_options: u32,
    retry: Retry,
    handshake_timeout: Duration,
    /// A FIN that arrived ahead of some data.
    peer_fin: Option<SubflowSeq>,
    probe_due: bool,
    last_timeout_at: Instant,
    next_challenge_at: Instant,
}

impl Tcb {
    pub fn state(&self) -> State {
        self.state
    }

    pub fn is_opening(&self) -> bool {
        matches!(self.state, State::SynSent | State::SynReceived)
    }

    pub fn can_send(&self) -> bool {
        matches!(self.state, State::Established | State::CloseWait)
    }

    pub fn is_finished(&self) -> bool {
        matches!(self.state, State::TimeWait | State::Closed)
    }

    pub fn peer_closed(&self) -> bool {
        matches!(
            self.state,
            State::CloseWait | State::Closing | State::LastAck
        ) || self.is_finished()
    }

    pub fn fin_is_acked(&self) -> bool {
        self.state == State::FinWait2 || self.is_finished()
    }

    fn fin_was_sent(&self) -> bool {
        !self.is_opening() && !self.can_send()
    }

    /// Sends a FIN after the data so far.
    pub fn close(&mut self) {
        self.state = match self.state {
            State::Established => State::FinWait1,
            State::CloseWait => State::LastAck,
            _ => return,
        };
        self.start_retries();
    }

    pub fn start_retries(&mut self) {
        self.retry = Retry {
            due: true,
            ..Retry::default()
        };
    }

    pub fn stop_retries(&mut self) {
        self.retry = Retry::default();
    }

    /// How often the pending SYN, FIN or join ACK has timed out.
    pub fn retries(&self) -> u32 {
        self.retry.attempts
    }

    /// Makes room in every data segment for `bytes` of MPTCP options.
    pub fn reserve_options(&mut self, bytes: u32) {
        self.reserved_options = bytes;
        self.update_mss();
    }

    fn update_mss(&mut self) {
        let options = (self.reserved_options + self.timestamps.option_len()).next_multiple_of(4);
        let headers = (self.tuple.ip_header_len() + TCP_HEADER_LEN) as u32 + options;
        let mss = self.mtu.get() - headers;
        self.sender.share.set_mss(mss.into());
        self.sender.burst_limit = (self.mtu.burst_segments()).map_or(u32::MAX, |count| count * mss);
    }

    pub fn mtu_finding(&self) -> Option<(Instant, u32)> {
        self.mtu.finding()
    }

    pub fn adopt_mtu(&mut self, now: Instant, finding: (Instant, u32)) {
        if self.mtu.adopt(now, finding) {
            self.update_mss();
        }
    }

    /// Sends again what was too large, without taking it for congestion (RFC 1191 6.4).
    pub fn on_too_big(&mut self, now: Instant, seq: u32, mtu: u32) {
        let board = &self.sender.scoreboard;
        // RFC 5927 4.1: believe only errors that quote data in flight.
        let quoted = board.unacked().nearest(seq.wrapping_sub(self.local_isn));
        if (board.unacked()..board.next()).contains(&quoted) && self.mtu.lower(now, mtu) {
            self.update_mss();
            self.sender.resend_all();
        }
    }

    /// Whether the peer's window is closed, perhaps on data that is already out (RFC 9293 3.8.6).
    pub fn peer_is_full(&self) -> bool {
        self.sender.peer_window_end <= self.sender.scoreboard.unacked()
    }

    pub fn deadline(&self) -> Option<Instant> {
        earliest(
            self.sender.deadline(),
            earliest(self.receiver.ack_at(), self.retry.at),
        )
    }

    pub fn on_timer(&mut self, now: Instant) -> Expiry {
        if self.retry.at.take_if(|at| *at <= now).is_some() {
            self.retry.due = true;
            self.retry.attempts += 1;
        }
        let expiry = self.sender.on_timer(now);
        if expiry != Expiry::Timeout {
            return expiry;
        }
        // A small probe beside the retransmission tells a dead path from one that drops large packets.
        self.probe();
        let answered = self.last_received_at > std::mem::replace(&mut self.last_timeout_at, now);
        if answered && self.peer_is_full() {
            return Expiry::Congestion;
        }
        let is_repeat = self.sender.recovery.timeouts_in_a_row() > 1;
        if self.mtu.on_timeout(now, is_repeat && answered) {
            self.update_mss();
        }
        expiry
    }
}
