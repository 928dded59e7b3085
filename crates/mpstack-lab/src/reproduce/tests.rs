//! The experiments that are quick enough for every build.

use super::*;

fn verdicts(study: &Study, experiments: &[Experiment]) -> Vec<Verdict> {
    let mut lab = Lab::new(study, study.conditions().unwrap(), false);
    experiments
        .iter()
        .for_each(|experiment| experiment(&mut lab).unwrap());
    lab.verdicts
}

#[test]
fn the_worked_examples_hold_on_the_real_core() {
    let mut all = verdicts(
        &blest_sttf::STUDY,
        &[blest_sttf::fifteen_segments, blest_sttf::bursts],
    );
    all.extend(verdicts(&ecf::STUDY, &[ecf::eleven_packets]));
    assert_eq!(all.len(), 3);
    all.iter()
        .for_each(|verdict| assert!(verdict.holds, "{verdict}"));
}

#[test]
fn a_claim_shows_its_reason_only_if_it_fails_and_its_cuts_only_if_shortened() {
    let claim = claim::Claim {
        claim: "c",
        shortened: "s",
        ..Default::default()
    };
    for (full, holds) in [(false, false), (true, true)] {
        let mut lab = Lab::new(&sos::STUDY, sos::STUDY.conditions().unwrap(), full);
        lab.judge(claim, "m".into(), holds);
        let json = serde_json::to_value(Report {
            claims: &lab.verdicts,
        })
        .unwrap();
        let row = &json["claims"][0];
        assert_eq!(
            (&row["paper"], &row["measured"], &row["holds"]),
            (&"sos".into(), &"m".into(), &holds.into())
        );
        assert_eq!(
            (row["shortened"].is_null(), row["reason"].is_null()),
            (full, holds)
        );
        assert_eq!(
            lab.verdicts[0].to_string().contains("DOES NOT HOLD"),
            !holds
        );
    }
}

#[test]
fn a_miss_is_unexplained_unless_its_experiment_confirms_a_cause() {
    let reason = |holds, confirmed: Option<bool>| {
        let mut lab = Lab::new(&etc::STUDY, etc::STUDY.conditions().unwrap(), false);
        lab.judge(claim::Claim::default(), String::new(), holds);
        if let Some(confirmed) = confirmed {
            let cause = claim::Cause {
                suspected: "s",
                finding: "f".into(),
                confirmed,
            };
            lab.explain(|_| Ok(cause)).unwrap();
        }
        lab.verdicts.remove(0).reason
    };
    assert_eq!(reason(true, Some(true)), None);
    assert_eq!(reason(false, None).unwrap(), "Unexplained.");
    assert_eq!(reason(false, Some(true)).unwrap(), "Confirmed that s: f.");
    assert!(
        reason(false, Some(false))
            .unwrap()
            .starts_with("Unexplained.")
    );
}

#[test]
fn a_saving_has_the_interval_of_the_differences_run_by_run() {
    let runs = |times: [f64; 3]| {
        let outcome = |time| crate::sim::Outcome {
            times_ms: vec![time],
            ..Default::default()
        };
        runs::Runs(times.map(outcome).into())
    };
    // The differences are 9, 10 and 11 of a mean of 100, and t(0.975, 2) / √3 = 2.48.
    let saved = runs([41.0, 90.0, 139.0]).saving(&runs([50.0, 100.0, 150.0]), runs::mean_ms);
    assert_eq!(claim::intervals([saved], 1), "10.0 ±2.5");
}

#[test]
fn every_studys_conditions_are_a_scenario_of_classic_tcp() {
    for paper in <Paper as clap::ValueEnum>::value_variants() {
        let conditions = paper.study().conditions().unwrap();
        assert!(conditions.cc.is_some() && !conditions.tcp.pacing && conditions.tcp.idle_reset);
    }
}
