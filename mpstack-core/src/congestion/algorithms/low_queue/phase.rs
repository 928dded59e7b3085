//! `lowq`'s phases, and when it passes from one to another.
//!
//! ```text
//!             a queue, or no growth               every 4 s, or a queue that stays
//!   Startup ─────────────────────────► Checking ◄──────────────────────────────── Steering
//!      ▲                                │ │ ▲ │                                      ▲
//!      └────── that queue was foreign ──┘ │ │ └─────────── otherwise ────────────────┘
//!                  foreign twice in 10 s, │ │ every 2 s
//!               or the rival is still there ▼ │
//!                                       Competing
//! ```
//!
//! Lasting loss also leads from start-up to steering. A sender that yields to delay starves beside
//! one that does not, and on a link whose delay rises by itself. So it makes a *check* now and then,
//! like BBR's ProbeRTT: it empties its own part of the queue and sees what remains. Times are seconds.

use std::time::Duration;

use mpstack_sched::Instant;

use super::floor::Floor;
use super::interval::Interval;

/// Checks begin on multiples of these, so that one host's senders empty a common queue together.
const CHECK_PERIOD: Duration = Duration::from_secs(4);
const RIVAL_CHECK_PERIOD: Duration = Duration::from_secs(2);
const URGENT_CHECK_PERIOD: Duration = Duration::from_millis(125);
/// A check costs about half a round trip of sending, so far paths have fewer.
const MIN_ROUNDS_BETWEEN_CHECKS: f64 = 10.0;
const ROUTINE_ROUNDS: f64 = 40.0;
/// A queue of our own is back at its target after this many round trips, even if the link has slowed.
const STANDING_ROUNDS: f64 = 5.0;
/// A queue that has fallen to this share of its peak is draining.
const DRAINED: f64 = 0.5;
/// Draining an overshoot of our own leaves at least this share of the rate.
const OVERSHOOT_RATE: f64 = 0.85;
/// A path joins a check of its group's with a queue of this many times its target.
const JOINING_QUEUE: f64 = 1.5;
/// A radio's stall looks like a floor this much higher, so such a one must show for a second round.
const STALL: f64 = 0.08;
/// If the floor rises twice within this time, a rival is filling the queue.
const PUSH_MEMORY: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Phase {
    /// The link has never been full, so the estimate is only a lower bound.
    #[default]
    Startup,
    /// The pacing rate steers the queue to its target.
    Steering,
    /// A rival keeps the queue full, so delay says nothing and the window sets our share.
    /// `calm_checks` in a row have found the floor unchanged.
    Competing { calm_checks: u8 },
    /// Too little is in flight to keep a queue, since `drained_at`.
    Checking {
        cause: Cause,
        drained_at: Option<Instant>,
    },
}

/// Why a check is made.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Cause {
    Routine,
    /// A queue ended the search for the link's rate.
    Startup,
    /// A queue has pushed the rate down from this.
    StandingQueue(f64),
    /// To see whether the rival has left.
    Rival {
        calm_checks: u8,
    },
}

/// A queue that stays above its target.
#[derive(Clone, Copy, Debug)]
struct StandingQueue {
    /// The rate when it began.
    from: f64,
    rounds: f64,
    /// The most by which it has exceeded the target.
    peak: f64,
}

impl StandingQueue {
    /// Whether it has outlasted an overshoot of our own, which drains at little cost in `rate`.
    fn is_suspect(&self, excess: f64, rate: f64) -> bool {
        let is_draining = excess < DRAINED * self.peak && rate > OVERSHOOT_RATE * self.from;
        self.rounds >= STANDING_ROUNDS && !is_draining
    }
}

/// The phase, and the evidence for the next change.
#[derive(Debug, Default)]
pub(super) struct Machine {
    phase: Phase,
    /// When the queue was last seen empty, by a check or by chance.
    checked_at: Instant,
    standing: Option<StandingQueue>,
    /// When a check last found a foreign queue.
    pushed_at: Option<Instant>,
    /// Whether the check is in its second round.
    is_repeating: bool,
}

/// Whether `interval` spans a multiple of `period`.
fn crosses(period: Duration, interval: &Interval) -> bool {
    let began_at = (interval.ended_at).saturating_sub(Duration::from_secs_f64(interval.length));
    let period = period.as_nanos() as u64;
    began_at.as_nanos() / period < interval.ended_at.as_nanos() / period
}

impl Machine {
    pub fn phase(&self) -> Phase {
        self.phase
    }

    fn enter(&mut self, next: Phase) {
        tracing::trace!(from = ?self.phase, to = ?next, "lowq changes phase");
        self.phase = next;
    }

    /// Whether somebody else has lately raised the round trip.
    pub fn is_pushed(&self, now: Instant) -> bool {
        self.pushed_at.is_some_and(|at| now.since(at) < PUSH_MEMORY)
    }

