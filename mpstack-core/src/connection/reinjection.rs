//! Sending data again on another subflow (RFC 8684 3.3.6), and what to do when the DATA_ACK stands still.

use arrayvec::ArrayVec;
use mpstack_sched::{Instant, MAX_PATHS};

use super::Connection;
use crate::StreamError;
use crate::congestion::backed_off;
use crate::host::Host;
use crate::subflow::{Ending, Subflow, SubflowId};
use crate::tcp::SubflowSeq;
use crate::wire::mptcp::reason;

/// How much a first stall sends again. Each further one doubles it.
const STALL_RESEND: u64 = 64 << 10;
/// Data this many round trips old has been resent before: a first retransmission leaves after little
/// more than one, and a tail-loss probe after two.
const OVERDUE_ROUNDS: f64 = 2.25;
/// A path that loses this much is given no reinjections beside one that loses less.
const HEAVY_LOSS: f64 = 0.1;

impl Connection {
    /// Call when the subflow resends `seq`. If it has tried before, its lost data is also reinjected
    /// on a better subflow, or the hole would fill the buffers and stall every path. This applies
    /// only under a scheduler that sets a silence limit.
    pub(super) fn reinject_if_overdue(&mut self, now: Instant, id: SubflowId, seq: SubflowSeq) {
        let own = &self.subflows[id];
        let age = now.since(own.scoreboard().first_sent_at(seq));
        let is_better = |other: &Subflow| {
            other.id() != id && other.srtt() < age && other.loss() < own.loss() / 2.0
        };
        if own.liveness.patience.is_some()
            && age > own.srtt().mul_f64(OVERDUE_ROUNDS)
            && self.usable().any(is_better)
        {
            let missing = self.subflows[id].tcb.sender.scoreboard.take_missing();
            missing.for_each(|range| self.outbound.reinject(range));
        }
    }

    /// The subflows that may take reinjections.
    pub(super) fn rescuers(&self) -> ArrayVec<SubflowId, MAX_PATHS> {
        let least = self.usable().map(Subflow::loss).fold(1.0, f64::min);
        let fit = (self.usable()).filter(|subflow| subflow.loss() <= HEAVY_LOSS.max(2.0 * least));
        fit.map(Subflow::id).collect()
    }

    /// The subflows get the first try at repair, so this waits for twice the slowest one's timeout.
    pub(super) fn arm_stall_timer(&mut self, now: Instant) {
        let outbound = &mut self.outbound;
        let fin_is_out = outbound.fin_sent && !outbound.fin_acked;
        if outbound.unacknowledged() == 0 && !fin_is_out {
            outbound.stall_at = None;
        } else if outbound.stall_at.is_none() {
            let working = self.subflows.working();
            let timeout = working.map(|subflow| subflow.rto()).max();
            let is_only_fin = outbound.unacknowledged() == 0;
            outbound.stall_at = timeout.map(|timeout| {
                now + backed_off(timeout, outbound.stalls + u32::from(!is_only_fin))
            });
        }
    }

    pub(super) fn on_stall(&mut self, now: Instant, host: &mut Host) {
        let outbound = &mut self.outbound;
        outbound.stalls = outbound.stalls.saturating_add(1);
        outbound.fin_sent &= outbound.fin_acked || outbound.unacknowledged() > 0;
        let (acked, first_unsent) = (outbound.acked, outbound.backlog.first_unsent());
        let is_multipath = self.mode.is_sound();
        let mut window_is_closed =
            is_multipath && acked < outbound.queue.end() && outbound.window_end <= acked;
        // RFC 9293 3.8.6.1: the update that opens a window may have been lost.
        for subflow in self.subflows.working_mut() {
            let is_blocked = subflow.tcb.sender.awaits_window();
            window_is_closed |= subflow.tcb.peer_is_full();
            if is_blocked || acked == first_unsent {
                subflow.probe(now);
            }
        }
        // Time with a closed window is no stall, and one closed at the last check may have only just opened.
        if std::mem::replace(&mut outbound.window_was_closed, window_is_closed) || window_is_closed
        {
            outbound.progress_at = now;
        } else if now.since(outbound.progress_at) > self.config.timeout {
            return self.fail(now, host, StreamError::TimedOut, true);
        }
        if acked == first_unsent {
            self.planning.overrule();
        } else if is_multipath && self.mode.is_confirmed() && !self.is_in_transit(acked) {
            if let Some(stripped) = self.subflows.oldest(|subflow| subflow.bare_acks > 0) {
                return self.end_subflow(now, host, stripped, Ending::Reset(reason::MIDDLEBOX));
            }
            // The peer acknowledged it on a subflow and then dropped it.
            let amount = STALL_RESEND << self.outbound.stalls.min(8);
            self.outbound
                .reinject(acked..first_unsent.min(acked + amount));
        }
    }

    fn is_in_transit(&self, offset: u64) -> bool {
        let mut working = self.subflows.working();
        working.any(|subflow| {
            subflow
                .scoreboard()
                .undelivered()
                .any(|range| range.contains(&offset))
        })
    }
}
