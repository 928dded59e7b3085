//! The application's bytes, stored once and found by stream offset.

use std::collections::VecDeque;
use std::ops::Range;

use bytes::Bytes;

/// Smaller writes are copied together, which bounds the slices in a burst.
const MIN_CHUNK: usize = 2048;

#[derive(Debug, Default)]
pub(crate) struct SendQueue {
    /// Each with the offset of its first byte.
    chunks: VecDeque<(u64, Bytes)>,
    /// The newest bytes, while more still fit behind them.
    tail: Vec<u8>,
    end: u64,
}

impl SendQueue {
    /// The number of bytes ever written.
    pub fn end(&self) -> u64 {
        self.end
    }

    fn tail_start(&self) -> u64 {
        self.end - self.tail.len() as u64
    }

    /// The number of bytes held.
    pub fn held(&self) -> u64 {
        self.end
            - self
                .chunks
                .front()
                .map_or(self.tail_start(), |(start, _)| *start)
    }

    fn seal_tail(&mut self) {
        if !self.tail.is_empty() {
            self.chunks
                .push_back((self.tail_start(), std::mem::take(&mut self.tail).into()));
        }
    }

    pub fn push_copy(&mut self, data: &[u8]) {
        let (fitting, rest) = data.split_at(data.len().min(self.tail.capacity() - self.tail.len()));
        self.tail.extend_from_slice(fitting);
        self.end += fitting.len() as u64;
        if !rest.is_empty() {
            self.seal_tail();
            self.tail.reserve_exact(rest.len().max(MIN_CHUNK));
            self.tail.extend_from_slice(rest);
            self.end += rest.len() as u64;
        }
    }

    pub fn push(&mut self, data: Bytes) {
        if data.len() < MIN_CHUNK {
            return self.push_copy(&data);
        }
        self.seal_tail();
        let start = self.end;
        self.end += data.len() as u64;
        self.chunks.push_back((start, data));
    }

    /// Borrows `range`, which must not have been freed.
    pub fn slices(&self, range: Range<u64>) -> impl Iterator<Item = &[u8]> {
        let first = self
            .chunks
            .partition_point(|(start, _)| *start <= range.start)
            .saturating_sub(1);
        let Range {
            start: from,
            end: to,
        } = range;
        let chunks = self
            .chunks
            .range(first..)
            .map(|(start, chunk)| (*start, &chunk[..]));
        chunks
            .chain([(self.tail_start(), &self.tail[..])])
            .take_while(move |(start, _)| *start < to)
            .map(move |(start, chunk)| {
                let within =
                    |offset: u64| offset.saturating_sub(start).min(chunk.len() as u64) as usize;
                &chunk[within(from)..within(to)]
            })
            .filter(|slice| !slice.is_empty())
    }

    pub fn free_below(&mut self, offset: u64) {
        while self
            .chunks
            .pop_front_if(|(start, chunk)| *start + chunk.len() as u64 <= offset)
            .is_some()
        {}
        if offset >= self.end {
            self.tail = Vec::new();
        }
    }

    pub fn shrink(&mut self) {
        self.chunks.shrink_to_fit();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn large_writes_are_lent_not_copied() {
        let data = Bytes::from(vec![7; 10_000]);
        let mut queue = SendQueue::default();
        queue.push(data.clone());
        assert!(std::ptr::eq(
            queue.slices(100..5000).next().unwrap(),
            &data[100..5000]
        ));
    }

    proptest! {
        #[test]
        fn any_range_reads_back_in_few_slices(
            writes in prop::collection::vec((prop_oneof![1..4usize, 2040..2060usize, 1..9000usize], any::<bool>()), 1..150),
            start in any::<prop::sample::Index>(),
        ) {
            let (mut queue, mut model) = (SendQueue::default(), Vec::new());
            for (length, shared) in writes {
                let data: Vec<u8> = (model.len()..model.len() + length).map(|at| (at % 251) as u8).collect();
                model.extend_from_slice(&data);
                if shared { queue.push(data.into()) } else { queue.push_copy(&data) }
            }
            let start = start.index(model.len());
            let end = model.len().min(start + 65_535);
            queue.free_below(start as u64);
            let slices: Vec<&[u8]> = queue.slices(start as u64..end as u64).collect();
            prop_assert!(slices.len() < 70);
            prop_assert_eq!(slices.concat(), &model[start..end]);
        }
    }
}
