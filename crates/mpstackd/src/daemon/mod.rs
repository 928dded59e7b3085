//! The daemon's life: start, reload and drain.

mod governor;
mod keys;
mod links;
mod moderation;
mod roles;
mod services;
mod signals;

use std::{
    io::Write,
    path::PathBuf,
    sync::{Arc, Mutex, OnceLock},
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use tokio::{
    runtime,
    sync::mpsc,
    task::JoinSet,
    time::{Instant, sleep},
};
use tracing::{error, info, warn};

use crate::{
    admin::{self, Reload, Source},
    config::{self, Role, Settings},
    lock, log,
    shared::Shared,
};
pub use keys::check_keys;
use moderation::Moderation;
pub use roles::Running;
use services::Services;
use signals::{Ending, Signals, Stop};

struct Daemon {
    shared: Arc<Shared>,
    role: Running,
    source: Arc<Source>,
    services: Services,
    /// Those of the start.
    settings: Settings,
    config: Option<PathBuf>,
}

/// Runs until a signal says to stop. `config` is the file that a reload reads again.
pub fn run(settings: Settings, config: Option<PathBuf>) -> Result<()> {
    log::init(settings.common.log_level);
    let mut runtime = match settings.common.workers {
        1 => runtime::Builder::new_current_thread(),
        _ => runtime::Builder::new_multi_thread(),
    };
    let shared = Arc::new(OnceLock::new());
    if settings.common.workers == 1 && settings.role() == Role::Client {
        moderate(&mut runtime, shared.clone());
    }
    let runtime = runtime
        .worker_threads(settings.common.workers)
        .enable_all()
        .build()?;
    let config = config.map(std::path::absolute).transpose()?;
    runtime.spawn(governor::govern());
    let outcome = runtime.block_on(start_and_serve(settings, config, &shared));
    // A name lookup that hangs must not hold up the exit.
    runtime.shutdown_timeout(Duration::from_millis(200));
    outcome
}

fn moderate(runtime: &mut runtime::Builder, shared: Arc<OnceLock<Arc<Shared>>>) {
    let now = std::time::Instant::now;
    let moderation = Arc::new(Mutex::new(Moderation::new(now())));
    let (waking, counted) = (moderation.clone(), shared.clone());
    let messages = move || counted.get().map_or(0, |it| it.tally.small_messages.get());
    let shortest_rtt = move || {
        (shared.get()?.stack.uplinks().iter())
            .filter_map(|it| it.rtt)
            .min()
    };
    runtime
        .on_thread_unpark(move || lock(&waking).on_wake(now(), messages()))
        .on_thread_park(move || {
            std::thread::sleep(lock(&moderation).on_idle(now(), &shortest_rtt));
        });
}

/// Fills `started` once there is a stack.
async fn start_and_serve(
    settings: Settings,
    config: Option<PathBuf>,
    started: &OnceLock<Arc<Shared>>,
) -> Result<()> {
    // Caught before the host is touched, so that a signal during start-up still restores it.
    let mut signals = Signals::new().context("cannot catch signals")?;
    let (shared, role) = Running::start(&settings).await?;
    started.get_or_init(|| shared.clone());
    let source = Source::new(shared.clone(), role.clone(), config.clone());
    let mut daemon = Daemon {
        services: Services::new(shared.clone(), role.clone(), source.clone()),
        shared: shared.clone(),
        role,
        source,
        settings,
        config,
    };

    let served = daemon.serve(&mut signals).await;
    daemon.role.finish();
    let grace = *served.as_ref().unwrap_or(&Duration::ZERO);
    let restored = tokio::select! {
        restored = shared.stack.shutdown(grace) => restored,
        _ = signals.stop.recv() => shared.stack.shutdown(Duration::ZERO).await,
    };
    daemon.source.store_history();
    if let Err(cause) = daemon.role.save() {
        error!("{cause:#}");
    }
    served.and(restored.context("cannot restore the host's network settings"))
}

impl Daemon {
    /// Returns how long the stack may take to deliver what finished connections left in its buffers.
    async fn serve(&mut self, signals: &mut Signals) -> Result<Duration> {
        if let Some(problem) = self
            .services
            .apply(self.settings.services())
            .await
            .into_iter()
            .next()
        {
            return Err(problem);
        }
        let (asker, mut reloads) = mpsc::channel(1);
        let control =
            crate::os::control::Listener::open().context("cannot open the control socket")?;
        tokio::spawn(admin::control::serve(control, self.source.clone(), asker));
        tokio::spawn(self.source.clone().keep_history());
        let uplinks = self.shared.stack.watch_uplinks();
        let link_log = JoinSet::from_iter([links::log_changes(uplinks, self.source.clone())]);
        // Whoever started us may have closed stdout, which is no reason to stop.
        writeln!(
            std::io::stdout(),
            "ready {}",
            self.services.describe().join(" ")
        )
        .ok();
        let ending = loop {
            // A failure from here on is a crash, and must leak nothing.
            self.role.keep_block(true);
            tokio::select! {
                ending = signals.stop.recv() => break ending,
                _ = signals.reload.recv() => drop(self.reload().await),
                Some(reply) = reloads.recv() => drop(reply.send(self.reload().await)),
                cause = self.shared.stack.failed() => return Err(anyhow!(cause).context("the stack failed")),
            }
        };
        self.role.keep_block(ending == Ending::Restart);
        drop((link_log, reloads));
        self.shared.start_draining();
        self.services.stop_accepting().await;
        let grace = Duration::from_secs(self.shared.settings().drain.into());
        Ok(drain(&self.shared, grace, &mut signals.stop).await)
    }

    /// Reads the key files again, and the config file if there is one.
    async fn reload(&mut self) -> Reload {
        let mut outcome = Reload {
            problems: Vec::new(),
            ..self.source.last_reload()
        };
        let applied = async {
            let new =
                (self.config.as_deref()).map_or_else(|| Ok(self.settings.clone()), config::load)?;
            anyhow::Ok((self.role.apply(&self.shared, &new).await?, new))
        };
        let problems = match applied.await {
            Ok((mut problems, new)) => {
                let services = self.settings.services_after_reload(&new);
                problems.extend(self.services.apply(&services).await);
                outcome.needs_restart = self.settings.waiting_for_restart(&new);
                for key in &outcome.needs_restart {
                    warn!("the change to `{key}` takes effect at the next start");
                }
                info!(
                    "reloaded the {}",
                    if self.config.is_some() {
                        "settings and keys"
                    } else {
                        "key"
                    }
                );
                problems
            }
            Err(cause) => {
                let mut problems = vec![cause.context("keeping the old settings")];
                problems.extend(
                    self.config
                        .iter()
                        .flat_map(|file| self.role.revoke_removed(file)),
                );
                problems
            }
        };
        outcome.problems = problems
            .iter()
            .map(|problem| format!("{problem:#}"))
            .collect();
        outcome
            .problems
            .iter()
            .for_each(|problem| error!("{problem}"));
        self.source.set_last_reload(outcome.clone());
        outcome
    }
}

/// Waits for the open connections, unless a second signal comes. Returns how long the stack may
/// then take to deliver what finished connections left in its buffers.
async fn drain(shared: &Shared, grace: Duration, stop: &mut Stop) -> Duration {
    let deadline = Instant::now() + grace;
    info!(
        "stopping; {} open connections get {grace:?} to finish",
        shared.connections.taken()
    );
    while shared.connections.taken() > 0 && Instant::now() < deadline {
        tokio::select! {
            () = sleep(Duration::from_millis(20)) => {}
            _ = stop.recv() => return Duration::ZERO,
        }
    }
    deadline - Instant::now()
}
