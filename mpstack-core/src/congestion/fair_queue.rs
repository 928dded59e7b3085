//! Who sends next on a shared path. It queues senders, never packets.
//!
//! Start-time fair queueing (Goyal et al., SIGCOMM 1996) on three levels: tenants share the path by
//! their weights, a tenant's classes share its part by theirs, so none starves, and the senders of
//! a class share its part equally.

use std::collections::{BTreeMap, BTreeSet};

use slab::Slab;

use super::Wakeup;

/// On whose behalf a connection or a datagram flow sends, such as one device of a household.
///
/// A [`Group`](crate::Group)'s paths are shared between tenants by their weights, however many flows
/// each has. The default has ID 0 and weight 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tenant {
    id: u32,
    weight: u16,
}

impl Tenant {
    /// Flows with the same `id` are one tenant, whose weight is the last that one of them gave.
    /// A weight of 0 counts as 1.
    pub fn new(id: u32, weight: u16) -> Self {
        let weight = weight.max(1);
        Self { id, weight }
    }

    /// What tells it from other tenants.
    pub fn id(self) -> u32 {
        self.id
    }

    /// Its claim beside theirs.
    pub fn weight(self) -> u16 {
        self.weight
    }
}

impl Default for Tenant {
    fn default() -> Self {
        Self::new(0, 1)
    }
}

/// Earlier classes win ties.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    /// Keystrokes, requests and calls (RFC 8290 3).
    Sparse,
    /// The first bytes of a flow that is new or was idle.
    Fresh,
    Bulk,
    /// Background flows, and copies that only insure against loss.
    Spare,
}

const CLASSES: usize = 4;
/// The virtual time that a byte takes, which is the inverse of the class's weight. Fresh flows
/// leave bulk flows a fifth of the path.
const COSTS: [u64; CLASSES] = [1, 4, 16, 256];
/// Sparse senders may run this many bytes ahead of their tenant's share, so that a call does not
/// wait for other tenants' turns.
const SPARSE_LEAD: u64 = 16_000;

#[derive(Debug)]
struct Member {
    wakeup: Wakeup,
    tenant: usize,
    waits_in: Option<Class>,
    /// When its next burst starts, by each class's clock.
    starts: [u64; CLASSES],
    /// How many senders it counts as in its class.
    weight: u64,
    /// It will ask again without being woken.
    is_alert: bool,
}

#[derive(Debug, Default)]
struct ClassQueue {
    waiting: BTreeSet<(u64, usize)>,
    /// The start of the burst that left last, in bytes of one member.
    clock: u64,
    /// When the class's next burst starts, by its tenant's clock.
    start: u128,
    /// The member whose turn is not over, and the bytes that it has had of it.
    holder: Option<(usize, u64)>,
}

#[derive(Debug, Default)]
struct TenantQueue {
    tenant: Tenant,
    members: usize,
    classes: [ClassQueue; CLASSES],
    clock: u128,
    /// When its next burst starts, by the path's clock.
    start: i128,
    /// While a member waits: its place among the tenants, and the member that is next.
    head: Option<(i128, usize)>,
}

impl TenantQueue {
    /// The time that `bytes` take by the path's clock.
    fn cost(&self, bytes: u64) -> i128 {
        ((bytes << u16::BITS) / u64::from(self.tenant.weight)).into()
    }

    fn find_head(&self) -> Option<(i128, usize)> {
        let heads = self
            .classes
            .iter()
            .enumerate()
            .filter_map(|(class, queue)| {
                let &(_, id) = queue.waiting.first()?;
                let id = queue.holder.map_or(id, |(holder, _)| holder);
                Some((queue.start, class, id))
            });
        let (_, class, id) = heads.min()?;
        let lead = u64::from(class == Class::Sparse as usize) * SPARSE_LEAD;
        Some((self.start - self.cost(lead), id))
    }
}

