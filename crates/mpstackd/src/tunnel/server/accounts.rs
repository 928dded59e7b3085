//! The keys that a server accepts, and finding the one that a hello was made with.

use std::{
    collections::HashMap,
    net::IpAddr,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use tokio::time::sleep;
use tracing::info;

use super::account::{Account, Grant};
use crate::tunnel::{
    handshake::{self, Error, Hello, Version, Welcome},
    key::{Key, KeyId},
    records::Records,
};

use crate::lock;

/// A hello that names no key is tried against this many keys, and then all such hellos pause.
/// That leaves most of a core to everyone else, whatever the number of keys.
const TRIES_PER_TURN: usize = 16;
const REST: Duration = Duration::from_millis(2);
/// Bounds `by_address`, which is only a cache and is cleared when full.
const MAX_REMEMBERED: usize = 16_384;

#[derive(Default)]
pub struct Accounts {
    known: Mutex<Known>,
    search: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct Known {
    in_order: Arc<[Arc<Account>]>,
    by_id: HashMap<KeyId, Arc<Account>>,
    /// The key that an older client at this address last proved.
    by_address: HashMap<IpAddr, KeyId>,
}

pub(super) type Accepted = (Arc<Account>, Records, Welcome);

impl Accounts {
    /// An account whose key stays keeps its connections. Those of any other are reset.
    pub fn replace(&self, grants: Vec<(Key, Grant)>) {
        let mut known = self.known();
        let mut old = std::mem::take(&mut known.by_id);
        let keep = |(key, grant): (Key, Grant)| {
            let account = old.remove(&key.id()).unwrap_or_else(|| Account::new(key));
            account.set_grant(grant);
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
        self.known().in_order.clone()
    }

    pub(super) fn accept_named(&self, hello: &Hello, id: KeyId) -> Result<Accepted, Error> {
        let account = self.known().by_id.get(&id).cloned();
        try_key(&account.ok_or(Error::Key)?, hello, Version::Named)
    }

    /// Tries the likely keys at once, and the rest at a limited rate.
    pub(super) async fn accept_unnamed(
        &self,
        hello: &Hello,
        from: IpAddr,
    ) -> Result<Accepted, Error> {
        let all = self.all();
        let try_likely = || {
            let likely = self
                .last_used_at(from)
                .into_iter()
                .chain(all.first().cloned());
            try_each(&Vec::from_iter(likely), hello)
        };
        let mut outcome = try_likely();
        if all.len() > 1 && matches!(outcome, Err(Error::Key)) {
            let _turn = self.search.lock().await;
            // Another of the client's connections may have been found meanwhile.
            outcome = try_likely();
            for accounts in all[1..].chunks(TRIES_PER_TURN) {
                if outcome.is_ok() {
                    break;
                }
                sleep(REST).await;
                outcome = try_each(accounts, hello);
            }
            if let Ok((account, ..)) = &outcome {
                let by_address = &mut self.known().by_address;
                if by_address.len() == MAX_REMEMBERED {
                    by_address.clear();
                }
                by_address.insert(from, account.key.id());
            }
        }
        outcome
    }

    fn last_used_at(&self, address: IpAddr) -> Option<Arc<Account>> {
        let known = self.known();
        known.by_id.get(known.by_address.get(&address)?).cloned()
    }

    fn known(&self) -> MutexGuard<'_, Known> {
        lock(&self.known)
    }
}

fn try_each(accounts: &[Arc<Account>], hello: &Hello) -> Result<Accepted, Error> {
    let mut outcomes = (accounts.iter()).map(|account| try_key(account, hello, Version::Unnamed));
    let decisive = outcomes.find(|outcome| !matches!(outcome, Err(Error::Key)));
    decisive.unwrap_or(Err(Error::Key))
}

fn try_key(account: &Arc<Account>, hello: &Hello, version: Version) -> Result<Accepted, Error> {
    let (records, welcome) = handshake::respond_in(version, &account.key, hello)?;
    Ok((account.clone(), records, welcome))
}
