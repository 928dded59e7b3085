//! The client's side of a proxied exchange: a response that the origin cut short gets to the client
//! as far as it came, and only then fails.

use std::{
    io,
    pin::Pin,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
};

use super::long_heads::HeadLength;

/// Set when the origin's body fails. hyper would drop its buffered output on a body error, so the
/// socket fails instead, at the next flush, which comes once that buffer is empty.
pub type Cut = std::sync::Arc<AtomicBool>;

pub struct Download(pub Incoming, pub Cut);

impl Body for Download {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        if !self.1.load(Relaxed) {
            match ready!(Pin::new(&mut self.0).poll_frame(cx)) {
                Some(Err(_)) => self.1.store(true, Relaxed),
                frame => return Poll::Ready(frame),
            }
        }
        Poll::Pending
    }

    fn is_end_stream(&self) -> bool {
        !self.1.load(Relaxed) && self.0.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.0.size_hint()
    }
}

/// Borrows the socket, so that it can be watched for a reset meanwhile.
pub struct ClientIo<'a> {
    pub socket: &'a TcpStream,
    pub cut: &'a Cut,
    pub head: &'a HeadLength,
}

impl AsyncRead for ClientIo<'_> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        out: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        loop {
            ready!(self.socket.poll_read_ready(cx))?;
            match self.socket.try_read_buf(out) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                read => return Poll::Ready(read.map(|bytes| self.head.on_read(bytes))),
            }
        }
    }
}

impl AsyncWrite for ClientIo<'_> {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        loop {
            ready!(self.socket.poll_write_ready(cx))?;
            match self.socket.try_write(data) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                written => return Poll::Ready(written),
            }
        }
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(match self.cut.load(Relaxed) {
            true => Err(io::Error::other("the origin cut its response short")),
            false => Ok(()),
        })
    }

    /// The caller closes the socket.
    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_flush(cx)
    }
}
