//! Which paths carry data now, and how their delays compare.

use std::time::Duration;

use arrayvec::ArrayVec;
use mpstack_sched::Instant;

use crate::datagram::path::Outlook;
use crate::datagram::wire::SLOTS;

/// A path must be faster by this much to take another's place, so that flows stay where they are.
const HYSTERESIS_MICROS: i32 = 2000;
/// A fat flow does without a path that would delay all of it by more than this.
const MAX_LAG: Duration = Duration::from_millis(150);
/// A loss is not repaired if finding it takes longer than this.
const MAX_REPAIR_TIME: Duration = Duration::from_millis(300);
/// What the receiver allows beyond the time that is expected.
const SLACK: Duration = Duration::from_millis(10);
/// Patience falls only after this long, since datagrams may still be on the path that needed it.
const PATIENCE_MEMORY: Duration = Duration::from_secs(1);

/// A path as fat flows see it.
#[derive(Clone, Copy, Debug)]
pub(in crate::datagram) struct Lane {
    pub slot: usize,
    /// How much later than on the fastest path a packet arrives.
    pub lag: Duration,
    /// What faster paths deliver before a packet that leaves on this one now.
    pub overtaken_by: u64,
}

#[derive(Debug, Default)]
pub(in crate::datagram) struct Plan {
    /// The fastest first.
    pub lanes: ArrayVec<Lane, SLOTS>,
    /// The slot and capacity of the path for thin datagrams, and of the one for their copies.
    pub first: Option<(usize, u64)>,
    pub second: Option<(usize, u64)>,
    /// The lag of the slowest lane.
    pub spread: Duration,
    /// The longest round trip of a lane.
    pub rtt: Duration,
    /// By how much a datagram can be late, repair included.
    pub patience: Duration,
    patience_set_at: Instant,
}

/// Paths of a tier are used only if no lower tier has any. One timeout may be one lost packet,
/// which is no reason to pay for a backup.
fn tier(path: &Outlook) -> u8 {
    match (path.cost.backup, path.timeouts) {
        (false, 0) => 0,
        (false, 1) => 1,
        (true, 0) => 2,
        _ => 3,
    }
}

impl Plan {
    /// The plan that follows this one.
    pub fn next(&self, now: Instant, mut paths: ArrayVec<Outlook, SLOTS>) -> Self {
        let origin = paths.first().map_or(0, |path| path.transit);
        let micros = |path: &Outlook| i64::from(path.transit.wrapping_sub(origin) as i32);
        paths.sort_by_key(|path| {
            let is_first = self.first.is_some_and(|(slot, _)| slot == path.slot);
            let head_start = if is_first { HYSTERESIS_MICROS } else { 0 };
            (tier(path), micros(path) - i64::from(head_start))
        });
        let Some(first) = paths.first() else {
            return Self::default();
        };
        let lag =
            |path: &Outlook| Duration::from_micros((micros(path) - micros(first)).max(0) as u64);
        let is_lane = |path: &&Outlook| tier(path) == tier(first) && lag(path) <= MAX_LAG;
        let used = || paths.iter().take_while(is_lane);
        let lane = |path: &Outlook| {
            let carried = |faster: &Outlook| {
                faster.rate as f64 * lag(path).saturating_sub(lag(faster)).as_secs_f64()
            };
            Lane {
                slot: path.slot,
                lag: lag(path),
                overtaken_by: used().map(carried).sum::<f64>() as u64,
            }
        };
        let may_copy = |path: &&Outlook| {
            path.cost.backup == first.cost.backup && !path.cost.metered && path.timeouts <= 2
        };
        let longest =
            |time: &dyn Fn(&Outlook) -> Duration| used().map(time).max().unwrap_or_default();
        let lateness = |path: &Outlook| match path.timeout <= MAX_REPAIR_TIME {
            true => path.timeout,
            false => (path.timeout - path.rtt).min(MAX_REPAIR_TIME),
        };
        let needed = longest(&lateness) + longest(&lag) + SLACK;
        let keeps = needed < self.patience && now.since(self.patience_set_at) < PATIENCE_MEMORY;
        Self {
            lanes: used().map(lane).collect(),
            first: Some((first.slot, first.capacity)),
            second: (paths[1..].iter().find(may_copy)).map(|path| (path.slot, path.capacity)),
            spread: longest(&lag),
            rtt: longest(&|path| path.rtt),
            patience: if keeps { self.patience } else { needed },
            patience_set_at: if keeps { self.patience_set_at } else { now },
        }
    }
}
