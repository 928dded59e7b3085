//! The tunnel's keys: read from their files at the start, and again at each reload.

use std::{collections::HashMap, fs, io, path::Path};

use anyhow::{Error, Result, anyhow, ensure};

use crate::{
    config::{ClientSettings, Grant, RoleSettings, ServerSettings, Settings},
    net::Destination,
    tunnel::{Accounts, key::Key},
};

/// Whether a daemon could start with these key files.
pub fn check_keys(settings: &Settings) -> Result<()> {
    match &settings.role {
        RoleSettings::Client(client) => of_servers(client).map(drop),
        RoleSettings::Server(server) => of_all_clients(server).map(drop),
    }
}

pub fn of_servers(settings: &ClientSettings) -> Result<Vec<(Destination, Key)>> {
    let servers = settings.servers.iter();
    servers
        .map(|it| Ok((it.address.clone(), load(&it.key_file)?)))
        .collect()
}

/// For a start, at which every key file must be right.
pub fn of_all_clients(settings: &ServerSettings) -> Result<Vec<(Key, Grant)>> {
    ensure!(
        !settings.has_tunnel() || !settings.grants.is_empty(),
        "the tunnel needs a key: give --key-file, or in a config file `key_file` or a [[client]]"
    );
    let (keys, problems) = of_clients(&settings.grants, &[]);
    problems.into_iter().next().map_or(Ok(keys), Err)
}

/// What a running server accepts now.
pub fn in_use(accounts: &Accounts) -> Vec<(Key, Grant)> {
    let all = accounts.all();
    all.iter()
        .filter_map(|it| Some((it.key.clone(), it.grant(Grant::clone)?)))
        .collect()
}

/// Each client stands or falls alone. One whose file is gone or empty is left out, and one whose file
/// is damaged keeps the key that it had `before`.
pub fn of_clients(grants: &[Grant], before: &[(Key, Grant)]) -> (Vec<(Key, Grant)>, Vec<Error>) {
    let before: HashMap<_, _> = before
        .iter()
        .map(|(key, grant)| (&grant.key_file, key))
        .collect();
    let (mut keys, mut problems) = (Vec::new(), Vec::new());
    for grant in grants {
        let file = &grant.key_file;
        let key = load(file).map(Some).unwrap_or_else(|problem| {
            problems.push(match grant.is_shared {
                true => problem,
                false => problem.context(format!("client {:?}", grant.name)),
            });
            before
                .get(file)
                .filter(|_| !is_withdrawn(file))
                .map(|&key| key.clone())
        });
        keys.extend(key.map(|key| (key, grant.clone())));
    }

    // Of two that hold one key, it stays with the one that had it.
    let mut order = Vec::from_iter(0..keys.len());
    order.sort_by_key(|&index| before.get(&keys[index].1.key_file) != Some(&&keys[index].0));
    let mut holders = HashMap::new();
    for index in order {
        let (key, grant) = &keys[index];
        let first = *holders.entry(key.id()).or_insert(index);
        if first != index {
            let (first, second) = (keys[first].1.key_file.display(), grant.key_file.display());
            problems.push(anyhow!(
                "{first} and {second} hold the same key; each client needs its own"
            ));
        }
    }
    let numbered = keys.into_iter().enumerate();
    let kept = numbered.filter(|(index, (key, _))| holders[&key.id()] == *index);
    (kept.map(|(_, entry)| entry).collect(), problems)
}

fn is_withdrawn(file: &Path) -> bool {
    match fs::metadata(file) {
        Ok(file) => file.len() <= "\r\n".len() as u64,
        Err(error) => error.kind() == io::ErrorKind::NotFound,
    }
}

fn load(path: &Path) -> Result<Key> {
    let key = Key::load(path)?;
    #[cfg(unix)]
    if (path.metadata()).is_ok_and(|file| std::os::unix::fs::MetadataExt::mode(&file) & 0o004 != 0)
    {
        tracing::warn!(
            "every user can read {0}; run: chmod 600 {0}",
            path.display()
        );
    }
    Ok(key)
}
