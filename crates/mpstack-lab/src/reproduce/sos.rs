//! Fahmi et al., "SOS: Stochastic Object-aware Scheduler for low delay communication over
//! multiple wireless paths".

use std::time::Duration;

use anyhow::Result;
use mpstack_sched::SchedulerKind::{Auto, MinRtt, Sos};

use super::{
    Study,
    assumptions::Assumptions,
    claim::{Cause, Claim, extremes, intervals, list},
    lab::{Algorithm, Lab, SEGMENT, path},
    runs::{Metric, Runs, at_least, first_share, mean_ms, p95_ms},
};
use crate::{
    report::{Chart, Series},
    scenario::{Objects, PathSpec, Workload},
    stats::Estimate,
};

pub(super) static STUDY: Study = Study {
    name: "sos",
    conditions: include_str!("../../scenarios/papers/sos.toml"),
    assumed: "Reno; buffers of 16 MiB. The delays of 10 and 40 ms are both one way; WiFi runs at \
        40 Mbit/s; netem's default queue of 1,000 packets; each request follows the last answer at \
        once. Improvement is minRTT's time over SOS's, less one, as the geometric mean of the \
        runs. SOS has the paper's split and our estimates of delay.",
    assume: |assumed, all| {
        let scale = |bytes| assumed.scaled("socket buffers", bytes as f64) as usize;
        all.send_buffer = all.send_buffer.map(scale);
        all.receive_buffer = all.receive_buffer.map(scale);
    },
    subject: Sos,
    refinements: Some("our copies"),
    experiments: &[objects],
};

const DEVIATIONS: [f64; 5] = [0.0, 10.0, 50.0, 100.0, 200.0];

/// One connection can settle on a path for good, so a single seed says little.
const RUNS: u32 = 16;

/// For each size: the packets in an object, the objects in a short run, and those in a full run of
/// about five minutes.
const SIZES: [(u64, u32, u32); 4] = [
    (1, 300, 5000),
    (100, 60, 3000),
    (1000, 12, 600),
    (3000, 8, 400),
];

fn improvements(grid: &[[Runs; 2]], metric: impl Metric) -> Vec<Estimate> {
    let improvement = |[minrtt, sos]: &[Runs; 2]| minrtt.typical_gain(sos, metric);
    grid.iter().map(improvement).collect()
}

/// Whether the gains rise (`sign` 1) or fall (-1): the last differs from the first in that
/// direction, and no step goes the other way. Differences within the confidence intervals do not
/// count.
fn moves(gains: &[Estimate], sign: f64) -> bool {
    let beyond = |from: &Estimate, to: &Estimate, sign: f64| {
        let margins = from.margin.unwrap_or(0.0) + to.margin.unwrap_or(0.0);
        sign * (to.value - from.value) > margins
    };
    beyond(&gains[0], &gains[gains.len() - 1], sign)
        && gains.is_sorted_by(|from, to| !beyond(from, to, -sign))
}

fn consistency(grid: &[[Runs; 2]]) -> (String, bool) {
    let both = [improvements(grid, mean_ms), improvements(grid, p95_ms)];
    let ahead =
        (both.each_ref()).map(|all| all.iter().filter(|&&gain| at_least(gain) > 0.0).count());
    let least = both.map(|all| extremes(all.iter().map(|gain| gain.value)).1);
    let slower = least.map(|least| 100.0 * (1.0 / (1.0 + least / 100.0) - 1.0));
    let measured = format!(
        "mean / 95th percentile: ahead in {} / {} cells, and at worst {}% slower",
        ahead[0],
        ahead[1],
        list(slower, 1)
    );
    let is_ahead = ahead.iter().all(|&cells| 2 * cells > grid.len());
    (measured, is_ahead && extremes(slower).0 <= 5.0)
}

