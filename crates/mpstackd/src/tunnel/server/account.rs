//! Whoever holds one key: what they may do, and what they are doing.

use std::{net::IpAddr, sync::Arc};

use ipnet::IpNet;
use mpstack::Group;
use tokio::sync::watch;

use super::published::Published;
use crate::{
    log::warn_throttled,
    net::{Groups, Guard, Port, Ports},
    shared::{Admission, Shared},
    tunnel::{greeting::ClientId, key::Key, roster::Roster},
};

#[derive(Clone, PartialEq)]
pub struct Grant {
    /// `None` for the server's own `key_file`, which any number of clients may share.
    pub name: Option<String>,
    pub allow: Vec<IpNet>,
    /// The server's addresses that no interface has.
    pub announced: Vec<IpAddr>,
    pub ports: Ports,
    pub max_connections: Option<usize>,
    /// In bytes, for each worker.
    pub max_memory: Option<usize>,
}

/// Identifies the connections that form one congestion group.
#[derive(PartialEq, Eq, Hash)]
pub enum Member {
    /// A named client, however many processes it runs.
    Whole,
    Process(ClientId),
    /// An older client does not introduce itself, and is known only by where it connects from.
    Address(IpAddr),
}

pub struct Account {
    pub key: Key,
    pub roster: Roster,
    pub(super) published: Published,
    /// `None` once the key is revoked.
    terms: watch::Sender<Option<(Grant, Arc<Guard>)>>,
    groups: Groups<Member>,
    /// Each open connection holds a clone.
    connections: Arc<()>,
}

/// The right to relay one of an account's connections.
pub struct Seat {
    _of_server: Admission,
    _of_account: Arc<()>,
}

impl Account {
    pub(super) fn new(key: Key) -> Arc<Self> {
        Arc::new(Self {
            key,
            roster: Roster::default(),
            published: Published::default(),
            terms: watch::Sender::new(None),
            groups: Groups::new(),
            connections: Arc::default(),
        })
    }

    pub(super) fn set_grant(&self, grant: Grant) {
        if self.grant(|old| *old == grant) != Some(true) {
            let guard = Guard::new(grant.allow.clone(), grant.announced.clone());
            self.groups.of(Member::Whole).limit_memory(grant.max_memory);
            self.terms.send_replace(Some((grant, guard.into())));
        }
    }

    pub(super) fn revoke(&self) {
        self.terms.send_replace(None);
        self.roster.reset_all();
    }

    pub fn name(&self) -> String {
        let name = self.grant(|grant| grant.name.clone()).flatten();
        name.unwrap_or_else(|| "default".into())
    }

    /// `None` once the key is revoked.
    pub fn guard(&self) -> Option<Arc<Guard>> {
        let terms = self.terms.borrow();
        terms.as_ref().map(|(_, guard)| guard.clone())
    }

    pub fn open_connections(&self) -> usize {
        Arc::strong_count(&self.connections) - 1
    }

    /// Those that it has published.
    pub fn ports(&self) -> Vec<Port> {
        self.published.ports()
    }

    pub(super) fn group(&self, member: Member) -> Arc<Group> {
        let is_named = self.grant(|grant| grant.name.is_some()) == Some(true);
        self.groups
            .of(if is_named { Member::Whole } else { member })
    }

    /// `None` at its limit or the server's.
    pub(super) fn admit(&self, shared: &Shared) -> Option<Seat> {
        let of_account = self.connections.clone();
        if let Some(limit) = self.grant(|grant| grant.max_connections)?
            && self.open_connections() > limit
        {
            shared.tally.refused.add(1);
            warn_throttled!(
                "refused a connection of {:?}: it has {limit} open",
                self.name()
            );
            return None;
        }
        Some(Seat {
            _of_server: shared.admit()?,
            _of_account: of_account,
        })
    }

    pub(super) fn may_publish(&self, port: Port) -> bool {
        self.grant(|grant| grant.ports.contains(port)) == Some(true)
    }

    /// Waits until the port is no longer the account's.
    pub(super) async fn loses(&self, port: Port) {
        let mut terms = self.terms.subscribe();
        while self.may_publish(port) && terms.changed().await.is_ok() {}
    }

    fn grant<T>(&self, read: impl FnOnce(&Grant) -> T) -> Option<T> {
        self.terms.borrow().as_ref().map(|(grant, _)| read(grant))
    }
}
