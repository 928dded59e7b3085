//! Hurtig et al., "Low-Latency Scheduling in MPTCP", IEEE/ACM Transactions on Networking, 2019.

use std::time::Duration;

use anyhow::Result;
use mpstack_core::CongestionControl::{Lia, Reno};
use mpstack_sched::SchedulerKind::{self, Blest, MinRtt, Sttf};
use rand::Rng;

use super::{
    Study,
    claim::{Cause, Claim, extremes, intervals, list},
    lab::{Lab, THINK_TIMES, burst, draws, once, page_sizes, path},
    runs::{
        Metric, Runs, at_least, first_share, goodput, mean_ms, object_ms, of_samples, over_cases,
    },
};
use crate::{
    report::{Chart, Series},
    scenario::{Bulk, Objects, Page, PathSpec, Workload},
    sim::Setup,
    stats::{Estimate, mean},
};

pub(super) static STUDY: Study = Study {
    name: "blest-sttf",
    conditions: include_str!("../../scenarios/papers/blest-sttf.toml"),
    assumed: "CUBIC; Linux's growing buffers; TCP Small Queues as figure 6a shows them; netem's \
        default queue of 1,000 packets; the paper's delays are round trips. LRF is minrtt.",
    assume: |assumed, all| {
        all.cc = assumed.one_of(
            "congestion control",
            all.cc,
            &[("Reno", Some(Reno)), ("LIA", Some(Lia))],
        );
    },
    subject: Sttf,
    refinements: Some("the later Linux versions"),
    experiments: &[fifteen_segments, bursts, bulk, pages, maps],
};

const RUNS: u32 = 30;
const THREE: [SchedulerKind; 3] = [MinRtt, Blest, Sttf];

/// A path with netem's default queue.
fn netem(lab: &Lab, mbit: f64, rtt_ms: f64) -> PathSpec {
    path(mbit, rtt_ms, lab.assumed.scaled("queues", 1000.0) as u32)
}

fn short_flow(lab: &Lab, mbit: f64, far_rtt_ms: f64, kind: SchedulerKind, segments: u64) -> Setup {
    let paths = vec![netem(lab, mbit, 10.0), netem(lab, mbit, far_rtt_ms)];
    burst(lab.setup(paths, Workload::Objects(once(1)), kind), segments)
}

/// Sections II-C and IV-C.
pub(super) fn fifteen_segments(lab: &mut Lab) -> Result<()> {
    let claim = Claim {
        claim: "15 segments over round trips of 10 and 100 ms",
        published: "LRF 50 ms or more; BLEST, STTF and plain TCP 15 ms",
        rule: "LRF takes at least 50 ms, and the others 15 to 17 ms",
        assumed: "500 Mbit/s.",
        ..Claim::default()
    };
    let mbit = lab.assumed.scaled("the links' rate", 500.0);
    let contenders = [Some(MinRtt), Some(Blest), Some(Sttf), None];
    let grid = lab.grid(&[()], contenders, 1, |(), scheduler, _| match scheduler {
        Some(kind) => short_flow(lab, mbit, 100.0, kind, 15),
        None => short_flow(lab, mbit, 100.0, MinRtt, 15).plain_tcp(0),
    })?;
    let [lrf, others @ ..] = grid[0].each_ref().map(|runs| runs.value(mean_ms));
    let measured = format!("LRF {lrf:.1} ms; BLEST / STTF / TCP {} ms", list(others, 1));
    lab.judge(
        claim,
        measured,
        lrf >= 50.0 && others.iter().all(|ms| (15.0..=17.0).contains(ms)),
    );
    lab.explain(|lab| {
        let lab = lab.varied(|all| all.receive_buffer = Some(58_400));
        let grid = lab.grid(&[()], [Blest], 1, |(), kind, _| short_flow(&lab, mbit, 100.0, kind, 15))?;
        let ms = grid[0][0].value(mean_ms);
        Ok(Cause {
            suspected: "BLEST waits only while the peer's window is small, and the warm-up has opened it",
            finding: format!("held at its first 58,400 bytes, BLEST takes {ms:.1} ms"),
            confirmed: ms <= 17.0,
        })
    })
}

