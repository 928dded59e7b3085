//! Schedulers and congestion controllers that the application supplies.

use mpstack_core::{
    AckReport, CongestionController, ConnectionConfig, ControllerFactory, Group, Instant,
    StreamError,
};
use mpstack_sched::{Backlog, Scheduler, SchedulerFactory, View};
use mpstack_sim::{Network, Path};

use crate::support::*;

struct Fixed(u64);

impl CongestionController for Fixed {
    fn on_ack(&mut self, window: &mut u64, _: &AckReport) {
        *window = self.0;
    }

    fn on_loss(&mut self, _: &mut u64, _: Instant) {}
}

struct Broken;

impl CongestionController for Broken {
    fn on_ack(&mut self, _: &mut u64, _: &AckReport) {
        panic!("as the test intends")
    }

    fn on_loss(&mut self, _: &mut u64, _: Instant) {}
}

impl Scheduler for Broken {
    fn name(&self) -> &str {
        "broken"
    }

    fn schedule(&mut self, _: &View<'_>, _: &mut Backlog) {
        panic!("as the test intends")
    }
}

#[test]
fn controller_sets_the_window_within_safe_bounds() -> Outcome {
    for (window, mbit) in [(0, 0.1..0.3), (50_000, 3.5..4.1), (u64::MAX, 1.0..10.0)] {
        let factory = ControllerFactory::new(move || Box::new(Fixed(window)));
        let mut net = (Network::builder().path(Path::new(10.0, ms(100))))
            .config(config().controller(factory))
            .build();
        let (sender, reader) = net.establish()?;
        net.send(sender, ENDLESS);
        net.run_for(secs(1))?;
        let measured = mbit_over(&mut net, reader, secs(3))?;
        assert!(mbit.contains(&measured), "{window}: {measured:.2}");
    }
    Ok(())
}

#[test]
fn panic_takes_down_only_its_own_connection() -> Outcome {
    let group = Group::new();
    let broken: [ConnectionConfig; 4] = [
        config().scheduler(SchedulerFactory::new(|| Box::new(Broken))),
        config().controller(ControllerFactory::new(|| Box::new(Broken))),
        config().controller(ControllerFactory::new(|| panic!("as the test intends"))),
        (config().group(group.clone())).controller(ControllerFactory::new(|| Box::new(Broken))),
    ];
    for (index, broken) in broken.into_iter().enumerate() {
        let mut net = usual().build();
        let (victim, _) = net.connect_with(broken, config())?;
        net.run_for(ms(300))?;
        let shared = if index == 3 {
            group.clone()
        } else {
            Group::new()
        };
        let (bystander, _) = net.connect_with(config().group(shared), config())?;
        net.send(victim, MB);
        net.transfer(bystander, MB)?;
        assert_eq!(
            net.status(victim).error,
            Some(StreamError::Panicked),
            "{index}"
        );
        exchange(&mut net, bystander)?;
    }
    Ok(())
}
