//! Every deadline of a connection, and what happens at it.

use std::time::Duration;

use mpstack_sched::Instant;

use super::planner::Sending;
use super::stall::Stall;
use super::{Connection, Phase};
use crate::StreamError;
use crate::common::Common;
use crate::subflow::{Ending, Stage, SubflowId};
use crate::tcp::{Expiry, earliest};
use crate::wire::mptcp::reason;

/// How long the subflows of a closed connection may take to close too.
const LINGER: Duration = Duration::from_secs(30);
/// A released connection whose peer answers, but neither reads nor closes, lasts this many of its
/// timeouts: an hour by default. People pause downloads, and a reset would cut them short.
const ORPHAN_TIMEOUTS: u32 = 30;
/// A join that has been repeated this often is given up, and the path manager starts afresh.
const MAX_JOIN_RETRIES: u32 = 3;

impl Connection {
    /// When the connection fails if nothing happens before.
    fn end_of_life(&self) -> Option<(Instant, StreamError)> {
        match self.phase {
            Phase::Closed { at, .. } => {
                (!self.subflows.is_empty()).then_some((at + LINGER, StreamError::TimedOut))
            }
            // Nobody is left to abort a connection whose peer neither reads nor closes.
            Phase::Open if self.released && self.give_up.deadline().is_none() => Some((
                self.outbound.taken_at + self.config.timeout.saturating_mul(ORPHAN_TIMEOUTS),
                StreamError::TimedOut,
            )),
            _ => self.give_up.deadline(),
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        let mut deadline = self.end_of_life().map(|(at, _)| at);
        for subflow in self.subflows.iter() {
            let around = self.circumstances(subflow);
            let probe_at =
                around.and_then(|around| subflow.liveness.deadline(&subflow.tcb, around));
            deadline = earliest(deadline, earliest(subflow.tcb.deadline(), probe_at));
        }
        if matches!(self.phase, Phase::Closed { .. }) {
            return deadline;
        }
        let signal_at = self
            .signals
            .deadline()
            .filter(|_| self.subflows.any_works());
        [
            self.manager.deadline(),
            self.stall.deadline(),
            self.outbound.frames.deadline(),
            self.planner.deadline(),
            self.mode.deadline(),
            signal_at,
        ]
        .into_iter()
        .fold(deadline, earliest)
    }

    /// Deadlines that only ask for a packet are met by the `poll_transmit` that follows.
    pub fn on_timeout(&mut self, now: Instant, common: &mut Common) {
        if let Some((_, error)) = self.end_of_life().filter(|&(at, _)| at <= now) {
            let tell_peer = self.is_open();
            return self.lose_peer(now, common, error, tell_peer);
        }
        for id in self.subflows.ids().rev() {
            if self.subflows.is_live(id) {
                self.on_subflow_timers(now, common, id);
            }
        }
        self.run_race(now, common);
        if !self.is_open() {
            return;
        }
        let is_due = |at: &mut Instant| *at <= now;
        self.planner.on_timer(now);
        if let Some(mpcb) = self.mode.mpcb_mut()
            && mpcb.ask_at.take_if(is_due).is_some()
            && let Some(first) = self.subflows.iter_mut().next()
        {
            mpcb.ask_for_dss(now, first);
        }
        self.repeat_fail_if_due(now, common);
        let sending = Sending {
            config: &self.config,
            mode: &self.mode,
            loan: &self.loan,
            subflows: &mut self.subflows,
            outbound: &mut self.outbound,
        };
        match self.stall.on_timer(now, sending) {
            Some(Stall::TimedOut) => self.fail(now, common, StreamError::TimedOut, true),
            Some(Stall::NothingSent) => self.planner.overrule(),
            Some(Stall::Stripped(id)) => {
                self.end_subflow(now, common, id, Ending::Reset(reason::MIDDLEBOX))
            }
            None => {}
        }
    }

    fn on_subflow_timers(&mut self, now: Instant, common: &mut Common, id: SubflowId) {
        let subflow = &mut self.subflows[id];
        let expiry = subflow.tcb.on_timer(now);
        if subflow.stage != Stage::Ready {
            return self.review_handshake(now, common, id);
        }
        if let Some(path) = subflow.slot.filter(|_| expiry != Expiry::Nothing) {
            self.planner.on_ack(None, Some((path, now)));
        }
        if expiry == Expiry::Timeout {
            common.counters.timeouts += 1;
            common
                .paths
                .addresses
                .note_unanswered(subflow.path().local, now.saturating_sub(subflow.rto()));
            self.fall_silent(now, common, id);
        }
        self.on_liveness_timer(now, common, id);
    }

    /// Notes a handshake that goes unanswered, and gives up a join that stays so.
    fn review_handshake(&mut self, now: Instant, common: &mut Common, id: SubflowId) {
        let subflow = &self.subflows[id];
        if subflow.tcb.retries() > 0 {
            common
                .paths
                .addresses
                .note_unanswered(subflow.path().local, subflow.created_at);
            // Another path may take the place of a join that stalls.
            self.manager.review_by(now);
        }
        if subflow.stage != Stage::First && subflow.tcb.retries() > MAX_JOIN_RETRIES {
            let ending = if subflow.tcb.is_opening() {
                Ending::Vanished
            } else {
                Ending::Reset(reason::UNSPECIFIED)
            };
            self.end_subflow(now, common, id, ending);
        }
    }
}
