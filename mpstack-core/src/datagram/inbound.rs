//! Turning data frames into datagrams: whole, once, on time, and in their flow's order.
//!
//! Each datagram names the one that it follows and how long to wait for it, so nothing is kept for
//! a flow but what is waiting.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use bytes::Bytes;
use mpstack_sched::Instant;

use super::SessionStats;
use super::window::SeenNumbers;
use super::wire::Label;
use crate::range_set::RangeSet;
use crate::tcp::earliest;

/// The most in each of four places: in parts, early, out of order, and unread. It is 100 ms of 650 Mbit/s.
const MAX_BYTES: usize = 8 << 20;
/// What a datagram costs beyond its bytes.
const BOOKKEEPING: usize = 128;
/// A datagram is refused once this many gaps have opened after it.
const MAX_GAPS: usize = 4096;
/// Twice the parts of the largest datagram on the narrowest path.
const MAX_PARTS: usize = 300;
/// The largest datagram takes this long at 128 kbit/s.
const ASSEMBLY_TIME: Duration = Duration::from_secs(4);
/// A missing datagram counts as lost after one to two of these.
const SETTLING_TIME: Duration = Duration::from_millis(500);
/// A gap that closes can free a second of a transfer. A receiver drops most of such a burst: quic-go
/// queues 256 packets, and a default socket fewer. So only this many leave at once.
const MAX_BURST: u32 = 64;
/// The rest follow at so many for each datagram that arrives, and for each tick.
const PER_ARRIVAL: u32 = 2;
const PER_TICK: (u32, Duration) = (8, Duration::from_millis(1));

fn cost(length: usize) -> usize {
    length + BOOKKEEPING
}

struct Partial {
    bytes: Vec<u8>,
    filled: RangeSet<u64>,
    began_at: Instant,
}

/// Datagrams of which a part is missing, by number.
#[derive(Default)]
struct Assembly {
    partials: BTreeMap<u64, Partial>,
    bytes: usize,
}

impl Assembly {
    fn add(&mut self, now: Instant, label: &Label, part: &[u8]) -> Option<Bytes> {
        let (offset, total) = (label.offset as usize, label.total as usize);
        if part.len() == total {
            self.remove(label.number);
            return Some(Bytes::copy_from_slice(part));
        }
        while let Some((&number, oldest)) = self.partials.first_key_value()
            && (self.bytes > MAX_BYTES || now.since(oldest.began_at) > ASSEMBLY_TIME)
        {
            self.remove(number);
        }
        let partial = self.partials.entry(label.number).or_insert_with(|| {
            self.bytes += cost(total);
            Partial {
                bytes: vec![0; total],
                filled: RangeSet::default(),
                began_at: now,
            }
        });
        if partial.bytes.len() != total || partial.filled.count() > MAX_PARTS || part.is_empty() {
            return None;
        }
        let end = offset + part.len();
        partial.bytes[offset..end].copy_from_slice(part);
        partial.filled.insert(offset as u64..end as u64);
        let is_whole = partial.filled.total() == total as u64;
        is_whole.then(|| self.remove(label.number)).flatten()
    }

    fn remove(&mut self, number: u64) -> Option<Bytes> {
        let partial = self.partials.remove(&number)?;
        self.bytes -= cost(partial.bytes.len());
        Some(partial.bytes.into())
    }
}

/// A flow, and a datagram's number.
type Key = (u32, u64);

struct Held {
    bytes: Bytes,
    predecessor: u64,
    arrived_at: Instant,
    deadline: Instant,
}

pub(super) struct Inbound {
    assembly: Assembly,
    /// Datagrams that are not due yet, by that time and their number.
    early: BTreeMap<(Instant, u64), (Label, Bytes)>,
    early_bytes: usize,
    held: BTreeMap<Key, Held>,
    deadlines: BTreeSet<(Instant, Key)>,
    held_bytes: usize,
    /// How many of those may leave now, the flows that wait only for that, and when they next may.
    credit: u32,
    unblocked: BTreeSet<Key>,
    ticks_at: Instant,
    released: SeenNumbers,
    ready: VecDeque<(u32, Bytes)>,
    ready_bytes: usize,
    /// The window's end at the last two notes, and when the later was taken.
    ends: ([u64; 2], Instant),
    stats: SessionStats,
}

