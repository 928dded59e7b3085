//! An end as an ordinary byte stream, for the HTTP proxy's own requests.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};

use super::End;

/// Only reading reports a failure, so that a response which came before it is still read.
pub struct EndIo<E> {
    end: E,
    unread: Vec<Bytes>,
    at_end: bool,
}

impl<E: AsMut<dyn End> + Unpin> EndIo<E> {
    pub fn new(end: E) -> Self {
        Self {
            end,
            unread: Vec::new(),
            at_end: false,
        }
    }

    /// Ends both directions cleanly, provided that the peer has nothing more to say.
    pub async fn close(mut self) -> io::Result<E> {
        self.shutdown().await?;
        if self.read(&mut [0]).await? > 0 {
            return Err(io::Error::other("data arrived after the close"));
        }
        self.end.as_mut().release();
        Ok(self.end)
    }
}

impl<E: AsMut<dyn End> + Unpin> AsyncRead for EndIo<E> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        out: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        if this.unread.is_empty() && !this.at_end {
            let limit = out.remaining().max(1);
            this.at_end = ready!(this.end.as_mut().poll_read(cx, &mut this.unread, limit))? == 0;
        }
        this.unread.retain_mut(|chunk| {
            out.put_slice(&chunk.split_to(chunk.len().min(out.remaining())));
            !chunk.is_empty()
        });
        Poll::Ready(Ok(()))
    }
}

impl<E: AsMut<dyn End> + Unpin> AsyncWrite for EndIo<E> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        let end = self.end.as_mut();
        let Ok(room) = ready!(end.poll_room(cx)) else {
            return Poll::Ready(Ok(data.len()));
        };
        let len = room.min(data.len());
        end.queue().push(Bytes::copy_from_slice(&data[..len]));
        Poll::Ready(Ok(len))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.end.as_mut().poll_flush(cx).map(|_| Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.end.as_mut().poll_end(cx)
    }
}