/// Figure 8. Nothing in it is random, so one run stands for the paper's thirty.
pub(super) fn bursts(lab: &mut Lab) -> Result<()> {
    let claim = Claim {
        claim: "Bursts of 10 to 50 segments, 10 ms beside 10, 40 and 100 ms",
        published: "STTF at least as fast as the others; its lead grows with asymmetry",
        rule: "STTF is nowhere over 5% slower than LRF or BLEST, and its mean saving on LRF grows \
            from each round trip to the next",
        ..Claim::default()
    };
    let sizes = [10, 20, 30, 40, 50];
    let (mut savings, mut worst) = (Vec::new(), f64::INFINITY);
    for far in [10.0, 40.0, 100.0] {
        let grid = lab.grid(&sizes, THREE, 1, |&size, kind, _| {
            short_flow(lab, 100.0, far, kind, size)
        })?;
        let on = |other: usize| -> Vec<f64> {
            let saving = |runs: &[Runs; 3]| runs[2].saving(&runs[other], mean_ms).value;
            grid.iter().map(saving).collect()
        };
        savings.push(mean(&on(0)));
        worst = worst.min(extremes([on(0), on(1)].concat()).1);
        if far == 100.0 {
            let (axes, xs) = (["segments", "ms"], sizes.map(|size| size as f64));
            let times = values(&grid, mean_ms);
            let chart = chart("Bursts over 10 and 100 ms", axes, xs, &times);
            lab.charts.push(("bursts", chart));
        }
    }
    let measured = format!(
        "STTF saves {}% on LRF; in its worst case it saves {}% on the better other",
        list(savings.iter().copied(), 0),
        list([worst], 0)
    );
    lab.judge(
        claim,
        measured,
        worst >= -5.0 && savings.is_sorted_by(|a, b| a < b),
    );
    Ok(())
}

/// Figure 9.
fn bulk(lab: &mut Lab) -> Result<()> {
    let claim = Claim {
        claim: "Bulk goodput, 10 ms beside 100, 200 and 400 ms",
        published: "STTF > BLEST > LRF",
        rule: "at each of the three, each is at least 1% above the next",
        shortened: "20 s in place of 180 s",
        ..Claim::default()
    };
    let rtts = [10.0, 50.0, 100.0, 200.0, 400.0];
    let bulk = Bulk {
        duration: Duration::from_secs(lab.length(20, 180)),
        upload: false,
    };
    let measure = |lab: &Lab, rtts: &[f64]| {
        let grid = lab.grid(rtts, THREE, 1, |&far, kind, _| {
            let paths = vec![netem(lab, 100.0, 10.0), netem(lab, 100.0, far)];
            lab.setup(paths, Workload::Bulk(bulk.clone()), kind)
        })?;
        anyhow::Ok(values(&grid, goodput))
    };
    let text = |rows: &[[f64; 3]]| {
        let [lrf, blest, sttf] =
            [0, 1, 2].map(|column| list(rows.iter().map(|row| row[column]), 0));
        format!("STTF {sttf}, BLEST {blest}, LRF {lrf} Mbit/s")
    };
    let goodputs = measure(lab, &rtts)?;
    let unlike = &goodputs[2..];
    let in_order = |row: &[f64; 3]| row.is_sorted_by(|low, high| 1.01 * low <= *high);
    lab.judge(claim, text(unlike), unlike.iter().all(in_order));
    lab.explain(|lab| {
        let rows = measure(&lab.varied(|all| all.receive_buffer = Some(1 << 20)), &rtts[3..])?;
        Ok(Cause {
            suspected: "a window of 3 MiB blocks LRF too little to bring it below a single path, where the paper has it",
            finding: format!("with 1 MiB, at 200 and 400 ms, {}", text(&rows)),
            confirmed: rows.iter().all(|[lrf, blest, sttf]| 1.01 * lrf <= blest.min(*sttf)),
        })
    })?;
    let axes = ["second round trip, ms", "Mbit/s"];
    lab.charts.push((
        "bulk",
        chart("Bulk goodput beside 10 ms", axes, rtts, &goodputs),
    ));
    Ok(())
}

