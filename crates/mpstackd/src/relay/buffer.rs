//! Read buffers, borrowed only while data moves so that an idle connection holds none.

use std::{
    mem,
    ops::{Deref, DerefMut},
    sync::{
        Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use bytes::Bytes;

/// The most that is moved in one step.
pub const CHUNK: usize = 256 * 1024;
/// A chunk and the tunnel's overhead for it.
const CAPACITY: usize = CHUNK + 4096;
/// Less than this is copied out, lest a few unacknowledged bytes pin a whole buffer.
const SMALL: usize = CHUNK / 8;
const MAX_SPARE: usize = 24;
/// The stack's limit on memory counts bytes, not the buffers that they pin. So once lent buffers
/// have this much unused room in all, data is copied out of those that are not nearly full.
const MAX_UNUSED: usize = 2 << 20;
const NEARLY_FULL: usize = CHUNK / 4 * 3;

/// Reuse spares each read the page faults of fresh memory.
static SPARE: Mutex<Vec<Box<[u8]>>> = Mutex::new(Vec::new());
static UNUSED: AtomicUsize = AtomicUsize::new(0);

/// Scratch space with arbitrary contents.
pub struct Buffer(Box<[u8]>);

impl Buffer {
    pub fn take() -> Self {
        let spare = SPARE.lock().ok().and_then(|mut spare| spare.pop());
        Self(spare.unwrap_or_else(|| vec![0; CAPACITY].into()))
    }

    /// Its first `len` bytes. The buffer becomes spare again when they are dropped.
    pub fn into_bytes(self, len: usize) -> Bytes {
        if len < SMALL || (len < NEARLY_FULL && UNUSED.load(Relaxed) > MAX_UNUSED) {
            return Bytes::copy_from_slice(&self[..len]);
        }
        UNUSED.fetch_add(CAPACITY - len, Relaxed);
        Bytes::from_owner(Lent { buffer: self, len })
    }
}

/// A buffer whose first `len` bytes wait in a stream.
struct Lent {
    buffer: Buffer,
    len: usize,
}

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        &self.buffer[..self.len]
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        UNUSED.fetch_sub(CAPACITY - self.len, Relaxed);
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Ok(mut spare) = SPARE.lock()
            && spare.len() < MAX_SPARE
        {
            spare.push(mem::take(&mut self.0));
        }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_reads_pin_a_bounded_number_of_buffers() {
        let lend = || {
            let buffer = Buffer::take();
            let start = buffer.as_ptr();
            let bytes = buffer.into_bytes(SMALL);
            (bytes.as_ptr() == start).then_some(bytes)
        };
        let pinned: Vec<_> = (0..1000).filter_map(|_| lend()).collect();
        let most = MAX_UNUSED / (CAPACITY - SMALL) + 1;
        assert!((1..=most).contains(&pinned.len()), "{}", pinned.len());
        drop(pinned);
        assert!(lend().is_some());
    }
}
