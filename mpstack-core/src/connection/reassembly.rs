//! Putting the incoming stream back in order.
//!
//! Each byte is copied straight to its final place in a page. Memory therefore depends on the window
//! alone, however small or scattered the segments are. Only whole bursts may stay in the buffers
//! that they came in. A slow stream's pages grow as they fill, since most would stay nearly empty.

use std::cell::RefCell;
use std::collections::VecDeque;

use bytes::{Buf, Bytes, BytesMut};

use crate::range_set::RangeSet;

/// Holds the largest burst.
const PAGE: u64 = 64 << 10;
/// A stream that needs more than so many pages gets whole ones.
const FAST_PAGES: u64 = 4;
/// Data that would open more holes than this is refused.
const MAX_HOLES: usize = 16_384;
/// A burst is kept only from this size, and only so many are, since the pages around them add to them.
const MIN_KEPT: usize = 32 << 10;
const MAX_KEPT: usize = 64;
/// Enough for a batch of packets and what the application still holds of the last.
const MAX_SPENT: usize = 32;

thread_local! {
    /// Pages that were handed out, to be used again once the application has let go of them. The
    /// allocator would return them to the system and fault them in again. They belong to no
    /// connection, so that an idle one holds none.
    static SPENT: RefCell<VecDeque<BytesMut>> = RefCell::default();
}

fn new_page() -> BytesMut {
    let reuse = |spent: &RefCell<VecDeque<BytesMut>>| {
        let mut spent = spent.borrow_mut();
        // The newest is the likeliest to be in the cache.
        let free = spent
            .iter_mut()
            .rposition(|page| page.try_reclaim(PAGE as usize))?;
        spent.remove(free)
    };
    SPENT
        .try_with(reuse)
        .ok()
        .flatten()
        .unwrap_or_else(|| BytesMut::with_capacity(PAGE as usize))
}

/// Makes room for `length` bytes, and for a quarter more up to `most`. `reserve` would also keep
/// the room of what was handed out.
fn grow(page: &mut BytesMut, length: usize, most: usize) {
    if page.capacity() < length {
        let mut larger = BytesMut::with_capacity(length.max(page.len() / 4 * 5).min(most));
        larger.extend_from_slice(page);
        *page = larger;
    }
}

fn retire_page(page: BytesMut) {
    let keep = |spent: &RefCell<VecDeque<BytesMut>>| {
        let mut spent = spent.borrow_mut();
        if spent.len() == MAX_SPENT {
            spent.pop_front();
        }
        spent.push_back(page);
    };
    SPENT.try_with(keep).ok();
}

#[derive(Debug, Default)]
pub(super) struct Reassembly {
    /// The first holds the bytes from `read` to the end of its page. None is allocated before its use.
    pages: VecDeque<Option<BytesMut>>,
    /// The bursts that were not copied, by their offsets. The pages have gaps or zeros there.
    kept: VecDeque<(u64, Bytes)>,
    /// Where the first page began.
    base: u64,
    read: u64,
    next: u64,
    ahead: RangeSet<u64>,
    is_fast: bool,
}

impl Reassembly {
    /// Says how much the stream needs to hold for its pace.
    pub fn expect(&mut self, bytes: u64) {
        self.is_fast = bytes > FAST_PAGES * PAGE;
    }

    /// The next byte that the application will get.
    pub fn read_offset(&self) -> u64 {
        self.read
    }

    /// The first byte that is missing.
    pub fn next(&self) -> u64 {
        self.next
    }

    pub fn readable(&self) -> u64 {
        self.next - self.read
    }

    /// The bytes from the next to be read to the highest that arrived.
    pub fn span(&self) -> u64 {
        self.ahead.last().map_or(self.next, |last| last.end) - self.read
    }

