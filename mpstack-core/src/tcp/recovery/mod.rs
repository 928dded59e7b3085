//! Loss recovery: RACK and tail-loss probes (RFC 8985), the retransmission timeout (RFC 6298), and
//! undoing a recovery that proves needless (RFC 3522, RFC 3708).

mod rack;
mod scoreboard;

use std::ops::Range;
use std::time::Duration;

use mpstack_sched::Instant;

use rack::Rack;
pub(crate) use scoreboard::{Burst, Delivery, Scoreboard};

use super::{Mapping, SubflowSeq, earliest};
use crate::congestion::{Class, Rtt, Share, backed_off_from};

/// RFC 5681 3.2.
const DUPLICATE_THRESHOLD: u32 = 3;
/// What a tail-loss probe allows for a peer that delays the ACK of a lone segment: Linux waits 40 ms.
const PEER_ACK_DELAY: Duration = Duration::from_millis(45);
/// What it allows otherwise, beyond two round trips.
const PROBE_MARGIN: Duration = Duration::from_millis(2);
/// SACKs postpone the timeout to at most this many times its length. A hole that lasts longer may
/// be a segment that is too large for the path.
const MAX_POSTPONEMENT: u32 = 3;

/// A queue of seconds leaves a timeout of many more, which outlasts that queue. So a longer wait than
/// this ends once the path has answered something that left later. It is looked for this often.
const LONG_WAIT: Duration = Duration::from_secs(1);
const REVIEW_INTERVAL: Duration = Duration::from_millis(250);

/// The parts of a segment that matter to the sender.
pub(super) struct AckFields<'a> {
    pub ack: SubflowSeq,
    pub blocks: &'a [Range<SubflowSeq>],
    /// A D-SACK (RFC 2883).
    pub duplicate_block: Option<Range<SubflowSeq>>,
    pub echo: Option<u32>,
    /// How old the echoed timestamp is.
    pub echo_age: Option<Duration>,
    /// A duplicate ACK as RFC 5681 defines it.
    pub is_duplicate: bool,
}

/// The data that recovery looks after, and the path that it is on.
pub(super) struct Outstanding<'a> {
    pub scoreboard: &'a mut Scoreboard,
    pub rtt: &'a Rtt,
    pub share: &'a mut Share,
}

/// What it takes to tell that a response to loss was needless.
#[derive(Debug, Default)]
struct Undo {
    /// The timestamp of the first retransmission.
    resent_at: Option<u32>,
    /// Retransmitted bytes that the peer has not reported as duplicates.
    unexplained: u64,
}

#[derive(Debug, Default)]
pub(crate) struct Recovery {
    pub(super) peer_sacks: bool,
    rack: Rack,
    /// The current response to loss ends when this is acknowledged.
    until: Option<SubflowSeq>,
    after_timeout: bool,
    undo: Option<Undo>,
    /// Timeouts in a row.
    backoff: u32,
    timers_started_at: Instant,
    timeout_at: Option<Instant>,
    /// When to look whether the path has overtaken what is out, which left by `last_sent_at`.
    review_at: Option<Instant>,
    last_sent_at: Instant,
    reorder_at: Option<Instant>,
    probe_at: Option<Instant>,
    probe_due: bool,
    /// The end of the last tail-loss probe, until we learn whether it repaired a loss.
    probed: Option<SubflowSeq>,
    /// When the oldest data left that was out at that probe.
    probed_sent_at: Instant,
    /// The first retransmission of a recovery leaves whatever the window says, or on a shared path
    /// ahead of bulk data.
    resend_due: bool,
    duplicate_acks: u32,
    /// Set once a tail-loss probe has proved spurious. Until then probes allow for no delayed ACK,
    /// which repairs a lost request sooner.
    peer_delays_acks: bool,
}

/// What a sender's timers did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Expiry {
    Nothing,
    Congestion,
    Timeout,
}

impl Recovery {
    pub fn is_active(&self) -> bool {
        self.until.is_some()
    }

    pub fn timeouts_in_a_row(&self) -> u32 {
        self.backoff
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        let timeout_at = earliest(self.timeout_at, self.review_at);
        earliest(timeout_at, earliest(self.reorder_at, self.probe_at))
    }

    /// Without SACK, each duplicate ACK stands for a segment that has left the path, so another may
    /// follow it: Limited Transmit (RFC 3042), then RFC 5681 3.2 step 4.
    pub(super) fn duplicate_acked_bytes(&self, mss: u64) -> u64 {
        u64::from(self.duplicate_acks) * mss
    }

    pub(super) fn on_sent(&mut self, now: Instant, flight: &Outstanding<'_>, was_idle: bool) {
        self.last_sent_at = now;
        if was_idle {
            self.restart_timers(now, flight)
        } else {
            self.restart_probe_timer(now, flight)
        }
    }

