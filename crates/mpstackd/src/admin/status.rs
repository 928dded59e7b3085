//! One snapshot of the daemon, from which the JSON, the table, the page and the metrics all come.

use std::{collections::BTreeMap, net::IpAddr, sync::Arc, time::Instant};

use mpstack::{UplinkState, UplinkStatus};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::datagrams::DatagramStatus;
use crate::{
    config::Settings,
    datagrams::Switch,
    ingress::publish::Publisher,
    shared::Shared,
    tunnel::{Account, Accounts, Client, Health, Report},
};

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Status {
    pub version: String,
    pub role: String,
    pub carrier: String,
    pub scheduler: String,
    pub cc: String,
    pub offload: bool,
    pub uptime_s: f64,
    pub draining: bool,
    pub paths: Vec<PathStatus>,
    pub tunnel: Option<TunnelStatus>,
    pub published: Vec<PublishedStatus>,
    pub clients: Vec<ClientStatus>,
    pub datagrams: Option<DatagramStatus>,
    pub connections: Connections,
    pub objects: Objects,
    pub counters: BTreeMap<String, u64>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct PathStatus {
    pub name: String,
    pub state: String,
    /// Why it is unused, in plain words.
    pub reason: Option<String>,
    pub fix: Option<String>,
    pub backup: bool,
    pub addresses: Vec<IpAddr>,
    /// Zero until it has been measured.
    pub rtt_ms: f64,
    pub bytes_sent: u64,
    pub bytes_received: u64,
    pub subflows: usize,
    pub local_queue: u32,
    /// Whether UDP passes on it, where datagrams have tried.
    pub udp: Option<bool>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct TunnelStatus {
    /// The server in use, or with none the first.
    #[serde(flatten)]
    pub active: ServerStatus,
    pub warm: usize,
    pub when_down: String,
    pub servers: Vec<ServerStatus>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct ServerStatus {
    pub server: String,
    pub state: String,
    pub error: Option<String>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Connections {
    pub open: usize,
    pub limit: usize,
    pub total: u64,
    pub reset: u64,
    pub refused: u64,
    /// What each worker of the stack holds, warm and closing connections included.
    pub per_worker: Vec<usize>,
}

/// One `--publish`.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct PublishedStatus {
    pub port: String,
    pub to: String,
    pub state: String,
    pub error: Option<String>,
}

/// The holders of one of a server's keys.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct ClientStatus {
    pub name: String,
    /// `None` while it is offline.
    pub online_s: Option<u64>,
    pub links: Vec<IpAddr>,
    pub connections: usize,
    pub ports: Vec<String>,
    pub bytes_sent: u64,
    pub bytes_received: u64,
}

/// The objects whose sizes were declared to the scheduler.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Objects {
    pub declared: u64,
    pub bytes: u64,
    pub largest: u64,
}

impl PathStatus {
    /// While every server is silent, nothing can be said of a link that looks connected.
    pub const NO_SERVER: &str = "no-server";

    pub fn works(&self) -> bool {
        [UplinkState::Up.name(), UplinkState::Backup.name()].contains(&&*self.state)
    }
}

impl Status {
    pub fn to_json(&self) -> String {
        serde_json::to_string_pretty(self).unwrap_or_default() + "\n"
    }
}

pub struct Source {
    shared: Arc<Shared>,
    settings: watch::Receiver<Settings>,
    pub tunnel: Option<Arc<Client>>,
    pub accounts: Option<Arc<Accounts>>,
    pub publishers: Vec<Arc<Publisher>>,
    pub datagrams: Option<Arc<Switch>>,
    started: Instant,
}

impl Source {
    pub fn new(shared: Arc<Shared>, settings: watch::Receiver<Settings>) -> Self {
        Self {
            shared,
            settings,
            tunnel: None,
            accounts: None,
            publishers: Vec::new(),
            datagrams: None,
            started: Instant::now(),
        }
    }

    pub fn clients(&self) -> Vec<ClientStatus> {
        let accounts = self.accounts.as_ref().map(|accounts| accounts.all());
        let accounts = accounts.unwrap_or_default();
        accounts.iter().map(|account| (&**account).into()).collect()
    }

    pub fn paths(&self) -> Vec<PathStatus> {
        let uplinks = self.shared.stack.uplinks().into_iter();
        let mut paths: Vec<_> = uplinks.map(PathStatus::from).collect();
        let passing = self.shared.datagrams.uplinks();
        for path in paths.iter_mut().filter(|path| path.works()) {
            let tried = passing.iter().filter(|(name, _)| *name == path.name);
            path.udp = tried.map(|&(_, passes)| passes).max();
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
            uptime_s: self.started.elapsed().as_millis() as f64 / 1e3,
            draining: self.shared.is_draining(),
            paths: self.paths(),
            tunnel: self
                .tunnel
                .as_deref()
                .map(|client| tunnel_status(client, &settings)),
            published: self.publishers.iter().map(|it| (&**it).into()).collect(),
            clients: self.clients(),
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
            udp: None,
        }
    }
}
