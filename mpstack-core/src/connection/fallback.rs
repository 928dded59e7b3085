//! Going on as plain TCP (RFC 8684 3.7).

use mpstack_sched::Instant;

use super::{Anchor, Connection, Ending, Mode, Role, Stage};
use crate::congestion::backed_off;
use crate::endpoint::Host;
use crate::path::Finding;
use crate::tcp::Mapping;
use crate::wire::mptcp::reason;
use crate::{Event, StreamError};

const MAX_FAIL_ATTEMPTS: u32 = 5;

impl Mode {
    pub(super) const PLAIN_FROM_START: Self = Self::Plain {
        incoming: Anchor::START,
        infinite_mapping: None,
        fail_answer_due: None,
    };
}

impl Connection {
    /// The handshake did not agree on MPTCP.
    pub(super) fn stay_plain(&mut self, host: &mut Host) {
        if self.is_multipath() {
            self.mode = Mode::PLAIN_FROM_START;
            host.counters.fallbacks += 1;
            self.notify(host, Event::FellBack);
        }
    }

    /// Without mappings, the peer can place our data only if all that it lacks lies on this subflow,
    /// once and in order.
    pub(super) fn can_fall_back(&self, index: usize) -> bool {
        let (subflow, outbound) = (&self.subflows[index], &self.outbound);
        let (run, board) = (subflow.run, &subflow.tcb.sender.scoreboard);
        let is_alone = self
            .subflows
            .iter()
            .filter(|other| other.stage == Stage::Ready)
            .count()
            == 1;
        let has_no_holes = outbound.backlog.first_unsent() == outbound.backlog.sent_end();
        let nothing_is_out = board.is_empty() && outbound.acked == outbound.backlog.sent_end();
        let is_one_run = run.seq <= board.unacked()
            && run.offset <= outbound.acked
            && run.offset_of(board.unacked()) >= outbound.repeated_end
            && run.offset_of(board.next()) == outbound.backlog.sent_end();
        is_alone && subflow.path.is_some() && has_no_holes && (nothing_is_out || is_one_run)
    }

    pub(super) fn fall_back(&mut self, now: Instant, host: &mut Host, index: usize, cause: &str) {
        let tuple = self.subflows[index].tcb.tuple;
        tracing::info!(local = %tuple.local, remote = %tuple.remote, "falling back to plain TCP: {cause}");
        // The handshake showed that the server speaks MPTCP, so the path is to blame.
        if self.role == Role::Client {
            host.note(now, tuple.into(), Finding::Stripped);
        }
        self.subflows.swap(0, index);
        while self.subflows.len() > 1 {
            self.end_subflow(now, host, 1, Ending::Reset(reason::MPTCP_ERROR));
        }
        let subflow = &mut self.subflows[0];
        let board = &subflow.tcb.sender.scoreboard;
        if board.is_empty() {
            subflow.run = Anchor {
                seq: board.next(),
                offset: self.outbound.backlog.sent_end(),
            };
        }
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
                all_fit &= self.inbound.place(incoming.offset_of(seq), piece) == piece.len();
            },
        );
        subflow.data_fin_due = false;
        self.mode = Mode::Plain {
            incoming,
            infinite_mapping: Some(board.next()),
            fail_answer_due: None,
        };
        self.outbound.reinjections.clear();
        self.outbound.fin_sent = false;
        self.signals = Default::default();
        self.confirmation.ask_at = None;
        host.counters.fallbacks += 1;
        self.notify(host, Event::FellBack);
        if !all_fit {
            self.fail(now, host, StreamError::Reset, true);
        }
    }

    /// In plain TCP the subflow's ACK and FIN speak for the stream.
    pub(super) fn follow_plain_subflow(&mut self, now: Instant, host: &mut Host, index: usize) {
        let subflow = &self.subflows[index];
        let acked = subflow
            .run
            .offset_of(subflow.tcb.sender.scoreboard.unacked());
        self.outbound.fin_acked |= subflow.tcb.fin_is_acked();
        if subflow.tcb.peer_closed() {
            self.inbound.set_end(self.inbound.reassembly.next());
        }
        self.on_data_acked(now, host, acked);
    }

    pub(super) fn on_bad_checksum(
        &mut self,
        now: Instant,
        host: &mut Host,
        index: usize,
        mapping: Mapping,
    ) {
        let tcb = &self.subflows[index].tcb;
        host.counters.dss_checksum_failures += 1;
        tracing::warn!(local = %tcb.tuple.local, remote = %tcb.tuple.remote, "wrong DSS checksum: something on this path alters payload");
        if self.can_fall_back(index) && mapping.offset == self.inbound.reassembly.next() {
            self.mode = Mode::Failing {
                offset: mapping.offset,
                attempts: 0,
                retry_at: now + tcb.sender.rtt.timeout(),
            };
            self.subflows[index].tcb.receiver.ack_now();
        } else {
            self.end_subflow(
                now,
                host,
                index,
                Ending::BadChecksum {
                    offset: mapping.offset,
                },
            );
        }
    }

    pub(super) fn repeat_fail(&mut self, now: Instant, host: &mut Host) {
        let Mode::Failing {
            offset, attempts, ..
        } = self.mode
        else {
            return;
        };
        let Some(index) = self
            .subflows
            .iter()
            .position(|subflow| subflow.stage == Stage::Ready)
        else {
            return;
        };
        if attempts >= MAX_FAIL_ATTEMPTS {
            return self.end_subflow(now, host, index, Ending::BadChecksum { offset });
        }
        let tcb = &mut self.subflows[index].tcb;
        tcb.receiver.ack_now();
        self.mode = Mode::Failing {
            offset,
            attempts: attempts + 1,
            retry_at: now + backed_off(tcb.sender.rtt.timeout(), attempts + 1),
        };
    }

    pub(super) fn on_fail(&mut self, now: Instant, host: &mut Host, index: usize) {
        let is_answer = self.mode != Mode::Multipath;
        if !self.can_fall_back(index) {
            return self.end_subflow(now, host, index, Ending::Reset(reason::MIDDLEBOX));
        }
        self.fall_back(
            now,
            host,
            index,
            "a DSS checksum failed on the only subflow",
        );
        if let Mode::Plain {
            fail_answer_due, ..
        } = &mut self.mode
            && !is_answer
        {
            *fail_answer_due = Some(true);
        }
    }

    pub(super) fn answer_fail_again(&mut self) {
        if let Mode::Plain {
            fail_answer_due: Some(due),
            ..
        } = &mut self.mode
        {
            *due = true;
        }
    }

    pub(super) fn on_infinite_mapping(&mut self, now: Instant, host: &mut Host, index: usize) {
        if self.can_fall_back(index) {
            self.fall_back(now, host, index, "the peer sent an infinite mapping");
        } else {
            self.end_subflow(now, host, index, Ending::Reset(reason::MPTCP_ERROR));
        }
    }
}
