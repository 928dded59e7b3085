//! Who sends next on a shared path. It queues senders, never packets.
//!
//! Start-time fair queueing (Goyal et al., SIGCOMM 1996) on two levels: classes share the path by
//! their weights, so none starves, and the senders of a class share its part equally.

use std::collections::BTreeSet;

use slab::Slab;

use super::Wakeup;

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

#[derive(Debug)]
struct Member {
    wakeup: Wakeup,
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
    /// When the class's next burst starts, by the path's clock.
    start: u128,
    /// The member whose turn is not over, and the bytes that it has had of it.
    holder: Option<(usize, u64)>,
}

#[derive(Debug, Default)]
pub(super) struct FairQueue {
    members: Slab<Member>,
    classes: [ClassQueue; CLASSES],
    clock: u128,
}

impl FairQueue {
    pub fn join(&mut self, wakeup: Wakeup) -> usize {
        self.members.insert(Member {
            wakeup,
            waits_in: None,
            starts: [0; CLASSES],
            weight: 1,
            is_alert: false,
        })
    }

    pub fn leave(&mut self, id: usize) {
        self.withdraw(id);
        self.members.remove(id);
    }

    pub fn members(&self) -> usize {
        self.members.len()
    }

    /// Puts the member in line, unless it is there already. Returns whether it is next, or another
    /// member of the same sender is, which would otherwise hold the turn and never use it.
    pub fn wait(&mut self, id: usize, class: Class) -> bool {
        if self.members[id].waits_in != Some(class) {
            self.withdraw(id);
            let (member, queue) = (&mut self.members[id], &mut self.classes[class as usize]);
            // Time without anything to send earns no credit.
            if queue.waiting.is_empty() {
                queue.start = queue.start.max(self.clock);
            }
            let start = &mut member.starts[class as usize];
            *start = queue.clock.max(*start);
            queue.waiting.insert((*start, id));
            member.waits_in = Some(class);
        }
        let own = &self.members[id].wakeup;
        self.next()
            .is_some_and(|next| self.members[next].wakeup.has_same_sender(own))
    }

    pub fn withdraw(&mut self, id: usize) {
        let member = &mut self.members[id];
        if let Some(class) = member.waits_in.take() {
            let place = (member.starts[class as usize], id);
            let queue = &mut self.classes[class as usize];
            queue.waiting.remove(&place);
            queue.holder.take_if(|(holder, _)| *holder == id);
        }
    }

    fn next(&self) -> Option<usize> {
        let heads = self.classes.iter().filter_map(|queue| {
            let &(_, id) = queue.waiting.first()?;
            Some((queue.start, queue.holder.map_or(id, |(holder, _)| holder)))
        });
        heads.min_by_key(|&(start, _)| start).map(|(_, id)| id)
    }

    /// Moves a member that has sent back in line. It stays there until it withdraws. It is
    /// still the next of its class if another burst like this one fits in a `turn`.
    pub fn charge(&mut self, id: usize, bytes: u64, turn: u64) {
        let was_next = self.next() == Some(id);
        let member = &mut self.members[id];
        let Some(class) = member.waits_in else { return };
        let queue = &mut self.classes[class as usize];
        let start = &mut member.starts[class as usize];
        if was_next {
            self.clock = queue.start;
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

    fn others_in(&self, id: usize, class: usize) -> usize {
        let is_own = self.members[id].waits_in.map(|own| own as usize) == Some(class);
        self.classes[class].waiting.len() - usize::from(is_own)
    }

    pub fn others_wait(&self, id: usize) -> bool {
        (0..CLASSES).any(|class| self.others_in(id, class) > 0)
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
        weight(class) / weights / (1 + self.others_in(id, class)) as f64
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
            let id = queue.join(wakeups.of(key));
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
