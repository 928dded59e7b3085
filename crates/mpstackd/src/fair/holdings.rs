//! Who holds what, and so who must give way.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    ops::RangeInclusive,
};

use super::Owner;

/// An owner's first so many levels. Depth 0 is everybody.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Branch {
    depth: usize,
    path: [u64; 3],
}

impl Branch {
    pub const ALL: Self = Self::of(Owner([0; 3]), 0);

    pub const fn key(owner: Owner) -> Self {
        Self::of(owner, 1)
    }

    pub const fn process(owner: Owner) -> Self {
        Self::of(owner, 2)
    }

    pub const fn device(owner: Owner) -> Self {
        Self::of(owner, 3)
    }

    const fn of(Owner([key, process, device]): Owner, depth: usize) -> Self {
        let path = match depth {
            0 => [0; 3],
            1 => [key, 0, 0],
            2 => [key, process, 0],
            _ => [key, process, device],
        };
        Self { depth, path }
    }

    fn owners(self) -> RangeInclusive<Owner> {
        let mut last = self.path;
        last[self.depth..].fill(u64::MAX);
        Owner(self.path)..=Owner(last)
    }
}

/// Each owner's items, in the order of `T`.
pub struct Holdings<T> {
    items: BTreeMap<Owner, BTreeSet<T>>,
    counts: HashMap<Branch, usize>,
    /// Each branch's children, by their counts.
    ranking: BTreeSet<(Branch, usize, Branch)>,
}

impl<T> Default for Holdings<T> {
    fn default() -> Self {
        Self {
            items: BTreeMap::new(),
            counts: HashMap::new(),
            ranking: BTreeSet::new(),
        }
    }
}

impl<T: Ord + Copy> Holdings<T> {
    pub fn count(&self, branch: Branch) -> usize {
        self.counts.get(&branch).copied().unwrap_or(0)
    }

    pub fn insert(&mut self, owner: Owner, item: T) {
        if self.items.entry(owner).or_default().insert(item) {
            self.recount(owner, |count| count + 1);
        }
    }

    pub fn remove(&mut self, owner: Owner, item: T) {
        let Some(items) = self.items.get_mut(&owner) else {
            return;
        };
        let was_held = items.remove(&item);
        if items.is_empty() {
            self.items.remove(&owner);
        }
        if was_held {
            self.recount(owner, |count| count - 1);
        }
    }

    pub fn of(&self, branch: Branch) -> impl DoubleEndedIterator<Item = (Owner, T)> {
        let owners = self.items.range(branch.owners());
        owners.flat_map(|(&owner, items)| items.iter().map(move |&item| (owner, item)))
    }

    /// Who in `full` must give an item up for `newcomer`, which belongs to `full` too. At each level
    /// that is whoever holds most, unless a transfer would only swap the two.
    pub fn donor(&self, full: Branch, newcomer: Owner) -> Owner {
        for depth in full.depth..3 {
            let own = self.count(Branch::of(newcomer, depth + 1));
            match self.largest_child(Branch::of(newcomer, depth)) {
                Some((count, rival)) if count > own + 1 => return self.largest(rival),
                _ => {}
            }
        }
        newcomer
    }

    /// The owner in `branch` that holds most at each level.
    pub fn largest(&self, mut branch: Branch) -> Owner {
        while let Some((_, child)) = self.largest_child(branch) {
            branch = child;
        }
        Owner(branch.path)
    }

    fn largest_child(&self, parent: Branch) -> Option<(usize, Branch)> {
        let children = (parent, 0, Branch::ALL)..(parent, usize::MAX, Branch::ALL);
        let &(_, count, child) = self.ranking.range(children).next_back()?;
        Some((count, child))
    }

    fn recount(&mut self, owner: Owner, change: fn(usize) -> usize) {
        for depth in 0..=3 {
            let branch = Branch::of(owner, depth);
            let before = self.counts.remove(&branch).unwrap_or(0);
            let after = change(before);
            self.counts.extend((after > 0).then_some((branch, after)));
            if let Some(parent) = depth.checked_sub(1).map(|up| Branch::of(owner, up)) {
                self.ranking.remove(&(parent, before, branch));
                (self.ranking).extend((after > 0).then_some((parent, after, branch)));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    use super::*;

    /// Whatever the order of arrival and however greedy, those who keep asking end with equal shares.
    #[test]
    fn shares_converge_at_every_level_and_nothing_is_left_behind() {
        const LIMIT: usize = 120;
        let owners = [[1, 1, 1], [1, 1, 2], [1, 1, 3], [1, 2, 1], [2, 1, 1]].map(Owner);
        for seed in 0..50 {
            let mut random = ChaCha8Rng::seed_from_u64(seed);
            let greed = owners.map(|_| random.random_range(1..40));
            let mut holdings = Holdings::default();
            let turns = (0..150).flat_map(|_| owners.into_iter().zip(greed));
            let asks = turns.flat_map(|(owner, greed)| std::iter::repeat_n(owner, greed));
            for (item, owner) in asks.enumerate() {
                if holdings.count(Branch::ALL) == LIMIT {
                    let donor = holdings.donor(Branch::ALL, owner);
                    let (donor, oldest) = holdings.of(Branch::device(donor)).next().unwrap();
                    holdings.remove(donor, oldest);
                }
                holdings.insert(owner, item);
            }
            let held = owners.map(|owner| holdings.count(Branch::device(owner)));
            assert_eq!(held, [10, 10, 10, 30, 60], "seed {seed}");

            let all: Vec<_> = holdings.of(Branch::ALL).collect();
            all.into_iter()
                .for_each(|(owner, item)| holdings.remove(owner, item));
            assert!(holdings.items.is_empty() && holdings.counts.is_empty());
            assert!(holdings.ranking.is_empty());
        }
    }
}
