//! Which subflows a client opens.
//!
//! Every link gets one subflow, and so does every address that the server announces. A full
//! mesh would only put several subflows on the same links. A server never opens any: NAT would stop it.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use mpstack_sched::{Instant, MAX_PATHS};

use super::Route;
use crate::Health;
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
/// An outage that draws ICMP errors must be seen to end as soon as a silent one.
const MAX_UNREACHABLE_DELAY: Duration = Duration::from_secs(2);
/// A connection that has carried nothing for this long tries a dead path only at the keepalive interval.
const IDLE_AFTER: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Failure {
    Unanswered,
    Unreachable,
    OverLimit,
    Refused,
}

/// How the last subflow on a path ended.
#[derive(Debug)]
struct Attempt {
    route: Route,
    failure: Failure,
    refusals: u32,
    ended_at: Instant,
    /// How many other subflows worked then.
    working: usize,
    has_worked: bool,
    /// It failed while the server knew the connection.
    failed_alone: bool,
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

    /// `failed` are the paths that turned the connection down before another accepted it.
    pub fn on_race_won(&mut self, now: Instant, failed: Vec<Route>) {
        self.attempts
            .extend(failed.into_iter().map(|route| Attempt {
                route,
                failure: Failure::Refused,
                refusals: 1,
                ended_at: now,
                working: 1,
                has_worked: false,
                failed_alone: true,
            }));
    }

    /// `working` counts the subflows that are left and work.
    pub fn on_subflow_ended(
        &mut self,
        now: Instant,
        subflow: &Subflow,
        ending: Ending,
        working: usize,
    ) {
        let route = Route::from(subflow.tcb.tuple);
        let earlier = self.attempts.iter().position(|old| old.route == route);
        let earlier = earlier.map(|position| self.attempts.swap_remove(position));
        let was_ready = subflow.stage == Stage::Ready;
        let failure = match ending {
            Ending::Vanished
            | Ending::Reset(reason::UNSPECIFIED | reason::TOO_MUCH_OUTSTANDING) => {
                Failure::Unanswered
            }
            Ending::Unreachable(_) => Failure::Unreachable,
            // Linux gives the second reason at its limit.
            Ending::Refused { reason } | Ending::PeerReset { reason }
                if matches!(reason, Some(reason::NO_RESOURCES | reason::PROHIBITED)) =>
            {
                Failure::OverLimit
            }
            _ => Failure::Refused,
        };
        let is_proven = now.since(subflow.created_at) >= PROVEN_AFTER;
        let refusals = match &earlier {
            _ if failure == Failure::Unanswered || is_proven => 0,
            Some(earlier) => earlier.refusals.saturating_add(1),
            None => u32::from(!was_ready),
        };
        self.attempts.push(Attempt {
            route,
            failure,
            refusals,
            ended_at: now,
            working,
            has_worked: was_ready || earlier.as_ref().is_some_and(|old| old.has_worked),
            failed_alone: (working > 0 && failure == Failure::Refused)
                || earlier.is_some_and(|old| old.failed_alone),
        });
    }

    fn attempt(&self, route: Route) -> Option<&Attempt> {
        self.attempts.iter().find(|attempt| attempt.route == route)
    }

    /// Whether a refused join means that the server has forgotten the connection. It does not on a
    /// path that has only ever refused.
    pub fn believes_refusal(&self, route: Route) -> bool {
        self.attempt(route)
            .is_none_or(|attempt| attempt.has_worked || !attempt.failed_alone)
    }

    /// A subflow that stops working may have made room, so the back-off starts afresh.
    fn restart_back_off(&mut self, working: usize) {
        for attempt in self.attempts.iter_mut().filter(|old| old.working > working) {
            (attempt.refusals, attempt.working) = (0, working);
        }
    }

    fn retry_at(&self, route: Route, idle_delay: Option<Duration>) -> Instant {
        let Some(attempt) = self.attempt(route) else {
            return Instant::ZERO;
        };
        let delay = (RETRY_DELAY * ((1 << attempt.refusals.min(10)) - 1)).min(MAX_RETRY_DELAY);
        let idle_delay = idle_delay.unwrap_or_default();
        attempt.ended_at
            + match attempt.failure {
                Failure::Unanswered => idle_delay,
                Failure::Unreachable => delay.min(MAX_UNREACHABLE_DELAY).max(idle_delay),
                Failure::OverLimit | Failure::Refused => delay,
            }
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

    fn route(&self) -> Route {
        self.tcb.tuple.into()
    }

    /// Whether it is a join that has gone unanswered.
    fn is_stalled(&self) -> bool {
        self.stage != Stage::Ready && self.tcb.retries() > 0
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
            Phase::Opening => self.run_race(now, host),
            Phase::Open if self.may_join() && !self.is_about_to_close() => {
                self.open_missing_subflows(now, host)
            }
            _ => {}
        }
    }

    /// The server's addresses that take joins, with their IDs.
    fn remotes(&self) -> impl Iterator<Item = (u8, SocketAddr)> {
        let known = self.config.peer(self.tuple.remote);
        known
            .filter(|_| self.paths.first_address_takes_joins)
            .map(|remote| (0, remote))
            .chain(self.paths.announced.iter().copied())
    }