    fn check(&mut self, cause: Cause) {
        let drained_at = None;
        self.is_repeating = false;
        self.enter(Phase::Checking { cause, drained_at });
    }

    /// A queue has appeared, or the delivery rate has stopped growing.
    pub fn on_filled(&mut self) {
        if self.phase == Phase::Startup {
            self.check(Cause::Startup);
        }
    }

    /// Loss has shown the link's rate.
    pub fn on_overload(&mut self) {
        if self.phase == Phase::Startup {
            self.enter(Phase::Steering);
        }
    }

    /// The flight is as small as a check needs.
    pub fn on_drained(&mut self, now: Instant) {
        if let Phase::Checking { drained_at, .. } = &mut self.phase {
            drained_at.get_or_insert(now);
        }
    }

    /// The senders paused, which empties the queue as well as any check.
    pub fn on_idle(&mut self) {
        self.standing = None;
        if let Phase::Checking { cause, .. } = self.phase {
            self.enter(match cause {
                Cause::Rival { calm_checks } => Phase::Competing { calm_checks },
                _ => Phase::Steering,
            });
        }
    }

    /// Takes an interval of steering or competing, at whose end the estimate is `rate`. The queue
    /// is being steered to `aim`, which a call makes less than `target`. It may begin a check.
    pub fn on_interval(
        &mut self,
        interval: &Interval,
        floor: &Floor,
        rate: f64,
        (target, aim): (f64, f64),
    ) {
        let (cause, period) = match self.phase {
            Phase::Competing { calm_checks } => (Cause::Rival { calm_checks }, RIVAL_CHECK_PERIOD),
            _ => {
                if interval.min_rtt < floor.lowest() + target / 3.0 {
                    self.checked_at = interval.ended_at;
                }
                match self.rate_before_queue(interval, floor, rate, aim) {
                    Some(from) => (Cause::StandingQueue(from), URGENT_CHECK_PERIOD),
                    None => (Cause::Routine, CHECK_PERIOD),
                }
            }
        };
        let age = interval.ended_at.since(self.checked_at).as_secs_f64();
        let is_spaced = age >= MIN_ROUNDS_BETWEEN_CHECKS * interval.mean_rtt;
        let is_due = match cause {
            Cause::Routine => is_spaced && age >= ROUTINE_ROUNDS * floor.lowest(),
            Cause::Rival { .. } => is_spaced,
            _ => true,
        };
        // Another path's queue may be ours too, as with two modems in one cell.
        let joins = interval.group_draining_at > interval.first_sent_at.max(self.checked_at)
            && interval.min_rtt > floor.lowest() + JOINING_QUEUE * target;
        if !interval.app_limited && (joins || (is_due && crosses(period, interval))) {
            self.check(cause);
        }
    }

    /// The rate from before a queue that slowing down has not shortened, if there is one.
    fn rate_before_queue(
        &mut self,
        interval: &Interval,
        floor: &Floor,
        rate: f64,
        target: f64,
    ) -> Option<f64> {
        let queue = interval.min_rtt - floor.rtt();
        let last = self.standing.take().unwrap_or(StandingQueue {
            from: rate,
            rounds: 0.0,
            peak: 0.0,
        });
        if queue <= 1.2 * target || interval.app_limited {
            return None;
        }
        self.standing = Some(StandingQueue {
            rounds: last.rounds + interval.length / interval.mean_rtt,
            peak: last.peak.max(queue - target),
            ..last
        });
        last.is_suspect(queue - target, rate).then_some(last.from)
    }

