//! Ending subflows and connections, cleanly (RFC 8684 3.3.3) or by force (3.5, 3.6).

use mpstack_sched::Instant;

use super::{Connection, Mode, Phase, Role};
use crate::common::{Common, Remains};
use crate::path::Finding;
use crate::subflow::{Ending, Stage, SubflowId};
use crate::tcp::State;
use crate::wire::mptcp::{MptcpOption, reason};
use crate::{Event, PathChange, StreamError};

impl Connection {
    /// Takes a subflow from the scheduler and closes it. It still resends what it has sent.
    pub(super) fn retire(&mut self, now: Instant, id: SubflowId) {
        self.subflows[id].tcb.close();
        if let Some(slot) = self.subflows[id].slot.take() {
            self.planner.forget(slot, &mut self.outbound.backlog);
            self.on_paths_changed(now);
        }
    }

    /// Marks the subflow as ended, so that nothing finds it and no packet reaches it.
    fn detach(&mut self, common: &mut Common, id: SubflowId) {
        self.subflows.mark_ended(id);
        let owner = common.tuples.remove(&self.subflows[id].tcb.tuple);
        debug_assert_eq!(owner, Some(self.id.index));
    }

    /// The subflow's last packet, if its ending calls for one.
    fn say_goodbye(&mut self, now: Instant, common: &mut Common, id: SubflowId, ending: Ending) {
        let (subflow, mpcb) = (&mut self.subflows[id], self.mode.mpcb());
        let reset_with = |reason| MptcpOption::Reset {
            transient: matches!(reason, reason::UNSPECIFIED | reason::TOO_MUCH_OUTSTANDING),
            reason,
        };
        match ending {
            Ending::Finished if subflow.tcb.state() == State::TimeWait => {
                let mut last_ack = subflow.tcb.ack(now, self.inbound.window());
                let data_ack = mpcb.map(|mpcb| mpcb.data_ack(self.inbound.ack_offset()));
                last_ack.options.mptcp.extend(data_ack);
                common.send(last_ack);
                let remains = Remains::TimeWait(subflow.tcb.time_wait());
                common.closed.insert(now, subflow.tcb.tuple, remains);
            }
            Ending::Reset(reason) => {
                let is_plain = self.mode.is_plain() || subflow.stage == Stage::Held;
                common.send_reset(
                    subflow.tcb.reset(now),
                    (!is_plain).then(|| reset_with(reason)),
                );
            }
            Ending::BadChecksum { offset } => {
                let fail = mpcb.map(|mpcb| mpcb.fail(offset));
                let options = fail.into_iter().chain([reset_with(reason::MIDDLEBOX)]);
                common.send_reset(subflow.tcb.reset(now), options);
            }
            _ => {}
        }
    }

    pub(crate) fn end_subflow(
        &mut self,
        now: Instant,
        common: &mut Common,
        id: SubflowId,
        ending: Ending,
    ) {
        self.detach(common, id);
        self.say_goodbye(now, common, id, ending);
        let subflow = &self.subflows[id];
        let tuple = subflow.tcb.tuple;
        tracing::debug!(local = %tuple.local, remote = %tuple.remote, ?ending, "subflow ended");
        if let Some(slot) = subflow.slot {
            self.planner.forget(slot, &mut self.outbound.backlog);
        }
        match self.phase {
            Phase::Opening if self.race.is_some() => {
                let error = match ending {
                    Ending::Vanished => None,
                    Ending::Unreachable(error) => Some(error),
                    _ => Some(StreamError::Refused),
                };
                if let Some(race) = &mut self.race {
                    race.on_ended(now, tuple, error);
                }
                self.manager.review_by(now);
            }
            Phase::Opening if self.subflows.is_empty() && ending != Ending::Vanished => {
                self.fail(now, common, StreamError::Refused, false)
            }
            Phase::Open => self.continue_without(now, common, id, ending),
            _ => {}
        }
        self.outbound.free_sent(&self.subflows);
    }

