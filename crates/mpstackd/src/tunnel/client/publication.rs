//! The client's side of a published port, and of the visitors that connect to it.

use std::{io, sync::Arc};

use super::{Client, datagrams::open_conduit, lease::Lease, remote::Remote};
use crate::{
    datagrams::Opened,
    shared::Shared,
    tunnel::{
        Channel,
        message::{Command, VisitorId},
    },
};

/// A published port.
pub struct Publication {
    pub(super) channel: Channel,
    pub(super) remote: Arc<Remote>,
    pub(super) shared: Arc<Shared>,
}

/// A connection that waits at a published port.
pub struct Claim {
    visitor_id: VisitorId,
    remote: Arc<Remote>,
    shared: Arc<Shared>,
}

impl Publication {
    /// For a UDP port.
    pub async fn into_datagrams(self, client: &Client) -> io::Result<Opened<Channel>> {
        open_conduit(client, &self.remote, self.channel).await
    }

    /// For a TCP port.
    pub async fn next(&mut self) -> io::Result<Claim> {
        Ok(Claim {
            visitor_id: self.channel.next_visitor().await?,
            remote: self.remote.clone(),
            shared: self.shared.clone(),
        })
    }
}

impl Claim {
    pub async fn take(self) -> io::Result<Lease> {
        let (channel, answer) =
            Box::pin(self.remote.request(&Command::Claim(self.visitor_id))).await?;
        answer.map_err(|_| io::Error::other("the server has no such connection"))?;
        Ok(Lease::new(channel, &self.remote, &self.shared))
    }
}
