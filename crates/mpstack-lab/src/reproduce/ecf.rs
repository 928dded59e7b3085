//! Lim et al., "ECF: An MPTCP Path Scheduler to Manage Heterogeneous Paths", CoNEXT 2017.

use std::time::Duration;

use anyhow::Result;
use mpstack_core::CongestionControl::Lia;
use mpstack_sched::SchedulerKind::{self, Blest, Daps, Ecf, MinRtt};
use rand::{Rng, seq::IndexedRandom};

use super::{
    Study,
    claim::{Claim, extremes, list, saving},
    lab::{Lab, Runs, burst, classic, draws, once, page_sizes, path},
};
use crate::{
    report::{Chart, Series},
    scenario::{Action, Dash, Event, Page, PathSpec, Workload},
    sim::Setup,
    stats::mean,
};

pub(super) const STUDY: Study = Study {
    name: "ecf",
    assumed: "LIA. WiFi has a base round trip of 6 ms and a queue of 32 packets, and LTE 75 ms and \
        27, which fits the loaded round trips of table 2. The player holds 30 s, and maps 5 to 20 s \
        of buffer onto the bit rates. The default scheduler is minrtt.",
    experiments: &[
        eleven_packets,
        fixed_bandwidth,
        changing_bandwidth,
        four_subflows,
        downloads,
        web_page,
    ],
};

const RATES: [f64; 6] = [0.3, 0.7, 1.1, 1.7, 4.2, 8.6];
const QUEUES: [u32; 2] = [32, 27];
const TOP_BIT_RATE: f64 = 8.47;
const VIDEO: &str = "300 s of video in place of 1,200";

fn wifi_and_lte(wifi_mbit: f64, lte_mbit: f64) -> Vec<PathSpec> {
    vec![
        path(wifi_mbit, 6.0, QUEUES[0]),
        path(lte_mbit, 75.0, QUEUES[1]),
    ]
}

fn video(lab: &Lab, paths: Vec<PathSpec>, scheduler: SchedulerKind) -> Setup {
    let dash = Dash {
        duration: Duration::from_secs(lab.length(300, 1200)),
        ..Dash::default()
    };
    classic(paths, Workload::Dash(dash), scheduler, Lia)
}

/// The mean bit rate in per cent of the ideal one (section 3.1).
fn of_ideal(runs: &Runs, total_mbit: f64) -> f64 {
    let bit_rate = runs.mean(|run| run.playback.map_or(0.0, |playback| playback.bitrate_mbit));
    100.0 * bit_rate / total_mbit.min(TOP_BIT_RATE)
}

/// Section 3.2.
pub(super) fn eleven_packets(lab: &mut Lab) -> Result<()> {
    let claim = Claim {
        claim: "11 packets over round trips of 10 and 100 ms",
        published: "20 ms by waiting, against 100 ms",
        rule: "both are within 10%",
        assumed: "1 Gbit/s. The paper counts until the last ACK, so the return trip of the path that \
            carried the last packet is added to our one-way time.",
        ..Claim::default()
    };
    let grid = lab.grid(&[()], [Ecf, MinRtt], 1, |(), kind, _| {
        let paths = vec![path(1000.0, 10.0, 1000), path(1000.0, 100.0, 1000)];
        burst(classic(paths, Workload::Objects(once(1)), kind, Lia), 11)
    })?;
    let acked_ms = |runs: &Runs| {
        runs.mean_ms()
            + if runs.first_share() < 100.0 {
                50.0
            } else {
                5.0
            }
    };
    let [ecf, default] = grid[0].each_ref().map(acked_ms);
    let holds = (ecf - 20.0).abs() <= 2.0 && (default - 100.0).abs() <= 10.0;
    lab.judge(
        claim,
        format!("ECF {ecf:.1} ms, default {default:.1} ms"),
        holds,
    );
    Ok(())
}

