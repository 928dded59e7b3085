//! One flow at the sender: whether it is thin, and its queue.

use std::collections::VecDeque;
use std::time::Duration;

use bytes::Bytes;
use mpstack_sched::Instant;

use super::plan::{Lane, Plan};
use crate::datagram::piece::STALE_TIME;
use crate::datagram::wire::Label;

/// A flow is thin up to this many bytes per second, which covers calls and games, and in bursts
/// of up to [`THIN_BURST`].
const THIN_RATE: f64 = 64_000.0;
const THIN_BURST: f64 = 12_000.0;
/// What a datagram costs beyond its bytes, on the wire or in a queue.
const OVERHEAD: usize = 80;
/// A flow is new for so many datagrams.
const NEW_DATAGRAMS: u8 = 4;
/// Thin datagrams keep their order only if they come this close together. A call's do not, and it
/// would rather have a gap than a delay.
const BURST_GAP: Duration = Duration::from_millis(5);
/// The standing queue that a flow may keep is half a round trip, within these bounds. CUBIC needs
/// 0.43 of one to fill a path across its reductions.
const BUFFER: (Duration, Duration) = (Duration::from_millis(15), Duration::from_millis(100));
/// RFC 8289 4.2.
const MIN_INTERVAL: Duration = Duration::from_millis(100);
/// A slower path steps in once the oldest datagram has waited for its lag and this much more.
const OVERDUE: Duration = Duration::from_millis(5);

pub(super) fn cost(bytes: &Bytes) -> usize {
    bytes.len() + OVERHEAD
}

/// Numbers the session's datagrams.
#[derive(Default)]
pub(super) struct Numbers(u64);

struct Entry {
    bytes: Bytes,
    queued_at: Instant,
    /// Its number, and how far back its predecessor's is. A datagram gets them as late as it can,
    /// because the receiver waits for any that has a number.
    place: Option<(u64, u16)>,
}

#[derive(Default)]
pub(super) struct Flow {
    /// What it has lately sent beyond [`THIN_RATE`].
    excess: f64,
    is_fat: bool,
    datagrams: u8,
    pub last_at: Instant,
    follows_closely: bool,
    last_number: Option<u64>,
    entries: VecDeque<Entry>,
    /// So many at the front have a place.
    placed: usize,
    pub backlog: usize,
    /// When the next is dropped if the queue stays long, and how many were (CoDel, RFC 8289).
    next_drop: Option<(Instant, u32)>,
    /// For the round robin.
    pub deficit: isize,
    pub is_listed: bool,
}

impl Flow {
    /// Notes a datagram. Returns whether it may skip the queue.
    pub fn on_datagram(&mut self, now: Instant, bytes: &Bytes) -> bool {
        let pause = now.since(self.last_at);
        let left = (self.excess - THIN_RATE * pause.as_secs_f64()).max(0.0);
        self.excess = (left + cost(bytes) as f64).min(2.0 * THIN_BURST);
        self.is_fat = self.excess > THIN_BURST || (self.is_fat && left > 0.0);
        (self.last_at, self.follows_closely) = (now, pause < BURST_GAP);
        self.datagrams = self.datagrams.saturating_add(1);
        !self.is_fat && self.entries.is_empty()
    }

    pub fn is_new(&self) -> bool {
        self.datagrams <= NEW_DATAGRAMS
    }

    /// The first burst of a fat flow is thin too, but has no pauses.
    pub fn is_like_a_call(&self) -> bool {
        !self.is_fat && !self.is_new() && !self.follows_closely
    }

    pub fn is_fat(&self) -> bool {
        self.is_fat
    }

    fn next_place(&mut self, numbers: &mut Numbers, is_ordered: bool) -> (u64, u16) {
        let number = numbers.0;
        numbers.0 += 1;
        let last = self.last_number.replace(number).filter(|_| is_ordered);
        let follows = last.and_then(|last| u16::try_from(number - last).ok());
        (number, follows.unwrap_or(0))
    }