/// The right half of table II.
fn wlan_and_3g(lab: &Lab, rng: &mut impl Rng, most_loss: f64) -> Vec<PathSpec> {
    let legs = lab
        .assumed
        .one_of("the table's delays", 1.0, &[("taken as one way", 2.0)]);
    let wlan = netem(
        lab,
        rng.random_range(20.0..30.0),
        legs * rng.random_range(5.0..25.0),
    );
    let cellular = netem(
        lab,
        rng.random_range(3.0..5.0),
        legs * rng.random_range(65.0..75.0),
    );
    vec![
        PathSpec {
            loss: most_loss * rng.random::<f64>(),
            ..wlan
        },
        cellular,
    ]
}

/// Table III: Google, Wikipedia, Instagram, Amazon and The Guardian.
fn load_sites(lab: &Lab, outstanding: usize, think: Duration) -> Result<Vec<[Runs; 3]>> {
    let sites = [(6, 906), (19, 132), (30, 1671), (59, 1234), (228, 3166)];
    lab.grid(&sites, THREE, RUNS, |&(objects, kb), kind, run| {
        let mut rng = draws(objects, run);
        let page = Page {
            outstanding,
            think,
            count: 1,
            ..Page::new(page_sizes(lab, objects, kb * 1000, &mut rng))
        };
        lab.setup(wlan_and_3g(lab, &mut rng, 0.01), Workload::Page(page), kind)
    })
}

fn object_savings(grid: &[[Runs; 3]]) -> (String, bool) {
    let saved: Vec<_> = (grid.iter())
        .map(|[lrf, _, sttf]| sttf.saving(lrf, object_ms))
        .collect();
    let is_below = [0, 2, 3, 4].iter().all(|&site| at_least(saved[site]) > 0.0);
    let holds = is_below && saved[0].value >= 51.0 / 2.0;
    (format!("STTF saves {}%", intervals(saved, 0)), holds)
}

fn wlan_shares(grid: &[[Runs; 3]]) -> (String, bool) {
    let shares = [0, 1, 2].map(|column| {
        of_samples(&over_cases(
            grid.iter().map(|runs| runs[column].each(first_share)),
        ))
    });
    let values = shares.map(|share| share.value);
    let mut pairs = values.iter().zip([60.0, 80.0, 90.0]);
    let near = pairs.all(|(ours, theirs)| (ours - theirs).abs() <= 10.0);
    let measured = format!("LRF / BLEST / STTF {}%", intervals(shares, 0));
    (measured, near && values.is_sorted())
}

/// Figure 10.
fn pages(lab: &mut Lab) -> Result<()> {
    let times = Claim {
        claim: "Object time in five multiplexed pages on WLAN and 3G",
        published: "STTF below LRF on all but the second, and 51% below on the first",
        rule: "STTF's saving is above zero on those four, and at least half of 51% on the first",
        assumed: "Link values drawn once per run; log-normal object sizes; six requests open at a \
            time, in place of the sites' dependency graphs.",
        ..Claim::default()
    };
    let shares = Claim {
        claim: "WLAN's share of those pages",
        published: "about 60% (LRF), 80% (BLEST), 90% (STTF)",
        rule: "each is within 10 points, and they are in that order",
        ..Claim::default()
    };
    let open = lab.assumed.scaled("open requests", 6.0) as usize;
    let together = load_sites(lab, open, Duration::ZERO)?;
    for (claim, rule) in [times, shares]
        .into_iter()
        .zip([object_savings, wlan_shares])
    {
        let (measured, holds) = rule(&together);
        lab.judge(claim, measured, holds);
        for (think, change) in THINK_TIMES {
            let suspected = "a browser's think time between objects is missing";
            lab.explain(|lab| {
                Ok(Cause::rerun(
                    suspected,
                    change,
                    rule(&load_sites(lab, open, think)?),
                ))
            })?;
        }
        lab.explain(|lab| {
            let suspected = "six open requests leave fewer pauses than the sites' dependencies did";
            let in_turn = load_sites(lab, 1, Duration::ZERO)?;
            Ok(Cause::rerun(
                suspected,
                "with one at a time,",
                rule(&in_turn),
            ))
        })?;
    }
    Ok(())
}

