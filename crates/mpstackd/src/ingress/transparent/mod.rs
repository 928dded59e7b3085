//! `--transparent` and `--transparent-host`: traffic that the firewall leads to us.

mod capture;
mod policy;

use std::{io, sync::Arc, time::Duration};

use bytes::Bytes;
use mpstack::{Capture, Interceptor};
use tokio::{sync::watch, time::timeout};
use tracing::error;

use super::{Exit, spawn};
use crate::{
    config::Settings,
    net::{retry_accept, tcp},
    shared::Shared,
    tunnel::{Health, Servers},
};
pub use policy::Origin;
use policy::Policy;

/// How long the start waits to learn what the server refuses.
const FIRST_OFFER: Duration = Duration::from_secs(3);

pub struct Transparent {
    shared: Arc<Shared>,
    exit: Arc<Exit>,
    interceptor: Interceptor,
    capture: Option<Arc<Capture>>,
    policy: Policy,
    servers: watch::Receiver<Servers>,
}

impl Transparent {
    pub async fn start(
        shared: Arc<Shared>,
        exit: Arc<Exit>,
        settings: &Settings,
        origin: Origin,
    ) -> io::Result<Self> {
        let policy = Policy::new(origin, settings);
        let mut servers = exit.tunnel.servers();
        let is_known = |all: &Servers| all.active().is_none_or(|it| it.health == Health::Up);
        timeout(FIRST_OFFER, servers.wait_for(is_known)).await.ok();
        let wants_datagrams = settings.datagrams.is_some_and(|given| given.0);
        if wants_datagrams {
            exit.datagrams.demand();
            if servers
                .borrow()
                .active()
                .is_some_and(|it| it.health == Health::Up)
            {
                exit.datagrams.has_route().await;
            }
        }
        let (tcp, datagrams) = {
            let servers = servers.borrow_and_update();
            (policy.for_tcp(&servers), policy.for_datagrams(&servers))
        };
        let capture = match wants_datagrams {
            true => Some(shared.stack.capture(datagrams).await?.into()),
            false => None,
        };
        Ok(Self {
            interceptor: shared.stack.intercept_with(tcp).await?,
            capture,
            shared,
            exit,
            policy,
            servers,
        })
    }

    pub async fn serve(self) {
        let datagrams = async {
            if let Some(capture) = &self.capture {
                capture::serve(capture, self.policy.origin, &self.exit.datagrams).await;
            }
        };
        tokio::join!(self.accept(), datagrams, self.follow_servers());
    }

    async fn accept(&self) {
        loop {
            let (socket, to) = retry_accept(|| self.interceptor.accept()).await;
            let prepared = tcp::prepare(&socket);
            let Some(admission) = self.shared.admit() else {
                continue;
            };
            let exit = self.exit.clone();
            spawn(admission, async move {
                prepared?;
                let onward = exit.open(&to.into()).await.map_err(io::Error::other)?;
                onward.relay(socket, Bytes::new()).await
            });
        }
    }

    async fn follow_servers(&self) {
        let mut servers = self.servers.clone();
        while servers.changed().await.is_ok() {
            let (tcp, datagrams) = {
                let servers = servers.borrow();
                (
                    self.policy.for_tcp(&servers),
                    self.policy.for_datagrams(&servers),
                )
            };
            let mut changed = self.interceptor.set_rules(tcp).await;
            if let Some(capture) = &self.capture {
                changed = changed.and(capture.set_rules(datagrams).await);
            }
            if let Err(cause) = changed {
                error!("cannot change what --transparent takes: {cause}");
            }
        }
    }
}