    /// Moves an ended subflow's data to the others, and records what its end says of its path.
    fn continue_without(
        &mut self,
        now: Instant,
        common: &mut Common,
        id: SubflowId,
        ending: Ending,
    ) {
        let subflow = &self.subflows[id];
        if ending.blames_path() {
            common.counters.middlebox_resets += 1;
        }
        if subflow.stage == Stage::Ready {
            self.report(common, id, PathChange::Closed);
        }
        subflow
            .carried()
            .for_each(|range| self.outbound.reinject(range));
        if self.role == Role::Client {
            let working = self.subflows.working().count();
            self.manager
                .attempts
                .on_subflow_ended(now, subflow, ending, working);
            if let Some(finding) = Finding::from_ending(ending, working > 0) {
                common.paths.note(now, subflow.path(), finding);
            }
        }
        self.on_paths_changed(now);
        self.check_last_subflow(now, common, id, ending);
        if self.is_unknown_to_server(id, ending) {
            self.doubt_peer(now);
        }
    }

    /// Whether the server refused a join for its token (RFC 8684 3.2), on a path that has worked,
    /// and no subflow shows otherwise. After a restart the silent ones may never draw a reset:
    /// their links may be down, and a firewall drops what belongs to no connection that it knows.
    fn is_unknown_to_server(&self, ended: SubflowId, ending: Ending) -> bool {
        let path = self.subflows[ended].path();
        let reason = Some(reason::MPTCP_ERROR);
        self.role == Role::Client
            && ending == Ending::Refused { reason }
            && !self.subflows.any_works()
            && (self.manager.attempts.believes_refusal(path)
                || self.subflows.ready().any(|old| old.path() == path))
    }

    /// A connection outlives its subflows, so that a new one can take over (RFC 8684 3.3.3).
    fn check_last_subflow(
        &mut self,
        now: Instant,
        common: &mut Common,
        ended: SubflowId,
        ending: Ending,
    ) {
        if self.subflows.ready().next().is_some() {
            return;
        }
        if let Mode::Failing(mpcb, _) = self.mode {
            self.set_mode(Mode::Multipath(mpcb));
        }
        let ended = &self.subflows[ended];
        let is_the_peers_doing = matches!(ending, Ending::Finished | Ending::PeerReset { .. });
        if !self.is_multipath() || (self.role == Role::Client && !self.mode.may_join()) {
            let error = if ending == Ending::Vanished {
                StreamError::TimedOut
            } else {
                StreamError::Reset
            };
            self.fail(now, common, error, false);
        } else if self.role == Role::Client {
            // The server no longer knows the connection.
            let is_refused = matches!(ending, Ending::Refused { .. })
                && self.manager.attempts.believes_refusal(ended.path());
            if is_refused && self.subflows.is_empty() {
                self.lose_peer(now, common, StreamError::Reset, false);
            }
        } else if ended.stage == Stage::Ready && is_the_peers_doing {
            self.give_up
                .on_last_subflow_closed(now, self.config.timeout);
        }
    }

    /// One path shows signs that the peer's process died. The others may never say so: a host sends
    /// ICMP errors by its default route, whichever uplink provoked them.
    pub(crate) fn doubt_peer(&mut self, now: Instant) {
        if !self.is_open() {
            return;
        }
        self.give_up.doubt_peer(now, self.config.timeout);
        let working = self.subflows.working_mut();
        working.for_each(|subflow| subflow.probe(now));
    }

    /// The peer is out of reach for good. That is no failure if each end has all of the other's data:
    /// the peer has then closed, and the DATA_ACK for our DATA_FIN went down with its subflow.
    pub(super) fn lose_peer(
        &mut self,
        now: Instant,
        common: &mut Common,
        error: StreamError,
        tell_peer: bool,
    ) {
        if self.is_open() && self.is_multipath() && self.has_exchanged_everything() {
            self.outbound.fin_acked = true;
            return self.close_if_done(now, common);
        }
        self.fail(now, common, error, tell_peer);
    }

