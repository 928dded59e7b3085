//! The rules that hold between settings.

use std::collections::HashSet;

use anyhow::{Result, bail, ensure};
use mpstack::{PathSpec, sched::MAX_PATHS};

use super::{CLIENT, Publish, Role, SERVER, Settings, Uplink};

/// Each server costs a connection that stays open, its sentinel.
const MAX_SERVERS: usize = 16;

const DEFAULT_WARM: usize = 8;
/// More than the 40 or so connections that a large web page opens at once.
const DEFAULT_WARM_BUSY: usize = 48;

/// Each setting on the left is useless without one of those on the right.
const NEEDS: &[(&str, &[&str])] = &[
    ("socks", &["server"]),
    ("http_proxy", &["server"]),
    ("transparent", &["server"]),
    ("transparent_host", &["server"]),
    ("forward_udp", &["server"]),
    ("datagrams", &["server", "listen"]),
    ("warm", &["server"]),
    ("warm_busy", &["server"]),
    ("when_down", &["server"]),
    ("server", &["key_file"]),
    (
        "server",
        &[
            "socks",
            "http_proxy",
            "transparent",
            "transparent_host",
            "forward_udp",
            "publish",
        ],
    ),
    ("publish", &["server"]),
    ("bypass_source", &["transparent"]),
    ("client", &["listen"]),
    ("ports", &["key_file"]),
    ("bypass", &["transparent", "transparent_host"]),
    ("listen", &["key_file", "client"]),
    ("allow", &["listen"]),
    ("deny_initial_joins", &["announce"]),
];

impl Role {
    /// Whether only this role takes the flag, as its place in the help says.
    pub fn owns(self, flag: &clap::Arg) -> bool {
        flag.get_help_heading() == Some(if self == Self::Client { CLIENT } else { SERVER })
    }
}

