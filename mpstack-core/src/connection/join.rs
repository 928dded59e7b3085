//! Adding a subflow with MP_JOIN (RFC 8684 3.2).

use std::time::Duration;

use mpstack_sched::{Instant, MAX_PATHS};

use super::mpcb::Mpcb;
use super::{Connection, Phase, Role};
use crate::PathChange;
use crate::common::Common;
use crate::path::Finding;
use crate::subflow::{Ending, Stage, Subflow, SubflowId};
use crate::tcp::{PeerOffer, State, Tcb};
use crate::wire::mptcp::{Join, reason};
use crate::wire::{FourTuple, Segment};

/// Unfinished joins per connection. A new one displaces the oldest, so a flood cannot hold the places.
/// Joins from addresses that have completed a handshake before are displaced last.
const MAX_PENDING: usize = MAX_PATHS;
/// A handshake this slow may have lost a packet. The RTT is then probed again, or the path would look
/// slow and go unused.
const SUSPECT_RTT: Duration = Duration::from_millis(200);

impl Connection {
    pub(super) fn start_join(
        &mut self,
        now: Instant,
        common: &mut Common,
        tuple: FourTuple,
        remote_id: u8,
    ) {
        let tcb = Tcb::connect(now, common.opening(now, tuple, None), &self.config);
        self.add_joining(now, common, tcb, 0, remote_id, false);
    }

    fn add_joining(
        &mut self,
        now: Instant,
        common: &mut Common,
        tcb: Tcb,
        remote_nonce: u32,
        remote_id: u8,
        remote_backup: bool,
    ) {
        let local = tcb.tuple.local;
        let mut subflow = Subflow::new(
            now,
            tcb,
            Stage::Joining {
                local_nonce: common.nonce(),
                remote_nonce,
            },
        );
        subflow.local_id = self.address_id(common, local);
        subflow.local_backup = common.paths.addresses.is_backup(local.ip());
        subflow.remote_id = remote_id;
        subflow.remote_backup = remote_backup;
        self.add_subflow(common, subflow);
    }

    /// Takes a SYN that bears this connection's token.
    pub fn on_join_syn(&mut self, now: Instant, common: &mut Common, segment: &Segment<'_>) {
        let Some(Join::Syn {
            backup,
            address_id,
            nonce,
            ..
        }) = segment.options.join()
        else {
            return;
        };
        // After a clean close, a join may be the client's only way to get our last DATA_ACK.
        let takes_joins = self.phase != Phase::Opening && self.error().is_none();
        if !takes_joins || !self.mode.is_sound() || self.role == Role::Client {
            // A join can overtake the packet that opens the connection, and will be sent again.
            if self.phase != Phase::Opening {
                common.counters.joins_refused += 1;
                common.refuse(segment, Some(reason::PROHIBITED));
            }
            return;
        }
        // The answer brings the DATA_ACK that a second subflow's data has to wait for.
        if let Some(id) = self.subflows.best().filter(|_| !self.mode.saw_dss()) {
            self.subflows[id].probe(now);
        }
        // The client may be replacing a subflow that we have not yet found silent.
        if self.subflows.working().count() >= self.config.max_subflows {
            let working = self.subflows.working_mut();
            working.for_each(|old| old.probe(now));
        }
        let pending = self.subflows.iter().filter(|old| old.stage != Stage::Ready);
        let has_worked_before = |old: &&Subflow| {
            let FourTuple { local, remote } = old.tcb.tuple;
            common
                .paths
                .estimates
                .rtt(now, local.ip(), remote.ip())
                .is_some()
        };
        let is_full = pending.clone().count() >= MAX_PENDING;
        let displaced = pending.min_by_key(has_worked_before).map(Subflow::id);
        if let Some(displaced) = displaced.filter(|_| is_full) {
            self.end_subflow(now, common, displaced, Ending::Vanished);
        }
        let tcb = Tcb::accept(
            now,
            common.opening(now, segment.tuple, None),
            &self.config,
            PeerOffer::of(segment),
        );
        self.add_joining(now, common, tcb, nonce, address_id, backup);
    }

