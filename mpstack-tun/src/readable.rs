//! Waiting for a descriptor on a tokio runtime.

use std::io;
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, OwnedFd};
use std::task::{Context, Poll, ready};

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::sys;

/// A non-blocking device, socket or timer that a task can wait to read.
///
/// Nothing here waits to write: what the kernel cannot take at once is dropped, as by a full queue.
#[derive(Debug)]
pub struct Readable<T> {
    registration: Option<AsyncFd<OwnedFd>>,
    /// The registration's descriptor while there is none. A busy process may get no new one.
    unregistered: Option<OwnedFd>,
    source: T,
}

impl<T: AsFd> Readable<T> {
    /// Registers `source` with the current runtime.
    pub fn new(source: T) -> io::Result<Self> {
        let unregistered = Some(source.as_fd().try_clone_to_owned()?);
        let mut readable = Self {
            registration: None,
            unregistered,
            source,
        };
        readable.watch()?;
        Ok(readable)
    }

    /// Stops arrivals from waking anything, even the runtime's thread, until [`watch`](Self::watch).
    pub fn unwatch(&mut self) {
        if let Some(registration) = self.registration.take() {
            self.unregistered = Some(registration.into_inner());
        }
    }

    /// Undoes [`unwatch`](Self::unwatch).
    pub fn watch(&mut self) -> io::Result<()> {
        if let Some(descriptor) = self.unregistered.take() {
            self.registration = Some(sys::register(descriptor, Interest::READABLE)?);
        }
        Ok(())
    }

    /// Whether an arrival wakes the task that last polled.
    pub fn is_watched(&self) -> bool {
        self.registration.is_some()
    }

    /// Calls `read` unless it is known that it would block.
    pub fn poll_read<R>(
        &mut self,
        cx: &mut Context<'_>,
        mut read: impl FnMut(&mut T) -> io::Result<R>,
    ) -> Poll<io::Result<R>> {
        while let Some(registration) = &self.registration {
            let mut ready = ready!(registration.poll_read_ready(cx))?;
            if let Ok(result) = ready.try_io(|_| read(&mut self.source)) {
                return Poll::Ready(result);
            }
        }
        match read(&mut self.source) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Poll::Pending,
            result => Poll::Ready(result),
        }
    }

    /// Like [`poll_read`](Self::poll_read), for a source that is watched and shared.
    pub fn poll_read_shared<R>(
        &self,
        cx: &mut Context<'_>,
        mut read: impl FnMut(&T) -> io::Result<R>,
    ) -> Poll<io::Result<R>> {
        while let Some(registration) = &self.registration {
            let mut ready = ready!(registration.poll_read_ready(cx))?;
            if let Ok(result) = ready.try_io(|_| read(&self.source)) {
                return Poll::Ready(result);
            }
        }
        Poll::Pending
    }

    /// Is ready if something has arrived since it was last ready, whether or not that was read.
    pub fn poll_event(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Some(registration) = &self.registration else {
            return Poll::Pending;
        };
        registration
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

impl<T> DerefMut for Readable<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.source
    }
}
