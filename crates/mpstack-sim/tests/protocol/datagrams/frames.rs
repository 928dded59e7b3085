//! Videos, whose frames the schedulers place.

use std::time::Duration;

use bytes::{Buf, Bytes};
use mpstack_sim::sched::{Backlog, Scheduler, SchedulerFactory, SchedulerKind, View};

use super::*;
use crate::support::flows::{Program, Strict};

/// Frames from the server, 30 a second. It panics at a datagram that comes twice.
struct Video {
    /// The datagrams of 1,200 bytes in a frame, and in every sixtieth.
    sizes: [usize; 2],
    started_at: Duration,
    count: usize,
    /// When each frame left, which of its datagrams are missing, and how long all took.
    frames: Vec<(Duration, Vec<bool>, Option<Duration>)>,
}

impl Video {
    /// 6 Mbit/s.
    fn new(net: &Network, seconds: usize) -> Self {
        Self {
            sizes: [21, 21],
            started_at: net.now(),
            count: 30 * seconds,
            frames: Vec::new(),
        }
    }

    fn play(mut self, net: &mut Network) -> Result<Self, SimError> {
        let time = secs(self.count as u64 / 30 + 2);
        flows::run(net, &mut [&mut self], time)?;
        Ok(self)
    }

    /// In milliseconds. A frame that never became whole takes for ever.
    fn percentile(&self, percent: usize) -> f64 {
        let took = |time: Option<Duration>| time.map_or(f64::INFINITY, |t| 1e3 * t.as_secs_f64());
        let mut times: Vec<_> = self.frames.iter().map(|frame| took(frame.2)).collect();
        times.sort_by(f64::total_cmp);
        times[(times.len() - 1) * percent / 100]
    }
}

impl Program for Video {
    fn on_datagram(&mut self, net: &mut Network, _: Side, mut datagram: Bytes) {
        let (sent_at, missing, took) = &mut self.frames[datagram.get_u32() as usize];
        assert!(std::mem::take(&mut missing[datagram.get_u32() as usize]));
        *took = (!missing.contains(&true)).then(|| net.now() - *sent_at);
    }

    fn on_time(&mut self, net: &mut Network, flow: u32) -> Option<Duration> {
        while self.frames.len() < self.count {
            let number = self.frames.len() as u32;
            let due = self.started_at + secs(number.into()) / 30;
            if due > net.now() {
                return Some(due);
            }
            let size = self.sizes[usize::from(number % 60 == 59)];
            for index in 0..size as u32 {
                let mut datagram = [number, index].map(u32::to_be_bytes).concat();
                datagram.resize(1200, 0);
                net.send_datagram(Side::Server, flow, datagram.into());
            }
            self.frames.push((due, vec![true; size], None));
        }
        None
    }
}

fn scheduled(paths: &[Path], by: impl Into<SchedulerFactory>) -> Result<Network, SimError> {
    tunnel_of(paths.to_vec(), config().scheduler(by), None)
}

fn even(mbit: f64, rtt: u64, queue: u64) -> Path {
    link(mbit, mbit, rtt, queue)
}

#[test]
fn sos_and_auto_keep_frames_off_a_link_that_varies() -> Outcome {
    for (jitter, rtt) in [(50, 40), (20, 30), (100, 60)] {
        let one_way = LinkConfig::new(40.0).delay(ms(10)).queue(ms(50));
        let wifi = Path::from_links(one_way.clone().jitter(ms(jitter)), one_way);
        let paths = [wifi, even(40.0, rtt, 100)];
        let p95 = |kind| {
            let mut net = scheduled(&paths, kind)?;
            Ok::<_, SimError>(Video::new(&net, 20).play(&mut net)?.percentile(95))
        };
        let minrtt = p95(SchedulerKind::MinRtt)?;
        for kind in [SchedulerKind::Sos, SchedulerKind::Auto] {
            let ours = p95(kind)?;
            println!("{jitter} ms of jitter: {kind} {ours:.1} ms, minrtt {minrtt:.1} ms");
            // Alone, the steady link needs half its round trip and 5.5 ms.
            assert!(ours < 0.8 * minrtt && ours < rtt as f64 / 2.0 + 7.0);
        }
    }
    Ok(())
}

