//! The tunnel's keys: read from their files at the start, and again on SIGHUP.

use std::{collections::HashMap, os::unix::fs::PermissionsExt, path::Path, sync::Arc};

use anyhow::{Context, Result, bail};
use tokio::sync::watch;
use tracing::{info, warn};

use crate::{
    config::{Range, Settings},
    tunnel::{Accounts, Grant, key::Key},
};

pub enum Keys {
    None,
    Client(watch::Sender<Key>),
    Server(Arc<Accounts>),
}

/// What the key files held, and what each key may do at a server.
pub struct KeyFiles(Vec<(Key, Grant)>);

impl KeyFiles {
    pub fn read(settings: &Settings) -> Result<Self> {
        let networks = |ranges: &[Range]| ranges.iter().map(|range| range.0).collect();
        let common = Grant {
            name: None,
            allow: networks(&settings.allow),
            announced: settings
                .announce
                .iter()
                .map(|address| address.0.ip())
                .collect(),
            ports: settings.ports.clone().unwrap_or_default(),
            max_connections: None,
            max_memory: None,
        };
        let mut files = Vec::from_iter(settings.key_file.iter().map(|file| (file, common.clone())));
        files.extend(settings.client.iter().map(|client| {
            let grant = Grant {
                name: Some(client.name.clone()),
                allow: networks(client.allow.as_ref().unwrap_or(&settings.allow)),
                ports: client.ports.clone(),
                max_connections: client.max_connections,
                max_memory: client.max_memory.map(|mib| (mib << 20) / settings.workers),
                ..common.clone()
            };
            (&client.key_file, grant)
        }));

        let (mut keys, mut seen) = (Vec::new(), HashMap::new());
        for (file, grant) in files {
            let key = load(file);
            let key = match &grant.name {
                Some(name) => key.with_context(|| format!("client {name:?}"))?,
                None => key?,
            };
            if let Some(other) = seen.insert(key.id(), file) {
                let (other, file) = (other.display(), file.display());
                bail!("{other} and {file} hold the same key; each client needs its own");
            }
            keys.push((key, grant));
        }
        Ok(Self(keys))
    }
}

impl Keys {
    pub fn new(settings: &Settings, KeyFiles(mut keys): KeyFiles) -> Self {
        if settings.listen.is_some() {
            let accounts = Accounts::default();
            accounts.replace(keys);
            return Self::Server(accounts.into());
        }
        keys.pop()
            .map_or(Self::None, |(key, _)| Self::Client(watch::Sender::new(key)))
    }

    pub fn replace(&self, KeyFiles(mut keys): KeyFiles) {
        match self {
            Self::None => {}
            Self::Server(accounts) => accounts.replace(keys),
            Self::Client(current) => {
                if let Some((key, _)) = keys.pop().filter(|(key, _)| *key != *current.borrow()) {
                    info!("the key has changed: connections made with the old one are reset");
                    current.send_replace(key);
                }
            }
        }
    }
}

fn load(path: &Path) -> Result<Key> {
    let key = Key::load(path)?;
    if path
        .metadata()
        .is_ok_and(|file| file.permissions().mode() & 0o004 != 0)
    {
        warn!(
            "every user can read {0}; run: chmod 600 {0}",
            path.display()
        );
    }
    Ok(key)
}
