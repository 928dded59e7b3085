use super::*;

fn run<Q: Queue>(queue: Q, paths: usize, load: Load, segments: u64) -> Rig<Q> {
    let mut rig = Rig::new(queue, paths, load);
    rig.send(segments);
    rig
}

/// A scheduler that left paths idle would look cheaper than it is.
#[test]
fn every_path_carries_data_under_every_load() {
    let mut idle = Vec::new();
    for case in Case::all() {
        let Sender::Tagged(kind) = case.sender else {
            continue;
        };
        let mut rig = run(
            Tagged::new(kind),
            case.paths,
            case.load,
            20_000 * case.gbit(),
        );
        let (start, before) = (rig.now(), rig.path_bytes());
        let bits = rig.send(30_000 * case.gbit()) as f64 * SEGMENT_BITS;
        let used = bits / rig.now().since(start).as_nanos() as f64 / case.gbit() as f64;
        let carried = before
            .iter()
            .zip(rig.path_bytes())
            .filter(|(a, b)| *a < b)
            .count();
        let is_unlimited =
            ![Load::WINDOW, Load::OBJECTS].contains(&case.load) && kind != SchedulerKind::Redundant;
        // DAPS gives each path a whole window in turn, and a backlog of ten cannot feed several at once.
        let starves = kind == SchedulerKind::Daps && case.load == Load::ALL[0] && case.paths > 2;
        let least = if starves { 0.55 } else { 0.7 };
        if carried < case.paths || (is_unlimited && !(least..1.05).contains(&used)) {
            idle.push(format!(
                "{kind} {}: {carried} paths, {used:.2} of the rate",
                case.id()
            ));
        }
    }
    assert!(idle.is_empty(), "{idle:#?}");
}

#[test]
fn the_harder_loads_make_blest_wait_and_auto_copy() {
    let far_bytes = |kind| run(Tagged::new(kind), 2, Load::WINDOW, 4600).path_bytes()[1];
    assert!(far_bytes(SchedulerKind::Blest) < far_bytes(SchedulerKind::MinRtt));

    let mut rig = run(Tagged::new(SchedulerKind::Auto), 2, Load::OBJECTS, 0);
    let new_bytes = rig.send(8200) * rig::MSS;
    let copied = rig.path_bytes().iter().sum::<u64>() - new_bytes;
    assert!(copied > new_bytes / 50, "{copied} of {new_bytes}");
}

#[test]
fn the_baselines_share_the_stream_out_as_tagged_sttf_does() {
    let unlike = Load {
        rtts: [1_000_000, 10_000_000],
        ..Load::endless("unlike", 400)
    };
    for load in [unlike, Load::OBJECTS] {
        let tagged = run(Tagged::new(SchedulerKind::Sttf), 2, load, 3280).path_bytes();
        let moving = run(Moving::default(), 2, load, 3280).path_bytes();
        assert_eq!(run(Labelled::default(), 2, load, 3280).path_bytes(), moving);
        assert!(moving[1] > moving[0] / 20, "{moving:?}");
        assert!(
            tagged[1].abs_diff(moving[1]) < moving[1] / 50,
            "{tagged:?} and {moving:?}"
        );
    }
}

#[test]
fn the_baselines_use_the_far_path_for_a_bulk_flow_without_rescheduling() {
    let load = Load {
        traffic: Traffic::Endless(BUFFER),
        ..Load::ALL[2]
    };
    let moving = run(Moving::default(), 2, load, 30_000).path_bytes();
    assert_eq!(
        run(Labelled::default(), 2, load, 30_000).path_bytes(),
        moving
    );
    assert!(moving[1] > moving[0] / 2, "{moving:?}");
}

#[test]
fn every_subject_sends_with_a_backlog_of_the_callers_choice() {
    let names: Vec<_> = Subject::all().map(Subject::name).collect();
    assert_eq!((names[0], names[names.len() - 1]), ("auto", "sttf-moving"));
    for subject in Subject::all() {
        assert!(subject.connection(3, 50).send(100) >= 100, "{subject:?}");
    }
}
