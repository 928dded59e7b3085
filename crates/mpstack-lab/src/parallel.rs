//! Independent jobs on all cores.

use std::time::Duration;

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};
use rayon::prelude::*;

/// Does `work` for every job and returns the results in the jobs' order, or the error of a job that
/// fails. A terminal shows a progress bar with `label` meanwhile.
pub fn run_all<J: Sync, R: Send>(
    label: &str,
    jobs: &[J],
    work: impl Fn(&J) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {pos}/{len} {elapsed}")?;
    let bar = ProgressBar::new(jobs.len() as u64).with_style(style);
    bar.set_message(label.to_owned());
    bar.enable_steady_tick(Duration::from_millis(250));

    // Jobs differ widely in length, so rayon must not batch them.
    let jobs = jobs.par_iter().with_max_len(1);
    jobs.map(&work).inspect(|_| bar.inc(1)).collect()
}
