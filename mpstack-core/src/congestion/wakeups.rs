//! Telling an endpoint that it is one of its senders' turn on a shared path.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Waker;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Kind {
    Connection,
    #[default]
    Session,
}

/// An endpoint's inbox. A path may be shared with endpoints that run on other threads.
#[derive(Debug, Default)]
pub(crate) struct Wakeups {
    /// For each [`Kind`]. It spares the lock on every poll.
    is_pending: [AtomicBool; 2],
    inbox: Mutex<Inbox>,
}

#[derive(Debug, Default)]
struct Inbox {
    senders: [Vec<u32>; 2],
    waker: Option<Waker>,
}

impl Wakeups {
    fn lock(&self) -> MutexGuard<'_, Inbox> {
        self.inbox.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The address of the connection at `index` of the endpoint's table.
    pub fn of(self: &Arc<Self>, index: u32) -> Wakeup {
        Wakeup {
            wakeups: self.clone(),
            kind: Kind::Connection,
            index,
            tenant: 0,
        }
    }

    /// The same for a datagram session.
    pub fn of_session(self: &Arc<Self>, index: u32) -> Wakeup {
        Wakeup {
            kind: Kind::Session,
            ..self.of(index)
        }
    }

    /// Visits the connections that were woken.
    pub fn drain(&self, visit: impl FnMut(u32)) {
        self.drain_kind(Kind::Connection, visit);
    }

    pub fn drain_sessions(&self, visit: impl FnMut(u32)) {
        self.drain_kind(Kind::Session, visit);
    }

    fn drain_kind(&self, kind: Kind, visit: impl FnMut(u32)) {
        let is_pending = &self.is_pending[kind as usize];
        if is_pending.load(Ordering::Acquire) {
            let mut inbox = self.lock();
            is_pending.store(false, Ordering::Release);
            inbox.senders[kind as usize].drain(..).for_each(visit);
        }
    }

    /// Has the next wake-up, or one that is pending, wake `waker`.
    pub fn set_waker(&self, waker: Option<&Waker>) {
        let mut inbox = self.lock();
        match waker {
            Some(waker) if inbox.senders.iter().any(|woken| !woken.is_empty()) => {
                waker.wake_by_ref()
            }
            _ => inbox.waker = waker.cloned(),
        }
    }
}

/// A sender's address. The default is that of a session that no endpoint has yet.
#[derive(Debug, Default)]
pub(crate) struct Wakeup {
    wakeups: Arc<Wakeups>,
    kind: Kind,
    index: u32,
    tenant: u32,
}

impl Wakeup {
    /// A session is a sender of its own for each tenant.
    pub fn for_tenant(&self, tenant: u32) -> Self {
        Self {
            wakeups: self.wakeups.clone(),
            tenant,
            ..*self
        }
    }

    pub(super) fn has_same_sender(&self, other: &Self) -> bool {
        (self.kind, self.index, self.tenant) == (other.kind, other.index, other.tenant)
            && Arc::ptr_eq(&self.wakeups, &other.wakeups)
    }

    pub(super) fn send(&self) {
        let mut inbox = self.wakeups.lock();
        inbox.senders[self.kind as usize].push(self.index);
        self.wakeups.is_pending[self.kind as usize].store(true, Ordering::Release);
        if let Some(waker) = inbox.waker.take() {
            waker.wake();
        }
    }
}
