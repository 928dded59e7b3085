//! One queue of the TUN device.

use std::io;
use std::task::{Context, Poll};

use mpstack_core::{Checksum, Transmit};
use mpstack_tun::{Burst, Queue, Readable};

use super::Budget;

pub(crate) struct TunWire {
    queue: Readable<Queue>,
    incoming: Vec<u8>,
    segment: Vec<u8>,
}

impl TunWire {
    pub(super) fn new(queue: Queue) -> io::Result<Self> {
        Ok(Self {
            queue: Readable::new(queue)?,
            incoming: vec![0; Queue::BUFFER_SIZE],
            segment: Vec::new(),
        })
    }

    pub(super) fn offloads(&self) -> bool {
        self.queue.offloads()
    }

    pub(super) fn receive(
        &mut self,
        cx: &mut Context<'_>,
        mut deliver: impl FnMut(&[u8], Checksum),
    ) -> io::Result<bool> {
        let mut budget = Budget::default();
        while budget.remains() {
            let read = self
                .queue
                .poll_read(cx, |queue| queue.receive(&mut self.incoming));
            let Poll::Ready(read) = read else {
                return Ok(false);
            };
            let read = read.map_err(|error| {
                io::Error::new(error.kind(), format!("cannot read the TUN device: {error}"))
            })?;
            budget.spend(read.packet.len());
            let checksum = if read.checksum_trusted {
                Checksum::Trusted
            } else {
                Checksum::Verify
            };
            deliver(&self.incoming[read.packet], checksum);
        }
        Ok(true)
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
