//! The tunnel's listeners: one, and behind a load balancer a second that reaches this server alone.

use std::{io, net::SocketAddr};

use anyhow::Result;
use mpstack::{Listener, Stream};

use crate::config::ServerSettings;

pub struct Doors {
    shared: Listener,
    own: Option<Listener>,
    /// How clients reach [`Self::own`]. Empty unless a balancer shares the other.
    pub(super) unshared: Vec<SocketAddr>,
}

impl Doors {
    pub async fn open(
        address: SocketAddr,
        settings: &ServerSettings,
        listen: impl AsyncFn(SocketAddr) -> Result<Listener>,
    ) -> Result<Self> {
        let with_port = |at: &SocketAddr| match at.port() {
            0 => SocketAddr::new(at.ip(), address.port()),
            _ => *at,
        };
        let announced = settings.announce.iter().map(with_port);
        let mut unshared = Vec::from_iter(announced.filter(|_| settings.deny_initial_joins));
        let mut inner = address;
        if let Some(&first) = unshared.first() {
            unshared.retain(|it| it.port() == first.port());
            inner.set_port(first.port());
            // Any other address is translated to the one that we listen on.
            if !address.ip().is_unspecified() && mpstack::host::addresses()?.contains(&first.ip()) {
                inner = first;
            }
        }
        // It comes first, or the other listener would take its port for joins alone.
        let own = match inner == address {
            true => None,
            false => Some(listen(inner).await?),
        };
        Ok(Self {
            shared: listen(address).await?,
            own,
            unshared,
        })
    }

    pub fn local_addr(&self) -> SocketAddr {
        self.shared.local_addr()
    }

    /// The one at which no other server answers, as datagram sessions need.
    pub(super) fn own(&self) -> &Listener {
        self.own.as_ref().unwrap_or(&self.shared)
    }

    pub(super) async fn accept(&self) -> io::Result<(Stream, SocketAddr)> {
        tokio::select! {
            accepted = self.shared.accept() => accepted,
            accepted = self.own().accept(), if self.own.is_some() => accepted,
        }
    }
}
