//! What a caller enters in a comparison or a sweep.

use mpstack_core::{CongestionControl, ControllerFactory};
use mpstack_sched::SchedulerFactory;

use super::Setup;
use crate::scenario::{Scenario, Workload};

/// A scheduler and congestion control under a name, for a comparison or a sweep.
#[derive(Clone, Debug)]
#[must_use]
pub struct Entrant {
    pub(crate) name: String,
    pub(crate) scheduler: SchedulerFactory,
    algorithm: Option<CongestionControl>,
    controller: Option<ControllerFactory>,
}

impl Entrant {
    /// The default scheduler, with the scenario's congestion control.
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            scheduler: SchedulerFactory::default(),
            algorithm: None,
            controller: None,
        }
    }

    /// A built-in scheduler, or your own.
    pub fn scheduler(mut self, scheduler: impl Into<SchedulerFactory>) -> Self {
        self.scheduler = scheduler.into();
        self
    }

    /// A built-in algorithm.
    pub fn congestion_control(mut self, algorithm: CongestionControl) -> Self {
        (self.algorithm, self.controller) = (Some(algorithm), None);
        self
    }

    /// Congestion control of your own.
    pub fn controller(mut self, factory: ControllerFactory) -> Self {
        self.controller = Some(factory);
        self
    }

    /// Runs `mpstack-lab reproduce` with `flags`. Beside each claim it prints what this entrant
    /// measures in the place of the paper's scheduler.
    ///
    /// ```no_run
    /// # use mpstack_sched::SchedulerKind;
    /// let mine = mpstack_lab::Entrant::new("mine").scheduler(SchedulerKind::Auto);
    /// mine.reproduce(["qaware", "--json"]).unwrap();
    /// ```
    pub fn reproduce<'a>(&self, flags: impl IntoIterator<Item = &'a str>) -> anyhow::Result<()> {
        crate::reproduce::run_beside(flags, self)
    }

    pub(crate) fn setup(&self, scenario: &Scenario, workload: &Workload) -> Setup {
        let mut setup = Setup::new(scenario, workload, self.scheduler.clone());
        if let Some(algorithm) = self.algorithm {
            setup.config = setup.config.congestion_control(algorithm);
        }
        if let Some(factory) = &self.controller {
            setup.config = setup.config.controller(factory.clone());
        }
        setup
    }
}
