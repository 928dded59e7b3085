//! Congestion control that the application supplies.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use mpstack_sched::Instant;

use super::{AckInfo, CongestionControl, Controller, RateSampler, Rtt, Window};

/// The largest window that TCP can offer (RFC 7323 2.3).
const MAX_WINDOW: u64 = 1 << 30;
/// In bytes per second. Any slower, and a full segment would look like a dead path.
const MIN_PACING_RATE: u64 = 1500;

/// Decides how much may be in flight on one path.
///
/// The window is in bytes. The stack starts it at ten segments, drops it to one after a timeout,
/// lets it decay while unused, and holds whatever the controller sets between two segments and
/// 1 GiB. If a method panics, the connection that made the controller fails, and no other.
pub trait CongestionController: Send {
    /// New data was acknowledged.
    fn on_ack(&mut self, window: &mut u64, ack: &AckReport);

    /// Data was lost. It is called once for all the losses of one window, and before a timeout's.
    fn on_loss(&mut self, window: &mut u64, now: Instant);

    /// The rate at which to space segments, in bytes per second. With `None` the window is spread
    /// over a little less than the round trip.
    fn pacing_rate(&self) -> Option<u64> {
        None
    }
}

/// What an acknowledgement tells a [`CongestionController`]. Sizes are in bytes.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct AckReport {
    /// When it arrived.
    pub now: Instant,
    /// What it acknowledged for the first time.
    pub acked: u64,
    /// What it showed to be lost.
    pub lost: u64,
    /// What is still in flight.
    pub in_flight: u64,
    /// The payload of a full segment.
    pub mss: u64,
    /// The round trip that it measured, unless it answers a retransmission.
    pub rtt: Option<Duration>,
    /// The smoothed round-trip time.
    pub srtt: Duration,
    /// The lowest recent round-trip time.
    pub min_rtt: Duration,
    /// The highest delivery rate of the last ten round trips, in bytes per second.
    pub delivery_rate: u64,
    /// Whether it is the first of a new round trip.
    pub starts_round: bool,
    /// Whether the window is in use and no loss is being repaired. Otherwise it should not grow.
    pub may_grow: bool,
}

/// Makes a [`CongestionController`] for each path.
#[derive(Clone)]
pub struct ControllerFactory {
    make: Arc<dyn Fn() -> Box<dyn CongestionController> + Send + Sync>,
    has_panicked: Arc<AtomicBool>,
}

impl ControllerFactory {
    /// Wraps a function that makes a controller.
    pub fn new(make: impl Fn() -> Box<dyn CongestionController> + Send + Sync + 'static) -> Self {
        Self {
            make: Arc::new(make),
            has_panicked: Arc::default(),
        }
    }

    /// The same factory, with its own record of panics.
    pub(crate) fn for_connection(&self) -> Self {
        Self {
            make: self.make.clone(),
            has_panicked: Arc::default(),
        }
    }

    pub(crate) fn has_panicked(&self) -> bool {
        self.has_panicked.load(Ordering::Relaxed)
    }

    fn guard<T>(&self, call: impl FnOnce() -> T) -> Option<T> {
        if self.has_panicked() {
            return None;
        }
        let result = catch_unwind(AssertUnwindSafe(call));
        (self.has_panicked).fetch_or(result.is_err(), Ordering::Relaxed);
        result.ok()
    }

    pub(crate) fn build(&self) -> Box<dyn Controller> {
        let reno = CongestionControl::Reno.build();
        match self.guard(|| (self.make)()) {
            Some(theirs) => Box::new(Custom {
                theirs,
                reno,
                factory: self.clone(),
            }),
            None => reno,
        }
    }
}

impl fmt::Debug for ControllerFactory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ControllerFactory").finish_non_exhaustive()
    }
}

struct Custom {
    theirs: Box<dyn CongestionController>,
    /// Takes over after a panic, because the rest of a group may still use the path.
    reno: Box<dyn Controller>,
    factory: ControllerFactory,
}

impl Controller for Custom {
    fn on_ack(&mut self, window: &mut Window, ack: &AckInfo<'_>) {
        let report = AckReport {
            now: ack.now,
            acked: ack.bytes,
            lost: ack.lost,
            in_flight: ack.in_flight,
            mss: window.mss,
            rtt: ack.rtt_sample,
            srtt: ack.rtt.smoothed(),
            min_rtt: ack.rtt.minimum(),
            delivery_rate: ack.rate.delivery_rate(),
            starts_round: ack.round_started,
            may_grow: ack.may_grow,
        };
        let mut cwnd = window.cwnd;
        match self
            .factory
            .guard(|| self.theirs.on_ack(&mut cwnd, &report))
        {
            Some(()) => window.cwnd = cwnd.clamp(2 * window.mss, MAX_WINDOW),
            None => self.reno.on_ack(window, ack),
        }
    }

    fn on_congestion(&mut self, now: Instant, window: &mut Window, used: u64) {
        let mut cwnd = window.cwnd;
        match self.factory.guard(|| self.theirs.on_loss(&mut cwnd, now)) {
            Some(()) => window.reduce_to(cwnd.min(MAX_WINDOW)),
            None => self.reno.on_congestion(now, window, used),
        }
    }

    fn pacing_rate(&self, window: &Window, rtt: &Rtt, rate: &RateSampler) -> u64 {
        match self.factory.guard(|| self.theirs.pacing_rate()).flatten() {
            Some(rate) => rate.clamp(MIN_PACING_RATE, 100 * MAX_WINDOW),
            None => self.reno.pacing_rate(window, rtt, rate),
        }
    }
}
