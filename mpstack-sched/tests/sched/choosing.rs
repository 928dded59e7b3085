//! Schedulers by name.

use mpstack_sched::{SchedulerFactory, SchedulerKind};

#[test]
fn every_name_leads_to_its_scheduler() {
    for &kind in SchedulerKind::ALL {
        assert_eq!(
            format!(" {} ", kind.name().to_uppercase()).parse(),
            Ok(kind)
        );
        assert_eq!(
            SchedulerFactory::from(kind).build().name(),
            kind.to_string()
        );
    }
}

#[test]
fn an_unknown_name_is_answered_with_the_known_ones() {
    let message = "fastest".parse::<SchedulerKind>().unwrap_err().to_string();
    assert!(message.contains("\"fastest\""), "{message}");
    assert!(
        SchedulerKind::ALL
            .iter()
            .all(|kind| message.contains(kind.name())),
        "{message}"
    );
}
