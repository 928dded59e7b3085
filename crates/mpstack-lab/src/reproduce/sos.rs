//! Fahmi et al., "SOS: Stochastic Object-aware Scheduler for low delay communication over
//! multiple wireless paths".

use std::time::Duration;

use anyhow::Result;
use mpstack_core::CongestionControl::Reno;
use mpstack_sched::SchedulerKind::{MinRtt, Sos};

use super::{
    Study,
    claim::{Claim, extremes, list},
    lab::{Lab, Runs, SEGMENT, classic, path},
};
use crate::{
    report::{Chart, Series},
    scenario::{Objects, PathSpec, Workload},
    stats::quantile,
};

pub(super) const STUDY: Study = Study {
    name: "sos",
    assumed: "WiFi runs at 40 Mbit/s and its 10 ms are one way; LTE's 40 ms are the round trip; \
        netem's default queue of 1,000 packets; buffers of 16 MiB; each request follows the last \
        answer at once. Improvement is minRTT's time over SOS's, less one.",
    experiments: &[objects],
};

const DEVIATIONS: [f64; 5] = [0.0, 10.0, 50.0, 100.0, 200.0];

/// One connection can settle on a path for good, so a single seed says little.
const RUNS: u32 = 8;

/// Packets in an object, then how many objects: shortened, and about five minutes' worth.
const SIZES: [(u64, u32, u32); 4] = [
    (1, 500, 5000),
    (100, 200, 3000),
    (1000, 40, 600),
    (3000, 20, 200),
];

/// Figure 6.
fn objects(lab: &mut Lab) -> Result<()> {
    let shortened = "20 to 500 objects of each size per run in place of five minutes";
    let best = Claim {
        claim: "Objects of 1 to 3,000 packets while WiFi's delay varies by 0 to 200 ms",
        published: "mean and 95th percentile improve by up to 150%",
        rule: "the best improvement of each is at least half the published one",
        shortened,
        ..Claim::default()
    };
    let grows = Claim {
        claim: "The gain at 100 and 3,000 packets",
        published: "grows with the deviation",
        rule: "the mean improves more at 200 ms than at 0, for both sizes",
        shortened,
        reason: "It grows at 100 packets. At 3,000, SOS gains most without jitter, where minRTT \
            overflows a queue and loses packets; with much jitter SOS has little more than LTE.",
        ..Claim::default()
    };
    let shrinks = Claim {
        claim: "The gain at 1 and 1,000 packets",
        published: "shrinks as the deviation grows",
        rule: "the mean improves less at 200 ms than at 0, for both sizes",
        shortened,
        reason: "At 1,000 packets it shrinks up to 50 ms. Beyond that SOS leaves WiFi, while minRTT \
            still spills onto it whenever LTE's window is full, so the gain returns.",
        ..Claim::default()
    };

    let cases: Vec<_> = SIZES
        .iter()
        .flat_map(|&size| DEVIATIONS.map(|jitter| (size, jitter)))
        .collect();
    let grid = lab.grid(
        &cases,
        [MinRtt, Sos],
        RUNS,
        |&((packets, short, full), jitter_ms), kind, _| {
            let paths = vec![
                PathSpec {
                    jitter_ms,
                    ..path(40.0, 20.0, 1000)
                },
                path(40.0, 40.0, 1000),
            ];
            let count = lab.length(short, full);
            let objects = Objects {
                count,
                gap: Duration::ZERO,
                ..Objects::new(packets * SEGMENT)
            };
            let mut setup = classic(paths, Workload::Objects(objects), kind, Reno);
            setup.config = setup.config.send_buffer(16 << 20).receive_buffer(16 << 20);
            setup
        },
    )?;
    let improvements = |value: fn(&Runs) -> f64| -> Vec<f64> {
        grid.iter()
            .map(|[minrtt, sos]| 100.0 * (value(minrtt) / value(sos) - 1.0))
            .collect()
    };
    let means = improvements(Runs::mean_ms);
    let tails = improvements(|runs| quantile(&runs.times_ms(), 0.95));

    let [mean, tail] = [&means, &tails].map(|all| extremes(all.iter().copied()));
    let measured = format!(
        "mean by {:.0} to {:.0}%, 95th percentile by {:.0} to {:.0}%",
        mean.1, mean.0, tail.1, tail.0
    );
    lab.judge(best, measured, mean.0.min(tail.0) >= 75.0);

    let by_size: Vec<_> = means.chunks(DEVIATIONS.len()).collect();
    for (claim, sizes, sign) in [(grows, [1, 3], 1.0), (shrinks, [0, 2], -1.0)] {
        let [first, second] = sizes.map(|size| list(by_size[size].iter().copied(), 0));
        let holds = sizes
            .iter()
            .all(|&size| sign * (by_size[size][4] - by_size[size][0]) > 0.0);
        lab.judge(
            claim,
            format!("{first}% and {second}%, by deviation"),
            holds,
        );
    }

    let line = |((packets, ..), gains): (&(u64, u32, u32), &[f64])| {
        let ratios = gains.iter().map(|gain| 1.0 + gain / 100.0);
        Series::line(
            format!("{packets} packets"),
            DEVIATIONS.into_iter().zip(ratios),
        )
    };
    let chart = Chart {
        title: "95th percentile of object time".into(),
        x_label: "deviation of WiFi's delay, ms",
        y_label: "minrtt over sos",
        series: SIZES
            .iter()
            .zip(tails.chunks(DEVIATIONS.len()))
            .map(line)
            .collect(),
        ..Chart::default()
    };
    lab.charts.push(("sos", chart));
    Ok(())
}
