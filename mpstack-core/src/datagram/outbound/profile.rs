//! What a flow does, and so how it is treated. Only sizes and times count, since a call may be
//! inside a VPN. Rates are bytes per second.

use std::time::Duration;

use mpstack_sched::Instant;

/// A flow is thin up to this rate, which covers voice and games, and in bursts of up to [`THIN_BURST`].
const THIN_RATE: f64 = 64_000.0;
const THIN_BURST: f64 = 12_000.0;
/// Uncompressed speech inside a VPN stays below this.
const VOICE_RATE: f64 = 24_000.0;
/// A flow is new for so many datagrams.
const NEW_DATAGRAMS: u8 = 4;
/// Datagrams that come this close together are a burst.
const BURST_GAP: Duration = Duration::from_millis(5);
/// A rate has grown once it exceeds the old one by this factor, plus this much.
const GROWTH: (f64, f64) = (1.25, 4000.0);
/// In seconds: longer than a radio's fade.
const PEAK_MEMORY: f64 = 10.0;
/// A greedy flow is first tried again after this long. The time doubles, up to [`MAX_DOUBLINGS`] times.
const RETRY_TIME: Duration = Duration::from_secs(2);
const MAX_DOUBLINGS: u8 = 4;
/// Audio and reports are smaller than the first of these sizes, and video mostly larger than the second.
const SMALL: usize = 400;
const LARGE: usize = 800;
/// A video call has this many datagrams of each size in every [`WINDOW`], and a small one at least
/// for every [`LARGE_PER_SMALL`]. It never pauses for [`PAUSE`] while it is being recognised.
const MEDIA_DATAGRAMS: u32 = 10;
const LARGE_PER_SMALL: u32 = 25;
const WINDOW: Duration = Duration::from_secs(1);
const PAUSE: Duration = Duration::from_millis(150);

/// A rate, averaged over about so many milliseconds.
#[derive(Default)]
pub(super) struct Mean<const MILLIS: u32> {
    pub rate: f64,
}

impl<const MILLIS: u32> Mean<MILLIS> {
    /// `bytes` came after a `pause` in seconds.
    pub fn add(&mut self, pause: f64, bytes: f64) {
        let span = f64::from(MILLIS) / 1000.0;
        self.rate = (span * self.rate + bytes) / (span + pause);
    }
}

/// Who keeps its place when a budget is short.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Rank {
    /// It asks for more than it has had.
    Growing,
    /// It does not, or it is like a voice call that has just begun.
    Steady,
    /// Steady, slow and in small datagrams.
    Voice,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Conduct {
    /// It has not outgrown the favoured share.
    #[default]
    Modest,
    /// It has, and takes its turn with bulk traffic.
    Greedy { retry_at: Instant },
    /// It is favoured again for as long as it does not grow beyond this rate. A sender that its
    /// window limits speeds up as soon as its queue drains; one that its application limits does not.
    OnTrial { rate: f64 },
}

/// The sizes of the datagrams in one [`WINDOW`].
#[derive(Default)]
struct Mix {
    began_at: Instant,
    small: u32,
    large: u32,
    has_paused: bool,
}

#[derive(Default)]
pub(super) struct Profile {
    datagrams: u8,
    last_at: Instant,
    pause: Duration,
    /// What it has lately sent beyond [`THIN_RATE`].
    excess: f64,
    is_fat: bool,
    is_small: bool,
    offered: Mean<500>,
    /// The highest of that rate, fading over [`PEAK_MEMORY`].
    peak: f64,
    favoured: Mean<2000>,
    conduct: Conduct,
    demotions: u8,
    mix: Mix,
    is_media: bool,
}

fn has_grown(rate: f64, from: f64) -> bool {
    rate > GROWTH.0 * from + GROWTH.1
}

impl Profile {
    /// Notes a datagram of `length` bytes, which costs `cost` on the wire.
    pub fn on_datagram(&mut self, now: Instant, length: usize, cost: usize) {
        self.pause = match self.datagrams {
            0 => WINDOW,
            _ => now.since(self.last_at),
        };
        let pause = self.pause.as_secs_f64();
        let left = (self.excess - THIN_RATE * pause).max(0.0);
        self.excess = (left + cost as f64).min(2.0 * THIN_BURST);
        self.is_fat = self.excess > THIN_BURST || (self.is_fat && left > 0.0);
        self.offered.add(pause, cost as f64);
        self.peak = (self.peak * PEAK_MEMORY / (PEAK_MEMORY + pause)).max(self.offered.rate);
        self.favoured.add(pause, 0.0);
        (self.last_at, self.is_small) = (now, length < SMALL);
        self.datagrams = self.datagrams.saturating_add(1);
        self.count_size(now, length);
        if let Conduct::OnTrial { rate } = self.conduct
            && has_grown(self.offered.rate, rate)
            && !self.is_media
        {
            self.demote(now);
        }
    }

