//! Which subflows a client opens.
//!
//! Every link gets one subflow, and so does every address that the server announces. A full
//! mesh would only put several subflows on the same links. A server never opens any: NAT would stop it.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use mpstack_sched::{Instant, MAX_PATHS};

use super::Situation;
use super::attempts::Attempts;
use super::standby::Standby;
use crate::Health;
use crate::subflow::{Stage, Subflow, SubflowId};
use crate::tcp::earliest;
use crate::wire::Path;
use crate::wire::mptcp::AddAddress;

/// A subflow that has been silent this long gets a successor, in case only its NAT mapping is gone.
const REPLACE_AFTER: Duration = Duration::from_millis(500);
/// While its probes are answered the mapping is fine, and a successor would meet the same trouble.
const REPLACE_ANSWERING_AFTER: Duration = Duration::from_secs(3);
/// A connection that has carried nothing for this long tries a dead path only at the keepalive interval.
const IDLE_AFTER: Duration = Duration::from_secs(10);
/// A connection that has carried an initial window (RFC 6928) is not short, and may join at once.
const JOIN_BYTES: u64 = 14_000;
const PORT_RETRY_DELAY: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    /// Reset a join that is not needed any more.
    Cancel(SubflowId),
    /// Close a subflow that would cost more to keep than to open again.
    Retire(SubflowId),
    Join {
        path: Path,
        remote_id: u8,
    },
}

/// A subflow that exists or is about to, and that needs no successor.
#[derive(Clone, Copy)]
struct Viable {
    path: Path,
    is_backup: bool,
    /// It is a join that has gone unanswered.
    is_stalled: bool,
    /// It works or is likely to, so it counts towards the limit.
    holds_a_place: bool,
}

/// One review's work so far.
struct Review<'a> {
    now: Instant,
    situation: &'a Situation<'a>,
    viable: Vec<Viable>,
    /// All subflows, viable or not.
    count: usize,
    /// How long an idle connection lets a dead path rest.
    idle_delay: Option<Duration>,
    actions: Vec<Action>,
}

#[derive(Debug, Default)]
pub(crate) struct PathManager {
    /// When to compare the subflows that exist with those that should.
    review_at: Option<Instant>,
    pub first_address_takes_joins: bool,
    /// The server's other addresses, with their IDs.
    announced: Vec<(u8, SocketAddr)>,
    pub attempts: Attempts,
    pub standby: Standby,
    /// A retry was put off because the connection is idle.
    is_dozing: bool,
    /// When joins may begin, until they have.
    joins_at: Option<Instant>,
}

impl PathManager {
    pub fn deadline(&self) -> Option<Instant> {
        self.review_at
    }

    /// Asks for a review at `at` or sooner.
    pub fn review_by(&mut self, at: Instant) {
        self.review_at = earliest(self.review_at, Some(at));
    }

    /// Replaces the time of the next review.
    pub fn review_at(&mut self, at: Option<Instant>) {
        self.review_at = at;
    }

    pub fn on_first_syn(&mut self, now: Instant, join_delay: Duration) {
        self.joins_at = Some(now + join_delay);
        self.review_by(now);
    }

    /// `carried` counts the bytes of both streams.
    pub fn take_due_review(&mut self, now: Instant, carried: u64) -> bool {
        let is_due = self.review_at.take_if(|at| *at <= now).is_some();
        let has_grown = self.joins_at.take_if(|_| carried >= JOIN_BYTES).is_some();
        is_due || has_grown || self.standby.is_roused(carried)
    }

    pub fn on_activity(&mut self, now: Instant) {
        if std::mem::take(&mut self.is_dozing) {
            self.review_by(now);
        }
    }

    pub fn on_ports_exhausted(&mut self, now: Instant) {
        self.review_by(now + PORT_RETRY_DELAY);
    }

