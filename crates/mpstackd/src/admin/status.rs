//! One snapshot of the daemon, from which the JSON, the table, the page and the metrics all come.

use std::{collections::BTreeMap, net::IpAddr};

use mpstack::UplinkState;
use serde::{Deserialize, Serialize};

use super::datagrams::DatagramStatus;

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
    /// `name=address` for each way in and listener.
    pub listening: Vec<String>,
    pub reload: Reload,
    pub paths: Vec<PathStatus>,
    pub tunnel: Option<TunnelStatus>,
    /// What keeps `--transparent` from taking a LAN, and its fix.
    pub transparent_error: Option<String>,
    pub published: Vec<PublishedStatus>,
    pub clients: Vec<ClientStatus>,
    pub devices: Vec<DeviceStatus>,
    pub outages: Vec<Outage>,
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
    /// What the user calls it.
    pub label: Option<String>,
    /// The one that the tunnel uses on it.
    pub carrier: String,
    pub backup: bool,
    pub overflow: bool,
    pub interactive: bool,
    pub addresses: Vec<IpAddr>,
    /// Zero until it has been measured.
    pub rtt_ms: f64,
    pub bytes_sent: u64,
    pub bytes_received: u64,
    pub subflows: usize,
    pub local_queue: u32,
    /// Whether UDP passes on it, where datagrams have tried.
    pub udp: Option<bool>,
    /// What is wrong with it although it is in use.
    pub warning: Option<String>,
    /// Payload, over the last second.
    pub down_mbit: f32,
    pub up_mbit: f32,
    pub down_capacity_mbit: Option<f32>,
    pub up_capacity_mbit: Option<f32>,
    /// Fractions, from 0 to 1.
    pub down_loss: Option<f64>,
    pub up_loss: Option<f64>,
    pub idle_rtt_ms: Option<f64>,
    /// The round trip when it last carried more than half its capacity.
    pub loaded_rtt_ms: Option<f64>,
    /// It is marked so, or has a cap.
    pub metered: bool,
    /// By the interface's counters: in its period if it has a cap, and otherwise since it appeared.
    pub used_bytes: u64,
    pub cap_bytes: Option<u64>,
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

/// What became of the latest reload.
#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Reload {
    /// What was not applied, and why.
    pub problems: Vec<String>,
    /// The config's keys whose change waits for a restart.
    pub needs_restart: Vec<String>,
}

/// An outage of a link or a server.
#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Outage {
    pub name: String,
    pub cause: String,
    /// Seconds since 1970.
    pub began: u32,
    pub ended: Option<u32>,
    /// The same as seconds since the start, like `uptime_s`. They are negative for an earlier run.
    pub began_s: f64,
    pub ended_s: Option<f64>,
}

/// One of a client's users. Its bytes are payload in this period.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct DeviceStatus {
    /// Its hardware address, or else what stands for it.
    pub id: String,
    /// The one that it gave its DHCP server, or else an address.
    pub name: String,
    pub addresses: Vec<IpAddr>,
    pub priority: String,
    pub down_mbit: f32,
    pub up_mbit: f32,
    pub bytes_sent: u64,
    pub bytes_received: u64,
    pub paths: Vec<DevicePath>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct DevicePath {
    pub name: String,
    pub bytes_sent: u64,
    pub bytes_received: u64,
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
    pub down_mbit: f32,
    pub up_mbit: f32,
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

    pub const CAPPED: &str = "capped";

    pub fn works(&self) -> bool {
        [UplinkState::Up.name(), UplinkState::Backup.name()].contains(&&*self.state)
    }
}

impl Status {
    pub fn to_json(&self) -> String {
        serde_json::to_string_pretty(self).unwrap_or_default() + "\n"
    }
}
