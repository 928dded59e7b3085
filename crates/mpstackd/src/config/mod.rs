//! The daemon's settings. One struct defines both the flags and the config file's keys.

mod file;
mod machine;
mod spelling;
#[cfg(test)]
mod tests;
pub mod text;
mod uplink;
mod validate;
mod values;

use std::path::PathBuf;

use mpstack::{Carrier, CongestionControl, PathSpec, SchedulerFactory, SchedulerKind, sched::Auto};
use serde::{Deserialize, Serialize};

use crate::net::{Destination, Ports};
pub use file::{load, parse};
use spelling::{as_text, list, one_or_list};
pub use uplink::{Cap, Uplink};
pub use values::{
    Announced, ClientEntry, LocalAddress, Mapping, OnOff, Publish, Range, Role, WhenDown,
};

const CLIENT: &str = "Client";
const SERVER: &str = "Server";
const TUNING: &str = "Tuning";
const LIMITS: &str = "Limits";

#[derive(Clone, clap::Args, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
#[command(about = None, long_about = None)]
pub struct Settings {
    #[arg(skip)]
    pub role: Option<Role>,

    /// The tunnel's key, from `mpstackd keygen`; the same file at both ends
    #[arg(long, value_name = "FILE")]
    pub key_file: Option<PathBuf>,
    /// Serve the status page, /status and /metrics here
    #[arg(long, value_name = "[ADDR:]PORT")]
    pub admin: Option<LocalAddress>,
    /// tun: standard Multipath TCP. udp: the same inside UDP, without privilege; set it at both ends
    #[arg(long, value_name = "NAME", default_value_t)]
    #[serde(with = "as_text")]
    pub carrier: Carrier,
    /// On a client, whether the transparent modes take UDP and ping [default: off]. On a server,
    /// whether the tunnel carries any [default: on]
    #[arg(long, value_name = "on|off")]
    pub datagrams: Option<OnOff>,
    /// error, warn, info, debug or trace
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    #[serde(with = "as_text")]
    pub log_level: tracing::Level,

    /// An uplink, by name or by a pattern such as 'wwan*' [default: all with a default route]
    #[arg(long, value_name = "IFACE[,backup][,metered][,cap=SIZE][,reset-day=N]", help_heading = CLIENT)]
    #[serde(deserialize_with = "list", skip_serializing_if = "Vec::is_empty")]
    pub path: Vec<Uplink>,
    /// Where the use of capped links is kept [default: /var/lib/mpstackd]
    #[arg(long, value_name = "DIR", help_heading = CLIENT)]
    pub state_dir: Option<PathBuf>,
    /// Start even if a named uplink does not exist yet
    #[arg(long, help_heading = CLIENT)]
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub allow_absent_paths: bool,
    /// Accept TCP here and carry it, unencrypted, to any server as Multipath TCP
    #[arg(long, value_name = "[LOCAL:]PORT=REMOTE:PORT", help_heading = CLIENT)]
    #[serde(deserialize_with = "list", skip_serializing_if = "Vec::is_empty")]
    pub forward: Vec<Mapping>,
    /// The far end of the encrypted tunnel; repeat it for others that take over, in this order
    #[arg(long, value_name = "HOST:PORT", help_heading = CLIENT)]
    #[serde(deserialize_with = "list", serialize_with = "one_or_list")]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub server: Vec<Destination>,
    /// While no server answers, fail new connections at once or make them outside the tunnel
    /// [default: block]
    #[arg(long, value_name = "block|direct", help_heading = CLIENT)]
    pub when_down: Option<WhenDown>,
    /// Offer the tunnel as a SOCKS5 proxy
    #[arg(long, value_name = "[ADDR:]PORT", help_heading = CLIENT)]
    pub socks: Option<LocalAddress>,
    /// Offer the tunnel as an HTTP proxy
    #[arg(long, value_name = "[ADDR:]PORT", help_heading = CLIENT)]
    pub http_proxy: Option<LocalAddress>,
    /// Send all TCP that arrives on this interface through the tunnel; repeatable
    #[arg(long, value_name = "LAN_IFACE", help_heading = CLIENT)]
    #[serde(deserialize_with = "list", serialize_with = "one_or_list")]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub transparent: Vec<String>,
    /// Send this machine's own traffic through the tunnel
    #[arg(long, help_heading = CLIENT)]
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub transparent_host: bool,
    /// Accept UDP here and carry it through the tunnel to HOST, as the server sees it
    #[arg(long, value_name = "[LOCAL:]PORT=HOST:PORT", help_heading = CLIENT)]
    #[serde(deserialize_with = "list", skip_serializing_if = "Vec::is_empty")]
    pub forward_udp: Vec<Mapping>,
    /// Destinations that --transparent leaves to the ordinary route
    #[arg(long, value_name = "CIDR", help_heading = CLIENT)]
    #[serde(deserialize_with = "list", skip_serializing_if = "Vec::is_empty")]
    pub bypass: Vec<Range>,
    /// Devices on the LAN that --transparent leaves to the ordinary route
    #[arg(long, value_name = "CIDR", help_heading = CLIENT)]
    #[serde(deserialize_with = "list", skip_serializing_if = "Vec::is_empty")]
    pub bypass_source: Vec<Range>,
    /// Have a port of the server lead to a host on this side
    #[arg(long, value_name = "PORT[/udp]=HOST:PORT", help_heading = CLIENT)]
    #[serde(deserialize_with = "list", skip_serializing_if = "Vec::is_empty")]
    pub publish: Vec<Publish>,
    /// Tunnel connections to keep ready [default: 8]
    #[arg(long, value_name = "COUNT", help_heading = CLIENT)]
    pub warm: Option<usize>,
    /// The same, for two minutes after each new flow [default: --warm if that is given; else 48, or 8
    /// with a backup or metered link]
    #[arg(long, value_name = "COUNT", help_heading = CLIENT)]
    pub warm_busy: Option<usize>,

