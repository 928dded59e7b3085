//! A connection as the application sees it.

mod control;
mod halves;

use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use mpstack_core::{ConnectionId, ConnectionStats, StreamError};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::Stack;
use crate::worker::{Wait, Worker};
pub use control::{Control, Event, Events};
pub use halves::{ReadHalf, WriteHalf};

/// The most pieces that [`Stream::read_chunks`] returns at once.
const MAX_CHUNKS: usize = 64;

/// A Multipath TCP connection: one ordered stream of bytes each way, over several paths.
///
/// It behaves like `tokio::net::TcpStream` with `TCP_NODELAY` set. `shutdown` closes the sending
/// direction, and `flush` does nothing. Dropping it delivers what was written and then closes, or
/// resets the connection if received data is unread. A connection that failed yields an error,
/// never the end of the stream.
///
/// Every method is cancel-safe. Each `poll_` method wakes only the task that last polled in its
/// direction.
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
            control: Control { worker, id },
            local,
            peer,
            _stack: stack,
        }
    }

    pub(crate) fn poll_connected(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Control { worker, id } = &self.control;
        std::task::ready!(worker.poll_connected(cx, *id))?;
        // Another uplink may have won the handshake.
        (self.local, self.peer) = worker.addresses(*id);
        Poll::Ready(Ok(()))
    }

    /// This host's end of the first subflow.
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
    pub fn into_split(self) -> (ReadHalf, WriteHalf) {
        halves::split(self)
    }

    /// Reads up to `max` bytes without copying them. `None` is the end of the stream.
    pub async fn read_bytes(&mut self, max: usize) -> io::Result<Option<Bytes>> {
        poll_fn(|cx| self.poll_read_bytes(cx, max)).await
    }

    /// Appends what has arrived to `chunks`, up to `max` bytes in at most 64 pieces, for one
    /// vectored write elsewhere. Returns the number of bytes, which is 0 at the end of the stream.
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

    /// Waits for room in the send buffer and returns how much there is, at least one byte. A relay
    /// that reads no more than this from its source needs no buffer of its own.
    pub async fn send_capacity(&mut self) -> io::Result<usize> {
        poll_fn(|cx| self.poll_send_capacity(cx)).await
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

    /// Polls until the peer has acknowledged all that was written.
    pub fn poll_acknowledged(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll(cx, Wait::Acknowledged, |stream| {
            match stream.unacknowledged() {
                0 => Ok(()),
                _ => Err(stream.error().unwrap_or(StreamError::WouldBlock)),
            }
        })
    }

    /// Polls until the connection is reset or times out, even while nothing is read or written.
    /// After a clean end it stays pending.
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

    fn poll_read_into(
        &self,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.poll(cx, Wait::Readable, |stream| {
            let length = stream.read(buffer.initialize_unfilled())?;
            buffer.advance(length);
            Ok(())
        })
    }

    fn poll_write_from(
        &self,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.poll(cx, Wait::Writable, |stream| {
            let mut parts = slices.iter().filter(|slice| !slice.is_empty());
            match (parts.next(), parts.next()) {
                (None, _) => return Ok(0),
                (Some(only), None) => return stream.write(only),
                _ => {}
            }
            // One write, so that the scheduler sees a head and its body as one object.
            let wanted = slices.iter().map(|slice| slice.len()).sum::<usize>();
            let length = wanted.min(stream.send_capacity()?);
            let mut joined = Vec::with_capacity(length);
            for slice in slices {
                joined.extend_from_slice(&slice[..slice.len().min(length - joined.len())]);
            }
            stream.write_bytes(&mut joined.into())
        })
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.control
            .worker
            .update(|state, now| state.release(now, self.control.id));
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.poll_read_into(cx, buffer)
    }
}

/// Implements `AsyncWrite` for a type that is or holds a stream.
macro_rules! async_write {
    ($type:ty) => {
        impl AsyncWrite for $type {
            fn poll_write(
                self: Pin<&mut Self>,
                cx: &mut Context<'_>,
                data: &[u8],
            ) -> Poll<io::Result<usize>> {
                self.poll_write_vectored(cx, &[IoSlice::new(data)])
            }

            fn poll_write_vectored(
                self: Pin<&mut Self>,
                cx: &mut Context<'_>,
                slices: &[IoSlice<'_>],
            ) -> Poll<io::Result<usize>> {
                AsRef::<Stream>::as_ref(&*self).poll_write_from(cx, slices)
            }

            fn is_write_vectored(&self) -> bool {
                true
            }

            fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
                Poll::Ready(Ok(()))
            }

            fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
                let stream = AsRef::<Stream>::as_ref(&*self);
                stream.finish();
                Poll::Ready(stream.control.error().map_or(Ok(()), Err))
            }
        }
    };
}

async_write!(Stream);
async_write!(WriteHalf);

impl AsRef<Stream> for Stream {
    fn as_ref(&self) -> &Self {
        self
    }
}
