//! Hurtig et al., "Low-Latency Scheduling in MPTCP", IEEE/ACM Transactions on Networking, 2019.

use std::time::Duration;

use anyhow::Result;
use mpstack_core::CongestionControl::Cubic;
use mpstack_sched::SchedulerKind::{self, Blest, MinRtt, Sttf};
use rand::Rng;

use super::{
    Study,
    claim::{Claim, extremes, list, saving},
    lab::{Lab, Runs, burst, classic, draws, once, page_sizes, path},
};
use crate::{
    report::{Chart, Series},
    scenario::{Bulk, Objects, Page, PathSpec, Workload},
    sim::Setup,
    stats::mean,
};

pub(super) const STUDY: Study = Study {
    name: "blest-sttf",
    assumed: "CUBIC; netem's default queue of 1,000 packets; the paper's delays are round trips. \
        LRF is minrtt. TCP Small Queues, which pushed Linux's LRF onto the slow path early, has no \
        counterpart here.",
    experiments: &[fifteen_segments, bursts, bulk, pages, maps],
};

const QUEUE: u32 = 1000;
const THREE: [SchedulerKind; 3] = [MinRtt, Blest, Sttf];
const SMALL_WINDOW: &str = "A receive buffer of 128 kB, as Linux has before it has tuned itself. \
    By its formula BLEST waits only while the window is that small.";

fn short_flow(mbit: f64, far_rtt_ms: f64, scheduler: SchedulerKind, segments: u64) -> Setup {
    let paths = vec![path(mbit, 10.0, QUEUE), path(mbit, far_rtt_ms, QUEUE)];
    let mut setup = classic(paths, Workload::Objects(once(1)), scheduler, Cubic);
    setup.config = setup.config.receive_buffer(128_000);
    burst(setup, segments)
}

/// Sections II-C and IV-C.
pub(super) fn fifteen_segments(lab: &mut Lab) -> Result<()> {
    let claim = Claim {
        claim: "15 segments over round trips of 10 and 100 ms",
        published: "LRF 50 ms or more; BLEST, STTF and plain TCP 15 ms",
        rule: "LRF takes at least 50 ms, and the others 15 to 17 ms",
        assumed: SMALL_WINDOW,
        ..Claim::default()
    };
    let contenders = [Some(MinRtt), Some(Blest), Some(Sttf), None];
    let grid = lab.grid(&[()], contenders, 1, |(), scheduler, _| {
        let setup = short_flow(500.0, 100.0, scheduler.unwrap_or(MinRtt), 15);
        if scheduler.is_some() {
            setup
        } else {
            setup.plain_tcp(0)
        }
    })?;
    let [lrf, others @ ..] = grid[0].each_ref().map(Runs::mean_ms);
    let measured = format!("LRF {lrf:.1} ms; BLEST / STTF / TCP {} ms", list(others, 1));
    lab.judge(
        claim,
        measured,
        lrf >= 50.0 && others.iter().all(|ms| (15.0..=17.0).contains(ms)),
    );
    Ok(())
}

