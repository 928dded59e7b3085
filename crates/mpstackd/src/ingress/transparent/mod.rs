//! `--transparent` and `--transparent-host`: traffic that the firewall leads to us.

mod capture;
mod policy;

use std::{io, sync::Arc, time::Duration};

use bytes::Bytes;
use mpstack::{Capture, InterceptRules, Interceptor};
use tokio::time::timeout;
use tracing::error;

use super::{Exit, spawn};
use crate::{
    fair::{Device, Owner},
    net::{retry_accept, tcp},
    tunnel::{Health, Servers},
};
pub use policy::Origin;
use policy::Policy;

/// How long the start waits to learn what the server refuses.
const FIRST_OFFER: Duration = Duration::from_secs(3);

pub struct Transparent {
    exit: Arc<Exit>,
    origin: Origin,
    interceptor: Interceptor,
    capture: Arc<Capture>,
}

impl Transparent {
    pub async fn start(exit: Arc<Exit>, origin: Origin) -> io::Result<Self> {
        let mut servers = exit.tunnel.servers();
        let is_known = |all: &Servers| all.active().is_none_or(|it| it.health == Health::Up);
        timeout(FIRST_OFFER, servers.wait_for(is_known)).await.ok();
        if exit.settings.borrow().datagrams
            && servers
                .borrow()
                .active()
                .is_some_and(|it| it.health == Health::Up)
        {
            exit.datagrams.has_route().await;
        }
        let ([tcp, datagrams], stack) = (rules(&exit, origin), &exit.shared.stack);
        Ok(Self {
            capture: stack.capture(datagrams).await?.into(),
            interceptor: stack.intercept_with(tcp).await?,
            exit,
            origin,
        })
    }

    pub async fn serve(self) {
        let datagrams = capture::serve(&self.capture, self.origin, &self.exit.datagrams);
        tokio::join!(self.accept(), datagrams, self.follow_changes());
    }

    async fn accept(&self) {
        loop {
            let (socket, to) = retry_accept(|| self.interceptor.accept()).await;
            let (Ok(()), Ok(peer)) = (tcp::prepare(&socket), socket.peer_addr()) else {
                continue;
            };
            let (exit, device) = (self.exit.clone(), Device::at(peer.ip()));
            if let Some(share) = exit.shared.admit(Owner::local(device)) {
                spawn(share, async move {
                    let onward = exit
                        .open(device, &to.into())
                        .await
                        .map_err(io::Error::other)?;
                    onward.relay(socket, Bytes::new()).await
                });
            }
        }
    }

    async fn follow_changes(&self) {
        let (mut servers, mut settings) = (self.exit.tunnel.servers(), self.exit.settings.clone());
        loop {
            let [tcp, datagrams] = rules(&self.exit, self.origin);
            let changed = self.interceptor.set_rules(tcp).await;
            if let Err(cause) = changed.and(self.capture.set_rules(datagrams).await) {
                error!("cannot change what --transparent takes: {cause}");
            }
            tokio::select! {
                Ok(()) = servers.changed() => {}
                Ok(()) = settings.changed() => {}
                else => return,
            }
        }
    }
}

/// For TCP, and for datagrams.
fn rules(exit: &Exit, origin: Origin) -> [InterceptRules; 2] {
    let (policy, servers) = (
        Policy::new(origin, &exit.settings.borrow()),
        exit.tunnel.servers(),
    );
    let servers = servers.borrow();
    [policy.for_tcp(&servers), policy.for_datagrams(&servers)]
}
