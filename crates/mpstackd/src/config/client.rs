//! A client's settings: as they are written, and as the daemon uses them.

use std::{
    collections::HashSet,
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};
use ipnet::IpNet;
use mpstack::PathSpec;
use serde::{Deserialize, Serialize};

use super::{
    Bypass, LocalAddress, Mac, Mapping, OnOff, Priority, Publish, Range, Service, Source, Uplink,
    WhenDown,
    rules::{Given, Needs, Spell, check_addresses, within},
    spelling::{list, one_or_list},
    values::networks,
};
use crate::net::Destination;

/// Each server costs a connection that stays open.
const MAX_SERVERS: usize = 16;
const DEFAULT_WARM: usize = 8;
/// More than the 40 or so connections that a large web page opens at once.
const DEFAULT_WARM_BUSY: usize = 48;

const WAYS_IN: &[&str] = &[
    "socks",
    "http_proxy",
    "transparent",
    "transparent_host",
    "forward_udp",
    "publish",
];
const NEEDS: Needs = &[
    (WAYS_IN, &["server"]),
    (
        &[
            "datagrams",
            "warm",
            "warm_busy",
            "when_down",
            "open_nat",
            "bypass",
            "priority",
            "leases",
        ],
        &["server"],
    ),
    (&["server"], &["key_file"]),
    (&["server"], WAYS_IN),
    (&["bypass_source"], &["transparent"]),
];

/// The flags, which are also the config file's keys. What was not given is empty.
#[derive(Clone, Default, clap::Args, Deserialize, Serialize)]
#[serde(default)]
#[command(about = None, long_about = None)]
pub struct ClientFlags {
    /// The tunnel's key, from `mpstackd keygen`; the same file at both ends
    #[arg(long, value_name = "FILE")]
    key_file: Option<PathBuf>,
    /// Serve the status page, /status and /metrics here
    #[arg(long, value_name = "[ADDR:]PORT")]
    admin: Option<LocalAddress>,
    /// An uplink, by name or by a pattern such as 'wwan*' [default: all with a default route]
    ///
    /// Its options are backup, metered, overflow, interactive, name=TEXT, cap=SIZE and reset-day=N.
    #[arg(long, value_name = "IFACE[,OPTION]...")]
    #[serde(deserialize_with = "list", skip_serializing_if = "Vec::is_empty")]
    path: Vec<Uplink>,
    /// Where the history and the use of capped links are kept [default: /var/lib/mpstackd]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// Start even if a named uplink does not exist yet
    #[arg(long)]
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    allow_absent_paths: bool,
    /// Accept TCP here and carry it, unencrypted, to any server as Multipath TCP
    #[arg(long, value_name = "[LOCAL:]PORT=REMOTE:PORT")]
    #[serde(deserialize_with = "list", skip_serializing_if = "Vec::is_empty")]
    forward: Vec<Mapping>,
    /// The far end of the encrypted tunnel; repeat it for others that take over, in this order
    #[arg(long, value_name = "HOST:PORT")]
    #[serde(deserialize_with = "list", serialize_with = "one_or_list")]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    server: Vec<Destination>,
    /// While no server answers, fail new connections at once or make them outside the tunnel
    /// [default: block]
    #[arg(long, value_name = "block|direct")]
    when_down: Option<WhenDown>,
    /// Offer the tunnel as a SOCKS5 proxy
    #[arg(long, value_name = "[ADDR:]PORT")]
    socks: Option<LocalAddress>,
    /// Offer the tunnel as an HTTP proxy
    #[arg(long, value_name = "[ADDR:]PORT")]
    http_proxy: Option<LocalAddress>,
    /// Send all that arrives on this interface through the tunnel; repeatable
    #[arg(long, value_name = "LAN_IFACE")]
    #[serde(deserialize_with = "list", serialize_with = "one_or_list")]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    transparent: Vec<String>,
    /// Send this machine's own traffic through the tunnel
    #[arg(long)]
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    transparent_host: bool,
    /// Whether those two take UDP and ping as well as TCP [default: on]
    #[arg(long, value_name = "on|off")]
    datagrams: Option<OnOff>,
    /// Accept UDP here and carry it through the tunnel to HOST, as the server sees it
    #[arg(long, value_name = "[LOCAL:]PORT=HOST:PORT")]
    #[serde(deserialize_with = "list", skip_serializing_if = "Vec::is_empty")]
    forward_udp: Vec<Mapping>,
    /// Destinations that are reached outside the tunnel; a domain covers its subdomains
    #[arg(long, value_name = "CIDR|DOMAIN|port:N")]
    #[serde(deserialize_with = "list", skip_serializing_if = "Vec::is_empty")]
    bypass: Vec<Bypass>,

    /// Devices on the LAN that --transparent leaves outside the tunnel
    #[arg(long, value_name = "CIDR|MAC")]
    #[serde(deserialize_with = "list", skip_serializing_if = "Vec::is_empty")]
    bypass_source: Vec<Source>,

