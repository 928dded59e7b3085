//! Keeps a scheduler's panic to its own connection or flow.

use std::panic::{AssertUnwindSafe, catch_unwind};

use mpstack_sched::{Scheduler, SchedulerFactory};

/// `None` once it has panicked.
pub(crate) struct Guarded(Option<Box<dyn Scheduler>>);

impl Guarded {
    pub fn new(scheduler: Box<dyn Scheduler>) -> Self {
        Self(Some(scheduler))
    }

    pub fn build(factory: &SchedulerFactory) -> Self {
        Self(catch_unwind(AssertUnwindSafe(|| factory.build())).ok())
    }

    pub fn has_panicked(&self) -> bool {
        self.0.is_none()
    }

    /// A scheduler reaches the stream only through the backlog's methods, each of which leaves it whole.
    pub fn call<T>(&mut self, method: impl FnOnce(&mut dyn Scheduler) -> T) -> Option<T> {
        let scheduler = self.0.as_deref_mut()?;
        let result = catch_unwind(AssertUnwindSafe(|| method(scheduler)));
        if result.is_err() {
            self.0 = None;
        }
        result.ok()
    }
}
