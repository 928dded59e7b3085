//! The tunnel's near end: opens each flow at the best server that answers.

mod datagrams;
mod dialer;
mod lease;
mod monitor;
mod pool;
mod publication;
mod remote;
mod sentinel;
mod servers;

use std::{io, sync::Arc};

use mpstack::Group;
use tokio::{
    sync::watch,
    time::{Instant, timeout},
};
use tracing::debug;

use super::{
    Channel, HANDSHAKE_TIMEOUT,
    greeting::Introduction,
    key::Key,
    measure,
    message::{Command, Refusal, Request},
};
use crate::{
    config::Settings,
    net::{Destination, Port},
    shared::Shared,
};
pub use datagrams::carry_datagrams;
use dialer::Dialer;
pub use dialer::try_server;
pub use lease::Lease;
use monitor::PingIntervals;
use pool::PoolSize;
pub use publication::Claim;
use publication::Publication;
use remote::Remote;
pub use sentinel::LinkGauges;
pub use servers::{Health, Report, Servers};

pub struct Client {
    shared: Arc<Shared>,
    /// In the order of `servers`.
    remotes: Vec<Arc<Remote>>,
    servers: watch::Sender<Servers>,
    /// The limit on copies, in percent.
    duplicates: Option<u8>,
}

impl Client {
    /// Keeps channels ready, and checks on each server, until the daemon drains.
    pub fn start(
        shared: Arc<Shared>,
        settings: &Settings,
        key: watch::Receiver<Key>,
    ) -> io::Result<Arc<Self>> {
        let names = &settings.server;
        let pool_size = PoolSize {
            idle: settings.warm.unwrap_or_default(),
            busy: settings.warm_busy.unwrap_or_default(),
        };
        let keeps_watch = pool_size.idle > 0
            || settings.path.iter().any(|uplink| uplink.spec.is_metered())
            || !settings.transparent.is_empty()
            || settings.transparent_host
            || !settings.forward_udp.is_empty()
            || !settings.publish.is_empty();
        let pings = PingIntervals::of(settings);
        let mut introduction = Introduction { client: [0; _] };
        getrandom::fill(&mut introduction.client)?;
        let servers = watch::Sender::new(Servers::new(names));
        let group = Group::new();
        let start = |(index, name): (usize, &Destination)| {
            let dialer = Dialer::new(
                shared.stack.clone(),
                name.clone(),
                key.clone(),
                introduction,
                group.clone(),
            );
            let remote = Arc::new(Remote::new(
                index,
                servers.clone(),
                dialer,
                pool_size,
                pings,
            ));
            tokio::spawn(
                remote
                    .clone()
                    .maintain(shared.clone(), key.clone(), keeps_watch),
            );
            remote
        };
        let remotes = names.iter().enumerate().map(start).collect();
        Ok(Arc::new(Self {
            shared,
            remotes,
            servers,
            duplicates: settings.duplicates,
        }))
    }

    /// A server's answer: a flow to `to`, or why there is none. `None` if no server answers.
    pub async fn open(&self, to: &Destination) -> Option<Result<Lease, Refusal>> {
        let (remote, granted) = self
            .request(&Command::Request(Request::Open(to.clone())))
            .await?;
        let lease = granted.map(|channel| Lease::new(channel, remote, &self.shared));
        Some(lease.inspect_err(|refusal| debug!("no flow to {to}: {refusal}")))
    }

    /// Like [`Self::open`], for a port of the server. It stays open while the result is held.
    pub async fn publish(&self, port: Port) -> Option<Result<Publication, Refusal>> {
        let (remote, granted) = self.request(&Command::Publish(port)).await?;
        Some(granted.map(|channel| Publication {
            channel,
            remote: remote.clone(),
            shared: self.shared.clone(),
        }))
    }

    /// Asks one server after another, until one answers.
    async fn request(&self, message: &Command) -> Option<(&Arc<Remote>, Result<Channel, Refusal>)> {
        // A refused port is retried for ever, which must not keep the tunnel counted as busy.
        if !matches!(message, Command::Publish(_)) {
            self.note_use();
        }
        let mut untried: Vec<_> = self.remotes.iter().collect();
        loop {
            let remote = untried.remove(best(&untried)?);
            match Box::pin(remote.request(message)).await {
                Ok((channel, Ok(()))) => return Some((remote, Ok(channel))),
                Ok((channel, Err(refusal))) => {
                    remote.pool.put_back(channel);
                    return Some((remote, Err(refusal)));
                }
                Err(error) => debug!("no answer to {message:?}: {error}"),
            }
        }
    }

    pub fn servers(&self) -> watch::Receiver<Servers> {
        self.servers.subscribe()
    }

    /// The channels that are ready at the server in use.
    pub fn warm(&self) -> usize {
        self.active().map_or(0, |remote| remote.pool.len())
    }

    /// Each link's gauges towards the server in use.
    pub fn links(&self) -> Vec<LinkGauges> {
        self.active()
            .map(|remote| remote.monitor.links())
            .unwrap_or_default()
    }

    pub fn can_measure(&self) -> io::Result<()> {
        match self.servers.borrow().active() {
            None => Err(io::Error::other("no server answers")),
            Some(Report {
                health: Health::Up,
                offer: None,
                ..
            }) => Err(io::Error::other("the server's release has no speed test")),
            Some(_) => Ok(()),
        }
    }

    /// Fills one link, or with `None` all of them, for a few seconds. Returns Mbit/s.
    pub async fn measure(&self, uplink: Option<&str>, is_download: bool) -> io::Result<f64> {
        let dialer = &self
            .active()
            .ok_or(io::Error::other("no server answers"))?
            .dialer;
        self.note_use();
        let mut channel = match uplink {
            Some(uplink) => dialer.dial_through(uplink).await?,
            None => dialer.dial().await?,
        };
        let answer = timeout(
            HANDSHAKE_TIMEOUT,
            channel.ask(&Command::Measure { is_download }),
        )
        .await??;
        answer.map_err(io::Error::other)?;
        measure::rate(channel, is_download).await
    }

    fn active(&self) -> Option<&Remote> {
        Some(&self.remotes[self.servers.borrow().active_index()?])
    }

    fn note_use(&self) {
        self.servers.send_if_modified(|servers| {
            servers.used_at = Instant::now();
            false
        });
    }
}

/// The first server that is not down, or else one that fails fast and so is cheap to try again.
fn best(remotes: &[&Arc<Remote>]) -> Option<usize> {
    let health = || remotes.iter().map(|remote| remote.monitor.health());
    (health().position(|health| health.cause().is_none()))
        .or_else(|| health().position(|health| matches!(health, Health::Failing(_))))
}
