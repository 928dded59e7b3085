//! Accepting connections.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::{Arc, Mutex, Weak};
use std::task::{Context, Poll, Waker};
use std::{fmt, io};

use mpstack_core::ConnectionId;
use tokio::sync::Notify;

use crate::site::Chore;
use crate::worker::{Worker, Workers};
use crate::{Stack, Stream, lock, shut_down};

/// Connections that may wait to be accepted. Later ones are reset.
const BACKLOG: usize = 16_384;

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
    stack: Stack,
    listening: Listening,
}

/// A listener's hold on the workers.
pub(crate) struct Listening {
    pub public: SocketAddr,
    /// Where the workers listen.
    pub inner: Vec<SocketAddr>,
    pub queue: Arc<AcceptQueue>,
    pub workers: Workers,
}

impl Listener {
    pub(crate) fn new(stack: Stack, listening: Listening) -> Self {
        Self { stack, listening }
    }

    /// Returns the next connection and its peer's address. Cancel-safe; several tasks may wait.
    pub async fn accept(&self) -> io::Result<(Stream, SocketAddr)> {
        loop {
            let mut arrival = pin!(self.listening.queue.arrivals.notified());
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

    /// Takes [datagrams](crate::datagram) on the UDP port with the same address.
    ///
    /// # Errors
    ///
    /// `AddrInUse` if another socket has that port.
    pub async fn datagram_port(&self) -> io::Result<crate::datagram::Port> {
        let inner = self.listening.inner.iter().map(SocketAddr::ip).collect();
        crate::datagram::Port::open(self.stack.clone(), self.listening.public, inner).await
    }

    fn take(&self, waker: Option<&Waker>) -> Poll<io::Result<(Stream, SocketAddr)>> {
        let mut waiting = lock(&self.listening.queue.waiting);
        let Some((worker, id)) = waiting.connections.pop_front() else {
            if let Some(waker) = waker {
                waiting.poller = Some(waker.clone());
            }
            return if waiting.closed {
                Poll::Ready(Err(shut_down()))
            } else {
                Poll::Pending
            };
        };
        drop(waiting);
        let stream = Stream::new(
            self.stack.clone(),
            worker.upgrade().ok_or_else(shut_down)?,
            id,
        );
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

impl Listening {
    pub(crate) fn stop(&self) {
        for worker in self.workers.iter() {
            worker.update(|state, _| {
                self.inner
                    .iter()
                    .for_each(|&address| state.unlisten(address))
            });
        }
        self.queue.close();
        let unaccepted = std::mem::take(&mut lock(&self.queue.waiting).connections);
        for (worker, id) in unaccepted {
            if let Some(worker) = worker.upgrade() {
                worker.update(|state, now| state.discard(now, id));
            }
        }
    }
}

/// Where workers leave connections for a listener.
#[derive(Default)]
pub(crate) struct AcceptQueue {
    waiting: Mutex<Waiting>,
    arrivals: Notify,
}

#[derive(Default)]
struct Waiting {
    connections: VecDeque<(Weak<Worker>, ConnectionId)>,
    poller: Option<Waker>,
    closed: bool,
}

impl AcceptQueue {
    /// Returns `false` if the connection is not wanted.
    pub(crate) fn offer(&self, worker: Weak<Worker>, id: ConnectionId) -> bool {
        let mut waiting = lock(&self.waiting);
        if waiting.closed || waiting.connections.len() >= BACKLOG {
            return false;
        }
        waiting.connections.push_back((worker, id));
        waiting.poller.take().into_iter().for_each(Waker::wake);
        self.arrivals.notify_one();
        true
    }

    pub(crate) fn close(&self) {
        let mut waiting = lock(&self.waiting);
        waiting.closed = true;
        waiting.poller.take().into_iter().for_each(Waker::wake);
        self.arrivals.notify_waiters();
    }

    pub(crate) fn is_closed(&self) -> bool {
        lock(&self.waiting).closed
    }
}