    /// Ends the connection with an error. With `tell_peer`, every subflow carries an MP_FASTCLOSE.
    pub(crate) fn fail(
        &mut self,
        now: Instant,
        common: &mut Common,
        error: StreamError,
        tell_peer: bool,
    ) {
        let fast_close = self.mode.mpcb().map(|mpcb| mpcb.remote.value);
        for id in self.subflows.ids() {
            self.detach(common, id);
            let subflow = &mut self.subflows[id];
            let option = fast_close
                .filter(|_| tell_peer)
                .map(|receiver_key| MptcpOption::FastClose { receiver_key });
            if tell_peer || fast_close.is_some() {
                common.send_reset(subflow.tcb.reset(now), option);
            }
            if let Some(remote_key) = fast_close.filter(|_| tell_peer) {
                common
                    .closed
                    .insert(now, subflow.tcb.tuple, Remains::Aborted { remote_key });
            }
        }
        self.outbound.queue.free_below(u64::MAX);
        for report in std::mem::take(&mut self.outbound.frames).drop_all(now) {
            self.notify(common, Event::FrameDropped(report));
        }
        if !matches!(self.phase, Phase::Closed { .. }) {
            common.counters.connections_failed +=
                u64::from(self.is_open() || self.role == Role::Client);
            self.enter_closed(now, common, Some(error));
        }
    }

    pub(super) fn fail_if_panicked(&mut self, now: Instant, common: &mut Common) {
        let controller = self.config.controller.as_ref();
        if (self.planner.has_panicked() || controller.is_some_and(|c| c.has_panicked()))
            && !matches!(self.phase, Phase::Closed { .. })
        {
            self.fail(now, common, StreamError::Panicked, true);
        }
    }

    /// Whether only the last DATA_ACK is missing, and a subflow is there to bring it.
    pub(super) fn is_about_to_close(&self) -> bool {
        self.has_exchanged_everything() && self.subflows.any_works()
    }

    fn has_exchanged_everything(&self) -> bool {
        self.outbound.finishing && self.outbound.is_delivered() && self.inbound.is_complete()
    }

    pub(super) fn close_if_done(&mut self, now: Instant, common: &mut Common) {
        if !(self.is_open() && self.outbound.fin_acked && self.inbound.is_complete()) {
            return;
        }
        self.enter_closed(now, common, None);
        // The peer may still need our last DATA_ACK, so something must stay to carry it.
        let any_works = self.subflows.any_works();
        for id in self.subflows.ids().rev() {
            let subflow = &self.subflows[id];
            if subflow.stage == Stage::Ready && !(any_works && subflow.liveness.is_silent()) {
                self.retire(now, id);
            } else if subflow.stage == Stage::Ready || self.role == Role::Client {
                self.end_subflow(now, common, id, Ending::Reset(reason::UNSPECIFIED));
            }
        }
    }

    fn enter_closed(&mut self, now: Instant, common: &mut Common, error: Option<StreamError>) {
        self.set_phase(Phase::Closed { at: now, error });
        self.signals = Default::default();
        self.race = None;
        if std::mem::take(&mut self.reader_waits) {
            self.notify(common, Event::Readable);
        }
        if std::mem::take(&mut self.outbound.writer_waits) {
            self.notify(common, Event::Writable);
        }
        self.notify(common, Event::Closed);
    }

    pub(super) fn finish(&mut self, now: Instant) {
        let outbound = &mut self.outbound;
        if !std::mem::replace(&mut outbound.finishing, true) {
            outbound.objects.truncate(outbound.queue.end());
            if outbound.unacknowledged() == 0 {
                outbound.progress_at = now;
            }
            self.planner.is_stale = true;
        }
    }

    /// Like `close(2)`: what was written is still delivered, unless incoming data is being thrown away.
    pub fn release_by_application(&mut self, now: Instant, common: &mut Common) {
        self.released = true;
        self.outbound.progress_at = now;
        self.outbound.taken_at = now;
        let drops_data = self.is_open() && self.inbound.reassembly.span() > 0;
        if drops_data || (self.phase == Phase::Opening && self.outbound.is_delivered()) {
            self.fail(now, common, StreamError::Aborted, true);
        } else {
            self.finish(now);
        }
    }
}
