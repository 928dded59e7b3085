//! Interrupt moderation for the TUN device, as network cards have it.
//!
//! A driver that wakes for every packet of a fast stream also acknowledges, and hands to the
//! application, one packet at a time. That costs both hosts more than the packets themselves. Under
//! such a stream it stops watching the device and reads it by the clock.

use std::io;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use mpstack_tun::{Readable, Timer};

/// The most that moderation delays a packet.
const PAUSE: Duration = Duration::from_micros(200);

/// It starts at this many full packets within [`WINDOW`], about 370 Mbit/s. Small packets never
/// count, so that requests and answers keep their latency.
const BUSY_PACKETS: u32 = 64;
const WINDOW: Duration = Duration::from_millis(2);
const FULL_PACKET: usize = 1000;

/// A pause that gathers fewer full packets than this was not worth its delay, and is the last.
const WORTHWHILE_PACKETS: u32 = 3;

pub(super) struct Moderation {
    timer: Readable<Timer>,
    phase: Phase,
    /// Full packets since `since`, or since the last pause.
    packets: u32,
    since: Instant,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Off,
    Paused,
    Reading,
}

impl Moderation {
    pub(super) fn new() -> io::Result<Self> {
        let timer = Readable::new(Timer::new()?)?;
        Ok(Self {
            timer,
            phase: Phase::Off,
            packets: 0,
            since: Instant::now(),
        })
    }

    /// Is ready unless a pause is under way.
    pub(super) fn poll_resumed(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.phase == Phase::Paused {
            std::task::ready!(self.timer.poll_event(cx))?;
            self.phase = Phase::Reading;
        }
        Poll::Ready(Ok(()))
    }

    pub(super) fn on_packet(&mut self, length: usize) {
        self.packets = self
            .packets
            .saturating_add(u32::from(length >= FULL_PACKET));
    }

    /// The device is empty. Returns whether a pause has begun.
    pub(super) fn on_drained(&mut self) -> io::Result<bool> {
        if self.packets == 0 && self.phase == Phase::Off {
            return Ok(false);
        }
        let now = Instant::now();
        let elapsed = now - self.since;
        let pause = match self.phase {
            Phase::Off if elapsed < WINDOW => return Ok(false),
            Phase::Off => WINDOW * self.packets >= elapsed * BUSY_PACKETS,
            _ => self.packets >= WORTHWHILE_PACKETS,
        };
        (self.packets, self.since) = (0, now);
        self.phase = if pause { Phase::Paused } else { Phase::Off };
        if pause {
            self.timer.start(PAUSE)?;
        }
        Ok(pause)
    }
}
