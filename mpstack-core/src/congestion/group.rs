//! Senders that share their paths, and which path a subflow is on.

use std::fmt;
use std::net::IpAddr;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use mpstack_sched::Instant;

use super::shared_path::PathHandle;

/// A path without senders is remembered for as long as RFC 7661 lets a window go unused.
const UNUSED_LIFETIME: Duration = Duration::from_secs(300);
/// And no more than this many are, however often a peer changes its address.
const MAX_UNUSED: usize = 16;

/// Connections that share one congestion window, pacer and estimate on each path, and take turns on it.
///
/// Many connections in a group load a link no more than one does, and a small message does not wait
/// behind their downloads. A path is a pair of local and remote addresses, so a group may span
/// several peers. It uses the congestion control of the first connection that took it.
///
/// Clones are the same group. It belongs to one host: give it only to endpoints that share a clock.
#[derive(Clone, Default)]
pub struct Group(Arc<State>);

#[derive(Default)]
struct State {
    paths: Mutex<Vec<Entry>>,
    draining_at: Arc<AtomicU64>,
    /// Zero for none.
    memory_limit: AtomicUsize,
}

struct Entry {
    addresses: (IpAddr, IpAddr),
    /// Zero while only first subflows have used it.
    address_id: u8,
    path: PathHandle,
    used_at: Instant,
}

/// What tells one of a group's paths from another.
pub(crate) struct PathKey<'a> {
    /// Local and remote.
    pub addresses: (IpAddr, IpAddr),
    /// The peer's ID for its address, since a NAT may give two of its uplinks the same one. A
    /// connection's first address has ID 0 (RFC 8684 3.2), which says nothing.
    pub address_id: u8,
    /// The IDs of the connection's other subflows between the same addresses.
    pub neighbours: &'a [u8],
}

impl Group {
    /// A group without connections.
    pub fn new() -> Self {
        Self::default()
    }

    /// Keeps what the group's connections buffer on each endpoint within `bytes`, as
    /// [`max_memory`](crate::EndpointConfig::max_memory) does for all. `None` lifts the limit.
    pub fn limit_memory(&self, bytes: Option<usize>) {
        let limit = bytes.map_or(0, |bytes| bytes.max(1));
        self.0.memory_limit.store(limit, Ordering::Relaxed);
    }

    pub(crate) fn memory_limit(&self) -> Option<u64> {
        let limit = self.0.memory_limit.load(Ordering::Relaxed);
        (limit > 0).then_some(limit as u64)
    }

    /// Unique while the group exists.
    pub(crate) fn id(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    /// The path for `key`, which is `new()` if the group has none yet.
    pub(super) fn path(
        &self,
        now: Instant,
        key: &PathKey<'_>,
        new: impl FnOnce() -> PathHandle,
    ) -> PathHandle {
        let mut entries = self.0.paths.lock().unwrap_or_else(PoisonError::into_inner);
        let mut unused = 0;
        entries.retain_mut(|entry| {
            if entry.path.has_senders() {
                entry.used_at = now;
                return true;
            }
            unused += 1;
            unused <= MAX_UNUSED && now.since(entry.used_at) < UNUSED_LIFETIME
        });
        let candidates = entries
            .iter_mut()
            .filter_map(|entry| Some((key.misfit(entry)?, entry)));
        if let Some((_, entry)) = candidates.min_by_key(|&(misfit, _)| misfit) {
            entry.address_id = entry.address_id.max(key.address_id);
            entry.used_at = now;
            return entry.path.clone();
        }
        let path = new();
        path.lock().draining_at = self.0.draining_at.clone();
        let entry = Entry {
            addresses: key.addresses,
            address_id: key.address_id,
            path: path.clone(),
            used_at: now,
        };
        entries.insert(0, entry);
        path
    }
}

impl PathKey<'_> {
    /// How unlikely it is that this is the path, or `None` if it cannot be.
    fn misfit(&self, entry: &Entry) -> Option<bool> {
        if entry.addresses != self.addresses {
            return None;
        }
        match (self.address_id, entry.address_id) {
            // Beside a neighbour, a named path that the neighbour is not on must be ours.
            (0, 0) => Some(self.neighbours.iter().any(|&id| id != 0)),
            (0, named) => (!self.neighbours.contains(&named)).then_some(self.neighbours.is_empty()),
            (_, 0) => (!self.neighbours.contains(&0)).then_some(true),
            (ours, named) => (ours == named).then_some(false),
        }
    }
}

impl PartialEq for Group {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Group {}

impl fmt::Debug for Group {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Group").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::congestion::shared_path::SharedPath;
    use crate::congestion::{PathSettings, Rtt};

    fn path(group: &Group, common: u8, address_id: u8, neighbours: &[u8]) -> PathHandle {
        let key = PathKey {
            addresses: ([192, 0, 2, 1].into(), [198, 51, 100, common].into()),
            address_id,
            neighbours,
        };
        let rtt = Rtt::guess(Duration::from_millis(20));
        let new = || PathHandle::new(SharedPath::new(PathSettings::default(), rtt));
        group.path(Instant::ZERO, &key, new)
    }

    #[test]
    fn a_link_is_one_path_whether_it_opens_or_joins() {
        let group = Group::new();
        let (first, second) = (path(&group, 1, 0, &[]), path(&group, 2, 10, &[]));
        assert!(!first.is(&second));
        assert!(path(&group, 2, 0, &[]).is(&second));
        assert!(path(&group, 1, 9, &[]).is(&first));
    }

    #[test]
    fn two_links_behind_one_address_stay_apart() {
        let group = Group::new();
        let (first, second) = (path(&group, 1, 0, &[]), path(&group, 1, 10, &[0]));
        assert!(!first.is(&second));
        assert!(path(&group, 1, 0, &[10]).is(&first));
        // A connection that opened over the second link.
        assert!(!path(&group, 1, 9, &[0]).is(&second));
        assert!(path(&group, 1, 0, &[9]).is(&second));
    }

    #[test]
    fn a_peer_that_keeps_changing_address_leaves_few_paths_behind() {
        let group = Group::new();
        for common in 0..200 {
            path(&group, common, 0, &[]);
        }
        assert_eq!(group.0.paths.lock().unwrap().len(), MAX_UNUSED + 1);
    }
}
