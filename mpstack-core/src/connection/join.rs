//! Adding a subflow with MP_JOIN (RFC 8684 3.2).

use mpstack_sched::{Instant, MAX_PATHS, PathId};

use super::keys::{is_same, join_hmac};
use super::{Connection, Ending, Mode, Phase, Role, Stage, Subflow};
use crate::PathChange;
use crate::endpoint::Host;
use crate::path::Finding;
use crate::tcp::{PeerOffer, State, Tcb};
use crate::wire::mptcp::{Join, reason};
use crate::wire::{FourTuple, Segment};

/// Unfinished joins per connection. A new one displaces the oldest, sparing those from addresses that
/// have completed a handshake before, so that a flood keeps out neither them nor, for long, any other.
const MAX_PENDING: usize = MAX_PATHS;
/// A DSS with a long DATA_ACK and a long mapping. MP_CAPABLE with data is smaller.
const DATA_OPTION_LEN: u32 = 26;

impl Connection {
    pub(crate) fn start_join(
        &mut self,
        now: Instant,
        host: &mut Host,
        tuple: FourTuple,
        remote_id: u8,
    ) {
        let tcb = Tcb::connect(now, host.opening(now, tuple, None), &self.config);
        self.add_joining(now, host, tcb, 0, remote_id, false);
    }

