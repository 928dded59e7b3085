//! Data caps: counts what each capped link's interfaces carry, and takes a link that has reached its
//! cap from the stack.

mod count;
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
use mpstack::{PathSpec, Stack, host::absent_paths};
use tokio::{sync::watch, task::spawn_blocking, time::sleep};
use tracing::{info, warn};

use crate::{
    config::{Cap, Settings, Uplink},
    lock,
};
pub use count::Counters;
use count::PeriodUsage;
use ledger::Ledger;

pub const WARN_AT_PERCENT: u64 = 80;
/// The file is written at each further percent of a cap, and otherwise this seldom.
const SAVE_INTERVAL: Duration = Duration::from_secs(6 * 3600);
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
}

struct State {
    /// Opened when a link first has a cap.
    ledger: Option<Ledger>,
    /// Each link's percentage of its cap, when last saved and logged.
    percents: HashMap<String, u64>,
    saved_at: Instant,
}

impl Usage {
    pub fn open(settings: &Settings) -> Result<Arc<Self>> {
        let state = Mutex::new(State {
            ledger: None,
            percents: HashMap::new(),
            saved_at: Instant::now(),
        });
        let usage = Arc::new(Self {
            folder: settings.state_dir(),
            state,
            writing: Mutex::default(),
        });
        if usage.count(&settings.path)? {
            usage.save()?;
        }
        Ok(usage)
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
        } = &mut *self.state();
        let ledger = match ledger {
            Some(ledger) => ledger,
            None => ledger.insert(Ledger::open(&self.folder)?),
        };
        let (all, mut is_due) = (interface_counters()?, saved_at.elapsed() > SAVE_INTERVAL);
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
                    counters: if ledger.replaces_damaged {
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

    /// Blocks.
    pub fn save(&self) -> Result<()> {
        let _writing = self.writing.lock();
        let ledger = {
            let mut state = self.state();
            state.saved_at = Instant::now();
            state.ledger.clone()
        };
        ledger.map_or(Ok(()), |ledger| ledger.save(&self.folder))
    }

    pub async fn enforce(self: Arc<Self>, stack: Stack, settings: watch::Receiver<Settings>) {
        let mut applied = self.usable(&settings.borrow().path);
        let mut saving: Option<tokio::task::JoinHandle<()>> = None;
        let mut is_due = false;
        loop {
            let uplinks = settings.borrow().path.clone();
            is_due |= self
                .count(&uplinks)
                .inspect_err(|cause| warn!("{cause:#}"))
                .unwrap_or(false);
            let usable = self.usable(&uplinks);
            if usable != applied {
                applied = apply(&stack, usable, applied).await;
            }
            // Writing to flash can take seconds, and counting must not pause for that.
            if is_due && saving.as_ref().is_none_or(|task| task.is_finished()) {
                let usage = self.clone();
                let save = move || usage.save().unwrap_or_else(|cause| warn!("{cause:#}"));
                (saving, is_due) = (Some(spawn_blocking(save)), false);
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

/// Returns the choice that the stack has afterwards. It may refuse one that names a modem which is
/// unplugged just now, and that must not keep a capped link in use.
async fn apply(stack: &Stack, mut wanted: Vec<PathSpec>, before: Vec<PathSpec>) -> Vec<PathSpec> {
    if stack.set_paths(wanted.clone()).await.is_ok() {
        return wanted;
    }
    let absent = absent_paths(&wanted).unwrap_or_default();
    wanted.retain(|spec| spec.is_pattern() || !absent.contains(spec));
    let present = or_none(wanted);
    if present != before
        && let Err(cause) = stack.set_paths(present.clone()).await
    {
        warn!("cannot change the links in use: {cause}");
        return before;
    }
    present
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
