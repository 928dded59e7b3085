//! Congestion groups, one for each peer.

use std::{
    collections::HashMap,
    hash::Hash,
    sync::{Arc, Mutex},
};

use mpstack::Group;

use crate::lock;

/// A group outlives its connections until there are this many, so that a peer which returns finds
/// what was learnt of its links.
const MIN_KEPT: usize = 256;

pub struct Groups<K>(Mutex<Known<K>>);

struct Known<K> {
    groups: HashMap<K, Arc<Group>>,
    sweep_at: usize,
}

impl<K: Eq + Hash> Groups<K> {
    pub fn new() -> Self {
        Self(Mutex::new(Known {
            groups: HashMap::new(),
            sweep_at: MIN_KEPT,
        }))
    }

    /// The peer keeps this group for as long as the result is held.
    pub fn of(&self, peer: K) -> Arc<Group> {
        let mut known = lock(&self.0);
        if known.groups.len() >= known.sweep_at {
            known.groups.retain(|_, group| Arc::strong_count(group) > 1);
            known.sweep_at = MIN_KEPT.max(2 * known.groups.len());
        }
        let group = known.groups.entry(peer);
        group.or_insert_with(|| Group::new().into()).clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn passing_peers_are_forgotten_and_present_ones_are_not() {
        let groups = Groups::new();
        let present = groups.of(0);
        (1..10_000).for_each(|peer| drop(groups.of(peer)));
        assert!(groups.0.lock().unwrap().groups.len() <= MIN_KEPT);
        assert!(Arc::ptr_eq(&present, &groups.of(0)));
    }
}
