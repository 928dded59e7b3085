//! The settings of one direction of a link.

use std::time::Duration;

use super::{DelayTrace, Trace, policer::Policer};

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
    Bytes(usize),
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
    pub(super) delays: Option<(DelayTrace, Duration)>,
    pub(super) codel: bool,
    pub(super) jitter: Duration,
    pub(super) loss: f64,
    pub(super) loss_burst: Duration,
    pub(super) policer: Option<Policer>,
    pub(super) grant_interval: Duration,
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
            delays: None,
            codel: false,
            jitter: Duration::ZERO,
            loss: 0.0,
            loss_burst: Duration::ZERO,
            policer: None,
            grant_interval: Duration::ZERO,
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

    /// Adds the delays of `trace` to that, starting `offset` into it. Packets keep their order.
    pub fn delays(mut self, trace: DelayTrace, offset: Duration) -> Self {
        self.delays = Some((trace, offset));
        self
    }

    /// Manages the queue with CoDel (RFC 8289), which aims for 5 ms. Its drops count as overflow.
    pub fn codel(mut self, enabled: bool) -> Self {
        self.codel = enabled;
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

    /// Keeps the queue at its present size in bytes when the rate changes, as a modem's memory does.
    pub fn fixed_queue(mut self) -> Self {
        if let QueueLimit::Time(_) = self.queue {
            self.queue = QueueLimit::Bytes(self.queue_limits().0);
        }
        self
    }

    /// Puts a token bucket in front of the queue. It starts full, fills at `mbit` Mbit/s, and drops
    /// each frame that it has no tokens for.
    ///
    /// # Panics
    /// If the rate is not positive.
    pub fn policer(mut self, mbit: f64, bucket_bytes: usize) -> Self {
        assert!(mbit > 0.0, "a policer's rate must be positive, not {mbit}");
        self.policer = Some(Policer {
            bits_per_second: mbit * 1e6,
            bucket_bytes,
        });
        self
    }

    /// Lets frames leave only once in each `interval`, together, as WiFi, LTE and cable do. The
    /// mean rate stays the same.
    pub fn grants(mut self, interval: Duration) -> Self {
        self.grant_interval = interval;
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

    /// Makes the [`loss`](Self::loss) come in bursts of this mean length, in which every packet is
    /// lost. They take up that share of the time.
    pub fn loss_bursts(mut self, mean: Duration) -> Self {
        self.loss_burst = mean;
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

    /// The rate that the link can keep up: its mean rate or its policer's, whichever is lower.
    pub fn sustained_mbit(&self) -> f64 {
        let policed = self.policer.map(|policer| policer.bits_per_second / 1e6);
        self.mean_mbit().min(policed.unwrap_or(f64::INFINITY))
    }

    /// The share of packets that are lost at random.
    pub fn loss_share(&self) -> f64 {
        self.loss
    }

    /// How many bytes and packets may be ahead of a packet that joins the queue.
    pub(super) fn queue_limits(&self) -> (usize, usize) {
        match self.queue {
            QueueLimit::Time(time) => {
                let bytes = self.mean_mbit() * 1e6 / 8.0 * time.as_secs_f64();
                (bytes as usize, usize::MAX)
            }
            QueueLimit::Packets(packets) => (usize::MAX, packets),
            QueueLimit::Bytes(bytes) => (bytes, usize::MAX),
        }
    }
}

fn fixed_rate(mbit: f64) -> Capacity {
    assert!(mbit > 0.0, "a link's rate must be positive, not {mbit}");
    Capacity::BitsPerSecond(mbit * 1e6)
}
