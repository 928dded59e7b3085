//! Zeng et al., "Optimizing Multipath QUIC Transmission over Heterogeneous Paths", Computer
//! Networks, 2022.

use std::time::Duration;

use anyhow::Result;
use mpstack_sched::SchedulerKind::{Etc, MinRtt};
use rand::Rng;

use super::{
    Study,
    claim::{Cause, Claim, intervals},
    lab::{Lab, draws, once, path},
    runs::{Runs, at_least, mean_ms, mean_of},
};
use crate::{
    scenario::{Bulk, PathSpec, Workload},
    stats::Estimate,
};

pub(super) static STUDY: Study = Study {
    name: "etc",
    conditions: include_str!("../../scenarios/papers/etc.toml"),
    assumed: "OLIA; MPTCP in place of MPQUIC, with self-tuning buffers; Mininet's queue of 1,000 \
        packets; uniform draws from table 3, with the loss applied each way; the paths take turns to \
        open the connection. LRF is minrtt.",
    assume: |assumed, all| {
        all.tcp.pacing ^= assumed.one_of("pacing", false, &[("reversed", true)]);
        let fixed = assumed.one_of("buffers", None, &[("fixed at 16 MiB", Some(16 << 20))]);
        (all.send_buffer, all.receive_buffer) =
            (fixed.or(all.send_buffer), fixed.or(all.receive_buffer));
    },
    subject: Etc,
    refinements: None,
    experiments: &[large_file, small_file, more_paths],
};

/// As in the paper, a path's first letter is its latency and the second its loss: high or low.
const GROUPS: [&str; 6] = ["hh_lh", "hl_lh", "hh_ll", "hl_ll", "lh_ll", "hl_hh"];
const LARGE: u64 = 100_000_000;
const FEWER_DRAWS: &str = "8 draws per group in place of 20";

fn links(lab: &Lab, case: usize, group: &str, run: u32) -> Vec<PathSpec> {
    let mut rng = draws(case, run);
    let draw = |class: &str| {
        let rtt = if class.starts_with('h') {
            100.0..200.0
        } else {
            1.0..50.0
        };
        let loss = if class.ends_with('h') {
            0.001..0.005
        } else {
            0.0..0.001
        };
        let loss = lab
            .assumed
            .scaled("the loss each way", rng.random_range(loss));
        let queue = lab.assumed.scaled("queues", 1000.0) as u32;
        PathSpec {
            loss,
            ..path(rng.random_range(90.0..100.0), rng.random_range(rtt), queue)
        }
    };
    let mut paths: Vec<_> = group.split('_').map(draw).collect();
    paths.rotate_left(run as usize % 2);
    paths
}

fn download(lab: &Lab, groups: &[&str], size: u64, runs: u32) -> Result<Vec<[Runs; 2]>> {
    let cases: Vec<_> = groups.iter().enumerate().collect();
    lab.grid(&cases, [MinRtt, Etc], runs, |&(case, group), kind, run| {
        lab.setup(
            links(lab, case, group, run),
            Workload::Objects(once(size)),
            kind,
        )
    })
}

fn savings(grid: &[[Runs; 2]]) -> Vec<Estimate> {
    let saving = |[lrf, etc]: &[Runs; 2]| etc.saving(lrf, mean_ms);
    grid.iter().map(saving).collect()
}

/// Tests whether any scheduler could gain `percent` on LRF in a group. An endless transfer with
/// ample buffers keeps every window full, so what it delivers in LRF's time is an upper bound.
fn no_room(lab: &Lab, (case, group): (usize, &str), lrf: &Runs, percent: f64) -> Result<Cause> {
    let lab = lab
        .varied(|all| (all.send_buffer, all.receive_buffer) = (Some(128 << 20), Some(128 << 20)));
    let times = lrf.each(mean_ms);
    let grid = lab.grid(&[()], [MinRtt], times.len() as u32, |(), kind, run| {
        let bulk = Bulk {
            duration: Duration::from_secs_f64(times[run as usize] / 1e3),
            upload: false,
        };
        lab.setup(links(&lab, case, group, run), Workload::Bulk(bulk), kind)
    })?;
    let more = grid[0][0].estimate(mean_of(|run| {
        100.0 * (run.path_bytes.iter().sum::<u64>() as f64 / LARGE as f64 - 1.0)
    }));
    Ok(Cause {
        suspected: "congestion control sets LRF's time, and leaves a scheduler little to gain",
        finding: format!(
            "in {group}, windows that are always full carry {}% more in that time",
            intervals([more], 1)
        ),
        confirmed: more.value + more.margin.unwrap_or(0.0) < percent,
    })
}

fn by_group(saved: &[Estimate]) -> String {
    let saved = intervals(saved.iter().copied(), 1);
    format!("ETC saves {saved}% in {}", GROUPS.join(" / "))
}

/// Figure 7.
fn large_file(lab: &mut Lab) -> Result<()> {
    let large = Claim {
        claim: "100 MB over two paths, in six groups of round trip and loss",
        published: "ETC ahead of LRF in all, and 29.6% faster in hl_lh",
        rule: "ETC's saving is above zero in all, and at least half of 29.6% in hl_lh",
        shortened: FEWER_DRAWS,
        ..Claim::default()
    };
    let grid = download(lab, &GROUPS, LARGE, lab.length(8, 20))?;
    let saved = savings(&grid);
    let is_ahead = saved.iter().all(|&saved| at_least(saved) > 0.0);
    lab.judge(
        large,
        by_group(&saved),
        is_ahead && saved[1].value >= 29.6 / 2.0,
    );
    lab.explain(|lab| no_room(lab, (1, GROUPS[1]), &grid[1][0], 29.6 / 2.0))
}

/// Figure 6.
fn small_file(lab: &mut Lab) -> Result<()> {
    let small = Claim {
        claim: "5 MB over the same groups",
        published: "no significant difference",
        rule: "every group is within 5% either way",
        ..Claim::default()
    };
    let saved = savings(&download(lab, &GROUPS, 5_000_000, 20)?);
    let is_level = saved.iter().all(|saved| saved.value.abs() <= 5.0);
    lab.judge(small, by_group(&saved), is_level);
    Ok(())
}

/// Figure 8.
fn more_paths(lab: &mut Lab) -> Result<()> {
    let claim = Claim {
        claim: "100 MB over three, four and five paths",
        published: "ETC ahead of LRF, and close to it with five",
        rule: "ETC's saving is above zero with three and four paths, and within 10% with five",
        shortened: FEWER_DRAWS,
        ..Claim::default()
    };
    let groups = ["hl_ll_ll", "hl_ll_hl_ll", "hl_ll_ll_ll_ll"];
    let grid = download(lab, &groups, LARGE, lab.length(8, 20))?;
    let saved = savings(&grid);
    let holds =
        at_least(saved[0]) > 0.0 && at_least(saved[1]) > 0.0 && saved[2].value.abs() <= 10.0;
    lab.judge(claim, format!("ETC saves {}%", intervals(saved, 1)), holds);
    lab.explain(|lab| no_room(lab, (0, groups[0]), &grid[0][0], 10.0))
}
