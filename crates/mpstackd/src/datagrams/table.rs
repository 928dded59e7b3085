//! Flows by their key: limited in number, and gone some time after their last use.

use std::{
    collections::{HashMap, VecDeque},
    hash::Hash,
    time::Duration,
};

use tokio::time::Instant;

/// A flow that was used again, and as lately as this, is never pushed out.
const PROTECTED_FOR: Duration = Duration::from_secs(30);
/// How many flows are looked at to make room for one, so that a flood stays cheap.
const CANDIDATES: usize = 32;

pub struct Table<K, V> {
    entries: HashMap<K, Entry<V>>,
    /// Every key once, in the order in which to consider them for making room.
    order: VecDeque<K>,
    capacity: usize,
}

struct Entry<V> {
    value: V,
    ends_at: Instant,
    reused_at: Option<Instant>,
}

impl<K: Clone + Eq + Hash, V> Table<K, V> {
    pub fn new(capacity: usize) -> Self {
        Self {
            entries: HashMap::new(),
            order: VecDeque::new(),
            capacity,
        }
    }

    pub fn get(&self, key: &K) -> Option<&V> {
        self.entries.get(key).map(|entry| &entry.value)
    }

    /// Keeps it for at least `lifetime` from now.
    pub fn renew(&mut self, key: &K, lifetime: Duration) -> Option<&V> {
        let (entry, now) = (self.entries.get_mut(key)?, Instant::now());
        (entry.ends_at, entry.reused_at) = (entry.ends_at.max(now + lifetime), Some(now));
        Some(&entry.value)
    }

    /// Has the next sweep take it, unless it is renewed.
    pub fn expire(&mut self, key: &K) {
        if let Some(entry) = self.entries.get_mut(key) {
            (entry.ends_at, entry.reused_at) = (Instant::now(), None);
        }
    }

    /// For a key that it lacks. `None` if there is no room, or `make` fails.
    pub fn insert(
        &mut self,
        key: K,
        lifetime: Duration,
        make: impl FnOnce() -> Option<V>,
    ) -> Option<&V> {
        if self.entries.len() >= self.capacity && !self.push_one_out() {
            return None;
        }
        let entry = Entry {
            value: make()?,
            ends_at: Instant::now() + lifetime,
            reused_at: None,
        };
        self.order.push_back(key.clone());
        Some(&self.entries.entry(key).or_insert(entry).value)
    }

    /// Returns whether one could be spared.
    pub fn push_one_out(&mut self) -> bool {
        for _ in 0..CANDIDATES {
            let Some(key) = self.order.pop_front() else {
                break;
            };
            if self.entries[&key]
                .reused_at
                .is_none_or(|at| at.elapsed() > PROTECTED_FOR)
            {
                return self.entries.remove(&key).is_some();
            }
            self.order.push_back(key);
        }
        false
    }

    pub fn sweep(&mut self) {
        let now = Instant::now();
        self.entries.retain(|_, entry| entry.ends_at > now);
        self.order.retain(|key| self.entries.contains_key(key));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MINUTE: Duration = Duration::from_secs(60);

    #[tokio::test(start_paused = true)]
    async fn a_flood_spares_a_call_and_only_renewal_keeps_a_flow() {
        let mut table = Table::new(100);
        table.insert(0, MINUTE, || Some("call"));
        table.renew(&0, MINUTE);
        for key in 1..10_000 {
            assert!(table.insert(key, MINUTE, || Some("flood")).is_some());
        }
        assert_eq!((table.entries.len(), table.order.len()), (100, 100));

        tokio::time::advance(MINUTE / 2).await;
        assert_eq!(table.renew(&0, MINUTE), Some(&"call"));
        assert_eq!(table.get(&9999), Some(&"flood"));
        tokio::time::advance(MINUTE / 2).await;
        table.sweep();
        assert_eq!(table.order, [0]);
    }

    #[test]
    fn flows_in_use_are_kept_at_the_cost_of_new_ones() {
        let mut table = Table::new(1);
        table.insert(0, MINUTE, || Some(()));
        table.renew(&0, MINUTE);
        assert!(table.insert(1, MINUTE, || Some(())).is_none());
        table.expire(&0);
        assert!(table.insert(1, MINUTE, || Some(())).is_some());
    }
}