impl Inbound {
    pub fn new() -> Self {
        Self {
            assembly: Assembly::default(),
            early: BTreeMap::new(),
            early_bytes: 0,
            held: BTreeMap::new(),
            deadlines: BTreeSet::new(),
            held_bytes: 0,
            credit: MAX_BURST,
            unblocked: BTreeSet::new(),
            ticks_at: Instant::ZERO,
            released: SeenNumbers::new(MAX_GAPS),
            ready: VecDeque::new(),
            ready_bytes: 0,
            ends: Default::default(),
            stats: SessionStats::default(),
        }
    }

    fn has(&self, label: &Label) -> bool {
        self.released.contains(label.number) || self.held.contains_key(&(label.flow, label.number))
    }

    pub fn on_data(&mut self, now: Instant, label: &Label, part: &[u8]) {
        if self.has(label) {
            return;
        }
        let Some(bytes) = self.assembly.add(now, label, part) else {
            return;
        };
        self.resume(now, PER_ARRIVAL);
        let due = label.due.and_then(|due| due.after(now));
        match due.filter(|_| self.early_bytes < MAX_BYTES) {
            Some(due) => {
                self.early.entry((due, label.number)).or_insert_with(|| {
                    self.early_bytes += cost(bytes.len());
                    (*label, bytes)
                });
            }
            None => {
                // A late datagram must not pass those that are due by now.
                self.release_due(now);
                self.put_in_order(now, label, bytes);
            }
        }
    }

    fn release_due(&mut self, now: Instant) {
        while let Some(first) = self
            .early
            .first_entry()
            .filter(|first| first.key().0 <= now)
        {
            let (label, bytes) = first.remove();
            self.early_bytes -= cost(bytes.len());
            self.put_in_order(now, &label, bytes);
        }
    }

    fn put_in_order(&mut self, now: Instant, label: &Label, bytes: Bytes) {
        if self.has(label) {
            return;
        }
        let key = (label.flow, label.number);
        let awaited = label.predecessor();
        let Some(predecessor) = awaited.filter(|&number| !self.released.contains(number)) else {
            self.release(key, bytes);
            return self.release_successors(now, key);
        };
        let deadline = now + label.patience;
        self.held_bytes += cost(bytes.len());
        self.deadlines.insert((deadline, key));
        let held = Held {
            bytes,
            predecessor,
            arrived_at: now,
            deadline,
        };
        self.held.insert(key, held);
        self.give_up(now);
    }

    pub fn deadline(&self) -> Option<Instant> {
        let due = self.early.first_key_value().map(|(&(due, _), _)| due);
        let tick = self.unblocked.first().map(|_| self.ticks_at);
        let patience = self.deadlines.first().map(|&(deadline, _)| deadline);
        earliest(earliest(due, tick), patience)
    }

    /// Goes on with flows that had run out of credit.
    fn resume(&mut self, now: Instant, credit: u32) {
        self.credit = (self.credit + credit).min(MAX_BURST);
        while self.credit > 0
            && let Some(key) = self.unblocked.pop_first()
        {
            self.release_successors(now, key);
        }
    }

    pub fn on_timer(&mut self, now: Instant) {
        if self.ticks_at <= now {
            self.ticks_at = now + PER_TICK.1;
            self.resume(now, PER_TICK.0);
        }
        self.release_due(now);
        self.give_up(now);
    }

    /// Stops waiting for what has not come in time.
    fn give_up(&mut self, now: Instant) {
        while let Some(&(deadline, last)) = self.deadlines.first()
            && (deadline <= now || self.held_bytes > MAX_BYTES)
        {
            while let Some((&key, _)) = self.held.range((last.0, 0)..=last).next() {
                self.release_held(now, key);
            }
            self.release_successors(now, last);
        }
        let ([_, later], noted_at) = self.ends;
        if now.since(noted_at) >= SETTLING_TIME {
            self.ends = ([later, self.released.end()], now);
        }
    }

    fn release_successors(&mut self, now: Instant, after: Key) {
        while let Some((&key, held)) = self.held.range(after..=(after.0, u64::MAX)).next()
            && self.released.contains(held.predecessor)
        {
            if self.credit == 0 {
                self.ticks_at = self.ticks_at.max(now);
                self.unblocked.insert(key);
                return;
            }
            self.credit -= 1;
            self.release_held(now, key);
        }
    }

    fn release_held(&mut self, now: Instant, key: Key) {
        if let Some(held) = self.held.remove(&key) {
            self.deadlines.remove(&(held.deadline, key));
            self.held_bytes -= cost(held.bytes.len());
            self.stats.held += 1;
            self.stats.held_for += now.since(held.arrived_at);
            self.release(key, held.bytes);
        }
    }

