//! Socket options, statistics and events of a connection.

use std::sync::Arc;
use std::{fmt, io};

use mpstack_core::{ConnectionId, ConnectionStats, ObjectReport, PathEvent};
use mpstack_sched::SchedulerFactory;
use tokio::sync::broadcast;

use crate::worker::Worker;

/// Everything of a [`Stream`](crate::Stream) but its bytes.
///
/// A clone works while TLS or an HTTP library owns the stream. It does not keep the connection
/// open: once the stream is dropped, its methods fail with `NotConnected`.
#[derive(Clone)]
pub struct Control {
    pub(super) worker: Arc<Worker>,
    pub(super) id: ConnectionId,
}

/// Something that happened on a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// The peer has all of an object that was [declared](Control::declare_object).
    ObjectDelivered(ObjectReport),
    /// A subflow joined, went silent, recovered or closed.
    Path(PathEvent),
    /// The connection goes on as plain TCP, on one path.
    FellBack,
}

/// The [`Event`]s of one connection. A reader that is over 256 behind loses the oldest.
#[derive(Debug)]
pub struct Events(Option<broadcast::Receiver<Event>>);

impl Control {
    /// Says that the next `size` bytes form one object, such as a response or a video frame, so
    /// that the scheduler can plan for its last byte to arrive early.
    ///
    /// The object starts at the next byte to be written, or where the last declared one ends.
    /// Undeclared data counts as one object per write. A wrong size costs only time. Returns the
    /// `id` that its [`Event::ObjectDelivered`] will have.
    pub fn declare_object(&self, size: u64) -> io::Result<u64> {
        Ok(self.act(|stream| stream.declare_object(size))??)
    }

    /// Changes the scheduler of this connection.
    pub fn set_scheduler(&self, scheduler: impl Into<SchedulerFactory>) -> io::Result<()> {
        let scheduler = scheduler.into().build();
        self.worker.lock().local_queues.wanted |= scheduler.reads_local_queue();
        self.act(|stream| stream.set_scheduler(scheduler))
    }

    /// The state of the connection and of each subflow.
    pub fn stats(&self) -> io::Result<ConnectionStats> {
        let mut state = self.worker.lock();
        let mut stats = state.stream(self.worker.now(), self.id)?.stats();
        for subflow in &mut stats.subflows {
            (subflow.local, subflow.remote) = state.real_addresses(subflow.local, subflow.remote);
        }
        Ok(stats)
    }

    /// Resets the connection, and discards what was not yet delivered.
    pub fn abort(&self) {
        self.act(|stream| stream.abort()).ok();
    }

    /// Why the connection failed, if it has.
    pub fn error(&self) -> Option<io::Error> {
        self.worker.lock().error(self.worker.now(), self.id)
    }

    /// Waits until the connection is over: with an error as soon as it is reset or times out, and
    /// without one when both directions have ended or the stream is dropped.
    pub async fn closed(&self) -> io::Result<()> {
        let signal = self
            .worker
            .lock()
            .slot(self.id)
            .and_then(|slot| slot.closing());
        if let Some(mut signal) = signal {
            signal.changed().await.ok();
            if let Some(error) = *signal.borrow() {
                return Err(error.into());
            }
        }
        self.error().map_or(Ok(()), Err)
    }

    /// Like [`closed`](Self::closed), but never returns after a clean end. For use in `select!`.
    pub async fn failed(&self) -> io::Error {
        match self.closed().await {
            Err(error) => error,
            Ok(()) => std::future::pending().await,
        }
    }

    /// Subscribes to what happens from now on.
    pub fn events(&self) -> Events {
        Events(
            self.worker
                .lock()
                .slot(self.id)
                .and_then(|slot| slot.subscribe()),
        )
    }

    pub(super) fn act<T>(
        &self,
        action: impl FnOnce(&mut mpstack_core::Stream<'_>) -> T,
    ) -> io::Result<T> {
        self.worker
            .update(|state, now| Ok(action(&mut state.stream(now, self.id)?)))
    }
}

impl fmt::Debug for Control {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Control").field(&self.id).finish()
    }
}

impl Events {
    /// Returns the next event, or `None` once the connection is over. Cancel-safe.
    pub async fn next(&mut self) -> Option<Event> {
        loop {
            match self.0.as_mut()?.recv().await {
                Err(broadcast::error::RecvError::Lagged(_)) => {}
                received => return received.ok(),
            }
        }
    }
}
