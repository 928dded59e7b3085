//! Each tenant's place on a path, and the pieces that are bound to that path.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use mpstack_sched::Instant;

use crate::Tenant;
use crate::congestion::{Share, Turn, Wakeup};
use crate::datagram::piece::{Piece, Treatment};

/// A tenant that has not asked for so long gives up its place.
const LIFETIME: Duration = Duration::from_secs(1);

pub(super) struct Queue {
    pub tenant: Tenant,
    pub turn: Turn,
    /// Copies, and what did not fit in the last packet. Indexed by whether they are favoured.
    pub pieces: [VecDeque<Piece>; 2],
    /// Whether it asked for a turn in this poll, and in the one before.
    has_asked: [bool; 2],
    asked_at: Instant,
}

impl Queue {
    fn is_empty(&self) -> bool {
        self.pieces.iter().all(VecDeque::is_empty)
    }

    /// Returns whether it is the first time in this poll.
    pub fn ask(&mut self, now: Instant) -> bool {
        self.asked_at = now;
        !std::mem::replace(&mut self.has_asked[0], true)
    }
}

#[derive(Default)]
pub(super) struct Queues {
    by_tenant: BTreeMap<u32, Queue>,
    wakeup: Wakeup,
}

impl Queues {
    /// Moves every place to the path that `share` has joined.
    pub fn follow(&mut self, share: &Share, wakeup: &Wakeup) {
        self.wakeup = wakeup.for_tenant(0);
        for (&id, queue) in &mut self.by_tenant {
            queue.turn = share.turn(wakeup.for_tenant(id), queue.tenant);
        }
    }

    pub fn of(&mut self, tenant: Tenant, share: &Share) -> &mut Queue {
        let queue = self.by_tenant.entry(tenant.id()).or_insert_with(|| Queue {
            tenant,
            turn: share.turn(self.wakeup.for_tenant(tenant.id()), tenant),
            pieces: Default::default(),
            has_asked: [false; 2],
            asked_at: Instant::ZERO,
        });
        queue.tenant = tenant;
        queue
    }

    /// Whether a tenant has pieces that are `favoured`, or else others.
    pub fn has(&self, tenant: Tenant, favoured: bool) -> bool {
        let queue = self.by_tenant.get(&tenant.id());
        queue.is_some_and(|queue| !queue.pieces[usize::from(favoured)].is_empty())
    }

    /// The tenants that have pieces here.
    pub fn tenants(&self) -> impl Iterator<Item = Tenant> {
        let queues = self.by_tenant.values().filter(|queue| !queue.is_empty());
        queues.map(|queue| queue.tenant)
    }

    /// The part of the path that the busiest tenant gets for bulk data.
    pub fn share(&self) -> Option<f64> {
        let shares = self.by_tenant.values().map(|queue| queue.turn.share());
        shares.reduce(f64::max)
    }

    pub fn deadline(&self) -> Option<Instant> {
        let queues = self.by_tenant.values();
        queues.filter_map(|queue| queue.turn.deadline()).min()
    }

    pub fn begin_poll(&mut self, now: Instant) {
        self.by_tenant.retain(|_, queue| {
            queue.has_asked = [false, queue.has_asked[0]];
            queue.turn.begin_poll(now);
            while (queue.pieces[1].pop_front_if(|piece| piece.expires_at < now)).is_some() {}
            !queue.is_empty() || queue.has_asked[1] || now.since(queue.asked_at) < LIFETIME
        });
    }

    pub fn end_poll(&mut self, now: Instant) {
        let queues = self.by_tenant.values_mut();
        (queues.filter(|queue| queue.has_asked.contains(&true)))
            .for_each(|queue| queue.turn.end_poll(now));
    }

    /// Hands back every piece, but for copies if it `keeps_copies`.
    pub fn withdraw(&mut self, keeps_copies: bool, lost: &mut Vec<Piece>) {
        let queues = self.by_tenant.values_mut();
        for pieces in queues.flat_map(|queue| &mut queue.pieces) {
            for piece in std::mem::take(pieces) {
                match piece.treatment {
                    Treatment::Copy if keeps_copies => pieces.push_back(piece),
                    _ => lost.push(piece),
                }
            }
        }
    }
}
