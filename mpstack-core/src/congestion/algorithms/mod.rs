//! The congestion control algorithms, behind one trait. Each path has one controller.

mod ack_aggregation;
mod bbr;
mod coupled;
mod cubic;
mod custom;
mod hystart;
mod low_queue;
mod reno;

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use mpstack_sched::Instant;

pub use custom::{AckReport, CongestionController, ControllerFactory};

use super::rate::RateSampler;
use super::rtt::Rtt;

/// The first congestion window (RFC 6928).
pub(super) const INITIAL_SEGMENTS: u64 = 10;

// What `bbr` and `lowq` have in common. A gain is the pacing rate over the estimated rate.
/// 2 / ln 2, which doubles the rate in each round (BBR).
const STARTUP_GAIN: f64 = 2.885;
/// BBR's gain while it probes for bandwidth.
const PROBE_GAIN: f64 = 1.25;
/// For the first segments after idle. They are few, so they can probe harder without much queue.
const HEAD_GAIN: f64 = 1.5;
/// For the segments after those, where the buffer may be shallow: the excess fills it only slowly.
const GENTLE_GAIN: f64 = 1.03;
/// The least window, as in BBR.
const MIN_SEGMENTS: u64 = 4;
/// The least round trip that a window is sized for. A process cannot answer ACKs faster than it is
/// scheduled, however short the path.
const MIN_WINDOW_TIME: Duration = Duration::from_millis(1);

/// The congestion control algorithms.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum CongestionControl {
    /// RFC 5681, on each subflow by itself.
    Reno,
    /// RFC 9438 with HyStart++ (RFC 9406), on each subflow by itself.
    Cubic,
    /// Sends at the measured rate and keeps queues short. Random loss does not slow it.
    Bbr,
    /// Linked increases (RFC 6356): all subflows together take one Reno flow's share.
    Lia,
    /// Like [`Lia`](Self::Lia), and moves traffic to the best paths faster.
    Olia,
    /// Fills the path and holds its queue at a few milliseconds. It is not misled by random loss or
    /// policers, and takes about half of a link that a loss-based flow keeps full.
    #[default]
    LowQueue,
}

/// A name that is not one of [`CongestionControl::ALL`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UnknownCongestionControl(String);

impl std::fmt::Display for UnknownCongestionControl {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let name = &self.0;
        write!(
            f,
            "unknown congestion control {name:?}: use lowq, reno, cubic, bbr, lia or olia"
        )
    }
}

impl std::error::Error for UnknownCongestionControl {}

impl CongestionControl {
    /// Every algorithm.
    pub const ALL: &[Self] = &[
        Self::Reno,
        Self::Cubic,
        Self::Bbr,
        Self::Lia,
        Self::Olia,
        Self::LowQueue,
    ];

    /// The name that flags and files use.
    pub fn name(self) -> &'static str {
        match self {
            Self::Reno => "reno",
            Self::Cubic => "cubic",
            Self::Bbr => "bbr",
            Self::Lia => "lia",
            Self::Olia => "olia",
            Self::LowQueue => "lowq",
        }
    }

    pub(crate) fn is_coupled(self) -> bool {
        matches!(self, Self::Lia | Self::Olia)
    }

    pub(crate) fn build(self) -> Box<dyn Controller> {
        match self {
            Self::Reno => Box::new(reno::Aimd::new(reno::increase)),
            Self::Cubic => Box::new(cubic::Cubic::default()),
            Self::Bbr => Box::new(bbr::Bbr::default()),
            Self::Lia => Box::new(reno::Aimd::new(coupled::linked_increase)),
            Self::Olia => Box::new(reno::Aimd::new(coupled::opportunistic_increase)),
            Self::LowQueue => Box::new(low_queue::LowQueue::default()),
        }
    }
}

impl fmt::Display for CongestionControl {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}

impl FromStr for CongestionControl {
    type Err = UnknownCongestionControl;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let found = Self::ALL
            .iter()
            .find(|algorithm| algorithm.name().eq_ignore_ascii_case(name.trim()));
        found
            .copied()
            .ok_or_else(|| UnknownCongestionControl(name.to_owned()))
    }
}

fn bytes_in(rate: u64, time: Duration) -> u64 {
    (rate as f64 * time.as_secs_f64()) as u64
}

/// The pacing rate while `rate` is only a lower bound. As in BBR, it starts from the initial window.
fn startup_pacing_rate(rate: f64, window: &Window, rtt: &Rtt) -> f64 {
    let first_window = window.cwnd.min(INITIAL_SEGMENTS * window.mss) as f64;
    STARTUP_GAIN * rate.max(first_window / rtt.minimum().as_secs_f64())
}

/// The gain of an application-limited sender. After idle it sends the first segments faster than
/// the estimate, to detect a rate increase.
fn app_limited_gain(sampler: &RateSampler, buffer_may_be_shallow: bool) -> f64 {
    if sampler.in_head() {
        HEAD_GAIN
    } else if buffer_may_be_shallow {
        GENTLE_GAIN
    } else {
        PROBE_GAIN
    }
}

/// Sizes in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Window {
    pub cwnd: u64,
    pub ssthresh: u64,
    pub mss: u64,
}

impl Window {
    pub fn in_slow_start(&self) -> bool {
        self.cwnd < self.ssthresh
    }

