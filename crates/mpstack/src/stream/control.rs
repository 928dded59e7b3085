//! Socket options, statistics and events of a connection.

use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{fmt, io};

use mpstack_core::{ConnectionId, ConnectionStats, Group, Priority, Tenant};
use mpstack_sched::SchedulerFactory;

use super::Events;
use crate::worker::Worker;

/// The options, statistics and events of a [`Stream`](crate::Stream), without its data.
///
/// A clone works while TLS or an HTTP library owns the stream. It does not keep the connection
/// open: once the stream is dropped, it remembers only how the connection ended, and its other
/// methods fail with `NotConnected`.
///
/// ```
/// use mpstack::{Event, Stream};
/// use tokio::io::AsyncWriteExt;
///
/// async fn send_frame(stream: &mut Stream, frame: &[u8]) -> std::io::Result<()> {
///     let mut events = stream.control().events();
///     let id = stream.control().declare_object(frame.len() as u64)?;
///     stream.write_all(frame).await?;
///     while let Some(event) = events.next().await {
///         if let Event::ObjectDelivered(object) = event && object.id == id {
///             println!("delivered after {:?}", object.elapsed);
///             return Ok(());
///         }
///     }
///     stream.control().closed().await
/// }
/// ```
#[derive(Clone)]
pub struct Control {
    pub(super) worker: Arc<Worker>,
    pub(super) id: ConnectionId,
    /// Set when the stream is dropped, after which the worker knows nothing of it.
    outcome: Arc<OnceLock<io::Result<()>>>,
}

impl Control {
    pub(super) fn new(worker: Arc<Worker>, id: ConnectionId) -> Self {
        let outcome = Arc::default();
        Self {
            worker,
            id,
            outcome,
        }
    }

    /// Lets the connection finish by itself, and records the outcome for this handle's clones.
    pub(super) fn release(&self) {
        self.worker.update(|state, now| {
            if Arc::strong_count(&self.outcome) > 1 {
                let is_open = state.slot(self.id).is_some_and(|slot| !slot.closed);
                let error = state.error(now, self.id).or_else(|| {
                    let message = "the stream was dropped before its connection had ended";
                    is_open.then(|| io::Error::new(io::ErrorKind::NotConnected, message))
                });
                self.outcome.set(error.map_or(Ok(()), Err)).ok();
            }
            state.release(now, self.id);
        });
    }

    /// Says that the next `size` bytes form one object, such as a response or a video frame, so
    /// that the scheduler can plan for its last byte to arrive early.
    ///
    /// Objects that are declared before any of them is written follow each other. Declaring one
    /// while the last is partly written ends that one, so a size that was too large moves no other.
    /// Undeclared data counts as one object per write. A wrong size costs only time. Returns the
    /// `id` that its [`ObjectDelivered`](crate::Event::ObjectDelivered) will have.
    pub fn declare_object(&self, size: u64) -> io::Result<u64> {
        Ok(self.act(|stream| stream.declare_object(size))??)
    }

    /// Ends the current object after the last byte written, and returns its `id`. Call it after
    /// flushing TLS or any other layer that changes sizes.
    ///
    /// That is the oldest declared object that was not ended yet, whatever size was declared.
    /// Without one, it is all that was written since the last object.
    pub fn end_object(&self) -> io::Result<u64> {
        Ok(self.act(|stream| stream.end_object())??)
    }

    /// Lets the scheduler guess how large an object will be from how long the writer has kept
    /// writing. Call it for a stream whose sizes you cannot know, such as TLS that you relay.
    ///
    /// A far path then starts early on a large object. What it was wrongly given is sent twice.
    pub fn guess_sizes(&self) -> io::Result<()> {
        self.act(|stream| stream.guess_sizes())
    }

    /// The payload that the paths in use can carry for this connection, in bits per second. `None`
    /// until one has been measured, which takes a few segments in a row; 0 while no path works.
    /// [`stats`](Self::stats) has each path's.
    ///
    /// For 2 s after a call, a path whose data is too thin to measure also carries six segments of
    /// copies, up to five times a second and an eighth of its rate. A backup in reserve never does.
    pub fn bandwidth(&self) -> io::Result<Option<u64>> {
        self.look(|stream| stream.bandwidth())
    }

    /// The bytes that were written or wait in frames, and have not left yet.
    pub fn unsent(&self) -> io::Result<u64> {
        self.look(|stream| stream.unsent())
    }

    /// Changes [`Options::unsent_limit`](crate::Options::unsent_limit).
    pub fn set_unsent_limit(&self, bytes: usize) -> io::Result<()> {
        self.act(|stream| stream.set_unsent_limit(bytes))
    }

