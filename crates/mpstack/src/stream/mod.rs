//! A connection as the application sees it.

mod async_io;
mod control;
mod events;
mod halves;

use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use mpstack_core::{ConnectionId, ConnectionStats, Frame, StreamError};

use crate::Stack;
use crate::worker::{Wait, Worker};
pub use control::Control;
pub use events::Events;
pub(crate) use events::Subscribers;
pub use halves::{OwnedReadHalf, OwnedWriteHalf};

/// The most pieces that [`Stream::read_chunks`] returns at once.
const MAX_CHUNKS: usize = 64;

/// A Multipath TCP connection: one ordered stream of bytes each way, over several paths.
///
/// It behaves like `tokio::net::TcpStream` with `TCP_NODELAY` set. `shutdown` closes the sending
/// direction, and `flush` does nothing. Dropping it delivers what was written and then closes, or
/// resets the connection if received data is unread. After a reset or timeout, what had arrived
/// can still be read. It ends in an error, unless the peer had finished and all of it is there.
///
/// Every method is cancel-safe. Each `poll_` method wakes only the task that last polled in its
/// direction.
///
/// ```
/// use mpstack::Stream;
///
/// /// Sends back what arrives, without copying it.
/// async fn echo(mut stream: Stream) -> std::io::Result<()> {
///     while let Some(mut data) = stream.read_bytes(usize::MAX).await? {
///         stream.write_bytes(&mut data).await?;
///     }
///     stream.acknowledged().await
/// }
/// ```
#[derive(Debug)]
pub struct Stream {
    control: Control,
    local: SocketAddr,
    peer: SocketAddr,
    /// Keeps the stack running.
    _stack: Stack,
}

impl Stream {
    pub(crate) fn new(stack: Stack, worker: Arc<Worker>, id: ConnectionId) -> Self {
        let (local, peer) = worker.addresses(id);
        Self {
            control: Control::new(worker, id),
            local,
            peer,
            _stack: stack,
        }
    }

    pub(crate) fn poll_connected(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Control { worker, id, .. } = &self.control;
        ready!(worker.poll_connected(cx, *id))?;
        // Another uplink may have won the handshake.
        (self.local, self.peer) = worker.addresses(*id);
        Poll::Ready(Ok(()))
    }

    /// This host's end of the first subflow. Behind a listener on a wildcard address of the host,
    /// it is that wildcard.
    pub fn local_addr(&self) -> SocketAddr {
        self.local
    }

    /// The peer's end of the first subflow.
    pub fn peer_addr(&self) -> SocketAddr {
        self.peer
    }

    /// The socket options, statistics and events. Clone it before giving the stream away.
    pub fn control(&self) -> &Control {
        &self.control
    }

    /// Says how long the next object is: see [`Control::declare_object`].
    pub fn declare_object(&self, size: u64) -> io::Result<u64> {
        self.control.declare_object(size)
    }

    /// The state of the connection and of each subflow.
    pub fn stats(&self) -> io::Result<ConnectionStats> {
        self.control.stats()
    }

    /// Resets the connection, and discards what was not yet delivered.
    pub fn abort(&self) {
        self.control.abort();
    }

    /// Closes the sending direction once all that was written has been sent, like `shutdown`.
    pub fn finish(&self) {
        self.control.act(|stream| stream.finish()).ok();
    }

    /// Splits it into halves that different tasks can own.
    pub fn into_split(self) -> (OwnedReadHalf, OwnedWriteHalf) {
        halves::split(self)
    }

    /// Reads up to `max` bytes without copying them. `None` is the end of the stream.
    pub async fn read_bytes(&mut self, max: usize) -> io::Result<Option<Bytes>> {
        poll_fn(|cx| self.poll_read_bytes(cx, max)).await
    }

    /// Appends what has arrived to `chunks`, up to `max` bytes in at most 64 pieces, for one
    /// vectored write elsewhere. Returns the number of bytes, which is 0 at the end of the stream
    /// or if `max` is.
    pub async fn read_chunks(&mut self, chunks: &mut Vec<Bytes>, max: usize) -> io::Result<usize> {
        poll_fn(|cx| self.poll_read_chunks(cx, chunks, max)).await
    }

    /// Writes all of `data` without copying it. If cancelled, `data` holds what is left.
    pub async fn write_bytes(&mut self, data: &mut Bytes) -> io::Result<()> {
        self.write_all_bytes(data).await
    }

    async fn write_all_bytes(&self, data: &mut Bytes) -> io::Result<()> {
        while !data.is_empty() {
            poll_fn(|cx| self.poll_write_bytes(cx, data)).await?;
        }
        Ok(())
    }

