//! The buffers that the TUN device is read into. The endpoint may keep one that holds a whole burst.

use std::collections::VecDeque;
use std::mem;
use std::ops::Range;

use bytes::{Bytes, BytesMut};
use mpstack_tun::Queue;

/// Enough for what a gigabit stream holds back for its order and its reader.
const MAX_LENT: usize = 48;

pub(super) struct Buffers {
    /// For the next read.
    pub current: BytesMut,
    /// Those that the endpoint kept, oldest first, to be used again once it has let go of them.
    lent: VecDeque<Bytes>,
}

impl Buffers {
    pub fn new() -> Self {
        Self {
            current: BytesMut::zeroed(Queue::BUFFER_SIZE),
            lent: VecDeque::new(),
        }
    }

    /// Offers a part of the current buffer to `borrower`.
    pub fn lend(&mut self, range: Range<usize>, borrower: impl FnOnce(&Bytes)) {
        let buffer = mem::take(&mut self.current).freeze();
        borrower(&buffer.slice(range));
        self.lent.push_back(buffer);
        // The newest is the likeliest to be in the cache.
        let free = self.lent.iter().rposition(Bytes::is_unique);
        self.current = match free.and_then(|index| self.lent.remove(index)) {
            Some(buffer) => buffer.into(),
            None => BytesMut::zeroed(Queue::BUFFER_SIZE),
        };
        if self.lent.len() > MAX_LENT {
            self.lent.pop_front();
        }
    }
}