/// Figure 6.
fn objects(lab: &mut Lab) -> Result<()> {
    let claim = |claim, published, rule| Claim {
        claim,
        published,
        rule,
        shortened: "8 to 300 objects of each size per run in place of five minutes",
        ..Claim::default()
    };
    let consistent = claim(
        "Objects of 1 to 3,000 packets while WiFi's delay varies by 0 to 200 ms",
        "SOS consistently outperforms minRTT",
        "in both the mean and the 95th percentile, SOS is nowhere over 5% slower, and its \
            improvement is above zero in most of the 20 cells",
    );
    let best = claim(
        "The size of that improvement",
        "up to 150% in the mean and the 95th percentile",
        "each improves by at least half of that in a quarter of the 20 cells",
    );
    let grows = claim(
        "The mean's improvement at 100 and 3,000 packets",
        "grows with the deviation",
        "for both sizes it is higher at 200 ms than at 0 and falls at no step, beyond the intervals",
    );
    let shrinks = claim(
        "The mean's improvement at 1 and 1,000 packets",
        "shrinks as the deviation grows",
        "for both sizes it is lower at 200 ms than at 0 and rises at no step, beyond the intervals",
    );

    let cases: Vec<_> = SIZES
        .iter()
        .flat_map(|&size| DEVIATIONS.map(|jitter| (size, jitter)))
        .collect();
    let setup = |lab: &Lab, &((packets, short, full), jitter_ms): &(_, f64), kind| {
        let queue = lab.assumed.scaled("queues", 1000.0) as u32;
        let legs = lab
            .assumed
            .one_of("the delays", 2.0, &[("taken as round trips", 1.0)]);
        let gap_ms = lab.assumed.one_of("think time", 0, &[("of 100 ms", 100)]);
        let wifi = PathSpec {
            jitter_ms,
            ..path(lab.assumed.scaled("WiFi's rate", 40.0), legs * 10.0, queue)
        };
        let objects = Objects {
            count: lab.length(short, full),
            gap: Duration::from_millis(gap_ms),
            ..Objects::new(packets * SEGMENT)
        };
        lab.setup(
            vec![wifi, path(40.0, legs * 40.0, queue)],
            Workload::Objects(objects),
            kind,
        )
    };
    let grid = lab.grid(&cases, [MinRtt, Sos], RUNS, |case, kind, _| {
        setup(lab, case, kind)
    })?;
    let (means, tails) = (improvements(&grid, mean_ms), improvements(&grid, p95_ms));
    let both = [&means, &tails];
    let count =
        |test: fn(Estimate) -> bool| both.map(|all| all.iter().filter(|&&gain| test(gain)).count());
    let ranges = both.map(|all| extremes(all.iter().map(|gain| gain.value)));

    let (measured, holds) = consistency(&grid);
    lab.judge(consistent, measured, holds);
    lab.explain(|lab| {
        let lab = lab.rerun(Algorithm::Refined, Assumptions::default());
        let grid = lab.grid(&cases, [MinRtt, Sos], RUNS, |case, kind, _| {
            setup(&lab, case, kind)
        })?;
        let suspected = "SOS loses by measuring WiFi with an object's only copy, or by shunning it";
        Ok(Cause::rerun(
            suspected,
            "measuring with copies,",
            consistency(&grid),
        ))
    })?;

    let large = count(|gain| gain.value >= 75.0);
    let measured = format!(
        "mean / 95th percentile: up to {}%, and 75% or more in {} / {} cells",
        list(ranges.map(|(most, _)| most), 0),
        large[0],
        large[1]
    );
    lab.judge(
        best,
        measured,
        large.iter().all(|&cells| 4 * cells >= cases.len()),
    );
    lab.explain(|lab| {
        let autos = lab.grid(&cases, [Auto], RUNS / 4, |case, kind, _| {
            setup(lab, case, kind)
        })?;
        let is_large = |([minrtt, _], [auto]): &(&[Runs; 2], &[Runs; 1])| {
            minrtt.value(mean_ms) >= 1.75 * auto.value(mean_ms)
        };
        let cells = grid.iter().zip(&autos).filter(is_large).count();
        Ok(Cause {
            suspected: "our minRTT leaves that much of the mean to gain in few cells",
            finding: format!(
                "`auto`, which may send a small object twice, gains 75% or more in {cells}"
            ),
            confirmed: 4 * cells < cases.len(),
        })
    })?;

    let by_size: Vec<_> = means.chunks(DEVIATIONS.len()).collect();
    for (claim, sizes, sign) in [(grows, [1, 3], 1.0), (shrinks, [0, 2], -1.0)] {
        let [first, second] = sizes.map(|size| intervals(by_size[size].iter().copied(), 0));
        let holds = sizes.iter().all(|&size| moves(by_size[size], sign));
        lab.judge(
            claim,
            format!("{first}% and {second}%, by deviation"),
            holds,
        );
    }
    lab.explain(|_| {
        let on_wifi = grid[0][0].value(first_share);
        Ok(Cause {
            suspected: "there is no gain at one packet to shrink from",
            finding: format!(
                "without jitter the paper's minRTT strayed to LTE, and ours sends {on_wifi:.0}% on WiFi"
            ),
            confirmed: on_wifi >= 99.5,
        })
    })?;

    let line = |((packets, ..), gains): (&(u64, u32, u32), &[Estimate])| {
        let ratios = gains.iter().map(|gain| 1.0 + gain.value / 100.0);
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
