//! Read buffers, borrowed only while data moves so that an idle connection holds none.

use std::{
    mem,
    ops::{Deref, DerefMut},
    sync::Mutex,
};

use bytes::Bytes;

/// The most that is moved in one step.
pub const CHUNK: usize = 256 * 1024;
/// A chunk and the tunnel's overhead for it.
const CAPACITY: usize = CHUNK + 1024;
/// Less than this is copied out, lest a few unacknowledged bytes pin a whole buffer.
const SMALL: usize = CHUNK / 8;
const MAX_SPARE: usize = 24;

/// Reuse spares each read the page faults of fresh memory.
static SPARE: Mutex<Vec<Box<[u8]>>> = Mutex::new(Vec::new());

/// Scratch space with arbitrary contents.
pub struct Buffer(Box<[u8]>);

impl Buffer {
    pub fn take() -> Self {
        let spare = SPARE.lock().ok().and_then(|mut spare| spare.pop());
        Self(spare.unwrap_or_else(|| vec![0; CAPACITY].into()))
    }

    /// Its first `len` bytes. The buffer becomes spare again when they are dropped.
    pub fn into_bytes(self, len: usize) -> Bytes {
        if len < SMALL {
            return Bytes::copy_from_slice(&self[..len]);
        }
        let mut bytes = Bytes::from_owner(self);
        bytes.truncate(len);
        bytes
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

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}