    /// Restarts the timers after progress, or starts them with the first data.
    fn restart_timers(&mut self, now: Instant, flight: &Outstanding<'_>) {
        let outstanding = !flight.scoreboard.is_empty();
        self.timers_started_at = now;
        self.timeout_at =
            outstanding.then(|| backed_off_from(now, flight.rtt.timeout(), self.backoff));
        self.restart_probe_timer(now, flight);
    }

    /// While SACKs arrive the path works, and RACK repairs even a lost retransmission. That takes two
    /// round trips, so on a far path the timeout would send the whole window again for nothing.
    fn postpone_timeout(&mut self, now: Instant, flight: &Outstanding<'_>) {
        let timeout = flight.rtt.timeout();
        let latest = self.timers_started_at + timeout * MAX_POSTPONEMENT;
        self.timeout_at = (self.timeout_at).map(|at| at.max((now + timeout).min(latest)));
    }

    /// RFC 8985 7.2.
    fn restart_probe_timer(&mut self, now: Instant, flight: &Outstanding<'_>) {
        let board = &*flight.scoreboard;
        let waits_long = !board.is_empty() && flight.rtt.timeout() > LONG_WAIT;
        self.review_at = waits_long.then(|| now + LONG_WAIT);
        let probe_is_out = self.probed.is_some_and(|end| board.unacked() < end);
        let may_probe = !board.is_empty() && self.backoff == 0 && !probe_is_out && self.peer_sacks;
        self.probe_at = may_probe.then(|| {
            let margin = if self.peer_delays_acks && board.in_flight() <= flight.share.mss() {
                PEER_ACK_DELAY
            } else {
                PROBE_MARGIN
            };
            now + flight.rtt.smoothed() * 2 + margin
        });
    }

    /// Returns the bytes newly lost, and whether that began a recovery.
    pub(super) fn on_ack(
        &mut self,
        now: Instant,
        flight: &mut Outstanding<'_>,
        ack: &AckFields<'_>,
        advanced: bool,
        delivery: &Delivery,
    ) -> (u64, bool) {
        self.rack.on_delivery(now, delivery);
        self.undo_if_spurious(now, flight, ack, advanced);
        let unacked = flight.scoreboard.unacked();
        if advanced {
            self.backoff = 0;
            self.duplicate_acks = 0;
            self.probe_due = false;
        }
        if self.until.is_some_and(|until| unacked >= until) {
            self.end(flight);
        }
        let mut lost = self.detect_losses(now, flight);
        if !self.peer_sacks {
            lost += self.count_duplicate_acks(flight, ack.is_duplicate, advanced);
        }
        let mut sent_at = flight.scoreboard.lost_sent_at();
        if lost > 0 {
            flight.share.on_lost(lost, sent_at, false);
        }
        // RFC 8985 7.4.2: a probe that was not reported as a duplicate repaired a loss.
        let probe_repaired = self.probed.take_if(|end| unacked > *end).is_some();
        if probe_repaired {
            let mss = flight.share.mss();
            flight.share.on_lost(mss, self.probed_sent_at, true);
            sent_at = sent_at.max(self.probed_sent_at);
        }
        let congested = (lost > 0 || probe_repaired) && self.begin(now, flight, sent_at);
        if congested && flight.scoreboard.is_empty() {
            self.end(flight);
        }
        if advanced {
            self.restart_timers(now, flight);
        } else if delivery.bytes > 0 {
            self.postpone_timeout(now, flight);
            self.restart_probe_timer(now, flight);
        }
        (lost, congested)
    }

    fn detect_losses(&mut self, now: Instant, flight: &mut Outstanding<'_>) -> u64 {
        let Some(newest) = self.rack.newest() else {
            return 0;
        };
        let many_sacked =
            flight.scoreboard.sacked_bytes() >= u64::from(DUPLICATE_THRESHOLD) * flight.share.mss();
        let loss_delay = self
            .rack
            .loss_delay(flight.rtt, many_sacked || self.is_active());
        let (lost, next_check) = flight.scoreboard.detect_losses(now, newest, loss_delay);
        self.reorder_at = next_check;
        lost
    }

    /// NewReno (RFC 6582), for peers without SACK.
    fn count_duplicate_acks(
        &mut self,
        flight: &mut Outstanding<'_>,
        is_duplicate: bool,
        advanced: bool,
    ) -> u64 {
        self.duplicate_acks = self.duplicate_acks.saturating_add(is_duplicate.into());
        let third = is_duplicate && self.duplicate_acks == DUPLICATE_THRESHOLD;
        let is_partial = advanced && self.is_active() && !self.after_timeout;
        if (third && !self.is_active()) || is_partial {
            flight.scoreboard.mark_lost(flight.share.mss());
            self.resend_due = true;
            return flight.share.mss();
        }
        0
    }

    /// Begins to repair what left at `sent_at`, unless a repair is under way.
    fn begin(&mut self, now: Instant, flight: &mut Outstanding<'_>, sent_at: Instant) -> bool {
        if self.is_active() {
            return false;
        }
        self.undo = Some(Undo::default());
        self.until = Some(flight.scoreboard.next());
        self.after_timeout = false;
        self.resend_due = flight.scoreboard.has_lost();
        flight.share.begin_recovery(now, sent_at);
        true
    }