    /// Accept Multipath TCP or TCP here, from anyone, and carry it to a TCP backend
    #[arg(long, value_name = "ADDR:PORT=BACKEND:PORT", help_heading = SERVER)]
    #[serde(deserialize_with = "list", skip_serializing_if = "Vec::is_empty")]
    pub expose: Vec<Mapping>,
    /// Accept the encrypted tunnel here
    #[arg(long, value_name = "ADDR:PORT", help_heading = SERVER)]
    pub listen: Option<LocalAddress>,
    /// Let the tunnel reach these loopback, private, link-local or own addresses
    #[arg(long, value_name = "CIDR", help_heading = SERVER)]
    #[serde(deserialize_with = "list", skip_serializing_if = "Vec::is_empty")]
    pub allow: Vec<Range>,
    /// The ports that holders of --key-file may publish, such as 2222,8100-8109 [default: none]
    #[arg(long, value_name = "PORTS", help_heading = SERVER)]
    pub ports: Option<Ports>,
    #[arg(skip)]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub client: Vec<ClientEntry>,
    /// Tell clients of another address or port that reaches this very server
    #[arg(long, value_name = "ADDR[:PORT]", help_heading = SERVER)]
    #[serde(deserialize_with = "list", skip_serializing_if = "Vec::is_empty")]
    pub announce: Vec<Announced>,
    /// Have clients join only announced addresses, as behind a load balancer
    #[arg(long, help_heading = SERVER)]
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub deny_initial_joins: bool,

    /// Decides which path carries each byte that this end sends
    #[arg(long, value_name = "NAME", default_value_t, help_heading = TUNING)]
    #[arg(long_help = choices("Decides which path carries each byte that this end sends", SchedulerKind::ALL))]
    #[serde(with = "as_text")]
    pub scheduler: SchedulerKind,
    /// The most that `auto` sends twice to save time, in percent of what this end sends
    /// [default: 1, and more for small objects]
    #[arg(long, value_name = "PERCENT", help_heading = TUNING)]
    pub duplicates: Option<u8>,
    /// Congestion control
    #[arg(long, value_name = "NAME", default_value_t, help_heading = TUNING)]
    #[arg(long_help = choices("Congestion control", CongestionControl::ALL))]
    #[serde(with = "as_text")]
    pub cc: CongestionControl,
    /// Segmentation and checksum offloads
    #[arg(long, value_name = "on|off", default_value_t = Self::default().offload, help_heading = TUNING)]
    pub offload: OnOff,
    /// Ask for DSS checksums, which catch middleboxes that rewrite payload
    #[arg(long, value_name = "on|off", default_value_t = Self::default().checksum, help_heading = TUNING)]
    #[arg(num_args = 0..=1, default_missing_value = "on")]
    pub checksum: OnOff,
    /// Threads that share the connections
    #[arg(long, value_name = "COUNT", default_value_t = Self::default().workers, help_heading = TUNING)]
    pub workers: usize,

