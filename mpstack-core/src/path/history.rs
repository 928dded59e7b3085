//! How handshakes have fared on each path, so that the next connection chooses better.
//!
//! A middlebox often treats destinations differently, so a finding holds for one path only.

use std::net::IpAddr;
use std::time::Duration;

use foldhash::fast::FixedState;
use mpstack_sched::Instant;

use crate::StreamError;
use crate::subflow::Ending;
use crate::table::Table;
use crate::wire::Path;

/// The table is emptied at this size, which costs only a slower race on each path.
const MAX_ENTRIES: usize = 16_384;
/// As long as a path MTU is trusted (RFC 1191 6.3).
const LIFETIME: Duration = Duration::from_secs(600);
/// For this long after it stripped options, a path is not trusted with them.
const STRIPPING_DISTRUST: Duration = Duration::from_secs(60);
/// Outages pass, so a path that failed is soon asked again whether it passes MPTCP.
const FAILURE_DISTRUST: Duration = Duration::from_secs(15);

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

impl Finding {
    /// What the end of a client's subflow shows. While no other works, the peer may be the cause.
    pub fn from_ending(ending: Ending, others_work: bool) -> Option<Self> {
        match ending {
            _ if ending.blames_path() => Some(Self::Stripped),
            _ if !others_work => None,
            Ending::Refused { reason: None } | Ending::Unreachable(StreamError::Refused) => {
                Some(Self::Refused)
            }
            Ending::Unreachable(_) => Some(Self::Unreachable),
            _ => None,
        }
    }
}

pub(crate) struct History(Table<Path, (Instant, Finding)>);

impl History {
    pub fn new(hasher: FixedState) -> Self {
        Self(Table::with_hasher(hasher))
    }

    fn within(&self, now: Instant, path: Path, age: Duration) -> Option<Finding> {
        let &(at, finding) = self.0.get(&path)?;
        (now.since(at) < age).then_some(finding)
    }

    pub fn get(&self, now: Instant, path: Path) -> Option<Finding> {
        self.within(now, path, LIFETIME)
    }

    /// Returns whether the finding stands. A path that passes handshakes may still strip data
    /// segments, so one handshake does not clear it at once.
    pub fn note(&mut self, now: Instant, path: Path, finding: Finding) -> bool {
        if finding != Finding::Stripped && self.lately_stripped(now, path) {
            return false;
        }
        if self.0.len() >= MAX_ENTRIES {
            self.0.clear();
        }
        self.0.insert(path, (now, finding));
        true
    }

    /// A handshake completed, which says nothing of MPTCP.
    pub fn note_answered(&mut self, now: Instant, path: Path) {
        if self.has_failed(now, path) {
            self.0.remove(&path);
        }
    }

    pub fn forget(&mut self, local: IpAddr) {
        self.0.retain(|path, _| path.local != local);
    }

    pub fn lately_stripped(&self, now: Instant, path: Path) -> bool {
        self.within(now, path, STRIPPING_DISTRUST) == Some(Finding::Stripped)
    }

    pub fn may_strip(&self, now: Instant, path: Path) -> bool {
        matches!(
            self.get(now, path),
            Some(Finding::Plain | Finding::Stripped)
        )
    }

    /// Whether its errors are known to be the path's own, and not the peer's.
    pub fn has_failed(&self, now: Instant, path: Path) -> bool {
        matches!(
            self.get(now, path),
            Some(Finding::Refused | Finding::Unreachable)
        )
    }

    /// Whether it is worth asking for MPTCP here after another path has answered without.
    pub fn may_pass_mptcp(&self, now: Instant, path: Path) -> bool {
        let recent = self.within(now, path, FAILURE_DISTRUST);
        !self.may_strip(now, path) && recent.is_none_or(|finding| finding == Finding::Multipath)
    }
}