    /// Devices that get five times the usual share of a full link, or a fifth
    #[arg(long, value_name = "CIDR|MAC=high|low")]
    #[serde(deserialize_with = "list", skip_serializing_if = "Vec::is_empty")]
    priority: Vec<Priority>,

    /// The DHCP server's file of leases, for the devices' names [default: those of dnsmasq, Kea and dhcpd]
    #[arg(long, value_name = "FILE")]
    leases: Option<PathBuf>,

    /// Devices whose outside UDP ports anybody may reach, as game consoles want
    #[arg(long, value_name = "CIDR")]
    #[serde(deserialize_with = "list", skip_serializing_if = "Vec::is_empty")]
    open_nat: Vec<Range>,
    /// Have a port of the server lead to a host on this side; with masquerade, that host sees this
    /// machine's address and not the visitors'
    #[arg(long, value_name = "PORT[/udp]=HOST:PORT[,masquerade]")]
    #[serde(deserialize_with = "list", skip_serializing_if = "Vec::is_empty")]
    publish: Vec<Publish>,
    /// Tunnel connections to keep ready [default: 8]
    #[arg(long, value_name = "COUNT")]
    warm: Option<usize>,
    /// The same, for two minutes after each new flow [default: --warm if that is given; else 48, or 8
    /// with a backup or metered link]
    #[arg(long, value_name = "COUNT")]
    warm_busy: Option<usize>,
}

#[derive(Clone, Default)]
pub struct ClientSettings {
    pub uplinks: Vec<Uplink>,
    pub allow_absent_paths: bool,
    pub state_dir: PathBuf,
    /// In order of preference. A client that only forwards has none.
    pub servers: Vec<ServerEntry>,
    pub when_down: WhenDown,
    /// Channels to keep ready: always, and while flows are being opened.
    pub warm: usize,
    pub warm_busy: usize,
    pub services: Vec<Service>,
    /// The LANs whose traffic is taken.
    pub transparent: Vec<String>,
    pub transparent_host: bool,
    /// Whether those two take UDP and ping.
    pub datagrams: bool,
    pub bypass: Vec<IpNet>,
    pub bypass_domains: Vec<String>,
    pub bypass_ports: Vec<u16>,
    pub bypass_source: Vec<IpNet>,
    pub bypass_macs: Vec<Mac>,
    /// The first that names a device counts.
    pub priority: Vec<Priority>,
    pub leases: Vec<PathBuf>,
    pub open_nat: Vec<IpNet>,
}

#[derive(Clone)]
pub struct ServerEntry {
    pub address: Destination,
    pub key_file: PathBuf,
}

impl ClientSettings {
    /// For an application's own tunnel, which has no way in.
    pub fn of_library() -> Self {
        Self {
            warm: 2,
            warm_busy: DEFAULT_WARM,
            ..Self::default()
        }
    }

    /// Whether any link should see as little idle traffic as possible.
    pub fn spares_a_link(&self) -> bool {
        self.uplinks.iter().any(Uplink::is_spared)
    }

    pub fn paths(&self) -> Vec<PathSpec> {
        self.uplinks
            .iter()
            .map(|uplink| uplink.spec.clone())
            .collect()
    }

    pub fn is_transparent(&self) -> bool {
        !self.transparent.is_empty() || self.transparent_host
    }

    /// Whether any way in needs the tunnel to carry datagrams all the time.
    pub fn needs_datagrams(&self) -> bool {
        let is_udp = |service: &Service| match service {
            Service::ForwardUdp(_) => true,
            Service::Publish(publish) => publish.port.is_udp,
            _ => false,
        };
        (self.is_transparent() && self.datagrams) || self.services.iter().any(is_udp)
    }
}

/// The variable is systemd's.
fn default_state_dir() -> PathBuf {
    std::env::var_os("STATE_DIRECTORY").map_or(crate::os::DEFAULT_STATE_DIR.into(), PathBuf::from)
}

