//! Data caps: counts what each capped link's interfaces carry, and takes a link that has reached its
//! cap from the stack.

mod count;
mod folder;
mod ledger;

use std::{
    collections::HashMap,
    fs,
    path::PathBuf,
    sync::{Arc, Mutex, MutexGuard},
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, Result};
use bytesize::ByteSize;
use mpstack::{PathSpec, Stack};
use tokio::{sync::watch, task::spawn_blocking, time::sleep};
use tracing::{info, warn};

use crate::{
    config::{Cap, ClientSettings, Uplink},
    lock,
    log::warn_throttled,
};
use count::PeriodUsage;
pub use count::{CLOCK_IS_SET, Counters, is_new_period};
use ledger::Ledger;

pub const WARN_AT_PERCENT: u64 = 80;
/// The file is written at each further percent of a cap, and otherwise this seldom.
const SAVE_INTERVAL: Duration = Duration::from_secs(6 * 3600);
/// After a failure it is tried this often.
const RETRY_INTERVAL: Duration = Duration::from_secs(60);
/// In bytes per second. The counters are read before a link this fast could use up what is left.
const GIGABIT: f64 = 125e6;
/// Bounds on the pause between two readings, in seconds.
const MIN_PAUSE: f64 = 0.05;
const MAX_PAUSE: f64 = 1.0;

pub struct Usage {
    folder: PathBuf,
    state: Mutex<State>,
    /// Held while the file is written.
    writing: Mutex<()>,
    /// The stack's choice of uplinks.
    applied: tokio::sync::Mutex<Vec<PathSpec>>,
}

struct State {
    /// Opened when a link first has a cap.
    ledger: Option<Ledger>,
    /// Each link's percentage of its cap, when last saved and logged.
    percents: HashMap<String, u64>,
    saved_at: Instant,
    /// Why the counts are only in memory, if they are.
    unsaved: Option<String>,
}

impl Usage {
    pub fn open(settings: &ClientSettings) -> Result<Arc<Self>> {
        let state = Mutex::new(State {
            ledger: None,
            percents: HashMap::new(),
            saved_at: Instant::now(),
            unsaved: None,
        });
        let mut usage = Self {
            folder: settings.state_dir.clone(),
            state,
            writing: Mutex::default(),
            applied: Default::default(),
        };
        if usage.count(&settings.uplinks)? {
            usage.save();
        }
        usage.applied = usage.usable(&settings.uplinks).into();
        Ok(usage.into())
    }

    /// Why the counts would not outlast the daemon, if they would not.
    pub fn unsaved(&self) -> Option<String> {
        self.state().unsaved.clone()
    }

    /// In its period, if it has a cap.
    pub fn used(&self, uplink: &Uplink) -> Option<u64> {
        let state = self.state();
        let count = state.ledger.as_ref()?.links.get(uplink.spec.interface());
        uplink.cap.and(count).map(|count| count.used_bytes)
    }

    /// What is left of its cap, if it has one.
    pub fn left(&self, uplink: &Uplink) -> Option<u64> {
        Some(uplink.cap?.0.saturating_sub(self.used(uplink)?))
    }

    /// The choice of uplinks for the stack.
    pub fn usable(&self, uplinks: &[Uplink]) -> Vec<PathSpec> {
        let usable = uplinks.iter().filter(|uplink| self.left(uplink) != Some(0));
        let usable = usable.map(|uplink| uplink.spec.clone()).collect();
        if uplinks.is_empty() {
            usable
        } else {
            or_none(usable)
        }
    }

    /// Returns whether the file is due to be written.
    pub fn count(&self, uplinks: &[Uplink]) -> Result<bool> {
        let capped = || {
            uplinks
                .iter()
                .filter_map(|uplink| Some((uplink, uplink.cap?)))
        };
        if capped().next().is_none() {
            return Ok(false);
        }
        let State {
            ledger,
            percents,
            saved_at,
            unsaved,
        } = &mut *self.state();
        let interval = unsaved.as_ref().map_or(SAVE_INTERVAL, |_| RETRY_INTERVAL);
        let ledger = match ledger {
            Some(ledger) => ledger,
            None => ledger.insert(Ledger::open(&self.folder)?),
        };
        let (all, mut is_due) = (interface_counters()?, saved_at.elapsed() > interval);
        let now = SystemTime::UNIX_EPOCH
            .elapsed()
            .unwrap_or_default()
            .as_secs();
        for (uplink, cap) in capped() {
            let (name, mut counters) = (uplink.spec.interface(), all.clone());
            counters.retain(|interface, _| uplink.covers(interface));
            let count = ledger
                .links
                .entry(name.into())
                .or_insert_with(|| PeriodUsage {
                    // A new cap counts from now, as the counters may be months old.
                    counters: if ledger.has_lost_counts {
                        Counters::new()
                    } else {
                        counters.clone()
                    },
                    ..PeriodUsage::default()
                });
            count.follow_calendar(now as i64, uplink.reset_day.map_or(1, |day| day.0));
            count.add(counters);
            let percent = (count.used_bytes.saturating_mul(100) / cap.0).min(100);
            let before = percents.insert(name.into(), percent);
            is_due |= before != Some(percent);
            log_change(name, cap, before.unwrap_or(0), percent);
        }
        Ok(is_due)
    }

