//! What somebody on the way can do with a session's packets.

use std::{cell::RefCell, rc::Rc};

use super::*;
use crate::support::flows::Echo;

/// Where the source address and the UDP payload of an IPv4 packet are.
const SOURCE: usize = 12;
const PAYLOAD: usize = 28;

/// The packets that reach the server from now on.
fn tap(net: &mut Network) -> Rc<RefCell<Vec<Vec<u8>>>> {
    let packets = Rc::<RefCell<Vec<_>>>::default();
    let seen = packets.clone();
    net.on_delivery(move |delivery| {
        if delivery.to == Side::Server {
            seen.borrow_mut().push(delivery.packet.to_vec());
        }
    });
    packets
}

fn bytes_sent(net: &Network) -> u64 {
    let paths = net.datagram_stats(Side::Server).paths;
    paths.iter().map(|path| path.bytes_sent).sum()
}

#[test]
fn replayed_changed_and_shortened_packets_are_counted_and_never_answered() -> Outcome {
    let mut net = tunnel(home())?;
    let packets = tap(&mut net);
    // The keys change twice meanwhile.
    assert_eq!(measure(&mut net, Echo::new(200, 5), 300)?.lost, 0.0);
    net.run_for(secs(3))?;
    let (packets, before) = (packets.take(), bytes_sent(&net));
    let last = packets.iter().rfind(|packet| packet.len() > 200).unwrap();
    let epoch =
        |packet: &[u8]| u32::from_be_bytes(packet[PAYLOAD + 10..][..4].try_into().unwrap()) >> 22;
    assert_eq!((epoch(&packets[0]), epoch(last)), (0, 2));

    for packet in &packets {
        net.inject(Side::Server, packet);
    }
    for index in PAYLOAD..last.len() {
        let mut changed = last.clone();
        changed[index] ^= 1;
        net.inject(Side::Server, &changed);
    }
    let mut short = last.clone();
    short[24..26].copy_from_slice(&30u16.to_be_bytes());
    net.inject(Side::Server, &short);
    net.inject(Side::Client, last);
    net.run_for(ms(20))?;

    let counts = net.datagram_rejections(Side::Server);
    let expected = (packets.len() as u64, (last.len() - PAYLOAD) as u64, 1);
    assert_eq!((counts.replayed, counts.forged, counts.truncated), expected);
    assert_eq!(net.datagram_rejections(Side::Client).forged, 1);
    assert_eq!(net.recv_datagram(Side::Server), None);
    assert_eq!(bytes_sent(&net), before);
    Ok(())
}

#[test]
fn a_packet_from_a_false_address_sends_little_there() -> Outcome {
    // Two networks with one seed are the same, so the second can get a packet ahead of its time.
    let start = || tunnel(vec![link(30.0, 6.0, 20, 200)]);
    let (mut first, mut net) = (start()?, start()?);
    let packets = tap(&mut first);
    first.send_datagram(Side::Client, 0, "hello".into());
    first.run_for(ms(15))?;
    let mut stolen = packets.take().remove(0);
    stolen[SOURCE..SOURCE + 4].copy_from_slice(&[203, 0, 113, 9]);

    let (before, real) = (
        bytes_sent(&net),
        net.datagram_stats(Side::Server).paths[A].remote,
    );
    net.inject(Side::Server, &stolen);
    net.run_for(ms(1))?;
    let answer = bytes_sent(&net) - before;
    assert!((1..=3 * (stolen.len() - PAYLOAD) as u64).contains(&answer));

    (0..100).for_each(|_| net.send_datagram(Side::Server, 0, vec![0; 1000].into()));
    net.run_for(secs(1))?;
    assert_eq!(net.datagram_stats(Side::Server).paths[A].remote, real);
    assert_eq!(
        std::iter::from_fn(|| net.recv_datagram(Side::Client)).count(),
        100
    );
    Ok(())
}
