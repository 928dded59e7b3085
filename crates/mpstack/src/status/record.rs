//! Joining what the host says of an uplink with what the connections have seen of it.

use std::io;
use std::net::IpAddr;

use mpstack_core::{AddressStats, Health};
use mpstack_tun::{Finding, LinkProblem, Uplink};

use super::{UplinkState, UplinkStatus};
use crate::worker::Carriage;

/// Each worker's statistics for each source, with its local queue.
type Stats = [(AddressStats, u32)];

/// When an uplink's sources differ, the first of these that any of them has is its state.
const TROUBLES: [(Health, UplinkState); 5] = [
    (Health::StripsMptcp, UplinkState::StripsMptcp),
    (Health::Refused, UplinkState::Refused),
    (Health::Unreachable, UplinkState::Unreachable),
    (Health::Silent, UplinkState::Silent),
    (Health::OverLimit, UplinkState::OverLimit),
];

/// What the host says of an uplink, and where to find what the connections know of it.
#[derive(Clone, Debug)]
pub(crate) struct UplinkRecord {
    pub link: Uplink,
    /// Why it has no sources although the link itself is fine.
    pub obstacle: Option<Obstacle>,
    pub sources: Vec<SourceRecord>,
    /// Payload sent and received from sources that it had before.
    pub earlier: (u64, u64),
}

/// One of the stack's own addresses.
#[derive(Clone, Debug)]
pub(crate) struct SourceRecord {
    pub ip: IpAddr,
    pub carriage: Carriage,
    obstacle: Option<Obstacle>,
    /// The payload that it had received when the obstacle appeared, if it was working then.
    received_before: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Obstacle {
    cause: String,
    fix: Option<String>,
}

impl From<&Finding> for Obstacle {
    fn from(finding: &Finding) -> Self {
        Self {
            cause: finding.detail.clone(),
            fix: finding.fix.clone(),
        }
    }
}

impl From<&io::Error> for Obstacle {
    fn from(error: &io::Error) -> Self {
        Self {
            cause: error.to_string(),
            fix: None,
        }
    }
}

impl SourceRecord {
    pub(crate) fn new(ip: IpAddr) -> Self {
        Self {
            ip,
            carriage: Carriage::Native,
            obstacle: None,
            received_before: None,
        }
    }

    pub(crate) fn obstructed_by(mut self, obstacle: Option<Obstacle>, all: &Stats) -> Self {
        if self.obstacle.is_none() {
            self.received_before = self.received_while_up(all);
        }
        Self { obstacle, ..self }
    }

    fn stats<'a>(&self, all: &'a Stats) -> impl Iterator<Item = &'a AddressStats> {
        let all = all.iter().map(|(stats, _)| stats);
        all.filter(|stats| stats.ip == self.ip)
    }

    fn received_while_up(&self, all: &Stats) -> Option<u64> {
        let is_up = self.stats(all).any(|stats| stats.health == Health::Up);
        is_up.then(|| self.stats(all).map(|stats| stats.bytes_received).sum())
    }

    /// The obstacle, unless data has arrived in spite of it or no peer has this family. It is only
    /// a prediction, made by following the firewall's rules for a typical packet.
    fn standing_obstacle(&self, all: &Stats) -> Option<&Obstacle> {
        let is_needless = self.stats(all).any(|s| s.health == Health::WrongFamily);
        let is_overruled = self.received_while_up(all) > self.received_before;
        self.obstacle
            .as_ref()
            .filter(|_| !is_needless && !is_overruled)
    }
}

impl UplinkRecord {
    fn stats<'a>(&self, all: &'a Stats) -> impl Iterator<Item = &'a AddressStats> {
        self.sources.iter().flat_map(|source| source.stats(all))
    }

    fn state(&self, all: &Stats) -> (UplinkState, Option<&Obstacle>) {
        // A trial that fails says nothing new.
        let settled = || {
            self.sources
                .iter()
                .filter(|it| it.carriage != Carriage::TwinOnTrial)
        };
        let any = |health| {
            settled()
                .flat_map(|it| it.stats(all))
                .any(|it| it.health == health)
        };
        let clear = self
            .sources
            .iter()
            .filter(|s| s.standing_obstacle(all).is_none());
        let up: Vec<_> = clear
            .flat_map(|source| source.stats(all))
            .filter(|stats| stats.health == Health::Up)
            .collect();
        let is_carrying = up.iter().any(|stats| stats.subflows > 0);
        // While connections exist, the health of a source without a subflow is out of date.
        let is_idle = all.iter().all(|(stats, _)| stats.subflows == 0);
        let blocked = self.sources.iter().find_map(|s| s.standing_obstacle(all));
        let obstacle = self.obstacle.as_ref().or(blocked);
        let state = match self.link.problem {
            None | Some(LinkProblem::NoRoute) if is_carrying => UplinkState::Up,
            Some(LinkProblem::Absent) => UplinkState::Absent,
            Some(LinkProblem::Down) => UplinkState::Down,
            Some(LinkProblem::NoAddress) => UplinkState::NoAddress,
            Some(LinkProblem::NoRoute) => UplinkState::NoRoute,
            None if is_idle && !up.is_empty() => UplinkState::Up,
            None if obstacle.is_some() => return (UplinkState::Blocked, obstacle),
            None => match TROUBLES.into_iter().find(|&(health, _)| any(health)) {
                Some((_, state)) => state,
                None if any(Health::WrongFamily) && up.is_empty() && !self.has_untried(all) => {
                    UplinkState::WrongFamily
                }
                None => UplinkState::Up,
            },
        };
        (state, None)
    }

    fn has_untried(&self, all: &Stats) -> bool {
        let is_untried = |s: &SourceRecord| s.stats(all).all(|s| s.health == Health::Unknown);
        self.sources.iter().any(is_untried)
    }

    pub(crate) fn status(&self, all: &Stats) -> UplinkStatus {
        let stats = || self.stats(all);
        let queues = all
            .iter()
            .filter(|(stats, _)| self.sources.iter().any(|s| s.ip == stats.ip));
        let (state, obstacle) = self.state(all);
        let mut status = UplinkStatus {
            name: self.link.name.clone(),
            state,
            cause: None,
            fix: None,
            backup: self.link.backup,
            has_fallen_back: self.sources.iter().any(|it| it.carriage == Carriage::Twin),
            addresses: self.link.addresses.clone(),
            rtt: stats().filter_map(|stats| stats.rtt).min(),
            bytes_sent: self.earlier.0 + stats().map(|stats| stats.bytes_sent).sum::<u64>(),
            bytes_received: self.earlier.1 + stats().map(|stats| stats.bytes_received).sum::<u64>(),
            subflows: stats().map(|stats| stats.subflows).sum(),
            local_queue: queues.map(|&(_, packets)| packets).max().unwrap_or(0),
        };
        match obstacle.cloned() {
            Some(Obstacle { cause, fix }) => (status.cause, status.fix) = (Some(cause), fix),
            None => status.set_state(state),
        }
        status
    }
}

pub(crate) fn report(records: &[UplinkRecord], all: &Stats) -> Vec<UplinkStatus> {
    let mut uplinks: Vec<_> = records.iter().map(|record| record.status(all)).collect();
    let is_up = |uplink: &UplinkStatus| uplink.state == UplinkState::Up;
    if uplinks.iter().any(|uplink| is_up(uplink) && !uplink.backup) {
        for uplink in uplinks.iter_mut().filter(|u| is_up(u) && u.backup) {
            uplink.set_state(UplinkState::Backup);
        }
    }
    uplinks
}
