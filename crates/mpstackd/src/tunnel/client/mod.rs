//! The tunnel's near end: opens each flow at the best server that answers.

mod dialer;
mod monitor;
mod pool;
mod remote;
mod servers;

use std::{io, sync::Arc};

use tokio::{sync::watch, time::Instant};
use tracing::debug;

use super::{
    Channel,
    greeting::Introduction,
    key::Key,
    message::{Refusal, Request},
};
use crate::{
    net::Destination,
    relay::{End, Flow},
    shared::Shared,
};
use dialer::Dialer;
pub use dialer::try_server;
use pool::Pool;
pub use pool::Warmth;
use remote::Remote;
pub use servers::{Health, Report, Servers};

pub struct Client {
    shared: Arc<Shared>,
    /// In the order of `servers`.
    remotes: Vec<Arc<Remote>>,
    servers: watch::Sender<Servers>,
}

/// A flow, on a channel that its pool wants back.
pub struct Lease {
    flow: Flow<Channel>,
    pool: Arc<Pool>,
}

impl Lease {
    pub fn end(&mut self) -> &mut (dyn End + 'static) {
        &mut self.flow
    }

    /// For a flow whose two directions have both ended cleanly.
    pub fn recycle(self) {
        self.pool.recycle(self.flow.into_link());
    }
}

impl Client {
    /// Keeps channels ready and, with `keeps_watch`, an eye on each server, until the daemon drains.
    pub fn start(
        shared: Arc<Shared>,
        names: &[Destination],
        key: watch::Receiver<Key>,
        warmth: Warmth,
        keeps_watch: bool,
    ) -> io::Result<Arc<Self>> {
        let mut introduction = Introduction { client: [0; _] };
        getrandom::fill(&mut introduction.client)?;
        let servers = watch::Sender::new(Servers::new(names));
        let start = |(index, name): (usize, &Destination)| {
            let dialer = Dialer::new(
                shared.stack.clone(),
                name.clone(),
                key.clone(),
                introduction,
            );
            let remote = Arc::new(Remote::new(index, servers.clone(), dialer, warmth));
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
        }))
    }

    /// A server's answer: a flow to `to`, or why there is none. `None` if no server answers.
    pub async fn open(&self, to: &Destination) -> Option<Result<Lease, Refusal>> {
        self.servers.send_if_modified(|servers| {
            servers.used_at = Instant::now();
            false
        });
        let request = Request::Open(to.clone());
        let mut untried: Vec<_> = self.remotes.iter().collect();
        loop {
            let remote = untried.remove(best(&untried)?);
            match Box::pin(remote.request(&request)).await {
                Ok((channel, Ok(()))) => {
                    let flow = Flow::new(channel, &self.shared.tally);
                    let pool = remote.pool.clone();
                    return Some(Ok(Lease { flow, pool }));
                }
                Ok((channel, Err(refusal))) => {
                    debug!("no flow to {to}: {refusal}");
                    remote.pool.put_back(channel);
                    return Some(Err(refusal));
                }
                Err(error) => debug!("no flow to {to}: {error}"),
            }
        }
    }

    pub fn servers(&self) -> watch::Receiver<Servers> {
        self.servers.subscribe()
    }

    /// The channels that are ready at the server in use.
    pub fn warm(&self) -> usize {
        let active = self.servers.borrow().active_index();
        active.map_or(0, |index| self.remotes[index].pool.len())
    }
}

/// The first that is not down, or else one that may have returned since it last refused.
fn best(remotes: &[&Arc<Remote>]) -> Option<usize> {
    let health = || remotes.iter().map(|remote| remote.monitor.health());
    (health().position(|health| health.cause().is_none()))
        .or_else(|| health().position(|health| matches!(health, Health::Failing(_))))
}
