//! The buffer-based video player of Huang et al. (SIGCOMM 2014), which the ECF paper uses.

use std::time::Duration;

use crate::scenario::Dash;

/// How a video played.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Playback {
    /// The mean bit rate of the chunks, in Mbit/s.
    pub bitrate_mbit: f64,
    /// How long the picture stood still after it had started, in seconds.
    pub stalled_s: f64,
}

pub(super) struct Player<'a> {
    dash: &'a Dash,
    buffered: Duration,
    /// An index into the bit rates.
    level: usize,
    chunks: u32,
    bitrate_sum: f64,
    stalled: Duration,
}

impl<'a> Player<'a> {
    pub fn new(dash: &'a Dash) -> Self {
        Self {
            dash,
            buffered: Duration::ZERO,
            level: 0,
            chunks: 0,
            bitrate_sum: 0.0,
            stalled: Duration::ZERO,
        }
    }

    /// How long to wait for room in the buffer, and the size of the chunk to fetch then.
    pub fn next_chunk(&mut self) -> Option<(Duration, u64)> {
        let dash = self.dash;
        if dash.chunk * self.chunks >= dash.duration {
            return None;
        }
        let wait = (self.buffered + dash.chunk).saturating_sub(dash.buffer);
        self.buffered -= wait;
        self.level = self.choose_level();
        let bytes = dash.bitrates_mbit[self.level] * 1e6 / 8.0 * dash.chunk.as_secs_f64();
        Some((wait, bytes as u64))
    }

    /// The buffer maps linearly to a rate, and the player stays at its level until that rate
    /// passes a neighbouring one.
    fn choose_level(&self) -> usize {
        let rates = &self.dash.bitrates_mbit;
        let top = rates.len() - 1;
        let above_reservoir = self.buffered.saturating_sub(self.dash.reservoir);
        let fill = above_reservoir.div_duration_f64(self.dash.cushion);
        if fill >= 1.0 {
            return top;
        }
        let mapped = rates[0] + fill * (rates[top] - rates[0]);
        let at_most = rates.partition_point(|&rate| rate <= mapped) - 1;
        let at_least = rates.partition_point(|&rate| rate < mapped);
        self.level.max(at_most).min(at_least.max(at_most))
    }

    /// The chunk has arrived after `time`, while the video played on.
    pub fn on_chunk(&mut self, time: Duration) {
        if self.chunks > 0 {
            self.stalled += time.saturating_sub(self.buffered);
        }
        self.buffered = self.buffered.saturating_sub(time) + self.dash.chunk;
        self.chunks += 1;
        self.bitrate_sum += self.dash.bitrates_mbit[self.level];
    }

    pub fn playback(&self) -> Playback {
        Playback {
            bitrate_mbit: self.bitrate_sum / f64::from(self.chunks),
            stalled_s: self.stalled.as_secs_f64(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Plays with the buffer of Huang et al., for which they predict a mean bit rate equal to the
    /// link's, and no stall.
    fn play_at(link_mbit: f64) -> Playback {
        let dash = Dash {
            duration: Duration::from_secs(100_000),
            buffer: Duration::from_secs(240),
            reservoir: Duration::from_secs(90),
            cushion: Duration::from_secs(126),
            ..Dash::default()
        };
        let mut player = Player::new(&dash);
        while let Some((_, bytes)) = player.next_chunk() {
            player.on_chunk(Duration::from_secs_f64(bytes as f64 * 8e-6 / link_mbit));
        }
        player.playback()
    }

    #[test]
    fn bit_rate_follows_the_link() {
        for (link_mbit, expected) in [(0.8, 0.8), (3.0, 3.0), (6.0, 6.0), (100.0, 8.47)] {
            let playback = play_at(link_mbit);
            assert!(
                (playback.bitrate_mbit / expected - 1.0).abs() < 0.03,
                "{playback:?}"
            );
            assert_eq!(playback.stalled_s, 0.0);
        }
        // Each of the 19,999 later chunks takes 10 s, and the buffer covers 5 of them.
        assert_eq!(play_at(0.13).stalled_s.round(), 99_995.0);
    }
}
