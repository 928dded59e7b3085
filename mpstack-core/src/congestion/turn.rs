//! Waiting for a shared path: for its window, its pacer, and the other senders.

use std::time::Duration;

use mpstack_sched::Instant;

use super::shared_path::{OVERDRAFT_SEGMENTS, PathHandle, SharedPath};
use super::{Class, Tenant, Wakeup};

/// A sender that left the queue stays out of it for this long. Otherwise senders with nothing to
/// send could wake each other for ever, by passing on their turns on two paths.
const REJOIN_DELAY: Duration = Duration::from_micros(500);

/// One sender's place in a path's queue.
#[derive(Default)]
pub(super) struct Place {
    /// Absent unless the path is a group's.
    member: Option<usize>,
    tenant: Tenant,
    /// Set while it waits for the pacer alone.
    release_at: Option<Instant>,
    is_in_line: bool,
    may_rejoin_at: Instant,
    /// Whether it was turned away since [`Self::begin_poll`].
    was_refused: bool,
}

impl Place {
    pub fn member(&self) -> Option<usize> {
        self.member
    }

    pub fn is_in_line(&self) -> bool {
        self.is_in_line
    }

    pub fn enter(&mut self, path: &mut SharedPath, wakeup: Wakeup) {
        let queue = path.queue.get_or_insert_default();
        self.member = Some(queue.join(wakeup, self.tenant));
    }

    pub fn leave(&mut self, path: &mut SharedPath) {
        (self.release_at, self.is_in_line) = (None, false);
        if let (Some(member), Some(queue)) = (self.member.take(), &mut path.queue) {
            queue.leave(member);
            path.end_episode(member);
            path.wake_next();
        }
    }

    pub fn set_tenant(&mut self, path: &PathHandle, tenant: Tenant) {
        if std::mem::replace(&mut self.tenant, tenant) == tenant {
            return;
        }
        let mut path = path.lock();
        if let (Some(member), Some(queue)) = (self.member, &mut path.queue) {
            queue.set_tenant(member, tenant);
            path.wake_next();
        }
    }

    pub fn share(&self, path: &SharedPath, class: Class) -> f64 {
        let place = self.member.zip(path.queue.as_ref());
        place.map_or(1.0, |(member, queue)| queue.share(member, class))
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.release_at
    }

    pub fn is_waiting(&self) -> bool {
        self.release_at.is_some() || (self.is_in_line && self.was_refused)
    }

    pub fn begin_poll(&mut self, now: Instant) -> bool {
        self.was_refused = false;
        self.release_at.take_if(|at| *at <= now).is_some() || self.is_in_line
    }

    /// How much may leave now as one burst: whole segments of `mss`, and at most `limit`.
    pub fn grant(
        &mut self,
        now: Instant,
        path: &mut SharedPath,
        class: Class,
        (mss, limit): (u64, u64),
    ) -> u64 {
        let (room, release_at) = self.allowance(path, class, mss);
        let room = room.min(limit) - room.min(limit) % mss;
        let mut has_turn = room > 0;
        if let (Some(member), Some(queue)) = (self.member, &mut path.queue) {
            has_turn &= queue.wait(member, class);
            queue.set_alert(member, has_turn);
            self.is_in_line = true;
            self.was_refused = !has_turn || now < release_at;
            if !has_turn {
                self.release_at = None;
                if room > 0 && now < self.may_rejoin_at {
                    queue.withdraw(member);
                    (self.release_at, self.is_in_line) = (Some(self.may_rejoin_at), false);
                }
                // A change of class may have put another first.
                path.wake_next();
            }
        }
        if has_turn && now < release_at {
            self.release_at = Some(release_at);
        } else if has_turn {
            return room.min(path.burst_at(now, mss));
        }
        0
    }

    /// How much the window lets a sender in `class` send, and when the pacer does.
    fn allowance(&self, path: &SharedPath, class: Class, mss: u64) -> (u64, Instant) {
        let (mut room, mut release_at) = (path.room(), path.release_at());
        if path.is_shared() && class == Class::Sparse {
            let overdraft = OVERDRAFT_SEGMENTS * mss;
            room = (path.sparse_window() + overdraft)
                .saturating_sub(path.in_flight)
                .max(path.sparse_credit);
            release_at = release_at.saturating_sub(path.pacing_time(overdraft));
        } else if self.member.is_some() && room >= path.window.mss {
            // The path wakes a sender when the path's MSS fits, and this sender's may be larger.
            room = room.max(mss);
        }
        (room, release_at)
    }

    /// Moves back in line for `bytes` that the path has counted as sent.
    pub fn charge(&mut self, path: &mut SharedPath, bytes: u64) {
        self.release_at = self.release_at.map(|_| path.release_at());
        self.may_rejoin_at = Instant::ZERO;
        let turn = path.long_turn();
        if let (Some(member), Some(queue)) = (self.member, &mut path.queue) {
            queue.charge(member, bytes, turn);
            path.wake_next();
        }
    }

    pub fn end_poll(&mut self, now: Instant, path: &mut SharedPath, has_lost: bool) {
        if let (Some(member), Some(queue)) = (self.member, &mut path.queue) {
            let others_wait = queue.others_wait(member);
            if !self.was_refused && std::mem::take(&mut self.is_in_line) {
                (self.release_at, self.may_rejoin_at) = (None, now + REJOIN_DELAY);
                queue.withdraw(member);
                path.wake_next();
            }
            // The path is not idle while another sender waits and the window has room for it.
            if others_wait && path.room() >= path.window.mss {
                return;
            }
        }
        path.on_nothing_to_send(now, self.release_at.is_some(), has_lost);
    }
}

/// A further place on a [`Share`](super::Share)'s path, for a sender that serves several tenants.
/// The share counts what is in flight for all of them.
pub(crate) struct Turn {
    path: PathHandle,
    place: Place,
    mss: u64,
}

impl Turn {
    pub(super) fn new(path: PathHandle, mss: u64, wakeup: Wakeup, tenant: Tenant) -> Self {
        let mut place = Place {
            tenant,
            ..Place::default()
        };
        place.enter(&mut path.lock(), wakeup);
        Self { path, place, mss }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.place.deadline()
    }

    pub fn begin_poll(&mut self, now: Instant) {
        self.place.begin_poll(now);
    }

    /// As [`Share::grant`](super::Share::grant), for so many `flows` of `tenant`, each of which
    /// deserves a sender's share.
    pub fn grant(&mut self, now: Instant, tenant: Tenant, class: Class, flows: usize) -> u64 {
        self.place.set_tenant(&self.path, tenant);
        let mut path = self.path.lock();
        if let (Some(member), Some(queue)) = (self.place.member, &mut path.queue) {
            queue.set_weight(member, flows);
        }
        (self.place).grant(now, &mut path, class, (self.mss, u64::MAX))
    }

    /// The part of the path that it gets for bulk data, beside those who wait now.
    pub fn share(&self) -> f64 {
        self.place.share(&self.path.lock(), Class::Bulk)
    }

    /// Call after the share has counted `bytes` as sent.
    pub fn charge(&mut self, bytes: u64) {
        self.place.charge(&mut self.path.lock(), bytes);
    }

    pub fn end_poll(&mut self, now: Instant) {
        self.place.end_poll(now, &mut self.path.lock(), false);
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.place.leave(&mut self.path.lock());
    }
}
