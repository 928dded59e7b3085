//! The default controller on links that mislead others.

use mpstack_core::CongestionControl;
use mpstack_sim::{LinkConfig, Network, Path, Side};

use super::*;

struct Figures {
    mbit: f64,
    /// The share of what the server sent that it had to send again.
    resent: f64,
    chat_p95: Duration,
}

/// Three downloads and a chat. `change` happens after 3 s, and the figures begin 3 s after that.
fn run(path: Path, change: impl FnOnce(&mut Network)) -> Result<Figures, SimError> {
    let mut net = Network::builder().path(path).build();
    let home = Household::new(&mut net, 0, config())?;
    let chat = home.open(&mut net, 1)?[0];
    let readers = home.download(&mut net, 3)?;
    net.run_for(secs(3))?;
    change(&mut net);
    net.run_for(secs(3))?;
    let resent = |net: &mut Network| net.endpoint(Side::Server).counters().retransmitted_bytes;
    let (began, before) = (net.now(), resent(&mut net));
    let (rates, chat_p95) = rates(&mut net, &readers, |net| {
        net.run_for(secs(3))?;
        chat_p95(net, chat)
    })?;
    let mbit: f64 = rates.iter().sum();
    let bytes = mbit / 8e-6 * (net.now() - began).as_secs_f64();
    Ok(Figures {
        mbit,
        resent: (resent(&mut net) - before) as f64 / bytes,
        chat_p95,
    })
}

fn down(mbit: f64, rtt: u64, change: impl FnOnce(LinkConfig) -> LinkConfig) -> Path {
    Path::new(mbit, ms(rtt)).link_to(Side::Client, change)
}

#[test]
fn a_policer_is_met_at_its_rate_whatever_the_line_behind_it() -> Outcome {
    let got = run(down(200.0, 35, |link| link.policer(14.0, 200_000)), |_| {})?;
    assert!(got.mbit > 0.88 * payload(14.0), "{}", got.mbit);
    assert!(got.resent < 0.04, "{}", got.resent);
    Ok(())
}

#[test]
fn random_loss_and_bursts_of_it_do_not_slow_it() -> Outcome {
    let steady = down(25.0, 40, |link| link.loss(0.04));
    let bursty = down(25.0, 40, |link| link.loss(0.01).loss_bursts(ms(8)));
    for path in [steady, bursty] {
        let mbit = run(path, |_| {})?.mbit;
        assert!(mbit > 0.85 * payload(25.0), "{mbit}");
    }
    Ok(())
}

#[test]
fn bunched_acks_build_no_queue() -> Outcome {
    let path = Path::new(40.0, ms(30)).links(|link| link.grants(ms(7)).queue(ms(400)));
    let got = run(path, |_| {})?;
    assert!(got.mbit > 0.93 * payload(40.0), "{}", got.mbit);
    assert!(got.chat_p95 < ms(30 + 2 * 7 + 12), "{:?}", got.chat_p95);
    Ok(())
}

/// One ACK has room for two SACK blocks, and a bunch here has more holes than that.
#[test]
fn segments_that_arrive_in_bunches_are_resent_only_if_lost() -> Outcome {
    let got = run(
        down(90.0, 80, |link| link.loss(0.02).grants(ms(12))),
        |_| {},
    )?;
    assert!(got.resent < 0.025, "{}", got.resent);
    assert!(got.mbit > 0.85 * payload(90.0), "{}", got.mbit);
    Ok(())
}

#[test]
fn jitter_on_a_far_path_is_not_taken_for_a_queue() -> Outcome {
    let mbit = run(down(70.0, 110, |link| link.jitter(ms(15))), |_| {})?.mbit;
    assert!(mbit > 0.85 * payload(70.0), "{mbit}");
    Ok(())
}

#[test]
fn a_link_that_starts_to_lose_half_does_not_hold_up_the_other() -> Outcome {
    for (bad, good_mbit) in [(A, 30.0), (B, 50.0)] {
        let mut net = usual().build();
        let reader = Household::new(&mut net, 0, config())?.download(&mut net, 1)?[0];
        net.run_for(secs(3))?;
        for side in Side::BOTH {
            net.change_link_to(bad, side, |link| link.loss(0.5));
        }
        let mbit = mbit_over(&mut net, reader, secs(3))?;
        assert!(mbit > 0.95 * payload(good_mbit), "without {bad}: {mbit}");
    }
    Ok(())
}

