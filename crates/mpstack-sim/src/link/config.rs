//! The settings of one direction of a link.

use std::time::Duration;

use super::Trace;

/// What limits a link's speed.
#[derive(Clone, Debug)]
pub(super) enum Capacity {
    BitsPerSecond(f64),
    Trace { trace: Trace, offset: Duration },
}

#[derive(Clone, Copy, Debug)]
pub(super) enum QueueLimit {
    Time(Duration),
    Packets(usize),
}

/// The settings of one direction of a link.
///
/// A new link has no delay, a 50 ms drop-tail queue and no faults. Probabilities run from 0 to 1.
#[derive(Clone, Debug)]
#[must_use]
pub struct LinkConfig {
    pub(super) capacity: Capacity,
    pub(super) queue: QueueLimit,
    pub(super) delay: Duration,
    pub(super) jitter: Duration,
    pub(super) loss: f64,
    pub(super) duplicate: f64,
    pub(super) reorder: f64,
    pub(super) reorder_by: Duration,
}

impl LinkConfig {
    /// A link of `mbit` Mbit/s, counted in whole Ethernet frames.
    ///
    /// # Panics
    /// If the rate is not positive.
    pub fn new(mbit: f64) -> Self {
        Self {
            capacity: fixed_rate(mbit),
            queue: QueueLimit::Time(Duration::from_millis(50)),
            delay: Duration::ZERO,
            jitter: Duration::ZERO,
            loss: 0.0,
            duplicate: 0.0,
            reorder: 0.0,
            reorder_by: Duration::ZERO,
        }
    }

    /// A link that replays `trace`, starting `offset` into it.
    pub fn from_trace(trace: Trace, offset: Duration) -> Self {
        Self {
            capacity: Capacity::Trace { trace, offset },
            ..Self::new(1.0)
        }
    }

    /// Replaces the rate or trace with a fixed rate.
    ///
    /// # Panics
    /// If the rate is not positive.
    pub fn rate(mut self, mbit: f64) -> Self {
        self.capacity = fixed_rate(mbit);
        self
    }

    /// Sets the one-way propagation delay.
    pub fn delay(mut self, delay: Duration) -> Self {
        self.delay = delay;
        self
    }

    /// Sizes the queue to what the link sends in `time`; for a trace, at its mean rate.
    pub fn queue(mut self, time: Duration) -> Self {
        self.queue = QueueLimit::Time(time);
        self
    }

    /// Sizes the queue in packets.
    pub fn queue_packets(mut self, packets: usize) -> Self {
        self.queue = QueueLimit::Packets(packets);
        self
    }

    /// Adds Gaussian noise of this deviation to each packet's delay. The delay is cut at zero,
    /// and packets keep their order.
    pub fn jitter(mut self, deviation: Duration) -> Self {
        self.jitter = deviation;
        self
    }

    /// Loses each packet with this probability.
    pub fn loss(mut self, probability: f64) -> Self {
        self.loss = probability;
        self
    }

    /// Delivers each packet twice with this probability.
    pub fn duplicate(mut self, probability: f64) -> Self {
        self.duplicate = probability;
        self
    }

    /// With this probability, holds a packet back for up to `by` while later ones pass it.
    pub fn reorder(mut self, probability: f64, by: Duration) -> Self {
        self.reorder = probability;
        self.reorder_by = by;
        self
    }

    /// The link's rate, or its trace's mean rate, in Mbit/s.
    pub fn mean_mbit(&self) -> f64 {
        match &self.capacity {
            Capacity::BitsPerSecond(rate) => rate / 1e6,
            Capacity::Trace { trace, .. } => trace.mean_mbit(),
        }
    }

    /// How many bytes and packets may be ahead of a packet that joins the queue.
    pub(super) fn queue_limits(&self) -> (usize, usize) {
        match self.queue {
            QueueLimit::Time(time) => {
                let bytes = self.mean_mbit() * 1e6 / 8.0 * time.as_secs_f64();
                (bytes as usize, usize::MAX)
            }
            QueueLimit::Packets(packets) => (usize::MAX, packets),
        }
    }
}

fn fixed_rate(mbit: f64) -> Capacity {
    assert!(mbit > 0.0, "a link's rate must be positive, not {mbit}");
    Capacity::BitsPerSecond(mbit * 1e6)
}
