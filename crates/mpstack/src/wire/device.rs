//! A device that the application supplies.

use std::io;
use std::task::{Context, Poll};

use mpstack_core::{Checksum, Transmit};

use crate::Device;
use crate::batch_limit::BatchLimit;

pub(crate) struct DeviceWire {
    pub device: Box<dyn Device>,
    buffer: Vec<u8>,
}

impl DeviceWire {
    pub(crate) fn new(device: impl Device) -> Self {
        Self {
            device: Box::new(device),
            buffer: Vec::new(),
        }
    }

    pub(super) fn receive(
        &mut self,
        cx: &mut Context<'_>,
        mut deliver: impl FnMut(&[u8], Checksum),
    ) -> io::Result<bool> {
        let mut limit = BatchLimit::for_receiving();
        self.buffer.resize(u16::MAX.into(), 0);
        while limit.remains()
            && let Poll::Ready(length) = self.device.poll_receive(cx, &mut self.buffer)?
        {
            limit.spend(length);
            deliver(&self.buffer[..length], Checksum::Verify);
        }
        Ok(!limit.remains())
    }

    pub(super) fn send(&mut self, burst: &Transmit<'_>) -> io::Result<()> {
        let mut segment = Vec::new();
        (0..burst.segment_count()).try_for_each(|index| {
            segment.clear();
            burst.write_segment(index, &mut segment);
            self.device.send(&segment)
        })
    }
}
