//! A flow as an ordinary byte stream, for the HTTP proxy's own requests.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};

use super::{Flow, Link};

pub struct FlowIo<L> {
    flow: Flow<L>,
    unread: Vec<Bytes>,
    at_end: bool,
}

impl<L: Link + Unpin> FlowIo<L> {
    pub fn new(flow: Flow<L>) -> Self {
        Self {
            flow,
            unread: Vec::new(),
            at_end: false,
        }
    }

    /// Ends the flow cleanly, provided that the peer has nothing more to say.
    pub async fn close(mut self) -> io::Result<L> {
        self.shutdown().await?;
        match self.read(&mut [0]).await? {
            0 => Ok(self.flow.into_link()),
            _ => Err(io::Error::other("data arrived after the close")),
        }
    }
}

impl<L: Link + Unpin> AsyncRead for FlowIo<L> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        out: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        if this.unread.is_empty() && !this.at_end {
            ready!(this.flow.poll_receive(cx, &mut this.unread))?;
            this.at_end = this.unread.is_empty();
        }
        this.unread.retain_mut(|chunk| {
            out.put_slice(&chunk.split_to(chunk.len().min(out.remaining())));
            !chunk.is_empty()
        });
        Poll::Ready(Ok(()))
    }
}

impl<L: Link + Unpin> AsyncWrite for FlowIo<L> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        let len = ready!(self.flow.poll_room(cx))?.min(data.len());
        Poll::Ready(self.flow.send_copy(&data[..len]).map(|()| len))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.flow.poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.flow.poll_end(cx)
    }
}
