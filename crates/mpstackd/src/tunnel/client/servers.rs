//! What is known of each server, and so which one new flows use.

use std::time::Duration;

use tokio::time::Instant;

use crate::{net::Destination, tunnel::greeting::Offer};

/// How long after the start or a new flow the tunnel counts as busy. Readiness costs traffic, so it
/// is kept up only that long.
const BUSY_FOR: Duration = Duration::from_secs(120);

#[derive(Clone, PartialEq)]
pub enum Health {
    Unknown,
    Up,
    /// Attempts fail at once, so one more costs a flow little.
    Failing(String),
    /// Nothing comes back, so an attempt would cost a flow its whole timeout.
    Silent(String),
}

#[derive(Clone, PartialEq)]
pub struct Report {
    pub server: Destination,
    pub health: Health,
    /// The latest, if it has ever made one.
    pub offer: Option<Offer>,
    /// Counts new sentinels. After each, the server may have restarted and lost its state.
    pub contacts: u64,
}

pub struct Servers {
    /// In order of preference.
    pub reports: Vec<Report>,
    pub(super) used_at: Instant,
}

impl Health {
    /// Why the server is down, if it is.
    pub fn cause(&self) -> Option<&str> {
        match self {
            Self::Unknown | Self::Up => None,
            Self::Failing(cause) | Self::Silent(cause) => Some(cause),
        }
    }
}

impl Servers {
    pub(super) fn new(servers: &[Destination]) -> Self {
        let unknown = |server: &Destination| Report {
            server: server.clone(),
            health: Health::Unknown,
            offer: None,
            contacts: 0,
        };
        Self {
            reports: servers.iter().map(unknown).collect(),
            used_at: Instant::now(),
        }
    }

    /// The server for new flows: the first that is not down.
    pub fn active(&self) -> Option<&Report> {
        self.active_index().map(|index| &self.reports[index])
    }

    pub(super) fn active_index(&self) -> Option<usize> {
        let mut reports = self.reports.iter();
        reports.position(|report| report.health.cause().is_none())
    }

    pub(super) fn is_busy(&self, index: usize) -> bool {
        self.active_index() == Some(index) && self.used_at.elapsed() < BUSY_FOR
    }
}
