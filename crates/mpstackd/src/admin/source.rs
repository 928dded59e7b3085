//! Gathers the status from the daemon's parts.

use std::{
    sync::{Arc, Mutex, MutexGuard},
    time::{Duration, Instant},
};

use tokio::{sync::watch, time::sleep};

use super::{
    datagrams::DatagramStatus,
    history::History,
    paths::Paths,
    status::{
        ClientStatus, Connections, Objects, PathStatus, PublishedStatus, ServerStatus, Status,
        TunnelStatus,
    },
};
use crate::{
    config::Settings,
    datagrams::Switch,
    ingress::publish::Publisher,
    lock,
    shared::Shared,
    tunnel::{Account, Accounts, Client, Health, Report},
    usage,
};

const SAMPLE_INTERVAL: Duration = Duration::from_secs(1);

pub struct Source {
    shared: Arc<Shared>,
    settings: watch::Receiver<Settings>,
    pub tunnel: Option<Arc<Client>>,
    pub accounts: Option<Arc<Accounts>>,
    pub publishers: Vec<Arc<Publisher>>,
    pub datagrams: Option<Arc<Switch>>,
    paths: Paths,
    history: Mutex<History>,
    started: Instant,
}

impl Source {
    pub fn new(shared: Arc<Shared>, settings: watch::Receiver<Settings>, paths: Paths) -> Self {
        Self {
            shared,
            settings,
            tunnel: None,
            accounts: None,
            publishers: Vec::new(),
            datagrams: None,
            paths,
            history: Mutex::default(),
            started: Instant::now(),
        }
    }

    pub async fn keep_history(self: Arc<Self>) {
        loop {
            let servers = self.tunnel.as_deref().map(Client::servers);
            let servers = servers
                .map(|all| Vec::from_iter(all.borrow().reports.iter().map(ServerStatus::from)));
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
        let accounts = self.accounts.as_ref().map(|accounts| accounts.all());
        accounts.unwrap_or_default()
    }

    /// Each link's status, without the rates and warnings that come from the history.
    pub fn paths(&self) -> Vec<PathStatus> {
        self.paths.read(self.tunnel.as_deref())
    }

    pub fn status(&self) -> Status {
        let (mut paths, counters) = (
            self.paths(),
            usage::interface_counters().unwrap_or_default(),
        );
        for path in paths.iter_mut().filter(|path| path.cap_bytes.is_none()) {
            path.used_bytes = counters.get(&path.name).copied().unwrap_or(0);
        }
        let mut clients =
            Vec::from_iter(self.accounts().iter().map(|it| ClientStatus::from(&**it)));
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
            self.settings.borrow(),
        );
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
            role: settings
                .role
                .map(|role| role.to_string())
                .unwrap_or_default(),
            carrier: settings.carrier.to_string(),
            scheduler: settings.scheduler.to_string(),
            cc: settings.cc.to_string(),
            offload: stack.offloads(),
            uptime_s: self.uptime_s(),
            draining: self.shared.is_draining(),
            paths,
            tunnel: self
                .tunnel
                .as_deref()
                .map(|client| tunnel_status(client, &settings)),
            published: self.publishers.iter().map(|it| (&**it).into()).collect(),
            clients,
            outages: history.outages(),
            datagrams: DatagramStatus::of(&self.shared, self.datagrams.as_deref()),
            connections: Connections {
                open: self.shared.open_connections(),
                limit: self.shared.limit,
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

fn tunnel_status(client: &Client, settings: &Settings) -> TunnelStatus {
    let (warm, servers) = (client.warm(), client.servers());
    let servers = servers.borrow();
    TunnelStatus {
        active: servers.active().unwrap_or(&servers.reports[0]).into(),
        warm,
        when_down: settings.when_down.unwrap_or_default().to_string(),
        servers: servers.reports.iter().map(ServerStatus::from).collect(),
    }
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

impl From<&Account> for ClientStatus {
    fn from(account: &Account) -> Self {
        let roster = &account.roster;
        Self {
            name: account.name(),
            online_s: roster.present_for().map(|time| time.as_secs()),
            links: roster.peer_addresses().into_iter().collect(),
            connections: account.open_connections(),
            ports: account.ports().iter().map(ToString::to_string).collect(),
            bytes_sent: roster.traffic().sent.get(),
            bytes_received: roster.traffic().received.get(),
            ..Self::default()
        }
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