    /// The label of a datagram that skips the queue.
    pub fn label_thin(
        &mut self,
        id: u32,
        bytes: &Bytes,
        numbers: &mut Numbers,
        plan: &Plan,
    ) -> Label {
        label(
            id,
            self.next_place(numbers, self.follows_closely),
            bytes,
            plan,
        )
    }

    pub fn push(&mut self, now: Instant, bytes: Bytes) {
        self.backlog += cost(&bytes);
        self.entries.push_back(Entry {
            bytes,
            queued_at: now,
            place: None,
        });
    }

    fn remove(&mut self, index: usize) -> Option<Entry> {
        let entry = self.entries.remove(index)?;
        self.backlog -= cost(&entry.bytes);
        self.placed -= usize::from(entry.place.is_some());
        Some(entry)
    }

    /// Drops the oldest that the receiver will not wait for. Returns whether there was one.
    pub fn drop_one(&mut self) -> bool {
        self.remove(self.placed).is_some()
    }

    fn waited(&self, now: Instant) -> Duration {
        let oldest = self.entries.front();
        oldest.map_or(Duration::ZERO, |entry| now.since(entry.queued_at))
    }

    /// Drops what is stale, and signals a standing queue to the flow's sender. Returns how many
    /// datagrams that took.
    pub fn shed(&mut self, now: Instant, plan: &Plan) -> u64 {
        let buffer = (plan.rtt / 2).clamp(BUFFER.0, BUFFER.1);
        // Waiting for the fastest path costs nothing while the slowest would be no sooner.
        let target = plan.spread + buffer;
        let before = self.entries.len();
        let is_stale = |entry: &Entry| now.since(entry.queued_at) > target + STALE_TIME;
        while self.entries.get(self.placed).is_some_and(is_stale) {
            self.drop_one();
        }
        // The receiver waits for those with a place, so they go only if no path takes them.
        while self.waited(now) > 2 * (target + STALE_TIME) {
            self.remove(0);
        }
        // A sender needs one round trip to see a drop, and another to drain the queue.
        let interval = (2 * (plan.rtt + target)).max(MIN_INTERVAL);
        let next_drop = self.next_drop;
        self.next_drop = match next_drop {
            _ if self.waited(now) < target || self.entries.len() < 3 => None,
            None => Some((now + interval, 0)),
            Some((at, drops)) if at <= now && self.drop_one() => {
                let pause = interval.div_f64(f64::from(drops + 1).sqrt());
                Some((now + pause, drops + 1))
            }
            waiting => waiting,
        };
        (before - self.entries.len()) as u64
    }

    /// The datagram that `lane` should carry, so that it arrives just after those before it, which
    /// faster lanes will take. `flows` share those lanes.
    pub fn index_for(&self, now: Instant, lane: &Lane, flows: usize) -> Option<usize> {
        let count = self.entries.len();
        let ahead = lane.overtaken_by as usize / flows;
        let index = (ahead * count).checked_div(self.backlog)?;
        let is_overdue = self.waited(now) >= lane.lag + OVERDUE;
        (index < count).then_some(index).or(is_overdue.then_some(0))
    }

    /// When a lane that it has nothing for should be asked again.
    pub fn overdue_at(&self, lane: &Lane) -> Option<Instant> {
        Some(self.entries.front()?.queued_at + lane.lag + OVERDUE)
    }

    pub fn take(
        &mut self,
        id: u32,
        index: usize,
        numbers: &mut Numbers,
        plan: &Plan,
    ) -> Option<(Label, Bytes)> {
        while self.placed <= index {
            let place = self.next_place(numbers, true);
            self.entries.get_mut(self.placed)?.place = Some(place);
            self.placed += 1;
        }
        let Entry { bytes, place, .. } = self.remove(index)?;
        Some((label(id, place?, &bytes, plan), bytes))
    }
}

fn label(flow: u32, (number, follows): (u64, u16), bytes: &Bytes, plan: &Plan) -> Label {
    Label {
        flow,
        number,
        follows,
        patience: plan.patience,
        offset: 0,
        total: bytes.len() as u32,
    }
}
