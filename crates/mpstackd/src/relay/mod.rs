//! Carries one connection between a kernel socket and a multipath stream.
//!
//! Each direction reads only what the other side has room for, so backpressure reaches from end to
//! end. A half-close is passed on as a half-close and a reset as a reset.

mod buffer;
mod declare;
mod flow;
mod io_adapter;
mod pump;

use std::{
    future::poll_fn,
    io,
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use mpstack::Stream;
use tokio::{io::Interest, net::TcpStream, time::timeout};

use crate::net::tcp;
pub use buffer::{Buffer, CHUNK};
pub use flow::Flow;
pub use io_adapter::FlowIo;
use pump::{Failure, Pump};

/// How long the bytes that came just before a reset get to reach the other side ahead of it. They
/// are often the explanation, such as an HTTP error.
const LAST_WORDS: Duration = Duration::from_secs(1);

/// The multipath side of a relay: a bare stream, or one inside the tunnel's records.
pub trait Link {
    fn stream(&self) -> &Stream;

    /// The fewest bytes on the stream that carry `size` bytes of the flow.
    fn wire_size(size: u64) -> u64;

    /// What to write to the stream for the first `len` bytes of `buffer`, at most a [`CHUNK`].
    fn encode(&mut self, buffer: Buffer, len: usize) -> io::Result<Bytes>;

    /// Ends the outbound direction, and returns what must still be written to do so.
    fn encode_end(&mut self) -> io::Result<Bytes>;

    /// Appends inbound bytes to `out` and returns how many. Zero is a clean end.
    fn poll_decode(
        &mut self,
        cx: &mut Context<'_>,
        out: &mut Vec<Bytes>,
    ) -> Poll<io::Result<usize>>;
}

impl Link for Stream {
    fn stream(&self) -> &Stream {
        self
    }

    fn wire_size(size: u64) -> u64 {
        size
    }

    fn encode(&mut self, buffer: Buffer, len: usize) -> io::Result<Bytes> {
        Ok(buffer.into_bytes(len))
    }

    fn encode_end(&mut self) -> io::Result<Bytes> {
        self.finish();
        Ok(Bytes::new())
    }

    fn poll_decode(
        &mut self,
        cx: &mut Context<'_>,
        out: &mut Vec<Bytes>,
    ) -> Poll<io::Result<usize>> {
        self.poll_read_chunks(cx, out, CHUNK)
    }
}

/// Relays until both directions have ended, and hands back the link. On an error, or if the future
/// is dropped, both sides are reset. `socket` must have been through [`tcp::prepare`].
pub async fn relay<L: Link>(socket: TcpStream, mut flow: Flow<L>) -> io::Result<L> {
    let mut pump = Pump::new(&socket, &mut flow);
    let outcome = tokio::select! {
        biased;
        outcome = poll_fn(|cx| pump.poll(cx)) => outcome,
        // Neither a read nor a write is pending on a socket that is half-closed or held back.
        _ = socket.ready(Interest::ERROR) => {
            Err(Failure::Socket(io::ErrorKind::ConnectionReset.into()))
        }
    };
    if let Err(failure) = outcome {
        timeout(LAST_WORDS, poll_fn(|cx| pump.poll_last_words(cx, &failure)))
            .await
            .ok();
        let (Failure::Socket(error) | Failure::Link(error)) = failure;
        return Err(error);
    }
    tcp::close(socket)?;
    Ok(flow.into_link())
}
