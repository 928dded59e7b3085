//! Gathers the status from the daemon's parts.

use std::{
    path::PathBuf,
    sync::{Arc, Mutex, MutexGuard},
    time::{Duration, Instant},
};

use tokio::time::sleep;

use super::{
    datagrams::DatagramStatus,
    history::History,
    paths::Paths,
    status::{
        ClientStatus, Connections, Objects, PathStatus, PublishedStatus, Reload, ServerStatus,
        Status, TunnelStatus,
    },
};
use crate::{
    config::{Role, WhenDown},
    daemon::Running,
    ingress::{Exit, publish::Publisher},
    lock,
    shared::Shared,
    tunnel::{Account, Health, Report},
    usage,
};

const SAMPLE_INTERVAL: Duration = Duration::from_secs(1);

pub struct Source {
    pub(super) shared: Arc<Shared>,
    role: Running,
    /// The file that the daemon was started with.
    pub(super) config: Option<PathBuf>,
    /// A client's.
    paths: Option<Paths>,
    services: Mutex<(Vec<String>, Vec<Arc<Publisher>>)>,
    last_reload: Mutex<Reload>,
    history: Mutex<History>,
    started: Instant,
}

impl Source {
    pub fn new(shared: Arc<Shared>, role: Running, config: Option<PathBuf>) -> Arc<Self> {
        let paths = match &role {
            Running::Client {
                settings, usage, ..
            } => Some(Paths::new(
                shared.clone(),
                settings.subscribe(),
                usage.clone(),
            )),
            Running::Server { .. } => None,
        };
        Arc::new(Self {
            shared,
            role,
            config,
            paths,
            services: Mutex::default(),
            last_reload: Mutex::default(),
            history: Mutex::default(),
            started: Instant::now(),
        })
    }

    pub fn set_services(&self, listening: Vec<String>, publishers: Vec<Arc<Publisher>>) {
        *lock(&self.services) = (listening, publishers);
    }

    pub(super) fn listening(&self) -> Vec<String> {
        lock(&self.services).0.clone()
    }

    pub fn last_reload(&self) -> Reload {
        lock(&self.last_reload).clone()
    }

    pub fn set_last_reload(&self, reload: Reload) {
        *lock(&self.last_reload) = reload;
    }

    pub(super) fn exit(&self) -> Option<&Exit> {
        match &self.role {
            Running::Client { exit, .. } => Some(exit),
            Running::Server { .. } => None,
        }
    }

    fn transparent_error(&self) -> Option<String> {
        let Running::Client {
            transparent, exit, ..
        } = &self.role
        else {
            return None;
        };
        let outcome = match exit.when_down() {
            WhenDown::Block => "the LAN is blocked",
            WhenDown::Direct => "the LAN goes direct, outside the tunnel",
        };
        Some(format!("{outcome}: {}", transparent.obstacle()?))
    }

    pub(super) fn role(&self) -> Role {
        self.exit().map_or(Role::Server, |_| Role::Client)
    }

    pub async fn keep_history(self: Arc<Self>) {
        loop {
            let servers = self
                .exit()
                .and_then(tunnel_status)
                .map(|tunnel| tunnel.servers);
            let (time, paths, accounts) = (self.uptime_s(), self.paths(), self.accounts());
            let traffic = accounts.iter().map(|account| {
                let traffic = account.roster.traffic();
                (account.name(), [traffic.sent.get(), traffic.received.get()])
            });
            self.history()
                .record_links(time, &paths, &servers.unwrap_or_default());
            self.history().record_clients(time, traffic);
            sleep(SAMPLE_INTERVAL).await;
        }
    }