    /// Sets both values after a loss.
    fn reduce_to(&mut self, bytes: u64) {
        self.ssthresh = bytes.max(2 * self.mss);
        self.cwnd = self.ssthresh;
    }
}

/// What coupled algorithms know of one subflow.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Sibling {
    pub cwnd: f64,
    /// In seconds.
    pub rtt: f64,
    pub bytes_between_losses: f64,
}

/// An ACK that delivered new data.
pub(crate) struct AckInfo<'a> {
    pub now: Instant,
    pub bytes: u64,
    pub lost: u64,
    pub prior_in_flight: u64,
    pub in_flight: u64,
    pub rtt: &'a Rtt,
    pub rtt_sample: Option<Duration>,
    /// The part of that sample that the ACK spent queueing on its way back.
    pub reverse_queue: Duration,
    /// Whether that sample met no queue of our own making.
    pub sent_into_empty_path: bool,
    pub rate: &'a RateSampler,
    pub round_started: bool,
    pub app_limited: bool,
    /// Whether the window is in use and no fast recovery is under way.
    pub may_grow: bool,
    pub own: Sibling,
    pub siblings: &'a [Sibling],
    /// When a path of the group was last [draining](Controller::is_draining).
    pub group_draining_at: Instant,
}

pub(crate) trait Controller: Send {
    fn on_ack(&mut self, window: &mut Window, ack: &AckInfo<'_>);

    /// Called once per window with loss. `used` is how much of the window was really in use.
    fn on_congestion(&mut self, now: Instant, window: &mut Window, used: u64);

    /// A voice or video call uses the path, so a short queue matters more than full throughput.
    fn on_call(&mut self, _now: Instant, _spare: f64) {}

    /// What the window has been cut by for a call's sake. Sparse senders may still use it.
    fn withheld(&self, _window: &Window) -> u64 {
        0
    }

    /// Called for every loss but those of a timeout. The last of the bytes left at `sent_at`.
    fn on_lost(&mut self, _bytes: u64, _sent_at: Instant) {}

    /// Follows [`Self::on_congestion`]; the sender then drops the window to one segment.
    fn on_timeout(&mut self, _window: &mut Window) {}

    fn on_recovery_end(&mut self, _window: &mut Window) {}

    /// The last loss was spurious, and the sender has restored the window.
    fn on_undo(&mut self) {}

    /// Data leaves again after `idle` without any.
    fn on_restart(&mut self, _idle: Duration) {}

    /// Whether it sends little on purpose, so that rate samples say nothing of the path.
    fn holds_back(&self) -> bool {
        false
    }

    /// Whether it is emptying its part of a queue, in which the group's other paths may have a part.
    fn is_draining(&self) -> bool {
        false
    }

    /// The bottleneck's rate in bytes per second, or 0 if unknown.
    fn link_rate(&self, rate: &RateSampler) -> u64 {
        rate.link_rate()
    }

    /// In bytes per second. The gains leave room for the window to grow, as Linux's do.
    fn pacing_rate(&self, window: &Window, rtt: &Rtt, _rate: &RateSampler) -> u64 {
        let gain = if window.in_slow_start() { 2.0 } else { 1.2 };
        (gain * window.cwnd as f64 / rtt.smoothed().as_secs_f64()) as u64
    }
}

#[cfg(test)]
pub(crate) mod test_path {
    use super::*;

    /// Feeds a controller whole windows of ACKs, one per segment of 1,000 bytes.
    pub struct TestPath {
        pub controller: Box<dyn Controller>,
        pub window: Window,
        pub now: Instant,
    }

    impl TestPath {
        pub fn new(algorithm: CongestionControl, segments: u64) -> Self {
            let window = Window {
                cwnd: segments * 1000,
                ssthresh: u64::MAX,
                mss: 1000,
            };
            Self {
                controller: algorithm.build(),
                window,
                now: Instant::ZERO,
            }
        }

        pub fn lose(&mut self) {
            let used = self.window.cwnd;
            self.controller
                .on_congestion(self.now, &mut self.window, used);
        }

        /// Returns the window after the round, in segments.
        pub fn round(&mut self, rtt_ms: u64) -> f64 {
            let sample = Duration::from_millis(rtt_ms);
            let (rtt, rate) = (Rtt::guess(sample), RateSampler::default());
            let segments = self.window.cwnd / 1000;
            for segment in 0..segments {
                self.now += sample / segments as u32;
                let ack = AckInfo {
                    now: self.now,
                    bytes: 1000,
                    lost: 0,
                    prior_in_flight: self.window.cwnd,
                    in_flight: self.window.cwnd,
                    rtt: &rtt,
                    rtt_sample: Some(sample),
                    reverse_queue: Duration::ZERO,
                    sent_into_empty_path: false,
                    rate: &rate,
                    round_started: segment == 0,
                    app_limited: false,
                    may_grow: true,
                    own: Sibling {
                        cwnd: self.window.cwnd as f64,
                        rtt: sample.as_secs_f64(),
                        bytes_between_losses: 1.0,
                    },
                    siblings: &[],
                    group_draining_at: Instant::ZERO,
                };
                self.controller.on_ack(&mut self.window, &ack);
            }
            self.window.cwnd as f64 / 1000.0
        }
    }
}
