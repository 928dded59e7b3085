//! Gathers the status from the daemon's parts.

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use mpstack::{UplinkState, UplinkStatus};
use tokio::{sync::watch, time::sleep};

use super::{
    datagrams::DatagramStatus,
    history::History,
    status::{
        ClientStatus, Connections, Objects, PathStatus, PublishedStatus, ServerStatus, Status,
        TunnelStatus,
    },
    totals::{self, Totals},
};
use crate::{
    config::{Settings, Uplink},
    datagrams::Switch,
    ingress::publish::Publisher,
    shared::Shared,
    tunnel::{Account, Accounts, Client, Health, LinkGauges, Report},
    usage::{self, Usage},
};

const SAMPLE_INTERVAL: Duration = Duration::from_secs(1);

pub struct Source {
    shared: Arc<Shared>,
    settings: watch::Receiver<Settings>,
    pub tunnel: Option<Arc<Client>>,
    pub accounts: Option<Arc<Accounts>>,
    pub publishers: Vec<Arc<Publisher>>,
    pub datagrams: Option<Arc<Switch>>,
    usage: Arc<Usage>,
    history: Mutex<History>,
    totals: Mutex<Totals>,
    started: Instant,
}

impl Source {
    pub fn new(
        shared: Arc<Shared>,
        settings: watch::Receiver<Settings>,
        usage: Arc<Usage>,
    ) -> Self {
        Self {
            shared,
            settings,
            tunnel: None,
            accounts: None,
            publishers: Vec::new(),
            datagrams: None,
            usage,
            history: Mutex::default(),
            totals: Mutex::default(),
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
        self.history.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn uptime_s(&self) -> f64 {
        self.started.elapsed().as_millis() as f64 / 1e3
    }

    fn accounts(&self) -> Arc<[Arc<Account>]> {
        let accounts = self.accounts.as_ref().map(|accounts| accounts.all());
        accounts.unwrap_or_default()
    }

    fn add_cost(&self, path: &mut PathStatus, uplink: &Uplink) {
        path.metered = uplink.costs_by_the_byte();
        if let Some((cap, used)) = uplink.cap.zip(self.usage.used(uplink)) {
            (path.cap_bytes, path.used_bytes) = (Some(cap.0), used);
            let percent = used.saturating_mul(100) / cap.0;
            let is_near = (usage::WARN_AT_PERCENT..100).contains(&percent);
            path.warning = is_near.then(|| format!("{percent}% of its cap is used"));
        }
    }

    /// Without what only the history knows.
    pub fn paths(&self) -> Vec<PathStatus> {
        let uplinks = self.shared.stack.uplinks().into_iter();
        let mut paths: Vec<_> = uplinks.map(PathStatus::from).collect();
        let gauged = self
            .tunnel
            .as_deref()
            .map(Client::links)
            .unwrap_or_default();
        let passing = self.shared.datagrams.uplinks();
        for path in paths.iter_mut().filter(|path| path.works()) {
            let tried = passing.iter().filter(|(name, _)| *name == path.name);
            path.udp = tried.map(|&(_, passes)| passes).max();
            if let Some(gauges) = gauged
                .iter()
                .find(|it| path.addresses.contains(&it.subflow.local.ip()))
            {
                add_gauges(path, gauges);
            }
        }
        let chosen = self.settings.borrow().path.clone();
        let payloads = self.shared.datagrams.payloads();
        let mut totals = self.totals.lock().unwrap_or_else(PoisonError::into_inner);
        for path in &mut paths {
            let its = payloads
                .iter()
                .filter(|(ip, _)| path.addresses.contains(ip));
            let datagrams = its.map(|&(_, bytes)| bytes).reduce(totals::add);
            let tcp = [path.bytes_sent, path.bytes_received];
            [path.bytes_sent, path.bytes_received] = totals.read(&path.name, tcp, datagrams);
        }
        let has_cap = |name: &str| chosen.iter().any(|it| it.cap.is_some() && it.covers(name));
        totals.retain(|name| has_cap(name) || paths.iter().any(|path| path.name == name));
        for (place, uplink) in chosen.iter().enumerate() {
            // The stack knows nothing of a link that is at its cap.
            if self.usage.left(uplink) == Some(0) {
                paths.retain(|path| !uplink.covers(&path.name));
                let [bytes_sent, bytes_received] = totals.sum(|name| uplink.covers(name));
                paths.insert(
                    place.min(paths.len()),
                    PathStatus {
                        name: uplink.spec.interface().into(),
                        state: PathStatus::CAPPED.into(),
                        reason: Some("it has reached its cap, until its reset day".into()),
                        backup: uplink.spec.is_backup(),
                        bytes_sent,
                        bytes_received,
                        ..PathStatus::default()
                    },
                );
            }
            for path in paths.iter_mut().filter(|path| uplink.covers(&path.name)) {
                self.add_cost(path, uplink);
            }
        }
        let Some(servers) = self.tunnel.as_deref().map(Client::servers) else {
            return paths;
        };
        let servers = servers.borrow();
        let is_silent = |report: &Report| matches!(report.health, Health::Silent(_));
        if servers.reports.iter().all(is_silent) {
            let server = &servers.reports[0].server;
            let reason = format!("the server {server} answers over no link");
            for path in &mut paths {
                if path.works() || path.state == UplinkState::Silent.name() {
                    path.state = PathStatus::NO_SERVER.into();
                    (path.reason, path.fix) = (Some(reason.clone()), None);
                }
            }
        }
        paths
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

fn add_gauges(path: &mut PathStatus, gauges: &LinkGauges) {
    let LinkGauges {
        subflow,
        down,
        read_at,
    } = gauges;
    // The stack's figure may be that of a subflow that only receives, and so times nothing.
    if read_at.elapsed() < 3 * SAMPLE_INTERVAL {
        path.rtt_ms = subflow.srtt.as_micros() as f64 / 1e3;
    }
    let mbit = |bits_per_second: u64| (bits_per_second / 1000) as f32 / 1e3;
    path.up_capacity_mbit = subflow.capacity.map(mbit);
    path.down_capacity_mbit = down.and_then(|down| down.capacity).map(mbit);
    (path.up_loss, path.down_loss) = (Some(subflow.loss), down.map(|down| down.loss));
    path.idle_rtt_ms = Some(subflow.min_rtt.as_micros() as f64 / 1e3);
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

impl From<UplinkStatus> for PathStatus {
    fn from(uplink: UplinkStatus) -> Self {
        Self {
            name: uplink.name,
            state: uplink.state.to_string(),
            reason: uplink.cause,
            fix: uplink.fix,
            backup: uplink.backup,
            addresses: uplink.addresses,
            rtt_ms: uplink.rtt.unwrap_or_default().as_micros() as f64 / 1e3,
            bytes_sent: uplink.bytes_sent,
            bytes_received: uplink.bytes_received,
            subflows: uplink.subflows,
            local_queue: uplink.local_queue,
            ..Self::default()
        }
    }
}
