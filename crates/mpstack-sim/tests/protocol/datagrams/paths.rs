//! Finding out what a path carries.

use mpstack_core::datagram::{MAX_DATAGRAM, PathState};

use super::*;
use crate::support::flows::Echo;

fn states(net: &Network) -> Vec<PathState> {
    let paths = net.datagram_stats(Side::Client).paths;
    paths.iter().map(|path| path.state).collect()
}

#[test]
fn a_link_that_blocks_udp_is_named_and_used_once_it_passes() -> Outcome {
    let mut net = Network::builder().paths(home()).build();
    net.block_udp(A, true);
    net.open_datagrams(&config(), &config(), None);
    net.run_for(secs(2))?;
    assert_eq!(states(&net), [PathState::Silent, PathState::Up]);
    assert_eq!(measure(&mut net, Echo::call(), 2)?.lost, 0.0);

    net.block_udp(A, false);
    net.run_for(secs(3))?;
    assert_eq!(states(&net), [PathState::Up; 2]);
    assert!(measure(&mut net, Echo::call(), 2)?.p99 < ms(25));
    Ok(())
}

#[test]
fn the_server_can_reach_a_client_that_has_long_been_idle() -> Outcome {
    let mut net = tunnel(home())?;
    let sent = |net: &Network| net.datagram_stats(Side::Client).paths[A].bytes_sent;
    let before = sent(&net);
    net.run_for(secs(4500))?;
    let idle = sent(&net) - before;
    assert!(idle < 4500 * 5, "{idle} bytes of keepalives");
    net.send_datagram(Side::Server, 7, "ring".into());
    net.run_for(ms(15))?;
    assert_eq!(net.recv_datagram(Side::Client), Some((7, "ring".into())));
    Ok(())
}

#[test]
fn the_server_notices_a_link_that_is_gone_and_stops_sending_there() -> Outcome {
    let mut net = tunnel(home())?;
    net.set_interface_up(A, false);
    net.run_for(secs(35))?;
    let before = net.datagram_stats(Side::Server).paths.remove(A);
    assert_eq!(before.state, PathState::Silent);
    assert_eq!(measure(&mut net, Echo::call(), 5)?.lost, 0.0);
    let after = net.datagram_stats(Side::Server).paths.remove(A);
    assert_eq!(after.bytes_sent, before.bytes_sent);
    Ok(())
}

#[test]
fn every_size_passes_while_the_mtu_shrinks_without_icmp() -> Outcome {
    let mut net = tunnel(home())?;
    for mtu in [1500, 1400, 1280, 1000, 576] {
        (0..2).for_each(|path| net.set_path_mtu(path, mtu, false));
        measure(&mut net, Echo::new(3000, 50), 4)?;
        for size in [4, 1100, 1416, 1417, 1472, 3000, MAX_DATAGRAM] {
            assert_eq!(
                measure(&mut net, Echo::new(size, 1), 1)?.lost,
                0.0,
                "{size}"
            );
        }
        for side in Side::BOTH {
            let found = net.datagram_stats(side).paths[A].mtu + 28;
            assert!((mtu - 8..=mtu).contains(&found), "{found} of {mtu}");
        }
    }
    Ok(())
}
