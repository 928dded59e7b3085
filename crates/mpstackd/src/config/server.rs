//! A server's settings: as they are written, and as the daemon uses them.

use std::{
    collections::HashSet,
    net::SocketAddr,
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};
use ipnet::IpNet;
use mpstack::sched::MAX_PATHS;
use serde::{Deserialize, Serialize};

use super::{
    Announced, LocalAddress, Mapping, OnOff, Range, Service,
    rules::{Given, Needs, Spell, check_addresses},
    spelling::{list, optional_list},
    values::networks,
};
use crate::net::Ports;

/// The holders of the top-level key go by this name.
const DEFAULT_NAME: &str = "default";

/// `listen` needs a key too, but only at the start: a reload may revoke the last one.
const NEEDS: Needs = &[
    (&["datagrams", "client", "allow"], &["listen"]),
    (&["ports"], &["key_file"]),
    (&["deny_initial_joins"], &["announce"]),
];

/// The flags, which are also the config file's keys. What was not given is empty.
#[derive(Clone, Default, clap::Args, Deserialize, Serialize)]
#[serde(default)]
#[command(about = None, long_about = None)]
pub struct ServerFlags {
    /// The tunnel's key, from `mpstackd keygen`; the same file at both ends
    #[arg(long, value_name = "FILE")]
    key_file: Option<PathBuf>,
    /// Serve the status page, /status and /metrics here
    #[arg(long, value_name = "[ADDR:]PORT")]
    admin: Option<LocalAddress>,
    /// Accept Multipath TCP or TCP here, from anyone, and carry it to a TCP backend
    #[arg(long, value_name = "ADDR:PORT=BACKEND:PORT")]
    #[serde(deserialize_with = "list", skip_serializing_if = "Vec::is_empty")]
    expose: Vec<Mapping>,
    /// Accept the encrypted tunnel here
    #[arg(long, value_name = "ADDR:PORT")]
    listen: Option<LocalAddress>,
    /// Whether the tunnel carries UDP and ping [default: on]
    #[arg(long, value_name = "on|off")]
    datagrams: Option<OnOff>,
    /// Let the tunnel reach these loopback, private, link-local or own addresses
    #[arg(long, value_name = "CIDR")]
    #[serde(deserialize_with = "list", skip_serializing_if = "Vec::is_empty")]
    allow: Vec<Range>,
    /// The ports that holders of --key-file may publish, such as 2222,8100-8109 [default: none]
    #[arg(long, value_name = "PORTS")]
    ports: Option<Ports>,
    #[arg(skip)]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    client: Vec<ClientTable>,
    /// Tell clients of another address or port that reaches this very server
    #[arg(long, value_name = "ADDR[:PORT]")]
    #[serde(deserialize_with = "list", skip_serializing_if = "Vec::is_empty")]
    announce: Vec<Announced>,
    /// Have clients join only announced addresses, as behind a load balancer
    #[arg(long)]
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    deny_initial_joins: bool,
}

/// One `[[client]]`.
#[derive(Clone, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct ClientTable {
    name: String,
    key_file: PathBuf,
    /// In place of the server's.
    #[serde(default, deserialize_with = "optional_list")]
    allow: Option<Vec<Range>>,
    #[serde(default, skip_serializing_if = "Ports::is_empty")]
    ports: Ports,
    max_connections: Option<usize>,
    /// In MiB.
    max_memory: Option<usize>,
}

#[derive(Clone)]
pub struct ServerSettings {
    pub services: Vec<Service>,
    /// One for each key.
    pub grants: Vec<Grant>,
    pub datagrams: bool,
    pub announce: Vec<SocketAddr>,
    pub deny_initial_joins: bool,
}

/// What the holders of one key may do.
#[derive(Clone, PartialEq)]
pub struct Grant {
    pub name: String,
    pub key_file: PathBuf,
    /// It is the top-level key, whose holders may be any number of households.
    pub is_shared: bool,
    pub allow: Vec<IpNet>,
    pub ports: Ports,
    /// These two are `usize::MAX` where only the server's own limit applies.
    pub max_connections: usize,
    /// In bytes.
    pub max_memory: usize,
}

impl ServerSettings {
    pub fn has_tunnel(&self) -> bool {
        let is_tunnel = |service: &Service| matches!(service, Service::Tunnel(_));
        self.services.iter().any(is_tunnel)
    }
}

impl ServerFlags {
    /// Also fills in the defaults. Relative paths count from `folder`.
    pub(super) fn validate(&mut self, spell: Spell, folder: &Path) -> Result<ServerSettings> {
        let given = Given::of(self, spell)?;
        given.check(NEEDS)?;
        given.check_purpose("server", "expose", "listen")?;
        ensure!(
            self.announce.len() <= MAX_PATHS,
            "{} takes at most {MAX_PATHS} addresses",
            spell("announce")
        );
        self.check_clients()?;
        let of_clients = self.client.iter_mut().map(|client| &mut client.key_file);
        for file in self.key_file.iter_mut().chain(of_clients) {
            *file = std::path::absolute(folder.join(&file))?;
        }
        let datagrams = self.datagrams.unwrap_or(OnOff(true));
        self.datagrams = self.listen.and(Some(datagrams));

        let mut services = Vec::from_iter(self.expose.iter().cloned().map(Service::Expose));
        services.extend(self.listen.map(Service::Tunnel));
        services.extend(self.admin.map(Service::Admin));
        check_addresses(&services)?;
        Ok(ServerSettings {
            services,
            grants: self.grants(),
            datagrams: datagrams.0,
            announce: self.announce.iter().map(|address| address.0).collect(),
            deny_initial_joins: self.deny_initial_joins,
        })
    }

    fn grants(&self) -> Vec<Grant> {
        let shared = self.key_file.iter().map(|key_file| Grant {
            name: DEFAULT_NAME.into(),
            key_file: key_file.clone(),
            is_shared: true,
            allow: networks(&self.allow),
            ports: self.ports.clone().unwrap_or_default(),
            max_connections: usize::MAX,
            max_memory: usize::MAX,
        });
        let own = self.client.iter().map(|client| Grant {
            name: client.name.clone(),
            key_file: client.key_file.clone(),
            is_shared: false,
            allow: networks(client.allow.as_ref().unwrap_or(&self.allow)),
            ports: client.ports.clone(),
            max_connections: client.max_connections.unwrap_or(usize::MAX),
            max_memory: client.max_memory.map_or(usize::MAX, |mib| mib << 20),
        });
        shared.chain(own).collect()
    }

    fn check_clients(&self) -> Result<()> {
        let mut names = HashSet::<_>::from_iter(self.key_file.iter().map(|_| DEFAULT_NAME));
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
