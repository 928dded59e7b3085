//! Zeng et al., "Optimizing Multipath QUIC Transmission over Heterogeneous Paths", Computer
//! Networks, 2022.

use anyhow::Result;
use mpstack_core::CongestionControl::Olia;
use mpstack_sched::SchedulerKind::{Etc, MinRtt};
use rand::Rng;

use super::{
    Study,
    claim::{Claim, extremes, list, saving},
    lab::{Lab, classic, draws, once, path},
};
use crate::{
    scenario::{PathSpec, Workload},
    sim::Setup,
    stats::mean,
};

pub(super) const STUDY: Study = Study {
    name: "etc",
    assumed: "MPTCP in place of MPQUIC, with self-tuning buffers; Mininet's queue of 1,000 packets; \
        uniform draws from table 3, with the loss applied each way; the paths take turns to open \
        the connection. LRF is minrtt.",
    experiments: &[two_paths, more_paths],
};

/// As in the paper, a path's first letter is its latency and the second its loss: high or low.
const GROUPS: [&str; 6] = ["hh_lh", "hl_lh", "hh_ll", "hl_ll", "lh_ll", "hl_hh"];

/// ETC's saving on LRF for each group, in per cent.
fn savings(lab: &Lab, groups: &[&str], size: u64, runs: u32) -> Result<Vec<f64>> {
    let cases: Vec<_> = groups.iter().enumerate().collect();
    let grid = lab.grid(&cases, [MinRtt, Etc], runs, |&(case, group), kind, run| {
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
            let loss = rng.random_range(loss);
            PathSpec {
                loss,
                ..path(rng.random_range(90.0..100.0), rng.random_range(rtt), 1000)
            }
        };
        let mut paths: Vec<_> = group.split('_').map(draw).collect();
        paths.rotate_left(run as usize % 2);
        Setup {
            wait_for_joins: false,
            ..classic(paths, Workload::Objects(once(size)), kind, Olia)
        }
    })?;
    Ok(grid
        .iter()
        .map(|[lrf, etc]| saving(etc.mean_ms(), lrf.mean_ms()))
        .collect())
}

/// Figures 6 and 7.
fn two_paths(lab: &mut Lab) -> Result<()> {
    let large = Claim {
        claim: "100 MB over two paths, in six groups of round trip and loss",
        published: "ETC up to 29.6% faster than LRF",
        rule: "the best group's saving is at least half the published one",
        shortened: "4 draws per group in place of 20",
        reason: "Our LRF keeps every window full and its buffers are large enough not to \
            block, so the congestion control sets the time and no split can gain more than the \
            last round trip. Fixed weights can only leave a window unused.",
        ..Claim::default()
    };
    let small = Claim {
        claim: "5 MB over the same groups",
        published: "no significant difference",
        rule: "the mean saving over the groups is within 10% either way",
        ..Claim::default()
    };
    let by_group = |savings: &[f64]| {
        format!(
            "ETC saves {}% in {}",
            list(savings.iter().copied(), 0),
            GROUPS.join(" / ")
        )
    };
    let saved = savings(lab, &GROUPS, 100_000_000, lab.length(4, 20))?;
    lab.judge(large, by_group(&saved), extremes(saved).0 >= 29.6 / 2.0);
    let saved = savings(lab, &GROUPS, 5_000_000, 20)?;
    lab.judge(small, by_group(&saved), mean(&saved).abs() <= 10.0);
    Ok(())
}

/// Figure 8.
fn more_paths(lab: &mut Lab) -> Result<()> {
    let claim = Claim {
        claim: "100 MB over three, four and five paths",
        published: "ETC ahead of LRF, and close to it with five",
        rule: "ETC is faster with three and four paths, and within 10% with five",
        shortened: "4 draws per group in place of 20",
        reason: "As with two paths, our LRF already keeps every window full.",
        ..Claim::default()
    };
    let groups = ["hl_ll_ll", "hl_ll_hl_ll", "hl_ll_ll_ll_ll"];
    let saved = savings(lab, &groups, 100_000_000, lab.length(4, 20))?;
    let holds = saved[0] > 0.0 && saved[1] > 0.0 && saved[2].abs() <= 10.0;
    lab.judge(claim, format!("ETC saves {}%", list(saved, 0)), holds);
    Ok(())
}
