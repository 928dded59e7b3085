//! Where the proxies' connections leave: by the tunnel, or as `--when-down` says.

use std::{io, sync::Arc};

use bytes::Bytes;
use tokio::net::TcpStream;
use tracing::{info, warn};

use crate::{
    config::WhenDown,
    net::{self, Destination, Guard},
    relay::{End, Socket, relay},
    tunnel::{Client, Health, Lease, message::Refusal},
};

pub struct Exit {
    pub tunnel: Arc<Client>,
    pub when_down: WhenDown,
    /// A proxy's users must not reach, from inside, what this host offers only to itself.
    guard: Guard,
}

/// A connection to a destination.
pub enum Onward {
    Tunnel(Lease),
    Direct(Socket),
}

impl Exit {
    pub fn new(tunnel: Arc<Client>, when_down: WhenDown) -> Arc<Self> {
        Arc::new(Self {
            tunnel,
            when_down,
            guard: Guard::of_own_addresses(),
        })
    }

    pub async fn open(&self, to: &Destination) -> Result<Onward, Refusal> {
        match (self.tunnel.open(to).await, self.when_down) {
            (Some(answer), _) => answer.map(Onward::Tunnel),
            (None, WhenDown::Block) => Err(Refusal::Failed),
            (None, WhenDown::Direct) => Box::pin(self.open_directly(to)).await,
        }
    }

    async fn open_directly(&self, to: &Destination) -> Result<Onward, Refusal> {
        let mut addresses = to.resolve().await.map_err(|_| Refusal::UnknownName)?;
        self.guard.screen(&mut addresses)?;
        if addresses.is_empty() {
            return Err(Refusal::NotAllowed);
        }
        let stream = net::connect_tcp(addresses).await?;
        Ok(Onward::Direct(Socket::new(stream)))
    }

    /// Logs each change in where new connections go.
    pub async fn log_changes(self: Arc<Self>) {
        let mut servers = self.tunnel.servers();
        let mut logged = Some(servers.borrow().reports[0].server.clone());
        while servers.changed().await.is_ok() {
            let servers = servers.borrow();
            let active = servers.active();
            let server = active.map(|report| &report.server);
            if server == logged.as_ref() || active.is_some_and(|it| it.health == Health::Unknown) {
                continue;
            }
            match (server, self.when_down) {
                (Some(server), _) => info!("new connections go through {server}"),
                (None, WhenDown::Block) => warn!("no server answers: new connections fail"),
                (None, WhenDown::Direct) => {
                    warn!("no server answers: new connections go direct, outside the tunnel");
                }
            }
            logged = server.cloned();
        }
    }
}

impl Onward {
    /// Relays between it and a client, starting with what that sent behind its request.
    pub async fn relay(mut self, client: TcpStream, early: Bytes) -> io::Result<()> {
        self.as_mut()
            .queue()
            .extend((!early.is_empty()).then_some(early));
        let mut client = Socket::new(client);
        relay(&mut client, self.as_mut()).await?;
        self.close().await;
        client.close().await;
        Ok(())
    }

    /// For a connection whose two directions have both ended cleanly.
    pub async fn close(self) {
        match self {
            Self::Tunnel(lease) => lease.recycle(),
            Self::Direct(socket) => socket.close().await,
        }
    }
}

impl AsMut<dyn End> for Onward {
    fn as_mut(&mut self) -> &mut (dyn End + 'static) {
        match self {
            Self::Tunnel(lease) => lease.end(),
            Self::Direct(socket) => socket,
        }
    }
}
