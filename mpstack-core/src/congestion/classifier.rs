//! The class in which a flow waits for a shared path, from what it has lately sent.

use std::time::Duration;

use mpstack_sched::Instant;

use super::Class;

/// What a new flow may send ahead of bulk flows: most web objects are smaller.
const HEAD_START: u64 = 100_000;
/// A flow that has nothing to send for this long earns all of that again.
const IDLE_TIME: Duration = Duration::from_millis(250);
/// A flow is sparse while it has one packet waiting at most, and about three unacknowledged.
const SPARSE_UNSENT: u64 = 1500;
const SPARSE_UNACKNOWLEDGED: u64 = 4500;

/// A connection's claim on its [`Tenant`](crate::Tenant)'s part of the paths of its [`Group`](crate::Group).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Priority {
    /// All such connections together get a seventeenth of a path that bulk flows want too.
    Low,
    /// Small messages go first, then the first 100 kB after a pause. The rest is shared equally.
    #[default]
    Normal,
    /// Always goes first, but leaves bulk flows a seventeenth of the path.
    High,
}

#[derive(Debug)]
pub(crate) struct Classifier {
    pub priority: Priority,
    head_start: u64,
    last_sent_at: Instant,
}

impl Classifier {
    pub fn new(priority: Priority) -> Self {
        Self {
            priority,
            head_start: HEAD_START,
            last_sent_at: Instant::ZERO,
        }
    }

    /// Data is written while none waits.
    pub fn on_resume(&mut self, now: Instant) {
        let idle = now.since(self.last_sent_at).min(IDLE_TIME);
        let earned = HEAD_START as f64 * idle.div_duration_f64(IDLE_TIME);
        self.head_start = HEAD_START.min(self.head_start + earned as u64);
    }

    pub fn on_sent(&mut self, now: Instant, bytes: u64) {
        self.head_start = self.head_start.saturating_sub(bytes);
        self.last_sent_at = now;
    }

    /// What it may still send ahead of bulk flows.
    pub fn head_start(&self) -> Option<u64> {
        (self.head_start > 0).then_some(self.head_start)
    }

    /// The class of data that the peer needs.
    pub fn class(&self, unsent: u64, unacknowledged: u64) -> Class {
        match self.priority {
            Priority::Low => Class::Spare,
            Priority::High => Class::Sparse,
            _ if unsent <= SPARSE_UNSENT && unacknowledged <= SPARSE_UNACKNOWLEDGED => {
                Class::Sparse
            }
            _ if self.head_start > 0 => Class::Fresh,
            _ => Class::Bulk,
        }
    }
}

impl Default for Classifier {
    fn default() -> Self {
        Self::new(Priority::default())
    }
}