    /// How long the last of `size` bytes that are written now should take to reach the peer. `None`
    /// while no path works.
    pub fn delivery_time(&self, size: u64) -> io::Result<Option<Duration>> {
        self.look(|stream| stream.delivery_time(size))
    }

    /// Changes the scheduler of this connection.
    pub fn set_scheduler(&self, scheduler: impl Into<SchedulerFactory>) -> io::Result<()> {
        let scheduler = scheduler.into().build();
        self.worker.lock().local_queues.wanted |= scheduler.reads_local_queue();
        self.act(|stream| stream.set_scheduler(scheduler))
    }

    /// Moves the connection into `group`, as a server does once it knows who the client is.
    pub fn set_group(&self, group: &Group) -> io::Result<()> {
        self.act(|stream| stream.set_group(group))
    }

    /// Asks on every subflow whether the peer is still there. Those that get no answer show as
    /// silent in the [`stats`](Self::stats) a few round trips later.
    pub fn probe(&self) -> io::Result<()> {
        self.act(|stream| stream.probe())
    }

    /// Says on whose behalf this end sends from now on. Its group's paths are shared between tenants
    /// first, and then between a tenant's flows.
    pub fn set_tenant(&self, tenant: Tenant) -> io::Result<()> {
        self.act(|stream| stream.set_tenant(tenant))
    }

    /// Changes its priority on the paths that it shares with its group.
    pub fn set_priority(&self, priority: Priority) -> io::Result<()> {
        self.act(|stream| stream.set_priority(priority))
    }

    /// Says that what is written from now on is a new flow, whose first 100 kB go ahead of the
    /// group's bulk flows. Call it when a pool reuses the connection.
    #[doc(hidden)]
    pub fn start_flow(&self) -> io::Result<()> {
        self.act(|stream| stream.start_flow())
    }

    /// Tells a server which of the client's links are [metered](crate::PathSpec::metered), by the
    /// [`client_address_id`](crate::SubflowStats::client_address_id) of this connection's subflows.
    /// It holds for every connection of the group on the same paths.
    pub fn set_metered(&self, address_ids: &[u8]) -> io::Result<()> {
        self.act(|stream| stream.set_metered(address_ids))
    }

    /// Like [`set_metered`](Self::set_metered), with each link's
    /// [`reserve`](crate::SubflowStats::reserve).
    pub fn set_reserves(&self, metered: &[(u8, crate::Reserve)]) -> io::Result<()> {
        self.act(|stream| stream.set_reserves(metered))
    }

    /// The present size of the send buffer. In a group it follows the connection's share of the paths.
    #[doc(hidden)]
    pub fn send_buffer_size(&self) -> io::Result<usize> {
        self.look(|stream| stream.send_buffer_size() as usize)
    }

    /// Changes [`Options::receive_buffer`](crate::Options::receive_buffer).
    pub fn set_receive_buffer(&self, bytes: usize) -> io::Result<()> {
        self.act(|stream| stream.set_receive_buffer(bytes))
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

    /// Whether the connection is plain TCP, although a new one to the same peer would probably be
    /// MPTCP. A pool should replace such a connection.
    #[doc(hidden)]
    pub fn could_bond(&self) -> bool {
        self.look(|stream| stream.could_bond()).unwrap_or(false)
    }

    /// Resets the connection, and discards what was not yet delivered.
    pub fn abort(&self) {
        self.act(|stream| stream.abort()).ok();
    }

    /// The error that [`closed`](Self::closed) would return now, if there is one.
    pub fn error(&self) -> Option<io::Error> {
        let mut state = self.worker.lock();
        match self.outcome.get() {
            Some(outcome) => (outcome.as_ref().err())
                .map(|error| io::Error::new(error.kind(), error.to_string())),
            None => state.error(self.worker.now(), self.id),
        }
    }

    /// Waits until the connection is over. Success means that both directions ended cleanly.
    ///
    /// # Errors
    ///
    /// As soon as it is reset or times out. `NotConnected` if the stream is dropped first, since
    /// nobody then learns whether its last bytes arrive.
    pub async fn closed(&self) -> io::Result<()> {
        let signal = self
            .worker
            .lock()
            .slot(self.id)
            .and_then(|slot| slot.closing());
        if let Some(mut signal) = signal {
            signal.changed().await.ok();
        }
        self.error().map_or(Ok(()), Err)
    }

    /// Subscribes to what happens from now on.
    pub fn events(&self) -> Events {
        match self.worker.lock().slot(self.id) {
            Some(slot) if !slot.closed => slot.events.subscribe(),
            _ => Events::ended(),
        }
    }

    fn look<T>(&self, question: impl FnOnce(&mut mpstack_core::Stream<'_>) -> T) -> io::Result<T> {
        let mut state = self.worker.lock();
        Ok(question(&mut state.stream(self.worker.now(), self.id)?))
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
