//! The experiments that are quick enough for every build.

use super::*;

fn verdicts(study: &Study, experiments: &[Experiment]) -> Vec<Verdict> {
    let mut lab = Lab::new(study, false);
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
        reason: "r",
        ..Default::default()
    };
    for (full, holds) in [(false, false), (true, true)] {
        let mut lab = Lab::new(&sos::STUDY, full);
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