#[derive(Debug, Default)]
pub(super) struct FairQueue {
    members: Slab<Member>,
    tenants: Slab<TenantQueue>,
    by_id: BTreeMap<u32, usize>,
    /// The heads of the tenants that have any.
    heads: BTreeSet<(i128, usize)>,
    /// The sum of those tenants' weights.
    weights: u64,
    clock: i128,
}

impl FairQueue {
    pub fn join(&mut self, wakeup: Wakeup, tenant: Tenant) -> usize {
        let tenant = self.enter(tenant);
        self.members.insert(Member {
            wakeup,
            tenant,
            waits_in: None,
            starts: [0; CLASSES],
            weight: 1,
            is_alert: false,
        })
    }

    pub fn leave(&mut self, id: usize) {
        self.withdraw(id);
        let tenant = self.members.remove(id).tenant;
        self.exit(tenant);
    }

    /// Counts one more member of `tenant`, and returns the index of its queue.
    fn enter(&mut self, tenant: Tenant) -> usize {
        let new = || self.tenants.insert(TenantQueue::default());
        let index = *self.by_id.entry(tenant.id).or_insert_with(new);
        let queue = &mut self.tenants[index];
        if queue.head.is_some() {
            self.weights = self.weights + u64::from(tenant.weight) - u64::from(queue.tenant.weight);
        }
        (queue.tenant, queue.members) = (tenant, queue.members + 1);
        index
    }

    fn exit(&mut self, index: usize) {
        self.tenants[index].members -= 1;
        if self.tenants[index].members == 0 {
            self.by_id.remove(&self.tenants.remove(index).tenant.id);
        }
    }

    /// A member that waits goes on waiting, for its new tenant's turn.
    pub fn set_tenant(&mut self, id: usize, tenant: Tenant) {
        let (old, new) = (self.members[id].tenant, self.enter(tenant));
        if new != old {
            let class = self.members[id].waits_in;
            self.withdraw(id);
            (self.members[id].tenant, self.members[id].starts) = (new, [0; CLASSES]);
            if let Some(class) = class {
                self.wait(id, class);
            }
        }
        self.exit(old);
    }

    pub fn members(&self) -> usize {
        self.members.len()
    }

    /// Puts the member in line, unless it is there already. Returns whether it is next, or another
    /// member of the same sender is, which would otherwise hold the turn and never use it.
    pub fn wait(&mut self, id: usize, class: Class) -> bool {
        if self.members[id].waits_in != Some(class) {
            self.withdraw(id);
            let member = &mut self.members[id];
            let tenant = &mut self.tenants[member.tenant];
            let queue = &mut tenant.classes[class as usize];
            // Time without anything to send earns no credit.
            if tenant.head.is_none() {
                tenant.start = tenant.start.max(self.clock);
            }
            if queue.waiting.is_empty() {
                queue.start = queue.start.max(tenant.clock);
            }
            let start = &mut member.starts[class as usize];
            *start = queue.clock.max(*start);
            queue.waiting.insert((*start, id));
            member.waits_in = Some(class);
            self.update_head(id);
        }
        let own = &self.members[id].wakeup;
        self.next()
            .is_some_and(|next| self.members[next].wakeup.has_same_sender(own))
    }

    pub fn withdraw(&mut self, id: usize) {
        let member = &mut self.members[id];
        if let Some(class) = member.waits_in.take() {
            let place = (member.starts[class as usize], id);
            let queue = &mut self.tenants[member.tenant].classes[class as usize];
            queue.waiting.remove(&place);
            queue.holder.take_if(|(holder, _)| *holder == id);
            self.update_head(id);
        }
    }

    /// Call after a member has changed its place.
    fn update_head(&mut self, id: usize) {
        let tenant = &mut self.tenants[self.members[id].tenant];
        let (head, weight) = (tenant.find_head(), u64::from(tenant.tenant.weight));
        if let Some(old) = std::mem::replace(&mut tenant.head, head) {
            self.heads.remove(&old);
            self.weights -= weight;
        }
        if let Some(new) = head {
            self.heads.insert(new);
            self.weights += weight;
        }
    }

