//! Out-of-order delay: how long a segment waits at the receiver for the bytes before it.

use std::{cmp::Reverse, collections::BinaryHeap, ops::Range, time::Duration};

use crate::stats::millis;

/// Buckets are 2% wide, from a microsecond to over an hour.
const BUCKET_RATIO: f64 = 1.02;
const BUCKETS: usize = 1120;

/// The distribution of a delay, in constant memory.
#[derive(Clone, Debug, PartialEq)]
pub struct Delays {
    buckets: Vec<u64>,
    count: u64,
    sum_ms: f64,
}

impl Default for Delays {
    fn default() -> Self {
        Self {
            buckets: vec![0; BUCKETS],
            count: 0,
            sum_ms: 0.0,
        }
    }
}

impl Delays {
    fn add(&mut self, delay: Duration) {
        let bucket = match delay.is_zero() {
            true => 0,
            false => (millis(delay) * 1e3).log(BUCKET_RATIO).round() as usize,
        };
        self.buckets[bucket.min(BUCKETS - 1)] += 1;
        self.count += 1;
        self.sum_ms += millis(delay);
    }

    /// Adds another run's delays.
    pub fn merge(&mut self, other: &Self) {
        self.buckets
            .iter_mut()
            .zip(&other.buckets)
            .for_each(|(a, b)| *a += b);
        self.count += other.count;
        self.sum_ms += other.sum_ms;
    }

    /// The mean over all segments, those that came in order included.
    pub fn mean_ms(&self) -> f64 {
        self.sum_ms / self.count.max(1) as f64
    }

    /// The delay that this fraction of the segments stay within, to 1%.
    pub fn quantile_ms(&self, fraction: f64) -> f64 {
        let mut seen = 0;
        let bucket = self.buckets.iter().position(|count| {
            seen += count;
            seen as f64 >= fraction * self.count as f64
        });
        match bucket {
            None | Some(0) => 0.0,
            Some(bucket) => BUCKET_RATIO.powi(bucket as i32) / 1e3,
        }
    }
}

/// Follows one stream as its receiver reassembles it.
pub(super) struct Reassembly {
    next: u64,
    /// Start, arrival and end of the segments that are early.
    early: BinaryHeap<Reverse<(u64, Duration, u64)>>,
}

impl Reassembly {
    pub fn starting_at(next: u64) -> Self {
        let early = BinaryHeap::new();
        Self { next, early }
    }

    /// Bytes that have arrived and wait for earlier ones.
    pub fn waiting_bytes(&self) -> u64 {
        let mut ranges: Vec<_> = self
            .early
            .iter()
            .map(|&Reverse((start, _, end))| (start, end))
            .collect();
        ranges.sort_unstable();
        let mut counted_to = self.next;
        let new_bytes = ranges.into_iter().map(|(start, end)| {
            let start = start.max(counted_to);
            counted_to = counted_to.max(end);
            end.saturating_sub(start)
        });
        new_bytes.sum()
    }

    pub fn on_segment(&mut self, now: Duration, range: Range<u64>, delays: &mut Delays) {
        self.early.push(Reverse((range.start, now, range.end)));
        while let Some(&Reverse((start, arrived_at, end))) = self.early.peek()
            && start <= self.next
        {
            self.early.pop();
            if end > self.next {
                self.next = end;
                delays.add(now - arrived_at);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn early_segments_wait_and_duplicates_do_not_count() {
        let (mut stream, mut delays) = (Reassembly::starting_at(0), Delays::default());
        for (ms, range) in [
            (0, 0..10),
            (10, 20..30),
            (20, 20..30),
            (30, 30..40),
            (50, 10..20),
            (60, 0..10),
        ] {
            stream.on_segment(Duration::from_millis(ms), range, &mut delays);
        }
        assert_eq!(delays.mean_ms(), (40.0 + 20.0) / 4.0);
        assert_eq!(delays.quantile_ms(0.5), 0.0);
        assert!((delays.quantile_ms(0.99) - 40.0).abs() < 0.4);
    }
}
