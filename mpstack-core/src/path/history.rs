//! How handshakes have fared on each path, so that the next connection chooses better.
//!
//! A middlebox often treats destinations differently, so a finding holds for one path only.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use foldhash::fast::FixedState;
use mpstack_sched::Instant;

use crate::endpoint::Table;

const MAX_ENTRIES: usize = 16_384;
const LIFETIME: Duration = Duration::from_secs(600);
/// For this long after it stripped options, a path is not trusted with them.
const STRIPPING_DISTRUST: Duration = Duration::from_secs(60);
/// Outages pass, so a path that failed is soon asked again whether it passes MPTCP.
const FAILURE_DISTRUST: Duration = Duration::from_secs(15);

/// From one of the host's addresses to one of the peer's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Route {
    pub local: IpAddr,
    pub remote: SocketAddr,
}

impl From<crate::wire::FourTuple> for Route {
    fn from(tuple: crate::wire::FourTuple) -> Self {
        Self {
            local: tuple.local.ip(),
            remote: tuple.remote,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Finding {
    Multipath,
    /// MP_CAPABLE got a plain answer. Either the peer or the path lacks MPTCP.
    Plain,
    /// The path removes options, damages them or drops the packets that have them.
    Stripped,
    /// Its SYN was reset while another path worked.
    Refused,
    /// Its SYN drew an ICMP error while another path worked.
    Unreachable,
    /// It did not say in time whether it passes MPTCP.
    Unanswered,
}

pub(crate) struct History(Table<Route, (Instant, Finding)>);

impl History {
    pub fn new(hasher: FixedState) -> Self {
        Self(Table::with_hasher(hasher))
    }

    fn within(&self, now: Instant, route: Route, age: Duration) -> Option<Finding> {
        let &(at, finding) = self.0.get(&route)?;
        (now.since(at) < age).then_some(finding)
    }

    pub fn get(&self, now: Instant, route: Route) -> Option<Finding> {
        self.within(now, route, LIFETIME)
    }

    /// Returns whether the finding stands. A path that passes handshakes may still strip data
    /// segments, so one handshake does not clear it at once.
    pub fn note(&mut self, now: Instant, route: Route, finding: Finding) -> bool {
        if finding != Finding::Stripped && self.lately_stripped(now, route) {
            return false;
        }
        if self.0.len() >= MAX_ENTRIES {
            self.0.clear();
        }
        self.0.insert(route, (now, finding));
        true
    }

    /// A handshake completed, which says nothing of MPTCP.
    pub fn note_answered(&mut self, now: Instant, route: Route) {
        if self.has_failed(now, route) {
            self.0.remove(&route);
        }
    }

    pub fn forget(&mut self, local: IpAddr) {
        self.0.retain(|route, _| route.local != local);
    }

    pub fn lately_stripped(&self, now: Instant, route: Route) -> bool {
        self.within(now, route, STRIPPING_DISTRUST) == Some(Finding::Stripped)
    }

    pub fn may_strip(&self, now: Instant, route: Route) -> bool {
        matches!(
            self.get(now, route),
            Some(Finding::Plain | Finding::Stripped)
        )
    }

    /// Whether its errors are known to be the path's own, and not the peer's.
    pub fn has_failed(&self, now: Instant, route: Route) -> bool {
        matches!(
            self.get(now, route),
            Some(Finding::Refused | Finding::Unreachable)
        )
    }

    /// Whether it is worth asking for MPTCP here after another path has answered without.
    pub fn may_pass_mptcp(&self, now: Instant, route: Route) -> bool {
        let recent = self.within(now, route, FAILURE_DISTRUST);
        !self.may_strip(now, route) && recent.is_none_or(|finding| finding == Finding::Multipath)
    }
}