#[test]
fn the_rate_follows_the_link_down_and_up() -> Outcome {
    for (before, after) in [(60.0, 4.0), (4.0, 60.0)] {
        let path = down(before, 30, |link| link.queue(ms(300)).fixed_queue());
        let got = run(path, |net| {
            net.change_link_to(A, Side::Client, |link| link.rate(after))
        })?;
        assert!(got.mbit > 0.9 * payload(after), "to {after}: {}", got.mbit);
        assert!(got.chat_p95 < ms(30 + 30), "to {after}: {:?}", got.chat_p95);
    }
    Ok(())
}

#[test]
fn a_longer_route_is_not_taken_for_a_queue() -> Outcome {
    let longer = |net: &mut Network| net.change_link_to(A, Side::Client, |link| link.delay(ms(70)));
    let got = run(down(30.0, 30, |link| link.queue(ms(300))), longer)?;
    assert!(got.mbit > 0.93 * payload(30.0), "{}", got.mbit);
    assert!(got.chat_p95 < ms(85 + 20), "{:?}", got.chat_p95);
    Ok(())
}

/// A neighbour's CUBIC flow on the same link. Returns its reader.
fn start_rival(net: &mut Network, to: Side) -> Result<Socket, SimError> {
    let cubic = config().congestion_control(CongestionControl::Cubic);
    let cubic = cubic.multipath(false).pacing(false);
    let server = net.open_port(cubic.clone())?;
    let reader = net.connect_from(1, server, cubic)?.0.at(to);
    net.run_for(ms(500))?;
    net.send(reader.peer(), ENDLESS);
    Ok(reader)
}

#[test]
fn it_halves_a_link_with_cubic_and_empties_the_queue_when_that_leaves() -> Outcome {
    let path = Path::new(24.0, ms(36)).links(|link| link.queue(ms(150)));
    let mut net = Network::builder().path(path).neighbours(1).build();
    let home = Household::new(&mut net, 0, config())?;
    let chat = home.open(&mut net, 1)?[0];
    let rival = start_rival(&mut net, Side::Client)?;
    let readers = [home.download(&mut net, 1)?[0], rival];
    net.run_for(secs(6))?;
    let (rates, ()) = rates(&mut net, &readers, |net| net.run_for(secs(15)))?;
    let share = rates[0] / (rates[0] + rates[1]);
    assert!((0.3..0.7).contains(&share), "{rates:?}");

    net.pause_reading(rival, true);
    net.run_for(secs(12))?;
    let p95 = chat_p95(&mut net, chat)?;
    assert!(p95 < ms(36 + 12), "{p95:?}");
    Ok(())
}

#[test]
fn a_queue_on_the_way_back_does_not_slow_it() -> Outcome {
    let path = Path::new(40.0, ms(30)).link_to(Side::Server, |link| link.rate(8.0).queue(ms(100)));
    let mut net = Network::builder().path(path).neighbours(1).build();
    let reader = Household::new(&mut net, 0, config())?.download(&mut net, 1)?[0];
    start_rival(&mut net, Side::Server)?;
    net.run_for(secs(4))?;
    let mbit = mbit_over(&mut net, reader, secs(6))?;
    assert!(mbit > 0.85 * payload(40.0), "{mbit}");
    Ok(())
}

#[test]
fn a_crowd_that_opens_at_once_does_not_keep_a_thin_link_overflowing() -> Outcome {
    let thin = Path::new(0.4, ms(150)).links(|link| link.queue(ms(350)));
    let mut net = Network::builder()
        .paths([Path::new(3.0, ms(10)), thin])
        .build();
    let home = Household::new(&mut net, 0, config())?;
    for writer in home.open(&mut net, 120)? {
        net.send(writer, ENDLESS);
    }
    net.run_for(secs(20))?;
    let before = net.traffic(B, Side::Server);
    net.run_for(secs(15))?;
    let after = net.traffic(B, Side::Server);
    let refused = after.packets_refused - before.packets_refused;
    assert!(
        20 * refused < after.packets_sent - before.packets_sent,
        "{refused}"
    );
    assert!(after.payload_delivered - before.payload_delivered > 450_000);
    Ok(())
}

