//! Runs trials side by side, as many as the cores can serve without delaying their packets.

use std::sync::mpsc;
use std::thread;

use indicatif::{ProgressBar, ProgressStyle};

use super::contender::Contender;
use super::results::{Cell, Row};
use super::trial::{Measurement, Trial};
use crate::scenario::Scenario;

/// The emulated traffic that one core is given, in Mbit/s. It keeps the core about a third busy.
const MBIT_PER_CORE: f64 = 150.0;
/// The load added to each trial for its set-up and its bursts.
const BASE_MBIT: f64 = 8.0;

/// Sets up the links and runs one trial on them.
pub type Runner = fn(&Trial, &Scenario, &Contender) -> anyhow::Result<Measurement>;

/// Fills in the outcome of every row. At most `jobs` run at once.
pub fn run(cells: &mut [Cell], jobs: usize, runner: Runner) {
    let mut waiting: Vec<_> = (cells.iter_mut())
        .flat_map(
            |Cell {
                 scenario,
                 trial,
                 rows,
                 ..
             }| {
                let (scenario, trial) = (&*scenario, &*trial);
                rows.iter_mut().map(move |row: &mut Row| {
                    let (mbit, seconds) = trial.load(scenario, &row.contender);
                    (scenario, trial, row, mbit + BASE_MBIT, seconds)
                })
            },
        )
        .collect();
    waiting.sort_by(|a, b| b.4.total_cmp(&a.4));

    let style = ProgressStyle::with_template("{bar:30} {pos}/{len} trials, {elapsed} {wide_msg}");
    let progress = ProgressBar::new(waiting.len() as u64)
        .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
    progress.enable_steady_tick(std::time::Duration::from_millis(500));
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let (mut spare, mut running) = (MBIT_PER_CORE * cores as f64, 0);
    let (done, finished) = mpsc::channel();
    thread::scope(|scope| {
        while running > 0 || !waiting.is_empty() {
            let fits = |mbit| running == 0 || (running < jobs && mbit <= spare);
            if let Some(next) = waiting.iter().position(|job| fits(job.3)) {
                let (scenario, trial, row, mbit, _) = waiting.remove(next);
                (spare, running) = (spare - mbit, running + 1);
                let (slot, progress) = (Slot(done.clone(), mbit), &progress);
                scope.spawn(move || {
                    let _slot = slot;
                    row.outcome =
                        runner(trial, scenario, &row.contender).map_err(|e| format!("{e:#}"));
                    let (workload, contender) =
                        (trial.label(scenario), row.contender.label(scenario));
                    progress.set_message(format!("{}: {workload}, {contender}", scenario.name));
                    progress.inc(1);
                });
            } else if let Ok(mbit) = finished.recv() {
                (spare, running) = (spare + mbit, running - 1);
            }
        }
    });
    progress.finish_and_clear();
}

/// Hands a trial's load back when it ends, also by a panic.
struct Slot(mpsc::Sender<f64>, f64);

impl Drop for Slot {
    fn drop(&mut self) {
        let _ = self.0.send(self.1);
    }
}
