//! `--publish`: a port of the server leads to a host on this side.
//!
//! The server only announces visitors: connections to the port. It never chooses their destination.

use std::{
    io,
    sync::{Arc, Mutex},
    time::Duration,
};

use bytes::Bytes;
use tokio::time::timeout;
use tracing::{debug, info, warn};

use super::{Onward, spawn};
use crate::{
    config::Publish,
    datagrams::forward,
    lock,
    log::warn_throttled,
    net,
    shared::Shared,
    tunnel::{Claim, Client, Health, Servers, message::Refusal},
};

/// A server's owner may grant the port, or free it, at any time.
const RETRY_INTERVAL: Duration = Duration::from_secs(5);

pub struct Publisher {
    pub spec: Publish,
    /// `None` until the server has been asked.
    outcome: Mutex<Option<Result<(), &'static str>>>,
}

impl Publisher {
    pub fn new(spec: Publish) -> Arc<Self> {
        let outcome = Mutex::default();
        Arc::new(Self { spec, outcome })
    }

    pub fn outcome(&self) -> Option<Result<(), &'static str>> {
        *lock(&self.outcome)
    }

    /// Keeps the port published at whichever server is in use.
    pub async fn serve(self: Arc<Self>, shared: Arc<Shared>, tunnel: Arc<Client>) {
        let mut servers = tunnel.servers();
        let contact = |all: &Servers| {
            let active = all.active().filter(|report| report.health == Health::Up);
            active.map(|report| {
                (
                    report.server.clone(),
                    report.contacts,
                    report.offer.is_some(),
                )
            })
        };
        loop {
            let current = contact(&servers.borrow());
            let is_down = servers.borrow().active().is_none();
            let moved = async { drop(servers.wait_for(|all| contact(all) != current).await) };
            tokio::pin!(moved);
            let cause = match &current {
                Some((_, _, true)) => tokio::select! {
                    cause = self.hold(&shared, &tunnel) => Some(cause),
                    () = &mut moved => continue,
                },
                Some(_) => Some("the server's release cannot publish ports"),
                None => is_down.then_some("no server answers"),
            };
            cause.into_iter().for_each(|cause| self.report(Err(cause)));
            timeout(RETRY_INTERVAL, moved).await.ok();
        }
    }

    /// Returns why the port is not published any more.
    async fn hold(self: &Arc<Self>, shared: &Shared, tunnel: &Client) -> &'static str {
        let mut publication = match tunnel.publish(self.spec.port).await {
            Some(Ok(publication)) => publication,
            Some(Err(Refusal::NotAllowed)) => {
                return match self.spec.port.is_udp {
                    true => "the server does not allow it (see its `ports` and `datagrams`)",
                    false => "the server does not allow it (see its `ports`)",
                };
            }
            Some(Err(_)) => return "the server cannot open it: is it in use there?",
            None => return "no server answers",
        };
        self.report(Ok(()));
        let cause = match self.spec.port.is_udp {
            true => match publication.into_datagrams(tunnel).await {
                Ok(opened) => {
                    forward::lead_to(
                        opened,
                        self.spec.to.clone().into(),
                        shared.datagrams.clone(),
                    )
                    .await
                }
                Err(cause) => cause,
            },
            false => loop {
                let claim = match publication.next().await {
                    Ok(claim) => claim,
                    Err(cause) => break cause,
                };
                match shared.admit() {
                    Some(admission) => spawn(admission, self.clone().lead_in(claim)),
                    // Claiming the visitor and dropping the lease resets it at once.
                    None => drop(tokio::spawn(claim.take())),
                }
            },
        };
        debug!("the channel of port {} has ended: {cause}", self.spec.port);
        "the server has closed it"
    }

    /// Claims the visitor before connecting, so that a failure resets it at once.
    async fn lead_in(self: Arc<Self>, claim: Claim) -> io::Result<()> {
        let to = &self.spec.to;
        let complain = |error: &io::Error| warn_throttled!("cannot connect to {to}: {error}");
        let lease = claim.take().await?;
        let stream = async { net::connect_tcp(to.resolve().await?).await };
        let stream = stream.await.inspect_err(complain)?;
        Onward::Tunnel(lease).relay(stream, Bytes::new()).await
    }

    fn report(&self, outcome: Result<(), &'static str>) {
        let mut known = lock(&self.outcome);
        if known.replace(outcome) != Some(outcome) {
            let Publish { port, to } = &self.spec;
            match outcome {
                Ok(()) => info!("the server's port {port} leads to {to}"),
                Err(cause) => warn!("port {port} is not published: {cause}"),
            }
        }
    }
}
