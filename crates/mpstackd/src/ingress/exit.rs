//! Where the proxies' connections leave: by the tunnel, or as `--when-down` says.

use std::{io, sync::Arc};

use bytes::Bytes;
use mpstack::Stream;
use tokio::{net::TcpStream, sync::watch};
use tracing::{info, warn};

use crate::{
    bypass::Bypass,
    config::{ClientSettings, WhenDown},
    datagrams::Switch,
    devices::{Devices, Tap, Via},
    fair::{Device, Owner},
    net::{self, Destination, Guard},
    relay::{End, Inner, Socket, relay},
    shared::Shared,
    tunnel::{Client, Health, Lease, carry_datagrams, message::Refusal},
};

pub struct Exit {
    pub shared: Arc<Shared>,
    pub settings: watch::Receiver<ClientSettings>,
    pub tunnel: Arc<Client>,
    pub datagrams: Arc<Switch>,
    pub devices: Arc<Devices>,
    pub bypass: Arc<Bypass>,
    /// A proxy's users must not reach, from inside, what this host offers only to itself.
    guard: Guard,
}

/// A connection to a destination.
pub enum Onward {
    Tunnel(Lease),
    Direct(Socket, Tap),
}

impl Exit {
    /// The tunnel has no server yet.
    pub fn start(
        shared: Arc<Shared>,
        settings: watch::Receiver<ClientSettings>,
    ) -> io::Result<Arc<Self>> {
        let tunnel = Client::start(shared.clone(), settings.clone())?;
        let devices = Devices::new(settings.clone());
        let exit = Arc::new(Self {
            datagrams: Switch::new(
                shared.clone(),
                settings.clone(),
                tunnel.servers(),
                devices.clone(),
            ),
            bypass: Bypass::new(settings.clone(), devices.clone()),
            devices,
            guard: Guard::of_own_addresses(),
            shared,
            settings,
            tunnel,
        });
        tokio::spawn(carry_datagrams(exit.tunnel.clone(), exit.datagrams.clone()));
        let running = exit.clone();
        tokio::spawn(async move {
            let (links, switch) = (
                running.shared.links.maintain(),
                running.datagrams.maintain(),
            );
            tokio::join!(links, switch, running.log_changes())
        });
        Ok(exit)
    }

    pub fn when_down(&self) -> WhenDown {
        self.settings.borrow().when_down
    }

    pub async fn open(&self, device: Device, to: &Destination) -> Result<Onward, Refusal> {
        if to.literal().is_none() && self.bypass.covers_name(to.host()) {
            return Box::pin(self.open_directly(device, to)).await;
        }
        match (self.tunnel.open(device, to).await, self.when_down()) {
            (Some(answer), _) => {
                answer.map(|lease| Onward::Tunnel(lease.used_by(&self.devices, device)))
            }
            (None, WhenDown::Block) => Err(Refusal::Failed),
            (None, WhenDown::Direct) => Box::pin(self.open_directly(device, to)).await,
        }
    }

    /// Outside the tunnel, over a link that works.
    pub async fn open_directly(&self, device: Device, to: &Destination) -> Result<Onward, Refusal> {
        let resolved = to
            .resolve_for(Owner::local(device), &self.shared.lookups)
            .await;
        let mut addresses = resolved.map_err(|_| Refusal::UnknownName)?;
        self.guard.screen(&mut addresses)?;
        if addresses.is_empty() {
            return Err(Refusal::NotAllowed);
        }
        let stream = net::connect_by(addresses, |to| self.shared.links.connect(to)).await?;
        let tap = self
            .devices
            .tap(device, Via::Direct(stream.local_addr()?.ip()));
        Ok(Onward::Direct(
            Socket::new(stream).counted(tap.traffic.clone()),
            tap,
        ))
    }

    /// Logs each change in where new flows go.
    async fn log_changes(&self) {
        let mut servers = self.tunnel.servers();
        let (mut logged, mut was_declined) = (None, false);
        while servers.changed().await.is_ok() {
            let when_down = self.when_down();
            let outcome = match when_down {
                WhenDown::Block => "fail",
                WhenDown::Direct => "go direct, outside the tunnel",
            };
            let servers = servers.borrow();
            let (Some(first), active) = (servers.reports.first(), servers.active()) else {
                continue;
            };
            if active.is_some_and(|it| it.health == Health::Unknown) {
                continue;
            }
            let server = active.map(|report| report.server.clone());
            if logged
                .replace(server.clone())
                .unwrap_or(Some(first.server.clone()))
                != server
            {
                match &server {
                    Some(server) => info!("new connections go through {server}"),
                    None => warn!("no server answers: new connections {outcome}"),
                }
            }
            let offer = active.and_then(|report| report.offer.as_ref());
            let is_declined = offer.is_some_and(|offer| !offer.takes_datagrams);
            if !std::mem::replace(&mut was_declined, is_declined)
                && is_declined
                && self.datagrams.state().is_some()
            {
                warn!(
                    "the server takes no datagrams, as it runs with --datagrams off: UDP and ping {outcome}"
                );
            }
        }
    }
}

impl Onward {
    /// Has it send these bytes first.
    pub fn starting_with(mut self, early: Bytes) -> Self {
        self.as_mut()
            .queue()
            .extend((!early.is_empty()).then_some(early));
        self
    }

    /// Waits until there is something to read, be it only an end.
    pub async fn has_spoken(&mut self) {
        match self {
            Self::Tunnel(lease) => lease.has_spoken().await,
            Self::Direct(socket, _) => {
                drop(std::future::poll_fn(|cx| socket.poll_readable(cx)).await)
            }
        }
    }

    /// Relays between it and a client, starting with what that sent behind its request.
    pub async fn relay(mut self, client: TcpStream, early: Bytes) -> io::Result<()> {
        self = self.starting_with(early);
        let mut client = Socket::new(client);
        relay(&mut client, self.as_mut()).await?;
        self.close().await;
        client.close().await;
        Ok(())
    }

    /// The same for a connection of the transparent modes.
    pub async fn relay_inner(mut self, stream: Stream) -> io::Result<()> {
        let mut inner = Inner::new(stream);
        relay(&mut inner, self.as_mut()).await?;
        self.close().await;
        inner.close().await;
        Ok(())
    }

    /// For a connection whose two directions have both ended cleanly.
    pub async fn close(self) {
        match self {
            Self::Tunnel(lease) => lease.recycle(),
            Self::Direct(socket, _tap) => socket.close().await,
        }
    }
}

impl AsMut<dyn End> for Onward {
    fn as_mut(&mut self) -> &mut (dyn End + 'static) {
        match self {
            Self::Tunnel(lease) => lease.end(),
            Self::Direct(socket, _) => socket,
        }
    }
}
