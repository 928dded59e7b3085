//! Decides once for each pair of ends whether its datagrams are bypassed, so that none changes its
//! outside address half way.

use std::{net::SocketAddr, time::Duration};

use tokio::time::Instant;

use super::{
    Bypass,
    hello::Reading,
    quic::{Hello, Initial},
};
use crate::fair::{Owner, Table};

const MAX_PAIRS: usize = 8192;
const LIFETIME: Duration = Duration::from_secs(300);
/// Hellos that lack a packet. Those of one flight follow each other at once.
const MAX_WAITING: usize = 64;
const MAX_HELD_BYTES: usize = 12_000;
const SWEEP_INTERVAL: Duration = Duration::from_secs(5);

/// The inner end, and the outer.
type Ends = (SocketAddr, SocketAddr);

pub struct Sorter {
    decided: Table<Ends, Decision>,
    waiting: Table<Ends, Waiting>,
    swept_at: Instant,
}

struct Decision {
    is_bypassed: bool,
    /// The QUIC connection whose hello it rests on.
    connection: Vec<u8>,
}

#[derive(Default)]
struct Waiting {
    connection: Vec<u8>,
    hello: Hello,
    held: Vec<Vec<u8>>,
}

impl Default for Sorter {
    fn default() -> Self {
        Self {
            decided: Table::new(MAX_PAIRS),
            waiting: Table::new(MAX_WAITING),
            swept_at: Instant::now(),
        }
    }
}

impl Sorter {
    /// Calls `send` with each payload that may leave now, in order, and whether it is bypassed.
    pub fn sort(
        &mut self,
        bypass: &Bypass,
        ends: Ends,
        payload: &[u8],
        mut send: impl FnMut(&[u8], bool),
    ) {
        if self.swept_at.elapsed() > SWEEP_INTERVAL {
            self.decided.sweep(|_, _| true);
            self.waiting.sweep(|_, _| true);
            self.swept_at = Instant::now();
        }
        let initial = Initial::read(payload);
        let is_new = |old: &Decision| {
            initial
                .as_ref()
                .is_some_and(|it| it.connection != old.connection)
        };
        let mut waiting = self.waiting.remove(&ends).unwrap_or_default();
        if let Some(old) = self
            .decided
            .renew(&ends, LIFETIME)
            .filter(|old| !is_new(old) && waiting.held.is_empty())
        {
            return send(payload, old.is_bypassed);
        }
        let reading = match &initial {
            Some(initial) => {
                if waiting.connection != initial.connection {
                    (waiting.connection, waiting.hello) =
                        (initial.connection.clone(), Hello::default());
                }
                waiting.hello.add(initial)
            }
            // Early data may overtake the rest of a hello.
            None if !waiting.held.is_empty() => Reading::Partial,
            None => Reading::Complete(None),
        };
        let device = bypass.devices.at(ends.0.ip());
        let has_room =
            waiting.held.iter().map(Vec::len).sum::<usize>() + payload.len() < MAX_HELD_BYTES;
        let name = match reading {
            Reading::Partial if has_room && !payload.is_empty() => {
                waiting.held.push(payload.into());
                self.waiting
                    .insert(Owner::local(device), ends, SWEEP_INTERVAL, waiting);
                return;
            }
            Reading::Partial => None,
            Reading::Complete(name) => name,
        };
        let is_bypassed = bypass.decide(device, ends.1.ip(), name.as_deref());
        let decision = Decision {
            is_bypassed,
            connection: waiting.connection,
        };
        self.decided
            .insert(Owner::local(device), ends, LIFETIME, decision);
        waiting.held.iter().for_each(|held| send(held, is_bypassed));
        send(payload, is_bypassed);
    }
}
