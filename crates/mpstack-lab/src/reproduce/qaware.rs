//! Shreedhar et al., "More Than The Sum Of Its Parts: Exploiting Cross-Layer and Joint-Flow
//! Information in MPTCP", 2017.

use std::time::Duration;

use anyhow::Result;
use mpstack_core::CongestionControl::Lia;
use mpstack_sched::SchedulerKind::{MinRtt, QAware};

use super::{
    Study,
    claim::{Cause, Claim, intervals, list},
    lab::{Lab, once, path},
    runs::{Runs, at_least, goodput, mean_ms},
};
use crate::scenario::{Bulk, Objects, PathSpec, Scenario, Workload};

pub(super) static STUDY: Study = Study {
    name: "qaware",
    conditions: include_str!("../../scenarios/papers/qaware.toml"),
    assumed: "Our copy of the paper has lost its figures, so only ratios compare. WiFi runs at \
        6 Mbit/s (the faster one at 12) with a round trip of 10 ms, and 4G at 12 Mbit/s and 60 ms; \
        the errors are 1% loss; each device queue holds 100 packets and each socket buffer 131,072 \
        bytes, ns-3's defaults; Reno. minSRTT is minrtt.",
    assume: |assumed, all| {
        let scale = |bytes| assumed.scaled("socket buffers", bytes as f64) as usize;
        all.send_buffer = all.send_buffer.map(scale);
        all.receive_buffer = all.receive_buffer.map(scale);
        all.cc = assumed.one_of("congestion control", all.cc, &[("LIA", Some(Lia))]);
    },
    subject: QAware,
    refinements: None,
    experiments: &[small_upload, bulk_upload],
};

const RUNS: u32 = 20;

fn link(lab: &Lab, mbit: f64, rtt_ms: f64) -> PathSpec {
    path(
        mbit,
        rtt_ms,
        lab.assumed.scaled("device queues", 100.0) as u32,
    )
}

fn wifi(lab: &Lab, speed: f64) -> PathSpec {
    let mbit = speed * lab.assumed.scaled("WiFi's rate", 6.0);
    link(lab, mbit, lab.assumed.scaled("WiFi's round trip", 10.0))
}

/// The path beside a WiFi link: its like, one with errors, 4G, and a faster WiFi link.
fn second_paths(lab: &Lab) -> [PathSpec; 4] {
    let scaled = |name, value| lab.assumed.scaled(name, value);
    let lossy = PathSpec {
        loss: scaled("the loss", 0.01),
        ..wifi(lab, 1.0)
    };
    let cellular = link(
        lab,
        scaled("4G's rate", 12.0),
        scaled("4G's round trip", 60.0),
    );
    [wifi(lab, 1.0), lossy, cellular, wifi(lab, 2.0)]
}

fn beside_wifi(lab: &Lab, second: &PathSpec) -> Vec<PathSpec> {
    vec![wifi(lab, 1.0), second.clone()]
}

fn compare(lab: &Lab, seconds: &[PathSpec], workload: &Workload) -> Result<Vec<[Runs; 2]>> {
    lab.grid(seconds, [MinRtt, QAware], RUNS, |second, kind, _| {
        lab.setup(beside_wifi(lab, second), workload.clone(), kind)
    })
}

/// Table 1.
fn small_upload(lab: &mut Lab) -> Result<()> {
    let claims = [
        (
            "A small upload on two WiFi links",
            "minSRTT / QAware 1.456 / 1.327 s, 9% less",
            8.9,
        ),
        (
            "The same with errors on one",
            "2.527 / 2.204 s, 13% less",
            12.8,
        ),
        ("The same on WiFi and 4G", "2.439 / 1.812 s, 26% less", 25.7),
    ];
    let upload = Objects {
        upload: true,
        request: false,
        ..once(lab.assumed.scaled("the file's size", 2e6) as u64)
    };
    let seconds = &second_paths(lab)[..3];
    let grid = compare(lab, seconds, &Workload::Objects(upload.clone()))?;
    for (((claim, published, share), [minrtt, qaware]), second) in
        claims.into_iter().zip(grid).zip(seconds)
    {
        let claim = Claim {
            claim,
            published,
            rule: "QAware's saving is above zero, and at least half of the published one",
            assumed: "A file of 2 MB.",
            ..Claim::default()
        };
        let times = [&minrtt, &qaware].map(|runs| runs.value(mean_ms) / 1e3);
        let saved = qaware.saving(&minrtt, mean_ms);
        let measured = format!("{} s, {}% less", list(times, 3), intervals([saved], 0));
        lab.judge(
            claim,
            measured,
            at_least(saved) > 0.0 && saved.value >= share / 2.0,
        );
        lab.explain(|lab| {
            let lab = lab.varied(|all| {
                all.send_buffer = all.send_buffer.map(|bytes| bytes / 2);
                all.receive_buffer = all.receive_buffer.map(|bytes| bytes / 2);
            });
            let workload = Workload::Objects(upload.clone());
            let tight = compare(&lab, std::slice::from_ref(second), &workload)?.remove(0);
            let times = tight.each_ref().map(|runs| runs.value(mean_ms) / 1e3);
            Ok(Cause {
                suspected: "minSRTT needs smaller buffers to block as much as it did in the paper",
                finding: format!(
                    "with half the buffers, minSRTT / QAware take {} s",
                    list(times, 3)
                ),
                confirmed: tight[1].saving(&tight[0], mean_ms).value >= share / 2.0,
            })
        })?;
    }
    Ok(())
}

/// Figure 5.
fn bulk_upload(lab: &mut Lab) -> Result<()> {
    let claim = Claim {
        claim: "Bulk uploads beside an equal link, a lossy one, 4G and a faster one",
        published: "QAware has the higher total goodput",
        rule: "QAware's gain is at least 1% in all four",
        assumed: "An application that always has data, for 60 s.",
        shortened: "10 s in place of 60 s",
    };
    let bulk = Bulk {
        duration: Duration::from_secs(lab.length(10, 60)),
        upload: true,
    };
    let seconds = second_paths(lab);
    let grid = compare(lab, &seconds, &Workload::Bulk(bulk))?;
    let gains: Vec<_> = (grid.iter())
        .map(|[minrtt, qaware]| qaware.gain(minrtt, goodput))
        .collect();
    let measured = format!(
        "minSRTT {} Mbit/s; QAware gains {}%",
        list(grid.iter().map(|[minrtt, _]| minrtt.value(goodput)), 1),
        intervals(gains.clone(), 0)
    );
    let missed: Vec<_> = (0..gains.len())
        .filter(|&case| at_least(gains[case]) < 1.0)
        .collect();
    lab.judge(claim, measured, missed.is_empty());
    lab.explain(|lab| {
        let used = missed.iter().map(|&case| {
            let capacity =
                Scenario::new("links", beside_wifi(lab, &seconds[case])).capacity_mbit(true);
            100.0 * grid[case][0].value(goodput) / capacity
        });
        Ok(Cause {
            suspected: "minSRTT already fills the links where QAware gains nothing",
            finding: format!("there it has {}% of their capacity", list(used.clone(), 0)),
            confirmed: used.clone().all(|percent| percent >= 99.0),
        })
    })
}
