//! The limit on one batch of packets.

/// How much a driver moves in one direction before other tasks get their turn.
///
/// A larger batch shares one acknowledgement and one wake-up among more packets, but its data
/// leaves the processor's cache before the application reads it.
pub(crate) struct BatchLimit {
    packets: usize,
    bytes: usize,
}

/// Linux's budget for one poll of a network card.
const PACKETS: usize = 64;

/// The byte limits matter only to bursts, and were chosen on `mpstack-lab bench`.
impl BatchLimit {
    pub(crate) fn for_receiving() -> Self {
        Self {
            packets: PACKETS,
            bytes: 1_000_000,
        }
    }

    pub(crate) fn for_sending() -> Self {
        Self {
            packets: PACKETS,
            bytes: 500_000,
        }
    }

    pub(crate) fn remains(&self) -> bool {
        self.packets > 0 && self.bytes > 0
    }

    pub(crate) fn spend(&mut self, bytes: usize) {
        self.spend_many(1, bytes);
    }

    pub(crate) fn spend_many(&mut self, packets: usize, bytes: usize) {
        self.packets = self.packets.saturating_sub(packets);
        self.bytes = self.bytes.saturating_sub(bytes);
    }
}
