//! The settings that both roles have. One struct defines both the flags and the config file's keys.

use std::time::Duration;

use anyhow::Result;
use mpstack::{
    CongestionControl, SchedulerFactory, SchedulerKind,
    sched::{Auto, MAX_PATHS},
};
use serde::{Deserialize, Serialize};

use super::{
    Carriers, Duplicates, HostName, OnOff, as_text, machine,
    rules::{Spell, within},
    spelling::list,
};

const TUNING: &str = "Tuning";
const LIMITS: &str = "Limits";

#[derive(Clone, clap::Args, Deserialize, Serialize)]
#[serde(default)]
#[command(about = None, long_about = None)]
pub struct Common {
    /// A name by which the status page may be asked for, beside addresses and localhost; repeatable
    #[arg(long, value_name = "NAME")]
    #[serde(deserialize_with = "list", skip_serializing_if = "Vec::is_empty")]
    pub admin_host: Vec<HostName>,
    /// tun: standard Multipath TCP. udp: the same inside UDP, without privilege. auto: tun, but the tunnel
    /// moves a link to udp while it strips or blocks Multipath TCP
    #[arg(long, value_name = "auto|tun|udp", default_value_t)]
    #[serde(with = "as_text")]
    pub carrier: Carriers,

    /// error, warn, info, debug or trace
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    #[serde(with = "as_text")]
    pub log_level: tracing::Level,

    /// Decides which path carries each byte that this end sends
    #[arg(long, value_name = "NAME", default_value_t, help_heading = TUNING)]
    #[arg(long_help = choices("Decides which path carries each byte that this end sends", SchedulerKind::ALL))]
    #[serde(with = "as_text")]
    pub scheduler: SchedulerKind,
    /// The most that `auto` sends twice to save time, in percent of what this end sends; auto is 1,
    /// and more for small objects
    #[arg(long, value_name = "PERCENT", default_value_t, help_heading = TUNING)]
    #[serde(deserialize_with = "as_text::deserialize")]
    pub duplicates: Duplicates,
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

impl Default for Common {
    fn default() -> Self {
        Self {
            admin_host: Vec::new(),
            carrier: Carriers::default(),
            log_level: tracing::Level::INFO,
            scheduler: SchedulerKind::default(),
            duplicates: Duplicates::Auto,
            cc: CongestionControl::default(),
            offload: OnOff(true),
            checksum: OnOff(false),
            workers: 1,
            max_connections: 65_536,
            max_memory: machine::default_memory(),
            max_subflows: MAX_PATHS,
            timeout: 120,
            drain: 5,
        }
    }
}

impl Common {
    pub fn scheduler_factory(&self) -> SchedulerFactory {
        match (self.scheduler, self.duplicates.share()) {
            (SchedulerKind::Auto, Some(share)) => {
                SchedulerFactory::new(move || Box::new(Auto::default().duplicate_budget(share)))
            }
            (kind, _) => kind.into(),
        }
    }

    pub fn timeout(&self) -> Duration {
        Duration::from_secs(self.timeout.into())
    }

    pub(super) fn check(&self, spell: Spell) -> Result<()> {
        if let Duplicates::Percent(percent) = self.duplicates {
            within(spell, "duplicates", percent.into(), 0..=100)?;
        }
        within(spell, "workers", self.workers, 1..=64)?;
        within(
            spell,
            "max_connections",
            self.max_connections,
            1..=10_000_000,
        )?;
        within(spell, "max_memory", self.max_memory, 1..=usize::MAX >> 20)?;
        within(spell, "max_subflows", self.max_subflows, 1..=MAX_PATHS)?;
        within(spell, "timeout", self.timeout as usize, 1..=86_400)
    }
}

fn choices(help: &str, names: &[impl ToString]) -> String {
    let names: Vec<_> = names.iter().map(ToString::to_string).collect();
    format!("{help}: {}", names.join(", "))
}
