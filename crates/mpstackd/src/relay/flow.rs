//! A multipath stream as one end of a relay.

use std::{
    io,
    sync::Arc,
    task::{Context, Poll, Waker, ready},
};

use bytes::Bytes;
use mpstack::{Control, Stream};

use super::{
    CHUNK, End, Progress,
    declare::Declarer,
    throttle::{SMALL_MESSAGE, Throttle},
};
use crate::{
    devices::{Devices, Tap, Via},
    fair::Device,
    tally::Tally,
};

/// What carries a flow: a bare stream, or one inside the tunnel's records.
pub trait Framing: Send {
    fn stream(&self) -> &Stream;

    /// The fewest bytes on the stream that carry `size` bytes of the flow.
    fn wire_size(size: u64) -> u64;

    /// What to write to the stream for `data`, which is at most a [`CHUNK`].
    fn encode(&mut self, data: Bytes) -> io::Result<Bytes>;

    /// Ends the outbound direction, and returns what must still be written to do so.
    fn encode_end(&mut self) -> io::Result<Bytes>;

    /// See [`End::poll_read`].
    fn poll_decode(
        &mut self,
        cx: &mut Context<'_>,
        out: &mut Vec<Bytes>,
        limit: usize,
    ) -> Poll<io::Result<usize>>;
}

impl Framing for Stream {
    fn stream(&self) -> &Stream {
        self
    }

    fn wire_size(size: u64) -> u64 {
        size
    }

    fn encode(&mut self, data: Bytes) -> io::Result<Bytes> {
        Ok(data)
    }

    fn encode_end(&mut self) -> io::Result<Bytes> {
        self.finish();
        Ok(Bytes::new())
    }

    fn poll_decode(
        &mut self,
        cx: &mut Context<'_>,
        out: &mut Vec<Bytes>,
        limit: usize,
    ) -> Poll<io::Result<usize>> {
        self.poll_read_chunks(cx, out, limit)
    }
}

/// A stream or channel in use by one flow.
pub struct Flow<L> {
    // Dropped first, while the stream still has its figures.
    tap: Option<Tap>,
    // Dropped before the framing, whose own drop would close the stream cleanly.
    guard: CountedReset,
    framing: L,
    objects: Declarer,
    reading: Throttle,
    writing: Throttle,
    unencoded: Vec<Bytes>,
    /// Encoded bytes for which the stream had no room yet.
    unsent: Bytes,
    ended: bool,
    /// All that a failed stream still held, and whether a clean end followed.
    remains: Option<(Vec<Bytes>, bool)>,
}

struct CountedReset {
    stream: Option<Control>,
    tally: Arc<Tally>,
}

impl Drop for CountedReset {
    fn drop(&mut self) {
        if let Some(stream) = &self.stream {
            stream.abort();
            self.tally.reset.add(1);
        }
    }
}

impl<L: Framing> Flow<L> {
    pub fn new(framing: L, tally: &Arc<Tally>) -> Self {
        tally.relayed.add(1);
        framing.stream().control().start_flow().ok();
        let stream = Some(framing.stream().control().clone());
        Self {
            tap: None,
            guard: CountedReset {
                stream,
                tally: tally.clone(),
            },
            framing,
            objects: Declarer::default(),
            reading: Throttle::default(),
            writing: Throttle::default(),
            unencoded: Vec::new(),
            unsent: Bytes::new(),
            ended: false,
            remains: None,
        }
    }

    /// Sends on the device's behalf, and books its payload on it.
    pub fn use_for(&mut self, devices: &Arc<Devices>, device: Device) {
        let control = self.framing.stream().control();
        control.set_tenant(device.tenant()).ok();
        self.tap = Some(devices.tap(device, Via::Tunnel(control.clone())));
    }

    pub fn framing(&mut self) -> &mut L {
        &mut self.framing
    }

    /// The stream or channel of a flow that was released.
    pub fn into_framing(self) -> L {
        self.framing
    }

