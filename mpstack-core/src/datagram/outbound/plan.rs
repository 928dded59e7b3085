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
const DOUBLING_LAG: Duration = Duration::from_millis(1500);
const EQUAL: f64 = 0.8;
/// Its spikes hold the flow up too, and count as lag up to this.
const MAX_RISK: Duration = Duration::from_millis(150);
/// Nobody notices this lag.
const FREE_LAG: Duration = Duration::from_millis(15);
/// A transfer starts on a far path that has this many times the capacity of all nearer ones, if a
/// window that grows by a packet in each round trip would need this many seconds to fill it.
const DOMINANT: f64 = 1.25;
const SLOW_FILL: f64 = 8.0;
const FAR_RTT: Duration = Duration::from_millis(100);
/// A call can do with one path whose unlucky packets are no later than this.
const RELIABLE: Duration = Duration::from_millis(20);
/// For a call, each path may leave this share of all paths' capacity unused, up to this much of its own.
const CALL_SPARE: (f64, f64) = (0.2, 0.8);
/// A loss is not repaired if finding it takes longer than this.
const MAX_REPAIR_TIME: Duration = Duration::from_millis(300);
/// Lags up to this are as good as none.
const REPAIR_LAG: Duration = Duration::from_millis(3);
/// What the receiver allows beyond the time that is expected.
const SLACK: Duration = Duration::from_millis(10);
/// Patience falls only after this long, since datagrams may still be on the path that needed it.
const PATIENCE_MEMORY: Duration = Duration::from_secs(1);

/// A path beside the others, by one measure of delay.
#[derive(Clone, Copy, Debug, Default)]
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
    pub capacity: u64,
    /// What it has not delivered in this time is sent again on a wider lane. A slow link's own timeout
    /// can be seconds.
    pub rescue_after: Option<Duration>,
}

impl Lane {
    /// A lane that lags leaves repairs to faster ones, unless so many `wait` that those are no sooner.
    pub fn takes_repairs(&self, is_favoured: bool, wait: usize) -> bool {
        let standing = if is_favoured { self.worst } else { self.usual };
        let is_soonest =
            standing.lag <= REPAIR_LAG || wait as u64 * SEGMENT > standing.overtaken_by;
        wait > 0 && is_soonest && self.reserve == Reserve::default()
    }
}

