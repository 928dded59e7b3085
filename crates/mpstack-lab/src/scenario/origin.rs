//! The `[origin]` table: objects that reach the server piece by piece, as from a distant host.

use std::{fmt, time::Duration};

use anyhow::Result;
use serde::Deserialize;
use toml::Spanned;

use super::{
    Scenario, Workload,
    source::{Number, Source},
};

/// Where the server gets its objects, if it does not have them at once.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Origin {
    /// The rate at which an object's bytes come, in Mbit/s.
    pub rate_mbit: f64,
    /// Whether the scheduler is told the sizes that the stream reveals.
    pub declare: bool,
    /// Whether the objects travel in TLS, which reveals the size of each record and no other.
    pub tls: bool,
}

impl Origin {
    /// The bytes that come at once: two full segments, as after one delayed ACK.
    pub const PIECE: u64 = 2 * 1448;

    /// An origin of declared objects in clear.
    pub fn new(rate_mbit: f64) -> Self {
        Self {
            rate_mbit,
            declare: true,
            tls: false,
        }
    }

    /// The time in which so many bytes come.
    pub fn time_for(&self, bytes: u64) -> Duration {
        Duration::from_secs_f64(bytes as f64 * 8e-6 / self.rate_mbit)
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tls = if self.tls { " in TLS" } else { "" };
        let not = if self.declare { "" } else { "un" };
        let rate = (self.rate_mbit * 100.0).round() / 100.0;
        write!(f, "written at {rate} Mbit/s{tls}, {not}declared")
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct OriginTable {
    rate_mbit: Number,
    declare: Option<bool>,
    #[serde(default)]
    tls: bool,
}

impl OriginTable {
    /// Without a rate, the origin is as fast as the scenario's links together.
    pub fn check(source: &Source<'_>, table: &Spanned<Self>, rest: &Scenario) -> Result<Origin> {
        if !matches!(&rest.workload, Some(Workload::Objects(objects)) if !objects.upload) {
            let cause = "[origin] needs a [workload] with kind = \"objects\"";
            return Err(source.error(table.span(), cause));
        }
        let table = table.get_ref();
        let rate = source.number("rate_mbit", &table.rate_mbit, 0.1..=100_000.0)?;
        Ok(Origin {
            rate_mbit: rate.unwrap_or_else(|| rest.capacity_mbit(false)),
            declare: table.declare.unwrap_or(true),
            tls: table.tls,
        })
    }
}
