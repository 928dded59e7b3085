//! The daemon's life: start, reload and drain.

mod keys;
mod links;
mod services;
mod signals;

use std::{
    io::Write,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use mpstack::{Options, Stack};
use tokio::{
    runtime,
    sync::watch,
    time::{Instant, sleep},
};
use tracing::{error, info, warn};

use crate::{
    config::{self, Role, Settings},
    log,
    shared::Shared,
    usage::Usage,
};
pub use keys::KeyFiles;
use keys::Keys;
use services::Services;
use signals::{Signals, Stop};

/// Descriptors for listeners, devices, the resolver and admin requests.
const SPARE_DESCRIPTORS: u64 = 128;
/// Room in the stack for connections that relay nothing: warm, in their handshake or closing.
const SPARE_CONNECTIONS: usize = 16_384;

/// Runs until a signal says to stop. `config` is the file that SIGHUP reads again.
pub fn run(settings: Settings, config: Option<PathBuf>) -> Result<()> {
    log::init(settings.log_level);
    let mut runtime = match settings.workers {
        1 => runtime::Builder::new_current_thread(),
        _ => runtime::Builder::new_multi_thread(),
    };
    let runtime = runtime
        .worker_threads(settings.workers)
        .enable_all()
        .build()?;
    let outcome = runtime.block_on(start_and_serve(settings, config.as_deref()));
    // A name lookup that hangs must not hold up the exit.
    runtime.shutdown_timeout(Duration::from_millis(200));
    outcome
}

async fn start_and_serve(settings: Settings, config: Option<&Path>) -> Result<()> {
    // Caught before the host is touched, so that a signal during start-up still restores it.
    let mut signals = Signals::new().context("cannot catch signals")?;
    let keys = Keys::new(&settings, KeyFiles::read(&settings)?);
    let usage = Usage::open(&settings)?;
    let limit = connection_limit(settings.max_connections);
    let shared = Shared::new(build_stack(&settings, &usage, limit).await?, limit);
    let settings = watch::Sender::new(settings);

    let caps = tokio::spawn(
        usage
            .clone()
            .enforce(shared.stack.clone(), settings.subscribe()),
    );

    let served = async {
        let mut services = Services::start(&shared, settings.subscribe(), &keys, &usage).await?;
        // Whoever started us may have closed stdout, which is no reason to stop.
        writeln!(std::io::stdout(), "ready {}", services.describe()).ok();
        loop {
            tokio::select! {
                () = signals.stop.recv() => break,
                _ = signals.reload.recv() => match reload(&shared.stack, &settings, &keys, &usage, config).await {
                    Ok(what) => info!("reloaded {what}"),
                    Err(cause) => error!("keeping the old settings: {cause:#}"),
                },
                cause = shared.stack.failed() => return Err(anyhow!(cause).context("the stack failed")),
            }
        }
        shared.start_draining();
        services.stop_accepting().await;
        let grace = Duration::from_secs(settings.borrow().drain.into());
        Ok(drain(&shared, grace, &mut signals.stop).await)
    };
    let served: Result<Duration> = served.await;
    let grace = *served.as_ref().unwrap_or(&Duration::ZERO);
    let restored = tokio::select! {
        restored = shared.stack.shutdown(grace) => restored,
        () = signals.stop.recv() => shared.stack.shutdown(Duration::ZERO).await,
    };
    caps.abort();
    if let Err(cause) = usage
        .count(&settings.borrow().path)
        .and_then(|_| usage.save())
    {
        error!("{cause:#}");
    }
    served.and(restored.context("cannot restore the host's network settings"))
}

/// Waits for the open connections, unless a second signal comes. Returns how long the stack may
/// then take to deliver what finished connections left in its buffers.
async fn drain(shared: &Shared, grace: Duration, stop: &mut Stop) -> Duration {
    let deadline = Instant::now() + grace;
    info!(
        "stopping; {} open connections get {grace:?} to finish",
        shared.open_connections()
    );
    while shared.open_connections() > 0 && Instant::now() < deadline {
        tokio::select! {
            () = sleep(Duration::from_millis(20)) => {}
            () = stop.recv() => return Duration::ZERO,
        }
    }
    deadline - Instant::now()
}

/// Returns what it read again. Everything is read before anything changes.
async fn reload(
    stack: &Stack,
    settings: &watch::Sender<Settings>,
    keys: &Keys,
    usage: &Usage,
    config: Option<&Path>,
) -> Result<&'static str> {
    let what = match (config, keys) {
        (None, Keys::None) => anyhow::bail!("there is no config file or key file to reload"),
        (None, _) => "the key",
        (Some(_), Keys::None) => "the paths and the scheduler",
        (Some(_), Keys::Client(_)) => "the paths, the scheduler and the key",
        (Some(_), Keys::Server(_)) => "the clients, their keys and the scheduler",
    };
    let old = settings.borrow().clone();
    let new = config.map_or_else(|| Ok(old.clone()), config::load)?;
    anyhow::ensure!(
        new.role == old.role,
        "the role cannot change without a restart"
    );
    let applied = Settings {
        key_file: new.key_file.clone(),
        client: new.client.clone(),
        allow: new.allow.clone(),
        ports: new.ports.clone(),
        path: new.path.clone(),
        scheduler: new.scheduler,
        duplicates: new.duplicates,
        ..old.clone()
    };
    let key_files = KeyFiles::read(&applied)?;

    if config.is_some() && old.role == Some(Role::Client) {
        usage.count(&new.path)?;
        stack.set_paths(usage.usable(&new.path)).await?;
    }
    // Setting the same scheduler again would make every connection forget what it has learnt.
    if (new.scheduler, new.duplicates) != (old.scheduler, old.duplicates) {
        stack.set_scheduler(new.scheduler_factory());
    }
    keys.replace(key_files);
    for key in applied.differences(&new) {
        warn!("the change to `{key}` takes effect at the next start");
    }
    settings.send_replace(applied);
    Ok(what)
}

async fn build_stack(settings: &Settings, usage: &Usage, limit: usize) -> Result<Stack> {
    let options = Options::default()
        .scheduler(settings.scheduler_factory())
        .congestion_control(settings.cc)
        .checksum(settings.checksum.0)
        .max_subflows(settings.max_subflows)
        .timeout(Duration::from_secs(settings.timeout.into()));
    let builder = Stack::builder()
        .carrier(settings.carrier)
        .offload(settings.offload.0)
        .workers(settings.workers)
        .accept_only(settings.role == Some(Role::Server))
        .allow_absent_paths(settings.allow_absent_paths)
        .deny_initial_joins(settings.deny_initial_joins)
        .max_connections(limit + SPARE_CONNECTIONS)
        .max_memory(settings.max_memory << 20)
        .options(options);
    let builder = usage
        .usable(&settings.path)
        .into_iter()
        .fold(builder, |builder, path| builder.path(path));
    let builder = settings
        .announce
        .iter()
        .fold(builder, |builder, address| builder.announce(address.0));
    Ok(builder.build().await?)
}

/// Raises the descriptor limit as far as it goes, and keeps the connections within it: past it they
/// would wait in the backlog instead of being refused.
fn connection_limit(wanted: usize) -> usize {
    let Ok(descriptors) = rlimit::increase_nofile_limit(u64::MAX) else {
        return wanted;
    };
    let possible = descriptors.saturating_sub(SPARE_DESCRIPTORS).max(1);
    if possible < wanted as u64 {
        info!("at most {possible} connections, as the hard limit on open files is {descriptors}");
    }
    possible.min(wanted as u64) as usize
}
