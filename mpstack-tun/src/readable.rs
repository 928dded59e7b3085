//! Waiting for a descriptor on a tokio runtime.

use std::io;
use std::ops::Deref;
use std::os::fd::{AsFd, OwnedFd};
use std::task::{Context, Poll, ready};

use tokio::io::unix::AsyncFd;

use crate::sys;

/// A non-blocking device, socket or timer that a task can wait to read.
///
/// Nothing here waits to write: what the kernel cannot take at once is dropped, as by a full queue.
#[derive(Debug)]
pub struct Readable<T> {
    registration: AsyncFd<OwnedFd>,
    source: T,
}

impl<T: AsFd> Readable<T> {
    /// Registers `source` with the current runtime.
    pub fn new(source: T) -> io::Result<Self> {
        Ok(Self {
            registration: sys::register(source.as_fd().try_clone_to_owned()?)?,
            source,
        })
    }

    /// Calls `read` unless it is known that it would block.
    pub fn poll_read<R>(
        &mut self,
        cx: &mut Context<'_>,
        mut read: impl FnMut(&mut T) -> io::Result<R>,
    ) -> Poll<io::Result<R>> {
        loop {
            let mut ready = ready!(self.registration.poll_read_ready(cx))?;
            if let Ok(result) = ready.try_io(|_| read(&mut self.source)) {
                return Poll::Ready(result);
            }
        }
    }

    /// Is ready if something has arrived since it was last ready, whether or not that was read.
    pub fn poll_event(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.registration
            .poll_read_ready(cx)
            .map_ok(|mut ready| ready.clear_ready())
    }
}

impl<T> Deref for Readable<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.source
    }
}
