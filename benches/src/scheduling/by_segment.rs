//! Two baselines, which run STTF's Algorithms 2 and 3 segment by segment.
//!
//! [`Moving`] is STTF as Hurtig et al. built it: rescheduling moves every unsent segment from its
//! subflow's queue back to the connection's, and then to a subflow again. [`Labelled`] is what they
//! propose in section V-B: one queue, and a tag on each segment. A segment here is only its offset,
//! so moving one costs less than moving a kernel's buffer.

use std::collections::VecDeque;
use std::ops::Range;

use mpstack_sched::{Ack, Instant, MAX_PATHS, Path, PathId, View};

use super::rig::{MSS, Queue};

/// The segments in Linux's largest default send buffer of 4 MiB.
pub const BUFFER: u64 = (4 << 20) / MSS;

/// Whether to reschedule. The paper's footnote 1 exempts bulk flows and symmetric paths. We take
/// those to be a flow that fills the buffer, and round trips within 10% of each other.
fn reschedules(view: &View<'_>, unsent: u64) -> bool {
    let rtts = || view.paths.iter().map(|path| path.srtt);
    unsent < BUFFER * MSS && rtts().max() > rtts().min().map(|rtt| rtt + rtt / 10)
}

/// Algorithm 3, in half round trips.
fn transfer_time(path: &Path, queued: u64) -> u64 {
    let Some(mut beyond) = queued.checked_sub(path.room() / MSS) else {
        return 1;
    };
    let (mut cwnd, mut rounds) = (path.cwnd / MSS, 1);
    while cwnd < path.ssthresh / MSS {
        cwnd = (2 * cwnd).min(path.ssthresh / MSS);
        if beyond < cwnd {
            return 2 * rounds + 1;
        }
        (beyond, rounds) = (beyond - cwnd, rounds + 1);
    }
    // k rounds of congestion avoidance carry k·cwnd + k(k + 1)/2 segments.
    let b = cwnd as f64 + 0.5;
    2 * (rounds + ((b * b + 2.0 * beyond as f64).sqrt() - b) as u64) + 1
}

/// Lines 3 to 7 of Algorithm 2: the slot of the path for one more segment.
fn quickest(view: &View<'_>, queued: impl Fn(usize) -> u64) -> usize {
    let time =
        |path: &&Path| transfer_time(path, queued(path.id.index())) * path.srtt.as_nanos() as u64;
    view.paths
        .iter()
        .min_by_key(time)
        .map_or(0, |path| path.id.index())
}

fn segments(written: &mut u64, bytes: u64) -> impl Iterator<Item = u64> + use<> {
    *written += bytes;
    (*written - bytes..*written).step_by(MSS as usize)
}

#[derive(Default)]
pub struct Moving {
    connection: VecDeque<u64>,
    subflows: [VecDeque<u64>; MAX_PATHS],
    written: u64,
}

impl Queue for Moving {
    fn write(&mut self, bytes: u64) {
        self.connection.extend(segments(&mut self.written, bytes));
    }

    fn unsent(&self) -> u64 {
        (self.connection.len() + self.subflows.iter().map(VecDeque::len).sum::<usize>()) as u64
            * MSS
    }

    fn first_unsent(&self) -> u64 {
        let queues = self.subflows.iter().chain([&self.connection]);
        queues
            .filter_map(VecDeque::front)
            .fold(self.written, |first, &offset| first.min(offset))
    }

    fn schedule(&mut self, view: &View<'_>) {
        // Line 1: back to the connection's queue, in order.
        if reschedules(view, self.unsent()) {
            let subflows = &mut self.subflows[..view.paths.len()];
            while let Some(last) = subflows
                .iter_mut()
                .max_by_key(|queue| queue.back().copied())
                && let Some(segment) = last.pop_back()
            {
                self.connection.push_front(segment);
            }
        }
        for segment in self.connection.drain(..) {
            let slot = quickest(view, |slot| self.subflows[slot].len() as u64);
            self.subflows[slot].push_back(segment);
        }
    }

    fn pull(
        &mut self,
        path: PathId,
        max: u64,
        window: Range<u64>,
        _: Instant,
    ) -> Option<(Range<u64>, bool)> {
        let queue = &mut self.subflows[path.index()];
        let start = *queue.front()?;
        let (mut end, limit) = (start, window.end.min(start + max));
        while end < limit && queue.pop_front_if(|next| *next == end).is_some() {
            end += MSS;
        }
        (start < end).then_some((start..end, false))
    }

    fn on_ack(&mut self, _ack: &Ack) {}
}

const UNTAGGED: u8 = u8::MAX;
const SENT: u8 = u8::MAX - 1;

#[derive(Default)]
pub struct Labelled {
    /// The tag of each segment from the first unsent one on.
    tags: VecDeque<u8>,
    /// The numbers of that segment, and of the first that has never had a tag.
    first: u64,
    tagged_end: u64,
    /// For each path, how many segments are tagged for it.
    queued: [u64; MAX_PATHS],
    /// For each path, the segment number at which to start looking for its next tag.
    next: [u64; MAX_PATHS],
    unsent: u64,
}

impl Queue for Labelled {
    fn write(&mut self, bytes: u64) {
        self.tags.extend((0..bytes / MSS).map(|_| UNTAGGED));
        self.unsent += bytes;
    }

    fn unsent(&self) -> u64 {
        self.unsent
    }

    fn first_unsent(&self) -> u64 {
        self.first * MSS
    }

    fn schedule(&mut self, view: &View<'_>) {
        if reschedules(view, self.unsent) {
            (self.queued, self.tagged_end) = ([0; MAX_PATHS], self.first);
        }
        let tags = self
            .tags
            .range_mut((self.tagged_end - self.first) as usize..);
        for (tag, number) in tags.zip(self.tagged_end..).filter(|(tag, _)| **tag != SENT) {
            let slot = quickest(view, |slot| self.queued[slot]);
            if self.queued[slot] == 0 {
                self.next[slot] = number;
            }
            (*tag, self.queued[slot]) = (slot as u8, self.queued[slot] + 1);
        }
        self.tagged_end = self.first + self.tags.len() as u64;
    }

    fn pull(
        &mut self,
        path: PathId,
        max: u64,
        window: Range<u64>,
        _: Instant,
    ) -> Option<(Range<u64>, bool)> {
        let slot = path.index();
        if self.queued[slot] == 0 {
            return None;
        }
        let from = self.next[slot].saturating_sub(self.first) as usize;
        let index = from + self.tags.range(from..).position(|&tag| tag == slot as u8)?;
        let start = self.first + index as u64;
        let limit = (window.end / MSS).saturating_sub(start).min(max / MSS);
        let run = self.tags.range_mut(index..).take(limit as usize);
        let count = run
            .take_while(|tag| **tag == slot as u8)
            .map(|tag| *tag = SENT)
            .count() as u64;
        (self.next[slot], self.queued[slot]) = (start + count, self.queued[slot] - count);
        self.unsent -= count * MSS;
        while self.tags.pop_front_if(|tag| *tag == SENT).is_some() {
            self.first += 1;
        }
        (count > 0).then_some((start * MSS..(start + count) * MSS, false))
    }

    fn on_ack(&mut self, _ack: &Ack) {}
}