    /// Takes an authentic ADD_ADDR from the server at `first`.
    pub fn on_announced(&mut self, now: Instant, address: &AddAddress, first: SocketAddr) {
        let port = address.port.filter(|&port| port != 0);
        let remote = SocketAddr::new(address.ip, port.unwrap_or(first.port()));
        // A distant server has no business sending us to ourselves.
        let is_local = remote.ip().is_loopback() && !first.ip().is_loopback();
        let is_usable = !is_local && !remote.ip().is_multicast() && !remote.ip().is_unspecified();
        let is_new =
            (self.announced.iter()).all(|&(id, known)| id != address.id && known != remote);
        if is_usable && is_new && self.announced.len() < MAX_PATHS {
            self.announced.push((address.id, remote));
            self.review_by(now);
        }
    }

    pub fn on_removed(&mut self, removed: &[u8]) {
        self.announced.retain(|(id, _)| !removed.contains(id));
    }

    /// Why there is no subflow from this address, if that is no fault of its link.
    pub fn why_unused(&self, situation: &Situation<'_>, ip: IpAddr) -> Option<Health> {
        let config = situation.config;
        let mut usable = situation.addresses.usable(config);
        usable.find(|&usable| usable == ip)?;
        let announced = self.announced.iter().map(|&(_, remote)| remote);
        let mut remotes = config.peer(situation.remote).chain(announced);
        if remotes.all(|remote| remote.is_ipv4() != ip.is_ipv4()) {
            return Some(Health::WrongFamily);
        }
        let is_full = situation.subflows.working().count() >= config.max_subflows;
        (is_full || self.attempts.met_limit(ip)).then_some(Health::OverLimit)
    }

    /// Compares the subflows that exist with those that should. A connection with nothing to send
    /// has been idle since `idle_since`.
    pub fn review(
        &mut self,
        now: Instant,
        situation: &Situation<'_>,
        idle_since: Option<Instant>,
    ) -> Vec<Action> {
        let Situation {
            config,
            addresses,
            subflows,
            remote,
        } = *situation;
        self.joins_at
            .take_if(|at| *at <= now || !subflows.any_works());
        if let Some(at) = self.joins_at {
            self.review_by(at);
            return Vec::new();
        }
        let known = (config.peer(remote)).filter(|_| self.first_address_takes_joins);
        let remotes: Vec<_> = (known.map(|remote| (0, remote)))
            .chain(self.announced.iter().copied())
            .collect();
        let rests = self.standby.rests();
        let is_spared = |ip| rests && addresses.is_costly(ip);
        let locals = addresses.usable(config);
        let mut locals: Vec<_> = locals.filter(|&ip| !is_spared(ip)).collect();
        locals.sort_by_key(|&ip| addresses.is_backup(ip));
        self.attempts.retain(|path| {
            locals.contains(&path.local) && remotes.iter().any(|&(_, known)| known == path.remote)
        });
        self.attempts.restart_back_off(subflows.working().count());

        let is_idle =
            subflows.any_works() && idle_since.is_some_and(|at| now.since(at) > IDLE_AFTER);
        let mut review = Review::new(now, situation, is_idle, &self.announced);
        let spared = subflows.working().filter(|s| is_spared(s.path().local));
        (review.actions).extend(spared.map(|subflow| Action::Retire(subflow.id())));
        for &local in &locals {
            if !review.covers(local) {
                self.join_soonest(&mut review, remotes.iter().map(|&remote| (local, remote)));
            }
        }
        // Without the first address, an announced one is the same server under another name.
        if self.first_address_takes_joins {
            for (id, remote) in self.announced.clone() {
                if review
                    .viable
                    .iter()
                    .all(|other| other.path.remote != remote)
                {
                    self.join_soonest(
                        &mut review,
                        locals.iter().map(|&local| (local, (id, remote))),
                    );
                }
            }
        }
        for at in subflows
            .iter()
            .filter_map(replace_at)
            .filter(|&at| at > now)
        {
            self.review_by(at);
        }
        review.actions
    }