    fn add_joining(
        &mut self,
        now: Instant,
        host: &mut Host,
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
                local_nonce: host.nonce(),
                remote_nonce,
            },
        );
        subflow.local_id = self.address_id(host, local);
        subflow.local_backup = host.addresses.is_backup(local.ip());
        subflow.remote_id = remote_id;
        subflow.remote_backup = remote_backup;
        self.add_subflow(host, subflow);
    }

    /// Takes a SYN that bears this connection's token.
    pub fn on_join_syn(&mut self, now: Instant, host: &mut Host, segment: &Segment<'_>) {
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
        if !takes_joins || self.mode != Mode::Multipath || self.role == Role::Client {
            // A join can overtake the packet that opens the connection, and will be sent again.
            if self.phase != Phase::Opening {
                host.counters.joins_refused += 1;
                host.refuse(segment, Some(reason::PROHIBITED));
            }
            return;
        }
        // The answer brings the DATA_ACK that a second subflow's data has to wait for.
        if let Some(index) = self.best_subflow().filter(|_| !self.confirmation.saw_dss) {
            self.subflows[index].probe(now);
        }
        // The client may be replacing a subflow that we have not yet found silent.
        if self.working_subflows() >= self.config.max_subflows {
            let working = self.subflows.iter_mut().filter(|old| old.is_working());
            working.for_each(|old| old.probe(now));
        }
        let pending = (0..self.subflows.len()).filter(|&i| self.subflows[i].stage != Stage::Ready);
        let has_worked_before = |&index: &usize| {
            let FourTuple { local, remote } = self.subflows[index].tcb.tuple;
            host.estimates.rtt(now, local.ip(), remote.ip()).is_some()
        };
        if pending.clone().count() >= MAX_PENDING
            && let Some(displaced) = pending.min_by_key(has_worked_before)
        {
            self.end_subflow(now, host, displaced, Ending::Vanished);
        }
        let tcb = Tcb::accept(
            now,
            host.opening(now, segment.tuple, None),
            &self.config,
            PeerOffer::of(segment),
        );
        self.add_joining(now, host, tcb, nonce, address_id, backup);
    }

    /// MP_JOIN for a SYN or SYN-ACK.
    pub(super) fn join_for_syn(&self, subflow: &Subflow, nonce: u32, remote_nonce: u32) -> Join {
        let (backup, address_id) = (subflow.local_backup, subflow.local_id);
        if subflow.tcb.state() == State::SynSent {
            return Join::Syn {
                backup,
                address_id,
                token: self.remote_key.token,
                nonce,
            };
        }
        Join::SynAck {
            backup,
            address_id,
            hmac: join_hmac((&self.local_key, nonce), (&self.remote_key, remote_nonce)),
            nonce,
        }
    }

    /// Takes the SYN-ACK or the third packet. Returns whether the segment has more to give.
    pub(super) fn on_join_segment(
        &mut self,
        now: Instant,
        host: &mut Host,
        index: usize,
        segment: &Segment<'_>,
    ) -> bool {
        let subflow = &mut self.subflows[index];
        let Stage::Joining {
            local_nonce,
            remote_nonce,
        } = subflow.stage
        else {
            return false;
        };
        let ours = (&self.local_key, local_nonce);
        let is_active = subflow.tcb.state() == State::SynSent;
        subflow.tcb.establish(now, segment);
        let failure = match segment.options.join() {
            Some(Join::SynAck {
                backup,
                hmac,
                nonce,
                ..
            }) if is_active && is_same(&hmac, &join_hmac::<8>((&self.remote_key, nonce), ours)) => {
                subflow.remote_backup = backup;
                subflow.stage = Stage::AwaitingAck {
                    hmac: join_hmac(ours, (&self.remote_key, nonce)),
                };
                subflow.tcb.start_retries();
                return false;
            }
            Some(Join::Ack { hmac })
                if !is_active
                    && is_same(
                        &hmac,
                        &join_hmac::<20>((&self.remote_key, remote_nonce), ours),
                    ) =>
            {
                return self.complete_join(now, host, index);
            }
            Some(_) => {
                host.counters.hmac_failures += 1;
                reason::MPTCP_ERROR
            }
            None => reason::MIDDLEBOX,
        };
        self.end_subflow(now, host, index, Ending::Reset(failure));
        false
    }

    /// Returns whether the subflow was let in. Others may have gone to make room for it.
    pub(super) fn complete_join(&mut self, now: Instant, host: &mut Host, index: usize) -> bool {
        let Subflow {
            tcb,
            local_id,
            remote_id,
            ..
        } = &self.subflows[index];
        let (tuple, ids) = (tcb.tuple, (*local_id, *remote_id));
        let is_full = self
            .subflows
            .iter()
            .filter(|subflow| subflow.stage == Stage::Ready)
            .count()
            >= self.config.max_subflows;
        let is_spent = |old: &Subflow| old.stage == Stage::Ready && !old.is_working();
        let replaced = self
            .subflows
            .iter()
            .position(|old| is_spent(old) && (old.local_id, old.remote_id) == ids);
        let is_backup = self.subflows[index].is_backup();
        let is_outranked =
            |old: &Subflow| old.stage == Stage::Ready && old.is_backup() && !is_backup;
        let displaced = (self.subflows.iter().position(is_spent))
            .or_else(|| self.subflows.iter().position(is_outranked));
        match replaced.or(displaced.filter(|_| is_full)) {
            Some(old) => self.end_subflow(now, host, old, Ending::Reset(reason::UNSPECIFIED)),
            None if is_full => {
                host.counters.joins_refused += 1;
                self.end_subflow(now, host, index, Ending::Reset(reason::NO_RESOURCES));
            }
            None => {}
        }
        let Some(index) = self.find(&tuple) else {
            return false;
        };
        host.counters.joins += 1;
        if self.role == Role::Client {
            host.note(now, tuple.into(), Finding::Multipath);
        }
        self.has_joined = true;
        self.subflows[index].tcb.stop_retries();
        self.subflows[index].data_fin_due = self.outbound.fin_sent && !self.outbound.fin_acked;
        self.make_ready(now, host, index);
        if !self.is_open() {
            self.retire(now, index);
        }
        true
    }

    pub(super) fn make_ready(&mut self, now: Instant, host: &mut Host, index: usize) {
        let free_slot = (0..MAX_PATHS)
            .map(PathId::new)
            .find(|slot| self.subflows.iter().all(|other| other.path != Some(*slot)));
        let option_len = if self.is_multipath() {
            DATA_OPTION_LEN + 2 * u32::from(self.checksum)
        } else {
            0
        };
        let subflow = &mut self.subflows[index];
        subflow.stage = Stage::Ready;
        subflow.path = free_slot;
        subflow.tcb.reserve_options(option_len);
        self.share_paths(now, host);
        let subflow = &mut self.subflows[index];
        host.on_subflow_ready(now, &mut subflow.tcb);
        // So long a handshake may have lost a packet, and the path would look slow until it is used.
        if subflow.tcb.sender.rtt.smoothed() >= std::time::Duration::from_millis(200)
            && self.has_joined
        {
            subflow.probe(now);
        }
        self.peer_in_doubt_until = Instant::ZERO;
        self.notify(host, self.subflows[index].event(PathChange::Joined));
        self.on_paths_changed(now);
    }
}