/// What BLEST and STTF save of LRF's time over a session on the maps.
fn maps_savings(lab: &Lab) -> Result<[Estimate; 2]> {
    let sizes = [2, 5, 10, 20, 50, 100];
    let grid = lab.grid(&sizes, THREE, RUNS, |&kb, kind, run| {
        let objects = Objects {
            count: 5,
            gap: Duration::from_secs_f64(lab.assumed.scaled("the time between objects", 1.0)),
            ..once(kb * lab.assumed.scaled("object sizes", 1000.0) as u64)
        };
        let paths = wlan_and_3g(lab, &mut draws(0, run), 0.0);
        lab.setup(paths, Workload::Objects(objects), kind)
    })?;
    let times = |column: usize| over_cases(grid.iter().map(|runs| runs[column].each(mean_ms)));
    let lrf = times(0);
    Ok([1, 2].map(|column| {
        let saved = |(lrf_ms, ms): (&f64, f64)| 100.0 * (lrf_ms - ms) / mean(&lrf);
        of_samples(&lrf.iter().zip(times(column)).map(saved).collect::<Vec<_>>())
    }))
}

/// Figure 11b.
fn maps(lab: &mut Lab) -> Result<()> {
    let claim = Claim {
        claim: "Interactive maps traffic without loss",
        published: "BLEST 29% and STTF 45% faster than LRF",
        rule: "each saves at least half of its published figure",
        assumed: "The captured sessions are not published: objects of 2, 5, 10, 20, 50 and 100 kB \
            in equal numbers, a second apart.",
        ..Claim::default()
    };
    let holds =
        |[blest, sttf]: [Estimate; 2]| blest.value >= 29.0 / 2.0 && sttf.value >= 45.0 / 2.0;
    let saved = maps_savings(lab)?;
    let measured = format!("BLEST / STTF save {}%", intervals(saved, 0));
    lab.judge(claim, measured, holds(saved));
    lab.explain(|lab| {
        let saved = maps_savings(&lab.varied(|all| all.receive_buffer = Some(58_400)))?;
        Ok(Cause {
            suspected: "the receive window soon grows past what BLEST expects to block",
            finding: format!(
                "held at its first 58,400 bytes, they save {}%",
                intervals(saved, 0)
            ),
            confirmed: holds(saved),
        })
    })
}

fn values(grid: &[[Runs; 3]], metric: impl Metric) -> Vec<[f64; 3]> {
    let row = |runs: &[Runs; 3]| runs.each_ref().map(|runs| runs.value(metric));
    grid.iter().map(row).collect()
}

fn chart(
    title: &str,
    [x_label, y_label]: [&'static str; 2],
    xs: [f64; 5],
    rows: &[[f64; 3]],
) -> Chart {
    let line = |(column, kind): (usize, &SchedulerKind)| {
        Series::line(
            kind.name(),
            xs.into_iter().zip(rows.iter().map(|row| row[column])),
        )
    };
    let series = THREE.iter().enumerate().map(line).collect();
    Chart {
        title: title.into(),
        x_label,
        y_label,
        series,
        ..Chart::default()
    }
}
