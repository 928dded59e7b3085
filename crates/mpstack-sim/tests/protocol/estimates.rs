//! What a sender is told of its bandwidth and of the time that data will take.

use std::time::Duration;

use mpstack_sim::{Network, Path, SimError, Socket};

use crate::support::*;

/// The part of a full frame on the link that is payload.
const PAYLOAD_SHARE: f64 = 1424.0 / 1514.0;

/// Sends 30 frames a second, which make `mbit` Mbit/s, and asks for the bandwidth each time.
fn film(net: &mut Network, sender: Socket, mbit: f64, time: Duration) -> Outcome {
    for _ in 0..time.as_millis() / 33 {
        net.send(sender, (mbit * 1e6 / 8.0 / 30.0) as u64);
        net.stream(sender).unwrap().bandwidth();
        net.run_for(ms(33))?;
    }
    Ok(())
}

/// The estimate over the truth.
fn accuracy(net: &mut Network, sender: Socket, mbit: f64) -> f64 {
    let estimate = net.stream(sender).unwrap().bandwidth().unwrap_or(0);
    estimate as f64 / (mbit * 1e6 * PAYLOAD_SHARE)
}

#[test]
fn bandwidth_is_known_within_15_percent_and_follows_a_fall_within_a_second() -> Outcome {
    let mut misses = Vec::new();
    let links: [&[(f64, u64)]; 6] = [
        &[(2.0, 40)],
        &[(30.0, 10), (8.0, 150)],
        &[(4.0, 20)],
        &[(10.0, 80)],
        &[(6.0, 16), (6.0, 50)],
        &[(20.0, 20), (5.0, 60)],
    ];
    for (links, load) in links
        .into_iter()
        .flat_map(|l| [0.1, 0.25, 0.6, 1.5].map(|load| (l, load)))
    {
        let paths = links.iter().map(|&(mbit, rtt)| Path::new(mbit, ms(rtt)));
        let mut net = Network::builder().paths(paths).build();
        let (sender, _) = net.establish()?;
        let total: f64 = links.iter().map(|(mbit, _)| mbit).sum();
        film(&mut net, sender, load * total, secs(4))?;
        let steady = accuracy(&mut net, sender, total);
        for (path, (mbit, _)) in links.iter().enumerate() {
            net.change_links(path, |link| link.rate(mbit / 2.0));
        }
        film(&mut net, sender, load * total, secs(1))?;
        let fallen = accuracy(&mut net, sender, total / 2.0);
        let case = format!("{links:?} at load {load}: {steady:.2}, then {fallen:.2}");
        println!("{case}");
        if (steady - 1.0).abs() > 0.15 || (fallen - 1.0).abs() > 0.15 {
            misses.push(case);
        }
    }
    assert!(misses.is_empty(), "{misses:#?}");
    Ok(())
}

#[test]
fn predicted_delivery_time_is_near_the_true_one() -> Result<(), SimError> {
    let paths = [Path::new(10.0, ms(20)), Path::new(5.0, ms(60))];
    let mut net = Network::builder().paths(paths).build();
    let (sender, _) = net.establish()?;
    net.transfer(sender, 3 * MB)?;
    for size in [1000, 30_000, 300_000] {
        net.run_for(ms(200))?;
        let predicted = net.stream(sender).unwrap().delivery_time(size).unwrap();
        let ratio = predicted.div_duration_f64(net.transfer(sender, size)?);
        assert!((0.8..1.2).contains(&ratio), "{size} bytes: {ratio:.2}");
    }
    [A, B].into_iter().for_each(|path| net.cut(path));
    film(&mut net, sender, 4.0, secs(3))?;
    let mut stream = net.stream(sender).unwrap();
    assert_eq!(
        (stream.delivery_time(1), stream.bandwidth()),
        (None, Some(0))
    );
    Ok(())
}

#[test]
fn limit_on_unsent_bytes_holds_and_still_fills_the_links() -> Outcome {
    const LIMIT: u64 = 20_000;
    let config = config().unsent_limit(LIMIT as usize);
    let paths = [Path::new(10.0, ms(20)), Path::new(5.0, ms(60))];
    let mut net = Network::builder().paths(paths).config(config).build();
    let (sender, reader) = net.establish()?;
    net.send(sender, ENDLESS);
    for _ in 0..200 {
        net.run_for(ms(10))?;
        assert!(net.stream(sender).unwrap().unsent() <= LIMIT);
    }
    let mbit = mbit_over(&mut net, reader, secs(2))?;
    assert!(mbit > 12.0, "{mbit:.1}");
    Ok(())
}
