//! Shares a stack's limits between its endpoints.

use std::sync::{Arc, Weak};

use crate::worker::{Worker, Workers};

/// The connections of inner ends get one part in this many. A LAN's round trips are short.
const INNER_DIVISOR: usize = 4;

pub(crate) struct Limits {
    pub connections: usize,
    pub memory: usize,
    /// Those that serve the inner ends of [`Flows`](crate::Flows).
    inner: Vec<Weak<Worker>>,
}

impl Limits {
    pub(crate) fn new(connections: usize, memory: usize) -> Self {
        let inner = Vec::new();
        Self {
            connections,
            memory,
            inner,
        }
    }

    pub(crate) fn add_inner(&mut self, workers: &Workers) {
        self.inner.extend(workers.iter().map(Arc::downgrade));
    }

    pub(crate) fn apply(&mut self, outer: &Workers) {
        self.inner.retain(|worker| worker.strong_count() > 0);
        let inner = Vec::from_iter(self.inner.iter().filter_map(Weak::upgrade));
        let for_inner = if inner.is_empty() {
            0
        } else {
            self.memory / INNER_DIVISOR
        };
        let parts = [
            (&inner[..], usize::MAX, for_inner),
            (&outer[..], self.connections, self.memory - for_inner),
        ];
        for (workers, connections, memory) in parts {
            for worker in workers {
                let each = (connections.div_ceil(workers.len()), memory / workers.len());
                worker.update(|state, _| state.endpoint.set_limits(each.0, each.1));
            }
        }
    }
}
