//! Links on which bonding is known to disappoint, with default settings.

use mpstack_sim::{Network, Path, SimError};

use crate::support::*;

/// The rate of a download once `ramp` seconds have passed.
fn download_mbit(
    paths: &[Path],
    multipath: bool,
    ramp: u64,
    seconds: u64,
) -> Result<f64, SimError> {
    let config = config().multipath(multipath);
    let mut net = Network::builder()
        .paths(paths.to_vec())
        .config(config)
        .build();
    let (client, server) = net.establish()?;
    net.send(server, ENDLESS);
    net.run_for(secs(ramp))?;
    mbit_over(&mut net, client, secs(seconds))
}

#[test]
fn two_satellite_links_give_32_of_their_40_mbit() -> Outcome {
    // One run swings by 5% with the smallest change to the path, so this takes the mean of three.
    let mut mbit = 0.0;
    for rtt in [690, 700, 710] {
        let satellite = Path::new(20.0, ms(rtt)).nat(secs(60));
        mbit += download_mbit(&[satellite.clone(), satellite], true, 10, 30)? / 3.0;
    }
    println!("{mbit:.1} Mbit/s");
    assert!(mbit >= 32.0);
    Ok(())
}

#[test]
fn lossy_link_does_not_drag_down_a_jittery_fast_one() -> Outcome {
    let lossy = Path::new(70.0, ms(20)).links(|link| link.loss(0.01));
    let fast =
        Path::new(180.0, ms(60)).link_to(mpstack_sim::Side::Client, |link| link.jitter(ms(5)));
    let alone = |path: &Path| download_mbit(std::slice::from_ref(path), false, 2, 5);
    let better = alone(&lossy)?.max(alone(&fast)?);
    assert!(
        better > 150.0,
        "the better link alone gives only {better:.1} Mbit/s"
    );
    for paths in [[lossy.clone(), fast.clone()], [fast, lossy]] {
        let both = download_mbit(&paths, true, 2, 5)?;
        println!("{both:.1} Mbit/s together, {better:.1} on the better link alone");
        // Not only no worse: the lossy link must add half of its rate.
        assert!(both >= better + 35.0);
    }
    Ok(())
}
