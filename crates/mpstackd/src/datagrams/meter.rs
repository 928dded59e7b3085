//! Counts of what became of datagrams, over all sessions.

use std::{
    net::IpAddr,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use mpstack::datagram::{PathState, Session};

use super::lock;
use crate::tally::Count;

#[derive(Default)]
pub struct Meter {
    pub(super) sent: Count,
    pub(super) received: Count,
    pub(super) in_tcp: Count,
    pub(super) stale: Count,
    pub(super) refused: Count,
    pub(super) over_limit: Count,
    pub(super) no_route: Count,
    flows: AtomicUsize,
    /// Those that are open, and the sums of those that were.
    sessions: Mutex<(Vec<Arc<Session>>, Repairs)>,
}

/// What the sessions did to get datagrams across.
#[derive(Clone, Copy, Default)]
struct Repairs {
    dropped: u64,
    lost: u64,
    resent: u64,
    copies: u64,
    held: u64,
    held_for: Duration,
}

pub struct Reading {
    pub flows: usize,
    /// By name.
    pub counts: [(&'static str, u64); 11],
    /// How long datagrams have waited for earlier ones, all together.
    pub held_for: Duration,
}

/// One flow in the count.
pub(super) struct Counted(Arc<Meter>);

/// A session whose figures count.
pub(super) struct Watched {
    pub session: Arc<Session>,
    meter: Arc<Meter>,
}

impl Meter {
    pub(super) fn count_flow(self: &Arc<Self>) -> Counted {
        self.flows.fetch_add(1, Relaxed);
        Counted(self.clone())
    }

    pub(super) fn watch(self: &Arc<Self>, session: Session) -> Watched {
        let session = Arc::new(session);
        lock(&self.sessions).0.push(session.clone());
        Watched {
            session,
            meter: self.clone(),
        }
    }

    pub fn read(&self) -> Reading {
        let (open, ended) = &*lock(&self.sessions);
        let repairs = open.iter().fold(*ended, |sum, session| sum.plus(session));
        Reading {
            flows: self.flows.load(Relaxed),
            counts: [
                ("sent", self.sent.get()),
                ("received", self.received.get()),
                ("sent_in_tcp", self.in_tcp.get()),
                ("lost", repairs.lost),
                ("stale", repairs.dropped + self.stale.get()),
                ("resent", repairs.resent),
                ("copies", repairs.copies),
                ("held", repairs.held),
                ("refused", self.refused.get()),
                ("over_limit", self.over_limit.get()),
                ("no_server", self.no_route.get()),
            ],
            held_for: repairs.held_for,
        }
    }

    /// The payload sent and received on each path of the open sessions, by this end's address.
    pub fn payloads(&self) -> Vec<(IpAddr, [u64; 2])> {
        let (open, _) = &*lock(&self.sessions);
        let paths = open.iter().flat_map(|session| session.stats().paths);
        paths
            .map(|path| (path.local, [path.payload_sent, path.payload_received]))
            .collect()
    }

    /// At a client: whether UDP passes on each uplink, by its name, where that is known.
    pub fn uplinks(&self) -> Vec<(String, bool)> {
        let (open, _) = &*lock(&self.sessions);
        let states = open.iter().flat_map(|session| session.uplink_states());
        let known = states.filter(|(_, state)| *state != PathState::Probing);
        known
            .map(|(name, state)| (name, state == PathState::Up))
            .collect()
    }
}

impl Repairs {
    fn plus(self, session: &Session) -> Self {
        let stats = session.stats();
        Self {
            dropped: self.dropped + stats.dropped,
            lost: self.lost + stats.lost,
            resent: self.resent + stats.resent,
            copies: self.copies + stats.copies,
            held: self.held + stats.held,
            held_for: self.held_for + stats.held_for,
        }
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.flows.fetch_sub(1, Relaxed);
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        let (open, ended) = &mut *lock(&self.meter.sessions);
        open.retain(|other| !Arc::ptr_eq(other, &self.session));
        *ended = ended.plus(&self.session);
    }
}