    pub(super) fn history(&self) -> MutexGuard<'_, History> {
        lock(&self.history)
    }

    fn uptime_s(&self) -> f64 {
        self.started.elapsed().as_millis() as f64 / 1e3
    }

    fn accounts(&self) -> Arc<[Arc<Account>]> {
        match &self.role {
            Running::Client { .. } => Arc::default(),
            Running::Server { accounts, .. } => accounts.all(),
        }
    }

    /// Each link's status, without the rates and warnings that come from the history.
    pub fn paths(&self) -> Vec<PathStatus> {
        let read = |(paths, exit): (&Paths, &Exit)| paths.read(&exit.tunnel);
        self.paths
            .as_ref()
            .zip(self.exit())
            .map(read)
            .unwrap_or_default()
    }

    pub fn status(&self) -> Status {
        let (mut paths, counters) = (
            self.paths(),
            usage::interface_counters().unwrap_or_default(),
        );
        for path in paths.iter_mut().filter(|path| path.cap_bytes.is_none()) {
            path.used_bytes = counters.get(&path.name).copied().unwrap_or(0);
        }
        let mut clients = Vec::from_iter(
            self.accounts()
                .iter()
                .map(|it| client_status(it, &self.shared)),
        );
        let history = self.history();
        paths
            .iter_mut()
            .for_each(|path| history.complete_path(path));
        clients
            .iter_mut()
            .for_each(|client| history.complete_client(client));

        let (stack, tally, settings) = (
            &self.shared.stack,
            &self.shared.tally,
            self.shared.settings().clone(),
        );
        let published = lock(&self.services)
            .1
            .iter()
            .map(|it| (&**it).into())
            .collect();
        let tunnel_counters = [
            ("tunnel_handshakes_failed", tally.handshakes_failed.get()),
            (
                "tunnel_destinations_refused",
                tally.destinations_refused.get(),
            ),
        ];
        let stack_counters = stack.counters();
        let counters = stack_counters.iter().chain(tunnel_counters);
        Status {
            version: env!("CARGO_PKG_VERSION").into(),
            role: self.role().to_string(),
            carrier: settings.carrier.first().to_string(),
            scheduler: settings.scheduler.to_string(),
            cc: settings.cc.to_string(),
            offload: stack.offloads(),
            uptime_s: self.uptime_s(),
            draining: self.shared.is_draining(),
            listening: self.listening(),
            reload: self.last_reload(),
            paths,
            tunnel: self.exit().and_then(tunnel_status),
            transparent_error: self.transparent_error(),
            published,
            clients,
            outages: history.outages(),
            datagrams: DatagramStatus::of(&self.shared, self.exit().map(|exit| &*exit.datagrams)),
            connections: Connections {
                open: self.shared.connections.taken(),
                limit: self.shared.connections.limit(),
                total: tally.relayed.get(),
                reset: tally.reset.get(),
                refused: tally.refused.get(),
                per_worker: stack.connections_per_worker(),
            },
            objects: Objects {
                declared: tally.objects.get(),
                bytes: tally.object_bytes.get(),
                largest: tally.largest_object.get(),
            },
            counters: counters
                .map(|(name, value)| (name.to_owned(), value))
                .collect(),
        }
    }
}

/// `None` for a client that only forwards.
fn tunnel_status(exit: &Exit) -> Option<TunnelStatus> {
    let (warm, when_down, servers) = (exit.tunnel.warm(), exit.when_down(), exit.tunnel.servers());
    let servers = servers.borrow();
    Some(TunnelStatus {
        active: servers.active().or(servers.reports.first())?.into(),
        warm,
        when_down: when_down.to_string(),
        servers: servers.reports.iter().map(ServerStatus::from).collect(),
    })
}

impl From<&Publisher> for PublishedStatus {
    fn from(publisher: &Publisher) -> Self {
        let (state, error) = match publisher.outcome() {
            None => ("connecting", None),
            Some(Ok(())) => ("up", None),
            Some(Err(cause)) => ("refused", Some(cause.into())),
        };
        Self {
            port: publisher.spec.port.to_string(),
            to: publisher.spec.to.to_string(),
            state: state.into(),
            error,
        }
    }
}

fn client_status(account: &Account, shared: &Shared) -> ClientStatus {
    let roster = &account.roster;
    ClientStatus {
        name: account.name(),
        online_s: roster.present_for().map(|time| time.as_secs()),
        links: roster.peer_addresses().into_iter().collect(),
        connections: account.open_connections(shared),
        ports: account.ports().iter().map(ToString::to_string).collect(),
        bytes_sent: roster.traffic().sent.get(),
        bytes_received: roster.traffic().received.get(),
        ..ClientStatus::default()
    }
}

impl From<&Report> for ServerStatus {
    fn from(report: &Report) -> Self {
        let state = match report.health {
            Health::Unknown => "connecting",
            Health::Up => "up",
            Health::Failing(_) | Health::Silent(_) => "down",
        };
        Self {
            server: report.server.to_string(),
            state: state.into(),
            error: report.health.cause().map(String::from),
        }
    }
}