    /// Returns whether the data is now held. What came first is kept (RFC 8684 3.3.1). `buffer` is
    /// what it lies in, if that may be kept.
    pub fn insert(&mut self, offset: u64, data: &[u8], buffer: Option<&Bytes>) -> bool {
        let range = offset.max(self.next)..offset + data.len() as u64;
        if range.is_empty() {
            return true;
        }
        if range.start > self.next && self.ahead.count() >= MAX_HOLES && self.ahead.is_apart(&range)
        {
            return false;
        }
        let mut from = range.start;
        while let Some(gap) = self.ahead.first_gap(from..range.end) {
            let new = &data[(gap.start - offset) as usize..(gap.end - offset) as usize];
            match buffer.filter(|_| new.len() >= MIN_KEPT && self.kept.len() < MAX_KEPT) {
                Some(buffer) => {
                    let index = self.kept.partition_point(|&(start, _)| start < gap.start);
                    self.kept.insert(index, (gap.start, buffer.slice_ref(new)));
                }
                None => self.copy(gap.start, new),
            }
            from = gap.end;
        }
        if range.start > self.next {
            self.ahead.insert(range);
        } else {
            self.next = self
                .ahead
                .containing(range.end)
                .map_or(range.end, |joined| joined.end);
            self.ahead.remove_below(self.next);
        }
        true
    }

    fn copy(&mut self, mut offset: u64, mut data: &[u8]) {
        while !data.is_empty() {
            let index = (offset - self.base) / PAGE;
            let page_end = self.base + (index + 1) * PAGE;
            let page_start = (page_end - PAGE).max(self.read);
            let (piece, rest) = data.split_at(data.len().min((page_end - offset) as usize));
            if self.pages.len() <= index as usize {
                self.pages.resize(index as usize + 1, None);
            }
            let new = if self.is_fast {
                new_page
            } else {
                BytesMut::new
            };
            let page = self.pages[index as usize].get_or_insert_with(new);
            let position = (offset - page_start) as usize;
            grow(
                page,
                position + piece.len(),
                (page_end - page_start) as usize,
            );
            if page.len() < position {
                page.resize(position, 0);
            }
            let (inside, beyond) = piece.split_at(piece.len().min(page.len() - position));
            page[position..position + inside.len()].copy_from_slice(inside);
            page.extend_from_slice(beyond);
            offset += piece.len() as u64;
            data = rest;
        }
    }

    /// The bytes from `offset`, which has arrived, that lie together. Later ones may be missing.
    fn piece_at(&self, offset: u64) -> &[u8] {
        let mut kept = self.kept.iter();
        let end = match kept.find(|(start, burst)| offset < start + burst.len() as u64) {
            Some((start, burst)) if *start <= offset => return &burst[(offset - start) as usize..],
            Some(&(start, _)) => start,
            None => u64::MAX,
        };
        let index = (offset - self.base) / PAGE;
        let page_start = (self.base + index * PAGE).max(self.read);
        let page = self.pages[index as usize].as_deref().unwrap_or_default();
        let piece = &page[(offset - page_start) as usize..];
        &piece[..(end - offset).min(piece.len() as u64) as usize]
    }

    /// Copies as much of what is in order as fits, and returns how much that was.
    pub fn peek(&self, buffer: &mut [u8]) -> usize {
        let wanted = self.readable().min(buffer.len() as u64) as usize;
        let mut filled = 0;
        while filled < wanted {
            let piece = self.piece_at(self.read + filled as u64);
            let length = piece.len().min(wanted - filled);
            buffer[filled..filled + length].copy_from_slice(&piece[..length]);
            filled += length;
        }
        filled
    }

    /// Takes up to `limit` bytes that are in order.
    pub fn take(&mut self, limit: usize) -> Bytes {
        let wanted = self.readable().min(limit as u64) as usize;
        if wanted == 0 {
            return Bytes::new();
        }
        let length = self.piece_at(self.read).len().min(wanted);
        let taken = match (self.kept.front_mut(), self.pages.front_mut()) {
            (Some((start, burst)), _) if *start == self.read => {
                *start += length as u64;
                let taken = burst.split_to(length);
                self.kept.pop_front_if(|(_, burst)| burst.is_empty());
                self.skip(length as u64);
                taken
            }
            (_, Some(Some(page))) => {
                let taken = page.split_to(length).freeze();
                self.read += length as u64;
                taken
            }
            _ => unreachable!("a byte that has arrived is in a burst or a page"),
        };
        // An idle connection holds no page.
        if self.read == self.base + PAGE || self.span() == 0 {
            self.turn_page();
        }
        taken
    }

