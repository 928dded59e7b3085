//! Ending all subflows that a tunnel carried, when its far end closes.

use std::time::Duration;

use mpstack_sched::Instant;

use super::Endpoint;
use crate::Checksum;
use crate::connection::{Connection, Role};
use crate::subflow::{Ending, Stage, SubflowId};
use crate::wire::{self, FourTuple, Packet};

/// A sweep visits every subflow, so peers may not ask for them at will.
const SWEEP_INTERVAL: Duration = Duration::from_millis(10);
/// But a peer that dies asks for one on each of its paths at once.
const SWEEP_BURST: u32 = 32;

impl Endpoint {
    /// Takes a reset that speaks for the peer's whole socket, on a carrier that gives each such
    /// socket an address of its own. If it ends an established subflow, the others to that socket
    /// end too: ICMP errors, from which such resets are made, come only about once a second.
    pub fn handle_peer_gone(&mut self, now: Instant, reset: &[u8]) {
        let Ok(Packet::Tcp(segment)) = wire::parse(reset, Checksum::Trusted) else {
            return;
        };
        let gone = segment.tuple;
        let Some(&index) = self.common.tuples.get(&gone) else {
            return;
        };
        let connection = self.connections.get(index);
        // Anyone can begin a handshake from another's address, and then knows how to reset it.
        let was_established = established(connection, &gone).is_some();
        let role = connection.role;
        self.connections.update(index, |connection| {
            connection.on_segment(now, &mut self.common, &segment)
        });
        if !was_established || self.common.tuples.contains_key(&gone) {
            return;
        }
        self.connections
            .update(index, |connection| connection.doubt_peer(now));
        if self.next_sweep >= now + SWEEP_INTERVAL * SWEEP_BURST {
            return;
        }
        self.next_sweep = self.next_sweep.max(now) + SWEEP_INTERVAL;
        let shared = |tuple: &FourTuple| match role {
            Role::Client => (tuple.local.ip(), tuple.remote),
            Role::Server { .. } => (tuple.remote.ip(), tuple.local),
        };
        let mut others: Vec<_> = (self.common.tuples.iter())
            .filter(|(tuple, _)| shared(tuple) == shared(&gone))
            .map(|(&tuple, &index)| (index, tuple))
            .collect();
        // Events must not come in the order of a hash table.
        others.sort_unstable_by_key(|&(index, tuple)| (index, tuple.local, tuple.remote));
        for (index, tuple) in others {
            self.connections.update(index, |connection| {
                if let Some(subflow) = established(connection, &tuple) {
                    let ending = Ending::PeerReset { reason: None };
                    connection.end_subflow(now, &mut self.common, subflow, ending);
                    connection.doubt_peer(now);
                }
            });
        }
    }
}

fn established(connection: &Connection, tuple: &FourTuple) -> Option<SubflowId> {
    let subflows = &connection.subflows;
    subflows.oldest(|subflow| subflow.tcb.tuple == *tuple && subflow.stage == Stage::Ready)
}
