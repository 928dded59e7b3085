//! Shreedhar et al., "More Than The Sum Of Its Parts: Exploiting Cross-Layer and Joint-Flow
//! Information in MPTCP", 2017.

use std::time::Duration;

use anyhow::Result;
use mpstack_core::CongestionControl::Reno;
use mpstack_sched::SchedulerKind::{MinRtt, QAware};

use super::{
    Study,
    claim::{Claim, list, saving},
    lab::{Lab, Runs, classic, once, path},
};
use crate::scenario::{Bulk, Objects, PathSpec, Workload};

pub(super) const STUDY: Study = Study {
    name: "qaware",
    assumed: "Our copy of the paper has lost its figures, so only ratios compare. WiFi runs at \
        6 Mbit/s (the faster one at 12) with a round trip of 10 ms, and 4G at 12 Mbit/s and 60 ms; \
        the errors are 1% loss; each device queue holds 100 packets, ns-3's default; Reno. minSRTT \
        is minrtt.",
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

fn compare(lab: &Lab, seconds: &[PathSpec], workload: &Workload) -> Result<Vec<[Runs; 2]>> {
    lab.grid(seconds, [MinRtt, QAware], RUNS, |second, kind, _| {
        classic(
            vec![path(6.0, 10.0, 100), second.clone()],
            workload.clone(),
            kind,
            Reno,
        )
    })
}

/// Table 1.
fn small_upload(lab: &mut Lab) -> Result<()> {
    let claim = |claim, published| Claim {
        claim,
        published,
        rule: "QAware saves at least half of the published share",
        assumed: "A file of 2 MB.",
        reason: "Our minSRTT already runs both links at their rate, so nothing is left to \
            gain. The paper's left one link idle for long stretches.",
        ..Claim::default()
    };
    let claims = [
        (
            claim(
                "A small upload on two WiFi links",
                "minSRTT / QAware 1.456 / 1.327 s, 9% less",
            ),
            8.9,
        ),
        (
            claim("The same with errors on one", "2.527 / 2.204 s, 13% less"),
            12.8,
        ),
        (
            claim("The same on WiFi and 4G", "2.439 / 1.812 s, 26% less"),
            25.7,
        ),
    ];
    let upload = Workload::Objects(Objects {
        upload: true,
        request: false,
        ..once(2_000_000)
    });
    let grid = compare(lab, &second_paths()[..3], &upload)?;
    for ((claim, published), runs) in claims.into_iter().zip(grid) {
        let times @ [minrtt, qaware] = runs.each_ref().map(|runs| runs.mean_ms() / 1e3);
        let saved = saving(qaware, minrtt);
        lab.judge(
            claim,
            format!("{} s, {}% less", list(times, 3), list([saved], 0)),
            saved >= published / 2.0,
        );
    }
    Ok(())
}

/// Figure 5.
fn bulk_upload(lab: &mut Lab) -> Result<()> {
    let claim = Claim {
        claim: "Bulk uploads beside an equal link, a lossy one, 4G and a faster one",
        published: "QAware has the higher total goodput",
        rule: "QAware is at least 1% higher in all four",
        assumed: "An application that always has data, for 60 s.",
        shortened: "20 s in place of 60 s",
        reason: "Our minSRTT already runs both links at their rate, so nothing is left to \
            gain.",
    };
    let bulk = Bulk {
        duration: Duration::from_secs(lab.length(20, 60)),
        upload: true,
    };
    let grid = compare(lab, &second_paths(), &Workload::Bulk(bulk))?;
    let [minrtt, qaware] =
        [0, 1].map(|column| list(grid.iter().map(|runs| runs[column].goodput()), 1));
    let holds = grid
        .iter()
        .all(|[minrtt, qaware]| qaware.goodput() >= 1.01 * minrtt.goodput());
    lab.judge(
        claim,
        format!("minSRTT {minrtt} Mbit/s; QAware {qaware}"),
        holds,
    );
    Ok(())
}