    /// Takes the SYN-ACK or the third packet. Returns whether the segment has more to give.
    pub(super) fn on_join_segment(
        &mut self,
        now: Instant,
        common: &mut Common,
        id: SubflowId,
        segment: &Segment<'_>,
    ) -> bool {
        let subflow = &mut self.subflows[id];
        let (
            Stage::Joining {
                local_nonce,
                remote_nonce,
            },
            Some(mpcb),
        ) = (subflow.stage, self.mode.mpcb())
        else {
            return false;
        };
        let is_active = subflow.tcb.state() == State::SynSent;
        subflow.tcb.establish(now, segment);
        let failure = match segment.options.join() {
            Some(Join::SynAck {
                backup,
                hmac,
                nonce,
                ..
            }) if is_active && mpcb.is_peers_join(&hmac, local_nonce, nonce) => {
                subflow.remote_backup = backup;
                subflow.stage = Stage::AwaitingAck {
                    hmac: mpcb.join_hmac(local_nonce, nonce),
                };
                subflow.tcb.start_retries();
                return false;
            }
            Some(Join::Ack { hmac })
                if !is_active && mpcb.is_peers_join(&hmac, local_nonce, remote_nonce) =>
            {
                return self.complete_join(now, common, id);
            }
            Some(_) => {
                common.counters.hmac_failures += 1;
                reason::MPTCP_ERROR
            }
            None => reason::MIDDLEBOX,
        };
        self.end_subflow(now, common, id, Ending::Reset(failure));
        false
    }

    /// Returns whether the subflow was let in. Others may have gone to make room for it.
    pub(super) fn complete_join(
        &mut self,
        now: Instant,
        common: &mut Common,
        id: SubflowId,
    ) -> bool {
        self.make_room_for(now, common, id);
        if !self.subflows.is_live(id) {
            return false;
        }
        common.counters.joins += 1;
        if self.role == Role::Client {
            common
                .paths
                .note(now, self.subflows[id].path(), Finding::Multipath);
        }
        self.mode.mpcb_mut().into_iter().for_each(Mpcb::on_join);
        self.subflows[id].tcb.stop_retries();
        self.subflows[id].data_fin_due = self.outbound.fin_sent && !self.outbound.fin_acked;
        self.make_ready(now, common, id);
        if !self.is_open() {
            self.retire(now, id);
        }
        true
    }

    /// Ends the subflow that the new one replaces. At the limit it ends one that has stopped working,
    /// or a backup, or else the new one.
    fn make_room_for(&mut self, now: Instant, common: &mut Common, id: SubflowId) {
        let new = &self.subflows[id];
        let is_full = self.subflows.ready().count() >= self.config.max_subflows;
        let is_spent = |old: &Subflow| old.stage == Stage::Ready && !old.is_working();
        let is_predecessor = |old: &Subflow| {
            is_spent(old) && (old.local_id, old.remote_id) == (new.local_id, new.remote_id)
        };
        let is_outranked =
            |old: &Subflow| old.stage == Stage::Ready && old.is_backup() && !new.is_backup();
        let displaced = (self.subflows.oldest(is_spent)).or(self.subflows.oldest(is_outranked));
        match (self.subflows.oldest(is_predecessor)).or(displaced.filter(|_| is_full)) {
            Some(old) => self.end_subflow(now, common, old, Ending::Reset(reason::UNSPECIFIED)),
            None if is_full => {
                common.counters.joins_refused += 1;
                self.end_subflow(now, common, id, Ending::Reset(reason::NO_RESOURCES));
            }
            None => {}
        }
    }

    pub(super) fn make_ready(&mut self, now: Instant, common: &mut Common, id: SubflowId) {
        let free_slot = self.subflows.free_slot();
        let option_len = self.mode.mpcb().map_or(0, Mpcb::data_option_len);
        let subflow = &mut self.subflows[id];
        subflow.stage = Stage::Ready;
        subflow.slot = free_slot;
        subflow.tcb.reserve_options(option_len);
        self.share_paths(now, common);
        let subflow = &mut self.subflows[id];
        common.paths.on_subflow_ready(now, &mut subflow.tcb);
        if subflow.srtt() >= SUSPECT_RTT && self.mode.has_joined() {
            subflow.probe(now);
        }
        self.give_up.trust_peer();
        self.report(common, id, PathChange::Joined);
        self.on_paths_changed(now);
    }
}
