//! A connection's subflows, under names that do not change.
//!
//! Handling one segment can end any of them. An ended subflow is only marked: every search and
//! iterator then passes over it, while its ID stays good until [`Subflows::reap`].

use std::ops::{Index, IndexMut};
use std::time::Duration;

use arrayvec::{ArrayVec, IntoIter};
use mpstack_sched::{MAX_PATHS, PathId};

use super::{Stage, Subflow};
use crate::wire::FourTuple;

/// The established ones, as many handshakes, and room to spare.
const MAX_SUBFLOWS: usize = 3 * MAX_PATHS;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct SubflowId(u32);

/// Oldest first.
#[derive(Default)]
pub(crate) struct Subflows {
    all: Vec<Subflow>,
    next_id: u32,
}

impl Subflows {
    pub fn insert(&mut self, mut subflow: Subflow) -> SubflowId {
        let id = SubflowId(self.next_id);
        self.next_id = self.next_id.wrapping_add(1);
        subflow.id = id;
        // Subflows are large and few.
        self.all.reserve_exact(1);
        self.all.push(subflow);
        id
    }

    pub fn mark_ended(&mut self, id: SubflowId) {
        debug_assert!(self.is_live(id), "a subflow ends once");
        self[id].has_ended = true;
    }

    pub fn is_live(&self, id: SubflowId) -> bool {
        !self[id].has_ended
    }

    /// Drops the ended subflows. Nobody may hold an ID across it.
    pub fn reap(&mut self) {
        self.all.retain(|subflow| !subflow.has_ended);
        debug_assert!(self.all.len() <= MAX_SUBFLOWS);
        debug_assert!(self.all.iter().all(|subflow| {
            let mut others = self.all.iter().filter(|other| other.id != subflow.id);
            subflow.slot.is_none()
                || (subflow.stage == Stage::Ready && others.all(|o| o.slot != subflow.slot))
        }));
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &Subflow> + Clone {
        self.all.iter().filter(|subflow| !subflow.has_ended)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Subflow> {
        self.all.iter_mut().filter(|subflow| !subflow.has_ended)
    }

    /// Those that are live now, for a loop that needs the rest of the connection too.
    pub fn ids(&self) -> IntoIter<SubflowId, MAX_SUBFLOWS> {
        let ids: ArrayVec<_, MAX_SUBFLOWS> = self.iter().map(Subflow::id).collect();
        ids.into_iter()
    }

    pub fn len(&self) -> usize {
        self.iter().count()
    }

    pub fn is_empty(&self) -> bool {
        self.iter().next().is_none()
    }

    /// The oldest that `is_wanted`.
    pub fn oldest(&self, is_wanted: impl Fn(&Subflow) -> bool) -> Option<SubflowId> {
        self.iter().find(|s| is_wanted(s)).map(Subflow::id)
    }

    pub fn find(&self, tuple: &FourTuple) -> Option<SubflowId> {
        self.oldest(|subflow| subflow.tcb.tuple == *tuple)
    }

    /// Those whose MPTCP handshake is complete.
    pub fn ready(&self) -> impl Iterator<Item = &Subflow> {
        self.iter().filter(|subflow| subflow.stage == Stage::Ready)
    }

    pub fn working(&self) -> impl Iterator<Item = &Subflow> {
        self.iter().filter(|subflow| subflow.is_working())
    }

    pub fn working_mut(&mut self) -> impl Iterator<Item = &mut Subflow> {
        self.iter_mut().filter(|subflow| subflow.is_working())
    }

    pub fn any_works(&self) -> bool {
        self.working().next().is_some()
    }

    /// The working subflow with the lowest RTT, a backup only if there is no other.
    pub fn best(&self) -> Option<SubflowId> {
        self.working()
            .min_by_key(|subflow| (subflow.is_backup(), subflow.srtt()))
            .map(Subflow::id)
    }

    pub fn slowest_rtt(&self) -> Duration {
        self.working().map(Subflow::srtt).max().unwrap_or_default()
    }

    pub fn free_slot(&self) -> Option<PathId> {
        (0..MAX_PATHS)
            .map(PathId::new)
            .find(|&slot| self.iter().all(|subflow| subflow.slot != Some(slot)))
    }
}

impl Index<SubflowId> for Subflows {
    type Output = Subflow;

    fn index(&self, id: SubflowId) -> &Subflow {
        let found = self.all.iter().find(|subflow| subflow.id == id);
        found.expect("no ID is held across a reaping")
    }
}

impl IndexMut<SubflowId> for Subflows {
    fn index_mut(&mut self, id: SubflowId) -> &mut Subflow {
        let found = self.all.iter_mut().find(|subflow| subflow.id == id);
        found.expect("no ID is held across a reaping")
    }
}
