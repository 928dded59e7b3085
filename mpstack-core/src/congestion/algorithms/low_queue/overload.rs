//! Loss that comes of sending too fast, where no queue gives warning: at a policer or a shallow buffer.
//!
//! Random loss, and bursts of it, are the same at any rate. So loss counts only while it lasts, and
//! what remains after the sender has slowed down by more than it lost is the path's background.

use mpstack_sched::Instant;

use super::interval::Interval;

/// Loss is tolerated up to this, plus [`BACKGROUND_MARGIN`] times the background.
const TOLERATED: f64 = 0.01;
const BACKGROUND_MARGIN: f64 = 1.5;
/// A link that loses more is treated as overloaded whatever the cause.
const MAX_BACKGROUND: f64 = 0.2;
/// The background fades over this many seconds, so that it has to be shown again.
const BACKGROUND_MEMORY: f64 = 20.0;
/// Loss is judged in blocks of whole intervals, with this many segments or this many lost.
const BLOCK_SEGMENTS: f64 = 32.0;
const BLOCK_LOSSES: f64 = 3.0;
/// An overload is this many lossy blocks in a row, or one fewer where it is heavy or expected.
const LOSSY_BLOCKS: u32 = 4;
/// A block that loses more than this share has heavy loss.
const HEAVY: f64 = 0.25;
/// An overload's losses must also span a round trip and at least this many seconds. Few bursts of
/// random loss last that long.
const MIN_SPAN: f64 = 0.03;
/// After an overload the rate holds this far below what got through.
const HEADROOM: f64 = 0.985;
/// The hold lasts this many round trips and segments, which spreads the cost of the next probe.
const HOLD_ROUNDS: f64 = 8.0;
const HOLD_SEGMENTS: f64 = 300.0;
/// Then the rate may rise with the cube of time, as CUBIC's window does, to double after this many
/// seconds or round trips. A token bucket hides an overshoot, so a quicker rise would meet it harder.
const DOUBLING_SECONDS: f64 = 2.0;
const DOUBLING_ROUNDS: f64 = 40.0;
/// Meeting the same limit again multiplies that time by this, up to [`MAX_PATIENCE`] in all.
const PATIENCE_GROWTH: f64 = 2.0;
const MAX_PATIENCE: f64 = 4.0;
/// A path's first limit comes of start-up's overshoot and is often far too low, so it is soon tested.
const FIRST_PATIENCE: f64 = 0.25;
/// A limit in a dip is tested this soon at first, and as usual once the dip has lasted this many seconds.
const DIP_PATIENCE: f64 = 0.125;
const LASTING_DIP: f64 = 60.0;
/// Start-up sends a quarter more than the path has delivered, so an overload loses more than this.
const STARTUP_LOSS: f64 = 0.1;
/// A few blocks show the rate to within this factor.
const RATE_ERROR: f64 = 1.1;
/// The weight that each interval leaves to those before it in the mean delivery rate.
const RECENT_MEMORY: f64 = 0.7;
/// The same for each block of a streak.
const STREAK_MEMORY: f64 = 0.75;

/// What the sender did in an interval.
#[derive(Clone, Copy)]
pub(super) struct Sending {
    /// Its estimate of the link's rate.
    pub rate: f64,
    pub mss: f64,
    pub is_startup: bool,
    /// Whether at least half of the queue that it aims for was there.
    pub has_queue: bool,
}

/// In segments and seconds.
#[derive(Clone, Copy, Debug, Default)]
struct Tally {
    lost: f64,
    delivered: f64,
    seconds: f64,
}

impl Tally {
    fn loss(&self) -> f64 {
        self.lost / (self.lost + self.delivered).max(1.0)
    }

    /// Adds `later`, and keeps the share `kept` of what it held.
    fn add(&mut self, later: Self, kept: f64) {
        self.lost = kept * self.lost + later.lost;
        self.delivered = kept * self.delivered + later.delivered;
        self.seconds = kept * self.seconds + later.seconds;
    }
}

/// Lossy blocks in a row.
#[derive(Clone, Copy, Debug, Default)]
struct Streak {
    blocks: u32,
    /// Without the first block, in which a token bucket ran dry. The latest count most.
    tally: Tally,
    /// The most segments a second that got through in a block of heavy loss, once there was one before.
    heavy_rate: Option<f64>,
    /// When the first and the last of what was lost had left.
    span: Option<(Instant, Instant)>,
}

impl Streak {
    fn extend(&mut self, block: Tally) {
        if self.blocks > 0 {
            self.tally.add(block, STREAK_MEMORY);
        }
        self.blocks += 1;
        if block.loss() > HEAVY {
            let rate = block.delivered / block.seconds;
            self.heavy_rate = Some(self.heavy_rate.map_or(0.0, |best| best.max(rate)));
        }
    }