impl ClientFlags {
    /// Also fills in the defaults. Relative paths count from `folder`.
    pub(super) fn validate(&mut self, spell: Spell, folder: &Path) -> Result<ClientSettings> {
        let given = Given::of(self, spell)?;
        given.check(NEEDS)?;
        given.check_purpose("client", "forward", "server")?;
        within(spell, "warm", self.warm.unwrap_or(0), 0..=1024)?;
        within(spell, "warm_busy", self.warm_busy.unwrap_or(0), 0..=1024)?;
        ensure!(
            self.server.len() <= MAX_SERVERS,
            "{} takes at most {MAX_SERVERS} servers",
            spell("server")
        );
        self.check_interfaces(spell)?;
        let mut ports = HashSet::new();
        for Publish { port, .. } in &self.publish {
            ensure!(ports.insert(port), "port {port} is published twice");
        }
        for file in self
            .key_file
            .iter_mut()
            .chain(&mut self.state_dir)
            .chain(&mut self.leases)
        {
            *file = std::path::absolute(folder.join(&file))?;
        }

        // Each new connection joins a backup or metered link too, and pays for that.
        let is_spared = |it: &Uplink| it.is_spared() && !it.spec.is_interactive();
        let usual_busy = match self.path.iter().any(is_spared) {
            true => DEFAULT_WARM,
            false => DEFAULT_WARM_BUSY,
        };
        let warm_busy = self.warm_busy.or(self.warm).unwrap_or(usual_busy);
        let warm = self.warm.unwrap_or(DEFAULT_WARM.min(warm_busy));
        ensure!(
            warm <= warm_busy,
            "{} is less than {}",
            spell("warm_busy"),
            spell("warm")
        );
        let when_down = self.when_down.unwrap_or_default();
        let datagrams = self.datagrams.unwrap_or(OnOff(true));
        if !self.server.is_empty() {
            (self.warm, self.warm_busy) = (Some(warm), Some(warm_busy));
            (self.when_down, self.datagrams) = (Some(when_down), Some(datagrams));
        }

        let services = self.services();
        check_addresses(&services)?;
        let mut settings = ClientSettings {
            uplinks: self.path.clone(),
            allow_absent_paths: self.allow_absent_paths,
            state_dir: self.state_dir.clone().unwrap_or_else(default_state_dir),
            servers: self.servers(),
            when_down,
            warm,
            warm_busy,
            services,
            transparent: self.transparent.clone(),
            transparent_host: self.transparent_host,
            datagrams: datagrams.0,
            bypass: Vec::new(),
            bypass_domains: Vec::new(),
            bypass_ports: Vec::new(),
            bypass_source: Vec::new(),
            bypass_macs: Vec::new(),
            priority: self.priority.clone(),
            leases: Vec::from_iter(self.leases.clone()),
            open_nat: networks(&self.open_nat),
        };
        for bypass in &self.bypass {
            match bypass {
                Bypass::Range(range) => settings.bypass.push(range.0),
                Bypass::Domain(name) => settings.bypass_domains.push(name.0.clone()),
                Bypass::Port(port) => settings.bypass_ports.push(port.get()),
            }
        }
        for source in &self.bypass_source {
            match *source {
                Source::Range(range) => settings.bypass_source.push(range.0),
                Source::Mac(mac) => settings.bypass_macs.push(mac),
            }
        }
        // The proxies are told names, and follow only those.
        if settings.bypass_domains.len() < self.bypass.len() {
            given.check(&[(&["bypass"], &["transparent", "transparent_host"])])?;
        }
        Ok(settings)
    }

    fn servers(&self) -> Vec<ServerEntry> {
        let mut seen = HashSet::new();
        let entry = |address: &Destination| {
            Some(ServerEntry {
                address: address.clone(),
                key_file: self.key_file.clone()?,
            })
        };
        let distinct = self.server.iter().filter(|&address| seen.insert(address));
        distinct.filter_map(entry).collect()
    }

    fn services(&self) -> Vec<Service> {
        let mut services = Vec::from_iter(self.forward.iter().cloned().map(Service::Forward));
        services.extend(self.socks.map(Service::Socks));
        services.extend(self.http_proxy.map(Service::HttpProxy));
        services.extend(self.transparent.first().map(|_| Service::Transparent));
        services.extend(self.transparent_host.then_some(Service::TransparentHost));
        services.extend(self.forward_udp.iter().cloned().map(Service::ForwardUdp));
        services.extend(self.publish.iter().cloned().map(Service::Publish));
        services.extend(self.admin.map(Service::Admin));
        services
    }

    fn check_interfaces(&self, spell: Spell) -> Result<()> {
        let mut names: Vec<&str> = Vec::new();
        for name in self.path.iter().map(|uplink| uplink.spec.interface()) {
            ensure!(
                !names.contains(&name),
                "{} names \"{name}\" twice",
                spell("path")
            );
            names.push(name);
        }
        for uplink in &self.path {
            let (name, key) = (uplink.spec.interface(), spell("path"));
            ensure!(
                uplink.cap.is_some() || uplink.reset_day.is_none(),
                "{key} \"{name}\" has a reset day and no cap"
            );
            let overlaps =
                |other: &&Uplink| other.covers(name) || uplink.covers(other.spec.interface());
            ensure!(
                uplink.cap.is_none() || self.path.iter().filter(overlaps).count() == 1,
                "{key} \"{name}\" has a cap, which another that matches the same interface would undo"
            );
        }
        for lan in &self.transparent {
            let key = spell("transparent");
            let is_name = lan
                .parse::<PathSpec>()
                .is_ok_and(|spec| !spec.is_pattern() && spec.interface() == lan);
            ensure!(
                is_name,
                "{key} takes the name of one interface, not {lan:?}"
            );
            ensure!(
                !names.contains(&lan.as_str()),
                "{key} takes the LAN; \"{lan}\" is an uplink"
            );
        }
        Ok(())
    }
}
