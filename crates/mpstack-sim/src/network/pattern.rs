//! The data that simulated applications write: known at every offset, and never copied.

use std::sync::LazyLock;

use bytes::Bytes;
use rand::{RngCore, SeedableRng};
use rand_chacha::ChaCha8Rng;

/// A prime, so that data misplaced by a wrapped counter or a buffer's size never looks right.
const PERIOD: usize = 4_194_301;

/// Two periods, so that a whole one starts at every offset.
static TABLE: LazyLock<Bytes> = LazyLock::new(|| {
    let mut table = vec![0; PERIOD];
    ChaCha8Rng::seed_from_u64(0).fill_bytes(&mut table);
    table.extend_from_within(..);
    table.into()
});

/// The content of one direction of one connection.
#[derive(Clone, Copy, Debug)]
pub(super) struct Pattern {
    shift: u64,
}

impl Pattern {
    pub fn new(stream: u64) -> Self {
        // Another prime, so that data delivered to the wrong stream does not look right either.
        let shift = stream * 104_729;
        Self { shift }
    }

    /// The bytes at `offset`: `max` of them, or about 4 MB if that is less.
    pub fn bytes(self, offset: u64, max: u64) -> Bytes {
        let start = self.start(offset);
        TABLE.slice(start..start + max.min(PERIOD as u64) as usize)
    }

    /// The offset of the first byte in `data` that is not what was written there.
    pub fn first_difference(self, mut offset: u64, data: &[u8]) -> Option<u64> {
        for chunk in data.chunks(PERIOD) {
            let expected = &TABLE[self.start(offset)..][..chunk.len()];
            if chunk != expected {
                let same = chunk.iter().zip(expected).take_while(|(a, b)| a == b);
                return Some(offset + same.count() as u64);
            }
            offset += chunk.len() as u64;
        }
        None
    }

    fn start(self, offset: u64) -> usize {
        ((self.shift + offset) % PERIOD as u64) as usize
    }
}
