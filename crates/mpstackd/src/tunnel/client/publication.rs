//! The client's side of a published port, and of the visitors that connect to it.

use std::{io, net::SocketAddr, sync::Arc};

use super::{lease::Lease, remote::Remote};
use crate::{
    fair::Owner,
    net::ServerPort,
    shared::Shared,
    tunnel::{
        Channel,
        message::{Command, Refusal, Visitor},
    },
};

/// A port that is open at a server while this is held.
pub struct Publication {
    channel: Channel,
    remote: Arc<Remote>,
}

/// A connection that waits at a published port.
pub struct Claim {
    visitor: Visitor,
    remote: Arc<Remote>,
}

impl Publication {
    pub async fn open(remote: &Arc<Remote>, port: ServerPort) -> io::Result<Result<Self, Refusal>> {
        let command = Command::Publish(port);
        let granted = Box::pin(remote.obtain(Owner::default(), &command)).await?;
        let remote = remote.clone();
        Ok(granted.map(|channel| Self { channel, remote }))
    }

    /// A UDP port has none, and fails when it is closed.
    pub async fn next(&mut self) -> io::Result<Claim> {
        Ok(Claim {
            visitor: self.channel.next_visitor().await?,
            remote: self.remote.clone(),
        })
    }
}

impl Claim {
    /// The visitor's.
    pub fn address(&self) -> SocketAddr {
        self.visitor.address
    }

    pub async fn take(self, shared: &Shared) -> io::Result<Lease> {
        let (owner, command) = (
            Owner::stranger(self.address().ip()),
            Command::Claim(self.visitor.id),
        );
        let granted = Box::pin(self.remote.obtain(owner, &command)).await?;
        let channel = granted.map_err(|_| io::Error::other("the server has no such connection"))?;
        Ok(Lease::new(channel, &self.remote, shared))
    }
}
