//! Congestion control of your own, compared with the built-in ones in the lab.
//!
//!     cargo run -p mpstack-examples --example custom_controller
//!
//! The same factory works on a live stack, through `mpstack::Options::controller`.

use std::time::Duration;

use anyhow::{Result, ensure};
use mpstack::sched::Instant;
use mpstack::{AckReport, CongestionControl, CongestionController, ControllerFactory};
use mpstack_lab::{Entrant, Scenario};

/// Grows while the queue is shorter than its target and shrinks otherwise, after LEDBAT (RFC 6817).
struct Polite;

const TARGET: Duration = Duration::from_millis(15);

impl CongestionController for Polite {
    fn on_ack(&mut self, window: &mut u64, ack: &AckReport) {
        let queue = ack.rtt.unwrap_or(ack.srtt).saturating_sub(ack.min_rtt);
        let off_target = (1.0 - queue.div_duration_f64(TARGET)).max(-1.0);
        if ack.may_grow || off_target < 0.0 {
            *window = window.saturating_add_signed((off_target * ack.acked as f64 / 4.0) as i64);
        }
    }

    fn on_loss(&mut self, window: &mut u64, _now: Instant) {
        *window -= *window / 4;
    }
}

fn main() -> Result<()> {
    let entrants = [
        Entrant::new("polite").controller(ControllerFactory::new(|| Box::new(Polite))),
        Entrant::new("lowq").congestion_control(CongestionControl::LowQueue),
        Entrant::new("cubic").congestion_control(CongestionControl::Cubic),
    ];
    // A built-in scenario, or a file.
    let scenario = Scenario::load("dsl-bloated-lte")?;
    let mut differs = false;
    for comparison in mpstack_lab::compare(&scenario, &entrants)? {
        println!("{}\n{}", comparison.title(), comparison.table());
        let [polite, lowq] = [0, 1].map(|at| comparison.contenders[at].runs[0].goodput_mbit);
        ensure!(polite > 0.5 * lowq, "it is too polite");
        differs |= polite != lowq;
    }
    ensure!(differs, "the controller had no effect");
    mpstack_lab::run_sweep(["--sets", "5", "--worst", "0"], &entrants[..1])
}
