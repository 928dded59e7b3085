//! The sending half of a subflow: what it has out, the peer's window, and its share of the path.

use std::ops::Range;
use std::time::Duration;

use mpstack_sched::{Ack, Instant, Path, PathId};

use super::recovery::{AckFields, Burst, Expiry, Outstanding, Recovery, Scoreboard};
use super::reverse_queue::ReverseQueue;
use super::{Mapping, SubflowSeq, earliest};
use crate::ConnectionConfig;
use crate::congestion::{Class, Delivered, Load, PathSettings, Rtt, RttSample, Share, Sibling};

pub(crate) struct Sender {
    pub scoreboard: Scoreboard,
    pub recovery: Recovery,
    /// This subflow's own, for its timers.
    pub rtt: Rtt,
    pub share: Share,
    /// The end of the peer's window on this subflow. Stateful firewalls drop what lies past it.
    pub(super) peer_window_end: SubflowSeq,
    /// The most payload that the carrier takes in one burst.
    pub(super) burst_limit: u32,
    pub(super) reverse_queue: ReverseQueue,
    last_sent_at: Instant,
    last_acked_at: Instant,
    /// Since when outstanding data has gone without any news.
    waiting_since: Instant,
    pub bytes_sent: u64,
    pub bytes_retransmitted: u64,
    pub window_resets: u64,
}

#[derive(Debug, Default)]
pub(crate) struct AckOutcome {
    /// Whether SND.UNA moved.
    pub advanced: bool,
    /// Bytes newly delivered, cumulatively or by SACK.
    pub delivered: u64,
    /// Whether a response to loss began.
    pub congested: bool,
    sample: Option<(Burst, SubflowSeq)>,
}

impl AckOutcome {
    pub fn for_scheduler(&self, path: PathId, now: Instant) -> Option<Ack> {
        let (burst, end) = self.sample?;
        let mut ack = Ack::new(path, now, burst.stamp.sent_at);
        ack.bytes = self.delivered;
        ack.in_flight_at_send = u64::from(burst.in_flight_before) + (end - burst.mapping.seq);
        ack.local_queue_at_send = burst.local_queue;
        Some(ack)
    }
}

impl Sender {
    pub(super) fn new(config: &ConnectionConfig, rtt_guess: Duration) -> Self {
        let settings = PathSettings {
            algorithm: config.congestion_control,
            custom: config.controller.clone(),
            idle_restart: config.idle_restart,
            pacing: config.pacing,
        };
        Self {
            scoreboard: Scoreboard::new(),
            recovery: Recovery::default(),
            rtt: Rtt::guess(rtt_guess),
            share: Share::new(settings, Rtt::guess(rtt_guess)),
            peer_window_end: SubflowSeq::FIRST_DATA,
            burst_limit: u32::MAX,
            reverse_queue: ReverseQueue::default(),
            last_sent_at: Instant::ZERO,
            last_acked_at: Instant::ZERO,
            waiting_since: Instant::ZERO,
            bytes_sent: 0,
            bytes_retransmitted: 0,
            window_resets: 0,
        }
    }

    fn split(&mut self) -> (&mut Recovery, Outstanding<'_>) {
        let flight = Outstanding {
            scoreboard: &mut self.scoreboard,
            rtt: &self.rtt,
            share: &mut self.share,
        };
        (&mut self.recovery, flight)
    }

    fn load(&self) -> Load {
        let arrived = self.recovery.duplicate_acked_bytes(self.mss());
        Load {
            in_flight: self.scoreboard.in_flight().saturating_sub(arrived),
            is_busy: !self.scoreboard.is_empty(),
        }
    }

    pub fn mss(&self) -> u64 {
        self.share.mss()
    }

    /// A round trip of the handshake or of a probe.
    pub fn on_rtt_sample(&mut self, now: Instant, sample: Duration) {
        self.rtt.update(now, sample);
        self.share.on_rtt_sample(now, sample);
    }

    /// Drops an average that has gone stale, at a scheduler's request.
    pub fn reset_rtt(&mut self) {
        self.rtt.reset_to_minimum();
        self.share.reset_rtt();
    }

    pub fn waiting_since(&self) -> Option<Instant> {
        (!self.scoreboard.is_empty()).then_some(self.waiting_since)
    }

    pub fn deadline(&self) -> Option<Instant> {
        earliest(self.recovery.deadline(), self.share.deadline())
    }

    fn peer_room(&self) -> u64 {
        self.peer_window_end - self.scoreboard.next()
    }

    /// Whether only a window update can let this subflow go on.
    pub fn awaits_window(&self) -> bool {
        self.scoreboard.is_empty() && self.peer_room() == 0
    }

    /// How much new data may leave now as one burst.
    pub fn budget(&mut self, now: Instant, class: Class) -> u64 {
        let (board, mss) = (&self.scoreboard, self.mss());
        let mut peer_room = self.peer_room();
        if !board.is_empty() {
            // Small writes use little window but a whole packet each, so packets are counted too.
            let padding = (board.burst_count() as u64 * mss)
                .saturating_sub(2 * (board.next() - board.unacked()));
            if board.has_lost() || (padding > 0 && padding > 2 * self.share.cwnd()) {
                return 0;
            }
            peer_room -= peer_room % mss;
        }
        match peer_room {
            0 => 0,
            _ => (self.share.grant(now, class).min(peer_room)).min(self.burst_limit.into()),
        }
    }

    /// Whether no ACK, pacing timer or turn on the path is still to come.
    pub fn is_idle(&self) -> bool {
        self.scoreboard.is_empty() && !self.share.is_waiting()
    }

