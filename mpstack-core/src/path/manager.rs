//! Which subflows a client opens.
//!
//! Every local address gets one subflow, and so does every address that the server announces. A full
//! mesh would only put several subflows on the same links. A server never opens any: NAT would stop it.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use mpstack_sched::{Instant, MAX_PATHS};

use crate::connection::{Connection, Ending, Mode, Phase, Role, Stage, Subflow};
use crate::endpoint::Host;
use crate::tcp::earliest;
use crate::wire::mptcp::reason;

/// A subflow that has been silent this long gets a successor, in case only its NAT mapping is gone.
const REPLACE_AFTER: Duration = Duration::from_millis(500);
/// While its probes are answered the mapping is fine, and a successor would meet the same trouble.
const REPLACE_ANSWERING_AFTER: Duration = Duration::from_secs(3);
/// A subflow that lived this long was a success, whatever ended it.
const PROVEN_AFTER: Duration = Duration::from_secs(10);
const RETRY_DELAY: Duration = Duration::from_millis(250);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(60);
/// A connection that has carried nothing for this long tries a dead path only at the keepalive interval.
const IDLE_AFTER: Duration = Duration::from_secs(10);

#[derive(Debug)]
struct Attempt {
    local: IpAddr,
    remote: SocketAddr,
    refusals: u32,
    ended_at: Instant,
    went_unanswered: bool,
}

#[derive(Debug, Default)]
pub(crate) struct PathManager {
    /// When to compare the subflows that exist with those that should.
    pub review_at: Option<Instant>,
    pub first_address_takes_joins: bool,
    /// The server's other addresses, with their IDs.
    pub(super) announced: Vec<(u8, SocketAddr)>,
    attempts: Vec<Attempt>,
    /// A retry was put off because the connection is idle.
    is_dozing: bool,
}

impl PathManager {
    pub fn on_activity(&mut self, now: Instant) {
        if std::mem::take(&mut self.is_dozing) {
            self.review_at = Some(now);
        }
    }

    pub fn on_subflow_ended(&mut self, now: Instant, subflow: &Subflow, ending: Ending) {
        let (local, remote) = (subflow.tcb.tuple.local.ip(), subflow.tcb.tuple.remote);
        let earlier = self
            .attempts
            .iter()
            .position(|attempt| (attempt.local, attempt.remote) == (local, remote));
        let earlier = earlier.map(|position| self.attempts.swap_remove(position));
        let went_unanswered = matches!(
            ending,
            Ending::Vanished | Ending::Reset(reason::UNSPECIFIED | reason::TOO_MUCH_OUTSTANDING)
        );
        let refusals = match earlier {
            _ if went_unanswered || now.since(subflow.created_at) >= PROVEN_AFTER => 0,
            Some(earlier) => earlier.refusals.saturating_add(1),
            None => u32::from(subflow.stage != Stage::Ready),
        };
        self.attempts.push(Attempt {
            local,
            remote,
            refusals,
            ended_at: now,
            went_unanswered,
        });
    }

    fn retry_at(&self, local: IpAddr, remote: SocketAddr, idle_delay: Option<Duration>) -> Instant {
        let Some(attempt) = self
            .attempts
            .iter()
            .find(|attempt| (attempt.local, attempt.remote) == (local, remote))
        else {
            return Instant::ZERO;
        };
        let delay = (RETRY_DELAY * ((1 << attempt.refusals.min(10)) - 1)).min(MAX_RETRY_DELAY);
        attempt.ended_at
            + delay.max(
                idle_delay
                    .filter(|_| attempt.went_unanswered)
                    .unwrap_or_default(),
            )
    }
}

impl Subflow {
    fn replace_at(&self) -> Option<Instant> {
        let (since, heard_at) = (self.liveness.silent_since()?, self.tcb.last_received_at);
        let timeout = self.tcb.sender.rtt.timeout();
        Some(match heard_at > since {
            true => heard_at + REPLACE_ANSWERING_AFTER.max(3 * timeout),
            // The probe that went out at that moment must have had time to come back.
            false => since + REPLACE_AFTER.max(timeout),
        })
    }

    fn is_viable(&self, now: Instant) -> bool {
        let is_closing = self.stage == Stage::Ready && self.path.is_none();
        !is_closing && self.replace_at().is_none_or(|at| now < at)
    }
}

impl Connection {
    pub fn review_paths(&mut self, now: Instant, host: &mut Host) {
        match self.phase {
            _ if self.role != Role::Client => {}
            Phase::Opening => self.race_next_address(now, host),
            Phase::Open
                if self.mode == Mode::Multipath && self.confirmed && !self.is_about_to_close() =>
            {
                self.open_missing_subflows(now, host)
            }
            _ => {}
        }
    }

