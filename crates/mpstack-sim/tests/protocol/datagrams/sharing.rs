//! Who goes first: calls of any bit rate, greedy flows, and tenants.

use std::time::Duration;

use bytes::{Buf, Bytes};
use mpstack_core::Tenant;

use super::*;
use crate::support::flows::{Echo, Program, Strict};

fn modest() -> Vec<Path> {
    vec![link(15.0, 15.0, 20, 200), link(10.0, 10.0, 50, 300)]
}

#[test]
fn a_fixed_rate_is_favoured_beside_many_downloads_up_to_its_bound() -> Outcome {
    // 2.5 and 19 Mbit/s.
    for (per_second, is_favoured) in [(260, true), (2000, false)] {
        let mut net = tunnel(modest())?;
        let downloads = transfers(&mut net, Side::Server, 16)?;
        net.run_for(secs(1))?;
        let before = read_by(&net, &downloads);
        let call = measure(&mut net, Echo::new(1200, per_second), 6)?;
        let rate = mbit(read_by(&net, &downloads) - before, 8);
        match is_favoured {
            true => assert!(call.lost == 0.0 && call.p99 < ms(80), "{call:?}"),
            false => assert!(call.lost > 50.0 && rate > 19.0, "{call:?}, {rate}"),
        }
    }
    Ok(())
}

#[test]
fn a_call_that_an_outage_held_up_is_favoured_again() -> Outcome {
    let mut net = tunnel(modest())?;
    transfers(&mut net, Side::Server, 16)?;
    for (at, mbit) in [(1, 1.0), (4, 12.0)] {
        net.after(secs(at), move |net| {
            (0..2).for_each(|path| net.change_links(path, |link| link.rate(mbit)));
        });
    }
    let mut call = Echo::new(1200, 260);
    flows::run(&mut net, &mut [&mut call], secs(14))?;
    let call = call.quality(net.now() - secs(4), net.now());
    assert!(call.lost == 0.0 && call.p99 < ms(80), "{call:?}");
    Ok(())
}

#[test]
fn a_voice_call_survives_a_crowd_of_slow_flows() -> Outcome {
    for (count, size, per_second) in [(100, 1200, 25), (40, 300, 150)] {
        let mut net = tunnel(home())?;
        let mut echoes: Vec<_> = (0..count).map(|_| Echo::new(size, per_second)).collect();
        let mut call = Echo::call();
        let mut programs: Vec<&mut dyn Program> = echoes.iter_mut().map(|e| e as _).collect();
        flows::run(&mut net, &mut programs, secs(2))?;
        programs.push(&mut call);
        flows::run(&mut net, &mut programs, secs(4))?;
        let call = call.quality(secs(0), net.now());
        assert!(call.lost < 0.5, "beside {count}: {call:?}");
    }
    Ok(())
}

/// Audio and video from the client, which records each datagram's delay.
#[derive(Default)]
struct Media {
    sent: u32,
    began_at: Option<Duration>,
    delays: Vec<Duration>,
}

impl Program for Media {
    fn on_datagram(&mut self, net: &mut Network, _: Side, mut datagram: Bytes) {
        (self.delays).push(net.now() - Duration::from_nanos(datagram.get_u64()));
    }

    fn on_time(&mut self, net: &mut Network, flow: u32) -> Option<Duration> {
        let began_at = *self.began_at.get_or_insert(net.now());
        while began_at + ms(20) * self.sent <= net.now() {
            for size in [100, 1100, 1100, 1100, 1100] {
                let mut datagram = (net.now().as_nanos() as u64).to_be_bytes().to_vec();
                datagram.resize(size, 0);
                net.send_datagram(Side::Client, flow, datagram.into());
            }
            self.sent += 1;
        }
        Some(began_at + ms(20) * self.sent)
    }
}

#[test]
fn a_video_call_keeps_a_steady_delay_when_uploads_start_and_its_link_is_cut() -> Outcome {
    let (mut net, mut call) = (tunnel(home())?, Media::default());
    flows::run(&mut net, &mut [&mut call], secs(5))?;
    call.delays.clear();
    transfers(&mut net, Side::Client, 4)?;
    net.after(secs(4), |net| net.cut(A));
    flows::run(&mut net, &mut [&mut call], secs(8))?;
    assert!(call.delays.len() > 1980, "{}", call.delays.len());
    // A quarter of a second, in which Chromium tolerates a rise of 6 ms.
    let stretches = call.delays.chunks(62);
    let means =
        Vec::from_iter(stretches.map(|some| some.iter().sum::<Duration>() / some.len() as u32));
    assert!(
        means.windows(2).all(|pair| pair[1] < pair[0] + ms(6)),
        "{means:.0?}"
    );
    assert!(means.iter().all(|&mean| mean < ms(95)), "{means:.0?}");
    Ok(())
}

#[test]
fn a_tenant_with_one_flow_gets_its_weight_beside_another_with_many() -> Outcome {
    for (weight, expected) in [(1, 0.4..0.6), (4, 0.75..0.9)] {
        for (is_udp, crowd_is_udp) in [(false, false), (true, false), (false, true), (true, true)] {
            let (mut net, tenant) = (tunnel(modest())?, Tenant::new(9, weight));
            let crowd = transfers(&mut net, Side::Server, if crowd_is_udp { 0 } else { 32 })?;
            let own = transfers(&mut net, Side::Server, usize::from(!is_udp))?;
            net.run_for(ms(300))?;
            for reader in &own {
                net.stream(reader.peer()).unwrap().set_tenant(tenant);
            }
            let count = 8 * usize::from(crowd_is_udp) + usize::from(is_udp);
            let mut senders: Vec<_> = (0..count).map(|_| Strict::new(Side::Server)).collect();
            if is_udp {
                senders[0].tenant = tenant;
            }
            let [before, after] = [2, 3].map(|time| {
                let mut programs: Vec<_> = senders.iter_mut().map(|s| s as _).collect();
                flows::run(&mut net, &mut programs, secs(time)).unwrap();
                let (ours, theirs) = senders.split_at(usize::from(is_udp));
                [(ours, &own), (theirs, &crowd)].map(|(udp, tcp)| {
                    udp.iter().map(|s| s.delivered).sum::<u64>() + read_by(&net, tcp)
                })
            });
            let [ours, theirs] = [0, 1].map(|who| (after[who] - before[who]) as f64);
            let share = ours / (ours + theirs);
            assert!(
                expected.contains(&share),
                "{is_udp} {crowd_is_udp}: {share}"
            );
        }
    }
    Ok(())
}
