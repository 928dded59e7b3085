//! An endpoint's connections.

use mpstack_sched::Instant;
use slab::Slab;

use super::agenda::Agenda;
use crate::ConnectionId;
use crate::common::Common;
use crate::connection::{Connection, Phase};

struct Slot {
    connection: Box<Connection>,
    is_half_open: bool,
    /// Its part of the host's memory count.
    memory: u64,
}

#[derive(Default)]
pub(super) struct Connections {
    slots: Slab<Slot>,
    agenda: Agenda,
    generation: u32,
    half_open: usize,
}

impl Connections {
    pub fn count(&self) -> usize {
        self.slots.len()
    }

    pub fn half_open(&self) -> usize {
        self.half_open
    }

    pub fn insert(
        &mut self,
        is_half_open: bool,
        build: impl FnOnce(ConnectionId) -> Connection,
    ) -> ConnectionId {
        self.generation = self.generation.wrapping_add(1);
        self.half_open += usize::from(is_half_open);
        let entry = self.slots.vacant_entry();
        let id = ConnectionId {
            index: entry.key() as u32,
            generation: self.generation,
        };
        entry.insert(Slot {
            connection: Box::new(build(id)),
            is_half_open,
            memory: 0,
        });
        self.agenda.wake(id.index);
        id
    }

    /// Whether the application still holds `id`.
    pub fn is_held(&self, id: ConnectionId) -> bool {
        self.slots
            .get(id.index())
            .is_some_and(|slot| slot.connection.id == id && !slot.connection.released)
    }

    pub fn get(&self, index: u32) -> &Connection {
        &self.slots[index as usize].connection
    }

    pub fn iter(&self) -> impl Iterator<Item = &Connection> {
        self.slots.iter().map(|(_, slot)| &*slot.connection)
    }

    /// Lends a connection for a change that may give it something to send.
    pub fn touch(&mut self, index: u32) -> &mut Connection {
        self.agenda.wake(index);
        &mut self.slots[index as usize].connection
    }

    /// Changes a connection, and then drops the subflows that this has ended.
    pub fn update<T>(&mut self, index: u32, change: impl FnOnce(&mut Connection) -> T) -> T {
        let connection = self.touch(index);
        let result = change(connection);
        connection.reap();
        result
    }

    /// The connection may have gone since its turn was announced.
    pub fn wake(&mut self, index: u32) {
        if self.slots.contains(index as usize) {
            self.touch(index);
        }
    }

    pub fn update_all(&mut self, mut change: impl FnMut(&mut Connection)) {
        for (index, slot) in &mut self.slots {
            change(&mut slot.connection);
            slot.connection.reap();
            self.agenda.wake(index as u32);
        }
    }

    pub fn first_ready(&mut self) -> Option<&mut Connection> {
        Some(&mut self.slots[self.agenda.first_ready()? as usize].connection)
    }

    /// The first ready connection has sent a burst, and goes to the back. Returns its index.
    pub fn rotate(&mut self) -> u32 {
        self.agenda.rotate()
    }

    /// The first ready connection has nothing more to send: it waits for its next deadline, or is forgotten.
    pub fn settle(&mut self, common: &mut Common) {
        let Some(index) = self.agenda.pop_ready() else {
            return;
        };
        let slot = &mut self.slots[index as usize];
        slot.connection.reap();
        if slot.connection.phase != Phase::Opening && std::mem::take(&mut slot.is_half_open) {
            self.half_open -= 1;
        }
        let is_gone = slot.connection.is_gone();
        let memory = if is_gone { 0 } else { slot.connection.memory() };
        common.memory.buffered += memory;
        common.memory.buffered -= std::mem::replace(&mut slot.memory, memory);
        match is_gone {
            true => common.memory.repay(&mut slot.connection.loan),
            false => slot.connection.record_memory(&mut common.memory),
        }

        // Most deadlines move back with every ACK. Waking early is cheaper than moving the entry each time.
        let deadline = slot.connection.deadline();
        let timer = self.agenda.timer(index);
        if deadline.is_none_or(|deadline| timer.is_none_or(|timer| deadline < timer)) {
            self.agenda.set_timer(index, deadline);
        }
        let gone = is_gone.then(|| self.slots.remove(index as usize));
        if let Some(token) = gone.and_then(|slot| slot.connection.token) {
            let owner = common.tokens.remove(&token);
            debug_assert_eq!(owner, Some(index));
        }
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.agenda.next_timer()
    }

    pub fn pop_due(&mut self, now: Instant) -> Option<u32> {
        self.agenda.pop_due(now)
    }
}