    fn next(&self) -> Option<usize> {
        self.heads.first().map(|&(_, id)| id)
    }

    /// Moves a member that has sent back in line. It stays there until it withdraws. It is
    /// still the next of its class if another burst like this one fits in a `turn`.
    pub fn charge(&mut self, id: usize, bytes: u64, turn: u64) {
        let first = self.heads.first().filter(|&&(_, next)| next == id);
        let member = &mut self.members[id];
        let Some(class) = member.waits_in else { return };
        let tenant = &mut self.tenants[member.tenant];
        let queue = &mut tenant.classes[class as usize];
        let start = &mut member.starts[class as usize];
        if let Some(&(place, _)) = first {
            // A tenant runs ahead only of others that wait.
            let is_alone = self.heads.len() == 1;
            self.clock = self.clock.max(if is_alone { tenant.start } else { place });
            tenant.clock = queue.start;
            if queue.holder.is_none() {
                queue.clock = *start;
            }
            let had = queue.holder.map_or(0, |(_, had)| had) + bytes;
            queue.holder = (had + bytes <= turn).then_some((id, had));
        }
        queue.waiting.remove(&(*start, id));
        *start += bytes / member.weight;
        queue.waiting.insert((*start, id));
        queue.start += u128::from(bytes * COSTS[class as usize]);
        tenant.start += tenant.cost(bytes);
        self.update_head(id);
    }

    pub fn set_weight(&mut self, id: usize, weight: usize) {
        self.members[id].weight = weight.max(1) as u64;
    }

    pub fn set_alert(&mut self, id: usize, is_alert: bool) {
        self.members[id].is_alert = is_alert;
    }

    pub fn wake_next(&mut self) {
        if let Some(member) = self.next().map(|id| &mut self.members[id])
            && !std::mem::replace(&mut member.is_alert, true)
        {
            member.wakeup.send();
        }
    }

    /// How many others of the member's tenant wait in `class`.
    fn others_in(&self, id: usize, class: usize) -> usize {
        let member = &self.members[id];
        let is_own = member.waits_in.map(|own| own as usize) == Some(class);
        self.tenants[member.tenant].classes[class].waiting.len() - usize::from(is_own)
    }

    /// The weights of the other tenants that wait.
    fn other_weights(&self, id: usize) -> u64 {
        let own = &self.tenants[self.members[id].tenant];
        self.weights - own.head.map_or(0, |_| u64::from(own.tenant.weight))
    }

    pub fn others_wait(&self, id: usize) -> bool {
        self.other_weights(id) > 0 || (0..CLASSES).any(|class| self.others_in(id, class) > 0)
    }

