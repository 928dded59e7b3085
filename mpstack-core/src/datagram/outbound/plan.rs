//! Which paths carry data now, and how their delays compare.

use std::time::Duration;

use arrayvec::ArrayVec;
use mpstack_sched::Instant;

use crate::Reserve;
use crate::datagram::path::{Outlook, SEGMENT};
use crate::datagram::transit::Transit;
use crate::datagram::wire::SLOTS;

/// A path must be faster by this much to take another's place, so that flows stay where they are.
const HYSTERESIS: Duration = Duration::from_millis(2);
/// A path that is used delays all of a fat flow by its lag. That is worth it if the path adds
/// lag / [`DOUBLING_LAG`] to the capacity of nearer ones, and always if it adds [`EQUAL`].
const DOUBLING_LAG: Duration = Duration::from_millis(300);
const EQUAL: f64 = 0.8;
/// Its spikes hold the flow up too, and count as lag up to this.
const MAX_RISK: Duration = Duration::from_millis(90);
/// Nobody notices this lag.
const FREE_LAG: Duration = Duration::from_millis(15);
/// A transfer starts on a far path that has this many times the capacity of all nearer ones, if a
/// window that grows by a packet in each round trip would need this many seconds to fill it.
const DOMINANT: f64 = 1.25;
const SLOW_FILL: f64 = 8.0;
/// A loss is not repaired if finding it takes longer than this.
const MAX_REPAIR_TIME: Duration = Duration::from_millis(300);
/// Lags up to this are as good as none.
const REPAIR_LAG: Duration = Duration::from_millis(3);
/// What the receiver allows beyond the time that is expected.
const SLACK: Duration = Duration::from_millis(10);
/// Patience falls only after this long, since datagrams may still be on the path that needed it.
const PATIENCE_MEMORY: Duration = Duration::from_secs(1);

/// A path beside the others, by one measure of delay.
#[derive(Clone, Copy, Debug)]
pub(in crate::datagram) struct Standing {
    /// How much later than on the best path a packet arrives.
    pub lag: Duration,
    /// What better paths deliver before a packet that leaves on this one now.
    pub overtaken_by: u64,
}

/// A path that carries data.
#[derive(Clone, Copy, Debug)]
pub(in crate::datagram) struct Lane {
    pub slot: usize,
    /// What it is kept for, if another lane takes the rest.
    pub reserve: Reserve,
    /// By the usual delay, for flows that need all the capacity.
    pub usual: Standing,
    /// By the delay of the unlucky packets, for flows that the best path alone could carry.
    pub worst: Standing,
    /// The highest delay of late.
    pub peak: Transit,
}

impl Lane {
    /// A lane that lags leaves repairs to faster ones.
    pub fn takes_repairs(&self) -> bool {
        self.worst.lag <= REPAIR_LAG && self.reserve == Reserve::default()
    }
}

/// A far lane that has most of the capacity.
#[derive(Clone, Copy, Debug)]
pub(in crate::datagram) struct Main {
    pub slot: usize,
    pub lag: Duration,
    /// A delay that it will rarely exceed.
    pub delay: Transit,
}

