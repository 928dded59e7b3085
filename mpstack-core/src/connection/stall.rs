//! The connection's own retransmission timer, for a DATA_ACK that stands still (RFC 8684 3.3.6).

use mpstack_sched::Instant;

use super::outbound::Outbound;
use super::planner::Sending;
use crate::congestion::backed_off;
use crate::subflow::{Subflow, SubflowId, Subflows};

/// How much a first stall sends again. Each further one doubles it.
const STALL_RESEND: u64 = 64 << 10;

#[derive(Default)]
pub(super) struct StallTimer {
    at: Option<Instant>,
    /// How often it has expired since the DATA_ACK last moved.
    expiries: u32,
    /// Whether the last expiry found the peer's window closed.
    window_was_closed: bool,
}

/// A cause that the timer cannot mend by itself.
pub(super) enum Stall {
    /// The peer has taken nothing for the connection's whole timeout.
    TimedOut,
    /// Nothing is in flight, so the scheduler may be holding data back.
    NothingSent,
    /// The subflow's ACKs have lost their options.
    Stripped(SubflowId),
}

impl StallTimer {
    pub fn deadline(&self) -> Option<Instant> {
        self.at
    }

    pub fn on_progress(&mut self) {
        (self.at, self.expiries) = (None, 0);
    }

    /// The subflows get the first try at repair, so this waits for twice the slowest one's timeout.
    pub fn arm(&mut self, now: Instant, outbound: &Outbound, subflows: &Subflows) {
        let has_data = outbound.unacknowledged() > 0;
        let fin_is_out = outbound.fin_sent && !outbound.fin_acked;
        if !has_data && !fin_is_out {
            self.at = None;
        } else if self.at.is_none() {
            let timeout = subflows.working().map(Subflow::rto).max();
            let doublings = self.expiries + u32::from(has_data);
            self.at = timeout.map(|timeout| now + backed_off(timeout, doublings));
        }
    }

    /// If it is due: probes closed windows, and has the DATA_FIN or the oldest data sent again.
    pub fn on_timer(&mut self, now: Instant, sending: Sending<'_>) -> Option<Stall> {
        self.at.take_if(|at| *at <= now)?;
        let Sending {
            mode,
            subflows,
            outbound,
            ..
        } = sending;
        self.expiries = self.expiries.saturating_add(1);
        outbound.fin_sent &= outbound.fin_acked || outbound.unacknowledged() > 0;
        let (acked, first_unsent) = (outbound.acked, outbound.backlog.first_unsent());
        let mut window_is_closed =
            mode.is_sound() && acked < outbound.queue.end() && outbound.window_end <= acked;
        // RFC 9293 3.8.6.1: the update that opens a window may have been lost.
        for subflow in subflows.working_mut() {
            let is_blocked = subflow.tcb.sender.awaits_window();
            window_is_closed |= subflow.tcb.peer_is_full();
            if is_blocked || acked == first_unsent {
                subflow.probe(now);
            }
        }
        // Time with a closed window is no stall, and one closed at the last check may have only just opened.
        if std::mem::replace(&mut self.window_was_closed, window_is_closed) || window_is_closed {
            outbound.progress_at = now;
        } else if now.since(outbound.progress_at) > sending.config.timeout {
            return Some(Stall::TimedOut);
        }
        if acked == first_unsent {
            return Some(Stall::NothingSent);
        }
        if mode.is_sound() && mode.is_confirmed() && !is_in_transit(subflows, acked) {
            if let Some(stripped) = subflows.oldest(|subflow| subflow.bare_acks > 0) {
                return Some(Stall::Stripped(stripped));
            }
            // The peer acknowledged it on a subflow and then dropped it.
            let amount = STALL_RESEND << self.expiries.min(8);
            outbound.reinject(acked..first_unsent.min(acked + amount));
        }
        None
    }
}

fn is_in_transit(subflows: &Subflows, offset: u64) -> bool {
    let mut undelivered = subflows
        .working()
        .flat_map(|s| s.scoreboard().undelivered());
    undelivered.any(|range| range.contains(&offset))
}
