//! Opening a TCP connection (RFC 9293 3.5), and what the two SYNs negotiate.

use std::time::Duration;

use mpstack_sched::Instant;

use super::{PathMtu, Receiver, Retry, Sender, State, SubflowSeq, Tcb, Timestamps};
use crate::ConnectionConfig;
use crate::congestion::INITIAL_TIMEOUT;
use crate::wire::{Flags, FourTuple, Header, Segment, TCP_HEADER_LEN};

/// Lets us offer 128 MiB, in steps of 2 KiB.
const USUAL_WINDOW_SHIFT: u8 = 11;
/// RFC 7323 2.3.
const MAX_WINDOW_SHIFT: u8 = 14;
/// A peer cannot make us send packets smaller than this.
const MIN_MTU: u32 = 256;
/// Stands in for the RTT until it is measured; with RFC 6298's rule it gives a timeout of about 1 s.
const RTT_GUESS: Duration = Duration::from_millis(333);

/// What the endpoint chooses for a new subflow.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Opening {
    pub tuple: FourTuple,
    pub isn: u32,
    pub timestamp_offset: u32,
    pub mtu: u16,
    /// What a carrier adds to each packet.
    pub overhead: u16,
    /// From earlier subflows on the same path.
    pub known_rtt: Option<Duration>,
}

/// What the peer's SYN said.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PeerOffer {
    pub isn: u32,
    pub mss: u16,
    pub window_shift: Option<u8>,
    pub sack: bool,
    pub timestamp: Option<u32>,
}

impl PeerOffer {
    pub fn of(syn: &Segment<'_>) -> Self {
        // RFC 9293 3.7.1.
        let default_mss = if syn.tuple.local.is_ipv4() { 536 } else { 1220 };
        Self {
            isn: syn.seq,
            mss: syn.options.mss.unwrap_or(default_mss),
            window_shift: syn
                .options
                .window_scale
                .map(|shift| shift.min(MAX_WINDOW_SHIFT)),
            sack: syn.options.sack_permitted,
            timestamp: syn.options.timestamp.map(|timestamp| timestamp.value),
        }
    }
}

/// Enough to offer all of a fixed buffer (RFC 7323 2.1).
fn window_shift_for(receive_buffer: Option<u64>) -> u8 {
    let bits = receive_buffer.map_or(0, |bytes| bytes.next_power_of_two().ilog2());
    (bits.saturating_sub(u16::BITS) as u8).clamp(USUAL_WINDOW_SHIFT, MAX_WINDOW_SHIFT)
}

impl Tcb {
    /// An active open.
    pub fn connect(now: Instant, opening: Opening, config: &ConnectionConfig) -> Self {
        let known_timeout = opening
            .known_rtt
            .map(|rtt| (rtt * 3).max(Duration::from_millis(200)));
        Self {
            tuple: opening.tuple,
            sender: Sender::new(config, opening.known_rtt.unwrap_or(RTT_GUESS)),
            receiver: Receiver::new(),
            last_received_at: now,
            state: State::SynSent,
            local_isn: opening.isn,
            remote_isn: 0,
            timestamps: Timestamps::new(opening.timestamp_offset),
            window_shift: window_shift_for(config.receive_buffer),
            peer_window_shift: Some(0),
            window_seq: SubflowSeq::SYN,
            largest_peer_window: 0,
            offered_end: SubflowSeq::FIRST_DATA,
            mtu: PathMtu::new(
                u32::from(opening.mtu).max(MIN_MTU),
                opening.tuple.local.is_ipv4(),
                opening.overhead.into(),
            ),
            reserved_options: 0,
            retry: Retry {
                due: true,
                ..Retry::default()
            },
            handshake_timeout: known_timeout.unwrap_or(INITIAL_TIMEOUT),
            peer_fin: None,
            probe_due: false,
            last_timeout_at: now,
            next_challenge_at: now,
        }
    }

    /// A passive open.
    pub fn accept(
        now: Instant,
        opening: Opening,
        config: &ConnectionConfig,
        offer: PeerOffer,
    ) -> Self {
        let mut tcb = Self::connect(now, opening, config);
        tcb.on_syn(now, offer);
        tcb
    }

