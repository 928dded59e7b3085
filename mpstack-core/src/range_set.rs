//! A set of sequence ranges, for scoreboards and reassembly.

use std::collections::VecDeque;
use std::ops::{Range, Sub};

/// Disjoint, non-adjacent ranges in ascending order. Changes near either end take constant time.
#[derive(Debug)]
pub(crate) struct RangeSet<T> {
    ranges: VecDeque<Range<T>>,
    total: u64,
}

impl<T> Default for RangeSet<T> {
    fn default() -> Self {
        Self {
            ranges: VecDeque::new(),
            total: 0,
        }
    }
}

impl<T: Copy + Ord + Sub<Output = u64>> RangeSet<T> {
    pub fn is_empty(&self) -> bool {
        self.ranges.is_empty()
    }

    /// The number of separate ranges.
    pub fn count(&self) -> usize {
        self.ranges.len()
    }

    /// The summed length of all ranges.
    pub fn total(&self) -> u64 {
        self.total
    }

    pub fn first(&self) -> Option<Range<T>> {
        self.ranges.front().cloned()
    }

    pub fn last(&self) -> Option<Range<T>> {
        self.ranges.back().cloned()
    }

    pub fn clear(&mut self) {
        *self = Self::default();
    }

    /// The index of the first range that ends after `point`.
    fn index_after(&self, point: T) -> usize {
        match self.ranges.back() {
            Some(last) if last.end <= point => self.ranges.len(),
            Some(last) if last.start <= point => self.ranges.len() - 1,
            _ => self.ranges.partition_point(|range| range.end <= point),
        }
    }

    pub fn containing(&self, point: T) -> Option<Range<T>> {
        self.ranges
            .get(self.index_after(point))
            .filter(|range| range.start <= point)
            .cloned()
    }

    /// The lowest part of `within` that the set lacks.
    pub fn first_gap(&self, within: Range<T>) -> Option<Range<T>> {
        let mut index = self.index_after(within.start);
        let mut start = within.start;
        if let Some(covering) = self.ranges.get(index).filter(|range| range.start <= start) {
            start = covering.end;
            index += 1;
        }
        let end = self
            .ranges
            .get(index)
            .map_or(within.end, |next| next.start.min(within.end));
        (start < end).then_some(start..end)
    }

    /// Every part of `within` that the set lacks.
    pub fn gaps(&self, within: Range<T>) -> impl Iterator<Item = Range<T>> {
        let end = within.end;
        std::iter::successors(self.first_gap(within), move |gap| {
            self.first_gap(gap.end..end)
        })
    }

    /// Whether inserting `range` would raise [`Self::count`].
    pub fn is_apart(&self, range: &Range<T>) -> bool {
        let index = self.ranges.partition_point(|held| held.end < range.start);
        self.ranges
            .get(index)
            .is_none_or(|held| held.start > range.end)
    }

    pub fn insert(&mut self, range: Range<T>) {
        if range.start >= range.end {
            return;
        }
        let mut first = self.index_after(range.start);
        if first > 0 && self.ranges[first - 1].end == range.start {
            first -= 1;
        }
        let mut merged = range;
        let mut last = first;
        while let Some(held) = self
            .ranges
            .get(last)
            .filter(|held| held.start <= merged.end)
        {
            self.total -= held.end - held.start;
            merged = merged.start.min(held.start)..merged.end.max(held.end);
            last += 1;
        }
        self.total += merged.end - merged.start;
        if last == first {
            self.ranges.insert(first, merged);
        } else {
            self.ranges[first] = merged;
            if last > first + 1 {
                self.ranges.drain(first + 1..last);
            }
        }
    }

    pub fn remove(&mut self, range: Range<T>) {
        if range.start >= range.end {
            return;
        }
        let mut index = self.index_after(range.start);
        while let Some(held) = self
            .ranges
            .get(index)
            .filter(|held| held.start < range.end)
            .cloned()
        {
            self.total -= held.end.min(range.end) - held.start.max(range.start);
            match (held.start < range.start, range.end < held.end) {
                (true, true) => {
                    self.ranges[index].end = range.start;
                    self.ranges.insert(index + 1, range.end..held.end);
                    return;
                }
                (true, false) => {
                    self.ranges[index].end = range.start;
                    index += 1;
                }
                (false, true) => {
                    self.ranges[index].start = range.end;
                    return;
                }
                (false, false) => drop(self.ranges.remove(index)),
            }
        }
    }

    pub fn remove_below(&mut self, point: T) {
        if let Some(first) = self.first() {
            self.remove(first.start..point);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #[test]
        fn matches_a_bitmap(operations in prop::collection::vec((any::<bool>(), 0..100u64, 0..20u64), 0..80)) {
            let mut set = RangeSet::default();
            let mut model = [false; 120];
            for (insert, start, length) in operations {
                let range = start..start + length;
                let (count, apart) = (set.count(), set.is_apart(&range));
                if insert { set.insert(range.clone()) } else { set.remove(range.clone()) }
                if insert && length > 0 {
                    prop_assert_eq!(apart, set.count() > count);
                }
                model[range.start as usize..range.end as usize].fill(insert);

                let missing: Vec<u64> = set.gaps(7..113).flatten().collect();
                prop_assert_eq!(missing, (7..113).filter(|&at| !model[at as usize]).collect::<Vec<_>>());
                prop_assert_eq!(set.total() as usize, model.iter().filter(|&&held| held).count());
                let runs = model.chunk_by(|a, b| a == b).filter(|run| run[0]).count();
                prop_assert_eq!(set.count(), runs);
            }
        }
    }
}