#[derive(Debug, Default)]
pub(in crate::datagram) struct Plan {
    /// The most reliably fast comes first.
    pub lanes: ArrayVec<Lane, SLOTS>,
    /// The slots and capacities of the best two paths that may take copies.
    copiers: ArrayVec<(usize, u64), 2>,
    spare: [f64; SLOTS],
    /// Whether the first lane has spikes, so that a call depends on its copies.
    pub needs_copies: bool,
    /// Bytes per second: all lanes', and the session's share of the first.
    pub capacity: u64,
    pub first_rate: u64,
    /// Whether the widest lane has yet to be filled.
    pub is_starting: bool,
    /// The first lane's delay.
    pub least: Transit,
    /// Whether a new transfer will mostly run on the widest lane, although another is nearer.
    pub starts_far: bool,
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

/// Keeps those of `paths` that are worth their lag, nearest first.
fn choose(paths: &mut ArrayVec<&Outlook, SLOTS>) {
    let origin = paths[0].transit;
    paths.sort_by_key(|path| path.transit.minus(origin));
    let (nearest, mut nearer, mut count) = (paths[0], 0.0, 0);
    for (index, path) in paths.iter().enumerate() {
        let (lag, capacity) = (path.transit.since(nearest.transit), path.capacity as f64);
        if is_worth(capacity, nearer, lag + path.risk.min(MAX_RISK) / 2) {
            count = index + 1;
        }
        nearer += capacity;
    }
    paths.truncate(count);
}

/// See [`Plan::starts_far`].
fn starts_far(paths: &[&Outlook]) -> bool {
    let Some(widest) = paths.iter().max_by_key(|path| path.capacity) else {
        return false;
    };
    let is_nearer = |path: &&&Outlook| path.min_rtt + HYSTERESIS < widest.min_rtt;
    // A link that stalls is of less use to a window than its trains suggest.
    let steady = |path: &&Outlook| path.capacity as f64 * path.min_rtt.div_duration_f64(path.rtt);
    let nearer: f64 = paths.iter().filter(is_nearer).map(steady).sum();
    let (capacity, rtt) = (widest.capacity as f64, widest.min_rtt.as_secs_f64());
    let fill_time = capacity * rtt * rtt / SEGMENT as f64;
    // A path that is stalled just now may prove nearer.
    let is_far = nearer > 0.0 || (paths.len() > 1 && widest.min_rtt >= FAR_RTT);
    is_far && steady(widest) > DOMINANT * nearer && fill_time > SLOW_FILL
}

/// See [`Plan::spare_for_call`].
fn spare_for_call(paths: &[Outlook]) -> [f64; SLOTS] {
    let total: u64 = paths.iter().map(|path| path.capacity).sum();
    let mut spare = [0.0; SLOTS];
    for path in paths {
        let share = CALL_SPARE.0 * total as f64 / path.capacity.max(1) as f64;
        spare[path.slot] = share.min(CALL_SPARE.1);
    }
    spare
}

impl Plan {
    /// The share of its path that bulk traffic may give up for a call, if the call depends on that path.
    pub fn spare_for_call(&self, slot: usize) -> f64 {
        self.spare[slot]
    }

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
        let mut open: ArrayVec<_, SLOTS> = best.clone().filter(|path| is_open(path)).collect();
        let starts_far = starts_far(&open);
        choose(&mut open);
        let is_chosen = |path: &Outlook| open.iter().any(|other| other.slot == path.slot);
        let is_used =
            |path: &&Outlook| is_chosen(path) || !is_open(path) || path.slot == first.slot;
        let used: ArrayVec<_, SLOTS> = best.filter(is_used).collect();
        let open: ArrayVec<_, SLOTS> = used.iter().copied().filter(|path| is_open(path)).collect();
        let widest = (open.iter().max_by_key(|path| path.capacity)).map_or(first, |path| path);
        // A narrow path sends early enough for its spikes to hold nothing up. For a wide one that
        // would take a larger window than it saves.
        let usual = |path: &Outlook| {
            let narrowness = (1.0 - path.capacity as f64 / widest.capacity.max(1) as f64).max(0.0);
            path.transit + path.risk.min(MAX_RISK).mul_f64(narrowness)
        };
        let lane = |path: &&Outlook| {
            // A flow that may not use a reserved lane must not wait for it.
            let (others, reserve) = match is_open(path) {
                true => (&open, Reserve::default()),
                false => (&used, path.reserve),
            };
            Lane {
                slot: path.slot,
                reserve,
                usual: standing(path, others, usual, |path| path.rate),
                worst: standing(path, others, worst, |path| path.capacity),
                peak: path.peak,
                capacity: path.capacity,
                rescue_after: (2 * path.capacity < widest.capacity)
                    .then(|| widest.timeout + path.min_rtt),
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
            spare: spare_for_call(&paths),
            needs_copies: first.risk >= RELIABLE,
            copiers: copiers.map(|path| (path.slot, path.capacity)).collect(),
            capacity: used.iter().map(|path| path.capacity).sum(),
            first_rate: first.rate,
            least: first.transit,
            starts_far,
            is_starting: widest.is_starting,
            spread,
            rtt: used.iter().map(|path| path.rtt).max().unwrap_or_default(),
            patience: if keeps { self.patience } else { needed },
            patience_set_at: if keeps { self.patience_set_at } else { now },
        }
    }

    pub fn lane(&self, slot: usize) -> Option<Lane> {
        self.lanes.iter().find(|lane| lane.slot == slot).copied()
    }

    /// Of the lanes that any flow may use.
    pub fn widest(&self) -> Option<&Lane> {
        let open = (self.lanes.iter()).filter(|lane| lane.reserve == Reserve::default());
        open.max_by_key(|lane| lane.capacity)
    }

    /// The slot and capacity of the path for a copy of what `slot` carries.
    pub fn copier(&self, slot: usize) -> Option<(usize, u64)> {
        (self.copiers.iter().copied()).find(|&(other, _)| other != slot)
    }
}