    /// Sends `frame` whole, or drops it whole if it cannot arrive by its deadline. It waits only
    /// while the send buffer is full, or a reader of [`Events`] is far behind. Returns the `id` of the
    /// [`ObjectDelivered`](crate::Event::ObjectDelivered) or
    /// [`FrameDropped`](crate::Event::FrameDropped) event that follows. Ordinary writes wait while
    /// any frame is waiting.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// use mpstack::{Frame, Stream};
    ///
    /// async fn send(stream: &mut Stream, picture: Vec<u8>) -> std::io::Result<u64> {
    ///     stream.send_frame(Frame::new(picture).deadline(Duration::from_millis(150))).await
    /// }
    /// ```
    pub async fn send_frame(&mut self, frame: Frame) -> io::Result<u64> {
        poll_fn(|cx| self.poll_send_frame(cx, &frame)).await
    }

    /// The poll form of [`send_frame`](Self::send_frame).
    pub fn poll_send_frame(&self, cx: &mut Context<'_>, frame: &Frame) -> Poll<io::Result<u64>> {
        if let Some(slot) = self.control.worker.lock().slot(self.control.id) {
            ready!(slot.events.poll_room(cx));
        }
        self.poll(cx, Wait::Writable, |stream| stream.send_frame(frame))
    }

    /// Waits for data and copies it into `buffer`, but leaves it to be read. Returns the number of
    /// bytes, which is 0 at the end of the stream.
    pub async fn peek(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        poll_fn(|cx| self.poll_peek(cx, buffer)).await
    }

    /// The poll form of [`peek`](Self::peek).
    pub fn poll_peek(&self, cx: &mut Context<'_>, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
        self.poll(cx, Wait::Readable, |stream| stream.peek(buffer))
    }

    /// Waits for room in the send buffer and returns how much there is, at least one byte. A relay
    /// that reads no more than this from its source needs no buffer of its own.
    pub async fn send_capacity(&mut self) -> io::Result<usize> {
        poll_fn(|cx| self.poll_send_capacity(cx)).await
    }

    /// Waits until the peer has acknowledged all that was written and, once the sending direction
    /// is closed, its end.
    pub async fn acknowledged(&mut self) -> io::Result<()> {
        poll_fn(|cx| self.poll_acknowledged(cx)).await
    }

    /// The poll form of [`read_bytes`](Self::read_bytes).
    pub fn poll_read_bytes(
        &self,
        cx: &mut Context<'_>,
        max: usize,
    ) -> Poll<io::Result<Option<Bytes>>> {
        self.poll(cx, Wait::Readable, |stream| stream.read_bytes(max))
    }

    /// The poll form of [`read_chunks`](Self::read_chunks).
    pub fn poll_read_chunks(
        &self,
        cx: &mut Context<'_>,
        chunks: &mut Vec<Bytes>,
        max: usize,
    ) -> Poll<io::Result<usize>> {
        self.poll(cx, Wait::Readable, |stream| {
            let mut total = 0;
            for _ in 0..MAX_CHUNKS {
                match stream.read_bytes(max - total) {
                    Ok(Some(chunk)) if !chunk.is_empty() => {
                        total += chunk.len();
                        chunks.push(chunk);
                    }
                    // An error that follows data is reported by the next call.
                    Err(error) if total == 0 => return Err(error),
                    _ => break,
                }
            }
            Ok(total)
        })
    }

    /// Takes as much of `data` as fits, without copying it, and returns how much that was.
    pub fn poll_write_bytes(
        &self,
        cx: &mut Context<'_>,
        data: &mut Bytes,
    ) -> Poll<io::Result<usize>> {
        self.poll(cx, Wait::Writable, |stream| stream.write_bytes(data))
    }

    /// The poll form of [`send_capacity`](Self::send_capacity).
    pub fn poll_send_capacity(&self, cx: &mut Context<'_>) -> Poll<io::Result<usize>> {
        self.poll(cx, Wait::Writable, |stream| stream.send_capacity())
    }

    /// The poll form of [`acknowledged`](Self::acknowledged).
    pub fn poll_acknowledged(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll(cx, Wait::Acknowledged, |stream| {
            match stream.is_acknowledged() {
                true => Ok(()),
                false => Err(stream.error().unwrap_or(StreamError::WouldBlock)),
            }
        })
    }

    /// Polls until the connection is reset or times out, even while nothing is read or written.
    /// After a clean end it stays pending.
    #[doc(hidden)]
    pub fn poll_failed(&self, cx: &mut Context<'_>) -> Poll<io::Error> {
        let failure =
            |stream: &mut mpstack_core::Stream<'_>| stream.error().ok_or(StreamError::WouldBlock);
        self.poll(cx, Wait::Failed, failure)
            .map(|result| result.map_or_else(|e| e, Into::into))
    }

    fn poll<T>(
        &self,
        cx: &mut Context<'_>,
        wait: Wait,
        attempt: impl FnOnce(&mut mpstack_core::Stream<'_>) -> Result<T, StreamError>,
    ) -> Poll<io::Result<T>> {
        self.control
            .worker
            .poll_stream(cx, self.control.id, wait, attempt)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.control.release();
    }
}
