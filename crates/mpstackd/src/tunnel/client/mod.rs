//! The tunnel's near end: opens each flow at the best server that answers.

mod balancer;
mod control_channel;
mod datagrams;
mod dialer;
mod lease;
mod monitor;
mod pool;
mod publication;
mod remote;
mod servers;

use std::{
    collections::HashMap,
    io,
    net::SocketAddr,
    sync::{Arc, Mutex},
};

use mpstack::Group;
use tokio::{
    sync::{SetOnce, watch},
    task::JoinSet,
    time::{Instant, timeout},
};
use tracing::{debug, info};

use super::{
    HANDSHAKE_TIMEOUT,
    key::Key,
    measure,
    message::{ClientId, Command, Refusal},
};
use crate::{
    config::ClientSettings,
    fair::{Device, Owner},
    lock,
    net::Destination,
    shared::Shared,
};
pub use control_channel::LinkGauges;
pub use datagrams::carry_datagrams;
pub use dialer::try_server;
use dialer::{Dialer, new_client_id};
pub use lease::Lease;
pub use publication::{Claim, Publication};
pub use remote::Remote;
pub use servers::{Health, Report, ServerId, Servers};

pub struct Client {
    shared: Arc<Shared>,
    settings: watch::Receiver<ClientSettings>,
    /// In the order of `servers`.
    remotes: watch::Sender<Vec<Arc<Remote>>>,
    servers: watch::Sender<Servers>,
    listed: Mutex<Vec<Listed>>,
    last_server: Mutex<u64>,
    id: ClientId,
    group: Group,
    stopped: SetOnce<()>,
}

/// A server that the settings name.
struct Listed {
    name: Destination,
    key: Key,
    /// If it is a load balancer: the servers that were found behind it.
    members: Vec<SocketAddr>,
}

impl Client {
    /// Keeps channels ready, and checks on each server, until it is stopped.
    pub fn start(
        shared: Arc<Shared>,
        settings: watch::Receiver<ClientSettings>,
    ) -> io::Result<Arc<Self>> {
        let client = Arc::new(Self {
            shared,
            settings,
            remotes: watch::Sender::default(),
            servers: watch::Sender::new(Servers::new()),
            listed: Mutex::default(),
            last_server: Mutex::default(),
            id: new_client_id()?,
            group: Group::new(),
            stopped: SetOnce::new(),
        });
        let running = client.clone();
        tokio::spawn(async move {
            let follow = |remote| balancer::follow(running.clone(), remote);
            tokio::join!(
                running.for_each_server(Remote::maintain),
                running.for_each_server(follow)
            )
        });
        Ok(client)
    }

    /// Closes the channels that no flow has.
    pub fn stop(&self) {
        self.stopped.set(()).ok();
    }

    /// In order of preference. Open connections go on, even at a server that is no longer listed,
    /// unless their key has changed.
    pub fn set_servers(&self, wanted: Vec<(Destination, Key)>) {
        let mut listed = lock(&self.listed);
        let mut members =
            HashMap::<_, _>::from_iter(listed.drain(..).map(|it| (it.name, it.members)));
        listed.extend(wanted.into_iter().map(|(name, key)| Listed {
            members: members.remove(&name).unwrap_or_default(),
            name,
            key,
        }));
        self.follow(&listed);
    }

    fn set_members(&self, balancer: &Destination, members: &[SocketAddr]) {
        let mut listed = lock(&self.listed);
        let entry = listed.iter_mut().find(|it| it.name == *balancer);
        if let Some(entry) = entry.filter(|it| it.members != members) {
            entry.members = members.into();
            self.follow(&listed);
        }
    }

    /// A balancer's members come right after it.
    fn follow(&self, listed: &[Listed]) {
        let wanted = listed.iter().flat_map(|it| {
            let member = |&at: &SocketAddr| (at.into(), Some(it.name.clone()), it.key.clone());
            std::iter::once((it.name.clone(), None, it.key.clone()))
                .chain(it.members.iter().map(member))
        });
        let (old, mut remotes) = (self.remotes.borrow().clone(), Vec::new());
        self.servers.send_modify(|servers| {
            let known = std::mem::take(&mut servers.reports).into_iter().zip(old);
            let mut known: HashMap<_, _> = known.map(|it| (it.0.server.clone(), it)).collect();
            for (name, behind, key) in wanted {
                if let Some(twin) = servers.reports.iter_mut().find(|it| it.server == name) {
                    twin.behind = twin.behind.take().or(behind);
                    continue;
                }
                let (report, remote) =
                    (known.remove(&name)).unwrap_or_else(|| self.add_server(name, key.clone()));
                if remote.dialer.set_key(key) {
                    info!("the key has changed: connections made with the old one are reset");
                    remote.monitor.check_now();
                }
                servers.reports.push(Report { behind, ..report });
                remotes.push(remote);
            }
        });
        self.remotes.send_replace(remotes);
    }

