//! The simulator itself: it repeats, and it notices what it is there to notice.

use mpstack_sched::{Backlog, Scheduler, SchedulerFactory, View};
use mpstack_sim::{Network, Path, Side, SimError};

use crate::support::*;

#[test]
fn the_seed_decides_every_packet() -> Outcome {
    let packets = |seed| {
        let paths = usual_paths().map(|path| path.links(|link| link.loss(0.02).jitter(ms(3))));
        let mut net = Network::builder().seed(seed).paths(paths).build();
        let capture = Capture::start(&mut net);
        let (client, _) = net.establish()?;
        transfer_both_ways(&mut net, client, 300_000)?;
        Ok::<_, SimError>(capture.to(Side::Client, None))
    };
    assert!(packets(1)? == packets(1)? && packets(1)? != packets(2)?);
    Ok(())
}

#[test]
fn a_wrong_byte_is_noticed() -> Outcome {
    let mut net = Network::builder().path(Path::new(10.0, ms(20))).build();
    let (_, server) = net.establish()?;
    net.set_middlebox(A, boxes::rewrite_payload());
    let result = net.transfer(server, 100);
    assert!(
        matches!(result, Err(SimError::WrongByte { offset: 99, .. })),
        "{result:?}"
    );
    Ok(())
}

/// Always asks to be called again a nanosecond later.
struct Restless;

impl Scheduler for Restless {
    fn name(&self) -> &str {
        "restless"
    }

    fn schedule(&mut self, view: &View<'_>, backlog: &mut Backlog) {
        backlog.wake_at(view.now + std::time::Duration::from_nanos(1));
    }
}

#[test]
fn a_timer_that_never_gets_anywhere_is_an_error_not_a_hang() -> Outcome {
    let restless = SchedulerFactory::new(|| Box::new(Restless));
    let mut net = usual().config(config().scheduler(restless)).build();
    let (_, server) = net.establish()?;
    let result = net.transfer(server, MB);
    assert!(
        matches!(result, Err(SimError::Livelock { .. })),
        "{result:?}"
    );
    Ok(())
}

#[test]
fn neighbours_share_the_links_and_are_counted_apart() -> Outcome {
    for ipv6 in [false, true] {
        let path = Path::new(8.0, ms(20)).nat(ms(60_000));
        let mut net = Network::builder()
            .ipv6(ipv6)
            .path(path)
            .neighbours(2)
            .build();
        let mut readers = Vec::new();
        for client in 0..3 {
            let (reader, writer) = net.connect_from(client, net.server_address(), config())?;
            net.send(writer, MB);
            readers.push(reader);
        }
        net.watch(readers[2]);
        let is_done = |net: &mut Network| readers.iter().all(|&r| net.status(r).received == MB);
        net.run_until(ms(60_000), is_done)?;

        assert!(
            net.now() > ms(3000),
            "3 MB crossed 8 Mbit/s in {:?}",
            net.now()
        );
        let traffic = [0, 1, 2].map(|client| net.traffic_of(client, A, Side::Client));
        assert!(
            traffic
                .iter()
                .all(|each| (MB..2 * MB).contains(&each.payload_delivered))
        );
        let refused: u64 = traffic.iter().map(|each| each.packets_refused).sum();
        assert_eq!(refused, traffic[0].link.refused());
        assert_eq!(
            [net.next_changed(), net.next_changed()],
            [Some(readers[2]), None]
        );
    }
    Ok(())
}