    fn count_size(&mut self, now: Instant, length: usize) {
        if now.since(self.mix.began_at) >= WINDOW || self.pause >= WINDOW {
            let Mix { small, large, .. } = self.mix;
            let has_both = small.min(large) >= MEDIA_DATAGRAMS && !self.mix.has_paused;
            let is_transfer = large > LARGE_PER_SMALL * small;
            self.is_media = (self.is_media || has_both) && !is_transfer && self.pause < WINDOW;
            self.mix = Mix {
                began_at: now,
                ..Mix::default()
            };
        } else {
            self.mix.has_paused |= self.pause >= PAUSE;
        }
        self.mix.small += u32::from(length < SMALL);
        self.mix.large += u32::from(length >= LARGE);
    }

    /// The last datagram goes ahead of bulk traffic.
    pub fn on_favoured(&mut self, cost: usize) {
        self.favoured.add(0.0, cost as f64);
    }

    pub fn demote(&mut self, now: Instant) {
        let retry_at = now + RETRY_TIME * (1 << self.demotions);
        self.conduct = Conduct::Greedy { retry_at };
        self.demotions = (self.demotions + 1).min(MAX_DOUBLINGS);
    }

    /// Begins a trial, if one is due and `admits` has room for the flow's rate.
    pub fn retry(&mut self, now: Instant, admits: impl FnOnce(f64) -> bool) {
        let rate = self.offered.rate;
        if let Conduct::Greedy { retry_at } = &mut self.conduct
            && *retry_at <= now
        {
            *retry_at = now + RETRY_TIME;
            if (self.is_small && !self.is_fat) || admits(rate) {
                self.conduct = Conduct::OnTrial { rate };
            }
        }
    }

    pub fn last_at(&self) -> Instant {
        self.last_at
    }

    pub fn rate(&self) -> f64 {
        self.offered.rate
    }

    /// The flow's rate if its datagram of `length` bytes is a part of a call's video, and else zero.
    pub fn video_rate(&self, length: usize) -> f64 {
        match self.is_media() && length >= SMALL {
            true => self.rate(),
            false => 0.0,
        }
    }

    pub fn peak_rate(&self) -> f64 {
        self.peak
    }

    pub fn rank(&self) -> Rank {
        let is_growing = has_grown(self.offered.rate, self.favoured.rate);
        match (is_growing, self.is_small && self.offered.rate < VOICE_RATE) {
            _ if self.is_new() => Rank::Growing,
            (true, false) => Rank::Growing,
            (true, true) | (false, false) => Rank::Steady,
            (false, true) => Rank::Voice,
        }
    }

    pub fn is_first(&self) -> bool {
        self.datagrams == 1
    }

    pub fn is_new(&self) -> bool {
        self.datagrams <= NEW_DATAGRAMS
    }

    pub fn is_fat(&self) -> bool {
        self.is_fat
    }

    /// Whether it has lately been fat, even if it now waits for an acknowledgement.
    pub fn was_fat(&self) -> bool {
        self.is_fat || self.peak > THIN_RATE
    }

    pub fn is_greedy(&self) -> bool {
        matches!(self.conduct, Conduct::Greedy { .. })
    }

    /// Whether it is like audio and video together, whose sender is likely to watch their delay.
    pub fn is_media(&self) -> bool {
        self.is_media && !self.is_greedy()
    }

    /// Whether it is a video call, or a lasting flow that paused before its last datagram.
    pub fn is_like_a_call(&self) -> bool {
        let is_lasting = !self.is_fat || self.rank() != Rank::Growing;
        self.is_media || (is_lasting && !self.is_new() && self.pause >= BURST_GAP)
    }

    /// Whether the last datagram must wait for the one before. A call would rather have a gap.
    pub fn needs_order(&self) -> bool {
        !self.is_media() && (self.is_fat || self.pause < BURST_GAP)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Sends `sizes` in turn for two seconds, one datagram in each `gap`.
    fn send(profile: &mut Profile, sizes: &[usize], gap: u64) {
        for &size in sizes.iter().cycle().take(2000 / gap as usize) {
            let now = profile.last_at + Duration::from_millis(gap);
            profile.on_datagram(now, size, size);
            profile.on_favoured(size);
        }
    }

    #[test]
    fn only_large_and_small_datagrams_together_are_media() {
        for (sizes, is_media) in [
            (&[1100, 1100, 1099, 90][..], true),
            (&[1200], false),
            (&[160], false),
            (&[500, 650, 700], false),
        ] {
            let mut profile = Profile::default();
            send(&mut profile, sizes, 5);
            assert_eq!(profile.is_media(), is_media, "{sizes:?}");
        }
    }

    #[test]
    fn a_flow_passes_its_trial_unless_it_speeds_up() {
        for (gap, is_greedy) in [(4, false), (2, true)] {
            let mut profile = Profile::default();
            profile.demote(Instant::ZERO);
            send(&mut profile, &[1200], 4);
            profile.retry(profile.last_at, |_| true);
            send(&mut profile, &[1200], gap);
            assert_eq!(profile.is_greedy(), is_greedy);
        }
    }
}
