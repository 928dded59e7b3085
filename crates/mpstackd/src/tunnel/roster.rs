//! The channels that exist, whether they wait or carry a flow.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use mpstack::Control;

#[derive(Clone, Default)]
pub struct Roster(Arc<Mutex<Members>>);

#[derive(Default)]
struct Members {
    enrolled: u64,
    /// Each with the bytes that it had exchanged when last looked at.
    present: HashMap<u64, (Control, u64)>,
}

/// A place on the roster, until it is dropped.
pub struct Enrolment(Roster, u64);

impl Drop for Enrolment {
    fn drop(&mut self) {
        self.0.members().present.remove(&self.1);
    }
}

impl Roster {
    pub fn enrol(&self, stream: &Control) -> Enrolment {
        let mut members = self.members();
        members.enrolled += 1;
        let number = members.enrolled;
        members.present.insert(number, (stream.clone(), 0));
        Enrolment(self.clone(), number)
    }

    pub fn reset_all(&self) {
        for (stream, _) in self.members().present.values() {
            stream.abort();
        }
    }

    /// Whether the peer has sent or acknowledged a byte on any channel since the last call.
    pub fn has_heard(&self) -> bool {
        let mut has_heard = false;
        for (stream, before) in self.members().present.values_mut() {
            if let Ok(stats) = stream.stats() {
                let received = stats.subflows.iter().map(|subflow| subflow.bytes_received);
                let now = stats.bytes_acked + received.sum::<u64>();
                has_heard |= now > std::mem::replace(before, now);
            }
        }
        has_heard
    }

    fn members(&self) -> MutexGuard<'_, Members> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
