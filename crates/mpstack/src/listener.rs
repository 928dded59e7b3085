//! Accepting connections.

use std::net::SocketAddr;
use std::pin::pin;
use std::task::{Context, Poll, Waker, ready};
use std::{fmt, io};

use crate::site::Chore;
use crate::worker::Listening;
use crate::{Stack, Stream};

/// Accepts Multipath TCP and plain TCP connections. Made by [`Stack::listen`].
///
/// Dropping it refuses new connections. Accepted ones live on, and can still gain subflows.
///
/// ```no_run
/// # async fn serve() -> std::io::Result<()> {
/// let stack = mpstack::Stack::builder().accept_only(true).build().await?;
/// let listener = stack.listen("[::]:7").await?;
/// loop {
///     let (mut reader, mut writer) = listener.accept().await?.0.into_split();
///     tokio::spawn(async move { tokio::io::copy(&mut reader, &mut writer).await });
/// }
/// # }
/// ```
pub struct Listener {
    pub(crate) stack: Stack,
    pub(crate) listening: Listening,
}

impl Listener {
    pub(crate) fn new(stack: Stack, listening: Listening) -> Self {
        Self { stack, listening }
    }

    /// Returns the next connection and its peer's address. Cancel-safe; several tasks may wait.
    pub async fn accept(&self) -> io::Result<(Stream, SocketAddr)> {
        loop {
            let mut arrival = pin!(self.listening.queue.arrival());
            arrival.as_mut().enable();
            if let Poll::Ready(result) = self.take(None) {
                return result;
            }
            arrival.await;
        }
    }

    /// Polls for the next connection. Only the task that polled last is woken.
    pub fn poll_accept(&self, cx: &mut Context<'_>) -> Poll<io::Result<(Stream, SocketAddr)>> {
        self.take(Some(cx.waker()))
    }

    /// The address that it listens on, with the port that was picked in place of 0.
    pub fn local_addr(&self) -> SocketAddr {
        self.listening.public
    }

    fn take(&self, waker: Option<&Waker>) -> Poll<io::Result<(Stream, SocketAddr)>> {
        let (worker, id) = ready!(self.listening.queue.take(waker))?;
        let stream = Stream::new(self.stack.clone(), worker, id);
        let peer = stream.peer_addr();
        Poll::Ready(Ok((stream, peer)))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.listening.stop();
        self.stack.assign(Chore::ReleasePorts);
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Listener")
            .field(&self.listening.public)
            .finish()
    }
}
