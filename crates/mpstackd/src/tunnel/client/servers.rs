//! What is known of each server, and so which one new flows use.

use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use tokio::time::Instant;

use crate::{net::Destination, tunnel::offer::Offer};

/// How long after the start or a new flow the tunnel counts as busy. Readiness costs traffic, so it
/// is kept up only that long.
const BUSY_FOR: Duration = Duration::from_secs(120);

/// Stands for one `--server`, however a reload reorders them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ServerId(pub(super) u64);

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
    pub id: ServerId,
    pub server: Destination,
    /// The load balancer behind which it was found.
    pub behind: Option<Destination>,
    /// Where it last answered, and in the other family if it has an address there.
    pub addresses: Vec<IpAddr>,
    pub health: Health,
    /// The latest, if it has ever made one.
    pub offer: Option<Offer>,
    /// Counts new control channels. After each, the server may have restarted and lost its state.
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

impl Report {
    pub(super) fn new(id: ServerId, server: Destination) -> Self {
        Self {
            id,
            server,
            behind: None,
            addresses: Vec::new(),
            health: Health::Unknown,
            offer: None,
            contacts: 0,
        }
    }

    /// If it is a load balancer: the server behind it that answered last.
    pub(super) fn member(&self) -> Option<SocketAddr> {
        let unshared = self.offer.as_ref()?.unshared;
        unshared.filter(|&own| self.behind.is_none() && self.server.literal() != Some(own))
    }

    pub fn is_down(&self) -> bool {
        self.health.cause().is_some()
    }
}

impl Servers {
    pub(super) fn new() -> Self {
        Self {
            reports: Vec::new(),
            used_at: Instant::now(),
        }
    }

    /// The server for new flows: the first that is not down.
    pub fn active(&self) -> Option<&Report> {
        self.reports.iter().find(|report| !report.is_down())
    }

    /// The server's report, if it is the active one and has answered.
    pub fn serving(&self, id: ServerId) -> Option<&Report> {
        self.active()
            .filter(|it| it.id == id && it.health == Health::Up)
    }

    /// Whether datagram sessions and published ports belong there. They outlast a connection, so in
    /// place of a load balancer each server behind it has them.
    pub fn is_host(&self, id: ServerId) -> bool {
        (self.active().zip(self.get(id))).is_some_and(|(active, it)| match active.member() {
            Some(_) => it.behind.as_ref() == Some(&active.server),
            None => active.id == id,
        })
    }

    /// The server's report, if it [is such a host](Self::is_host) and has answered.
    pub fn hosting(&self, id: ServerId) -> Option<&Report> {
        (self.get(id)).filter(|it| it.health == Health::Up && self.is_host(id))
    }

    /// `None` once a reload has removed it.
    pub fn get(&self, id: ServerId) -> Option<&Report> {
        self.reports.iter().find(|report| report.id == id)
    }

    pub(super) fn get_mut(&mut self, id: ServerId) -> Option<&mut Report> {
        self.reports.iter_mut().find(|report| report.id == id)
    }

    pub(super) fn health(&self, id: ServerId) -> Health {
        self.get(id)
            .map_or(Health::Unknown, |report| report.health.clone())
    }

    pub(super) fn is_busy(&self, id: ServerId) -> bool {
        self.active().is_some_and(|it| it.id == id) && self.used_at.elapsed() < BUSY_FOR
    }
}
