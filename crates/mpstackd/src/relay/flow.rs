//! The multipath side of one relayed connection.

use std::{
    future::poll_fn,
    io,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use mpstack::{Control, Stream};

use super::{Buffer, CHUNK, Link, declare::Declarer};
use crate::daemon::Tally;

/// A link in use. Dropping it resets the stream; only [`Flow::into_link`] avoids that.
pub struct Flow<L> {
    // Dropped before the link, whose own drop would close the stream cleanly.
    guard: ResetOnDrop,
    link: L,
    objects: Declarer,
    /// Encoded bytes for which the stream had no room yet.
    unsent: Bytes,
    ended: bool,
}

struct ResetOnDrop {
    stream: Option<Control>,
    tally: Arc<Tally>,
}

impl Drop for ResetOnDrop {
    fn drop(&mut self) {
        if let Some(stream) = &self.stream {
            stream.abort();
            self.tally.reset.add(1);
        }
    }
}

impl<L: Link> Flow<L> {
    pub fn new(link: L, tally: &Arc<Tally>) -> Self {
        tally.relayed.add(1);
        let stream = Some(link.stream().control().clone());
        Self {
            guard: ResetOnDrop {
                stream,
                tally: tally.clone(),
            },
            link,
            objects: Declarer::default(),
            unsent: Bytes::new(),
            ended: false,
        }
    }

    pub fn stream(&self) -> &Stream {
        self.link.stream()
    }

    /// Waits until more can be sent, and says how much.
    pub fn poll_room(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<usize>> {
        ready!(self.poll_flush(cx))?;
        self.link
            .stream()
            .poll_send_capacity(cx)
            .map_ok(|room| room.min(CHUNK))
    }

    /// Queues the first `len` bytes of `buffer`. What was queued before must have been flushed.
    pub fn send(&mut self, buffer: Buffer, len: usize) -> io::Result<()> {
        debug_assert!(self.unsent.is_empty() && (1..=CHUNK).contains(&len));
        self.objects
            .outbound(&buffer[..len], L::wire_size, &mut |size| {
                // A stream that takes no more declarations still takes the bytes.
                let declared = self.link.stream().declare_object(size).is_ok();
                if declared {
                    self.guard.tally.count_object(size);
                }
                declared
            });
        self.unsent = self.link.encode(buffer, len)?;
        Ok(())
    }

    /// Queues what a proxy's client sent behind its request, however much of it was read.
    pub async fn send_early(&mut self, data: &[u8]) -> io::Result<()> {
        for chunk in data.chunks(CHUNK) {
            poll_fn(|cx| self.poll_flush(cx)).await?;
            self.send_copy(chunk)?;
        }
        Ok(())
    }

    /// Like [`Self::send`] for bytes that lie elsewhere.
    pub(super) fn send_copy(&mut self, data: &[u8]) -> io::Result<()> {
        if data.is_empty() {
            return Ok(());
        }
        let mut buffer = Buffer::take();
        buffer[..data.len()].copy_from_slice(data);
        self.send(buffer, data.len())
    }

    pub fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.unsent.is_empty() {
            ready!(self.link.stream().poll_write_bytes(cx, &mut self.unsent))?;
            if self.unsent.is_empty() {
                // Even an empty handle can keep its buffer alive.
                self.unsent = Bytes::new();
            }
        }
        Poll::Ready(Ok(()))
    }

    /// Ends the outbound direction cleanly.
    pub fn poll_end(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_flush(cx))?;
        if !self.ended {
            self.ended = true;
            self.unsent = self.link.encode_end()?;
        }
        self.poll_flush(cx)
    }

    /// Fills the empty `out` with inbound bytes, or leaves it empty at their clean end.
    pub fn poll_receive(
        &mut self,
        cx: &mut Context<'_>,
        out: &mut Vec<Bytes>,
    ) -> Poll<io::Result<()>> {
        ready!(self.link.poll_decode(cx, out))?;
        out.iter().for_each(|chunk| self.objects.inbound(chunk));
        Poll::Ready(Ok(()))
    }

    /// For a flow whose two directions have both ended cleanly.
    pub fn into_link(mut self) -> L {
        self.guard.stream = None;
        self.link
    }
}

#[cfg(test)]
mod tests {
    use mpstack::{Stack, memory::Network};
    use tokio::io::AsyncReadExt;

    use super::*;

    #[tokio::test]
    async fn early_data_may_be_longer_than_a_buffer() -> io::Result<()> {
        let network = Network::new();
        let host = |n| Stack::builder().build_in_memory(&[network.link("eth0", [10, 0, 0, n])]);
        let listener = host(1)?.listen("10.0.0.1:80").await?;
        let mut flow = Flow::new(host(2)?.connect("10.0.0.1:80").await?, &Arc::default());
        let (mut peer, _) = listener.accept().await?;

        let (data, mut received) = (b"abc".repeat(CHUNK), Vec::new());
        let send = async {
            flow.send_early(&data).await?;
            poll_fn(|cx| flow.poll_end(cx)).await
        };
        tokio::try_join!(send, peer.read_to_end(&mut received))?;
        assert!(received == data);
        Ok(())
    }
}
