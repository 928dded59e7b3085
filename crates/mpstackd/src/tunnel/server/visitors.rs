//! Connections to published ports, while they wait for their client to claim them.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use tokio::time::sleep;

use super::account::{Account, Seat};
use crate::{
    relay::Socket,
    tunnel::{OPEN_TIMEOUT, message::Ticket},
};

type Waiting = HashMap<Ticket, (Arc<Account>, Socket, Seat)>;

#[derive(Clone, Default)]
pub struct Visitors(Arc<Mutex<Waiting>>);

impl Visitors {
    /// One that is not claimed in time is reset.
    pub fn admit(&self, account: &Arc<Account>, visitor: Socket, seat: Seat) -> Option<Ticket> {
        // Random, so that a ticket from before a restart, or of another server, claims nobody.
        let ticket = getrandom::u64().ok()?.to_be_bytes();
        self.waiting()
            .insert(ticket, (account.clone(), visitor, seat));
        let visitors = self.clone();
        tokio::spawn(async move {
            sleep(OPEN_TIMEOUT).await;
            visitors.waiting().remove(&ticket);
        });
        Some(ticket)
    }

    pub fn claim(&self, account: &Arc<Account>, ticket: Ticket) -> Option<(Socket, Seat)> {
        let mut waiting = self.waiting();
        let (owner, ..) = waiting.get(&ticket)?;
        let (_, visitor, seat) = Arc::ptr_eq(owner, account).then(|| waiting.remove(&ticket))??;
        Some((visitor, seat))
    }

    fn waiting(&self) -> MutexGuard<'_, Waiting> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