#[derive(Debug, Default)]
pub(in crate::datagram) struct Plan {
    /// The most reliably fast comes first.
    pub lanes: ArrayVec<Lane, SLOTS>,
    /// The slots and capacities of the best two paths that may take copies.
    copiers: ArrayVec<(usize, u64), 2>,
    /// Bytes per second: all lanes', and the session's share of the first.
    pub capacity: u64,
    pub first_rate: u64,
    /// The first lane's delay.
    pub least: Transit,
    /// Whether the widest lane has yet to be filled.
    pub is_starting: bool,
    /// The lane on which a new transfer will mostly run, if it is far.
    pub main: Option<Main>,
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

/// How `path` stands among `paths`, which deliver at their `rate` after their `delay`.
fn standing(
    path: &Outlook,
    paths: &[&Outlook],
    delay: impl Fn(&Outlook) -> Transit,
    rate: fn(&Outlook) -> u64,
) -> Standing {
    let leads = paths
        .iter()
        .map(|other| (delay(path).since(delay(other)), rate(other)));
    let carried = leads
        .clone()
        .map(|(lead, rate)| rate as f64 * lead.as_secs_f64());
    Standing {
        lag: leads.map(|(lead, _)| lead).max().unwrap_or_default(),
        overtaken_by: carried.sum::<f64>() as u64,
    }
}

/// Whether adding `capacity` to `others` is worth `delay` to a fat flow.
fn is_worth(capacity: f64, others: f64, delay: Duration) -> bool {
    let price = delay
        .saturating_sub(FREE_LAG)
        .div_duration_f64(DOUBLING_LAG);
    capacity >= price.min(EQUAL) * others
}

/// Keeps those of `paths` that are worth their lag, nearest first. Returns [`Plan::main`].
fn choose(paths: &mut ArrayVec<&Outlook, SLOTS>) -> Option<Main> {
    let origin = paths.first()?.transit;
    paths.sort_by_key(|path| path.transit.minus(origin));
    let (nearest, mut nearer) = (paths[0], 0.0);
    let (mut count, mut main) = (0, None);
    for (index, path) in paths.iter().enumerate() {
        let (lag, capacity) = (path.transit.since(nearest.transit), path.capacity as f64);
        if is_worth(capacity, nearer, lag + (path.risk / 2).min(MAX_RISK)) {
            count = index + 1;
        }
        let rtt = (nearest.rtt + lag).as_secs_f64();
        let fill_time = capacity * rtt * rtt / SEGMENT as f64;
        if capacity > DOMINANT * nearer && fill_time > SLOW_FILL {
            let (slot, delay) = (path.slot, path.transit.later(path.peak) + lag / 10);
            main = (lag > HYSTERESIS).then_some(Main { slot, lag, delay });
        }
        nearer += capacity;
    }
    paths.truncate(count);
    main
}

impl Plan {
    /// The plan that follows this one.
    pub fn next(&self, now: Instant, mut paths: ArrayVec<Outlook, SLOTS>) -> Self {
        let first_slot = self.lanes.first().map(|lane| lane.slot);
        let worst = |path: &Outlook| match Some(path.slot) == first_slot {
            true => path.transit + path.risk - HYSTERESIS,
            false => path.transit + path.risk,
        };
        let origin = paths.first().map(worst).unwrap_or_default();
        paths.sort_by_key(|path| (tier(path), worst(path).minus(origin)));
        let Some(first) = paths.first() else {
            return Self::default();
        };
        let best = paths.iter().take_while(|path| tier(path) == tier(first));
        let has_open = best.clone().any(|path| path.reserve == Reserve::default());
        let is_open = |path: &Outlook| !has_open || path.reserve == Reserve::default();
        let mut open = best.clone().filter(|path| is_open(path)).collect();
        let main = choose(&mut open);
        let is_chosen = |path: &Outlook| open.iter().any(|other| other.slot == path.slot);
        let is_used =
            |path: &&Outlook| is_chosen(path) || !is_open(path) || path.slot == first.slot;
        let used: ArrayVec<_, SLOTS> = best.filter(is_used).collect();
        let open: ArrayVec<_, SLOTS> = used.iter().copied().filter(|path| is_open(path)).collect();
        let lane = |path: &&Outlook| {
            // A flow that may not use a reserved lane must not wait for it.
            let (others, reserve) = match is_open(path) {
                true => (&open, Reserve::default()),
                false => (&used, path.reserve),
            };
            Lane {
                slot: path.slot,
                reserve,
                usual: standing(path, others, |path| path.transit, |path| path.rate),
                worst: standing(path, others, worst, |path| path.capacity),
                peak: path.peak,
            }
        };
        let lanes: ArrayVec<_, SLOTS> = used.iter().map(lane).collect();
        let may_copy = |path: &&Outlook| {
            path.cost.backup == first.cost.backup && !path.cost.metered && path.timeouts <= 2
        };
        let copiers = paths.iter().filter(may_copy).take(2);
        let lateness = |path: &&Outlook| match path.timeout <= MAX_REPAIR_TIME {
            true => path.timeout,
            false => (path.timeout - path.rtt).min(MAX_REPAIR_TIME),
        };
        let spread = (lanes.iter().map(|lane| lane.usual.lag).max()).unwrap_or_default();
        let needed = used.iter().map(lateness).max().unwrap_or_default() + spread + SLACK;
        let keeps = needed < self.patience && now.since(self.patience_set_at) < PATIENCE_MEMORY;
        Self {
            lanes,
            copiers: copiers.map(|path| (path.slot, path.capacity)).collect(),
            capacity: used.iter().map(|path| path.capacity).sum(),
            first_rate: first.rate,
            least: first.transit,
            main,
            is_starting: (open.iter().max_by_key(|path| path.capacity))
                .is_some_and(|path| path.is_starting),
            spread,
            rtt: used.iter().map(|path| path.rtt).max().unwrap_or_default(),
            patience: if keeps { self.patience } else { needed },
            patience_set_at: if keeps { self.patience_set_at } else { now },
        }
    }

    pub fn lane(&self, slot: usize) -> Option<Lane> {
        self.lanes.iter().find(|lane| lane.slot == slot).copied()
    }

    /// The slot and capacity of the path for a copy of what `slot` carries.
    pub fn copier(&self, slot: usize) -> Option<(usize, u64)> {
        (self.copiers.iter().copied()).find(|&(other, _)| other != slot)
    }
}
