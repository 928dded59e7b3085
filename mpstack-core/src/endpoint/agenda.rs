//! Which of an endpoint's connections or sessions need a visit now, and when the others do.

use std::collections::{BTreeSet, VecDeque};

use mpstack_sched::Instant;

#[derive(Clone, Copy, Default)]
struct Entry {
    is_ready: bool,
    timer: Option<Instant>,
}

/// A ready list and a timer queue, of indices into a table. No idle entry is ever visited.
#[derive(Default)]
pub(super) struct Agenda {
    entries: Vec<Entry>,
    ready: VecDeque<u32>,
    timers: BTreeSet<(Instant, u32)>,
}

impl Agenda {
    /// Lists `index` as ready, unless it is.
    pub fn wake(&mut self, index: u32) {
        if self.entries.len() <= index as usize {
            self.entries.resize(index as usize + 1, Entry::default());
        }
        if !std::mem::replace(&mut self.entries[index as usize].is_ready, true) {
            self.ready.push_back(index);
        }
    }

    pub fn first_ready(&self) -> Option<u32> {
        self.ready.front().copied()
    }

    pub fn pop_ready(&mut self) -> Option<u32> {
        let index = self.ready.pop_front()?;
        self.entries[index as usize].is_ready = false;
        Some(index)
    }

    /// Moves the first of the ready list to its back, and returns it.
    pub fn rotate(&mut self) -> u32 {
        let index = self.ready[0];
        self.ready.rotate_left(1);
        index
    }

    pub fn timer(&self, index: u32) -> Option<Instant> {
        self.entries[index as usize].timer
    }

    pub fn set_timer(&mut self, index: u32, timer: Option<Instant>) {
        let old = std::mem::replace(&mut self.entries[index as usize].timer, timer);
        if old != timer {
            if let Some(old) = old {
                self.timers.remove(&(old, index));
            }
            self.timers.extend(timer.map(|at| (at, index)));
        }
    }

    pub fn next_timer(&self) -> Option<Instant> {
        self.timers.first().map(|&(at, _)| at)
    }

    pub fn pop_due(&mut self, now: Instant) -> Option<u32> {
        self.next_timer().filter(|&at| at <= now)?;
        let (_, index) = self.timers.pop_first()?;
        self.entries[index as usize].timer = None;
        Some(index)
    }
}

#[cfg(test)]
mod tests {
    use std::iter::from_fn;

    use super::*;

    #[test]
    fn each_entry_is_listed_once_and_only_its_last_timer_counts() {
        let (mut agenda, at) = (Agenda::default(), Instant::from_nanos);
        [2, 0, 2, 1]
            .into_iter()
            .for_each(|index| agenda.wake(index));
        assert_eq!(Vec::from_iter(from_fn(|| agenda.pop_ready())), [2, 0, 1]);

        for (index, timer) in [(0, 7), (1, 5), (2, 5), (2, 20)] {
            agenda.set_timer(index, Some(at(timer)));
        }
        assert_eq!(Vec::from_iter(from_fn(|| agenda.pop_due(at(10)))), [1, 0]);
        assert_eq!(agenda.next_timer(), Some(at(20)));
    }
}