    /// Blocks. A full or read-only folder is no reason to leave a house offline, so a failure only warns.
    pub fn save(&self) {
        let _writing = self.writing.lock();
        let ledger = {
            let mut state = self.state();
            state.saved_at = Instant::now();
            state.ledger.clone()
        };
        let is_counting = ledger.is_some();
        let failure = ledger.and_then(|ledger| ledger.save(&self.folder).err());
        let failure =
            failure.map(|cause| format!("{cause:#}; it is kept in memory until the daemon stops"));
        let failure = failure.or_else(|| folder::volatility(&self.folder).filter(|_| is_counting));
        let before = std::mem::replace(&mut self.state().unsaved, failure.clone());
        match (before, failure) {
            (None, Some(cause)) => warn!("{cause}"),
            (Some(_), None) => info!("the count of capped links is saved again"),
            _ => {}
        }
    }

    /// Gives the stack those of the links that are within their caps.
    pub async fn apply(
        &self,
        stack: &Stack,
        settings: &watch::Receiver<ClientSettings>,
    ) -> Result<()> {
        let mut applied = self.applied.lock().await;
        let usable = self.usable(&settings.borrow().uplinks);
        if usable != *applied {
            stack
                .set_paths(usable.clone())
                .await
                .context("cannot change the links in use")?;
            *applied = usable;
        }
        Ok(())
    }

    pub async fn enforce(self: Arc<Self>, stack: Stack, settings: watch::Receiver<ClientSettings>) {
        let mut saving: Option<tokio::task::JoinHandle<()>> = None;
        let mut is_due = false;
        loop {
            let uplinks = settings.borrow().uplinks.clone();
            let counted = self.count(&uplinks);
            is_due |= matches!(counted, Ok(true));
            if let Err(cause) = self.apply(&stack, &settings).await.and(counted) {
                warn_throttled!("{cause:#}");
            }
            // Writing to flash can take seconds, and counting must not pause for that.
            if is_due && saving.as_ref().is_none_or(|task| task.is_finished()) {
                let usage = self.clone();
                (saving, is_due) = (Some(spawn_blocking(move || usage.save())), false);
            }
            let left = uplinks.iter().filter_map(|uplink| self.left(uplink));
            let least = left.filter(|&left| left > 0).min().unwrap_or(u64::MAX);
            let pause = (least as f64 / GIGABIT).clamp(MIN_PAUSE, MAX_PAUSE);
            sleep(Duration::from_secs_f64(pause)).await;
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }
}

/// To the stack an empty choice means every link. No interface's name is as long as this pattern.
fn or_none(mut specs: Vec<PathSpec>) -> Vec<PathSpec> {
    if specs.is_empty() {
        specs.push(PathSpec::new("?".repeat(16)));
    }
    specs
}

fn log_change(name: &str, cap: Cap, before: u64, percent: u64) {
    let cap = ByteSize(cap.0).display().si();
    if percent == 100 && before < 100 {
        warn!("link {name} has reached its cap of {cap}, and is not used until its reset day");
    } else if percent >= WARN_AT_PERCENT && before < WARN_AT_PERCENT {
        warn!("link {name} has used {WARN_AT_PERCENT}% of its cap of {cap}");
    } else if percent < 100 && before == 100 {
        info!("link {name} is within its cap again");
    }
}

/// Unlike `/sys`, this file always describes our own network namespace.
pub fn interface_counters() -> Result<Counters> {
    let table = fs::read_to_string("/proc/net/dev").context("cannot read /proc/net/dev")?;
    let parse = |line: &str| {
        let (name, figures) = line.split_once(':')?;
        // Eight figures for each direction, of which the first is the bytes.
        let bytes = figures
            .split_whitespace()
            .step_by(8)
            .flat_map(str::parse::<u64>);
        Some((name.trim().to_owned(), bytes.sum()))
    };
    Ok(table.lines().filter_map(parse).collect())
}
