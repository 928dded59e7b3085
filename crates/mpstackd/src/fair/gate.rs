//! Bounds work that cannot be interrupted, such as name lookups, by having the rest wait.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::{Arc, Mutex},
};

use tokio::sync::oneshot;

use super::{
    Owner,
    holdings::{Branch, Holdings},
};
use crate::lock;

/// Nothing can be taken back, so each owner is kept to a part of what is still free, and some always
/// is for a newcomer: dynamic thresholds (Choudhury and Hahne, ToN 1998). One device alone gets half
/// of the places, and one key two thirds.
#[derive(Clone)]
pub struct Gate(Arc<Mutex<State>>);

struct State {
    limit: usize,
    holdings: Holdings<u64>,
    last_number: u64,
    waiting: BTreeMap<Owner, VecDeque<oneshot::Sender<Permit>>>,
}

/// The right to do the work, until it is dropped.
pub struct Permit {
    /// `None` if it was never handed over.
    gate: Option<Gate>,
    owner: Owner,
    number: u64,
}

impl Gate {
    pub fn new(limit: usize) -> Self {
        Self(Arc::new(Mutex::new(State {
            limit,
            holdings: Holdings::default(),
            last_number: 0,
            waiting: BTreeMap::new(),
        })))
    }

    pub async fn enter(&self, owner: Owner) -> Permit {
        let (sender, permit) = oneshot::channel();
        {
            let mut state = lock(&self.0);
            let queue = state.waiting.entry(owner).or_default();
            // Those who gave up must not pile up while nobody leaves.
            while queue.pop_front_if(|waiter| waiter.is_closed()).is_some() {}
            queue.push_back(sender);
            self.admit(&mut state);
        }
        permit
            .await
            .expect("a waiter leaves the queue only with a permit")
    }

    fn admit(&self, state: &mut State) {
        while let Some(owner) = state.next_owner() {
            let queue = state.waiting.entry(owner).or_default();
            let waiter = queue.pop_front();
            if queue.is_empty() {
                state.waiting.remove(&owner);
            }
            state.last_number += 1;
            let (gate, number) = (Some(self.clone()), state.last_number);
            match waiter.map(|it| {
                it.send(Permit {
                    gate,
                    owner,
                    number,
                })
            }) {
                Some(Ok(())) => state.holdings.insert(owner, number),
                Some(Err(mut unwanted)) => unwanted.gate = None,
                None => {}
            }
        }
    }
}

impl State {
    /// Of those who wait and may enter, the one that holds least.
    fn next_owner(&self) -> Option<Owner> {
        let free = self.limit - self.holdings.count(Branch::ALL);
        let held = |owner| [Branch::key, Branch::device].map(|of| self.holdings.count(of(owner)));
        let may_enter = |&owner: &Owner| {
            let [by_key, by_device] = held(owner);
            by_key < 2 * free && by_device < free
        };
        let waiting = self.waiting.keys().copied();
        waiting.filter(may_enter).min_by_key(|&owner| held(owner))
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        if let Some(gate) = &self.gate {
            let mut state = lock(&gate.0);
            state.holdings.remove(self.owner, self.number);
            gate.admit(&mut state);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::task::{Context, Poll, Waker};

    use super::*;
    use crate::fair::Device;

    #[test]
    fn a_crowd_waits_its_turn_and_leaves_room_for_others() {
        let (gate, mut cx) = (Gate::new(60), Context::from_waker(Waker::noop()));
        let mut crowd = |owner| {
            let (mut inside, mut outside) = (Vec::new(), Vec::new());
            for mut entry in (0..100).map(|_| Box::pin(gate.enter(owner))) {
                match entry.as_mut().poll(&mut cx) {
                    Poll::Ready(permit) => inside.push(permit),
                    Poll::Pending => outside.push(entry),
                }
            }
            (inside, outside)
        };
        let north = Owner::client("north", 1);
        let (mut first, mut waiting) = crowd(north);
        let (second, _) = crowd(north.device(Device(2)));
        let (third, _) = crowd(Owner::client("south", 1));
        assert_eq!([first.len(), second.len(), third.len()], [30, 10, 10]);

        drop((second, third, waiting.remove(0), first.pop()));
        let next = waiting[0].as_mut().poll(&mut cx);
        assert!(next.is_ready() && waiting[1].as_mut().poll(&mut cx).is_pending());
    }
}