    /// Connections relayed at once; more are refused
    #[arg(long, value_name = "COUNT", default_value_t = Self::default().max_connections, help_heading = LIMITS)]
    pub max_connections: usize,
    /// Memory for all send and receive buffers together, in MiB; by default a quarter of the
    /// machine's, up to 1024
    #[arg(long, value_name = "MIB", default_value_t = Self::default().max_memory, help_heading = LIMITS)]
    pub max_memory: usize,
    /// Subflows of one connection
    #[arg(long, value_name = "COUNT", default_value_t = Self::default().max_subflows, help_heading = LIMITS)]
    pub max_subflows: usize,
    /// How long a connection may go without any working path before it fails
    #[arg(long, value_name = "SECONDS", default_value_t = Self::default().timeout, help_heading = LIMITS)]
    pub timeout: u32,
    /// How long open connections get to finish after SIGTERM or SIGINT
    #[arg(long, value_name = "SECONDS", default_value_t = Self::default().drain, help_heading = LIMITS)]
    pub drain: u32,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            role: None,
            key_file: None,
            admin: None,
            carrier: Carrier::default(),
            log_level: tracing::Level::INFO,
            path: Vec::new(),
            state_dir: None,
            allow_absent_paths: false,
            forward: Vec::new(),
            server: Vec::new(),
            when_down: None,
            socks: None,
            http_proxy: None,
            transparent: Vec::new(),
            bypass_source: Vec::new(),
            publish: Vec::new(),
            ports: None,
            client: Vec::new(),
            bypass: Vec::new(),
            transparent_host: false,
            forward_udp: Vec::new(),
            datagrams: None,
            warm: None,
            warm_busy: None,
            expose: Vec::new(),
            listen: None,
            allow: Vec::new(),
            announce: Vec::new(),
            deny_initial_joins: false,
            scheduler: SchedulerKind::default(),
            duplicates: None,
            cc: CongestionControl::default(),
            offload: OnOff(true),
            checksum: OnOff(false),
            workers: 1,
            max_connections: 65_536,
            max_memory: machine::default_memory(),
            max_subflows: mpstack::sched::MAX_PATHS,
            timeout: 120,
            drain: 5,
        }
    }
}

impl Settings {
    /// The flags of both roles.
    fn flags() -> clap::Command {
        <Self as clap::Args>::augment_args(clap::Command::new(""))
    }

    /// Whether any link should see as little idle traffic as possible.
    pub fn spares_a_link(&self) -> bool {
        self.path
            .iter()
            .any(|uplink| uplink.spec.is_metered() || uplink.spec.is_backup())
    }

    pub fn paths(&self) -> Vec<PathSpec> {
        self.path.iter().map(|uplink| uplink.spec.clone()).collect()
    }

    pub fn state_dir(&self) -> PathBuf {
        self.state_dir.clone().unwrap_or("/var/lib/mpstackd".into())
    }

    pub fn scheduler_factory(&self) -> SchedulerFactory {
        match (self.scheduler, self.duplicates) {
            (SchedulerKind::Auto, Some(percent)) => SchedulerFactory::new(move || {
                Box::new(Auto::default().duplicate_budget(f64::from(percent) / 100.0))
            }),
            (kind, _) => kind.into(),
        }
    }

    /// The keys whose values differ between the two.
    pub fn differences(&self, other: &Self) -> Vec<String> {
        let table = |settings| toml::Table::try_from(settings).unwrap_or_default();
        let (ours, theirs) = (table(self), table(other));
        let only_theirs = theirs.keys().filter(|key| !ours.contains_key(*key));
        let keys = ours.keys().chain(only_theirs);
        keys.filter(|key| ours.get(*key) != theirs.get(*key))
            .cloned()
            .collect()
    }
}

fn choices(help: &str, names: &[impl ToString]) -> String {
    let names: Vec<_> = names.iter().map(ToString::to_string).collect();
    format!("{help}: {}", names.join(", "))
}