    /// Whether it has lasted too long for a burst of random loss. Loss `is_expected` above a known limit.
    fn is_overload(&self, is_expected: bool, min_rtt: f64) -> bool {
        let Some((first, last)) = self.span else {
            return false;
        };
        let is_heavy = self.tally.loss() > HEAVY;
        let rounds = if is_heavy { 0.5 } else { 1.0 };
        self.blocks + u32::from(is_expected || is_heavy) >= LOSSY_BLOCKS
            && last.since(first).as_secs_f64() >= MIN_SPAN.max(rounds * min_rtt)
    }
}

/// The rate that a policer or a shallow buffer was found to allow.
#[derive(Clone, Copy, Debug)]
struct Limit {
    rate: f64,
    /// The same in segments a second.
    segment_rate: f64,
    /// The rate and the loss before the first of the cuts that led here without a rise between.
    origin: (f64, f64),
    /// The round trips and the segments since it was set.
    age: (f64, f64),
    /// How far the rise after the hold has come: 1 when the rate has doubled, which ends the limit.
    rise: f64,
    /// The factor by which the rise is slowed.
    patience: f64,
    /// Whether the loss came with a queue: that of a buffer too shallow for the target.
    had_queue: bool,
}

impl Limit {
    /// Whether a rise has met `loss` again long before the rate at which the cuts began.
    fn is_far_below_origin(&self, rate: f64, loss: f64) -> bool {
        let (first_rate, first_loss) = self.origin;
        first_loss < MAX_BACKGROUND
            && RATE_ERROR * rate < first_rate * (1.0 - 2.0 * first_loss) * (1.0 - 2.0 * loss)
    }
}

#[derive(Debug, Default)]
pub(super) struct Overload {
    /// Bytes lost in the current interval.
    lost: f64,
    /// Loss of what left before this has been answered.
    answered_until: Instant,
    block: Tally,
    streak: Streak,
    limit: Option<Limit>,
    was_limited: bool,
    /// The last few intervals in which the path was filled.
    recent: Tally,
    /// The blocks of start-up, in which an overload would have meant far more loss.
    startup: Tally,
    background: f64,
}

impl Overload {
    pub fn on_lost(&mut self, bytes: u64, sent_at: Instant) {
        if bytes > 0 && sent_at >= self.answered_until {
            self.lost += bytes as f64;
            let (first, last) = self.streak.span.unwrap_or((sent_at, sent_at));
            self.streak.span = Some((first.min(sent_at), last.max(sent_at)));
        }
    }

    /// Ignores the loss of what left before `now`. The sender has already slowed down for the long
    /// queue that caused it.
    pub fn ignore_loss_until(&mut self, now: Instant) {
        (self.answered_until, self.block, self.streak) = (now, Tally::default(), Streak::default());
    }

    /// The share that the path loses at any rate.
    pub fn background(&self) -> f64 {
        self.background
    }

    /// Whether loss is heavy just now, though it may yet prove a burst.
    pub fn is_suspected(&self) -> bool {
        self.streak.heavy_rate.is_some()
    }

    /// Whether loss has been above the tolerated share for more than one block.
    pub fn is_losing(&self) -> bool {
        self.streak.blocks > 1
    }

    /// The mean rate of late, on a path that has been overloaded. Its best samples show only what a
    /// token bucket held.
    pub fn delivery_rate(&self, mss: f64) -> Option<f64> {
        (self.was_limited && self.recent.seconds > 0.0)
            .then(|| self.recent.delivered * mss / self.recent.seconds)
    }

    /// Whether the path lately overflowed with a queue that was not long.
    pub fn is_shallow(&self) -> bool {
        self.limit.is_some_and(|limit| limit.had_queue)
    }

    /// The most to send, if the path was lately overloaded.
    pub fn ceiling(&self) -> Option<f64> {
        let rise = |limit: &Limit| (limit.rise + 4.0 * limit.rise.powi(3)) / 5.0;
        self.limit
            .map(|limit| limit.rate * (HEADROOM + rise(&limit)))
    }

    /// Returns the rate to go on with, if the path proves overloaded or an earlier cut proves needless.
    pub fn on_interval(&mut self, interval: &Interval, sending: Sending) -> Option<f64> {
        let block = self.complete_block(interval, sending.mss)?;
        if sending.is_startup && !sending.has_queue && block.loss() <= STARTUP_LOSS {
            self.startup.add(block, 1.0);
            // One loss may be the first of an overshoot.
            self.background = (self.startup.lost - 1.0).max(0.0) / self.startup.delivered;
            self.streak = Streak::default();
            return None;
        }
        if block.loss() <= TOLERATED + BACKGROUND_MARGIN * self.background {
            self.streak = Streak::default();
            return None;
        }
        self.streak.extend(block);
        let is_expected = self.limit.is_some_and(|limit| sending.rate > limit.rate);
        if !self.streak.is_overload(is_expected, interval.min_rtt) {
            return None;
        }
        let streak = std::mem::take(&mut self.streak);
        self.answered_until = interval.ended_at;
        Some(self.respond(sending, streak))
    }