/// Figure 8.
pub(super) fn bursts(lab: &mut Lab) -> Result<()> {
    let claim = Claim {
        claim: "Bursts of 10 to 50 segments, 10 ms beside 10, 40 and 100 ms",
        published: "STTF at least as fast as the others; its lead grows with asymmetry",
        rule: "STTF is nowhere over 5% slower than LRF or BLEST, and its mean saving on LRF grows \
            from each round trip to the next",
        assumed: SMALL_WINDOW,
        ..Claim::default()
    };
    let sizes = [10, 20, 30, 40, 50];
    let (mut savings, mut worst) = (Vec::new(), f64::INFINITY);
    for far in [10.0, 40.0, 100.0] {
        let grid = lab.grid(&sizes, THREE, 1, |&size, kind, _| {
            short_flow(100.0, far, kind, size)
        })?;
        let times: Vec<_> = grid
            .iter()
            .map(|runs| runs.each_ref().map(Runs::mean_ms))
            .collect();
        savings.push(mean(
            &times
                .iter()
                .map(|[lrf, _, sttf]| saving(*sttf, *lrf))
                .collect::<Vec<_>>(),
        ));
        let against_best = times
            .iter()
            .map(|[lrf, blest, sttf]| saving(*sttf, lrf.min(*blest)));
        worst = worst.min(extremes(against_best).1);
        if far == 100.0 {
            let title = "Bursts over 10 and 100 ms";
            let chart = chart(
                title,
                ["segments", "ms"],
                sizes.map(|size| size as f64),
                &times,
            );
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
        claim: "Bulk goodput, 10 ms beside 10 to 400 ms",
        published: "STTF > BLEST > LRF under asymmetry",
        rule: "averaged over second round trips of 100 ms and more, each is at least 1% above the next",
        assumed: "Linux's default limits: a send buffer of 4 MiB, and 3 MiB of receive window.",
        shortened: "20 s in place of 180 s",
        reason: "STTF leads, and BLEST beats LRF at 200 ms. At 400 ms BLEST's estimate exceeds \
            the window, so it never uses the far path, while LRF still gains from it by resending \
            what blocks.",
    };
    let rtts = [10.0, 50.0, 100.0, 200.0, 400.0];
    let duration = Duration::from_secs(lab.length(20, 180));
    let grid = lab.grid(&rtts, THREE, 1, |&far, kind, _| {
        let paths = vec![path(100.0, 10.0, QUEUE), path(100.0, far, QUEUE)];
        let mut setup = classic(
            paths,
            Workload::Bulk(Bulk {
                duration,
                upload: false,
            }),
            kind,
            Cubic,
        );
        setup.config = setup.config.send_buffer(4 << 20).receive_buffer(3 << 20);
        setup
    })?;
    let goodputs: Vec<_> = grid
        .iter()
        .map(|runs| runs.each_ref().map(Runs::goodput))
        .collect();
    let [lrf, blest, sttf] = column_means(&goodputs[2..]);
    let measured = format!("STTF / BLEST / LRF {} Mbit/s", list([sttf, blest, lrf], 0));
    lab.judge(claim, measured, sttf >= 1.01 * blest && blest >= 1.01 * lrf);
    let axes = ["second round trip, ms", "Mbit/s"];
    lab.charts.push((
        "bulk",
        chart("Bulk goodput beside 10 ms", axes, rtts, &goodputs),
    ));
    Ok(())
}

/// The right half of table II.
fn wlan_and_3g(rng: &mut impl Rng, most_loss: f64) -> Vec<PathSpec> {
    let wlan = path(
        rng.random_range(20.0..30.0),
        rng.random_range(5.0..25.0),
        QUEUE,
    );
    let cellular = path(
        rng.random_range(3.0..5.0),
        rng.random_range(65.0..75.0),
        QUEUE,
    );
    vec![
        PathSpec {
            loss: most_loss * rng.random::<f64>(),
            ..wlan
        },
        cellular,
    ]
}

/// Figure 10 and table III.
fn pages(lab: &mut Lab) -> Result<()> {
    let times = Claim {
        claim: "Object time in five multiplexed pages on WLAN and 3G",
        published: "STTF up to 51% below LRF",
        rule: "STTF's best saving is at least half the published one",
        assumed: "Link values drawn once per run; log-normal object sizes; six requests open at a \
            time, in place of the sites' dependency graphs.",
        shortened: "10 runs in place of 30",
        ..Claim::default()
    };
    let shares = Claim {
        claim: "WLAN's share of those pages",
        published: "about 60% (LRF), 80% (BLEST), 90% (STTF)",
        rule: "each is within 10 points, and they are in that order",
        shortened: times.shortened,
        reason: "Our receive window is large from the start, so BLEST sees no blocking and \
            acts as LRF. Our LRF, without TCP Small Queues, fills WLAN's window before it turns \
            to 3G.",
        ..Claim::default()
    };
    let sites = [(6, 906), (19, 132), (30, 1671), (59, 1234), (228, 3166)];
    let grid = lab.grid(
        &sites,
        THREE,
        lab.length(10, 30),
        |&(objects, kb), kind, run| {
            let mut rng = draws(objects, run);
            let page = Page {
                outstanding: 6,
                count: 1,
                ..Page::new(page_sizes(objects, kb * 1000, &mut rng))
            };
            classic(
                wlan_and_3g(&mut rng, 0.01),
                Workload::Page(page),
                kind,
                Cubic,
            )
        },
    )?;
    let savings = grid
        .iter()
        .map(|[lrf, _, sttf]| saving(sttf.object_ms(), lrf.object_ms()));
    let measured = format!("STTF saves {}% on the five", list(savings.clone(), 0));
    lab.judge(times, measured, extremes(savings).0 >= 51.0 / 2.0);

    let wlan: Vec<_> = grid
        .iter()
        .map(|runs| runs.each_ref().map(Runs::first_share))
        .collect();
    let wlan = column_means(&wlan);
    let near = wlan
        .iter()
        .zip([60.0, 80.0, 90.0])
        .all(|(ours, theirs)| (ours - theirs).abs() <= 10.0);
    lab.judge(
        shares,
        format!("LRF / BLEST / STTF {}%", list(wlan, 0)),
        near && wlan.is_sorted(),
    );
    Ok(())
}

/// Figure 11b.
fn maps(lab: &mut Lab) -> Result<()> {
    let claim = Claim {
        claim: "Interactive maps traffic without loss",
        published: "BLEST 29% and STTF 45% faster than LRF",
        rule: "each saves at least half of its published figure",
        assumed: "The captured sessions are not published: objects of 2, 5, 10, 20, 50 and 100 kB \
            in equal numbers, a second apart.",
        shortened: "10 runs in place of 30",
        reason: "Our receive window is large from the start, so BLEST sees no blocking and \
            acts as LRF.",
    };
    let sizes = [2, 5, 10, 20, 50, 100];
    let grid = lab.grid(&sizes, THREE, lab.length(10, 30), |&kb, kind, run| {
        let objects = Objects {
            count: 5,
            gap: Duration::from_secs(1),
            ..once(kb * 1000)
        };
        classic(
            wlan_and_3g(&mut draws(0, run), 0.0),
            Workload::Objects(objects),
            kind,
            Cubic,
        )
    })?;
    let times: Vec<_> = grid
        .iter()
        .map(|runs| runs.each_ref().map(Runs::mean_ms))
        .collect();
    let [lrf, blest, sttf] = column_means(&times);
    let (blest, sttf) = (saving(blest, lrf), saving(sttf, lrf));
    let measured = format!(
        "BLEST / STTF save {}% of LRF's {lrf:.0} ms",
        list([blest, sttf], 0)
    );
    lab.judge(claim, measured, blest >= 29.0 / 2.0 && sttf >= 45.0 / 2.0);
    Ok(())
}

fn column_means(rows: &[[f64; 3]]) -> [f64; 3] {
    [0, 1, 2].map(|column| mean(&rows.iter().map(|row| row[column]).collect::<Vec<_>>()))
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
