//! The daemon's settings, from flags or a config file. Each role has a type of its own.

mod as_text;
mod client;
mod common;
mod file;
mod household;
mod machine;
mod rules;
mod server;
mod spelling;
#[cfg(test)]
mod tests;
pub mod text;
mod uplink;
mod values;

use std::{collections::BTreeSet, fmt, path::Path};

use anyhow::Result;
use toml::Table;

pub use client::{ClientFlags, ClientSettings};
pub use common::Common;
pub use file::{load, parse, parse_in, still_names};
pub use household::{Bypass, Mac, Priority, Rank, Source};
use rules::Spell;
pub use server::{Grant, ServerFlags, ServerSettings};
pub use uplink::{Cap, Uplink};
pub use values::{
    Announced, Carriers, Duplicates, HostName, LocalAddress, Mapping, OnOff, Publish, Range, Role,
    Service, WhenDown,
};

/// What a reload cannot change, because the stack or a file was opened with it.
const NEED_A_RESTART: [&str; 9] = [
    "announce",
    "carrier",
    "cc",
    "checksum",
    "deny_initial_joins",
    "listen",
    "offload",
    "state_dir",
    "workers",
];

/// Checked, and with every default filled in.
#[derive(Clone)]
pub struct Settings {
    pub common: Common,
    pub role: RoleSettings,
    /// The same as a config file has them, without the role.
    written: Table,
}

#[derive(Clone)]
pub enum RoleSettings {
    Client(Box<ClientSettings>),
    Server(ServerSettings),
}

/// One role's own settings, as they were given.
pub enum Flags {
    Client(Box<ClientFlags>),
    Server(Box<ServerFlags>),
}

impl Settings {
    pub fn from_flags(common: Common, flags: Flags) -> Result<Self> {
        Self::new(
            common,
            flags,
            |key| format!("--{}", key.replace('_', "-")),
            Path::new(""),
        )
    }

    fn new(common: Common, flags: Flags, spell: Spell, folder: &Path) -> Result<Self> {
        common.check(spell)?;
        let (role, mut written) = match flags {
            Flags::Client(mut flags) => (
                RoleSettings::Client(flags.validate(spell, folder)?.into()),
                Table::try_from(flags)?,
            ),
            Flags::Server(mut flags) => (
                RoleSettings::Server(flags.validate(spell, folder)?),
                Table::try_from(flags)?,
            ),
        };
        written.extend(Table::try_from(&common)?);
        Ok(Self {
            common,
            role,
            written,
        })
    }

    pub fn role(&self) -> Role {
        match self.role {
            RoleSettings::Client(_) => Role::Client,
            RoleSettings::Server(_) => Role::Server,
        }
    }

    pub fn services(&self) -> &[Service] {
        match &self.role {
            RoleSettings::Client(client) => &client.services,
            RoleSettings::Server(server) => &server.services,
        }
    }

    /// The keys that a daemon which was started with `self` cannot change to `wanted`.
    pub fn waiting_for_restart(&self, wanted: &Self) -> Vec<String> {
        let mut keys = self.differences(wanted);
        keys.retain(|key| NEED_A_RESTART.contains(&&**key));
        keys
    }

    /// The services of `wanted`, as far as a daemon that was started with `self` can have them. The
    /// tunnel's connections keep its port for as long as they last.
    pub fn services_after_reload(&self, wanted: &Self) -> Vec<Service> {
        let is_tunnel = |service: &&Service| matches!(service, Service::Tunnel(_));
        let mut services = Vec::from_iter(wanted.services().iter().filter(|it| !is_tunnel(it)));
        let place = services.partition_point(|it| matches!(it, Service::Expose(_)));
        services.splice(place..place, self.services().iter().filter(is_tunnel));
        services.into_iter().cloned().collect()
    }

    fn differences(&self, other: &Self) -> Vec<String> {
        let (ours, theirs) = (&self.written, &other.written);
        let keys = BTreeSet::from_iter(ours.keys().chain(theirs.keys())).into_iter();
        keys.filter(|&key| ours.get(key) != theirs.get(key))
            .cloned()
            .collect()
    }
}

/// As a config file.
impl fmt::Display for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "role = \"{}\"\n{}", self.role(), self.written)
    }
}

impl Role {
    /// Whether the role has this key, beside those of [`Common`].
    pub fn has_key(self, key: &str) -> bool {
        self.keys().iter().any(|own| own == key)
    }

    pub fn other(self) -> Self {
        match self {
            Self::Client => Self::Server,
            Self::Server => Self::Client,
        }
    }

    /// The error for a setting that only the other role has.
    pub fn refuse(self, setting: &str) -> String {
        format!(
            "{setting} is a setting of the {}, and this is a {self}",
            self.other()
        )
    }

    fn keys(self) -> Vec<String> {
        match self {
            Self::Client => keys_of::<ClientFlags>(),
            Self::Server => [keys_of::<ServerFlags>(), vec!["client".into()]].concat(),
        }
    }
}

fn keys_of<T: clap::Args>() -> Vec<String> {
    let flags = T::augment_args(clap::Command::new(""));
    flags
        .get_arguments()
        .map(|flag| flag.get_id().to_string())
        .collect()
}
