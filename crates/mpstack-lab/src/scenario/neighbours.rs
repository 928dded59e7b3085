//! Others on the same links: the `[[rival]]` and `[[client]]` tables.

use std::time::Duration;

use anyhow::Result;
use serde::Deserialize;
use toml::Spanned;

use super::{
    PathSpec,
    caps::{MAX_FLOWS, MAX_SECONDS},
    source::{Number, Source},
};

const MAX_TABLES: usize = 8;

/// Somebody else's endless transfer with plain TCP and CUBIC, on one path.
#[derive(Clone, Debug, PartialEq)]
pub struct Rival {
    /// An index into the scenario's paths.
    pub path: usize,
    /// Whether it sends towards the server.
    pub upload: bool,
    /// When it begins, from the start of the workload.
    pub start: Duration,
}

/// The endless transfers of one client.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Load {
    /// Towards the client.
    pub downloads: usize,
    /// Towards the server.
    pub uploads: usize,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct RivalTable {
    path: Spanned<String>,
    #[serde(default)]
    upload: bool,
    start_s: Number,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct ClientTable {
    downloads: Number,
    uploads: Number,
}

impl Load {
    /// How many transfers go one way.
    pub fn flows(self, upload: bool) -> usize {
        if upload { self.uploads } else { self.downloads }
    }

    /// Without either key, it is one download.
    pub(super) fn check(source: &Source<'_>, downloads: &Number, uploads: &Number) -> Result<Self> {
        let downloads = source.whole("downloads", downloads, 0..=MAX_FLOWS)?;
        let uploads = source.whole("uploads", uploads, 0..=MAX_FLOWS)?;
        Ok(Self {
            downloads: downloads.unwrap_or(uploads.is_none().into()) as usize,
            uploads: uploads.unwrap_or(0) as usize,
        })
    }
}

pub(super) fn rivals(
    source: &Source<'_>,
    tables: &[Spanned<RivalTable>],
    paths: &[PathSpec],
) -> Result<Vec<Rival>> {
    each(source, "rival", tables, |table| {
        let start = source.number("start_s", &table.start_s, 0.0..=MAX_SECONDS)?;
        Ok(Rival {
            path: source.path_named(&table.path, paths)?,
            upload: table.upload,
            start: Duration::from_secs_f64(start.unwrap_or(0.0)),
        })
    })
}

pub(super) fn clients(source: &Source<'_>, tables: &[Spanned<ClientTable>]) -> Result<Vec<Load>> {
    each(source, "client", tables, |table| {
        Load::check(source, &table.downloads, &table.uploads)
    })
}

fn each<T, R>(
    source: &Source<'_>,
    name: &str,
    tables: &[Spanned<T>],
    check: impl Fn(&T) -> Result<R>,
) -> Result<Vec<R>> {
    if let Some(extra) = tables.get(MAX_TABLES) {
        let cause = format!("a scenario has at most {MAX_TABLES} [[{name}]] tables");
        return Err(source.error(extra.span(), cause));
    }
    tables.iter().map(Spanned::get_ref).map(check).collect()
}
