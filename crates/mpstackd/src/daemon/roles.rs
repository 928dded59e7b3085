//! What each role keeps running beside its services, and how a reload changes that.

use std::{path::Path, sync::Arc};

use anyhow::{Error, Result, bail};
use mpstack::{Builder, Options, Stack, host::require_paths};
use tokio::sync::watch;

use super::keys;
use crate::{
    config::{self, ClientSettings, Common, Grant, RoleSettings, ServerSettings, Settings},
    ingress::{Exit, transparent::Transparent},
    os::lift_blocks,
    shared::Shared,
    tunnel::Accounts,
    usage::Usage,
};

#[derive(Clone)]
pub enum Running {
    Client {
        settings: watch::Sender<ClientSettings>,
        usage: Arc<Usage>,
        exit: Arc<Exit>,
        transparent: Arc<Transparent>,
    },
    Server {
        settings: watch::Sender<ServerSettings>,
        accounts: Arc<Accounts>,
    },
}

impl Running {
    /// Whatever can be refused is read before the host is touched.
    pub async fn start(settings: &Settings) -> Result<(Arc<Shared>, Self)> {
        let (common, builder) = (&settings.common, stack_builder(&settings.common));
        match &settings.role {
            RoleSettings::Client(client) => {
                let (servers, usage) = (keys::of_servers(client)?, Usage::open(client)?);
                require_links(client)?;
                let builder = usage
                    .usable(&client.uplinks)
                    .into_iter()
                    .fold(builder, Builder::path);
                let shared = Shared::new(builder.build().await?, common);
                if !client.is_transparent() {
                    // Without privilege there is nothing that we could lift.
                    lift_blocks().ok();
                }
                let settings = watch::Sender::new(ClientSettings::clone(client));
                let exit = Exit::start(shared.clone(), settings.subscribe())?;
                exit.tunnel.set_servers(servers);
                tokio::spawn(
                    usage
                        .clone()
                        .enforce(shared.stack.clone(), settings.subscribe()),
                );
                Ok((
                    shared,
                    Self::Client {
                        settings,
                        usage,
                        transparent: Transparent::new(exit.clone()),
                        exit,
                    },
                ))
            }
            RoleSettings::Server(server) => {
                let announced = server.announce.iter().map(|address| address.ip());
                let accounts = Accounts::new(announced.collect(), common.workers);
                accounts.replace(keys::of_all_clients(server)?);
                let builder = (server
                    .announce
                    .iter()
                    .copied()
                    .fold(builder, Builder::announce))
                .accept_only(true)
                .deny_initial_joins(server.deny_initial_joins);
                let shared = Shared::new(builder.build().await?, common);
                let settings = watch::Sender::new(server.clone());
                Ok((shared, Self::Server { settings, accounts }))
            }
        }
    }

    /// Takes over the new settings, and returns what it had to leave out of them. After an error
    /// nothing has changed.
    pub async fn apply(&self, shared: &Shared, new: &Settings) -> Result<Vec<Error>> {
        match (self, &new.role) {
            (
                Self::Client {
                    settings,
                    usage,
                    exit,
                    ..
                },
                RoleSettings::Client(client),
            ) => {
                let servers = keys::of_servers(client)?;
                require_links(client)?;
                usage.count(&client.uplinks)?;
                shared.apply(&new.common);
                settings.send_replace(ClientSettings::clone(client));
                exit.tunnel.set_servers(servers);
                Ok(Vec::from_iter(
                    usage.apply(&shared.stack, &exit.settings).await.err(),
                ))
            }
            (Self::Server { settings, accounts }, RoleSettings::Server(server)) => {
                let problems = replace_keys(accounts, &server.grants);
                shared.apply(&new.common);
                settings.send_replace(server.clone());
                Ok(problems)
            }
            _ => bail!("the role cannot change without a restart"),
        }
    }

    /// For a config file that was refused. A key that was taken away must go all the same.
    pub fn revoke_removed(&self, config: &Path) -> Vec<Error> {
        let Self::Server { settings, accounts } = self else {
            return Vec::new();
        };
        let is_named = config::still_names(config);
        let mut grants = settings.borrow().grants.clone();
        grants.retain(|grant| is_named(&grant.key_file));
        let problems = replace_keys(accounts, &grants);
        settings.send_modify(|settings| settings.grants = grants);
        problems
    }

    /// Says whether `--when-down block` is to outlast the daemon.
    pub fn keep_block(&self, keeps: bool) {
        if let Self::Client { transparent, .. } = self {
            transparent.keep_block(keeps);
        }
    }

    /// A client's tunnel runs through the drain, since the transparent modes go on taking flows.
    pub fn finish(&self) {
        if let Self::Client { exit, .. } = self {
            exit.tunnel.stop();
        }
    }

    /// Stores what must outlast the daemon.
    pub fn save(&self) -> Result<()> {
        if let Self::Client {
            settings, usage, ..
        } = self
        {
            usage.count(&settings.borrow().uplinks)?;
            usage.save();
        }
        Ok(())
    }
}

fn replace_keys(accounts: &Accounts, grants: &[Grant]) -> Vec<Error> {
    let (keys, problems) = keys::of_clients(grants, &keys::in_use(accounts));
    accounts.replace(keys);
    problems
}

fn require_links(settings: &ClientSettings) -> Result<()> {
    if !settings.allow_absent_paths {
        require_paths(&settings.paths())?;
    }
    Ok(())
}

/// [`Shared`] sets the limits. A modem that is unplugged must not keep a capped link in use, so the
/// stack itself never insists on a link.
fn stack_builder(settings: &Common) -> Builder {
    let options = Options::default()
        .scheduler(settings.scheduler_factory())
        .congestion_control(settings.cc)
        .checksum(settings.checksum.0);
    Stack::builder()
        .carrier(settings.carrier.first())
        .offload(settings.offload.0)
        .workers(settings.workers)
        .allow_absent_paths(true)
        .options(options)
}
