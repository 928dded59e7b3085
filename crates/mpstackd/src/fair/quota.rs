//! A limited number of places, such as for connections.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use tokio::sync::SetOnce;

use super::{
    Owner,
    holdings::{Branch, Holdings},
};
use crate::lock;

#[derive(Clone)]
pub struct Quota(Arc<Mutex<Places>>);

struct Places {
    limit: usize,
    /// By their numbers, and so oldest first.
    holdings: Holdings<u64>,
    evictions: HashMap<u64, Arc<SetOnce<()>>>,
    last_number: u64,
}

/// One place, until it is dropped or evicted.
pub struct Share {
    quota: Quota,
    owner: Owner,
    number: u64,
    eviction: Arc<SetOnce<()>>,
}

impl Quota {
    pub fn new(limit: usize) -> Self {
        Self(Arc::new(Mutex::new(Places {
            limit,
            holdings: Holdings::default(),
            evictions: HashMap::new(),
            last_number: 0,
        })))
    }

    pub fn limit(&self) -> usize {
        lock(&self.0).limit
    }

    /// A lower limit evicts nobody.
    pub fn set_limit(&self, limit: usize) {
        lock(&self.0).limit = limit;
    }

    pub fn taken(&self) -> usize {
        lock(&self.0).holdings.count(Branch::ALL)
    }

    pub fn taken_by_key(&self, owner: Owner) -> usize {
        lock(&self.0).holdings.count(Branch::key(owner))
    }

    /// For work that is worth more the longer it has run. At the limit, or at `key_limit` for the
    /// owner's key, it evicts the newest of whoever holds most. `None` if that is the owner itself.
    pub fn claim(&self, owner: Owner, key_limit: usize) -> Option<Share> {
        let mut places = lock(&self.0);
        let limits = [(Branch::key(owner), key_limit), (Branch::ALL, places.limit)];
        let is_full = |&(branch, limit): &_| places.holdings.count(branch) >= limit;
        if let Some((full, _)) = limits.into_iter().find(is_full) {
            let donor = Some(places.holdings.donor(full, owner)).filter(|&donor| donor != owner)?;
            let newest = places.holdings.of(Branch::device(donor)).next_back()?;
            places.evict(newest);
        }
        Some(self.add(&mut places, owner))
    }

    /// For work that is soon done unless its peer stalls. At the limit it evicts the oldest of whoever
    /// holds most, so that those who stall cannot keep anybody out.
    pub fn displace(&self, owner: Owner) -> Share {
        let mut places = lock(&self.0);
        if places.holdings.count(Branch::ALL) >= places.limit {
            let donor = places.holdings.largest(Branch::ALL);
            let oldest = places.holdings.of(Branch::device(donor)).next();
            oldest.into_iter().for_each(|place| places.evict(place));
        }
        self.add(&mut places, owner)
    }

    /// Evicts everything of the owner's process.
    pub fn evict_process(&self, owner: Owner) {
        let mut places = lock(&self.0);
        let all: Vec<_> = places.holdings.of(Branch::process(owner)).collect();
        all.into_iter().for_each(|place| places.evict(place));
    }

    fn add(&self, places: &mut Places, owner: Owner) -> Share {
        places.last_number += 1;
        let (number, eviction) = (places.last_number, Arc::new(SetOnce::new()));
        places.holdings.insert(owner, number);
        places.evictions.insert(number, eviction.clone());
        Share {
            quota: self.clone(),
            owner,
            number,
            eviction,
        }
    }
}

impl Places {
    fn evict(&mut self, (owner, number): (Owner, u64)) {
        self.holdings.remove(owner, number);
        if let Some(eviction) = self.evictions.remove(&number) {
            eviction.set(()).ok();
        }
    }
}

impl Share {
    /// Completes once the place has gone to another.
    pub async fn evicted(&self) {
        self.eviction.wait().await;
    }

    /// Does `work` for as long as the place is ours.
    pub async fn hold<T>(&self, work: impl Future<Output = T>) -> std::io::Result<T> {
        tokio::select! {
            biased;
            done = work => Ok(done),
            () = self.evicted() => Err(std::io::Error::other("its place went to one who held fewer")),
        }
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        lock(&self.quota.0).evict((self.owner, self.number));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fair::Device;

    fn evicted(shares: &[Share]) -> Vec<usize> {
        let is_evicted = |&index: &usize| shares[index].eviction.initialized();
        (0..shares.len()).filter(is_evicted).collect()
    }

    #[test]
    fn a_newcomer_takes_the_newest_of_whoever_holds_most_up_to_an_equal_share() {
        let (quota, [greedy, modest]) = (Quota::new(6), [1, 2].map(|n| Owner::local(Device(n))));
        let claim_all = |owner| Vec::from_iter(std::iter::from_fn(|| quota.claim(owner, 99)));
        let (first, second) = (claim_all(greedy), claim_all(modest));
        assert_eq!((first.len(), second.len()), (6, 3));
        assert_eq!((evicted(&first), evicted(&second)), (vec![3, 4, 5], vec![]));
        drop((first, second));
        assert_eq!(quota.taken(), 0);
    }

    #[test]
    fn a_key_at_its_own_limit_takes_nothing_from_another() {
        let (quota, north) = (Quota::new(100), Owner::client("north", 1));
        let others: Vec<_> = (0..50)
            .flat_map(|_| quota.claim(Owner::client("south", 1), 99))
            .collect();
        let own: Vec<_> = (0..9).flat_map(|_| quota.claim(north, 4)).collect();
        assert!(quota.claim(north.device(Device(7)), 4).is_some());
        assert_eq!(
            (own.len(), evicted(&own), evicted(&others)),
            (4, vec![3], vec![])
        );
    }

    #[test]
    fn stalled_peers_displace_only_their_own_networks_oldest() {
        let quota = Quota::new(4);
        let from = |ip: [u8; 4]| quota.displace(Owner::stranger(ip.into()));
        let client = [from([192, 0, 2, 1])];
        let stalled: Vec<_> = (0..6).map(|_| from([198, 51, 100, 1])).collect();
        assert_eq!(
            (evicted(&client), evicted(&stalled)),
            (vec![], vec![0, 1, 2])
        );
    }
}