impl Settings {
    /// The keys that are set, of those that belong to one role or depend on another key.
    fn given(&self) -> Vec<&'static str> {
        let keys = [
            ("key_file", self.key_file.is_some()),
            ("datagrams", self.datagrams.is_some()),
            ("path", !self.path.is_empty()),
            ("state_dir", self.state_dir.is_some()),
            ("allow_absent_paths", self.allow_absent_paths),
            ("forward", !self.forward.is_empty()),
            ("server", !self.server.is_empty()),
            ("when_down", self.when_down.is_some()),
            ("socks", self.socks.is_some()),
            ("http_proxy", self.http_proxy.is_some()),
            ("transparent", !self.transparent.is_empty()),
            ("transparent_host", self.transparent_host),
            ("forward_udp", !self.forward_udp.is_empty()),
            ("bypass", !self.bypass.is_empty()),
            ("bypass_source", !self.bypass_source.is_empty()),
            ("publish", !self.publish.is_empty()),
            ("warm", self.warm.is_some()),
            ("warm_busy", self.warm_busy.is_some()),
            ("expose", !self.expose.is_empty()),
            ("listen", self.listen.is_some()),
            ("allow", !self.allow.is_empty()),
            ("ports", self.ports.is_some()),
            ("client", !self.client.is_empty()),
            ("announce", !self.announce.is_empty()),
            ("deny_initial_joins", self.deny_initial_joins),
        ];
        let set = keys.into_iter().filter(|&(_, is_set)| is_set);
        set.map(|(key, _)| key).collect()
    }

    /// Completes and checks settings that came from flags.
    pub fn with_role(self, role: Role) -> Result<Self> {
        Self {
            role: Some(role),
            ..self
        }
        .validated(|key| match key {
            "client" => "[[client]] in a config file".into(),
            _ => format!("--{}", key.replace('_', "-")),
        })
    }

    /// `spell` writes a key as the user would have.
    pub(super) fn validated(mut self, spell: fn(&str) -> String) -> Result<Self> {
        let Some(role) = self.role else {
            bail!(
                "{} is missing: start with role = \"client\" or role = \"server\"",
                spell("role")
            )
        };
        self.check_values(spell)?;
        let given = self.given();
        let has = |key: &&str| given.contains(key);
        let either = |keys: &[&str]| {
            keys.iter()
                .map(|key| spell(key))
                .collect::<Vec<_>>()
                .join(" or ")
        };

        let (other, services) = match role {
            Role::Client => (Role::Server, ["forward", "server"]),
            Role::Server => (Role::Client, ["expose", "listen"]),
        };
        let flags = Self::flags();
        let foreign = flags.get_arguments().filter(|flag| other.owns(flag));
        if let Some(key) = foreign.map(|flag| flag.get_id().as_str()).find(has) {
            bail!(
                "{} is a setting of the {other}, and this is a {role}",
                spell(key)
            );
        }
        for (key, needed) in NEEDS {
            ensure!(
                !has(key) || needed.iter().any(has),
                "{} needs {}",
                spell(key),
                either(needed)
            );
        }
        ensure!(
            services.iter().any(has),
            "a {role} needs {}",
            either(&services)
        );
        // Otherwise someone could take a forwarded port for an encrypted one.
        ensure!(
            self.key_file.is_none() || has(&services[1]),
            "{} needs {}: {} is not encrypted",
            spell("key_file"),
            spell(services[1]),
            spell(services[0]),
        );

        if !self.server.is_empty() {
            // Each new connection joins a backup or metered link too, and pays for that.
            let busy = if self.spares_a_link() {
                DEFAULT_WARM
            } else {
                DEFAULT_WARM_BUSY
            };
            let busy = *self.warm_busy.get_or_insert(self.warm.unwrap_or(busy));
            let idle = *self.warm.get_or_insert(DEFAULT_WARM.min(busy));
            ensure!(
                idle <= busy,
                "{} is less than {}",
                spell("warm_busy"),
                spell("warm")
            );
            self.when_down.get_or_insert_default();
        }
        self.check_interfaces(spell)?;
        self.check_addresses()?;
        self.check_clients()?;
        Ok(self)
    }

    fn check_values(&self, spell: fn(&str) -> String) -> Result<()> {
        for (key, value, range) in [
            ("workers", self.workers, 1..=64),
            ("warm", self.warm.unwrap_or(0), 0..=1024),
            ("warm_busy", self.warm_busy.unwrap_or(0), 0..=1024),
            ("duplicates", self.duplicates.unwrap_or(0).into(), 0..=100),
            ("max_connections", self.max_connections, 1..=10_000_000),
            ("max_memory", self.max_memory, 1..=usize::MAX >> 20),
            ("max_subflows", self.max_subflows, 1..=MAX_PATHS),
            ("timeout", self.timeout as usize, 1..=86_400),
        ] {
            let (low, high) = (range.start(), range.end());
            ensure!(
                range.contains(&value),
                "{} is {value}; use {low} to {high}",
                spell(key)
            );
        }
        ensure!(
            self.server.len() <= MAX_SERVERS,
            "{} takes at most {MAX_SERVERS} servers",
            spell("server")
        );
        ensure!(
            self.announce.len() <= MAX_PATHS,
            "{} takes at most {MAX_PATHS} addresses",
            spell("announce")
        );
        Ok(())
    }

    fn check_interfaces(&self, spell: fn(&str) -> String) -> Result<()> {
        let paths = self.paths();
        let mut names: Vec<&str> = Vec::new();
        for name in paths.iter().map(PathSpec::interface) {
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

    fn check_addresses(&self) -> Result<()> {
        let single = [self.admin, self.socks, self.http_proxy, self.listen]
            .into_iter()
            .flatten();
        let mapped = self
            .forward
            .iter()
            .chain(&self.expose)
            .map(|mapping| mapping.listen);
        let mut seen = Vec::new();
        for address in single.chain(mapped).filter(|address| address.0.port() != 0) {
            ensure!(
                !seen.contains(&address),
                "two services would listen on {address}"
            );
            seen.push(address);
        }
        let mut ports = HashSet::new();
        for Publish { port, .. } in &self.publish {
            ensure!(ports.insert(port), "port {port} is published twice");
        }
        Ok(())
    }

    fn check_clients(&self) -> Result<()> {
        // The holders of the top-level key go by this name.
        let mut names = HashSet::<_>::from_iter(self.key_file.iter().map(|_| "default"));
        for client in &self.client {
            let name = &client.name;
            ensure!(!name.trim().is_empty(), "a client's `name` is empty");
            ensure!(names.insert(name), "two clients are named {name:?}");
            ensure!(
                client
                    .max_memory
                    .is_none_or(|mib| (1..=usize::MAX >> 20).contains(&mib)),
                "client {name:?}: `max_memory` is not a number of MiB that can be used"
            );
            ensure!(
                client.max_connections != Some(0),
                "client {name:?}: `max_connections` is 0; to shut it out, remove it"
            );
        }
        Ok(())
    }
}
