//! Lim et al., "ECF: An MPTCP Path Scheduler to Manage Heterogeneous Paths", CoNEXT 2017.

use std::time::Duration;

use anyhow::Result;
use mpstack_core::CongestionControl::Olia;
use mpstack_sched::SchedulerKind::{self, Blest, Daps, Ecf, MinRtt};
use rand::{Rng, seq::IndexedRandom};
use statrs::statistics::Statistics;

use super::{
    Study,
    assumptions::Assumptions,
    claim::{Cause, Claim, extremes, intervals, list},
    lab::{Algorithm, Lab, THINK_TIMES, burst, draws, once, page_sizes, path},
    runs::{
        Metric, Runs, at_least, first_share, goodput, mean_ms, mean_of, object_p99_ms, of_samples,
        over_cases, reordering_p99_ms,
    },
};
use crate::{
    report::{Chart, Series},
    scenario::{Action, Dash, Event, Page, Workload},
    sim::{Setup, small_queues},
    stats::{Estimate, mean},
};

pub(super) static STUDY: Study = Study {
    name: "ecf",
    conditions: include_str!("../../scenarios/papers/ecf.toml"),
    assumed: "LIA; Linux's growing buffers. `tc` shapes the links on the server, where TCP Small \
        Queues hold a subflow to 24 queued packets (table 2 shows 19 to 28). WiFi has a base round \
        trip of 6 ms and LTE 75 ms, and each run draws both within 25% of that. The player holds \
        30 s, and maps 5 to 20 s of buffer onto the bit rates. A stall counts as video at no bit \
        rate. The default scheduler is minrtt.",
    assume: |assumed, all| {
        all.cc = assumed.one_of("congestion control", all.cc, &[("OLIA", Some(Olia))]);
    },
    subject: Ecf,
    refinements: Some("the later Linux versions"),
    experiments: &[
        eleven_packets,
        fixed_bandwidth,
        uneven_bandwidth,
        changing_bandwidth,
        four_subflows,
        downloads,
        web_page,
    ],
};

const RATES: [f64; 6] = [0.3, 0.7, 1.1, 1.7, 4.2, 8.6];
const TOP_BIT_RATE: f64 = 8.47;
const FOUR: [SchedulerKind; 4] = [MinRtt, Daps, Blest, Ecf];
const VIDEO: &str = "150 s of video in place of 1,200";

/// The rate and round trip of each link.
fn wifi_and_lte(lab: &Lab, wifi_mbit: f64, lte_mbit: f64, run: u32) -> Vec<(f64, f64)> {
    let mut rng = draws(1, run);
    let mut around = |name, rtt_ms| lab.assumed.scaled(name, rtt_ms) * rng.random_range(0.75..1.25);
    vec![
        (wifi_mbit, around("WiFi's round trip", 6.0)),
        (lte_mbit, around("LTE's round trip", 75.0)),
    ]
}

/// A run on links that `tc` shapes. Their queues keep their length in packets when a rate changes.
fn shaped(lab: &Lab, links: Vec<(f64, f64)>, workload: Workload, kind: SchedulerKind) -> Setup {
    let on_server = lab
        .assumed
        .one_of("queues that", true, &[("overflow in the network", false)]);
    let queued = lab.assumed.scaled("queues", 24.0) as u32;
    let (mut entrant, mut packets) = (lab.entrant(kind), queued);
    if on_server {
        entrant.name += &format!(" within {queued}");
        entrant.scheduler = small_queues::bounded(entrant.scheduler, queued.into());
        packets = 1000;
    }
    let paths = links
        .iter()
        .map(|&(mbit, rtt_ms)| path(mbit, rtt_ms, packets));
    Setup {
        queue_packets: vec![packets as usize; links.len()],
        ..lab.setup_of(paths.collect(), workload, &entrant)
    }
}

fn video_seconds(lab: &Lab) -> u64 {
    lab.length(150, 1200)
}

fn video(lab: &Lab, links: Vec<(f64, f64)>, kind: SchedulerKind) -> Setup {
    let (usual, scale) = (
        Dash::default(),
        lab.assumed.scaled("the player's buffer", 1.0),
    );
    let dash = Dash {
        duration: Duration::from_secs(video_seconds(lab)),
        buffer: usual.buffer.mul_f64(scale),
        reservoir: usual.reservoir.mul_f64(scale),
        cushion: usual.cushion.mul_f64(scale),
        ..usual
    };
    shaped(lab, links, Workload::Dash(dash), kind)
}

