//! The baseline: STTF as Hurtig et al. built it. Rescheduling moves every unsent segment from its
//! subflow's queue back to the connection's, and Algorithm 2 then moves each to a subflow again.
//!
//! A segment here is only its offset, so moving one costs less than moving a kernel's buffer.

use std::collections::VecDeque;
use std::ops::Range;

use mpstack_sched::{Ack, Instant, MAX_PATHS, Path, PathId, View};

use super::rig::{MSS, Queue};

#[derive(Default)]
pub struct MovingSttf {
    connection: VecDeque<u64>,
    subflows: [VecDeque<u64>; MAX_PATHS],
    written: u64,
}

/// Algorithm 3 in congestion avoidance, where the rig's paths are, in half round trips.
fn transfer_time(path: &Path, queued: u64) -> u64 {
    let Some(beyond) = queued.checked_sub(path.room() / MSS) else {
        return 1;
    };
    // k rounds carry k·cwnd + k(k + 1)/2 segments.
    let b = (path.cwnd / MSS) as f64 + 0.5;
    let full_rounds = ((b * b + 2.0 * beyond as f64).sqrt() - b) as u64;
    2 * (full_rounds + 1) + 1
}

impl Queue for MovingSttf {
    fn write(&mut self, bytes: u64) {
        self.connection
            .extend((self.written..self.written + bytes).step_by(MSS as usize));
        self.written += bytes;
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
        let subflows = &mut self.subflows[..view.paths.len()];
        while let Some(last) = subflows
            .iter_mut()
            .max_by_key(|queue| queue.back().copied())
            && let Some(segment) = last.pop_back()
        {
            self.connection.push_front(segment);
        }
        // Lines 2 to 7.
        for segment in self.connection.drain(..) {
            let choices = view.paths.iter().zip(subflows.iter_mut());
            let best = choices.min_by_key(|(path, queue)| {
                transfer_time(path, queue.len() as u64) * path.srtt.as_nanos() as u64
            });
            if let Some((_, queue)) = best {
                queue.push_back(segment);
            }
        }
    }

    fn pull(&mut self, path: PathId, max: u64, _acked: u64, _now: Instant) -> Option<Range<u64>> {
        let queue = &mut self.subflows[path.index()];
        let start = queue.pop_front()?;
        let mut end = start + MSS;
        while end - start < max && queue.pop_front_if(|next| *next == end).is_some() {
            end += MSS;
        }
        Some(start..end)
    }

    fn on_ack(&mut self, _ack: &Ack, _loss: bool) {}
}