    /// Takes an interval of a check, which ends with the first that left after the queue had drained.
    /// Returns the cause if the queue was foreign, so that the response to it can be taken back.
    pub fn on_check_interval(
        &mut self,
        interval: &Interval,
        floor: &mut Floor,
        target: f64,
    ) -> Option<Cause> {
        let Phase::Checking { cause, drained_at } = self.phase else {
            return None;
        };
        drained_at.filter(|&at| interval.first_sent_at >= at && interval.samples > 1)?;
        let (now, before) = (interval.ended_at, floor.rtt());
        let may_be_stall = interval.min_rtt > before + STALL;
        if !std::mem::replace(&mut self.is_repeating, true) && may_be_stall {
            let drained_at = Some(now);
            self.enter(Phase::Checking { cause, drained_at });
            return None;
        }
        (self.checked_at, self.standing) = (now, None);
        let measured = floor.measure(interval);
        let is_steady = (measured - before).abs() < target / 2.0;
        let is_empty = measured <= floor.lowest() + target;
        // A rival that fills the queue slowly raises the floor by little in each check.
        let is_high = measured > floor.lowest() + 2.0 * target;
        let is_foreign = match cause {
            Cause::Routine => measured > before + target,
            Cause::Startup => measured > before + target / 3.0,
            Cause::StandingQueue(_) => is_high || (!is_steady && !is_empty),
            Cause::Rival { .. } => true,
        };
        if is_steady && cause == Cause::Routine && interval.min_rtt > floor.lowest() + 2.0 * target
        {
            floor.on_longer_route(interval.min_rtt);
        }
        let was_pushed = self.is_pushed(now);
        self.enter(match cause {
            Cause::Startup if is_foreign => Phase::Startup,
            Cause::StandingQueue(_) if is_foreign && was_pushed => {
                Phase::Competing { calm_checks: 0 }
            }
            Cause::Rival { .. } if !is_empty && !is_steady => Phase::Competing { calm_checks: 0 },
            Cause::Rival { calm_checks: 0 } if !is_empty => Phase::Competing { calm_checks: 1 },
            _ => Phase::Steering,
        });
        // What start-up meets is often the ACKs of a transfer that starts the other way.
        self.pushed_at = (is_foreign && cause != Cause::Startup)
            .then_some(now)
            .or(self.pushed_at);
        is_foreign.then_some(cause)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TARGET: f64 = 0.005;

    /// A path of 30 ms that has left start-up.
    struct Rig {
        machine: Machine,
        floor: Floor,
        now: Instant,
        group_draining_at: Instant,
    }

    impl Rig {
        fn new() -> Self {
            let mut rig = Self {
                machine: Machine::default(),
                floor: Floor::default(),
                now: Instant::ZERO,
                group_draining_at: Instant::ZERO,
            };
            rig.floor.on_sample(rig.now, 0.03);
            rig.machine.on_filled();
            assert_eq!(rig.check(0.03), Phase::Steering);
            rig
        }

        /// A round trip of `rtt` passes.
        fn step(&mut self, rtt: f64) -> Phase {
            let began_at = self.now;
            self.machine.on_drained(began_at);
            self.now += Duration::from_secs_f64(rtt);
            let mut interval = Interval::default();
            (interval.first_sent_at, interval.ended_at) = (began_at, self.now);
            (interval.length, interval.min_rtt, interval.mean_rtt) = (rtt, rtt, rtt);
            (interval.samples, interval.group_draining_at) = (4, self.group_draining_at);
            if let Phase::Checking { .. } = self.machine.phase() {
                (self.machine).on_check_interval(&interval, &mut self.floor, TARGET);
            } else {
                (self.machine).on_interval(&interval, &self.floor, 1e6, (TARGET, TARGET));
            }
            self.machine.phase()
        }

        /// Round trips of `rtt` pass until a check is over.
        fn check(&mut self, rtt: f64) -> Phase {
            let is_checking = |phase: &Phase| matches!(phase, Phase::Checking { .. });
            let phases =
                std::iter::once(self.machine.phase()).chain((0..500).map(|_| self.step(rtt)));
            let mut after = phases.skip_while(|phase| !is_checking(phase));
            after.find(|phase| !is_checking(phase)).unwrap()
        }
    }

    #[test]
    fn a_floor_that_rises_once_is_a_route_and_twice_a_rival_until_it_is_gone() {
        let mut rig = Rig::new();
        assert_eq!((rig.check(0.08), rig.floor.rtt()), (Phase::Steering, 0.08));
        assert_eq!(rig.check(0.13), Phase::Competing { calm_checks: 0 });
        assert_eq!(rig.check(0.13), Phase::Competing { calm_checks: 1 });
        assert_eq!(rig.check(0.1), Phase::Competing { calm_checks: 0 });
        assert_eq!((rig.check(0.03), rig.floor.rtt()), (Phase::Steering, 0.03));
    }

    #[test]
    fn a_queue_that_a_check_empties_is_our_own() {
        let mut rig = Rig::new();
        while rig.step(0.2) == Phase::Steering {}
        assert_eq!(rig.step(0.03), Phase::Steering);
        assert!(!rig.machine.is_pushed(rig.now));
    }

    #[test]
    fn a_stall_during_a_check_is_no_floor() {
        let mut rig = Rig::new();
        while rig.step(0.04) == Phase::Steering {}
        rig.step(1.2);
        assert_eq!((rig.step(0.03), rig.floor.rtt()), (Phase::Steering, 0.03));
        assert!(!rig.machine.is_pushed(rig.now));
    }

    #[test]
    fn a_path_joins_its_groups_check_only_if_it_has_a_queue() {
        for (rtt, joins) in [(0.033, false), (0.045, true)] {
            let mut rig = Rig::new();
            rig.group_draining_at = rig.now + Duration::from_millis(10);
            assert_eq!(rig.step(rtt) != Phase::Steering, joins);
        }
    }

    #[test]
    fn a_foreign_queue_does_not_end_start_up_and_loss_does() {
        let mut rig = Rig::new();
        rig.machine = Machine::default();
        rig.machine.on_filled();
        assert_eq!(rig.check(0.06), Phase::Startup);
        rig.machine.on_overload();
        assert_eq!(rig.machine.phase(), Phase::Steering);
    }
}
