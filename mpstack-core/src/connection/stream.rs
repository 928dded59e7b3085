//! The application's side of a connection.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use mpstack_sched::{Instant, Scheduler};

use super::{Connection, Frame, Role};
use crate::common::Common;
use crate::config::{MAX_TUNED_BUFFER, fixed_buffer};
use crate::congestion::Classifier;
use crate::guarded::Guarded;
use crate::send_queue::SendQueue;
use crate::subflow::Subflow;
use crate::{ConnectionStats, Event, Group, Priority, StreamError, Tenant};

/// Reads and writes one connection. Get it from [`Endpoint::stream`](crate::Endpoint::stream), and
/// call [`Endpoint::poll_transmit`](crate::Endpoint::poll_transmit) afterwards.
pub struct Stream<'a> {
    pub(crate) now: Instant,
    pub(crate) connection: &'a mut Connection,
    pub(crate) common: &'a mut Common,
}

impl Stream<'_> {
    fn check_writable(&self) -> Result<(), StreamError> {
        match self.connection.error() {
            Some(error) => Err(error),
            None if self.connection.outbound.finishing => Err(StreamError::Finished),
            None => Ok(()),
        }
    }

    fn room(&self) -> u64 {
        self.connection.send_buffer(self.common).room()
    }

    /// How many bytes a write would take now, at least one. Writing may begin before the handshake ends.
    pub fn send_capacity(&mut self) -> Result<usize, StreamError> {
        self.check_writable()?;
        // A write may be taken in part, and a frame must not land in the middle of it.
        let free = match self.connection.outbound.frames.is_empty() {
            true => self.room(),
            false => 0,
        };
        self.connection.outbound.writer_waits |= free == 0;
        if free == 0 {
            Err(StreamError::WouldBlock)
        } else {
            Ok(free as usize)
        }
    }

    /// Copies as much of `data` as fits, and returns how much that was.
    pub fn write(&mut self, data: &[u8]) -> Result<usize, StreamError> {
        self.write_with(data.len(), |queue, length| queue.push_copy(&data[..length]))
    }

    /// Takes as much of `data` as fits off its front, without copying unless it is small.
    pub fn write_bytes(&mut self, data: &mut Bytes) -> Result<usize, StreamError> {
        self.write_with(data.len(), |queue, length| {
            queue.push(data.split_to(length))
        })
    }

    fn write_with(
        &mut self,
        offered: usize,
        push: impl FnOnce(&mut SendQueue, usize),
    ) -> Result<usize, StreamError> {
        if offered == 0 {
            return self.check_writable().map(|()| 0);
        }
        let length = offered.min(self.send_capacity()?);
        let push = |queue: &mut SendQueue| push(queue, length);
        self.connection.prepare_to_append(self.now, self.common);
        (self.connection.outbound).append(self.now, length, length < offered, push);
        self.connection.record_memory(&mut self.common.memory);
        Ok(length)
    }

    /// Tells the scheduler that the next `size` bytes belong together. The object begins with the
    /// next byte written, which ends a partly written one, or after those not yet begun. Returns
    /// the id under which its delivery is reported. A wrong size costs at most some speed.
    pub fn declare_object(&mut self, size: u64) -> Result<u64, StreamError> {
        self.check_writable()?;
        let outbound = &mut self.connection.outbound;
        let id = outbound
            .objects
            .declare(self.now, outbound.queue.end(), size)?;
        self.common.counters.objects_declared += 1;
        self.connection.planner.is_stale = true;
        self.connection.report_objects(self.now, self.common);
        Ok(id)
    }

    /// Ends the current object after the last byte written, and returns its id.
    ///
    /// That is the oldest declared object that was not ended yet, whatever size was declared.
    /// Without one, it is all that was written since the last object.
    pub fn end_object(&mut self) -> Result<u64, StreamError> {
        self.check_writable()?;
        let outbound = &mut self.connection.outbound;
        let id = outbound.objects.end(self.now, outbound.queue.end())?;
        self.connection.planner.is_stale = true;
        self.connection.report_objects(self.now, self.common);
        Ok(id)
    }

    /// Lets the scheduler guess from the writes how large an object will be, until the next
    /// [`start_flow`](Self::start_flow). A wrong guess costs copies.
    pub fn guess_sizes(&mut self) {
        self.connection.planner.guess_sizes = true;
    }

    /// Takes all of `frame`, if the send buffer has any room. Returns the id under which its
    /// delivery or its dropping is reported. Writes wait until no frame does.
    pub fn send_frame(&mut self, frame: &Frame) -> Result<u64, StreamError> {
        self.check_writable()?;
        let (room, connection) = (self.room(), &mut *self.connection);
        if frame.size() > MAX_TUNED_BUFFER {
            return Err(StreamError::FrameTooLarge);
        }
        let has_room = room > 0 && !connection.outbound.frames.is_full();
        let Some(Ok(id)) = has_room.then(|| connection.outbound.objects.new_id()) else {
            connection.outbound.writer_waits = true;
            return Err(StreamError::WouldBlock);
        };
        connection.outbound.frames.push(self.now, id, frame);
        connection.record_memory(&mut self.common.memory);
        self.common.counters.objects_declared += 1;
        Ok(id)
    }

    /// The payload that the paths in use can carry for this connection, in bits per second. `None`
    /// until one has been measured, which takes a few segments in a row; 0 while no path works.
    ///
    /// For 2 s after a call, a path whose data is too thin to measure also carries six segments of
    /// copies, up to five times a second and an eighth of its rate.
    pub fn bandwidth(&mut self) -> Option<u64> {
        self.connection.planner.start_rate_probe(self.now);
        let usable = self.connection.planner.usable(&self.connection.subflows);
        let rates = usable.filter_map(Subflow::bandwidth);
        let is_cut_off = self.connection.is_open() && !self.connection.subflows.any_works();
        (rates.reduce(|sum, rate| sum + rate).map(|rate| 8 * rate)).or(is_cut_off.then_some(0))
    }

    /// The bytes that were written or wait in frames, and have not left yet.
    pub fn unsent(&self) -> u64 {
        self.connection.outbound.unsent()
    }

    /// Changes [`ConnectionConfig::unsent_limit`](crate::ConnectionConfig::unsent_limit).
    pub fn set_unsent_limit(&mut self, bytes: usize) {
        Arc::make_mut(&mut self.connection.config).unsent_limit = Some((bytes as u64).max(1));
        self.connection.wake_writer(self.common);
    }

    /// How long the last of `size` bytes that are written now should take to reach the peer. `None`
    /// while no path works.
    pub fn delivery_time(&self, size: u64) -> Option<Duration> {
        let connection = &*self.connection;
        let usable = connection.planner.usable(&connection.subflows);
        (connection
            .outbound
            .forecast(self.now, usable, self.unsent()))
        .delivery_time(size)
    }

    /// Like [`read`](Self::read), but leaves the bytes to be read again.
    pub fn peek(&mut self, buffer: &mut [u8]) -> Result<usize, StreamError> {
        let reassembly = &self.connection.inbound.reassembly;
        match reassembly.readable() {
            0 => self.read(buffer),
            _ => Ok(reassembly.peek(buffer)),
        }
    }

    /// Takes up to `limit` bytes. `None` means that the peer finished the stream and all of it was
    /// read, even if the connection has failed since. A stream that was cut short yields what had
    /// arrived, and then an error.
    pub fn read_bytes(&mut self, limit: usize) -> Result<Option<Bytes>, StreamError> {
        let connection = &mut *self.connection;
        if connection.inbound.reassembly.readable() > 0 {
            let rtt = connection.subflows.slowest_rtt();
            connection.manager.on_activity(self.now);
            let bytes = connection.inbound.take(self.now, limit, rtt);
            connection.open_window(&mut self.common.memory);
            return Ok(Some(bytes));
        }
        if connection.inbound.is_complete() {
            return Ok(None);
        }
        connection.reader_waits = true;
        Err(connection.error().unwrap_or(StreamError::WouldBlock))
    }

    /// Fills `buffer` as far as it can. Zero means the clean end of the stream, or an empty buffer.
    pub fn read(&mut self, buffer: &mut [u8]) -> Result<usize, StreamError> {
        let mut filled = 0;
        while filled < buffer.len()
            && (filled == 0 || self.connection.inbound.reassembly.readable() > 0)
        {
            let Some(bytes) = self.read_bytes(buffer.len() - filled)? else {
                break;
            };
            buffer[filled..filled + bytes.len()].copy_from_slice(&bytes);
            filled += bytes.len();
        }
        Ok(filled)
    }

    /// Ends the outgoing stream after what was written. Reading goes on.
    pub fn finish(&mut self) {
        self.connection.finish(self.now);
    }

    /// Ends the connection at once. The peer sees a reset.
    pub fn abort(&mut self) {
        if !matches!(self.connection.phase, super::Phase::Closed { .. }) {
            self.connection
                .fail(self.now, self.common, StreamError::Aborted, true);
            self.connection.reap();
        }
    }

    /// Replaces this connection's scheduler.
    pub fn set_scheduler(&mut self, scheduler: Box<dyn Scheduler>) {
        let Connection {
            planner, outbound, ..
        } = self.connection;
        planner.replace_scheduler(Guarded::new(scheduler), &mut outbound.backlog);
    }

    /// Asks on every working subflow whether the peer is still there. Those that get no answer fall
    /// silent within three retransmission timeouts.
    pub fn probe(&mut self) {
        let working = self.connection.subflows.working_mut();
        working.for_each(|subflow| subflow.probe(self.now));
    }

    /// Moves the connection into `group`, as a server does once it knows who the client is.
    pub fn set_group(&mut self, group: &Group) {
        let connection = &mut *self.connection;
        Arc::make_mut(&mut connection.config).group = Some(group.clone());
        self.common.memory.transfer(&mut connection.loan, group);
        connection.open_window(&mut self.common.memory);
        connection.share_paths(self.now, self.common);
        connection.planner.is_stale = true;
    }

    /// Tells a server which of the client's links are metered, by the
    /// [`client_address_id`](crate::SubflowStats::client_address_id) of this connection's subflows.
    /// It holds for every connection of the group on the same paths.
    pub fn set_metered(&mut self, address_ids: &[u8]) {
        let unreserved = address_ids
            .iter()
            .map(|&id| (id, crate::Reserve::default()));
        self.set_reserves(&Vec::from_iter(unreserved));
    }

    /// Like [`set_metered`](Self::set_metered), with what each of those links is kept for.
    pub fn set_reserves(&mut self, metered: &[(u8, crate::Reserve)]) {
        self.connection.metered_ids = Some(metered.into());
        self.connection.mark_metered(self.common);
    }

    /// Changes its claim on the paths that it shares with its group.
    pub fn set_priority(&mut self, priority: Priority) {
        self.connection.outbound.classifier.priority = priority;
    }

    /// Says on whose behalf it sends from now on, among the tenants of its group.
    pub fn set_tenant(&mut self, tenant: Tenant) {
        self.connection.outbound.tenant = tenant;
        for subflow in self.connection.subflows.iter_mut() {
            subflow.tcb.sender.share.set_tenant(tenant);
        }
    }

    /// Says that what is written from now on is a new flow, whose first 100 kB go ahead of the
    /// group's bulk flows. Call it when a pool reuses the connection.
    pub fn start_flow(&mut self) {
        let classifier = &mut self.connection.outbound.classifier;
        *classifier = Classifier::new(classifier.priority);
        self.connection.outbound.entitlement = crate::congestion::Entitlement::default();
        self.connection.planner.guess_sizes = false;
    }

    /// The present size of the send buffer. In a group it follows the connection's share of the paths.
    pub fn send_buffer_size(&self) -> u64 {
        self.connection.send_buffer(self.common).size()
    }

    /// Fixes the send buffer from now on, as `SO_SNDBUF` does, between 4 KiB and 512 MiB.
    pub fn set_send_buffer(&mut self, bytes: usize) {
        Arc::make_mut(&mut self.connection.config).send_buffer = fixed_buffer(bytes);
        if std::mem::take(&mut self.connection.outbound.writer_waits) {
            self.connection.notify(self.common, Event::Writable);
        }
    }

    /// Fixes the receive buffer from now on, as `SO_RCVBUF` does. A window that was offered stays
    /// open, and none is offered past the scale that the handshake agreed.
    pub fn set_receive_buffer(&mut self, bytes: usize) {
        if let Some(bytes) = fixed_buffer(bytes) {
            self.connection.inbound.fix_capacity(bytes);
            self.connection.open_window(&mut self.common.memory);
        }
    }

    /// Why the connection failed, if it did.
    pub fn error(&self) -> Option<StreamError> {
        self.connection.error()
    }

    /// The bytes written that the peer has not acknowledged.
    pub fn unacknowledged(&self) -> u64 {
        self.connection.outbound.unacknowledged()
    }

    /// Whether the peer has acknowledged all that was written and, after [`finish`](Self::finish),
    /// the end too, unless the connection has ended first.
    pub fn is_acknowledged(&self) -> bool {
        let Connection { outbound, .. } = &*self.connection;
        let awaits_end = outbound.finishing && !outbound.fin_acked && self.error().is_none();
        outbound.is_delivered() && !awaits_end
    }

    /// Whether it is plain TCP, although a new connection to the same peer would probably be MPTCP.
    pub fn could_bond(&self) -> bool {
        self.connection.could_bond(self.now, self.common)
    }

    /// This host's end of the first subflow.
    pub fn local_addr(&self) -> SocketAddr {
        self.connection.tuple.local
    }

    /// The peer's end of the first subflow.
    pub fn peer_addr(&self) -> SocketAddr {
        self.connection.tuple.remote
    }

    /// The state of the connection and each of its subflows.
    pub fn stats(&self) -> ConnectionStats {
        let connection = &*self.connection;
        ConnectionStats {
            multipath: connection.is_multipath(),
            checksum: connection.mode.has_checksums(),
            bytes_written: connection.outbound.queue.end(),
            bytes_acked: connection.outbound.acked,
            bytes_received: connection.inbound.reassembly.next(),
            duplicate_bytes: connection.outbound.duplicate_bytes,
            subflows: connection
                .subflows
                .iter()
                .map(|subflow| subflow.stats(connection.role == Role::Client))
                .collect(),
        }
    }
}
