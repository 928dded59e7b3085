//! The packaged service: its user, and whoever starts it.

use std::{
    path::Path,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};

use super::{
    DEFAULT_CONFIG, folder_of,
    program::output_of,
    say,
    uci::{self, INIT_SCRIPT},
};
use crate::admin::{
    messages::{Reply, Request},
    remote::Daemon,
};

const NAME: &str = "mpstackd";
/// Enough for a slow router.
const START_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Clone, Copy)]
pub enum Manager {
    Systemd,
    Procd,
}

impl Manager {
    /// The one that runs this host, if our service is installed.
    pub fn find() -> Option<Self> {
        let exists = |path| Path::new(path).exists();
        if exists("/run/systemd/system") {
            output_of("systemctl", &["cat", NAME])
                .ok()
                .map(|_| Self::Systemd)
        } else {
            (exists("/sbin/procd") && exists(INIT_SCRIPT)).then_some(Self::Procd)
        }
    }

    /// Now, and at every boot.
    fn start(self) -> Result<()> {
        match self {
            Self::Systemd => output_of("systemctl", &["enable", "--now", NAME]),
            Self::Procd => {
                uci::enable()?;
                output_of(INIT_SCRIPT, &["enable"])?;
                output_of(INIT_SCRIPT, &["start"])
            }
        }
        .map(drop)
    }

    /// The last error that the daemon has logged.
    fn last_error(self) -> Option<String> {
        let log = match self {
            Self::Systemd => output_of("journalctl", &["-u", NAME, "-n", "20", "-o", "cat"]),
            Self::Procd => output_of("logread", &["-e", NAME]),
        };
        let (_, error) = log.as_ref().ok()?.rsplit_once("error: ")?;
        error.lines().next().map(Into::into)
    }
}

/// Puts a changed config into effect, as far as a daemon runs with it or `manager` can start one.
pub fn apply(config: &Path, manager: Option<Manager>) -> Result<()> {
    let running = running_with(config);
    if let Some(daemon) = &running {
        reload(daemon).context("the running daemon has not taken the change")?;
    }
    let Some(manager) = manager else {
        if running.is_none() {
            say!("Start it with: mpstackd run --config {}", config.display());
        }
        return Ok(());
    };
    let deadline = Instant::now() + START_TIMEOUT;
    manager.start().context("cannot start the service")?;
    while running_with(config).is_none() {
        ensure!(
            Instant::now() < deadline,
            "the service does not start: {}",
            manager.last_error().unwrap_or("see its log".into())
        );
        sleep(Duration::from_millis(100));
    }
    say!("The service runs, and starts at boot. `mpstackd status` shows it.");
    Ok(())
}

fn running_with(config: &Path) -> Option<Daemon> {
    let config = config.canonicalize().ok()?;
    let is_same = |file: &Path| file.canonicalize().is_ok_and(|file| file == config);
    let mut all = Daemon::all().ok()?.into_iter();
    all.find(|daemon| daemon.identity.config.as_deref().is_some_and(is_same))
}

fn reload(daemon: &Daemon) -> Result<()> {
    if let Some(Reply::Reloaded(outcome)) = daemon.ask(&Request::Reload)?.next().transpose()? {
        say!("The running daemon has read the change.");
        outcome
            .problems
            .iter()
            .for_each(|problem| say!("warning: {problem}"));
        for key in outcome.needs_restart {
            say!("warning: restart it for the change to `{key}`");
        }
    }
    Ok(())
}

/// Gives a key that root has made to whoever will read it: the service's user in the service's folder,
/// and elsewhere the folder's owner.
pub fn hand_over(key_file: &Path) -> Result<()> {
    let is_the_services = folder_of(key_file) == folder_of(Path::new(DEFAULT_CONFIG));
    crate::os::hand_over(key_file, is_the_services.then_some(NAME))
        .with_context(|| format!("cannot give {} to its user", key_file.display()))
}
