//! Loss recovery: RACK and tail-loss probes (RFC 8985), the retransmission timeout (RFC 6298), and
//! undoing a recovery that proves needless (RFC 3522, RFC 3708).

mod rack;
mod scoreboard;

use std::ops::Range;
use std::time::Duration;

use mpstack_sched::Instant;

pub(crate) use rack::Rack;
pub(crate) use scoreboard::{Burst, Delivery, Scoreboard};

use super::congestion::Window;
use super::rtt::backed_off;
use super::{Sender, SubflowSeq};

/// RFC 5681 3.2.
const DUPLICATE_THRESHOLD: u32 = 3;
/// What a tail-loss probe allows for a peer that delays the ACK of a lone segment: Linux waits 40 ms.
const PEER_ACK_DELAY: Duration = Duration::from_millis(45);
const PROBE_MARGIN: Duration = Duration::from_millis(2);

/// What it takes to undo a response to loss.
#[derive(Debug)]
struct Undo {
    window: Window,
    /// The timestamp of the first retransmission.
    resent_at: Option<u32>,
    /// Retransmitted bytes that the peer has not reported as duplicates.
    unexplained: u64,
}

#[derive(Debug, Default)]
pub(crate) struct Recovery {
    rack: Rack,
    /// The current response to loss ends when this is acknowledged.
    until: Option<SubflowSeq>,
    after_timeout: bool,
    undo: Option<Undo>,
    /// Timeouts in a row.
    backoff: u32,
    timeout_at: Option<Instant>,
    reorder_at: Option<Instant>,
    probe_at: Option<Instant>,
    probe_due: bool,
    /// The end of the last tail-loss probe, until we learn whether it repaired a loss.
    probed: Option<SubflowSeq>,
    /// The first retransmission of a recovery leaves whatever the window says.
    resend_due: bool,
    duplicate_acks: u32,
    /// Assumed once a probe has proved needless. Until then a lost request is repaired 45 ms sooner.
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

    /// After a timeout the window grows again at once; in fast recovery it does not.
    pub fn is_fast(&self) -> bool {
        self.is_active() && !self.after_timeout
    }

    pub fn timeouts_in_a_row(&self) -> u32 {
        self.backoff
    }

    pub fn deadline(&self) -> Option<Instant> {
        super::earliest(
            self.timeout_at,
            super::earliest(self.reorder_at, self.probe_at),
        )
    }
}

impl Sender {
    /// Restarts the timers after progress, or starts them with the first data.
    pub(super) fn restart_timers(&mut self, now: Instant) {
        let outstanding = !self.scoreboard.is_empty();
        self.recovery.timeout_at =
            outstanding.then(|| now + backed_off(self.rtt.timeout(), self.recovery.backoff));
        self.restart_probe_timer(now);
    }

    /// RFC 8985 7.2.
    pub(super) fn restart_probe_timer(&mut self, now: Instant) {
        let probe_is_out = self
            .recovery
            .probed
            .is_some_and(|end| self.scoreboard.unacked() < end);
        let may_probe = !self.scoreboard.is_empty()
            && self.recovery.backoff == 0
            && !probe_is_out
            && self.peer_sacks;
        self.recovery.probe_at = may_probe.then(|| {
            let margin = if self.recovery.peer_delays_acks
                && self.scoreboard.in_flight() <= self.window.mss
            {
                PEER_ACK_DELAY
            } else {
                PROBE_MARGIN
            };
            now + self.rtt.smoothed() * 2 + margin
        });
    }

    /// Updates recovery for one ACK. Returns the bytes newly lost, and whether that began a recovery.
    pub(super) fn recover(
        &mut self,
        now: Instant,
        ack: &super::AckFields<'_>,
        advanced: bool,
        delivery: &Delivery,
    ) -> (u64, bool) {
        self.recovery.rack.on_delivery(now, delivery);
        self.undo_if_spurious(now, ack, advanced);
        let unacked = self.scoreboard.unacked();
        if advanced {
            self.recovery.backoff = 0;
            self.recovery.duplicate_acks = 0;
            self.recovery.probe_due = false;
        }
        if self.recovery.until.is_some_and(|until| unacked >= until) {
            self.end_recovery();
        }
        let mut lost = self.detect_losses(now);
        if !self.peer_sacks {
            lost += self.count_duplicate_acks(ack.is_duplicate, advanced);
        }
        // RFC 8985 7.4.2: a probe that was not reported as a duplicate repaired a loss.
        let probe_repaired = self.recovery.probed.take_if(|end| unacked > *end).is_some();
        if probe_repaired {
            self.loss.update(0.0, 1.0);
        }
        let congested = (lost > 0 || probe_repaired) && self.begin_recovery(now);
        if congested && self.scoreboard.is_empty() {
            self.end_recovery();
        }
        if advanced {
            self.restart_timers(now);
        } else if delivery.bytes > 0 {
            self.restart_probe_timer(now);
        }
        (lost, congested)
    }

    fn detect_losses(&mut self, now: Instant) -> u64 {
        let Some(newest) = self.recovery.rack.newest() else {
            return 0;
        };
        let many_sacked =
            self.scoreboard.sacked_bytes() >= u64::from(DUPLICATE_THRESHOLD) * self.window.mss;
        let patience = self
            .recovery
            .rack
            .patience(&self.rtt, many_sacked || self.recovery.is_active());
        let (lost, next_check) = self.scoreboard.detect_losses(now, newest, patience);
        self.recovery.reorder_at = next_check;
        lost
    }

