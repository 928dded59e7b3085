//! Gathers the status from the daemon's parts.

use std::{
    path::PathBuf,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use tokio::{
    task::{JoinHandle, spawn_blocking},
    time::{MissedTickBehavior, interval},
};

use super::{
    datagrams::DatagramStatus,
    paths::Paths,
    recorder::Recorder,
    status::{
        ClientStatus, Connections, DevicePath, DeviceStatus, Objects, Outage, PathStatus,
        PublishedStatus, Reload, ServerStatus, Status, TunnelStatus,
    },
};
use crate::{
    config::{Rank, Role, WhenDown},
    daemon::Running,
    devices::{Links, Record},
    history::{self, scenario::Recording},
    ingress::{Exit, publish::Publisher},
    lock,
    shared::Shared,
    tunnel::{Account, Health, Report},
    usage,
};

const SAMPLE_INTERVAL: Duration = Duration::from_secs(1);
/// The latest that the status lists.
const MAX_OUTAGES: usize = 100;

pub struct Source {
    pub(super) shared: Arc<Shared>,
    role: Running,
    /// The file that the daemon was started with.
    pub(super) config: Option<PathBuf>,
    /// A client's.
    paths: Option<Paths>,
    services: Mutex<(Vec<String>, Vec<Arc<Publisher>>)>,
    last_reload: Mutex<Reload>,
    recorder: Recorder,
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
        let recorder = match &role {
            Running::Client { settings, exit, .. } => {
                Recorder::of_client(&settings.borrow().state_dir, exit.devices.clone())
            }
            Running::Server { .. } => Recorder::default(),
        };
        Arc::new(Self {
            shared,
            role,
            config,
            paths,
            services: Mutex::default(),
            last_reload: Mutex::default(),
            recorder,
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
        let mut ticks = interval(SAMPLE_INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut storing, mut is_due) = (None::<JoinHandle<()>>, false);
        loop {
            ticks.tick().await;
            let servers = self
                .exit()
                .and_then(tunnel_status)
                .map(|tunnel| tunnel.servers);
            let (time, paths, accounts) = (self.uptime_s(), self.paths(), self.accounts());
            let traffic = accounts.iter().map(|account| {
                let traffic = account.registry.traffic();
                (account.name(), [traffic.sent.get(), traffic.received.get()])
            });
            self.settle_devices(&paths);
            let servers = servers.unwrap_or_default();
            is_due |= (self.recorder).sample((time, history::now()), &paths, &servers, traffic);
            // Writing to flash can take seconds.
            if is_due && storing.as_ref().is_none_or(JoinHandle::is_finished) {
                let source = self.clone();
                (storing, is_due) = (Some(spawn_blocking(move || source.recorder.store())), false);
            }
        }
    }

    /// Blocks.
    pub fn store_history(&self) {
        self.recorder.store();
    }

    fn settle_devices(&self, paths: &[PathStatus]) {
        let addresses = paths
            .iter()
            .flat_map(|path| path.addresses.iter().map(|&ip| (ip, path.name.clone())));
        let preferred = paths.iter().min_by_key(|path| !path.works());
        let links = Links {
            by_address: addresses.collect(),
            preferred: preferred.map(|path| path.name.clone()).unwrap_or_default(),
        };
        if let Some(exit) = self.exit() {
            exit.devices.settle(links, self.shared.datagrams.payloads());
        }
    }

    pub(super) fn last_hour(&self) -> String {
        self.recorder.last_hour(self.uptime_s())
    }

    pub(super) fn timeline(&self, seconds: i64) -> String {
        let history = self.recorder.history();
        serde_json::to_string(&history.timeline(history::now() as i64, seconds)).unwrap_or_default()
    }

    /// The links that exist now come first, in their order.
    pub(super) fn recordings(&self, from: i64, to: i64) -> Vec<Recording> {
        let (paths, history) = (self.paths(), self.recorder.history());
        let place = |name: &str| paths.iter().position(|path| path.name == name);
        let links = history.between(from, to).into_iter();
        let mut links = Vec::from_iter(links.map(|(name, samples)| Recording {
            name: name.into(),
            backup: place(name).is_some_and(|place| paths[place].backup),
            samples,
        }));
        links.sort_by_key(|link| place(&link.name).ok_or(()));
        links
    }

    fn outages(&self) -> Vec<Outage> {
        let (history, started_at) = (self.recorder.history(), history::now() - self.uptime_s());
        let since_start = |time| (f64::from(time) - started_at).round();
        let latest = history.outages().take(MAX_OUTAGES).map(|outage| Outage {
            name: outage.name.clone(),
            cause: outage.cause.clone(),
            began: outage.began,
            ended: outage.ended,
            began_s: since_start(outage.began),
            ended_s: outage.ended.map(since_start),
        });
        latest.collect()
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
        self.settle_devices(&paths);
        let devices = self.exit().into_iter().flat_map(|exit| exit.devices.list());
        let history = &self.recorder;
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
            devices: devices.map(device_status).collect(),
            outages: self.outages(),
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

fn device_status((record, rank): (Record, Rank)) -> DeviceStatus {
    let ([bytes_sent, bytes_received], [up_mbit, down_mbit]) = (record.total(), record.mbit);
    let path = |(name, [bytes_sent, bytes_received]): (String, [u64; 2])| DevicePath {
        name,
        bytes_sent,
        bytes_received,
    };
    DeviceStatus {
        id: record.id.to_string(),
        name: record.label(),
        priority: rank.to_string(),
        addresses: record.addresses,
        down_mbit,
        up_mbit,
        bytes_sent,
        bytes_received,
        paths: record.links.into_iter().map(path).collect(),
    }
}

fn client_status(account: &Account, shared: &Shared) -> ClientStatus {
    let registry = &account.registry;
    ClientStatus {
        name: account.name(),
        online_s: registry.present_for().map(|time| time.as_secs()),
        links: registry.peer_addresses().into_iter().collect(),
        connections: account.open_connections(shared),
        ports: account.ports().iter().map(ToString::to_string).collect(),
        bytes_sent: registry.traffic().sent.get(),
        bytes_received: registry.traffic().received.get(),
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