    fn add_server(&self, name: Destination, key: Key) -> (Report, Arc<Remote>) {
        let mut last = lock(&self.last_server);
        *last += 1;
        let id = ServerId(*last);
        let dialer = Dialer::new(&self.shared, name.clone(), key, self.id, self.group.clone());
        let remote = Remote::new(id, self.servers.clone(), dialer, self.settings.clone());
        (Report::new(id, name), remote.into())
    }

    /// Runs a job for each server for as long as that is listed, until the client stops.
    pub async fn for_each_server<F>(&self, job: impl Fn(Arc<Remote>) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let mut remotes = self.remotes.subscribe();
        // Dropping a set ends its task.
        let mut jobs = HashMap::<ServerId, JoinSet<()>>::new();
        loop {
            let listed = remotes.borrow_and_update().clone();
            jobs.retain(|&id, _| listed.iter().any(|remote| remote.id == id));
            for remote in listed {
                (jobs.entry(remote.id)).or_insert_with(|| JoinSet::from_iter([job(remote)]));
            }
            tokio::select! {
                _ = remotes.changed() => {}
                _ = self.stopped.wait() => return,
            }
        }
    }

    /// A server's answer: a flow to `to`, or why there is none. `None` if no server answers.
    pub async fn open(&self, device: Device, to: &Destination) -> Option<Result<Lease, Refusal>> {
        self.note_use();
        let (owner, command) = (Owner::local(device), Command::Open(device, to.clone()));
        let mut untried = self.remotes.borrow().clone();
        loop {
            let remote = untried.remove(best(&untried)?);
            match Box::pin(remote.obtain(owner, &command)).await {
                Ok(granted) => {
                    let lease = granted.map(|channel| Lease::new(channel, &remote, &self.shared));
                    return Some(lease.inspect_err(|refusal| debug!("no flow to {to}: {refusal}")));
                }
                Err(error) => debug!("no answer for {to}: {error}"),
            }
        }
    }

    pub fn servers(&self) -> watch::Receiver<Servers> {
        self.servers.subscribe()
    }

    /// Waits for a new control channel to the server, which may then have restarted.
    pub async fn next_contact(&self, id: ServerId) {
        let contacts = |all: &Servers| all.get(id).map(|report| report.contacts);
        let before = contacts(&self.servers.borrow());
        self.servers()
            .wait_for(|all| contacts(all) != before)
            .await
            .ok();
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

    /// Fills one link, or with `None` all of them, for a few seconds. Returns Mbit/s.
    pub async fn measure(&self, uplink: Option<&str>, is_download: bool) -> io::Result<f64> {
        let remote = self.active().ok_or(io::Error::other("no server answers"))?;
        self.note_use();
        let mut channel = remote.dialer.dial_through(uplink).await?;
        let answer = timeout(
            HANDSHAKE_TIMEOUT,
            channel.ask(&Command::Measure { is_download }),
        )
        .await??;
        answer.map_err(io::Error::other)?;
        measure::rate(channel, is_download).await
    }

    fn active(&self) -> Option<Arc<Remote>> {
        let id = self.servers.borrow().active()?.id;
        let remotes = self.remotes.borrow();
        remotes.iter().find(|remote| remote.id == id).cloned()
    }

    fn note_use(&self) {
        self.servers.send_if_modified(|servers| {
            servers.used_at = Instant::now();
            false
        });
    }
}

/// The first server that is not down, or else one that fails fast and so is cheap to try again.
fn best(remotes: &[Arc<Remote>]) -> Option<usize> {
    let health = || remotes.iter().map(|remote| remote.monitor.health());
    (health().position(|health| health.cause().is_none()))
        .or_else(|| health().position(|health| matches!(health, Health::Failing(_))))
}
