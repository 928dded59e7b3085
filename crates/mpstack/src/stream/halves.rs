//! The two directions of a stream, owned apart.

use std::future::poll_fn;
use std::io;
use std::sync::Arc;

use bytes::Bytes;

use super::{Control, Stream};
use crate::Frame;

/// The receiving direction of a [`Stream`]. The rest of the stream is behind `as_ref`.
#[derive(Debug)]
pub struct OwnedReadHalf(pub(super) Arc<Stream>);

/// The sending direction of a [`Stream`]. The rest of the stream is behind `as_ref`.
///
/// Dropping it ends that direction cleanly. To pass a failure on, [abort](Control::abort) first.
#[derive(Debug)]
pub struct OwnedWriteHalf(pub(super) Arc<Stream>);

pub(super) fn split(stream: Stream) -> (OwnedReadHalf, OwnedWriteHalf) {
    let stream = Arc::new(stream);
    (OwnedReadHalf(stream.clone()), OwnedWriteHalf(stream))
}

impl OwnedReadHalf {
    /// See [`Stream::read_bytes`].
    pub async fn read_bytes(&mut self, max: usize) -> io::Result<Option<Bytes>> {
        poll_fn(|cx| self.0.poll_read_bytes(cx, max)).await
    }

    /// See [`Stream::peek`].
    pub async fn peek(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        poll_fn(|cx| self.0.poll_peek(cx, buffer)).await
    }

    /// See [`Stream::read_chunks`].
    pub async fn read_chunks(&mut self, chunks: &mut Vec<Bytes>, max: usize) -> io::Result<usize> {
        poll_fn(|cx| self.0.poll_read_chunks(cx, chunks, max)).await
    }

    /// See [`Stream::control`].
    pub fn control(&self) -> &Control {
        self.0.control()
    }
}

impl OwnedWriteHalf {
    /// See [`Stream::write_bytes`].
    pub async fn write_bytes(&mut self, data: &mut Bytes) -> io::Result<()> {
        self.0.write_all_bytes(data).await
    }

    /// See [`Stream::send_frame`].
    pub async fn send_frame(&mut self, frame: Frame) -> io::Result<u64> {
        poll_fn(|cx| self.0.poll_send_frame(cx, &frame)).await
    }

    /// See [`Stream::send_capacity`].
    pub async fn send_capacity(&mut self) -> io::Result<usize> {
        poll_fn(|cx| self.0.poll_send_capacity(cx)).await
    }

    /// See [`Stream::acknowledged`].
    pub async fn acknowledged(&mut self) -> io::Result<()> {
        poll_fn(|cx| self.0.poll_acknowledged(cx)).await
    }

    /// See [`Stream::control`].
    pub fn control(&self) -> &Control {
        self.0.control()
    }
}

impl Drop for OwnedWriteHalf {
    fn drop(&mut self) {
        self.0.finish();
    }
}

impl AsRef<Stream> for OwnedReadHalf {
    fn as_ref(&self) -> &Stream {
        &self.0
    }
}

impl AsRef<Stream> for OwnedWriteHalf {
    fn as_ref(&self) -> &Stream {
        &self.0
    }
}