/// Figures 9 and 14, and table 3.
fn fixed_bandwidth(lab: &mut Lab) -> Result<()> {
    let nearest = Claim {
        claim: "Video bit rate over pairs of fixed bandwidths",
        published: "ECF nearest the ideal",
        rule: "ECF's mean share of the ideal is at least one point above each other's",
        shortened: "300 s of video in place of 1,200, and 9 of the 36 pairs",
        ..Claim::default()
    };
    let starved = Claim {
        claim: "Video at 0.3 + 8.6 Mbit/s",
        published: "the default gets about 25% of the ideal bit rate",
        rule: "the default gets at most 50%",
        shortened: VIDEO,
        reason: "The effect is there, but smaller: the default waits for WiFi at the end of \
            each chunk and restarts LTE's window, which costs it an eighth of ECF's throughput. \
            We found nothing that costs three quarters.",
        ..Claim::default()
    };
    let resets = Claim {
        claim: "LTE's window resets at 0.3 + 8.6 Mbit/s",
        published: "486 (default), 92 (DAPS), 382 (BLEST), 16 (ECF)",
        rule: "ECF has the fewest, and under half the default's",
        shortened: VIDEO,
        ..Claim::default()
    };
    let reordering = Claim {
        claim: "Out-of-order delay at 0.3 + 8.6 Mbit/s",
        published: "least with ECF",
        rule: "ECF's mean is the lowest of the four",
        shortened: VIDEO,
        reason: "ECF is below the default, but it leaves WiFi only for the end of a chunk. \
            DAPS sends ahead on WiFi throughout, which is what shortens this delay.",
        ..Claim::default()
    };
    let kinds = [MinRtt, Daps, Blest, Ecf];
    let rates = lab.length(&[0.3, 1.7, 8.6][..], &RATES);
    let pairs: Vec<_> = rates
        .iter()
        .flat_map(|&wifi| rates.iter().map(move |&lte| (wifi, lte)))
        .collect();
    let grid = lab.grid(&pairs, kinds, 1, |&(wifi, lte), kind, _| {
        video(lab, wifi_and_lte(wifi, lte), kind)
    })?;
    let shares = |column: usize| {
        let cells = pairs.iter().zip(&grid);
        cells
            .map(|((wifi, lte), runs)| of_ideal(&runs[column], wifi + lte))
            .collect::<Vec<_>>()
    };
    let of_four =
        |values: [f64; 4], unit| format!("default / DAPS / BLEST / ECF {}{unit}", list(values, 0));
    let lead = |[others @ .., ecf]: [f64; 4]| (extremes(others), ecf);

    let means = [0, 1, 2, 3].map(|column| mean(&shares(column)));
    let ((best_other, _), ecf) = lead(means);
    lab.judge(
        nearest,
        of_four(means, "% of the ideal"),
        ecf >= best_other + 1.0,
    );

    let uneven = grid[rates.len() - 1].each_ref();
    let ideal = uneven.map(|runs| of_ideal(runs, 8.9));
    lab.judge(starved, of_four(ideal, "%"), ideal[0] <= 50.0);

    let counts = uneven.map(|runs| runs.mean(|run| run.window_resets[1] as f64));
    let ((_, fewest_other), ecf) = lead(counts);
    lab.judge(
        resets,
        of_four(counts, ""),
        ecf <= fewest_other && ecf < counts[0] / 2.0,
    );

    let delays = uneven.map(Runs::out_of_order_ms);
    let ((_, least_other), ecf) = lead(delays);
    lab.judge(reordering, of_four(delays, " ms"), ecf < least_other);

    let line = |(column, kind): (usize, &SchedulerKind)| {
        Series::line(kind.name(), rates.iter().copied().zip(shares(column)))
    };
    let chart = Chart {
        title: "Video beside 0.3 Mbit/s of WiFi".into(),
        x_label: "LTE, Mbit/s",
        y_label: "% of the ideal bit rate",
        series: kinds.iter().enumerate().map(line).collect(),
        ..Chart::default()
    };
    lab.charts.push(("video", chart));
    Ok(())
}

/// Figure 16.
fn changing_bandwidth(lab: &mut Lab) -> Result<()> {
    let claim = Claim {
        claim: "Video while both bandwidths change every 40 s on average",
        published: "ECF has the highest throughput",
        rule: "ECF's mean throughput is at least 1% above the default's and BLEST's",
        shortened: "300 s of video in place of 1,200, and 5 scenarios in place of 10",
        ..Claim::default()
    };
    let grid = lab.grid(
        &[()],
        [MinRtt, Blest, Ecf],
        lab.length(5, 10),
        |(), kind, run| {
            let (mut setup, mut rng) = (video(lab, wifi_and_lte(1.7, 1.7), kind), draws(0, run));
            setup.queue_packets = QUEUES.map(|packets| packets as usize).to_vec();
            for path in 0..2 {
                let mut at = Duration::ZERO;
                while at < Duration::from_secs(2400) {
                    let mbit = *[0.3, 1.1, 1.7, 4.2, 8.6]
                        .choose(&mut rng)
                        .expect("there are rates");
                    setup.scenario.events.push(Event {
                        at,
                        path,
                        action: Action::Rate(mbit),
                    });
                    at += Duration::from_secs_f64(-40.0 * (1.0 - rng.random::<f64>()).ln());
                }
            }
            setup.scenario.events.sort_by_key(|event| event.at);
            setup
        },
    )?;
    let all @ [default, blest, ecf] = grid[0].each_ref().map(Runs::goodput);
    let measured = format!("default / BLEST / ECF {} Mbit/s", list(all, 2));
    lab.judge(claim, measured, ecf >= 1.01 * default.max(blest));
    Ok(())
}

