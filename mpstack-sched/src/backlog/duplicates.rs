//! The ranges that one path is to send a second time.

use std::collections::VecDeque;
use std::ops::Range;

/// Bounds a scheduler's memory. A request past it is dropped, which costs only a copy.
const MAX_RANGES: usize = 64;

#[derive(Debug, Default)]
pub(super) struct Duplicates {
    ranges: VecDeque<Range<u64>>,
    bytes: u64,
}

impl Duplicates {
    #[inline]
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn clear(&mut self) {
        self.ranges.clear();
        self.bytes = 0;
    }

    pub fn push(&mut self, range: Range<u64>) {
        let (len, full) = (range.end - range.start, self.ranges.len() == MAX_RANGES);
        match self.ranges.back_mut() {
            Some(last) if last.end == range.start => last.end = range.end,
            _ if full => return,
            _ => self.ranges.push_back(range),
        }
        self.bytes += len;
    }

    /// The oldest request that is still unacknowledged, cut to the limits.
    #[inline]
    pub fn take(&mut self, max: u64, acked: u64, window_end: u64) -> Option<Range<u64>> {
        loop {
            let first = self.ranges.front_mut()?;
            let start = acked.clamp(first.start, first.end);
            let end = first
                .end
                .min(start.saturating_add(max))
                .min(window_end)
                .max(start);
            self.bytes -= end - first.start;
            first.start = end;
            let finished = first.is_empty();
            if finished {
                self.ranges.pop_front();
            }
            if start < end {
                return Some(start..end);
            }
            if !finished {
                return None;
            }
        }
    }
}