    fn release(&mut self, (flow, number): Key, bytes: Bytes) {
        self.released.insert(number);
        if self.ready_bytes > MAX_BYTES {
            self.stats.dropped += 1;
            return;
        }
        self.ready_bytes += cost(bytes.len());
        self.ready.push_back((flow, bytes));
    }

    pub fn is_readable(&self) -> bool {
        !self.ready.is_empty()
    }

    pub fn pop(&mut self) -> Option<(u32, Bytes)> {
        let (flow, bytes) = self.ready.pop_front()?;
        self.ready_bytes -= cost(bytes.len());
        self.stats.received += 1;
        Some((flow, bytes))
    }

    /// The receiver's half of the statistics.
    pub fn stats(&self, now: Instant) -> SessionStats {
        let ([earlier, later], noted_at) = self.ends;
        let settled = match now.since(noted_at) {
            age if age >= 2 * SETTLING_TIME => self.released.end(),
            age if age >= SETTLING_TIME => later,
            _ => earlier,
        };
        SessionStats {
            lost: self.released.missing(settled),
            ..self.stats.clone()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::datagram::wire::Due;

    const PATIENCE: Duration = Duration::from_millis(50);

    fn label(flow: u32, number: u64, follows: u16, total: u32) -> Label {
        Label {
            flow,
            number,
            follows,
            patience: PATIENCE,
            due: None,
            offset: 0,
            total,
        }
    }

    fn read(inbound: &mut Inbound) -> Vec<u8> {
        std::iter::from_fn(|| inbound.pop().map(|(_, bytes)| bytes[0])).collect()
    }

    #[test]
    fn a_gap_holds_up_only_its_own_flow_and_only_for_a_while() {
        let mut inbound = Inbound::new();
        for (flow, number, follows) in [(1, 0, 0), (1, 3, 1), (1, 2, 1), (2, 4, 0), (1, 3, 1)] {
            let label = label(flow, number, follows, 1);
            inbound.on_data(Instant::ZERO, &label, &[number as u8]);
        }
        assert_eq!(read(&mut inbound), [0, 4]);
        inbound.on_timer(Instant::ZERO + PATIENCE);
        assert_eq!(read(&mut inbound), [2, 3]);
        assert_eq!(inbound.stats(Instant::ZERO + 3 * SETTLING_TIME).lost, 1);
    }

    #[test]
    fn what_a_long_gap_held_up_leaves_in_order_and_in_short_bursts() {
        let (mut inbound, mut now) = (Inbound::new(), Instant::ZERO);
        for number in (1..250).chain([0]) {
            let label = label(1, number, u16::from(number > 0), 1);
            inbound.on_data(now, &label, &[number as u8]);
        }
        let mut bursts = vec![read(&mut inbound)];
        while let Some(at) = inbound.deadline() {
            now = now.max(at);
            inbound.on_timer(now);
            bursts.push(read(&mut inbound));
        }
        assert_eq!(bursts.concat(), Vec::from_iter(0..250));
        assert_eq!(bursts.iter().map(Vec::len).max(), Some(65));
        assert!(now < Instant::ZERO + PATIENCE / 2);
    }

    #[test]
    fn a_timed_datagram_comes_once_and_when_it_is_due() {
        let (mut inbound, due) = (Inbound::new(), Instant::from_nanos(6_400_000));
        let mut timed = label(1, 0, 0, 1);
        timed.due = Some(Due::at(6400));
        for nanos in [0, 1_234_567] {
            inbound.on_data(Instant::from_nanos(nanos), &timed, &[7]);
        }
        assert_eq!(
            (read(&mut inbound), inbound.deadline()),
            (vec![], Some(due))
        );
        inbound.on_data(due, &timed, &[7]);
        assert_eq!((read(&mut inbound), inbound.deadline()), (vec![7], None));
    }

    #[test]
    fn a_peer_that_never_completes_anything_fills_no_memory() {
        let mut inbound = Inbound::new();
        for number in 0..2000 {
            inbound.on_data(Instant::ZERO, &label(1, 4 * number, 0, 60_000), &[0]);
            let mut early = label(1, 4 * number + 2, 1, 20_000);
            early.due = Some(Due::at(1_000_000));
            inbound.on_data(Instant::ZERO, &early, &[0; 20_000]);
        }
        for bytes in [
            inbound.assembly.bytes,
            inbound.early_bytes,
            inbound.held_bytes,
            inbound.ready_bytes,
        ] {
            assert!(bytes < MAX_BYTES + 70_000, "{bytes}");
        }
    }
}
