//! Datagrams whose destination is a name.

use std::{
    net::SocketAddr,
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::sync::{OnceCell, Semaphore};

use super::{Outside, Screen};
use crate::{
    datagrams::{Batch, Meter, lock, table::Table},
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
    waiting: Arc<Semaphore>,
    screen: Screen,
    meter: Arc<Meter>,
}

impl Names {
    pub fn new(screen: Screen, meter: Arc<Meter>) -> Self {
        Self {
            lookups: Table::new(MAX_NAMES).into(),
            waiting: Arc::new(Semaphore::new(MAX_WAITING)),
            screen,
            meter,
        }
    }

    pub fn send(&self, outside: Arc<Outside>, to: Destination, payload: &[u8], batch: &mut Batch) {
        let mut lookups = lock(&self.lookups);
        let known = lookups.get(&to).cloned();
        match known.as_deref().and_then(OnceCell::get) {
            Some(&Some(address)) if (self.screen)(address.ip()) => {
                lookups.renew(&to, REMEMBERED_FOR);
                return outside.send(address, payload, None, batch);
            }
            Some(_) => return self.meter.refused.add(1),
            None => {}
        }
        let start = || {
            lookups
                .insert(to.clone(), RETRY_AFTER, || Some(Lookup::default()))
                .cloned()
        };
        let (Some(lookup), Ok(permit)) = (
            known.or_else(start),
            self.waiting.clone().try_acquire_owned(),
        ) else {
            return self.meter.over_limit.add(1);
        };
        let (screen, meter, payload) = (self.screen.clone(), self.meter.clone(), payload.to_vec());
        tokio::spawn(async move {
            match *lookup.get_or_init(|| resolve(&to, screen)).await {
                Some(address) => outside.send(address, &payload, None, &mut Batch::default()),
                None => meter.refused.add(1),
            }
            drop(permit);
        });
    }

    pub fn sweep(&self) {
        lock(&self.lookups).sweep();
    }
}

/// Nothing tells whether a datagram arrived, so it takes the family that more services have.
async fn resolve(name: &Destination, screen: Screen) -> Option<SocketAddr> {
    let addresses = name.resolve().await.into_iter().flatten();
    let best = addresses
        .filter(|to| screen(to.ip()))
        .min_by_key(SocketAddr::is_ipv6);
    if best.is_none() {
        warn_throttled!("refused a datagram for {name}: it has no address that --allow covers");
    }
    best
}
