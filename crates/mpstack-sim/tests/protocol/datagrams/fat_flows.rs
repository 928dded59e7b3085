//! Flows that need more than one link.

use super::*;
use crate::support::flows::{Echo, Strict};

#[test]
fn a_video_that_outgrows_each_uplink_arrives_whole_and_in_order() -> Outcome {
    let three = [20, 35, 60].map(|rtt| link(20.0, 5.5, rtt, 300)).to_vec();
    for (paths, slowest) in [(home(), 50), (three, 60)] {
        let video = measure(&mut tunnel(paths)?, Echo::video(), 15)?;
        assert!(video.lost < 0.5 && video.reordered < 1.0, "{video:?}");
        assert!(video.p99 < ms(slowest + 40), "{video:?}");
    }
    Ok(())
}

#[test]
fn a_flow_that_fits_stays_on_the_fastest_link_and_survives_its_cut() -> Outcome {
    let mut net = tunnel(home())?;
    let video = measure(&mut net, Echo::new(1200, 300), 5)?;
    let slow = &net.datagram_stats(Side::Client).paths[B];
    assert!(video.p99 < ms(30) && slow.packets_sent < 30, "{slow:?}");

    net.after(secs(2), |net| net.cut(A));
    let video = measure(&mut net, Echo::new(1200, 300), 5)?;
    assert!(video.lost < 0.5 && video.reordered < 1.0, "{video:?}");
    assert!(video.longest_gap < ms(200), "{video:?}");
    Ok(())
}

#[test]
fn a_flow_that_never_yields_is_dropped_when_stale_and_delays_no_other() -> Outcome {
    let mut net = tunnel(home())?;
    let (mut flood, mut video) = (Echo::new(1200, 4000), Echo::new(1200, 300));
    flows::run(&mut net, &mut [&mut flood, &mut video], secs(6))?;
    let [flood, video] = [flood, video].map(|echo| echo.quality(secs(4), net.now()));
    assert!(flood.lost > 50.0 && flood.p99 < ms(350), "{flood:?}");
    assert!(video.lost == 0.0 && video.p99 < ms(90), "{video:?}");
    Ok(())
}

/// Mbit/s over ten seconds from the start.
fn strict_rate(net: &mut Network, from: Side) -> Result<f64, SimError> {
    let mut quic = Strict::new(from);
    flows::run(net, &mut [&mut quic], secs(10))?;
    let stats = net.datagram_stats(from);
    println!("{} dropped, {} resent", stats.dropped, stats.resent);
    Ok(mbit(quic.delivered, 10))
}

#[test]
fn a_strict_sender_gets_the_sum_of_the_links() -> Outcome {
    let wifi_lte = vec![
        lossy(link(25.0, 25.0, 15, 50), 0.01),
        link(20.0, 20.0, 50, 100),
    ];
    let cases = [
        (home(), Side::Server, 70.0),
        (home(), Side::Client, 16.0),
        (vec![link(50.0, 50.0, 20, 50); 2], Side::Server, 100.0),
        (wifi_lte, Side::Server, 45.0),
    ];
    for (paths, from, capacity) in cases {
        let rate = strict_rate(&mut tunnel(paths)?, from)?;
        println!("{rate:.1} of {capacity} Mbit/s");
        assert!(rate > 0.78 * capacity, "{rate} of {capacity}");
    }
    Ok(())
}

#[test]
fn a_strict_sender_is_never_worse_off_than_on_the_best_link() -> Outcome {
    let even = |mbit, rtt, queue| link(mbit, mbit, rtt, queue);
    let jittery = |by| even(40.0, 20, 50).links(|link| link.jitter(ms(by)));
    let policed = even(100.0, 40, 50).links(|link| link.policer(10.0, 300_000));
    let cases = [
        ([even(8.0, 20, 50), even(40.0, 60, 600)], 40.0),
        ([even(25.0, 15, 50), even(4.0, 70, 200)], 25.0),
        ([even(50.0, 10, 50), even(50.0, 100, 100)], 50.0),
        ([jittery(25), even(40.0, 40, 100)], 40.0),
        ([jittery(50), even(40.0, 40, 100)], 40.0),
        ([policed, even(20.0, 30, 100)], 20.0),
        ([lossy(even(20.0, 10, 50), 0.1), even(20.0, 40, 100)], 20.0),
    ];
    for (paths, best) in cases {
        let rate = strict_rate(&mut tunnel(paths.to_vec())?, Side::Server)?;
        println!("{rate:.1} against {best} Mbit/s");
        // Alone, 1,452 of a link's 1,480 bytes are the sender's.
        assert!(rate > 0.95 * 0.98 * best, "{rate} against {best}");
    }
    Ok(())
}

#[test]
fn a_satellite_beside_a_slow_line_does_not_delay_everything() -> Outcome {
    let paths = || vec![link(5.0, 5.0, 30, 100), link(30.0, 30.0, 600, 600)];
    let mut net = tunnel(paths())?;
    // Headers take 8% of the one link that is left.
    assert!(strict_rate(&mut net, Side::Server)? > 0.87 * 5.0);

    let mut net = tunnel(paths())?;
    net.cut(A);
    assert!(measure(&mut net, Echo::call(), 5)?.lost == 0.0);
    assert!(strict_rate(&mut net, Side::Server)? > 1.0);
    Ok(())
}

#[test]
fn each_fat_flow_gets_about_the_share_of_a_download() -> Outcome {
    for (fat, downloads) in [(1, 1), (2, 1), (1, 3)] {
        let mut net = tunnel(home())?;
        let readers = transfers(&mut net, Side::Server, downloads)?;
        let mut senders: Vec<_> = (0..fat).map(|_| Strict::new(Side::Server)).collect();
        let mut programs: Vec<_> = senders.iter_mut().map(|s| s as _).collect();
        flows::run(&mut net, &mut programs, secs(8))?;
        let quic = senders.iter().map(|s| s.delivered).sum::<u64>() as f64 / f64::from(fat);
        let ratio = quic / (read_by(&net, &readers) as f64 / downloads as f64);
        println!("{fat} beside {downloads}: {ratio:.2}");
        assert!((35.0 / 65.0..65.0 / 35.0).contains(&ratio), "{ratio}");
    }
    Ok(())
}
