//! Congestion control of your own, compared with the built-in ones on the lab's scenarios.
//!
//!     cargo run -p mpstack-examples --example custom_controller
//!
//! The same factory works on a live stack, through `mpstack::Options::controller`.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use mpstack::sched::Instant;
use mpstack::{
    AckReport, CongestionControl, CongestionController, ControllerFactory, SchedulerKind,
};
use mpstack_lab::scenario::{Scenario, Workload};
use mpstack_lab::sim::Setup;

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
    for name in ["equal", "dsl-bloated-lte"] {
        let scenario = Scenario::built_in(name).context("no such scenario")?;
        let workloads = scenario.workloads();
        let bulk = workloads
            .iter()
            .find(|workload| matches!(workload, Workload::Bulk(_)));
        let setup = Setup::new(&scenario, bulk.context("no download")?, SchedulerKind::Auto);
        let goodput = |config| {
            Setup {
                config,
                ..setup.clone()
            }
            .run()
            .map(|run| run.goodput_mbit)
        };

        let config = || setup.config.clone();
        let polite = goodput(config().controller(ControllerFactory::new(|| Box::new(Polite))))?;
        println!("{name}\n  polite {polite:6.1} Mbit/s");
        for ours in [CongestionControl::LowQueue, CongestionControl::Cubic] {
            let mbit = goodput(config().congestion_control(ours))?;
            println!("  {ours:6} {mbit:6.1} Mbit/s");
            ensure!(polite > 0.7 * mbit);
        }
    }
    Ok(())
}
