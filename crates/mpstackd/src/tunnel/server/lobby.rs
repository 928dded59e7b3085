//! Bounds the connections that have yet to prove the key.

use std::{
    collections::BTreeMap,
    sync::{Mutex, MutexGuard},
};

use tokio::sync::oneshot;

use crate::lock;

pub const CAPACITY: usize = 1024;

/// When full it drops whoever has waited longest, so silent peers cannot lock out real clients,
/// which need only two round trips.
#[derive(Default)]
pub struct Lobby(Mutex<BTreeMap<u64, oneshot::Sender<()>>>);

struct Place<'a>(&'a Lobby, u64);

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.0.places().remove(&self.1);
    }
}

impl Lobby {
    /// Holds a place until it is dropped; completes if the place goes to a newcomer.
    pub async fn evicted(&self, arrival: u64) {
        let (sender, eviction) = oneshot::channel();
        let _place = Place(self, arrival);
        {
            let mut places = self.places();
            if places.len() == CAPACITY {
                places.pop_first();
            }
            places.insert(arrival, sender);
        }
        eviction.await.ok();
    }

    fn places(&self) -> MutexGuard<'_, BTreeMap<u64, oneshot::Sender<()>>> {
        lock(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use std::task::{Context, Waker};

    use super::*;

    #[test]
    fn a_newcomer_displaces_only_the_oldest() {
        let (lobby, mut cx) = (Lobby::default(), Context::from_waker(Waker::noop()));
        let mut waiting: Vec<_> = (0..=CAPACITY as u64)
            .map(|n| Box::pin(lobby.evicted(n)))
            .collect();
        assert!(
            waiting
                .iter_mut()
                .all(|peer| peer.as_mut().poll(&mut cx).is_pending())
        );
        assert!(waiting[0].as_mut().poll(&mut cx).is_ready());
        assert!(
            waiting[1..]
                .iter_mut()
                .all(|peer| peer.as_mut().poll(&mut cx).is_pending())
        );
        drop(waiting);
        assert!(lobby.places().is_empty());
    }
}
