//! The accept queue between the workers and a listener.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, Weak};
use std::task::{Poll, Waker};

use mpstack_core::ConnectionId;
use tokio::sync::Notify;
use tokio::sync::futures::Notified;

use super::{Worker, Workers};
use crate::{lock, shut_down};

/// Connections that may wait to be accepted. Later ones are reset.
const BACKLOG: usize = 16_384;

/// A listener's registration with the workers.
pub(crate) struct Listening {
    pub public: SocketAddr,
    /// The private addresses that stand for `public`, at which the workers listen.
    pub inner: Vec<SocketAddr>,
    pub queue: Arc<AcceptQueue>,
    pub workers: Workers,
}

impl Listening {
    /// Refuses new connections, and resets those that were not accepted yet.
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
    pub(super) fn offer(&self, worker: Weak<Worker>, id: ConnectionId) -> bool {
        let mut waiting = lock(&self.waiting);
        if waiting.closed || waiting.connections.len() >= BACKLOG {
            return false;
        }
        waiting.connections.push_back((worker, id));
        waiting.poller.take().into_iter().for_each(Waker::wake);
        self.arrivals.notify_one();
        true
    }

    /// Takes the oldest connection. If there is none, `waker` is woken by the next.
    pub(crate) fn take(
        &self,
        waker: Option<&Waker>,
    ) -> Poll<io::Result<(Arc<Worker>, ConnectionId)>> {
        let mut waiting = lock(&self.waiting);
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
        Poll::Ready(Ok((worker.upgrade().ok_or_else(shut_down)?, id)))
    }

    /// Completes when a connection arrives or the queue closes. Several tasks may wait at once.
    pub(crate) fn arrival(&self) -> Notified<'_> {
        self.arrivals.notified()
    }

    pub(super) fn close(&self) {
        let mut waiting = lock(&self.waiting);
        waiting.closed = true;
        waiting.poller.take().into_iter().for_each(Waker::wake);
        self.arrivals.notify_waiters();
    }

    pub(crate) fn is_closed(&self) -> bool {
        lock(&self.waiting).closed
    }
}