/// The round trip is shorter than the pacer's gap between bursts, so the path is empty before each.
#[test]
fn a_near_link_is_filled_again_after_a_dip() -> Outcome {
    let mut slow = Vec::new();
    for (full, dip, rtt_us) in [(900.0, 100.0, 100), (200.0, 5.0, 500), (50.0, 1.0, 3000)] {
        let path = Path::new(full, Duration::from_micros(rtt_us));
        let mut net = Network::builder().path(path).build();
        let readers = Household::new(&mut net, 0, config())?.download(&mut net, 3)?;
        for mbit in [dip, full] {
            net.run_for(secs(1))?;
            net.change_links(0, |link| link.rate(mbit));
        }
        net.run_for(secs(2))?;
        let (rates, ()) = rates(&mut net, &readers, |net| net.run_for(ms(200)))?;
        let mbit: f64 = rates.iter().sum();
        slow.extend((mbit < 0.9 * payload(full)).then_some((full, mbit)));
    }
    assert_eq!(slow, []);
    Ok(())
}

#[test]
fn the_rate_is_back_soon_after_a_deep_dip() -> Outcome {
    let deep = down(24.0, 20, |link| link.queue(ms(60)).fixed_queue());
    let shallow = down(12.0, 70, |link| link.queue(ms(40)));
    let mut slow = Vec::new();
    for (path, full, dip) in [(deep, 24.0, 0.3), (shallow, 12.0, 0.5)] {
        let mut net = Network::builder().path(path).build();
        let readers = Household::new(&mut net, 0, config())?.download(&mut net, 8)?;
        for mbit in [dip, full] {
            net.run_for(secs(6))?;
            net.change_link_to(A, Side::Client, |link| link.rate(mbit));
        }
        net.run_for(ms(2500))?;
        let (rates, ()) = rates(&mut net, &readers, |net| net.run_for(secs(1)))?;
        let mbit: f64 = rates.iter().sum();
        slow.extend((mbit < 0.8 * payload(full)).then_some((full, mbit)));
    }
    assert_eq!(slow, []);
    Ok(())
}

/// As when a provider throttles a link whose allowance is used up.
#[test]
fn a_policer_that_sets_in_is_not_probed_like_a_dip() -> Outcome {
    let throttle =
        |net: &mut Network| net.change_link_to(A, Side::Client, |link| link.policer(5.0, 100_000));
    let got = run(down(50.0, 30, |link| link), throttle)?;
    assert!(got.mbit > 0.9 * payload(5.0), "{}", got.mbit);
    assert!(got.resent < 0.03, "{}", got.resent);
    Ok(())
}

/// The dip begins during a check of the floor. Each buffer then holds seconds, and timeouts grow with it.
#[test]
fn two_near_links_that_dip_together_are_both_used_again_soon() -> Outcome {
    let mut shares = Vec::new();
    for (flows, seconds, packets) in [(10, 10, 100), (6, 7, 60), (16, 12, 100), (8, 14, 80)] {
        let links = [(A, 24.0), (B, 12.0)];
        let paths = links.map(|(_, mbit)| down(mbit, 1, |link| link.queue_packets(packets)));
        let mut net = Network::builder().paths(paths).build();
        let home = Household::new(&mut net, 0, config())?;
        let readers = home.download(&mut net, flows)?;
        for (wait, factor) in [(3, 0.01), (seconds, 1.0)] {
            net.run_for(secs(wait))?;
            for (path, mbit) in links {
                net.change_link_to(path, Side::Client, |link| link.rate(factor * mbit));
            }
        }
        net.run_for(secs(3))?;
        let (rates, ()) = rates(&mut net, &readers, |net| net.run_for(secs(1)))?;
        shares.push(rates.iter().sum::<f64>() / payload(36.0));
    }
    assert!(shares.iter().all(|&share| share > 0.85), "{shares:.2?}");
    Ok(())
}