    /// The part of the path that the member would get in `class`, beside those who wait now.
    pub fn share(&self, id: usize, class: Class) -> f64 {
        let class = class as usize;
        // Sparse senders take next to nothing, whatever their weight.
        let competes = |&other: &usize| {
            other == class || (other != Class::Sparse as usize && self.others_in(id, other) > 0)
        };
        let weight = |class: usize| 1.0 / COSTS[class] as f64;
        let weights: f64 = (0..CLASSES).filter(competes).map(weight).sum();
        let own = f64::from(self.tenants[self.members[id].tenant].tenant.weight);
        let of_tenant = own / (own + self.other_weights(id) as f64);
        of_tenant * weight(class) / weights / (1 + self.others_in(id, class)) as f64
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::congestion::Wakeups;

    /// A queue in which member `n` waits in `classes[n]`.
    fn queue_of(classes: &[Class]) -> (FairQueue, Arc<Wakeups>) {
        let (mut queue, wakeups) = (FairQueue::default(), Arc::new(Wakeups::default()));
        for (key, &class) in (0..).zip(classes) {
            let id = queue.join(wakeups.of(key), Tenant::default());
            queue.wait(id, class);
        }
        (queue, wakeups)
    }

    /// The bytes that each member sends in so many turns, with bursts of its own size.
    fn serve(queue: &mut FairQueue, bursts: &[u64], turns: usize) -> Vec<u64> {
        let mut sent = vec![0; bursts.len()];
        for _ in 0..turns {
            let id = queue.next().unwrap();
            queue.charge(id, bursts[id], 0);
            sent[id] += bursts[id];
        }
        sent
    }

    #[test]
    fn a_class_is_shared_by_bytes_not_by_turns() {
        let (mut queue, _) = queue_of(&[Class::Bulk; 2]);
        assert_eq!(serve(&mut queue, &[1000, 4000], 500), [400_000, 400_000]);
    }

    #[test]
    fn a_long_turn_takes_several_bursts_and_only_a_better_class_interrupts_it() {
        let (mut queue, _) = queue_of(&[Class::Bulk; 3]);
        queue.withdraw(2);
        let send = |queue: &mut FairQueue| {
            let id = queue.next().unwrap();
            queue.charge(id, 1000, 3000);
            id
        };
        assert_eq!([(); 7].map(|()| send(&mut queue)), [0, 0, 0, 1, 1, 1, 0]);
        assert!(queue.wait(2, Class::Sparse));
        queue.withdraw(2);
        queue.withdraw(0);
        assert_eq!(queue.next(), Some(1));
    }

    #[test]
    fn any_number_of_fresh_flows_leaves_bulk_a_fifth() {
        let mut classes = vec![Class::Fresh; 40];
        classes.push(Class::Bulk);
        let (mut queue, _) = queue_of(&classes);
        assert_eq!(queue.share(40, Class::Bulk), 0.2);
        assert_eq!(serve(&mut queue, &[1000; 41], 1000)[40], 200_000);
    }

    #[test]
    fn a_sparse_sender_is_next_at_once_and_an_idle_one_saves_no_credit() {
        let (mut queue, _) = queue_of(&[Class::Bulk; 3]);
        queue.withdraw(2);
        serve(&mut queue, &[1000; 3], 100);
        assert!(queue.wait(2, Class::Sparse));
        queue.wait(2, Class::Bulk);
        assert!(serve(&mut queue, &[1000; 3], 30)[2] <= 11_000);
    }

    #[test]
    fn tenants_share_by_weight_whatever_their_flows_and_classes() {
        for class in [Class::Sparse, Class::Fresh, Class::Bulk] {
            let (mut queue, _) = queue_of(&[class; 33]);
            queue.wait(32, Class::Bulk);
            for (weight, share) in [(1, 0.5), (4, 0.8)] {
                queue.set_tenant(32, Tenant::new(7, weight));
                assert_eq!(queue.share(32, Class::Bulk), share);
                let sent = serve(&mut queue, &[1000; 33], 1000)[32];
                assert!((sent as f64 / 1e6 - share).abs() < 0.02, "{sent}");
            }
            (0..33).for_each(|id| queue.leave(id));
            assert!(queue.tenants.is_empty() && queue.by_id.is_empty() && queue.weights == 0);
        }
    }

    #[test]
    fn a_sparse_sender_does_not_wait_for_other_tenants() {
        let (mut queue, _) = queue_of(&[Class::Bulk; 4]);
        (0..3).for_each(|id| queue.set_tenant(id, Tenant::new(id as u32, 1)));
        queue.withdraw(3);
        for turns in 1..5 {
            serve(&mut queue, &[3000; 4], turns);
            assert!(queue.wait(3, Class::Sparse));
            queue.charge(3, 200, 0);
            queue.withdraw(3);
        }
    }

    #[test]
    fn only_the_next_sender_is_woken_and_only_once() {
        let (mut queue, wakeups) = queue_of(&[Class::Bulk; 3]);
        queue.wake_next();
        queue.wake_next();
        queue.leave(0);
        queue.wake_next();
        let mut woken = Vec::new();
        wakeups.drain(|key| woken.push(key));
        assert_eq!(woken, [0, 1]);
    }
}
