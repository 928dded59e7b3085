//! Sending data again on another subflow (RFC 8684 3.3.6), and what to do when the DATA_ACK stands still.

use mpstack_sched::Instant;

use super::Connection;
use crate::StreamError;
use crate::congestion::backed_off;
use crate::host::Host;
use crate::subflow::Ending;
use crate::wire::mptcp::reason;

/// How much a first stall sends again. Each further one doubles it.
const STALL_RESEND: u64 = 64 << 10;

impl Connection {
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
        // A window that has opened since the last look may have done so just now.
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
