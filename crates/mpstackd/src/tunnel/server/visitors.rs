//! Connections to published ports, while they wait for their client to claim them.

use std::{
    collections::HashMap,
    io,
    sync::{Arc, Mutex, MutexGuard},
};

use tokio::{net::TcpListener, time::sleep};

use super::account::{Account, Seat};
use crate::{
    lock,
    net::retry_accept,
    relay::Socket,
    shared::Shared,
    tunnel::{Channel, OPEN_TIMEOUT, message::VisitorId},
};

type Waiting = HashMap<VisitorId, (Arc<Account>, Socket, Seat)>;

#[derive(Clone, Default)]
pub struct Visitors(Arc<Mutex<Waiting>>);

impl Visitors {
    /// Grants the channel, and tells it of each visitor until it breaks.
    pub async fn announce(
        &self,
        shared: &Shared,
        account: &Arc<Account>,
        mut channel: Channel,
        listener: TcpListener,
    ) -> io::Result<()> {
        channel.answer(Ok(())).await?;
        loop {
            let (stream, _) = tokio::select! {
                accepted = retry_accept(|| listener.accept()) => accepted,
                () = channel.broken() => return Ok(()),
            };
            let visitor = Socket::new(stream);
            if let Some(seat) = account.admit(shared)
                && let Some(visitor_id) = self.admit(account, visitor, seat)
            {
                channel.announce(visitor_id).await?;
            }
        }
    }

    /// One that is not claimed in time is reset.
    fn admit(&self, account: &Arc<Account>, visitor: Socket, seat: Seat) -> Option<VisitorId> {
        // Random, so that an ID from before a restart, or of another server, claims nobody.
        let visitor_id = getrandom::u64().ok()?.to_be_bytes();
        self.waiting()
            .insert(visitor_id, (account.clone(), visitor, seat));
        let visitors = self.clone();
        tokio::spawn(async move {
            sleep(OPEN_TIMEOUT).await;
            visitors.waiting().remove(&visitor_id);
        });
        Some(visitor_id)
    }

    pub fn claim(&self, account: &Arc<Account>, visitor_id: VisitorId) -> Option<(Socket, Seat)> {
        let mut waiting = self.waiting();
        let (owner, ..) = waiting.get(&visitor_id)?;
        let (_, visitor, seat) =
            Arc::ptr_eq(owner, account).then(|| waiting.remove(&visitor_id))??;
        Some((visitor, seat))
    }

    fn waiting(&self) -> MutexGuard<'_, Waiting> {
        lock(&self.0)
    }
}