    fn encode(&mut self, data: Bytes) -> io::Result<Bytes> {
        self.objects.outbound(&data, L::wire_size, &mut |size| {
            // A stream that takes no more declarations still takes the bytes.
            let declared = self.framing.stream().declare_object(size).is_ok();
            if declared {
                self.guard.tally.count_object(size);
            }
            declared
        });
        if self.objects.became_tls() {
            self.framing.stream().control().guess_sizes().ok();
        }
        self.tap
            .iter()
            .for_each(|tap| tap.traffic.sent.add(data.len() as u64));
        self.writing.on_moved(data.len());
        self.framing.encode(data)
    }
}

impl<L: Framing> End for Flow<L> {
    fn poll_read(
        &mut self,
        cx: &mut Context<'_>,
        out: &mut Vec<Bytes>,
        limit: usize,
    ) -> Poll<io::Result<usize>> {
        if let Some((chunks, ends_cleanly)) = &mut self.remains {
            let len = chunks.iter().map(Bytes::len).sum();
            out.append(chunks);
            return Poll::Ready(match len > 0 || *ends_cleanly {
                true => Ok(len),
                false => Err(io::ErrorKind::ConnectionReset.into()),
            });
        }
        let before = out.len();
        let limit = limit.min(ready!(self.reading.poll_limit(cx)));
        let len = ready!(self.framing.poll_decode(cx, out, limit))?;
        self.reading.on_moved(len);
        self.tap
            .iter()
            .for_each(|tap| tap.traffic.received.add(len as u64));
        if len < SMALL_MESSAGE.min(limit) && !self.reading.is_bulk() {
            self.guard.tally.small_messages.add(1);
        }
        for chunk in &out[before..] {
            self.objects.inbound(chunk);
        }
        Poll::Ready(Ok(len))
    }

    fn share(&self) -> Option<usize> {
        self.framing.stream().control().send_buffer_size().ok()
    }

    fn queue(&mut self) -> &mut Vec<Bytes> {
        &mut self.unencoded
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        loop {
            while !self.unsent.is_empty() {
                ready!(self.framing.stream().poll_write_bytes(cx, &mut self.unsent))?;
            }
            // Even an empty handle can keep its buffer alive.
            self.unsent = Bytes::new();
            let data = match self.unencoded.first_mut() {
                None => return Poll::Ready(Ok(())),
                Some(long) if long.len() > CHUNK => long.split_to(CHUNK),
                Some(_) => self.unencoded.remove(0),
            };
            // In the tunnel an empty record would end the flow.
            if !data.is_empty() {
                self.unsent = self.encode(data)?;
            }
        }
    }

    fn poll_room(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<usize>> {
        ready!(self.poll_flush(cx))?;
        let room = ready!(self.framing.stream().poll_send_capacity(cx))?;
        self.writing.poll_limit(cx).map(|limit| Ok(room.min(limit)))
    }

    fn poll_end(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_flush(cx))?;
        if !self.ended {
            self.ended = true;
            self.unsent = self.framing.encode_end()?;
        }
        self.poll_flush(cx)
    }

    fn poll_failed(&mut self, cx: &mut Context<'_>) -> Poll<io::Error> {
        self.framing.stream().poll_failed(cx)
    }

    fn poll_delivered(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.framing.stream().poll_acknowledged(cx).map(drop)
    }

    fn progress(&self) -> Progress {
        let is_flushed = self.unencoded.is_empty() && self.unsent.is_empty();
        Progress::of_stream(self.framing.stream(), is_flushed)
    }

    /// The end of a tunnel's flow is a record, so only reading all of it tells.
    fn was_cut(&mut self) -> bool {
        let (_, ends_cleanly) = self.remains.get_or_insert_with(|| {
            let (mut chunks, mut cx) = (Vec::new(), Context::from_waker(Waker::noop()));
            loop {
                match self.framing.poll_decode(&mut cx, &mut chunks, CHUNK) {
                    Poll::Ready(Ok(1..)) => {}
                    last => return (chunks, matches!(last, Poll::Ready(Ok(0)))),
                }
            }
        });
        !*ends_cleanly
    }

    fn release(&mut self) {
        self.guard.stream = None;
    }
}

#[cfg(test)]
mod tests {
    use std::future::poll_fn;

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
        flow.queue().push(data.clone().into());
        let send = poll_fn(|cx| flow.poll_end(cx));
        tokio::try_join!(send, peer.read_to_end(&mut received))?;
        assert!(received == data);
        Ok(())
    }
}
