//! Carrying out what the path manager, each subflow's liveness and the peer's signals decide.

use std::net::{IpAddr, SocketAddr};

use mpstack_sched::Instant;

use super::{Connection, Phase, Role};
use crate::common::Common;
use crate::path::{Action, Signal, Situation};
use crate::subflow::{Circumstances, Ending, Heard, Stage, Subflow, SubflowId};
use crate::wire::mptcp::{AddAddress, MptcpOption, reason};
use crate::wire::{Header, Segment};
use crate::{Health, PathChange};

impl Connection {
    /// Call after a subflow came, went, fell silent, recovered or changed priority.
    pub(super) fn on_paths_changed(&mut self, now: Instant) {
        let (planner, mut parts) = self.sending();
        planner.is_stale = true;
        planner.choose_tier(&mut parts);
        self.manager.review_by(now);
        (self.give_up).on_paths_changed(now, self.config.timeout, self.subflows.any_works());
    }

    pub(super) fn review_paths(&mut self, now: Instant, common: &mut Common) {
        match self.phase {
            _ if self.role != Role::Client => {}
            Phase::Opening => self.run_race(now, common),
            Phase::Open if self.mode.may_join() && !self.is_about_to_close() => {
                let situation = Situation {
                    config: &self.config,
                    addresses: &common.paths.addresses,
                    subflows: &self.subflows,
                    remote: self.tuple.remote,
                };
                let (keepers, own) = (&mut common.paths.keepers, (self.id, self.carried()));
                if let Some(at) = self.manager.standby.review(now, &situation, keepers, own) {
                    self.manager.review_by(at);
                }
                let idle_since = (self.outbound.unacknowledged() == 0).then_some(self.last_data_at);
                for action in self.manager.review(now, &situation, idle_since) {
                    self.carry_out(now, common, action);
                }
            }
            _ => {}
        }
    }

    fn carry_out(&mut self, now: Instant, common: &mut Common, action: Action) {
        match action {
            Action::Cancel(id) => {
                self.end_subflow(now, common, id, Ending::Reset(reason::UNSPECIFIED))
            }
            Action::Retire(id) => self.retire(now, id),
            Action::Join { path, remote_id } => match common.free_tuple(path) {
                Some(tuple) => self.start_join(now, common, tuple, remote_id),
                None => self.manager.on_ports_exhausted(now),
            },
        }
    }

    /// Why a client has no subflow from this address, if that is no fault of its link.
    pub fn why_unused(&self, common: &Common, ip: IpAddr) -> Option<Health> {
        let situation = Situation {
            config: &self.config,
            addresses: &common.paths.addresses,
            subflows: &self.subflows,
            remote: self.tuple.remote,
        };
        let reason = (self.role == Role::Client && self.is_open())
            .then(|| self.manager.why_unused(&situation, ip))?;
        reason.filter(|&reason| self.is_multipath() || reason != Health::OverLimit)
    }

    /// A local address was added, or its settings changed.
    pub fn on_address_set(&mut self, now: Instant, common: &Common, ip: IpAddr) {
        let backup = common.paths.addresses.is_backup(ip);
        self.mark_metered(common);
        for subflow in self.subflows.iter_mut().filter(|s| s.path().local == ip) {
            let has_changed = std::mem::replace(&mut subflow.local_backup, backup) != backup;
            if has_changed && self.mode.is_confirmed() {
                self.signals.send(now, Signal::Priority(subflow.tcb.tuple));
            }
        }
        if self.is_open() {
            self.on_paths_changed(now);
        }
        self.manager.review_by(now);
    }

    pub fn on_address_removed(&mut self, now: Instant, common: &mut Common, ip: IpAddr) {
        while let Some(id) = self.subflows.oldest(|subflow| subflow.path().local == ip) {
            if self.is_open() && self.mode.is_sound() {
                (self.signals).send(now, Signal::Removal(self.subflows[id].local_id));
            }
            self.end_subflow(now, common, id, Ending::Vanished);
            self.manager.review_by(now);
        }
    }

    pub(super) fn on_add_address(
        &mut self,
        now: Instant,
        common: &mut Common,
        address: &AddAddress,
    ) {
        let echo = AddAddress {
            hmac: None,
            ..*address
        };
        if address.hmac.is_none() {
            return self.signals.cancel(Signal::Announce(echo));
        }
        if !(self.mode.mpcb()).is_some_and(|mpcb| mpcb.is_peers_announcement(address)) {
            common.counters.hmac_failures += 1;
            return;
        }
        self.signals.send(now, Signal::Echo(echo));
        if self.role == Role::Client {
            self.manager.on_announced(now, address, self.tuple.remote);
        }
    }

    /// RFC 8684 3.4.2: the option is not authenticated, so the subflows go only if they fail a probe.
    pub(super) fn on_remove_addresses(
        &mut self,
        now: Instant,
        common: &mut Common,
        removed: &[u8],
    ) {
        self.manager.on_removed(removed);
        for id in self.subflows.ids() {
            let subflow = &mut self.subflows[id];
            if subflow.stage == Stage::Ready && removed.contains(&subflow.remote_id) {
                subflow.liveness.withdraw();
                subflow.probe(now);
                self.fall_silent(now, common, id);
            }
        }
    }

