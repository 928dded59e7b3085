//! Telling an endpoint that it is one of its senders' turn on a shared path.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Waker;

/// An endpoint's inbox. A path may be shared with endpoints that run on other threads.
#[derive(Debug, Default)]
pub(crate) struct Wakeups {
    /// Spares the lock on every poll.
    is_pending: AtomicBool,
    inbox: Mutex<Inbox>,
}

#[derive(Debug, Default)]
struct Inbox {
    senders: Vec<u32>,
    waker: Option<Waker>,
}

impl Wakeups {
    fn lock(&self) -> MutexGuard<'_, Inbox> {
        self.inbox.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The address of the sender that the endpoint knows by `key`.
    pub fn of(self: &Arc<Self>, key: u32) -> Wakeup {
        Wakeup {
            wakeups: self.clone(),
            key,
        }
    }

    pub fn drain(&self, visit: impl FnMut(u32)) {
        if self.is_pending.load(Ordering::Acquire) {
            let mut inbox = self.lock();
            self.is_pending.store(false, Ordering::Release);
            inbox.senders.drain(..).for_each(visit);
        }
    }

    /// Has the next wake-up, or one that is pending, wake `waker`.
    pub fn set_waker(&self, waker: Option<&Waker>) {
        let mut inbox = self.lock();
        match waker {
            Some(waker) if !inbox.senders.is_empty() => waker.wake_by_ref(),
            _ => inbox.waker = waker.cloned(),
        }
    }
}

#[derive(Debug)]
pub(crate) struct Wakeup {
    wakeups: Arc<Wakeups>,
    key: u32,
}

impl Wakeup {
    pub(super) fn has_same_sender(&self, other: &Self) -> bool {
        self.key == other.key && Arc::ptr_eq(&self.wakeups, &other.wakeups)
    }

    pub(super) fn send(&self) {
        let mut inbox = self.wakeups.lock();
        inbox.senders.push(self.key);
        self.wakeups.is_pending.store(true, Ordering::Release);
        if let Some(waker) = inbox.waker.take() {
            waker.wake();
        }
    }
}