#[test]
fn a_frame_is_split_between_like_links() -> Outcome {
    let median = |links| {
        let mut net = tunnel(vec![even(10.0, 20, 100); links])?;
        Ok::<_, SimError>(Video::new(&net, 5).play(&mut net)?.percentile(50))
    };
    // 10 ms on the way, and 21 ms on one link.
    let (one, two) = (median(1)?, median(2)?);
    assert!(one > 30.0 && two < 24.0, "{one} and {two} ms");
    Ok(())
}

#[test]
fn a_bad_second_link_makes_no_frame_later() -> Outcome {
    let p99 = |paths| {
        let mut net = tunnel(paths)?;
        let video = Video {
            sizes: [19, 100],
            ..Video::new(&net, 20)
        };
        Ok::<_, SimError>(video.play(&mut net)?.percentile(99))
    };
    let good = || even(10.0, 30, 200);
    let alone = p99(vec![good()])?;
    let bad = [
        even(0.1, 60, 3000),
        even(0.5, 20, 1000),
        lossy(even(10.0, 40, 100), 0.1),
        even(10.0, 40, 100).links(|link| link.jitter(ms(80))),
    ];
    for (index, bad) in bad.into_iter().enumerate() {
        let both = p99(vec![good(), bad])?;
        println!("beside link {index}: {both:.0} ms against {alone:.0}");
        assert!(both < 1.05 * alone);
    }
    Ok(())
}

#[test]
fn every_scheduler_delivers_every_frame_through_loss_and_a_cut() -> Outcome {
    struct Stubborn(bool);
    impl Scheduler for Stubborn {
        fn name(&self) -> &str {
            "stubborn"
        }

        fn schedule(&mut self, _: &View<'_>, _: &mut Backlog) {
            assert!(!self.0, "this scheduler panics on purpose");
        }
    }
    let built_in = SchedulerKind::ALL.iter().map(|&kind| kind.into());
    let broken = SchedulerFactory::new(|| Box::new(Stubborn(true)));
    for factory in built_in.chain([broken]) {
        let paths = [lossy(even(20.0, 20, 100), 0.01), even(20.0, 40, 100)];
        let mut net = scheduled(&paths, factory.clone())?;
        net.after(secs(2), |net| net.cut(A));
        let slowest = Video::new(&net, 4).play(&mut net)?.percentile(100);
        assert!(slowest < 300.0, "{factory:?}: {slowest} ms");
    }
    let idle = SchedulerFactory::new(|| Box::new(Stubborn(false)));
    let mut net = scheduled(&[even(40.0, 10, 100)], idle)?;
    assert!(Video::new(&net, 2).play(&mut net)?.percentile(100) < 300.0);
    Ok(())
}

#[test]
fn frames_beyond_the_links_rate_take_no_more_than_a_flows_share() -> Outcome {
    let mut net = tunnel(vec![even(5.0, 20, 100); 2])?;
    let mut flood = Video {
        sizes: [70, 70],
        ..Video::new(&net, 10)
    };
    let mut quic = Strict::new(Side::Server);
    flows::run(&mut net, &mut [&mut flood, &mut quic], secs(10))?;
    let rate = mbit(quic.delivered, 10);
    assert!(rate > 3.5, "{rate} Mbit/s");
    Ok(())
}

#[test]
fn a_transfer_that_declares_objects_still_fills_both_links() -> Outcome {
    /// Ends an object at every step, which leaves all of the flow to the scheduler.
    struct Declaring(Strict);
    impl Program for Declaring {
        fn on_datagram(&mut self, net: &mut Network, at: Side, datagram: Bytes) {
            self.0.on_datagram(net, at, datagram);
        }

        fn on_time(&mut self, net: &mut Network, flow: u32) -> Option<Duration> {
            net.declare_datagrams(Side::Server, flow, 0);
            self.0.on_time(net, flow)
        }
    }
    let mut net = tunnel(vec![even(8.0, 20, 50), even(20.0, 60, 600)])?;
    let mut quic = Declaring(Strict::new(Side::Server));
    flows::run(&mut net, &mut [&mut quic], secs(10))?;
    let rate = mbit(quic.0.delivered, 10);
    assert!(rate > 0.85 * 28.0, "{rate} Mbit/s");
    Ok(())
}
