//! The set of unsent offsets, searched by rank.
//!
//! A slow path pulls from the middle and leaves a piece behind for faster ones, so there can be
//! thousands of pieces. They form a ring in one vector. Each path keeps a finger where it last
//! pulled, and since a path moves through the stream steadily, its next pull is a step away.

use std::ops::Range;

use crate::MAX_PATHS;

/// The link to the piece that ends at the last byte written, which closes the ring.
const TAIL: u32 = u32::MAX;

/// Past this many pieces a pull starts where a piece starts, which bounds the memory.
const MAX_PIECES: usize = 1 << 14;

#[derive(Clone, Copy, Debug)]
struct Piece {
    start: u64,
    end: u64,
    previous: u32,
    next: u32,
}

impl Piece {
    #[inline]
    fn len(&self) -> u64 {
        self.end - self.start
    }
}

/// A piece and the rank of its first byte.
#[derive(Clone, Copy, Debug)]
struct Finger {
    link: u32,
    rank: u64,
}

/// Which bytes to take.
pub(super) struct Cut {
    /// Must be below the number of unsent bytes, or zero.
    pub rank: u64,
    pub alignment: u64,
    pub max: u64,
    pub window_end: u64,
}

#[derive(Debug)]
pub(super) struct Unsent {
    /// Only this piece can be empty.
    tail: Piece,
    pieces: Vec<Piece>,
    /// The first unused slot of `pieces`; the others follow through `next`.
    vacant: Option<u32>,
    len: u64,
    fingers: [Finger; MAX_PATHS],
}

impl Default for Unsent {
    fn default() -> Self {
        Self {
            tail: Piece {
                start: 0,
                end: 0,
                previous: TAIL,
                next: TAIL,
            },
            pieces: Vec::new(),
            vacant: None,
            len: 0,
            fingers: [Finger {
                link: TAIL,
                rank: 0,
            }; MAX_PATHS],
        }
    }
}

impl Unsent {
    #[inline]
    pub fn len(&self) -> u64 {
        self.len
    }

    #[inline]
    pub fn first(&self) -> u64 {
        self.piece(self.tail.next).start
    }

    #[inline]
    pub fn sent_end(&self) -> u64 {
        self.tail.start
    }

    #[inline]
    pub fn push(&mut self, bytes: u64) {
        self.tail.end += bytes;
        self.len += bytes;
    }

    /// Removes consecutive offsets, searching from the given finger.
    #[inline]
    pub fn take(&mut self, finger: usize, cut: Cut) -> Option<Range<u64>> {
        let mut at = self.locate(self.fingers[finger], cut.rank);
        self.fingers[finger] = at;
        let piece = *self.piece(at.link);

        let mut before = cut.rank - at.rank;
        if before > 0 {
            let full = self.vacant.is_none() && self.pieces.len() == MAX_PIECES;
            before -= if full {
                before
            } else {
                before % cut.alignment.max(1)
            };
        }
        let start = piece.start + before;
        let end = piece
            .end
            .min(start.saturating_add(cut.max))
            .min(cut.window_end);
        if start >= end {
            return None;
        }

        if before > 0 {
            self.split(at.link, before);
            at.rank += before;
        }
        self.piece_mut(at.link).start = end;
        self.len -= end - start;
        for finger in &mut self.fingers {
            finger.rank -= if finger.rank > at.rank {
                end - start
            } else {
                0
            };
        }
        if end == piece.end && at.link != TAIL {
            self.remove(at.link);
        }
        Some(start..end)
    }

    /// Calls `visit` with each part of `range` that is no longer in the set, in order.
    #[inline]
    pub fn for_each_sent(&self, range: Range<u64>, mut visit: impl FnMut(Range<u64>)) {
        let (mut from, mut link) = (range.start, self.tail.next);
        while from < range.end {
            let piece = self.piece(link);
            if from < piece.start {
                visit(from..piece.start.min(range.end));
            }
            if link == TAIL {
                break;
            }
            (from, link) = (from.max(piece.end), piece.next);
        }
    }

    /// The offset of the byte with `rank`, which must be in the set.
    #[inline]
    pub fn offset_of(&self, finger: usize, rank: u64) -> u64 {
        let at = self.locate(self.fingers[finger], rank);
        self.piece(at.link).start + (rank - at.rank)
    }

    /// How many offsets of the set lie below `offset`.
    #[inline]
    pub fn rank_of(&self, finger: usize, offset: u64) -> u64 {
        if offset >= self.tail.start {
            return self.len - self.tail.end.saturating_sub(offset);
        }
        let mut at = self.fingers[finger];
        while at.rank > 0 && offset < self.piece(at.link).start {
            at.link = self.piece(at.link).previous;
            at.rank -= self.piece(at.link).len();
        }
        loop {
            let piece = self.piece(at.link);
            if offset <= piece.end {
                return at.rank + offset.saturating_sub(piece.start);
            }
            (at.link, at.rank) = (piece.next, at.rank + piece.len());
        }
    }

    /// The piece that holds `rank`, reached from the nearest of the head, the tail and `hint`.
    #[inline]
    fn locate(&self, hint: Finger, rank: u64) -> Finger {
        let head = Finger {
            link: self.tail.next,
            rank: 0,
        };
        let tail = Finger {
            link: TAIL,
            rank: self.len - self.tail.len(),
        };
        if rank >= tail.rank {
            return tail;
        }
        let end = if rank <= tail.rank - rank { head } else { tail };
        let mut at = if hint.rank.abs_diff(rank) < end.rank.abs_diff(rank) {
            hint
        } else {
            end
        };
        while rank < at.rank {
            at.link = self.piece(at.link).previous;
            at.rank -= self.piece(at.link).len();
        }
        loop {
            let piece = self.piece(at.link);
            if rank < at.rank + piece.len() {
                return at;
            }
            at = Finger {
                link: piece.next,
                rank: at.rank + piece.len(),
            };
        }
    }

    /// Makes the first `len` bytes of a piece a piece of their own.
    fn split(&mut self, link: u32, len: u64) {
        let Piece {
            start, previous, ..
        } = *self.piece(link);
        let front = Piece {
            start,
            end: start + len,
            previous,
            next: link,
        };
        let slot = if let Some(slot) = self.vacant {
            let unused = std::mem::replace(self.piece_mut(slot), front);
            self.vacant = Some(unused.next).filter(|&next| next != TAIL);
            slot
        } else {
            self.pieces.push(front);
            self.pieces.len() as u32 - 1
        };
        self.piece_mut(previous).next = slot;
        let rest = self.piece_mut(link);
        (rest.start, rest.previous) = (front.end, slot);
        for finger in self.fingers.iter_mut().filter(|finger| finger.link == link) {
            finger.rank += len;
        }
    }

    fn remove(&mut self, link: u32) {
        let Piece { previous, next, .. } = *self.piece(link);
        self.piece_mut(previous).next = next;
        self.piece_mut(next).previous = previous;
        self.piece_mut(link).next = self.vacant.unwrap_or(TAIL);
        self.vacant = Some(link);
        for finger in self.fingers.iter_mut().filter(|finger| finger.link == link) {
            finger.link = next;
        }
    }

    #[inline]
    fn piece(&self, link: u32) -> &Piece {
        self.pieces.get(link as usize).unwrap_or(&self.tail)
    }

    #[inline]
    fn piece_mut(&mut self, link: u32) -> &mut Piece {
        self.pieces.get_mut(link as usize).unwrap_or(&mut self.tail)
    }
}