    /// NewReno (RFC 6582), for peers without SACK.
    fn count_duplicate_acks(&mut self, is_duplicate: bool, advanced: bool) -> u64 {
        self.recovery.duplicate_acks = self
            .recovery
            .duplicate_acks
            .saturating_add(is_duplicate.into());
        let third = is_duplicate && self.recovery.duplicate_acks == DUPLICATE_THRESHOLD;
        if (third && !self.recovery.is_active()) || (advanced && self.recovery.is_fast()) {
            self.scoreboard.mark_lost(self.window.mss);
            self.recovery.resend_due = true;
            return self.window.mss;
        }
        0
    }

    fn begin_recovery(&mut self, now: Instant) -> bool {
        if self.recovery.is_active() {
            return false;
        }
        self.recovery.undo = Some(Undo {
            window: self.window,
            resent_at: None,
            unexplained: 0,
        });
        self.recovery.until = Some(self.scoreboard.next());
        self.recovery.after_timeout = false;
        self.recovery.resend_due = self.scoreboard.has_lost();
        self.respond_to_congestion(now);
        true
    }

    fn end_recovery(&mut self) {
        self.recovery.until = None;
        self.recovery.rack.on_recovery_end();
        self.controller.on_recovery_end(&mut self.window);
    }

    fn undo_if_spurious(&mut self, now: Instant, ack: &super::AckFields<'_>, advanced: bool) {
        let recovery = &mut self.recovery;
        if let Some(duplicate) = &ack.duplicate_block {
            match recovery.probed.take_if(|end| *end == duplicate.end) {
                // If this ACK also delivers the data, it was the first ACK that got lost.
                Some(_) => recovery.peer_delays_acks |= !advanced,
                None => recovery.rack.on_spurious(now, &self.rtt),
            }
        }
        let Some(undo) = &mut recovery.undo else {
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
            self.window.cwnd = self.window.cwnd.max(undo.window.cwnd);
            self.window.ssthresh = self.window.ssthresh.max(undo.window.ssthresh);
            recovery.undo = None;
            self.controller.on_undo();
            if self.recovery.after_timeout {
                self.scoreboard.unmark_lost();
            }
            if self.recovery.is_active() {
                self.end_recovery();
            }
        }
    }

    pub fn on_timer(&mut self, now: Instant) -> Expiry {
        let is_due = |deadline: &mut Instant| *deadline <= now;
        if self.recovery.timeout_at.take_if(is_due).is_some() {
            self.on_retransmission_timeout(now);
            return Expiry::Timeout;
        }
        if self.recovery.probe_at.take_if(is_due).is_some() {
            self.recovery.probe_due = true;
        }
        if self.recovery.reorder_at.take_if(is_due).is_some() {
            let lost = self.detect_losses(now);
            self.loss.update(0.0, lost as f64 / self.window.mss as f64);
            if lost > 0 && self.begin_recovery(now) {
                return Expiry::Congestion;
            }
        }
        Expiry::Nothing
    }

    fn on_retransmission_timeout(&mut self, now: Instant) {
        if self.recovery.backoff == 0 {
            self.begin_recovery(now);
            self.controller.on_timeout(&mut self.window);
            self.window_resets += 1;
        }
        self.window.cwnd = self.window.mss;
        self.scoreboard.mark_lost(u64::MAX);
        let recovery = &mut self.recovery;
        recovery.until = Some(self.scoreboard.next());
        recovery.after_timeout = true;
        recovery.backoff = recovery.backoff.saturating_add(1);
        recovery.resend_due = true;
        (recovery.probe_due, recovery.probed, recovery.reorder_at) = (false, None, None);
        self.restart_timers(now);
    }

    /// The next bytes to send again, if the windows allow any now.
    pub fn retransmission(
        &mut self,
        now: Instant,
        timestamp: u32,
    ) -> Option<(super::Mapping, Range<SubflowSeq>)> {
        if !self.scoreboard.has_lost() && !self.recovery.probe_due {
            return None;
        }
        let mss = self.window.mss;
        let is_probe = std::mem::take(&mut self.recovery.probe_due) && !self.scoreboard.has_lost();
        let (mapping, range) = if is_probe {
            let segment = self.scoreboard.last_segment(mss)?;
            self.recovery.probed = Some(segment.1.end);
            self.restart_timers(now);
            self.recovery.probe_at = None;
            segment
        } else {
            let forced = if std::mem::take(&mut self.recovery.resend_due) {
                mss
            } else {
                0
            };
            let limit = self.paced(now, self.congestion_room()).max(forced);
            let lost = self.scoreboard.first_lost(limit).filter(|_| limit > 0)?;
            if let Some(undo) = &mut self.recovery.undo {
                if undo.unexplained == 0 {
                    undo.resent_at = Some(timestamp);
                }
                undo.unexplained += lost.1.end - lost.1.start;
            }
            lost
        };
        let bytes = range.end - range.start;
        let stamp = self.account_sent(now, bytes);
        self.bytes_retransmitted += bytes;
        self.scoreboard.on_resent(range.clone(), stamp);
        Some((mapping, range))
    }
}
