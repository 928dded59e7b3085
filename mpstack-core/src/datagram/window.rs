//! Which numbers have been seen, in bounded memory.

use std::ops::Range;

use crate::range_set::RangeSet;

/// Once it has too many gaps it closes the oldest, whose numbers then count as seen.
pub(super) struct SeenNumbers {
    seen: RangeSet<u64>,
    max_ranges: usize,
    /// How many numbers count as seen and never were.
    given_up: u64,
}

impl SeenNumbers {
    pub fn new(max_ranges: usize) -> Self {
        Self {
            seen: RangeSet::default(),
            max_ranges,
            given_up: 0,
        }
    }

    pub fn contains(&self, number: u64) -> bool {
        self.seen.containing(number).is_some()
    }

    pub fn insert(&mut self, number: u64) {
        self.seen.insert(number..number + 1);
        while self.seen.count() > self.max_ranges
            && let Some(gap) = self.seen.first_gap(0..self.end())
        {
            self.given_up += gap.end - gap.start;
            self.seen.insert(gap);
        }
    }

    /// One past the highest.
    pub fn end(&self) -> u64 {
        self.seen.last().map_or(0, |last| last.end)
    }

    /// The numbers within `range` that are still awaited.
    pub fn gaps(&self, range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        self.seen.gaps(range)
    }

    /// How many numbers below `end` never came.
    pub fn missing(&self, end: u64) -> u64 {
        self.given_up
            + self
                .gaps(0..end)
                .map(|gap| gap.end - gap.start)
                .sum::<u64>()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_stays_seen_however_many_gaps_follow() {
        let mut window = SeenNumbers::new(8);
        (0..1000).for_each(|number| window.insert(2 * number + 1));
        assert!((0..1000).all(|number| window.contains(2 * number + 1)));
        assert!(window.contains(0) && !window.contains(1998));
        assert_eq!((window.seen.count(), window.missing(2000)), (8, 1000));
    }
}
