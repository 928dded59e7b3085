//! Datagrams whose destination is a name.

use std::{
    net::SocketAddr,
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::sync::OnceCell;

use super::Terms;
use crate::{
    fair::{Gate, Owner, Quota, Table},
    lock,
    log::warn_throttled,
    net::Destination,
};

const MAX_NAMES: usize = 256;
/// Datagrams that may wait for lookups.
const MAX_WAITING: usize = 32;
/// A name keeps its address while it is in use, so that no flow moves to another host.
const REMEMBERED_FOR: Duration = Duration::from_secs(60);
const RETRY_AFTER: Duration = Duration::from_secs(2);

/// `None` if the name has no address that the guard allows.
type Lookup = Arc<OnceCell<Option<SocketAddr>>>;

pub struct Names {
    lookups: Mutex<Table<Destination, Lookup>>,
    waiting: Quota,
    gate: Gate,
}

impl Names {
    pub fn new(gate: Gate) -> Self {
        Self {
            lookups: Table::new(MAX_NAMES).into(),
            waiting: Quota::new(MAX_WAITING),
            gate,
        }
    }

    /// The outcome of its lookup, if there is one yet.
    pub fn known(&self, name: &Destination) -> Option<Option<SocketAddr>> {
        let mut lookups = lock(&self.lookups);
        let outcome = *lookups.get(name)?.get()?;
        outcome.and_then(|_| lookups.renew(name, REMEMBERED_FOR));
        Some(outcome)
    }

    /// `None` if too many of the owner's datagrams wait already.
    pub fn look_up(
        &self,
        owner: Owner,
        name: Destination,
        terms: Arc<dyn Terms>,
    ) -> Option<impl Future<Output = Option<SocketAddr>> + use<>> {
        let (share, gate) = (self.waiting.claim(owner, usize::MAX)?, self.gate.clone());
        let mut lookups = lock(&self.lookups);
        let lookup = (lookups.get(&name).cloned()).unwrap_or_else(|| {
            lookups
                .insert(owner, name.clone(), RETRY_AFTER, Lookup::default())
                .clone()
        });
        Some(async move {
            let resolve = || resolve(owner, &name, &gate, &*terms);
            *share.hold(lookup.get_or_init(resolve)).await.ok()?
        })
    }

    pub fn sweep(&self) {
        lock(&self.lookups).sweep(|_, _| true);
    }
}

/// Nothing tells whether a datagram arrived, so it takes the family that more services have.
async fn resolve(
    owner: Owner,
    name: &Destination,
    gate: &Gate,
    terms: &dyn Terms,
) -> Option<SocketAddr> {
    let addresses = name.resolve_for(owner, gate).await.into_iter().flatten();
    let best = addresses
        .filter(|to| terms.permits(to.ip()))
        .min_by_key(SocketAddr::is_ipv6);
    if best.is_none() {
        warn_throttled!("refused a datagram for {name}: it has no address that --allow covers");
    }
    best
}