    /// Whether a subflow from `one` makes one from `other` needless.
    fn stands_for(&self, host: &Host, one: IpAddr, other: IpAddr) -> bool {
        let has_choice = self.config.peer(self.tuple.remote).nth(1).is_some();
        one == other || (has_choice && host.addresses.share_link(one, other))
    }

    /// Why a client has no subflow from this address, if that is no fault of its link.
    pub fn why_unused(&self, host: &Host, ip: IpAddr) -> Option<Health> {
        let mut usable = host.addresses.usable(self.config.local_ip);
        if self.role != Role::Client || !self.is_open() || !usable.any(|usable| usable == ip) {
            return None;
        }
        let announced = self.paths.announced.iter().map(|&(_, remote)| remote);
        let mut remotes = self.config.peer(self.tuple.remote).chain(announced);
        if remotes.all(|remote| remote.is_ipv4() != ip.is_ipv4()) {
            return Some(Health::WrongFamily);
        }
        let is_turned_away =
            |attempt: &Attempt| attempt.route.local == ip && attempt.failure == Failure::OverLimit;
        let is_over_limit = self.working_subflows() >= self.config.max_subflows
            || self.paths.attempts.iter().any(is_turned_away);
        (self.is_multipath() && is_over_limit).then_some(Health::OverLimit)
    }

    fn open_missing_subflows(&mut self, now: Instant, host: &mut Host) {
        let remotes: Vec<_> = self.remotes().collect();
        let mut locals: Vec<_> = host.addresses.usable(self.config.local_ip).collect();
        locals.sort_by_key(|&ip| host.addresses.is_backup(ip));
        self.paths.attempts.retain(|Attempt { route, .. }| {
            locals.contains(&route.local) && remotes.iter().any(|(_, known)| *known == route.remote)
        });
        self.paths.restart_back_off(self.working_subflows());
        self.drop_needless_joins(now, host);

        for &local in &locals {
            let covers = |subflow: &Subflow| {
                let from = subflow.route().local;
                from == local || (!subflow.is_stalled() && self.stands_for(host, from, local))
            };
            if !self.viable(now).any(covers) {
                self.join_soonest(now, host, remotes.iter().map(|&remote| (local, remote)));
            }
        }
        // Without the first address, an announced one is the same server under another name.
        if self.paths.first_address_takes_joins {
            for (id, remote) in self.paths.announced.clone() {
                if !self
                    .viable(now)
                    .any(|subflow| subflow.route().remote == remote)
                {
                    self.join_soonest(now, host, locals.iter().map(|&local| (local, (id, remote))));
                }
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

    /// A join is not needed once its link works: the subflow that it was to replace has recovered,
    /// or the other address family was quicker.
    fn drop_needless_joins(&mut self, now: Instant, host: &mut Host) {
        while let Some(index) = self.subflows.iter().position(|join| {
            let route = join.route();
            let is_announced = (self.paths.announced.iter()).any(|&(_, to)| to == route.remote);
            let does_its_job = |old: Route| {
                old == route
                    || (!is_announced
                        && old.local != route.local
                        && self.stands_for(host, old.local, route.local))
            };
            join.stage != Stage::Ready
                && (self.subflows.iter()).any(|old| old.is_working() && does_its_job(old.route()))
        }) {
            self.end_subflow(now, host, index, Ending::Reset(reason::UNSPECIFIED));
        }
    }

    /// Whether the limit on subflows leaves room for one from `local`. Only those count that work or
    /// are likely to, and a backup gives way to any other.
    fn has_room(&self, now: Instant, host: &Host, local: IpAddr) -> bool {
        let any_works = self.has_working_subflow();
        let is_successor = |join: &Subflow| {
            let mut silent = self.subflows.iter().filter(|old| old.liveness.is_silent());
            silent.any(|old| old.route().local == join.route().local)
        };
        let holds_a_place = |subflow: &&Subflow| match subflow.stage {
            _ if subflow.local_backup && !host.addresses.is_backup(local) => false,
            Stage::Ready => any_works,
            _ => !subflow.is_stalled() && !is_successor(subflow),
        };
        self.viable(now).filter(holds_a_place).count() < self.config.max_subflows
            && self.subflows.len() < 2 * MAX_PATHS
    }

    /// Joins by whichever pair may be tried first, now or later.
    fn join_soonest(
        &mut self,
        now: Instant,
        host: &mut Host,
        pairs: impl Iterator<Item = (IpAddr, (u8, SocketAddr))>,
    ) {
        let is_idle = now.since(self.last_data_at) > IDLE_AFTER
            && self.outbound.unacknowledged() == 0
            && self.has_working_subflow();
        let idle_delay = is_idle.then_some(self.config.keepalive);
        let timed = pairs
            .filter(|&(local, (_, remote))| {
                local.is_ipv4() == remote.is_ipv4() && self.has_room(now, host, local)
            })
            .map(|(local, (id, remote))| {
                let route = Route { local, remote };
                (self.paths.retry_at(route, idle_delay), route, id)
            });
        let Some((at, route, id)) = timed.min_by_key(|&(at, ..)| at) else {
            return;
        };
        if at > now {
            self.paths.is_dozing |= is_idle;
            self.paths.review_at = earliest(self.paths.review_at, Some(at));
        } else if let Some(tuple) = host.free_tuple(route.local, route.remote) {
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
