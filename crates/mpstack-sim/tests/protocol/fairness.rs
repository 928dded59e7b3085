//! Coupled congestion control at a shared bottleneck (RFC 6356 section 1, "do no harm").

use mpstack_core::CongestionControl;
use mpstack_sim::{LinkConfig, Network, Path, SimError};

use crate::support::*;

const RIVALS: usize = 3;

/// What two subflows get together, over what one of the Reno flows beside them gets.
fn share_against_reno(cc: CongestionControl) -> Result<f64, SimError> {
    let (mut ours, mut theirs) = (0, 0);
    for seed in 0..2 {
        // Jitter keeps the flows from locking phase with the drop-tail queue.
        let path = Path::new(1000.0, ms(40)).links(|link| link.jitter(ms(1)));
        let mut net = Network::builder()
            .seed(seed)
            .paths([path.clone(), path])
            .bottleneck(LinkConfig::new(12.0).queue(ms(40)))
            .config(config().congestion_control(cc))
            .build();
        let reno = config()
            .congestion_control(CongestionControl::Reno)
            .multipath(false);
        let mut readers = vec![net.establish()?.0];
        for _ in 0..RIVALS {
            readers.push(net.connect_with(reno.clone(), reno.clone())?.0);
        }
        readers
            .iter()
            .for_each(|reader| net.send(reader.peer(), ENDLESS));
        net.run_for(secs(60))?;
        ours += net.status(readers[0]).received;
        theirs += readers[1..]
            .iter()
            .map(|&reader| net.status(reader).received)
            .sum::<u64>();
    }
    let share = ours as f64 / (theirs as f64 / RIVALS as f64);
    println!("two {cc} subflows take {share:.2} times a Reno flow's share");
    Ok(share)
}

#[test]
fn coupled_subflows_take_about_one_flows_share() -> Outcome {
    for cc in [CongestionControl::Lia, CongestionControl::Olia] {
        assert!((0.6..=1.25).contains(&share_against_reno(cc)?));
    }
    Ok(())
}

#[test]
fn uncoupled_subflows_take_about_two() -> Outcome {
    assert!(share_against_reno(CongestionControl::Reno)? > 1.6);
    Ok(())
}
