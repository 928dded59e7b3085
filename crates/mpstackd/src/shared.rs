//! What all of the daemon's tasks have in common.

use std::sync::Arc;

use mpstack::Stack;
use tokio::sync::{SetOnce, watch};
use tracing::info;

use crate::{
    config::Common,
    datagrams::Meter,
    fair::{Gate, Owner, Quota, Share},
    log::{self, warn_throttled},
    net::Links,
    tally::Tally,
    tunnel::SPARE_CHANNELS,
};

/// Descriptors for listeners, devices, the resolver and admin requests.
const SPARE_DESCRIPTORS: u64 = 128;
/// Room in the stack for connections that are closing.
const CLOSING_CONNECTIONS: usize = 8192;
/// Threads that look up the names which users ask for.
const MAX_LOOKUPS: usize = 128;

pub struct Shared {
    pub stack: Stack,
    pub tally: Arc<Tally>,
    pub datagrams: Arc<Meter>,
    /// Those that are relayed.
    pub connections: Quota,
    pub lookups: Gate,
    /// For flows outside the tunnel.
    pub links: Links,
    settings: watch::Sender<Common>,
    draining: SetOnce<()>,
}

impl Shared {
    pub fn new(stack: Stack, settings: &Common) -> Arc<Self> {
        let shared = Self::around(stack, settings);
        shared.apply(settings);
        shared
    }

    /// Leaves the stack's settings and the process's limits as they are.
    pub fn around(stack: Stack, settings: &Common) -> Arc<Self> {
        Arc::new(Self {
            links: Links::new(stack.clone()),
            stack,
            tally: Arc::default(),
            datagrams: Arc::default(),
            connections: Quota::new(0),
            lookups: Gate::new(MAX_LOOKUPS),
            settings: watch::Sender::new(settings.clone()),
            draining: SetOnce::new(),
        })
    }

    /// Those in effect.
    pub fn settings(&self) -> watch::Ref<'_, Common> {
        self.settings.borrow()
    }

    /// Waits for a reload after which the settings satisfy `holds`.
    pub async fn until(&self, holds: impl Fn(&Common) -> bool) {
        self.settings.subscribe().wait_for(holds).await.ok();
    }

    /// Takes over what can change while the stack runs.
    pub fn apply(&self, wanted: &Common) {
        let old = self.settings().clone();
        let new = Common {
            carrier: old.carrier,
            cc: old.cc,
            checksum: old.checksum,
            offload: old.offload,
            workers: old.workers,
            ..wanted.clone()
        };
        log::set_level(new.log_level);
        let limit = connection_limit(new.max_connections);
        self.connections.set_limit(limit);
        let in_stack = limit + SPARE_CHANNELS + CLOSING_CONNECTIONS;
        self.stack.set_limits(in_stack, new.max_memory << 20);
        self.stack
            .set_connection_limits(new.max_subflows, new.timeout());
        // Setting the same scheduler again would make every connection forget what it has learnt.
        if (new.scheduler, new.duplicates) != (old.scheduler, old.duplicates) {
            self.stack.set_scheduler(new.scheduler_factory());
        }
        self.settings.send_replace(new);
    }

    /// The right to relay one connection. `None` at the limit, which it counts and logs.
    pub fn admit(&self, owner: Owner) -> Option<Share> {
        self.admit_within(owner, usize::MAX, String::new)
    }

    /// The same for a key that has a limit of its own.
    pub fn admit_within(
        &self,
        owner: Owner,
        key_limit: usize,
        name: impl Fn() -> String,
    ) -> Option<Share> {
        let share = self.connections.claim(owner, key_limit);
        if share.is_none() {
            self.tally.refused.add(1);
            match self.connections.taken_by_key(owner) >= key_limit {
                true => warn_throttled!(
                    "refused a connection of {:?}: it has {key_limit} open",
                    name()
                ),
                false => warn_throttled!(
                    "refused a connection: {} are open (--max-connections)",
                    self.connections.limit()
                ),
            }
        }
        share
    }

    pub fn start_draining(&self) {
        self.draining.set(()).ok();
    }

    /// Completes once the daemon is on its way out.
    pub async fn draining(&self) {
        self.draining.wait().await;
    }

    pub fn is_draining(&self) -> bool {
        self.draining.initialized()
    }
}

/// Raises the descriptor limit as far as it goes, and keeps the connections within it: past it they
/// would wait in the backlog instead of being refused.
fn connection_limit(wanted: usize) -> usize {
    let Ok(descriptors) = rlimit::increase_nofile_limit(u64::MAX) else {
        return wanted;
    };
    let possible = descriptors.saturating_sub(SPARE_DESCRIPTORS).max(1);
    if possible < wanted as u64 {
        info!("at most {possible} connections, as the hard limit on open files is {descriptors}");
    }
    possible.min(wanted as u64) as usize
}
