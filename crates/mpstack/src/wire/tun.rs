//! One queue of the TUN device.

use std::io;
use std::task::{Context, Poll};

use mpstack_core::{Checksum, Transmit};
use mpstack_tun::{Burst, Queue, Readable, UdpBurst};

use super::Packet;
use super::buffers::Buffers;
use super::moderation::Moderation;
use crate::batch_limit::BatchLimit;

/// A smaller packet is copied, or its buffer would waste more than a quarter.
const MIN_LENT: usize = Queue::BUFFER_SIZE / 4 * 3;

pub(crate) struct TunWire {
    queue: Readable<Queue>,
    moderation: Moderation,
    incoming: Buffers,
    segment: Vec<u8>,
    queued: UdpBurst,
}

impl TunWire {
    pub(super) fn new(queue: Queue) -> io::Result<Self> {
        Ok(Self {
            queue: Readable::new(queue)?,
            moderation: Moderation::new()?,
            incoming: Buffers::new(),
            segment: Vec::new(),
            queued: UdpBurst::default(),
        })
    }

    pub(super) fn offloads(&self) -> bool {
        self.queue.offloads()
    }

    pub(super) fn receive(
        &mut self,
        cx: &mut Context<'_>,
        mut deliver: impl FnMut(Packet<'_>, Checksum),
    ) -> io::Result<bool> {
        let mut limit = BatchLimit::for_receiving();
        while limit.remains() && self.moderation.poll_resumed(cx)?.is_ready() {
            match self
                .queue
                .poll_read(cx, |queue| queue.receive(&mut self.incoming.current))
            {
                Poll::Ready(Ok(read)) => {
                    limit.spend(read.packet.len());
                    self.moderation.on_packet(read.packet.len());
                    let trusted = read.checksum_trusted;
                    let checksum = if trusted {
                        Checksum::Trusted
                    } else {
                        Checksum::Verify
                    };
                    if read.packet.len() < MIN_LENT {
                        deliver(
                            Packet::Borrowed(&self.incoming.current[read.packet]),
                            checksum,
                        );
                    } else {
                        let deliver = |packet: &_| deliver(Packet::Shared(packet), checksum);
                        self.incoming.lend(read.packet, deliver);
                    }
                }
                Poll::Ready(Err(error)) => {
                    let message = format!("cannot read the TUN device: {error}");
                    return Err(io::Error::new(error.kind(), message));
                }
                Poll::Pending if self.moderation.on_drained()? => self.queue.unwatch(),
                Poll::Pending if self.queue.is_watched() => break,
                Poll::Pending => self.queue.watch()?,
            }
        }
        Ok(!limit.remains())
    }

    pub(super) fn queue_packet(&mut self, packet: Vec<u8>) -> io::Result<()> {
        let flushed = if self.queued.takes(&packet) {
            Ok(())
        } else {
            self.flush()
        };
        self.queued.push(packet);
        flushed
    }

    pub(super) fn flush(&mut self) -> io::Result<()> {
        self.queue.send_udp_burst(&mut self.queued)
    }

    pub(super) fn send(&mut self, burst: &Transmit<'_>) -> io::Result<()> {
        let queue = &self.queue;
        if queue.offloads() {
            return queue.send_burst(Burst {
                header: burst.header(),
                tcp_offset: burst.tcp_offset(),
                segment_size: (burst.segment_count() > 1).then(|| burst.segment_size()),
                payload: burst.payload(),
            });
        }
        (0..burst.segment_count()).try_for_each(|index| {
            self.segment.clear();
            burst.write_segment(index, &mut self.segment);
            queue.send_packet(&self.segment)
        })
    }
}