    fn open_missing_subflows(&mut self, now: Instant, host: &mut Host) {
        let first = self
            .paths
            .first_address_takes_joins
            .then_some((0, self.tuple.remote));
        let remotes: Vec<_> = first
            .into_iter()
            .chain(self.paths.announced.iter().copied())
            .collect();
        let mut locals: Vec<_> = host.addresses.usable(self.config.local_ip).collect();
        locals.sort_by_key(|&ip| host.addresses.is_backup(ip));
        self.paths.attempts.retain(|attempt| {
            locals.contains(&attempt.local)
                && remotes.iter().any(|(_, remote)| *remote == attempt.remote)
        });
        self.drop_needless_joins(now, host);

        for &local in &locals {
            if !self
                .viable(now)
                .any(|subflow| subflow.tcb.tuple.local.ip() == local)
            {
                self.join_soonest(now, host, remotes.iter().map(|&remote| (local, remote)));
            }
        }
        // Without the first address, an announced one is the same server under another name.
        for &(id, remote) in remotes.iter().skip(1).filter(|_| first.is_some()) {
            if !self
                .viable(now)
                .any(|subflow| subflow.tcb.tuple.remote == remote)
            {
                self.join_soonest(now, host, locals.iter().map(|&local| (local, (id, remote))));
            }
        }
        let replacements = self.subflows.iter().filter_map(Subflow::replace_at);
        self.paths.review_at = earliest(
            self.paths.review_at,
            replacements.filter(|&at| at > now).min(),
        );
    }

    fn viable(&self, now: Instant) -> impl Iterator<Item = &Subflow> {
        self.subflows
            .iter()
            .filter(move |subflow| subflow.is_viable(now))
    }

    /// A successor is not needed once the subflow that it was to replace has recovered.
    fn drop_needless_joins(&mut self, now: Instant, host: &mut Host) {
        let path_of = |subflow: &Subflow| (subflow.tcb.tuple.local.ip(), subflow.tcb.tuple.remote);
        while let Some(index) = self.subflows.iter().position(|join| {
            join.stage != Stage::Ready
                && self
                    .subflows
                    .iter()
                    .any(|old| old.is_working() && path_of(old) == path_of(join))
        }) {
            self.end_subflow(now, host, index, Ending::Reset(reason::UNSPECIFIED));
        }
    }

    /// Joins by whichever pair may be tried first, now or later.
    fn join_soonest(
        &mut self,
        now: Instant,
        host: &mut Host,
        pairs: impl Iterator<Item = (IpAddr, (u8, SocketAddr))>,
    ) {
        if self.viable(now).count() >= self.config.max_subflows
            || self.subflows.len() >= 2 * MAX_PATHS
        {
            return;
        }
        let is_idle = now.since(self.last_data_at) > IDLE_AFTER
            && self.outbound.unacknowledged() == 0
            && self.has_working_subflow();
        let idle_delay = is_idle.then_some(self.config.keepalive);
        let timed = pairs.filter(|(local, (_, remote))| local.is_ipv4() == remote.is_ipv4());
        let timed = timed.map(|(local, (id, remote))| {
            (
                self.paths.retry_at(local, remote, idle_delay),
                local,
                id,
                remote,
            )
        });
        let Some((at, local, id, remote)) = timed.min_by_key(|&(at, ..)| at) else {
            return;
        };
        if at > now {
            self.paths.is_dozing |= is_idle;
            self.paths.review_at = earliest(self.paths.review_at, Some(at));
        } else if let Some(tuple) = host.free_tuple(local, remote) {
            self.start_join(now, host, tuple, id);
        } else {
            self.paths.review_at =
                earliest(self.paths.review_at, Some(now + Duration::from_secs(1)));
        }
    }

    /// A local address was added, or its priority changed.
    pub fn on_address_set(&mut self, now: Instant, ip: IpAddr, backup: bool) {
        for subflow in self
            .subflows
            .iter_mut()
            .filter(|subflow| subflow.tcb.tuple.local.ip() == ip)
        {
            if std::mem::replace(&mut subflow.local_backup, backup) != backup && self.confirmed {
                self.signals.send_priority(now, subflow.tcb.tuple);
            }
        }
        if self.is_open() {
            self.on_paths_changed(now);
        }
        self.paths.review_at = Some(now);
    }

    pub fn on_address_removed(&mut self, now: Instant, host: &mut Host, ip: IpAddr) {
        while let Some(index) = self
            .subflows
            .iter()
            .position(|subflow| subflow.tcb.tuple.local.ip() == ip)
        {
            if self.is_open() && self.mode == Mode::Multipath {
                self.signals
                    .send_removal(now, self.subflows[index].local_id);
            }
            self.end_subflow(now, host, index, Ending::Vanished);
            self.paths.review_at = Some(now);
        }
    }
}
