//! Whoever holds one key: what they may do, and what they are doing.

use std::{
    collections::HashMap,
    net::IpAddr,
    sync::{Arc, Mutex, OnceLock, Weak},
    time::Duration,
};

use mpstack::Group;
use tokio::{sync::watch, time::Instant};
use tracing::info;

use super::published::Published;
use crate::{
    config::Grant,
    datagrams::Subscriber,
    fair::{Owner, Share},
    lock,
    net::{Groups, Guard, ServerPort},
    shared::Shared,
    tunnel::{key::Key, message::ClientId, registry::Registry},
};

/// The least time between two looks for dead processes.
const ROLL_CALL_INTERVAL: Duration = Duration::from_millis(250);

pub struct Account {
    pub key: Key,
    pub registry: Registry,
    pub(super) published: Published,
    /// `None` once the key is revoked.
    terms: watch::Sender<Option<(Grant, Arc<Guard>)>>,
    /// One for each holder of a shared key, and otherwise one for all.
    groups: Groups<Option<ClientId>>,
    processes: Mutex<HashMap<ClientId, Weak<Process>>>,
    called_roll_at: Mutex<Option<Instant>>,
}

/// One running client, for as long as it has a channel.
pub struct Process {
    id: ClientId,
    pub account: Arc<Account>,
    pub owner: Owner,
    pub group: Arc<Group>,
    pub registry: Registry,
    /// Made when it first asks for datagrams.
    pub datagrams: OnceLock<Arc<Subscriber>>,
}

impl Account {
    pub(super) fn new(key: Key) -> Arc<Self> {
        Arc::new(Self {
            key,
            registry: Registry::default(),
            published: Published::default(),
            terms: watch::Sender::new(None),
            groups: Groups::new(),
            processes: Mutex::default(),
            called_roll_at: Mutex::default(),
        })
    }

    pub(super) fn set_grant(&self, grant: Grant, announced: &[IpAddr], workers: usize) {
        if self.grant(|old| *old == grant) != Some(true) {
            let guard = Guard::new(grant.allow.clone(), announced.into());
            self.groups
                .of(None)
                .limit_memory(Some(grant.max_memory / workers));
            self.terms.send_replace(Some((grant, guard.into())));
        }
    }

    pub(super) fn revoke(&self) {
        self.terms.send_replace(None);
        self.registry.reset_all();
    }

    pub fn name(&self) -> String {
        self.grant(|grant| grant.name.clone()).unwrap_or_default()
    }

    /// `None` once the key is revoked.
    pub fn guard(&self) -> Option<Arc<Guard>> {
        let terms = self.terms.borrow();
        terms.as_ref().map(|(_, guard)| guard.clone())
    }

    pub fn open_connections(&self, shared: &Shared) -> usize {
        shared
            .connections
            .taken_by_key(Owner::client(self.key.id(), ()))
    }

    pub(super) fn max_connections(&self) -> usize {
        self.grant(|grant| grant.max_connections).unwrap_or(0)
    }

    /// Those that it has published.
    pub fn ports(&self) -> Vec<ServerPort> {
        self.published.ports()
    }

    pub(super) fn process(self: &Arc<Self>, id: ClientId, shared: &Shared) -> Arc<Process> {
        let mut processes = lock(&self.processes);
        if let Some(process) = processes.get(&id).and_then(Weak::upgrade) {
            return process;
        }
        let is_shared = self.grant(|grant| grant.is_shared) == Some(true);
        let process = Arc::new(Process {
            id,
            account: self.clone(),
            owner: Owner::client(self.key.id(), id),
            group: self.groups.of(is_shared.then_some(id)),
            registry: Registry::default(),
            datagrams: OnceLock::new(),
        });
        processes.insert(id, Arc::downgrade(&process));
        drop(processes);
        // It may be the successor of one that was killed.
        if self.is_full(shared) {
            self.call_roll(&process, shared);
        }
        process
    }

    fn is_full(&self, shared: &Shared) -> bool {
        self.open_connections(shared) >= self.max_connections()
            || shared.connections.taken() >= shared.connections.limit()
    }

    /// Cuts off the key's other processes that answer on no link, and asks the rest again. A killed
    /// one's connections would otherwise fill the key's limit until they time out.
    fn call_roll(&self, caller: &Process, shared: &Shared) {
        {
            let mut called_at = lock(&self.called_roll_at);
            if called_at.is_some_and(|at| at.elapsed() < ROLL_CALL_INTERVAL) {
                return;
            }
            *called_at = Some(Instant::now());
        }
        let processes = Vec::from_iter(lock(&self.processes).values().cloned());
        let others = processes.iter().filter_map(Weak::upgrade);
        for other in others.filter(|other| other.id != caller.id) {
            if other.registry.present_for().is_some() && other.registry.peer_addresses().is_empty()
            {
                info!(
                    "a client of {:?} has gone, and its connections are reset",
                    self.name()
                );
                other.registry.reset_all();
                shared.connections.evict_process(other.owner);
            } else {
                other.registry.probe();
            }
        }
    }

    pub(super) fn may_publish(&self, port: ServerPort) -> bool {
        self.grant(|grant| grant.ports.contains(port)) == Some(true)
    }

    /// Waits until the port is no longer the account's.
    pub(super) async fn loses(&self, port: ServerPort) {
        let mut terms = self.terms.subscribe();
        while self.may_publish(port) && terms.changed().await.is_ok() {}
    }

    pub fn grant<T>(&self, read: impl FnOnce(&Grant) -> T) -> Option<T> {
        self.terms.borrow().as_ref().map(|(grant, _)| read(grant))
    }
}

impl Process {
    /// The right to relay one connection for `owner`, which is one of its devices or visitors.
    pub fn admit(&self, owner: Owner, shared: &Shared) -> Option<Share> {
        let account = &self.account;
        if account.is_full(shared) {
            account.call_roll(self, shared);
        }
        shared.admit_within(owner, account.max_connections(), || account.name())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let mut processes = lock(&self.account.processes);
        // A new channel may have made a successor meanwhile.
        if processes
            .get(&self.id)
            .is_some_and(|it| it.strong_count() == 0)
        {
            processes.remove(&self.id);
        }
    }
}
