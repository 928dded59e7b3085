//! Connections to published ports, while they wait for their client to claim them.

use std::{
    collections::HashMap,
    io,
    sync::{Arc, Mutex, MutexGuard},
};

use tokio::{net::TcpListener, time::sleep};

use super::account::{Account, Process};
use crate::{
    fair::Share,
    lock,
    net::retry_accept,
    relay::Socket,
    shared::Shared,
    tunnel::{
        Channel, OPEN_TIMEOUT,
        message::{Visitor, VisitorId},
    },
};

type Waiting = HashMap<VisitorId, (Arc<Account>, Socket, Share)>;

#[derive(Clone, Default)]
pub struct Visitors(Arc<Mutex<Waiting>>);

impl Visitors {
    /// Grants the channel, and tells it of each visitor until it breaks.
    pub async fn announce(
        &self,
        shared: &Shared,
        process: &Process,
        mut channel: Channel,
        listener: TcpListener,
    ) -> io::Result<()> {
        channel.answer(Ok(())).await?;
        loop {
            let (stream, address) = tokio::select! {
                accepted = retry_accept(|| listener.accept()) => accepted,
                () = channel.broken() => return Ok(()),
            };
            let visitor = Socket::new(stream);
            if let Some(share) = process.admit(process.owner.visitor(address.ip()), shared)
                && let Some(id) = self.admit(&process.account, visitor, share)
            {
                channel.announce(Visitor { id, address }).await?;
            }
        }
    }

    /// One that is not claimed in time is reset.
    fn admit(&self, account: &Arc<Account>, visitor: Socket, share: Share) -> Option<VisitorId> {
        // Random, so that an ID from before a restart, or of another server, claims nobody.
        let visitor_id = getrandom::u64().ok()?.to_be_bytes();
        self.waiting()
            .insert(visitor_id, (account.clone(), visitor, share));
        let visitors = self.clone();
        tokio::spawn(async move {
            sleep(OPEN_TIMEOUT).await;
            visitors.waiting().remove(&visitor_id);
        });
        Some(visitor_id)
    }

    pub fn claim(&self, account: &Arc<Account>, visitor_id: VisitorId) -> Option<(Socket, Share)> {
        let mut waiting = self.waiting();
        let (owner, ..) = waiting.get(&visitor_id)?;
        let (_, visitor, share) =
            Arc::ptr_eq(owner, account).then(|| waiting.remove(&visitor_id))??;
        Some((visitor, share))
    }

    fn waiting(&self) -> MutexGuard<'_, Waiting> {
        lock(&self.0)
    }
}