    /// Counts the interval, and returns the block that it completes.
    fn complete_block(&mut self, interval: &Interval, mss: f64) -> Option<Tally> {
        let tally = Tally {
            lost: std::mem::take(&mut self.lost) / mss,
            delivered: interval.delivered / mss,
            seconds: interval.length,
        };
        if !interval.app_limited {
            self.recent.add(tally, RECENT_MEMORY);
        }
        if interval.first_sent_at < self.answered_until {
            return None;
        }
        self.background *= BACKGROUND_MEMORY / (BACKGROUND_MEMORY + interval.length);
        self.pass_time(interval.length, interval.mean_rtt.max(interval.length));
        self.block.add(tally, 1.0);
        let Tally {
            lost, delivered, ..
        } = self.block;
        let is_complete = lost + delivered >= BLOCK_SEGMENTS || lost >= BLOCK_LOSSES;
        is_complete.then(|| std::mem::take(&mut self.block))
    }

    /// Tests the limit sooner, since it was met in a dip that has lasted only `dip_age` seconds.
    pub fn hurry(&mut self, dip_age: f64) {
        if let Some(limit) = &mut self.limit {
            limit.patience = (limit.patience).min(DIP_PATIENCE.max(dip_age / LASTING_DIP));
        }
    }

    /// The dip in which the limit was met is over.
    pub fn lift(&mut self) {
        self.limit = None;
    }

    /// Lets a limit age, whether or not the path is used meanwhile. Otherwise a path that is avoided
    /// for its low limit would never lose it.
    pub fn pass_time(&mut self, seconds: f64, rtt: f64) {
        self.limit.take_if(|limit| {
            limit.age.0 += seconds / rtt;
            limit.age.1 += seconds * limit.segment_rate;
            let hold = limit.patience.min(1.0);
            if limit.age.0 >= HOLD_ROUNDS * hold && limit.age.1 >= HOLD_SEGMENTS * hold {
                let doubling = DOUBLING_SECONDS.max(DOUBLING_ROUNDS * rtt);
                limit.rise += seconds / (doubling * limit.patience);
            }
            limit.rise >= 1.0
        });
    }

    /// Sets a limit from what got through, and returns the rate to go on with.
    fn respond(&mut self, sending: Sending, streak: Streak) -> f64 {
        let Sending { rate, mss, .. } = sending;
        let tally = streak.tally;
        let (loss, last) = (tally.loss(), self.limit.take());
        let got_through = tally.delivered * mss / tally.seconds;
        // The estimate may have risen since the lost data left, so work out the rate that it left at.
        let sent = rate.min(RATE_ERROR * got_through / (1.0 - loss).max(HEAVY));
        let (origin, patience) = match last {
            Some(last) if rate <= last.rate || last.is_far_below_origin(rate, loss) => {
                (last.origin, last.patience)
            }
            Some(last) => (
                (sent, loss),
                (last.patience * PATIENCE_GROWTH).clamp(1.0, MAX_PATIENCE),
            ),
            None if !std::mem::replace(&mut self.was_limited, true) => {
                ((sent, loss), FIRST_PATIENCE)
            }
            None => ((sent, loss), 1.0),
        };
        // The cuts have exceeded the loss and it persists, so it is random: undo them.
        let (first_rate, first_loss) = origin;
        let has_room = rate < first_rate * (1.0 - first_loss) * (1.0 - loss);
        if has_room && loss.max(first_loss) < MAX_BACKGROUND {
            self.background = loss.min(first_loss);
            return first_rate;
        }
        // If little was lost, little got through only because little was sent.
        let limit = match loss < MAX_BACKGROUND {
            true => got_through.clamp(sent * (1.0 - 2.0 * loss), rate * (1.0 - loss)),
            // Heavy loss stalls senders, and the mean counts those pauses.
            false => (got_through.max(streak.heavy_rate.unwrap_or(0.0) * mss)).min(rate),
        };
        self.limit = Some(Limit {
            rate: limit,
            segment_rate: limit / mss,
            // Heavy loss tells too little of where the limit lies.
            origin: if first_loss >= MAX_BACKGROUND {
                (sent, loss)
            } else {
                origin
            },
            age: (0.0, 0.0),
            rise: 0.0,
            patience,
            had_queue: sending.has_queue,
        });
        HEADROOM * limit
    }
}