    /// Moves the pages past bytes that were never in them.
    fn skip(&mut self, length: u64) {
        let end = self.read + length;
        while end >= self.base + PAGE {
            self.read = self.base + PAGE;
            self.turn_page();
        }
        if let Some(Some(page)) = self.pages.front_mut() {
            page.advance(page.len().min((end - self.read) as usize));
        }
        self.read = end;
    }

    fn turn_page(&mut self) {
        self.pages
            .pop_front()
            .flatten()
            .into_iter()
            .filter(|_| self.is_fast)
            .for_each(retire_page);
        self.base = self.read;
    }

    pub fn shrink(&mut self) {
        self.pages.shrink_to_fit();
        self.kept.shrink_to_fit();
        if self.ahead.is_empty() {
            self.ahead.clear();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn a_page_is_used_again_but_only_after_the_application_lets_go() {
        let mut reassembly = Reassembly::default();
        reassembly.expect(u64::MAX);
        let mut pass = |value| {
            reassembly.insert(reassembly.next(), &[value; PAGE as usize], None);
            reassembly.take(usize::MAX)
        };
        let (first, second) = (pass(1), pass(2));
        assert!(first.iter().all(|&byte| byte == 1));
        let address = first.as_ptr();
        drop(first);
        // It would take the first page's place, had that been freed.
        let _other = std::hint::black_box(vec![1u8; PAGE as usize]);
        assert_eq!(pass(3).as_ptr(), address);
        assert!(second.iter().all(|&byte| byte == 2));
    }

    #[test]
    fn a_slow_stream_holds_little_more_than_its_bytes() {
        let mut reassembly = Reassembly::default();
        for segment in 1..200 {
            reassembly.insert(1400 * segment + 1400, &[1; 1400], None);
            reassembly.insert(1400 * segment - 1400, &[1; 1400], None);
            reassembly.take(1400);
            let room: usize = reassembly
                .pages
                .iter()
                .flatten()
                .map(BytesMut::capacity)
                .sum();
            assert!(room <= 6 * 1400, "{room}");
        }
    }

    #[test]
    fn a_burst_is_read_from_the_buffer_that_it_came_in() {
        let (mut reassembly, burst) = (Reassembly::default(), Bytes::from(vec![1; MIN_KEPT]));
        reassembly.insert(0, &burst, Some(&burst));
        assert_eq!(reassembly.take(usize::MAX).as_ptr(), burst.as_ptr());
    }

    proptest! {
        #[test]
        fn overlapping_pieces_in_any_order_read_back_whole(
            pieces in prop::collection::vec((0..200_000usize, 1..70_000usize, 0..50_000usize, any::<bool>()), 0..40),
        ) {
            let stream: Bytes = (0..270_000).map(|at| (at % 251) as u8).collect();
            let (mut reassembly, mut read) = (Reassembly::default(), Vec::new());
            for (start, length, take, is_shared) in pieces {
                reassembly.expect(u64::MAX * (take as u64 % 2));
                let (piece, buffer) = (&stream[start..start + length], is_shared.then_some(&stream));
                // Every second piece is the next, so that reading goes on among the others.
                let next = (reassembly.next() as usize).min(200_000);
                prop_assert!(reassembly.insert(start as u64, piece, buffer));
                prop_assert!(reassembly.insert(next as u64, &stream[next..][..length * (start % 2)], buffer));
                let mut peeked = vec![0; 200_000];
                let peeked_len = reassembly.peek(&mut peeked);
                prop_assert!(peeked[..peeked_len] == stream[read.len()..][..peeked_len]);
                read.extend_from_slice(&reassembly.take(take));
            }
            reassembly.insert(0, &stream, None);
            while reassembly.readable() > 0 {
                read.extend_from_slice(&reassembly.take(usize::MAX));
            }
            prop_assert!(read == stream);
            prop_assert!(reassembly.pages.is_empty() && reassembly.kept.is_empty());
        }
    }
}
