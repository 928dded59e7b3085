//! Entries by their key: limited in number, and gone some time after their last use.

use std::{collections::HashMap, hash::Hash, time::Duration};

use tokio::time::Instant;

use super::{
    Owner,
    holdings::{Branch, Holdings},
};

/// An entry that has been in use for this long outranks newer ones for as long again, so that a
/// device's own flood spares its calls.
const MAX_SENIORITY: Duration = Duration::from_secs(60);

/// When it is full, whoever holds most loses its least recently used entry.
pub struct Table<K, V> {
    entries: HashMap<K, Entry<V>>,
    keys: HashMap<u64, K>,
    /// Each entry's `Entry::filed_as`. That lags behind its use, which so costs no reordering.
    holdings: Holdings<(Instant, u64)>,
    capacity: usize,
    last_number: u64,
}

struct Entry<V> {
    value: V,
    owner: Owner,
    filed_as: (Instant, u64),
    made_at: Instant,
    used_at: Instant,
    ends_at: Instant,
}

impl<V> Entry<V> {
    fn rank(&self) -> Instant {
        self.used_at + MAX_SENIORITY.min(self.used_at - self.made_at)
    }
}

impl<K: Clone + Eq + Hash, V> Table<K, V> {
    pub fn new(capacity: usize) -> Self {
        Self {
            entries: HashMap::new(),
            keys: HashMap::new(),
            holdings: Holdings::default(),
            capacity,
            last_number: 0,
        }
    }

    pub fn set_capacity(&mut self, capacity: usize) {
        self.capacity = capacity;
        while self.entries.len() > capacity {
            self.evict(self.holdings.largest(Branch::ALL));
        }
    }

    pub fn get(&self, key: &K) -> Option<&V> {
        self.entries.get(key).map(|entry| &entry.value)
    }

    pub fn values(&self) -> impl Iterator<Item = &V> {
        self.entries.values().map(|entry| &entry.value)
    }

    /// Keeps it for at least `lifetime` from now.
    pub fn renew(&mut self, key: &K, lifetime: Duration) -> Option<&mut V> {
        let (entry, now) = (self.entries.get_mut(key)?, Instant::now());
        (entry.ends_at, entry.used_at) = (entry.ends_at.max(now + lifetime), now);
        Some(&mut entry.value)
    }

    pub fn insert(&mut self, owner: Owner, key: K, lifetime: Duration, value: V) -> &mut V {
        self.insert_within(usize::MAX, owner, key, lifetime, value)
    }

    /// Like [`Self::insert`], with a limit for the owner's key as well.
    pub fn insert_within(
        &mut self,
        key_limit: usize,
        owner: Owner,
        key: K,
        lifetime: Duration,
        value: V,
    ) -> &mut V {
        self.remove(&key);
        for (branch, limit) in [
            (Branch::key(owner), key_limit),
            (Branch::ALL, self.capacity),
        ] {
            while self.holdings.count(branch) >= limit.max(1) {
                let donor = self.holdings.donor(branch, owner);
                match self.holdings.count(Branch::device(donor)) {
                    0 => self.evict(self.holdings.largest(branch)),
                    _ => self.evict(donor),
                }
            }
        }
        self.last_number += 1;
        let (now, number) = (Instant::now(), self.last_number);
        self.holdings.insert(owner, (now, number));
        self.keys.insert(number, key.clone());
        let entry = Entry {
            value,
            owner,
            filed_as: (now, number),
            made_at: now,
            used_at: now,
            ends_at: now + lifetime,
        };
        &mut self.entries.entry(key).or_insert(entry).value
    }

    pub fn remove(&mut self, key: &K) -> Option<V> {
        let entry = self.entries.remove(key)?;
        self.holdings.remove(entry.owner, entry.filed_as);
        self.keys.remove(&entry.filed_as.1);
        Some(entry.value)
    }

    /// Removes the entries that have ended, and those that are not wanted.
    pub fn sweep(&mut self, is_wanted: impl Fn(&K, &V) -> bool) {
        let now = Instant::now();
        let goes =
            |key: &K, entry: &mut Entry<V>| entry.ends_at <= now || !is_wanted(key, &entry.value);
        for (_, entry) in self.entries.extract_if(goes) {
            self.holdings.remove(entry.owner, entry.filed_as);
            self.keys.remove(&entry.filed_as.1);
        }
    }

    /// For an owner that has an entry.
    fn evict(&mut self, owner: Owner) {
        loop {
            let lowest = self.holdings.of(Branch::device(owner)).next();
            let (_, filed_as) = lowest.expect("the owner has an entry");
            let key = self.keys[&filed_as.1].clone();
            let entry = self.entries.get_mut(&key).expect("each key has its entry");
            if entry.rank() <= filed_as.0 {
                return drop(self.remove(&key));
            }
            entry.filed_as.0 = entry.rank();
            self.holdings.insert(owner, entry.filed_as);
            self.holdings.remove(owner, filed_as);
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;
    use crate::fair::Device;

    const MINUTE: Duration = Duration::from_secs(60);

    #[tokio::test(start_paused = true)]
    async fn a_flood_spares_other_devices_and_its_own_devices_call() {
        let (mut table, [noisy, quiet]) =
            (Table::new(100), [1, 2].map(|n| Owner::local(Device(n))));
        table.insert(quiet, 0, 5 * MINUTE, "idle");
        table.insert(noisy, 1, MINUTE, "call");
        advance(MINUTE / 2).await;
        table.renew(&1, MINUTE);
        for key in 2..10_000 {
            table.insert(noisy, key, MINUTE, "lookup");
            advance(Duration::from_millis(1)).await;
            table.renew(&key, MINUTE);
        }
        table.insert(quiet, 10_000, MINUTE, "new");
        assert_eq!((table.entries.len(), table.keys.len()), (100, 100));
        let kept = [0, 1, 2, 9_999, 10_000].map(|key| table.get(&key).copied());
        assert_eq!(
            kept,
            [
                Some("idle"),
                Some("call"),
                None,
                Some("lookup"),
                Some("new")
            ]
        );

        advance(MINUTE).await;
        table.sweep(|_, _| true);
        assert!(table.values().eq([&"idle"]) && table.holdings.count(Branch::ALL) == 1);
    }

    #[test]
    fn a_key_keeps_to_its_own_limit_and_everybody_gets_in() {
        let mut table = Table::new(10);
        for key in 0..20 {
            table.insert_within(3, Owner::client("north", 1), key, MINUTE, "north");
        }
        assert_eq!(table.values().count(), 3);
        for key in 100..200 {
            table.insert(Owner::client(key, 1), key, MINUTE, "other");
            assert!(table.get(&key).is_some());
        }
        table.set_capacity(4);
        assert_eq!(table.values().count(), 4);
    }
}