/// Figure 15.
fn four_subflows(lab: &mut Lab) -> Result<()> {
    let claim = Claim {
        claim: "Video on four subflows, 0.3 Mbit/s beside 4.2 and 8.6",
        published: "ECF nearer the ideal bit rate than the default",
        rule: "ECF's mean share of the ideal is at least one point above the default's",
        shortened: VIDEO,
        ..Claim::default()
    };
    let rates = [4.2, 8.6];
    let grid = lab.grid(&rates, [MinRtt, Ecf], 1, |lte, kind, _| {
        let half = wifi_and_lte(0.15, lte / 2.0);
        video(lab, [half.clone(), half].concat(), kind)
    })?;
    let share =
        |column: usize| mean(&[0, 1].map(|case| of_ideal(&grid[case][column], 0.3 + rates[case])));
    let (default, ecf) = (share(0), share(1));
    lab.judge(
        claim,
        format!("default / ECF {}%", list([default, ecf], 0)),
        ecf >= default + 1.0,
    );
    Ok(())
}

/// Figures 18 and 19.
fn downloads(lab: &mut Lab) -> Result<()> {
    let claim = Claim {
        claim: "Downloads of 64 kB to 2 MB on new connections, 1 to 10 Mbit/s",
        published: "ECF up to 20% faster than the default, and never slower",
        rule: "the best saving is at least half the published one, and no case is over 5% slower",
        shortened: "16 of the 100 pairs",
        reason: "The best saving is there. In a few cases ECF first waits and then uses the \
            slow path after all, once the fast path's queue has raised its RTT, so that data \
            leaves later than under the default.",
        ..Claim::default()
    };
    let rates = lab.length(vec![1, 2, 5, 10], (1..=10).collect());
    let mut cases = Vec::new();
    for &wifi in &rates {
        for &lte in &rates {
            cases.extend((0..6).map(|doublings| (wifi, lte, 65_536 << doublings)));
        }
    }
    let grid = lab.grid(&cases, [MinRtt, Ecf], 1, |&(wifi, lte, size), kind, _| {
        let paths = wifi_and_lte(f64::from(wifi), f64::from(lte));
        Setup {
            wait_for_joins: false,
            ..classic(paths, Workload::Objects(once(size)), kind, Lia)
        }
    })?;
    let savings: Vec<_> = grid
        .iter()
        .map(|[default, ecf]| saving(ecf.mean_ms(), default.mean_ms()))
        .collect();
    let (best, worst) = extremes(savings.iter().copied());
    let measured = format!(
        "best / mean / worst saving {}%",
        list([best, mean(&savings), worst], 0)
    );
    lab.judge(claim, measured, best >= 10.0 && worst >= -5.0);
    Ok(())
}

/// Figures 20 and 21.
fn web_page(lab: &mut Lab) -> Result<()> {
    let claim = Claim {
        claim: "A page of 107 objects on six connections, at 1 + 5 and 1 + 10 Mbit/s",
        published: "ECF completes objects sooner, with less out-of-order delay",
        rule: "both means are at least 1% below the default's, at both pairs",
        assumed: "1.6 MB in log-normal sizes.",
        reason: "Out-of-order delay falls. Six connections keep both links busy whatever one \
            of them decides, so object times hardly move.",
        ..Claim::default()
    };
    let grid = lab.grid(&[5.0, 10.0], [MinRtt, Ecf], 10, |&lte, kind, run| {
        let sizes = page_sizes(107, 1_600_000, &mut draws(0, run));
        let page = Page {
            connections: 6,
            outstanding: 1,
            count: 1,
            ..Page::new(sizes)
        };
        classic(wifi_and_lte(1.0, lte), Workload::Page(page), kind, Lia)
    })?;
    let savings = |value: fn(&Runs) -> f64| {
        [0, 1].map(|case| saving(value(&grid[case][1]), value(&grid[case][0])))
    };
    let (time, delay) = (savings(Runs::object_ms), savings(Runs::out_of_order_ms));
    let measured = format!(
        "ECF saves {}% of object time and {}% of delay",
        list(time, 0),
        list(delay, 0)
    );
    lab.judge(
        claim,
        measured,
        time.iter().chain(&delay).all(|&saved| saved >= 1.0),
    );
    Ok(())
}