/// The mean bit rate over the time spent watching, in per cent of the ideal one (section 3.1).
fn of_ideal(lab: &Lab, total_mbit: f64) -> impl Metric + use<> {
    let seconds = video_seconds(lab) as f64;
    mean_of(move |run| {
        let video = run.playback.unwrap_or_default();
        let watched = video.bitrate_mbit * seconds / (seconds + video.stalled_s);
        100.0 * watched / total_mbit.min(TOP_BIT_RATE)
    })
}

fn of_four(values: [Estimate; 4], unit: &str) -> String {
    format!(
        "default / DAPS / BLEST / ECF {}{unit}",
        intervals(values, 0)
    )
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
    let measure = |lab: &Lab| {
        lab.grid(&[()], [Ecf, MinRtt], 1, |(), kind, _| {
            let mbit = lab.assumed.scaled("the links' rate", 1000.0);
            let paths = vec![path(mbit, 10.0, 1000), path(mbit, 100.0, 1000)];
            burst(lab.setup(paths, Workload::Objects(once(1)), kind), 11)
        })
    };
    let grid = measure(lab)?;
    let acked_ms = |runs: &Runs| {
        runs.value(mean_ms)
            + if runs.value(first_share) < 100.0 {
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
    lab.explain(|lab| {
        let lab = lab.rerun(Algorithm::Refined, Assumptions::default());
        let ms = acked_ms(&measure(&lab)?[0][0]);
        Ok(Cause {
            suspected: "the second inequality as printed fails for a backlog of one packet",
            finding: format!(
                "counting it as one window, as the authors' kernel does, ECF takes {ms:.1} ms"
            ),
            confirmed: (ms - 20.0).abs() <= 2.0,
        })
    })
}

/// Figure 9.
fn fixed_bandwidth(lab: &mut Lab) -> Result<()> {
    let claim = Claim {
        claim: "Video bit rate over pairs of fixed bandwidths",
        published: "ECF nearest the ideal",
        rule: "ECF's mean share of the ideal is at least one point above each other's, and in no \
            pair over five points below the default's",
        shortened: "150 s of video in place of 1,200, 9 of the 36 pairs, and 3 runs in place of 5",
        ..Claim::default()
    };
    let rates = lab.length(&[0.3, 1.7, 8.6][..], &RATES);
    let pairs: Vec<_> = rates
        .iter()
        .flat_map(|&wifi| rates.iter().map(move |&lte| (wifi, lte)))
        .collect();
    let grid = lab.grid(&pairs, FOUR, lab.length(3, 5), |&(wifi, lte), kind, run| {
        video(lab, wifi_and_lte(lab, wifi, lte, run), kind)
    })?;
    let shares = [0, 1, 2, 3].map(|column| {
        let cells = pairs.iter().zip(&grid);
        let each = cells.map(|((wifi, lte), runs)| runs[column].each(of_ideal(lab, wifi + lte)));
        each.collect::<Vec<_>>()
    });
    let means = shares.clone().map(|cases| of_samples(&over_cases(cases)));
    let [others @ .., ecf] = means.map(|share| share.value);
    let leads = (shares[3].iter().zip(&shares[0])).map(|(ecf, default)| mean(ecf) - mean(default));
    let least_lead = extremes(leads).1;
    let measured = format!(
        "{}; in its worst pair ECF leads the default by {} points",
        of_four(means, "% of the ideal"),
        list([least_lead], 0)
    );
    let holds = ecf >= extremes(others).0 + 1.0 && least_lead >= -5.0;
    lab.judge(claim, measured, holds);

    let line = |(kind, cases): (&SchedulerKind, &Vec<Vec<f64>>)| {
        let means = cases.iter().map(|runs| mean(runs));
        Series::line(kind.name(), rates.iter().copied().zip(means))
    };
    let chart = Chart {
        title: "Video beside 0.3 Mbit/s of WiFi".into(),
        x_label: "LTE, Mbit/s",
        y_label: "% of the ideal bit rate",
        series: FOUR.iter().zip(&shares).map(line).collect(),
        ..Chart::default()
    };
    lab.charts.push(("video", chart));
    Ok(())
}

/// Figures 2 and 14a, and table 3.
fn uneven_bandwidth(lab: &mut Lab) -> Result<()> {
    let claim = |claim, published, rule| Claim {
        claim,
        published,
        rule,
        shortened: VIDEO,
        ..Claim::default()
    };
    let starved = claim(
        "Video at 0.3 + 8.6 Mbit/s",
        "the default gets about 25% of the ideal bit rate",
        "the default gets at most 50%",
    );
    let resets = claim(
        "LTE's returns to the initial window at 0.3 + 8.6 Mbit/s",
        "486 (default), 92 (DAPS), 382 (BLEST), 16 (ECF)",
        "ECF has the fewest, and under half the default's",
    );
    let reordering = claim(
        "The tail of the out-of-order delay at 0.3 + 8.6 Mbit/s",
        "least with ECF",
        "ECF's 99th percentile is the lowest of the four",
    );
    let watch = |lab: &Lab| {
        let setup = |_: &(), kind, run| video(lab, wifi_and_lte(lab, 0.3, 8.6, run), kind);
        anyhow::Ok(lab.grid(&[()], FOUR, 5, setup)?.remove(0))
    };
    let ecf_is_least = |values: [Estimate; 4]| {
        let [others @ .., ecf] = values.map(|estimate| estimate.value);
        ecf < extremes(others).1
    };
    let all = watch(lab)?;

    let ideal = all.each_ref().map(|runs| runs.estimate(of_ideal(lab, 8.9)));
    lab.judge(starved, of_four(ideal, "%"), ideal[0].value <= 50.0);
    lab.explain(|lab| {
        let lab = lab.varied(|all| all.tcp.idle_reset = false);
        let setup = |_: &(), kind, run| video(&lab, wifi_and_lte (&lab, 0.3, 8.6, run), kind);
        let kept = lab.grid(&[()], [MinRtt], 5, setup)?[0][0].estimate(of_ideal(&lab, 8.9));
        Ok(Cause {
            suspected: "the restart of an idle window, to which the paper traces the loss, costs our TCP little",
            finding: format!("without it the default gets {}%", intervals([kept], 0)),
            confirmed: kept.value + kept.margin.unwrap_or(0.0) < ideal[0].value + 10.0,
        })
    })?;

    let count = mean_of(|run| run.window_resets[1] as f64);
    let counts = all.each_ref().map(|runs| runs.estimate(count));
    let holds = ecf_is_least(counts) && counts[3].value < counts[0].value / 2.0;
    lab.judge(resets, of_four(counts, ""), holds);

    let delays = all.each_ref().map(|runs| runs.estimate(reordering_p99_ms));
    lab.judge(reordering, of_four(delays, " ms"), ecf_is_least(delays));
    lab.explain(|lab| {
        let all = watch(&lab.varied(|all| all.send_buffer = Some(512 << 10)))?;
        let delays = all.each_ref().map(|runs| runs.estimate(reordering_p99_ms));
        Ok(Cause {
            suspected: "a large send buffer shows ECF a long backlog, for which it uses WiFi",
            finding: format!("with 512 KiB, {}", of_four(delays, " ms")),
            confirmed: ecf_is_least(delays),
        })
    })
}

/// Figure 16.
fn changing_bandwidth(lab: &mut Lab) -> Result<()> {
    let claim = Claim {
        claim: "Video while both bandwidths change every 40 s on average",
        published: "ECF has the highest throughput",
        rule: "over ten scenarios, ECF's gain on the default and on BLEST is above zero",
        shortened: "300 s of video in place of 1,200",
        ..Claim::default()
    };
    let grid = lab.grid(&[()], [MinRtt, Blest, Ecf], 10, |(), kind, run| {
        let mut setup = video(lab, wifi_and_lte(lab, 1.7, 1.7, run), kind);
        if let Workload::Dash(dash) = &mut setup.workload {
            dash.duration = Duration::from_secs(lab.length(300, 1200));
        }
        let mut rng = draws(0, run);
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
    })?;
    let [default, blest, ecf] = &grid[0];
    let gains = [default, blest].map(|other| ecf.gain(other, goodput));
    let measured = format!("ECF gains {}% on the default / BLEST", intervals(gains, 1));
    lab.judge(
        claim,
        measured,
        gains.iter().all(|&gain| at_least(gain) > 0.0),
    );
    Ok(())
}

/// Figure 15.
fn four_subflows(lab: &mut Lab) -> Result<()> {
    let claim = Claim {
        claim: "Video on four subflows, 0.3 Mbit/s beside 4.2 and 8.6",
        published: "ECF nearer the ideal bit rate than the default",
        rule: "ECF's gain in bit rate is above zero at both",
        shortened: VIDEO,
        ..Claim::default()
    };
    let rates = [4.2, 8.6];
    let grid = lab.grid(&rates, [MinRtt, Ecf], 5, |lte, kind, run| {
        video(lab, wifi_and_lte(lab, 0.15, lte / 2.0, run).repeat(2), kind)
    })?;
    let gains = [0, 1].map(|case| grid[case][1].gain(&grid[case][0], of_ideal(lab, rates[case])));
    let holds = gains.iter().all(|&gain| at_least(gain) > 0.0);
    lab.judge(claim, format!("ECF gains {}%", intervals(gains, 0)), holds);
    Ok(())
}

/// ECF's saving as figure 19 counts it: none if the means are within their deviations.
fn saving_or_tie([default, ecf]: &[Runs; 2]) -> f64 {
    let deviations = default.each(mean_ms).std_dev() + ecf.each(mean_ms).std_dev();
    match (default.value(mean_ms) - ecf.value(mean_ms)).abs() <= deviations {
        true => 0.0,
        false => ecf.saving(default, mean_ms).value,
    }
}

/// Figures 18 and 19.
fn downloads(lab: &mut Lab) -> Result<()> {
    let claim = Claim {
        claim: "Downloads of 64 kB to 2 MB on new connections, 1 to 10 Mbit/s",
        published: "ECF never slower than the default, and up to 20% faster on unlike links",
        rule: "no case is slower by more than the runs' deviations, and at 1 + 10 Mbit/s the mean \
            saving from 256 kB to 1 MB is at least half the published one",
        shortened: "16 of the 100 pairs, and 10 runs in place of 30",
        ..Claim::default()
    };
    let rates = lab.length(vec![1, 2, 5, 10], (1..=10).collect());
    let mut cases = Vec::new();
    for &wifi in &rates {
        for &lte in &rates {
            cases.extend((0..6).map(|doublings| (wifi, lte, 64 << doublings)));
        }
    }
    let grid = lab.grid(
        &cases,
        [MinRtt, Ecf],
        lab.length(10, 30),
        |&(wifi, lte, kib), kind, run| {
            let paths = wifi_and_lte(lab, f64::from(wifi), f64::from(lte), run);
            Setup {
                wait_for_joins: false,
                ..shaped(lab, paths, Workload::Objects(once(kib << 10)), kind)
            }
        },
    )?;
    let savings: Vec<_> = grid.iter().map(saving_or_tie).collect();
    let unlike =
        (cases.iter().zip(&savings)).filter(|(case, _)| matches!(case, (1, 10, 256..=1024)));
    let unlike = mean(&unlike.map(|(_, &saving)| saving).collect::<Vec<_>>());
    let count = |sign: f64| {
        savings
            .iter()
            .filter(|&&saving| sign * saving > 0.0)
            .count()
    };
    let (best, worst) = extremes(savings.iter().copied());
    let measured = format!(
        "of {} cases, {} are faster and {} slower; best / worst / 1 + 10 saving {}%",
        cases.len(),
        count(1.0),
        count(-1.0),
        list([best, worst, unlike], 0)
    );
    lab.judge(claim, measured, worst >= 0.0 && unlike >= 10.0);
    Ok(())
}

/// ECF's savings in the tail of the object time, then of the out-of-order delay, at both pairs.
fn page_savings(lab: &Lab, think: Duration) -> Result<[[Estimate; 2]; 2]> {
    let grid = lab.grid(&[5.0, 10.0], [MinRtt, Ecf], 30, |&lte, kind, run| {
        let bytes = lab.assumed.scaled("the page's size", 1.6e6) as u64;
        let page = Page {
            connections: 6,
            outstanding: 1,
            think,
            count: 1,
            ..Page::new(page_sizes(lab, 107, bytes, &mut draws(0, run)))
        };
        shaped(
            lab,
            wifi_and_lte(lab, 1.0, lte, run),
            Workload::Page(page),
            kind,
        )
    })?;
    Ok([object_p99_ms, reordering_p99_ms]
        .map(|metric| [0, 1].map(|case| grid[case][1].saving(&grid[case][0], metric))))
}

/// Figures 20 and 21.
fn web_page(lab: &mut Lab) -> Result<()> {
    let claim = Claim {
        claim: "A page of 107 objects on six connections, at 1 + 5 and 1 + 10 Mbit/s",
        published: "ECF completes 99% of the objects sooner, with less out-of-order delay",
        rule: "ECF's saving in both 99th percentiles is above zero, at both pairs",
        assumed: "1.6 MB in log-normal sizes.",
        ..Claim::default()
    };
    let judge = |[time, delay]: [[Estimate; 2]; 2]| {
        let (time_text, delay_text) = (intervals(time, 0), intervals(delay, 0));
        (
            format!("ECF saves {time_text}% of object time and {delay_text}% of delay"),
            time.into_iter()
                .chain(delay)
                .all(|saved| at_least(saved) > 0.0),
        )
    };
    let (measured, holds) = judge(page_savings(lab, Duration::ZERO)?);
    lab.judge(claim, measured, holds);
    for (think, change) in THINK_TIMES {
        let suspected = "a browser's think time between objects is missing";
        lab.explain(|lab| {
            Ok(Cause::rerun(
                suspected,
                change,
                judge(page_savings(lab, think)?),
            ))
        })?;
    }
    Ok(())
}
