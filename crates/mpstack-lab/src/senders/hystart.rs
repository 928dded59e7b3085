//! NewReno (RFC 9002 7) with HyStart's test for delay (Ha and Rhee, 2011), as in quic-go and
//! Chromium's QUIC. It leaves slow start for good once a round's trips exceed the lowest ever seen.

use std::{
    any::Any,
    sync::Arc,
    time::{Duration, Instant},
};

use quinn_proto::{
    RttEstimator,
    congestion::{Controller, ControllerFactory},
};

const INITIAL_PACKETS: u64 = 32;
const DECREASE: f64 = 0.7;
/// So many ACKs at the start of each round trip are looked at.
const SAMPLES: u32 = 8;
/// The rise that ends slow start is an eighth of the lowest round trip, within these bounds.
const RISE: (Duration, Duration) = (Duration::from_millis(4), Duration::from_millis(16));

pub(super) struct Factory;

impl ControllerFactory for Factory {
    fn build(self: Arc<Self>, now: Instant, mtu: u16) -> Box<dyn Controller> {
        Box::new(HyStart {
            mtu: mtu.into(),
            window: (INITIAL_PACKETS * u64::from(mtu)) as f64,
            in_slow_start: true,
            recovery_began: now,
            newest: None,
            round: (now, 0, Duration::MAX),
        })
    }
}

#[derive(Clone)]
struct HyStart {
    mtu: u64,
    window: f64,
    in_slow_start: bool,
    recovery_began: Instant,
    /// When the last packet that this ACK reports had left, and the lowest round trip ever.
    newest: Option<(Instant, Duration)>,
    /// When the round began, its samples so far, and the lowest of them.
    round: (Instant, u32, Duration),
}

impl Controller for HyStart {
    fn on_ack(
        &mut self,
        _: Instant,
        sent: Instant,
        bytes: u64,
        app_limited: bool,
        rtt: &RttEstimator,
    ) {
        self.newest = Some((sent, rtt.min()));
        if !app_limited && sent > self.recovery_began {
            let gain = if self.in_slow_start {
                1.0
            } else {
                self.mtu as f64 / self.window
            };
            self.window += gain * bytes as f64;
        }
    }

    fn on_end_acks(&mut self, now: Instant, _: u64, _: bool, _: Option<u64>) {
        let Some((sent, lowest)) = self.newest.take() else {
            return;
        };
        if sent > self.round.0 {
            self.round = (now, 0, Duration::MAX);
        }
        let (_, samples, least) = &mut self.round;
        (*samples, *least) = (*samples + 1, (now - sent).min(*least));
        if *samples == SAMPLES && *least > lowest + (lowest / 8).clamp(RISE.0, RISE.1) {
            self.in_slow_start = false;
        }
    }

    fn on_congestion_event(&mut self, now: Instant, sent: Instant, _: bool, _: u64) {
        if sent > self.recovery_began {
            self.window = (DECREASE * self.window).max(2.0 * self.mtu as f64);
            (self.recovery_began, self.in_slow_start) = (now, false);
        }
    }

    fn on_mtu_update(&mut self, mtu: u16) {
        self.mtu = mtu.into();
    }

    fn window(&self) -> u64 {
        self.window as u64
    }

    fn clone_box(&self) -> Box<dyn Controller> {
        Box::new(self.clone())
    }

    fn initial_window(&self) -> u64 {
        INITIAL_PACKETS * self.mtu
    }

    fn into_any(self: Box<Self>) -> Box<dyn Any> {
        self
    }
}