    /// RFC 8684 3.2: the first subflow's address has ID 0.
    pub(super) fn address_id(&mut self, common: &Common, local: SocketAddr) -> u8 {
        let is_announced = |address: &SocketAddr| {
            address.ip() == local.ip() && [0, local.port()].contains(&address.port())
        };
        let id = match common.config.announced.iter().position(is_announced) {
            Some(position) if local != self.tuple.local => position as u8 + 1,
            _ if local.ip() == self.tuple.local.ip() => 0,
            _ => common.paths.addresses.id(local.ip()).unwrap_or(0),
        };
        // The address is back, so a repeat of its removal would be wrong.
        self.signals.cancel(Signal::Removal(id));
        id
    }

    /// A bare ACK with the next signal that is due.
    pub(super) fn next_signal(&mut self, now: Instant) -> Option<Header> {
        let (id, signal) = (self.signals).next(now, &self.subflows, self.mode.is_sound())?;
        let (mpcb, subflow) = (self.mode.mpcb()?, &mut self.subflows[id]);
        let option = match signal {
            Signal::Announce(address) => mpcb.announcement(address),
            Signal::Echo(address) => MptcpOption::AddAddress(address),
            Signal::Removal(id) => MptcpOption::RemoveAddresses([id].into_iter().collect()),
            Signal::Priority(_) => MptcpOption::Priority {
                backup: subflow.local_backup,
            },
        };
        let owed_ack = subflow.tcb.receiver.ack_at().is_some();
        let mut header = subflow.tcb.ack(now, self.inbound.window());
        // An IPv6 address with port and HMAC leaves no room for a DATA_ACK, which then goes by itself.
        if !matches!(option, MptcpOption::AddAddress(_)) {
            let data_ack = mpcb.data_ack(self.inbound.ack_offset());
            header.options.mptcp.push(data_ack);
        } else if owed_ack {
            subflow.tcb.receiver.ack_now();
        }
        header.options.mptcp.push(option);
        Some(header)
    }

    /// `None` while nobody watches whether the subflow works.
    pub(super) fn circumstances(&self, subflow: &Subflow) -> Option<Circumstances> {
        (subflow.stage == Stage::Ready && self.is_open()).then(|| Circumstances {
            is_backup: subflow.is_backup(),
            is_working: subflow.is_working(),
            any_works: self.subflows.any_works(),
            last_data_at: self.last_data_at,
            carried: self.carried(),
            is_client: self.role == Role::Client,
            watches: self.manager.standby.watches(),
            keepalive: self.config.keepalive,
        })
    }

    pub(super) fn on_liveness_timer(&mut self, now: Instant, common: &mut Common, id: SubflowId) {
        let around = self.circumstances(&self.subflows[id]);
        let Subflow { tcb, liveness, .. } = &mut self.subflows[id];
        let Some(verdict) = around.and_then(|around| liveness.on_timer(now, tcb, around)) else {
            return;
        };
        if let Some(sent_at) = verdict.unanswered_at {
            (common.paths.addresses).note_unanswered(tcb.tuple.local.ip(), sent_at);
        }
        if verdict.is_idle {
            self.shrink();
        }
        if verdict.is_silent {
            self.fall_silent(now, common, id);
        }
        let Subflow { tcb, liveness, .. } = &self.subflows[id];
        let reason =
            liveness.reason_to_reset(now, tcb, self.outbound.acked, common.memory.is_short());
        if let Some(reason) = reason.filter(|_| self.subflows.any_works()) {
            self.end_subflow(now, common, id, Ending::Reset(reason));
        }
    }

    pub(super) fn fall_silent(&mut self, now: Instant, common: &mut Common, id: SubflowId) {
        if self.subflows[id].liveness.is_silent() || !self.is_open() {
            return;
        }
        self.subflows[id].liveness.fall_silent(now);
        self.outbound.reinject_undelivered(&self.subflows[id]);
        self.report(common, id, PathChange::Silent);
        self.on_paths_changed(now);
    }

    /// A segment arrived on the subflow. It `delivered` if it acknowledged new data.
    pub(super) fn on_heard(
        &mut self,
        now: Instant,
        common: &mut Common,
        id: SubflowId,
        segment: &Segment<'_>,
        delivered: bool,
    ) {
        let subflow = &mut self.subflows[id];
        let heard = (subflow.liveness).on_segment(now, &mut subflow.tcb, segment, delivered);
        if heard != Heard::Nothing {
            (common.paths.addresses).note_heard(now, subflow.path().local, subflow.srtt());
        }
        if heard == Heard::Recovery {
            self.outbound.cancel_reinjection(subflow);
            for other in self.subflows.iter().filter(|s| s.liveness.is_silent()) {
                self.outbound.reinject_undelivered(other);
            }
            self.report(common, id, PathChange::Recovered);
            self.on_paths_changed(now);
        }
    }
}
