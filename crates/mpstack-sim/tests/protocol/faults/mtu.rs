//! Paths whose MTUs shrink or differ.

use mpstack_sim::{Network, Path, Side, SimError};

use crate::support::*;

/// Of the data segments that a path brings `side` in the next second, the share that fill less than
/// half of `mtu`, and the largest packet.
fn runts_and_largest(net: &mut Network, path: usize, side: Side, mtu: usize) -> (f64, usize) {
    let capture = Capture::start(net);
    net.run_for(secs(1)).unwrap();
    let mut segments = capture.to(side, Some(path));
    segments.retain(|segment| !segment.payload.is_empty());
    assert!(
        segments.len() > 300,
        "only {} segments\n{}",
        segments.len(),
        net.describe()
    );
    let sizes: Vec<_> = segments
        .iter()
        .map(|segment| segment.to_bytes().len())
        .collect();
    let runts = sizes.iter().filter(|&&size| size < mtu / 2).count();
    (
        runts as f64 / sizes.len() as f64,
        sizes.into_iter().max().unwrap(),
    )
}

fn shrinking_mtu_is_survived(icmp: bool) -> Outcome {
    for (ipv6, paths, sender) in [
        (false, 2, Side::Server),
        (true, 2, Side::Client),
        (false, 1, Side::Client),
        (true, 1, Side::Server),
    ] {
        let slow = usual_paths().map(|path| path.links(|link| link.rate(15.0)));
        let mut net = Network::builder()
            .ipv6(ipv6)
            .paths(slow.into_iter().take(paths))
            .build();
        let (client, _) = net.establish()?;
        let sender = client.at(sender);
        net.send(sender, ENDLESS);
        net.run_for(ms(500))?;
        net.set_path_mtu(A, 1300, icmp);
        let gap = longest_gap(&mut net, sender.peer(), secs(4))?;
        assert!(
            gap < ms(if icmp || paths > 1 { 400 } else { 2500 }),
            "stalled for {gap:?}"
        );

        let (runts, largest) = runts_and_largest(&mut net, A, sender.side().other(), 1300);
        assert!(runts < 0.02, "{runts} of the segments are runts");
        assert!(
            largest >= if icmp { 1280 } else { 1000 },
            "packets shrank to {largest}"
        );
    }
    Ok(())
}

#[test]
fn mtu_shrinks_with_icmp() -> Outcome {
    shrinking_mtu_is_survived(true)
}

#[test]
fn mtu_shrinks_without_icmp() -> Outcome {
    shrinking_mtu_is_survived(false)
}

#[test]
fn silent_mtu_is_found_once_even_on_a_long_path_and_later_forgotten() -> Outcome {
    let mut net = Network::builder().path(Path::new(20.0, ms(700))).build();
    net.set_path_mtu(A, 1300, false);
    let upload = |net: &mut Network| {
        let (client, _) = net.establish()?;
        exchange(net, client)?;
        let took = net.transfer(client, 10_000)?;
        Ok::<_, SimError>((took, net.stats(client).unwrap().subflows[0].mss))
    };
    assert!(upload(&mut net)?.0 < secs(20));
    assert!(upload(&mut net)?.0 < ms(400));

    net.set_path_mtu(A, 1500, false);
    net.run_for(secs(700))?;
    assert!(upload(&mut net)?.1 > 1400);
    Ok(())
}

#[test]
fn paths_with_different_mtus_each_get_full_segments() -> Outcome {
    for sender in Side::BOTH {
        let [a, b] = usual_paths();
        let mut net = Network::builder().paths([a, b.mtu(1000)]).build();
        let (client, _) = net.establish()?;
        net.send(client.at(sender), ENDLESS);
        net.run_for(ms(500))?;
        for (path, mtu) in [(A, 1500), (B, 1000)] {
            let (runts, largest) = runts_and_largest(&mut net, path, sender.other(), mtu);
            assert!(
                runts < 0.02 && (mtu - 20..=mtu).contains(&largest),
                "{runts} runts, largest {largest}"
            );
        }
    }
    Ok(())
}
