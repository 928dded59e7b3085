use super::*;

const DAY: i64 = 86_400;
const START: i64 = 1_780_000_200;

fn sample(start: i64, down: f32) -> Sample {
    Sample {
        start,
        seconds: 1,
        works: 1.0,
        mbit: [down, 0.0],
        rtt_ms: Some(20.0),
        ..Sample::default()
    }
}

fn reopened(folder: &std::path::Path) -> (Journal, History) {
    let ((journal, entries), mut history) = (Journal::open(folder).unwrap(), History::default());
    entries.into_iter().for_each(|entry| history.restore(entry));
    (journal, history)
}

fn store(journal: &mut Journal, history: &mut History) {
    let entries = history.take_entries(journal.wants_all());
    journal.write(&entries).unwrap();
}

#[test]
fn forty_days_leave_thirty_in_a_small_file_that_is_seldom_written_anew() {
    let folder = tempfile::tempdir().unwrap();
    let (mut journal, mut history) = reopened(folder.path());
    let (mut rewrites, end) = (0, START + 40 * DAY);
    for start in (START..end).step_by(20) {
        history.record(
            "wan1",
            Sample {
                seconds: 20,
                ..sample(start, ((start - START) / DAY) as f32)
            },
        );
        if start % 7200 == 0 || start + 20 == end {
            rewrites += u32::from(journal.wants_all());
            store(&mut journal, &mut history);
        }
    }
    drop(journal);
    let samples = reopened(folder.path())
        .1
        .between(0, end)
        .remove("wan1")
        .unwrap();
    assert!(samples[0].start <= end - 30 * DAY && samples.len() < 4400);
    assert!(
        samples
            .windows(2)
            .all(|pair| pair[0].end() == pair[1].start)
    );
    assert_eq!(
        samples.last().map(|it| (it.end(), it.mbit[0], it.loss[0])),
        Some((end, 39.0, None))
    );
    let size = std::fs::metadata(folder.path().join("history.jsonl"))
        .unwrap()
        .len();
    assert!(
        rewrites <= 20 && size < 800_000,
        "{rewrites} times, {size} bytes"
    );
}

#[test]
fn what_was_recorded_under_a_wrong_clock_moves_when_it_is_set() {
    let mut history = History::default();
    for second in 0..10 {
        history.follow_clock(second as f64, second as f64);
        history.record("wan1", sample(second, 1.0));
        history.record_outages(second, [("wan2", "down")].into());
    }
    history.follow_clock((START + 10) as f64, 10.0);
    assert_eq!(history.between(START, START + 10)["wan1"].len(), 10);
    assert_eq!(history.outages().next().unwrap().began, START as u32);
}

#[test]
fn a_link_that_flaps_pushes_out_only_its_own_outages() {
    let mut history = History::default();
    for (index, start) in (START..).step_by(10).take(2000).enumerate() {
        let name = if index == 0 { "dsl" } else { "lte" };
        history.record_outages(start, [(name, "silent")].into());
        history.record_outages(start + 5, [("blink", "silent")].into());
        history.record_outages(start + 6, [].into());
    }
    let names = Vec::from_iter(history.outages().map(|it| &*it.name));
    assert!(names.len() <= 500 && names.last() == Some(&"dsl") && !names.contains(&"blink"));
}

#[test]
fn the_stored_file_opens_however_it_was_saved_or_cut() {
    let stored = include_str!("../../tests/stored/history.jsonl");
    let (entries, damaged) = parse(stored.as_bytes()).unwrap();
    assert_eq!((entries.len(), damaged), (5, 0));
    let resaved = format!("\u{feff}{}", stored.replace('\n', "\r\n"));
    assert_eq!(parse(resaved.as_bytes()).unwrap().0, entries);

    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("history.jsonl");
    std::fs::write(&file, &stored[..stored.len() - 20]).unwrap();
    let (mut journal, mut history) = reopened(folder.path());
    assert!(Journal::open(folder.path()).is_err());
    history.follow_clock(START as f64, 0.0);
    store(&mut journal, &mut history);
    let (entries, damaged) = parse(&std::fs::read(&file).unwrap()).unwrap();
    assert_eq!((entries.len(), damaged), (3, 0));
    assert_eq!(history.outages().next().unwrap().ended, Some(1_777_925_790));

    drop(journal);
    let newer = stored.replace("\"version\":1", "\"version\":2");
    std::fs::write(&file, &newer).unwrap();
    let error = Journal::open(folder.path()).map(drop).unwrap_err();
    assert!(format!("{error:#}").contains("version 2"));
    assert_eq!(std::fs::read_to_string(&file).unwrap(), newer);
}
