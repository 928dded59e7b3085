//! Going on as plain TCP (RFC 8684 3.7).

use mpstack_sched::Instant;

use super::mode::{ChecksumFailure, Fallback};
use super::{Connection, Mode, Role};
use crate::common::Common;
use crate::congestion::backed_off;
use crate::path::Finding;
use crate::subflow::{Anchor, Ending, Stage, SubflowId};
use crate::tcp::Mapping;
use crate::wire::mptcp::reason;
use crate::{Event, StreamError};

/// MP_FAIL travels on bare ACKs, so it is repeated this often before the subflow is reset.
const MAX_FAIL_ATTEMPTS: u32 = 5;

impl Connection {
    /// The handshake did not agree on MPTCP.
    pub(super) fn stay_plain(&mut self, common: &mut Common) {
        if self.is_multipath() {
            self.set_mode(Mode::PLAIN_FROM_START);
            common.counters.fallbacks += 1;
            self.notify(common, Event::FellBack);
        }
    }

    /// Without mappings, the peer can place our data only if all that it lacks lies on this subflow,
    /// once and in order.
    pub(super) fn can_fall_back(&self, id: SubflowId) -> bool {
        let (subflow, outbound) = (&self.subflows[id], &self.outbound);
        let (run, board) = (subflow.run, subflow.scoreboard());
        let is_alone = self.subflows.ready().count() == 1;
        let has_no_holes = outbound.backlog.first_unsent() == outbound.backlog.sent_end();
        let nothing_is_out = board.is_empty() && outbound.acked == outbound.backlog.sent_end();
        let is_one_run = run.seq <= board.unacked()
            && run.offset <= outbound.acked
            && run.offset_of(board.unacked()) >= outbound.repeated_end
            && run.offset_of(board.next()) == outbound.backlog.sent_end();
        is_alone && subflow.slot.is_some() && has_no_holes && (nothing_is_out || is_one_run)
    }

    pub(super) fn fall_back(
        &mut self,
        now: Instant,
        common: &mut Common,
        id: SubflowId,
        cause: &str,
    ) {
        let Some(&mpcb) = self.mode.mpcb() else {
            return;
        };
        let tuple = self.subflows[id].tcb.tuple;
        tracing::info!(local = %tuple.local, remote = %tuple.remote, "falling back to plain TCP: {cause}");
        // The handshake showed that the server speaks MPTCP, so the path is to blame.
        if self.role == Role::Client {
            common.paths.note(now, tuple.path(), Finding::Stripped);
        }
        for other in self.subflows.ids().filter(|&other| other != id) {
            self.end_subflow(now, common, other, Ending::Reset(reason::MPTCP_ERROR));
        }
        let subflow = &mut self.subflows[id];
        let first_seq = subflow.scoreboard().next();
        if subflow.scoreboard().is_empty() {
            subflow.run = Anchor {
                seq: first_seq,
                offset: self.outbound.backlog.sent_end(),
            };
        }
        subflow.data_fin_due = false;
        let (incoming, all_fit) = self.place_unmapped(id);
        let fallback = Some(Fallback {
            mpcb,
            first_seq,
            fail_answer_due: None,
        });
        self.set_mode(Mode::Plain { incoming, fallback });
        self.outbound.reinjections.clear();
        self.outbound.fin_sent = false;
        self.signals = Default::default();
        common.counters.fallbacks += 1;
        self.notify(common, Event::FellBack);
        if !all_fit {
            self.fail(now, common, StreamError::Reset, true);
        }
    }