    pub fn on_nothing_to_send(&mut self, now: Instant) {
        self.share.end_poll(now, self.scoreboard.has_lost());
    }

    /// Call before deciding what to send. Returns whether another subflow has found the path silent.
    pub fn review_path(&mut self, now: Instant) -> bool {
        let (shrank, is_silent) = self.share.review(now);
        self.window_resets += u64::from(shrank);
        is_silent
    }

    pub fn send(&mut self, now: Instant, mapping: Mapping, local_queue: u32) {
        let was_idle = self.scoreboard.is_empty();
        if was_idle {
            self.waiting_since = now;
            // Among many senders its own last sample may be seconds old, and its timers would be wrong.
            self.share.refresh(&mut self.rtt);
        }
        self.bytes_sent += u64::from(mapping.length);
        self.last_sent_at = now;
        self.scoreboard.push(Burst {
            mapping,
            stamp: self.share.on_sent(now, mapping.length.into(), true),
            in_flight_before: self.scoreboard.in_flight() as u32,
            local_queue,
        });
        let (recovery, flight) = self.split();
        recovery.on_sent(now, &flight, was_idle);
    }

    /// The next bytes to send again, if the windows allow any now.
    pub fn retransmission(
        &mut self,
        now: Instant,
        timestamp: u32,
        class: Class,
    ) -> Option<(Mapping, Range<SubflowSeq>)> {
        let (recovery, mut flight) = self.split();
        let (mapping, range) = recovery.next_resend(now, &mut flight, timestamp, class)?;
        let bytes = range.end - range.start;
        self.bytes_sent += bytes;
        self.bytes_retransmitted += bytes;
        self.last_sent_at = now;
        let stamp = self.share.on_sent(now, bytes, false);
        self.scoreboard.on_resent(range.clone(), stamp);
        // A tail-loss probe repeats what is still in flight.
        self.share.set_load(self.load());
        Some((mapping, range))
    }

    /// Sends everything again, without taking it for congestion.
    pub(super) fn resend_all(&mut self) {
        self.scoreboard.mark_lost(u64::MAX);
        self.share.set_load(self.load());
    }

    /// `siblings` are the connection's other subflows, if the congestion control is coupled.
    pub(super) fn on_ack(
        &mut self,
        now: Instant,
        fields: &AckFields<'_>,
        siblings: &[Sibling],
    ) -> AckOutcome {
        if self.scoreboard.is_empty() && fields.duplicate_block.is_none() {
            return AckOutcome::default();
        }
        let advanced = fields.ack > self.scoreboard.unacked();
        let delivery =
            self.scoreboard
                .acknowledge(now, fields.ack, fields.blocks, self.rtt.minimum());
        let rtt = match delivery.unambiguous {
            Some((burst, _)) => Some(now.since(burst.stamp.sent_at)),
            // RFC 7323 4.1. The clock ticks in milliseconds, which must not lower the minimum.
            None => fields
                .echo_age
                .filter(|_| advanced && delivery.bytes > 0)
                .map(|age| age.max(self.rtt.minimum())),
        };
        if let Some(rtt) = rtt {
            self.rtt.update(now, rtt);
        }
        let pending = (delivery.bytes > 0).then(|| {
            (self.last_acked_at, self.waiting_since) = (now, now);
            let delivered = Delivered {
                bytes: delivery.bytes,
                newest: delivery.newest.map(|(stamp, _)| stamp),
                unambiguous: delivery.unambiguous.map(|(burst, _)| burst.stamp),
                sample: rtt.map(|rtt| RttSample {
                    rtt,
                    reverse_queue: self.reverse_queue.within(rtt),
                }),
                is_prompt: fields.duplicate_block.is_none(),
            };
            self.share.begin_ack(now, delivered, self.load())
        });
        let (recovery, mut flight) = self.split();
        let (lost, congested) = recovery.on_ack(now, &mut flight, fields, advanced, &delivery);
        self.share
            .finish_ack(now, pending, lost, self.load(), siblings);
        AckOutcome {
            advanced,
            delivered: delivery.bytes,
            congested,
            sample: delivery.unambiguous,
        }
    }

    pub(super) fn on_timer(&mut self, now: Instant) -> Expiry {
        let in_flight = self.scoreboard.in_flight();
        let (recovery, mut flight) = self.split();
        let expiry = recovery.on_timer(now, &mut flight);
        if expiry == Expiry::Timeout {
            let is_first = self.recovery.timeouts_in_a_row() == 1;
            let collapsed = self.share.on_timeout(now, self.waiting_since, is_first);
            self.window_resets += u64::from(collapsed && is_first);
            // Among many senders each has too little in flight for RACK, so timeouts must count as loss.
            if is_first && !collapsed {
                let lost = in_flight.min(2 * self.mss());
                self.share.on_lost(lost, self.waiting_since, true);
            }
        }
        self.share.set_load(self.load());
        expiry
    }

    /// Halves the window at a scheduler's request.
    pub fn penalise(&mut self, now: Instant) {
        if !self.recovery.is_active() {
            self.share.penalise(now);
        }
    }

    pub fn describe(&self, class: Class, path: &mut Path) {
        self.share.describe(class, path);
        path.cwnd = path.cwnd.min(path.in_flight + self.peer_room());
        path.last_sent_at = self.last_sent_at;
        path.last_acked_at = self.last_acked_at;
        path.in_recovery = self.recovery.is_active();
    }
}
