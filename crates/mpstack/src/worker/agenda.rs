//! Which of a worker's datagram sessions have work, so that a turn visits no idle one.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Wake, Waker};

use mpstack_core::Instant;

/// The sessions to visit next, and the task that does.
struct Ready<K> {
    keys: Vec<K>,
    driver: Option<Waker>,
}

/// One session's way onto the list. As a waker, it is woken when the session may send.
pub(super) struct Item<K> {
    key: K,
    is_listed: AtomicBool,
    ready: Arc<Mutex<Ready<K>>>,
}

pub(super) struct Agenda<K> {
    ready: Arc<Mutex<Ready<K>>>,
    timers: BTreeSet<(Instant, K)>,
}

fn lock<K>(ready: &Mutex<Ready<K>>) -> MutexGuard<'_, Ready<K>> {
    ready.lock().unwrap_or_else(PoisonError::into_inner)
}

impl<K: Copy> Item<K> {
    /// For a caller that runs the driver, or wakes it anyway.
    pub fn list(&self) {
        if !self.is_listed.swap(true, Ordering::AcqRel) {
            lock(&self.ready).keys.push(self.key);
        }
    }

    /// Call at the start of a visit.
    pub fn unlist(&self) {
        self.is_listed.store(false, Ordering::Release);
    }
}

impl<K: Copy> Wake for Item<K> {
    fn wake(self: Arc<Self>) {
        self.list();
        lock(&self.ready).driver.iter().for_each(Waker::wake_by_ref);
    }
}

impl<K> Default for Agenda<K> {
    fn default() -> Self {
        let (keys, driver) = (Vec::new(), None);
        Self {
            ready: Arc::new(Mutex::new(Ready { keys, driver })),
            timers: BTreeSet::new(),
        }
    }
}

impl<K: Copy + Ord> Agenda<K> {
    pub fn item(&self, key: K) -> Arc<Item<K>> {
        Arc::new(Item {
            key,
            is_listed: false.into(),
            ready: self.ready.clone(),
        })
    }

    pub fn move_timer(&mut self, key: K, from: Option<Instant>, to: Option<Instant>) {
        if from != to {
            from.inspect(|&at| _ = self.timers.remove(&(at, key)));
            self.timers.extend(to.map(|at| (at, key)));
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.timers.first().map(|&(at, _)| at)
    }

    /// Those that were listed, and those whose timer has run out.
    pub fn take_due(&mut self, now: Instant, driver: &Waker) -> Vec<K> {
        let mut ready = lock(&self.ready);
        ready.driver.get_or_insert_with(|| driver.clone());
        let mut keys = std::mem::take(&mut ready.keys);
        let expired = self.timers.iter().take_while(|&&(at, _)| at <= now);
        keys.extend(expired.map(|&(_, key)| key));
        keys.sort_unstable();
        keys.dedup();
        keys
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_sessions_with_work_or_an_expired_timer_are_due_and_each_once() {
        let (mut agenda, at) = (Agenda::default(), Instant::from_nanos);
        let items = [0, 1, 2, 3].map(|key| agenda.item(key));
        items[1].list();
        Waker::from(items[2].clone()).wake();
        for (key, time) in [(0, 5), (1, 5), (3, 5)] {
            agenda.move_timer(key, None, Some(at(time)));
        }
        agenda.move_timer(3, Some(at(5)), Some(at(20)));
        assert_eq!(agenda.take_due(at(10), Waker::noop()), [0, 1, 2]);
        assert_eq!(agenda.take_due(at(0), Waker::noop()), [0; 0]);
    }
}