    /// Puts the bytes that still wait for a mapping into the stream. Returns where the subflow and
    /// the stream now line up, and whether all the bytes fitted.
    fn place_unmapped(&mut self, id: SubflowId) -> (Anchor, bool) {
        let subflow = &mut self.subflows[id];
        let in_order = subflow.tcb.receiver.next();
        let first_undelivered = subflow
            .mappings
            .first_held()
            .map_or(in_order, |held| held.min(in_order));
        let incoming = Anchor {
            seq: first_undelivered,
            offset: self.inbound.reassembly.next(),
        };
        // The subflow has acknowledged these bytes, and now nothing would send them again.
        let mut all_fit = true;
        subflow.mappings.release(
            first_undelivered..first_undelivered + u64::from(u32::MAX),
            |seq, piece| {
                all_fit &= self.inbound.place(incoming.offset_of(seq), piece, None) == piece.len();
            },
        );
        (incoming, all_fit)
    }

    /// In plain TCP the subflow's ACK and FIN speak for the stream.
    pub(super) fn follow_plain_subflow(
        &mut self,
        now: Instant,
        common: &mut Common,
        id: SubflowId,
    ) {
        let subflow = &self.subflows[id];
        let acked = subflow.run.offset_of(subflow.scoreboard().unacked());
        self.outbound.fin_acked |= subflow.tcb.fin_is_acked();
        if subflow.tcb.peer_closed() {
            self.inbound.set_end(self.inbound.reassembly.next());
        }
        self.on_data_acked(now, common, acked);
    }

    pub(super) fn on_bad_checksum(
        &mut self,
        now: Instant,
        common: &mut Common,
        id: SubflowId,
        mapping: Mapping,
    ) {
        let tcb = &self.subflows[id].tcb;
        common.counters.dss_checksum_failures += 1;
        tracing::warn!(local = %tcb.tuple.local, remote = %tcb.tuple.remote, "wrong DSS checksum: something on this path alters payload");
        if let Mode::Multipath(mpcb) = self.mode
            && self.can_fall_back(id)
            && mapping.offset == self.inbound.reassembly.next()
        {
            let failure = ChecksumFailure {
                offset: mapping.offset,
                attempts: 0,
                retry_at: now + self.subflows[id].rto(),
            };
            self.set_mode(Mode::Failing(mpcb, failure));
            self.subflows[id].tcb.receiver.ack_now();
        } else {
            self.end_subflow(
                now,
                common,
                id,
                Ending::BadChecksum {
                    offset: mapping.offset,
                },
            );
        }
    }

    pub(super) fn repeat_fail_if_due(&mut self, now: Instant, common: &mut Common) {
        let only = self
            .subflows
            .oldest(|subflow| subflow.stage == Stage::Ready);
        let (Mode::Failing(_, failure), Some(id)) = (&mut self.mode, only) else {
            return;
        };
        if now < failure.retry_at {
            return;
        }
        if failure.attempts >= MAX_FAIL_ATTEMPTS {
            let offset = failure.offset;
            return self.end_subflow(now, common, id, Ending::BadChecksum { offset });
        }
        self.subflows[id].tcb.receiver.ack_now();
        failure.attempts += 1;
        failure.retry_at = now + backed_off(self.subflows[id].rto(), failure.attempts);
    }

    pub(super) fn on_fail(&mut self, now: Instant, common: &mut Common, id: SubflowId) {
        let is_answer = !self.mode.is_sound();
        if !self.can_fall_back(id) {
            return self.end_subflow(now, common, id, Ending::Reset(reason::MIDDLEBOX));
        }
        self.fall_back(now, common, id, "a DSS checksum failed on the only subflow");
        if let Some(fallback) = self.mode.fallback_mut().filter(|_| !is_answer) {
            fallback.fail_answer_due = Some(true);
        }
    }

    pub(super) fn answer_fail_again(&mut self) {
        if let Some(fallback) = self.mode.fallback_mut() {
            fallback.fail_answer_due = fallback.fail_answer_due.and(Some(true));
        }
    }

    pub(super) fn on_infinite_mapping(&mut self, now: Instant, common: &mut Common, id: SubflowId) {
        if self.can_fall_back(id) {
            self.fall_back(now, common, id, "the peer sent an infinite mapping");
        } else {
            self.end_subflow(now, common, id, Ending::Reset(reason::MPTCP_ERROR));
        }
    }
}