    /// Joins by whichever pair may be tried first, now or later.
    fn join_soonest(
        &mut self,
        review: &mut Review<'_>,
        pairs: impl Iterator<Item = (IpAddr, (u8, SocketAddr))>,
    ) {
        let timed = pairs
            .filter(|&(local, (_, remote))| {
                local.is_ipv4() == remote.is_ipv4() && review.has_room(local)
            })
            .map(|(local, (id, remote))| {
                let path = Path { local, remote };
                (self.attempts.retry_at(path, review.idle_delay), path, id)
            });
        match timed.min_by_key(|&(at, ..)| at) {
            Some((at, ..)) if at > review.now => {
                self.is_dozing |= review.idle_delay.is_some();
                self.review_by(at);
            }
            Some((_, path, remote_id)) => review.join(path, remote_id),
            None => {}
        }
    }
}

/// When a silent subflow gets a successor.
fn replace_at(subflow: &Subflow) -> Option<Instant> {
    let (since, heard_at) = (
        subflow.liveness.silent_since()?,
        subflow.tcb.last_received_at,
    );
    Some(match heard_at > since {
        true => heard_at + REPLACE_ANSWERING_AFTER.max(3 * subflow.rto()),
        // The probe that went out at that moment must have had time to come back.
        false => since + REPLACE_AFTER.max(subflow.rto()),
    })
}

impl Situation<'_> {
    /// Whether a subflow from `one` makes one from `other` needless: they are two families of a link.
    fn are_twins(&self, one: IpAddr, other: IpAddr) -> bool {
        let has_choice = self.config.peer(self.remote).nth(1).is_some();
        has_choice && one != other && self.addresses.share_link(one, other)
    }

    fn has_silent_subflow(&self, local: IpAddr) -> bool {
        (self.subflows.iter()).any(|old| old.liveness.is_silent() && old.path().local == local)
    }
}

impl<'a> Review<'a> {
    /// Starts by cancelling each join whose link works: the subflow that it was to replace has
    /// recovered, or the other address family was quicker.
    fn new(
        now: Instant,
        situation: &'a Situation<'a>,
        is_idle: bool,
        announced: &[(u8, SocketAddr)],
    ) -> Self {
        let subflows = situation.subflows;
        let mut review = Self {
            now,
            situation,
            viable: Vec::new(),
            count: 0,
            idle_delay: is_idle.then_some(situation.config.keepalive),
            actions: Vec::new(),
        };
        for subflow in subflows.iter() {
            let (path, is_ready) = (subflow.path(), subflow.stage == Stage::Ready);
            let is_announced = announced.iter().any(|&(_, remote)| remote == path.remote);
            let does_its_job = |old: Path| {
                old == path || (!is_announced && situation.are_twins(old.local, path.local))
            };
            if !is_ready && subflows.working().map(Subflow::path).any(does_its_job) {
                review.actions.push(Action::Cancel(subflow.id()));
                continue;
            }
            review.count += 1;
            let is_closing = is_ready && subflow.slot.is_none();
            if is_closing || replace_at(subflow).is_some_and(|at| at <= now) {
                continue;
            }
            let is_stalled = !is_ready && subflow.tcb.retries() > 0;
            review.viable.push(Viable {
                path,
                is_backup: subflow.local_backup,
                is_stalled,
                holds_a_place: match is_ready {
                    true => subflows.any_works(),
                    false => !is_stalled && !situation.has_silent_subflow(path.local),
                },
            });
        }
        review
    }

    fn covers(&self, local: IpAddr) -> bool {
        self.viable.iter().any(|other| {
            let from = other.path.local;
            from == local || (!other.is_stalled && self.situation.are_twins(from, local))
        })
    }

    /// Whether the limit on subflows leaves room for one from `local`. A backup gives way to any other.
    fn has_room(&self, local: IpAddr) -> bool {
        let is_backup = self.situation.addresses.is_backup(local);
        let rivals = (self.viable.iter())
            .filter(|other| other.holds_a_place && other.is_backup <= is_backup);
        rivals.count() < self.situation.config.max_subflows && self.count < 2 * MAX_PATHS
    }

    fn join(&mut self, path: Path, remote_id: u8) {
        self.actions.push(Action::Join { path, remote_id });
        self.count += 1;
        self.viable.push(Viable {
            path,
            is_backup: self.situation.addresses.is_backup(path.local),
            is_stalled: false,
            holds_a_place: !self.situation.has_silent_subflow(path.local),
        });
    }
}
