//! A scheduler of your own, compared with a built-in one in the simulator.
//!
//!     cargo run -p mpstack-examples --example custom_scheduler
//!
//! The same factory works on a live stack, through `mpstack::Options::scheduler`, and on the
//! lab's scenarios, sweep and papers, through `mpstack_lab::Entrant::scheduler`.

use std::time::Duration;

use mpstack_sim::sched::helpers::{nearest, retag};
use mpstack_sim::sched::{Backlog, Scheduler, SchedulerFactory, SchedulerKind, View};
use mpstack_sim::{ConnectionConfig, Network, Path, SimError};

/// Uses a far path only if the nearest cannot send the backlog within the far path's round trip.
struct Patient;

impl Scheduler for Patient {
    fn name(&self) -> &str {
        "patient"
    }

    fn schedule(&mut self, view: &View<'_>, backlog: &mut Backlog) {
        // Tags are only a plan, and cost nothing to make again.
        retag(view, backlog);
        let Some(nearest) = nearest(view) else {
            return;
        };
        backlog.tag(nearest.id, nearest.sendable());

        for far in view.paths.iter().filter(|path| path.id != nearest.id) {
            let rounds = far.srtt.div_duration_f64(nearest.srtt);
            let meanwhile = (rounds * nearest.cwnd as f64) as u64;
            if backlog.untagged() > meanwhile {
                backlog.tag(far.id, far.sendable());
            }
        }
    }
}

/// The mean time of twenty 60 kB responses, on a near path beside a far one.
fn evaluate(scheduler: SchedulerFactory) -> Result<Duration, SimError> {
    let mut network = Network::builder()
        .path(Path::new(50.0, Duration::from_millis(10)))
        .path(Path::new(50.0, Duration::from_millis(150)))
        .config(ConnectionConfig::default().scheduler(scheduler))
        .build();
    let (_client, server) = network.establish()?;
    let mut total = Duration::ZERO;
    for _ in 0..20 {
        total += network.transfer(server, 60_000)?;
        network.run_for(Duration::from_millis(300))?;
    }
    Ok(total / 20)
}

fn main() -> Result<(), SimError> {
    let patient = evaluate(SchedulerFactory::new(|| Box::new(Patient)))?;
    let round_robin = evaluate(SchedulerKind::RoundRobin.into())?;
    println!("patient     {patient:.1?}\nroundrobin  {round_robin:.1?}");
    assert!(patient < round_robin);
    Ok(())
}
