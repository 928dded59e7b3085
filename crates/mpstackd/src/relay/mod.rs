//! Carries one connection between two ends: kernel sockets, or streams of the stack.
//!
//! Each direction reads only what the other side has room for, so backpressure reaches from end to
//! end. A half-close is passed on as a half-close and a reset as a reset, each behind all the bytes
//! that came before it.

mod buffer;
mod declare;
mod flow;
mod inner;
mod io_adapter;
mod pump;
mod receive_buffer;
mod salvage;
mod socket;
mod throttle;

use std::{
    future::poll_fn,
    io,
    task::{Context, Poll},
};

use bytes::Bytes;
use mpstack::Stream;

pub use buffer::{Buffer, CHUNK};
pub use flow::{Flow, Framing};
pub use inner::Inner;
pub use io_adapter::EndIo;
use pump::{Direction, Side};
use salvage::salvage;
pub use socket::Socket;
pub use throttle::BULK;

/// One side of a relay. Dropping it resets its connection, unless it was released.
pub trait End: Send {
    /// Pending while a read certainly would be, if that is cheap to tell.
    fn poll_readable(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    /// Appends about `limit` bytes at most to `out` and returns how many. Zero is a clean end. What
    /// arrived before a failure, an end included, can still be read.
    fn poll_read(
        &mut self,
        cx: &mut Context<'_>,
        out: &mut Vec<Bytes>,
        limit: usize,
    ) -> Poll<io::Result<usize>>;

    /// Follows each read of so many bytes, says whether the sink held it back, and gives the sink's
    /// [`Self::share`].
    fn on_read(&mut self, _: usize, _: bool, _: &dyn Fn() -> Option<usize>) {}

    /// About half a second of what it can send, where it knows that.
    fn share(&self) -> Option<usize> {
        None
    }

    /// The bytes to send. They leave by [`Self::poll_flush`].
    fn queue(&mut self) -> &mut Vec<Bytes>;

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>>;

    /// Flushes, waits until more can be sent, and says how much.
    fn poll_room(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<usize>>;

    /// Flushes, and ends the outbound direction cleanly.
    fn poll_end(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>>;

    /// Waits for a failure, even while nothing is read or written.
    fn poll_failed(&mut self, cx: &mut Context<'_>) -> Poll<io::Error>;

    /// Waits until the peer has acknowledged all that was flushed, or never will.
    fn poll_delivered(&mut self, cx: &mut Context<'_>) -> Poll<()>;

    fn progress(&self) -> Progress;

    /// After a failure: whether reading is sure to end in an error.
    fn was_cut(&mut self) -> bool;

    /// Lets it close in the orderly way when it is dropped.
    fn release(&mut self);
}

/// How far an [`End`] has come with the bytes that it sends.
#[derive(Clone, Copy, Default)]
pub struct Progress {
    pub acknowledged: u64,
    pub is_complete: bool,
}

impl Progress {
    fn of_stream(stream: &Stream, is_flushed: bool) -> Self {
        let of = |stats: mpstack::ConnectionStats| Self {
            acknowledged: stats.bytes_acked,
            is_complete: is_flushed && stats.bytes_acked >= stats.bytes_written,
        };
        stream.stats().map(of).unwrap_or_default()
    }
}

/// Relays until both directions have ended, and releases both ends. If one fails, the other gets
/// what had arrived from it before the error is returned.
pub async fn relay(near: &mut dyn End, far: &mut dyn End) -> io::Result<()> {
    let (mut outbound, mut inbound) = (Direction::Open, Direction::Open);
    let pump = poll_fn(|cx| pump::poll(cx, (near, &mut outbound), (far, &mut inbound)));
    match pump.await {
        Ok(()) => {
            near.release();
            far.release();
            Ok(())
        }
        Err((side, error)) => {
            match side {
                Side::Near => Box::pin(salvage(near, far, outbound, inbound)).await,
                Side::Far => Box::pin(salvage(far, near, inbound, outbound)).await,
            }
            Err(error)
        }
    }
}
