//! `AsyncRead` and `AsyncWrite` for a stream and its halves.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use mpstack_core::StreamError;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::task::coop;

use super::{OwnedReadHalf, OwnedWriteHalf, Stream};
use crate::worker::Wait;

impl Stream {
    /// Like [`Self::poll`], but spends the task's cooperative budget as tokio's sockets do, so that
    /// a stream which is always ready cannot starve the driver.
    fn poll_in_turn<T>(
        &self,
        cx: &mut Context<'_>,
        wait: Wait,
        attempt: impl FnOnce(&mut mpstack_core::Stream<'_>) -> Result<T, StreamError>,
    ) -> Poll<io::Result<T>> {
        let turn = ready!(coop::poll_proceed(cx));
        let result = ready!(self.poll(cx, wait, attempt));
        turn.made_progress();
        Poll::Ready(result)
    }

    fn poll_read_into(
        &self,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.poll_in_turn(cx, Wait::Readable, |stream| {
            let before = buffer.filled().len();
            while buffer.remaining() > 0 {
                match stream.read_bytes(buffer.remaining()) {
                    Ok(Some(chunk)) => buffer.put_slice(&chunk),
                    // An error that follows data is reported by the next call.
                    Err(error) if buffer.filled().len() == before => return Err(error),
                    _ => break,
                }
            }
            Ok(())
        })
    }

    fn poll_write_from(
        &self,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.poll_in_turn(cx, Wait::Writable, |stream| {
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

impl AsyncRead for Stream {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.poll_read_into(cx, buffer)
    }
}

impl AsyncRead for OwnedReadHalf {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.0.poll_read_into(cx, buffer)
    }
}

/// Implements `AsyncWrite` for a type that is or holds a stream.
macro_rules! async_write {
    ($type:ty $(, $field:tt)?) => {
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
                self$(.$field)?.poll_write_from(cx, slices)
            }

            fn is_write_vectored(&self) -> bool {
                true
            }

            fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
                Poll::Ready(Ok(()))
            }

            fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
                self$(.$field)?.finish();
                Poll::Ready(self$(.$field)?.control.error().map_or(Ok(()), Err))
            }
        }
    };
}

async_write!(Stream);
async_write!(OwnedWriteHalf, 0);