    /// Takes a SYN without ACK: a passive open, or a simultaneous one.
    pub fn on_syn(&mut self, now: Instant, offer: PeerOffer) {
        self.negotiate(now, offer);
        self.state = State::SynReceived;
        self.start_retries();
    }

    fn negotiate(&mut self, now: Instant, offer: PeerOffer) {
        self.remote_isn = offer.isn;
        self.peer_window_shift = offer.window_shift;
        self.sender.recovery.peer_sacks = offer.sack;
        self.timestamps.negotiate(now, offer.timestamp);
        let peer_mtu = u32::from(offer.mss) + self.header_len();
        self.mtu.limit(peer_mtu.max(MIN_MTU));
        self.update_mss();
    }

    fn header_len(&self) -> u32 {
        (self.tuple.ip_header_len() + TCP_HEADER_LEN) as u32
    }

    pub fn acks_our_syn(&self, segment: &Segment<'_>) -> bool {
        segment.flags.has(Flags::ACK) && segment.ack == self.local_isn.wrapping_add(1)
    }

    /// Whether `segment` repeats the SYN that we already have.
    pub fn repeats_syn(&self, segment: &Segment<'_>) -> bool {
        self.state != State::SynSent
            && segment.flags.has(Flags::SYN)
            && segment.seq == self.remote_isn
    }

    /// Whether our SYN is unanswered and has this sequence number.
    pub fn awaits_answer_to(&self, seq: u32) -> bool {
        self.state == State::SynSent && seq == self.local_isn
    }

    /// Sends our SYN or SYN-ACK again without waiting for its timer.
    pub fn repeat_syn(&mut self) {
        self.retry.due = true;
        self.retry.attempts += 1;
    }

    /// Completes the handshake with a segment for which [`Self::acks_our_syn`] holds.
    pub fn establish(&mut self, now: Instant, segment: &Segment<'_>) {
        if self.state == State::SynSent {
            self.negotiate(now, PeerOffer::of(segment));
            self.receiver.ack_now();
            // The window of a SYN is never scaled (RFC 7323 2.2).
            self.largest_peer_window = segment.window.into();
            self.sender.peer_window_end = SubflowSeq::FIRST_DATA + self.largest_peer_window;
        }
        let sent_once = self.retry.attempts == 0 && self.retry.at.is_some();
        // An echo counts whole milliseconds, so round it up: too low a minimum would last.
        let echo_age = segment
            .options
            .timestamp
            .and_then(|peer| self.timestamps.echo_age(now, peer));
        let sample = if sent_once {
            Some(now.since(self.retry.first_sent_at))
        } else {
            echo_age.map(|age| age + Duration::from_millis(1))
        };
        if let Some(sample) = sample {
            self.sender.on_rtt_sample(now, sample);
        }
        self.state = State::Established;
        self.last_received_at = now;
        self.offered_end = self
            .offered_end
            .max(SubflowSeq::FIRST_DATA + u64::from(u16::MAX));
        self.stop_retries();
        self.update_mss();
    }

    /// Our SYN or SYN-ACK.
    pub fn syn(&mut self, now: Instant, window: u64) -> Header {
        let is_answer = self.state == State::SynReceived;
        let mut header = Header::new(self.tuple, self.local_isn, 0, Flags::SYN);
        if is_answer {
            header.ack = self.remote_isn.wrapping_add(1);
            header.flags = Flags::SYN | Flags::ACK;
        }
        header.window = window.min(u16::MAX.into()) as u16;
        self.offered_end = SubflowSeq::FIRST_DATA + u64::from(header.window);
        header.options.mss = Some((self.mtu.get() - self.header_len()) as u16);
        header.options.window_scale = self.peer_window_shift.map(|_| self.window_shift);
        header.options.sack_permitted = !is_answer || self.sender.recovery.peer_sacks;
        header.options.timestamp = self.timestamps.option(now);
        header
    }
}

#[cfg(test)]
mod tests {
    use super::window_shift_for;

    #[test]
    fn the_window_scale_covers_a_large_fixed_buffer() {
        let buffers = [
            None,
            Some(4096),
            Some(128 << 20),
            Some(200 << 20),
            Some(512 << 20),
        ];
        assert_eq!(buffers.map(window_shift_for), [11, 11, 11, 12, 13]);
    }
}
