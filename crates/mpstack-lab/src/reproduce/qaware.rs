//! Shreedhar et al., "More Than The Sum Of Its Parts: Exploiting Cross-Layer and Joint-Flow
//! Information in MPTCP", 2017.

use std::time::Duration;

use anyhow::Result;
use mpstack_sched::SchedulerKind::{MinRtt, QAware};

use super::{
    Study,
    claim::{Cause, Claim, intervals, list},
    lab::{Lab, once, path},
    runs::{Runs, at_least, goodput, mean_ms},
};
use crate::scenario::{Bulk, Objects, PathSpec, Scenario, Workload};

pub(super) const STUDY: Study = Study {
    name: "qaware",
    conditions: include_str!("../../scenarios/papers/qaware.toml"),
    assumed: "Our copy of the paper has lost its figures, so only ratios compare. WiFi runs at \
        6 Mbit/s (the faster one at 12) with a round trip of 10 ms, and 4G at 12 Mbit/s and 60 ms; \
        the errors are 1% loss; each device queue holds 100 packets and each socket buffer 131,072 \
        bytes, ns-3's defaults; Reno. minSRTT is minrtt.",
    experiments: &[small_upload, bulk_upload],
};

const RUNS: u32 = 10;

/// The path beside a WiFi link: its like, one with errors, 4G, and a faster WiFi link.
fn second_paths() -> [PathSpec; 4] {
    let lossy = PathSpec {
        loss: 0.01,
        ..path(6.0, 10.0, 100)
    };
    [
        path(6.0, 10.0, 100),
        lossy,
        path(12.0, 60.0, 100),
        path(12.0, 10.0, 100),
    ]
}

fn beside_wifi(second: &PathSpec) -> Vec<PathSpec> {
    vec![path(6.0, 10.0, 100), second.clone()]
}

fn compare(lab: &Lab, seconds: &[PathSpec], workload: &Workload) -> Result<Vec<[Runs; 2]>> {
    lab.grid(seconds, [MinRtt, QAware], RUNS, |second, kind, _| {
        lab.setup(beside_wifi(second), workload.clone(), kind)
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
        ..once(2_000_000)
    };
    let seconds = &second_paths()[..3];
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
                all.send_buffer = all.send_buffer.map(|bytes| 2 * bytes);
                all.receive_buffer = all.receive_buffer.map(|bytes| 2 * bytes);
            });
            let workload = Workload::Objects(upload.clone());
            let freed = compare(&lab, std::slice::from_ref(second), &workload)?.remove(0);
            let times = freed.each_ref().map(|runs| runs.value(mean_ms) / 1e3);
            Ok(Cause {
                suspected: "the socket buffers keep QAware from the time that the claim needs",
                finding: format!(
                    "with twice the buffers, minSRTT / QAware take {} s",
                    list(times, 3)
                ),
                confirmed: freed[1].saving(&minrtt, mean_ms).value >= share / 2.0,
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
        shortened: "20 s in place of 60 s",
    };
    let bulk = Bulk {
        duration: Duration::from_secs(lab.length(20, 60)),
        upload: true,
    };
    let seconds = second_paths();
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
    lab.explain(|_| {
        let used = missed.iter().map(|&case| {
            let capacity = Scenario::new("links", beside_wifi(&seconds[case])).capacity_mbit(true);
            100.0 * grid[case][0].value(goodput) / capacity
        });
        Ok(Cause {
            suspected: "minSRTT already fills the links where QAware gains nothing",
            finding: format!("there it has {}% of their capacity", list(used.clone(), 0)),
            confirmed: used.clone().all(|percent| percent >= 99.0),
        })
    })
}
