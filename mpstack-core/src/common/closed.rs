//! What is remembered of closed subflows, so that late packets get the right answer.

use std::collections::VecDeque;
use std::time::Duration;

use foldhash::fast::FixedState;
use mpstack_sched::Instant;

use crate::table::Table;
use crate::tcp::TimeWait;
use crate::wire::FourTuple;

/// Twice the maximum segment lifetime, as Linux reckons it.
const LIFETIME: Duration = Duration::from_secs(60);
/// Past this the oldest go early. Timestamps and fresh sequence numbers still protect their successors.
/// The table then stays under half full, which lets it clean up in place instead of doubling.
const MAX_ENTRIES: usize = 7000;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Remains {
    TimeWait(TimeWait),
    /// Our MP_FASTCLOSE may have been lost.
    Aborted {
        remote_key: u64,
    },
}

pub(crate) struct Closed {
    by_tuple: Table<FourTuple, (Instant, Remains)>,
    by_age: VecDeque<(Instant, FourTuple)>,
}

impl Closed {
    pub fn new(hasher: FixedState) -> Self {
        Self {
            by_tuple: Table::with_hasher(hasher),
            by_age: VecDeque::new(),
        }
    }

    pub fn insert(&mut self, now: Instant, tuple: FourTuple, remains: Remains) {
        while let Some(&(closed_at, oldest)) = self.by_age.front() {
            if self.by_age.len() < MAX_ENTRIES && now.since(closed_at) < LIFETIME {
                break;
            }
            self.by_age.pop_front();
            if self
                .by_tuple
                .get(&oldest)
                .is_some_and(|&(latest, _)| latest == closed_at)
            {
                self.by_tuple.remove(&oldest);
            }
        }
        self.by_tuple.insert(tuple, (now, remains));
        self.by_age.push_back((now, tuple));
    }

    pub fn contains(&self, tuple: &FourTuple) -> bool {
        self.by_tuple.contains_key(tuple)
    }

    pub fn get(&self, now: Instant, tuple: &FourTuple) -> Option<Remains> {
        self.by_tuple
            .get(tuple)
            .filter(|(closed_at, _)| now.since(*closed_at) < LIFETIME)
            .map(|&(_, remains)| remains)
    }

    pub fn remove(&mut self, tuple: &FourTuple) {
        self.by_tuple.remove(tuple);
    }
}
