//! Whether a flow sends in bursts, as a video sends its frames, and where each begins.

use std::time::Duration;

use mpstack_sched::Instant;

/// A pause this long ends a burst. A radio link's grants bunch a steady flow at shorter intervals.
const PAUSE: Duration = Duration::from_millis(9);
/// A frame has at least this many bytes. Less is not worth splitting.
const MIN_FRAME: u64 = 8000;
/// A flow that has not paused for this long is a stream, and a declaration lapses after such a pause.
const MAX_BURST_TIME: Duration = Duration::from_millis(100);
/// A frame adds one to the score, and any other burst takes two off.
const FRAMED_SCORE: u8 = 3;
const MAX_SCORE: u8 = 8;
/// QUIC pads its first datagrams to this size (RFC 9000 14.1).
const OPENING_SIZE: usize = 1200;
/// No handshake is so many datagrams of one size. A stream at a fixed rate is.
const UNIFORM_DATAGRAMS: u8 = 32;

/// How a flow began.
#[derive(Clone, Copy, Default, PartialEq)]
enum Start {
    #[default]
    Unknown,
    /// Its first burst has begun as QUIC's does.
    Padded,
    /// That burst was no frame. Its later ones are windows and a pacer's, and no frames either.
    Handshake,
    Other,
}

#[derive(Default)]
pub(super) struct Cadence {
    start: Start,
    /// The size of all its datagrams so far, and their number.
    uniform: Option<(u64, u8)>,
    began_at: Instant,
    last_at: Instant,
    bytes: u64,
    score: u8,
    /// The bytes of a declared burst that have yet to come.
    declared: u64,
}

/// Where a datagram stands in its burst.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Position {
    pub is_first: bool,
    /// The bytes that will follow, if the application has declared them.
    pub remaining: Option<u64>,
}

impl Cadence {
    /// The next `bytes` are one burst, whatever came before.
    pub fn declare(&mut self, now: Instant, bytes: u64) {
        (self.began_at, self.last_at) = (now, now);
        // The scheduler keeps the flow between declarations, and with it what it has learned.
        (self.bytes, self.declared, self.score) = (0, bytes, MAX_SCORE);
    }

    /// Whether it may yet prove to be QUIC, or has.
    pub fn began_padded(&self) -> bool {
        matches!(self.start, Start::Padded | Start::Handshake)
    }

    /// Whether it began as QUIC does.
    pub fn began_with_handshake(&self) -> bool {
        self.start == Start::Handshake
    }

    /// Notes a datagram. Returns its position if it belongs to a frame or to a declared burst.
    pub fn on_datagram(&mut self, now: Instant, bytes: u64) -> Option<Position> {
        let pause = now.since(self.last_at);
        if pause >= MAX_BURST_TIME {
            self.declared = 0;
        }
        let is_declared = self.declared > 0;
        self.uniform = match self.start {
            Start::Unknown => Some((bytes, 1)),
            _ => (self.uniform.filter(|&(size, _)| size == bytes))
                .map(|(size, count)| (size, count.saturating_add(1))),
        };
        self.start = match self.start {
            _ if self.uniform == Some((bytes, UNIFORM_DATAGRAMS)) => Start::Other,
            Start::Unknown if bytes >= OPENING_SIZE as u64 => Start::Padded,
            Start::Unknown => Start::Other,
            Start::Padded if self.bytes >= MIN_FRAME => Start::Other,
            Start::Padded if pause >= PAUSE => Start::Handshake,
            start => start,
        };
        if pause >= PAUSE && !is_declared {
            let was_frame = self.bytes >= MIN_FRAME && self.last_at.since(self.began_at) < pause;
            self.score = match was_frame && self.start != Start::Handshake {
                true => (self.score + 1).min(MAX_SCORE),
                false => self.score.saturating_sub(2),
            };
            (self.began_at, self.bytes) = (now, 0);
        } else if !is_declared && now.since(self.began_at) >= MAX_BURST_TIME {
            self.score = 0;
        }
        let is_first = self.bytes == 0;
        (self.last_at, self.bytes) = (now, self.bytes + bytes);
        self.declared = self.declared.saturating_sub(bytes);
        (is_declared || self.score >= FRAMED_SCORE).then_some(Position {
            is_first,
            remaining: is_declared.then_some(self.declared),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 20 bursts, of `count` datagrams `gap_us` apart every `period_ms`, are frames.
    fn frames(count: u64, gap_us: u64, period_ms: u64) -> usize {
        let mut cadence = Cadence::default();
        let times = (1..=20).flat_map(|burst| {
            (0..count).map(move |index| 1000 * period_ms * burst + gap_us * index)
        });
        let positions =
            times.filter_map(|us| cadence.on_datagram(Instant::from_nanos(1000 * us), 1200));
        positions.filter(|position| position.is_first).count()
    }

    #[test]
    fn a_video_is_known_after_three_frames_and_nothing_else_is_taken_for_one() {
        assert_eq!([frames(21, 10, 33), frames(10, 200, 16)], [17, 17]);
        // Small bursts, a stream in grants of 8 ms, and a paced sender that pauses for its window.
        let others = [frames(3, 10, 33), frames(30, 0, 8), frames(40, 1000, 50)];
        assert_eq!(others, [0; 3]);
    }

    #[test]
    fn the_windows_that_follow_a_padded_handshake_are_no_frames() {
        for (first, are_frames) in [(1250, false), (100, true), (1200, true)] {
            let mut cadence = Cadence::default();
            cadence.on_datagram(Instant::ZERO, first);
            let times = (20..200).map(|index| Duration::from_millis(index / 20 * 50));
            let last = times
                .map(|at| cadence.on_datagram(Instant::ZERO + at, 1200))
                .last();
            assert_eq!(last.flatten().is_some(), are_frames);
        }
    }

    #[test]
    fn a_declared_burst_counts_at_once_and_lapses_if_the_rest_never_comes() {
        let at = |ms| Instant::ZERO + Duration::from_millis(ms);
        let mut cadence = Cadence::default();
        cadence.declare(at(0), 5000);
        let seen = [0, 20, 200].map(|ms| cadence.on_datagram(at(ms), 1000));
        let seen = seen.map(|position| position.map(|at| (at.is_first, at.remaining)));
        assert_eq!(
            seen,
            [
                Some((true, Some(4000))),
                Some((false, Some(3000))),
                Some((true, None))
            ]
        );
    }
}
