//! The keys that a server accepts.

use std::{
    collections::HashMap,
    net::IpAddr,
    sync::{Arc, Mutex},
};

use tracing::info;

use super::account::Account;
use crate::{
    config::Grant,
    lock,
    tunnel::key::{Key, KeyId},
};

pub struct Accounts {
    known: Mutex<Known>,
    /// The server's addresses that no interface has.
    announced: Vec<IpAddr>,
    /// Each has its own part of a group's memory.
    workers: usize,
}

#[derive(Default)]
struct Known {
    in_order: Arc<[Arc<Account>]>,
    by_id: HashMap<KeyId, Arc<Account>>,
    /// For each port, whether any key may publish it.
    is_reserved: Vec<bool>,
}

impl Accounts {
    pub fn new(announced: Vec<IpAddr>, workers: usize) -> Arc<Self> {
        let known = Mutex::default();
        Arc::new(Self {
            known,
            announced,
            workers,
        })
    }

    /// An account whose key stays keeps its connections. Those of any other are reset.
    pub fn replace(&self, grants: Vec<(Key, Grant)>) {
        let mut known = lock(&self.known);
        known.is_reserved = vec![false; 1 << 16];
        for range in grants.iter().flat_map(|(_, grant)| grant.ports.ranges()) {
            known.is_reserved[usize::from(*range.start())..=usize::from(*range.end())].fill(true);
        }
        let mut old = std::mem::take(&mut known.by_id);
        let keep = |(key, grant): (Key, Grant)| {
            let account = old.remove(&key.id()).unwrap_or_else(|| Account::new(key));
            account.set_grant(grant, &self.announced, self.workers);
            account
        };
        known.in_order = grants.into_iter().map(keep).collect();
        let with_id = |account: &Arc<Account>| (account.key.id(), account.clone());
        known.by_id = known.in_order.iter().map(with_id).collect();
        for account in old.into_values() {
            info!(
                "the old key of {:?} is revoked, and its connections are reset",
                account.name()
            );
            account.revoke();
        }
    }

    pub fn all(&self) -> Arc<[Arc<Account>]> {
        lock(&self.known).in_order.clone()
    }

    pub(super) fn find(&self, id: KeyId) -> Option<Arc<Account>> {
        lock(&self.known).by_id.get(&id).cloned()
    }

    /// Whether any key may publish the port.
    pub(super) fn is_reserved(&self, port: u16) -> bool {
        lock(&self.known).is_reserved.get(usize::from(port)) == Some(&true)
    }
}
