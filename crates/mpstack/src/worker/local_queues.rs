//! Telling the schedulers that ask how many packets wait in each uplink's qdisc.

use std::net::IpAddr;
use std::time::Duration;

use mpstack_core::{Endpoint, Instant};

use crate::platform::QueueReader;

/// A reading takes some microseconds for each uplink, so this keeps them to a few percent of a core.
const INTERVAL: Duration = Duration::from_micros(250);

/// They are read only when the worker transmits, so an idle stack makes no system calls for them.
#[derive(Default)]
pub(crate) struct LocalQueues {
    /// Some scheduler reads them.
    pub wanted: bool,
    queues: Vec<LocalQueue>,
    next_reading: Instant,
}

struct LocalQueue {
    source: IpAddr,
    read: QueueReader,
    packets: u32,
}

impl LocalQueues {
    pub(crate) fn watch(&mut self, source: IpAddr, read: QueueReader) {
        self.forget(source);
        self.queues.push(LocalQueue {
            source,
            read,
            packets: 0,
        });
    }

    pub(super) fn forget(&mut self, source: IpAddr) {
        self.queues.retain(|queue| queue.source != source);
    }

    pub(super) fn last_reading(&self, source: IpAddr) -> u32 {
        self.queues
            .iter()
            .find(|queue| queue.source == source)
            .map_or(0, |queue| queue.packets)
    }

    pub(super) fn feed(&mut self, now: Instant, endpoint: &mut Endpoint) {
        if !self.wanted || now < self.next_reading {
            return;
        }
        self.next_reading = now + INTERVAL;
        for queue in &mut self.queues {
            queue.packets = (queue.read)();
            endpoint.set_local_queue(queue.source, queue.packets);
        }
    }
}