    fn end(&mut self, flight: &mut Outstanding<'_>) {
        self.until = None;
        self.rack.on_recovery_end();
        flight.share.end_recovery();
    }

    fn undo_if_spurious(
        &mut self,
        now: Instant,
        flight: &mut Outstanding<'_>,
        ack: &AckFields<'_>,
        advanced: bool,
    ) {
        if let Some(duplicate) = &ack.duplicate_block {
            match self.probed.take_if(|end| *end == duplicate.end) {
                // If this ACK also delivers the data, it was the first ACK that got lost.
                Some(_) => self.peer_delays_acks |= !advanced,
                None => self.rack.on_spurious(now, flight.rtt),
            }
        }
        let Some(undo) = &mut self.undo else {
            return;
        };
        let mut spurious = false;
        if let Some(duplicate) = ack
            .duplicate_block
            .as_ref()
            .filter(|_| undo.unexplained > 0)
        {
            undo.unexplained = undo
                .unexplained
                .saturating_sub(duplicate.end - duplicate.start);
            spurious = undo.unexplained == 0;
        }
        // RFC 3522: the first ACK after the retransmission echoes a time before it.
        if advanced && let (Some(resent_at), Some(echo)) = (undo.resent_at.take(), ack.echo) {
            spurious |= (echo.wrapping_sub(resent_at) as i32) < 0;
        }
        if spurious {
            self.undo = None;
            flight.share.undo_recovery();
            if self.after_timeout {
                flight.scoreboard.unmark_lost();
            }
            if self.is_active() {
                self.end(flight);
            }
        }
    }

    pub(super) fn on_timer(&mut self, now: Instant, flight: &mut Outstanding<'_>) -> Expiry {
        let is_due = |deadline: &mut Instant| *deadline <= now;
        let mut is_overtaken = false;
        if self.review_at.take_if(is_due).is_some() {
            is_overtaken = flight.scoreboard.in_flight() > 0
                && now.since(self.last_sent_at) >= LONG_WAIT
                && flight.share.has_answer_to_later_than(self.last_sent_at);
            self.review_at = Some(now + REVIEW_INTERVAL);
        }
        if is_overtaken || self.timeout_at.take_if(is_due).is_some() {
            self.on_retransmission_timeout(now, flight);
            return Expiry::Timeout;
        }
        if self.probe_at.take_if(is_due).is_some() {
            self.probe_due = true;
        }
        if self.reorder_at.take_if(is_due).is_some() {
            let lost = self.detect_losses(now, flight);
            let sent_at = flight.scoreboard.lost_sent_at();
            flight.share.on_lost(lost, sent_at, true);
            if lost > 0 && self.begin(now, flight, sent_at) {
                return Expiry::Congestion;
            }
        }
        Expiry::Nothing
    }

    fn on_retransmission_timeout(&mut self, now: Instant, flight: &mut Outstanding<'_>) {
        if self.backoff == 0 {
            self.begin(now, flight, flight.scoreboard.oldest_sent_at());
        }
        flight.scoreboard.mark_lost(u64::MAX);
        self.until = Some(flight.scoreboard.next());
        self.after_timeout = true;
        self.backoff = self.backoff.saturating_add(1);
        self.resend_due = true;
        self.duplicate_acks = 0;
        (self.probe_due, self.probed, self.reorder_at) = (false, None, None);
        self.restart_timers(now, flight);
    }

    /// The next bytes to send again, if the path allows any now.
    pub(super) fn next_resend(
        &mut self,
        now: Instant,
        flight: &mut Outstanding<'_>,
        timestamp: u32,
        class: Class,
    ) -> Option<(Mapping, Range<SubflowSeq>)> {
        let (probe_due, mss) = (std::mem::take(&mut self.probe_due), flight.share.mss());
        if !flight.scoreboard.has_lost() {
            let segment = probe_due.then(|| flight.scoreboard.last_segment(mss))??;
            self.last_sent_at = now;
            self.probed = Some(segment.1.end);
            self.probed_sent_at = flight.scoreboard.oldest_sent_at();
            self.restart_timers(now, flight);
            self.probe_at = None;
            return Some(segment);
        }
        let limit = match self.resend_due {
            false => flight.share.grant(now, class),
            // One ungranted segment from each of many senders would keep a slow link overflowing.
            true if flight.share.has_company() => flight.share.grant(now, Class::Sparse).min(mss),
            true => flight.share.grant(now, class).max(mss),
        };
        self.resend_due &= limit == 0;
        let lost = flight.scoreboard.first_lost(limit).filter(|_| limit > 0)?;
        self.last_sent_at = now;
        if let Some(undo) = &mut self.undo {
            if undo.unexplained == 0 {
                undo.resent_at = Some(timestamp);
            }
            undo.unexplained += lost.1.end - lost.1.start;
        }
        Some(lost)
    }
}
