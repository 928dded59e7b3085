use super::*;
use crate::Reserve;
use crate::datagram::path::Outlook;
use crate::datagram::transit::Transit;

fn at(millis: u64) -> Instant {
    Instant::ZERO + Duration::from_millis(20_000 + millis)
}

/// A steady path of so many Mbit/s and ms of round trip.
fn path(slot: usize, mbit: u64, rtt: u64) -> Outlook {
    let rtt = Duration::from_millis(rtt);
    let transit = Transit::default() + rtt / 2;
    Outlook {
        slot,
        cost: Default::default(),
        reserve: Reserve::default(),
        timeouts: 0,
        transit,
        peak: transit,
        risk: Duration::ZERO,
        rtt,
        min_rtt: rtt,
        timeout: 2 * rtt,
        rate: mbit * 125_000,
        capacity: mbit * 125_000,
        is_starting: false,
    }
}

fn outbound(paths: &[Outlook]) -> Outbound {
    let mut outbound = Outbound::new(None, SchedulerFactory::default());
    outbound.plan = outbound.plan.next(at(0), paths.iter().copied().collect());
    outbound
}

fn push(outbound: &mut Outbound, millis: u64, size: usize) {
    outbound.push(at(millis), Tenant::default(), 1, vec![0; size].into());
}

fn pop(outbound: &mut Outbound, millis: u64, slot: usize) -> Option<Piece> {
    let (tenant, lane) = (Tenant::default(), outbound.plan.lane(slot)?);
    let demand = outbound.demand(at(millis), tenant, &lane)?;
    outbound.pop(at(millis), tenant, &lane, demand)
}

/// The last datagram of a flow that opens with `first` bytes, sends 1 Mbit/s, and then pauses.
fn after_pause(first: usize, pause: u64) -> Piece {
    let mut outbound = outbound(&[path(0, 20, 30)]);
    let datagrams = [(0, first)].into_iter();
    let datagrams = datagrams.chain((1..200).map(|index| (10 * index, 1200)));
    let sent = datagrams.chain([(2000 + pause, 1200)]).map(|(time, size)| {
        push(&mut outbound, time, size);
        pop(&mut outbound, time, 0).unwrap()
    });
    Vec::from_iter(sent).pop().unwrap()
}

#[test]
fn a_transfers_probe_does_not_overtake_what_a_stall_holds_up() {
    let label = after_pause(1250, 900).label;
    assert!(label.follows == 1 && label.patience > Duration::from_secs(2));
}

#[test]
fn a_stream_of_one_size_is_no_transfer() {
    assert!(after_pause(1200, 0).label.patience < Duration::from_millis(100));
}

#[test]
fn the_acks_of_a_transfer_that_starts_far_keep_to_the_widest_lane() {
    for (is_timed, slot) in [(false, 0), (true, 1)] {
        let mut outbound = outbound(&[path(0, 1, 20), path(1, 8, 60)]);
        if is_timed {
            outbound.on_timed(at(0), 1);
        }
        outbound.on_timer(at(0));
        push(&mut outbound, 1, 1200);
        assert!(pop(&mut outbound, 1, 1 - slot).is_none());
        let piece = pop(&mut outbound, 1, slot).unwrap();
        assert_eq!(piece.label.due.is_some(), is_timed);
    }
}

#[test]
fn a_wide_lane_takes_repairs_that_a_near_one_would_be_slow_with() {
    let plan = outbound(&[path(0, 1, 20), path(1, 80, 170)]).plan;
    let takes = |slot, count| plan.lane(slot).unwrap().takes_repairs(false, count);
    assert_eq!(
        [takes(0, 2), takes(1, 2), takes(1, 200)],
        [true, false, true]
    );
    let rescues = [0, 1].map(|slot| plan.lane(slot).unwrap().rescue_after.is_some());
    assert_eq!(rescues, [true, false]);
}

#[test]
fn any_path_yields_to_a_call_and_to_its_copies_only_while_the_first_is_unreliable() {
    let spare = |risk| {
        let mut paths = [path(0, 4, 20), path(1, 46, 170)];
        paths[0].risk = Duration::from_millis(risk);
        let plan = outbound(&paths).plan;
        let percent = [0, 1].map(|slot| (100.0 * plan.spare_for_call(slot)) as u8);
        (percent, plan.needs_copies)
    };
    assert_eq!(spare(0), ([80, 21], false));
    assert_eq!(spare(50), ([80, 21], true));
}

#[test]
fn a_link_that_is_kept_for_overflow_waits_until_the_others_have_long_been_full() {
    let mut paths = [path(0, 2, 30), path(1, 20, 30)];
    paths[1].reserve.overflow = true;
    let mut outbound = outbound(&paths);
    let first_use = (0..3000).find(|&time| {
        push(&mut outbound, time, 1000);
        if time % 4 == 0 {
            pop(&mut outbound, time, 0);
        }
        pop(&mut outbound, time, 1).is_some()
    });
    assert!(
        first_use.is_some_and(|time| (1250..1400).contains(&time)),
        "{first_use:?}"
    );
}

#[test]
fn floods_of_flows_and_of_bytes_stay_within_the_limits() {
    for (flows, size) in [(u32::MAX, 0), (u32::MAX, 60_000), (3, 1200), (20_000, 1200)] {
        let mut outbound = Outbound::new(None, SchedulerFactory::default());
        let bytes = Bytes::from(vec![0; size]);
        for index in 0..100_000 {
            let tenant = Tenant::new(index % 7, 1);
            outbound.push(Instant::ZERO, tenant, index % flows, bytes.clone());
            assert!(outbound.flows.len() <= MAX_FLOWS && outbound.backlog <= MAX_BACKLOG);
        }
        outbound.on_timer(Instant::ZERO + FLOW_LIFETIME);
        assert_eq!((outbound.flows.len(), outbound.backlog), (0, 0));
        assert_eq!((outbound.lines.len(), outbound.stats.dropped), (0, 100_000));
    }
}
