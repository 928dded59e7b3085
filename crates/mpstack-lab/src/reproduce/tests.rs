//! The experiments that are quick enough for every build.

use super::*;

fn judged(study: &'static Study, experiment: Experiment, others: &[Algorithm]) -> Vec<Judgement> {
    let lab = Lab::new(study, study.conditions().unwrap(), false);
    Trial::run(lab, experiment, others).unwrap().judgements
}

#[test]
fn the_worked_examples_need_the_later_linux_versions() {
    for (study, experiment) in [
        (
            &blest_sttf::STUDY,
            blest_sttf::fifteen_segments as Experiment,
        ),
        (&ecf::STUDY, ecf::eleven_packets),
    ] {
        let judged = judged(study, experiment, &[Algorithm::Refined]).remove(0);
        assert!(
            judged.verdict == Replication::Misses && judged.beside[0].holds,
            "{judged}"
        );
    }
}

#[test]
fn sttf_leads_on_bursts_and_a_substitute_is_judged_by_the_same_rule() {
    let substitute = Entrant::new("mine").scheduler(SchedulerKind::MinRtt);
    let others = [Algorithm::Substitute(substitute)];
    let judged = judged(&blest_sttf::STUDY, blest_sttf::bursts, &others).remove(0);
    assert!(judged.holds && judged.varied.len() >= 8, "{judged}");
    let beside = &judged.beside[0];
    assert!(beside.with == "mine for sttf" && !beside.holds, "{judged}");
}

#[test]
fn a_claim_is_fragile_if_one_assumption_flips_it() {
    let experiment: Experiment = |lab| {
        let value =
            lab.assumed.scaled("a", 10.0) + lab.assumed.one_of("b", 0.0, &[("at 20", 20.0)]);
        for limit in [31.0, 21.0, 11.0, 6.0] {
            lab.judge(claim::Claim::default(), value.to_string(), value < limit);
        }
        Ok(())
    };
    let claims = judged(&sos::STUDY, experiment, &[]);
    let json = serde_json::to_value(Report { claims: &claims }).unwrap();
    let expected = [("holds", 3), ("fragile", 3), ("fragile", 2), ("misses", 0)];
    for (index, (verdict, tried)) in expected.into_iter().enumerate() {
        let row = &json["claims"][index];
        assert!(
            row["verdict"] == verdict && row["holds"] == (index == 0),
            "{row}"
        );
        assert!(
            row["measured"] == "10" && claims[index].varied.len() == tried,
            "{row}"
        );
    }
    assert!(
        claims[2]
            .to_string()
            .contains("with a doubled, it misses: 20")
    );
}

#[test]
fn an_outlier_does_not_carry_a_typical_gain() {
    let runs = |times: &[f64]| {
        let outcome = |&time| crate::sim::Outcome {
            times_ms: vec![time],
            ..Default::default()
        };
        runs::Runs(times.iter().map(outcome).collect())
    };
    let gain = runs(&[1.0, 1.0, 1.0, 16.0]).typical_gain(&runs(&[1.0; 4]), runs::mean_ms);
    assert!(
        (gain.value - 100.0).abs() < 1e-6 && runs::at_least(gain) < 0.0,
        "{gain:?}"
    );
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
            claims: &lab.judgements,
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
        assert_eq!(lab.judgements[0].to_string().contains("MISSES"), !holds);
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
        lab.judgements.remove(0).reason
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
