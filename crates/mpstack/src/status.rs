//! How each uplink is doing.

use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use mpstack_core::{AddressStats, Health};
use mpstack_tun::{LinkProblem, Uplink};

/// One uplink, over all connections.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct UplinkStatus {
    /// The interface's name.
    pub name: String,
    /// Whether it carries data, and if not, why.
    pub state: UplinkState,
    /// Why it is unused or carries nothing, in plain words. `None` if it is up.
    pub cause: Option<String>,
    /// What to do about that, where something can be done on this host.
    pub fix: Option<String>,
    /// Whether it is configured as a backup.
    pub backup: bool,
    /// The host's addresses on it.
    pub addresses: Vec<IpAddr>,
    /// Its latest smoothed round-trip time.
    pub rtt: Option<Duration>,
    /// Payload sent. It keeps counting across outages and new addresses.
    pub bytes_sent: u64,
    /// Payload received, counted likewise.
    pub bytes_received: u64,
    /// Its established subflows.
    pub subflows: usize,
    /// Packets in its qdisc and driver when last read, which happens only for schedulers that ask.
    pub local_queue: u32,
}

impl UplinkStatus {
    fn set_state(&mut self, state: UplinkState) {
        self.state = state;
        self.cause = state.reason().map(str::to_owned);
        self.fix = state.fix().map(str::to_owned);
    }
}

/// A line for a log.
impl fmt::Display for UplinkStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "uplink {:?} is {}", self.name, self.state)?;
        match &self.cause {
            None => write!(f, ", at {:?}", self.addresses)?,
            Some(cause) => write!(f, ": {cause}")?,
        }
        self.fix.iter().try_for_each(|fix| write!(f, "; {fix}"))
    }
}

/// Whether an uplink carries data, and if not, why.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum UplinkState {
    /// It is in use, or ready.
    Up,
    /// It is held in reserve while another uplink works.
    Backup,
    /// It looks connected, but nothing answers through it.
    Silent,
    /// Something on its path removes or damages MPTCP's options.
    StripsMptcp,
    /// It is switched off or has no carrier.
    Down,
    /// It has no address.
    NoAddress,
    /// It has no default route.
    NoRoute,
    /// No interface has its name.
    Absent,
    /// This host's own routing, filtering or firewall keeps it from being used.
    Blocked,
}

impl UplinkState {
    /// A short name in lower case, such as `up` or `strips-mptcp`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Up => "up",
            Self::Backup => "backup",
            Self::Silent => "silent",
            Self::StripsMptcp => "strips-mptcp",
            Self::Down => "down",
            Self::NoAddress => "no-address",
            Self::NoRoute => "no-route",
            Self::Absent => "absent",
            Self::Blocked => "blocked",
        }
    }

    /// Why the uplink is unused, in plain words. `None` if it is up.
    pub fn reason(self) -> Option<&'static str> {
        Some(match self {
            Self::Up => return None,
            Self::Backup => "held in reserve as a backup while another link works",
            Self::Silent => "connected, but silent: nothing answers through it",
            Self::StripsMptcp => "its network strips MPTCP; the UDP carrier would pass",
            Self::Down => "the link is down: switched off or unplugged",
            Self::NoAddress => "the interface has no address",
            Self::NoRoute => "the interface has no default route",
            Self::Absent => "no interface has this name",
            Self::Blocked => "this host's own settings keep it from being used",
        })
    }

    fn fix(self) -> Option<&'static str> {
        let problem = match self {
            Self::Down => LinkProblem::Down,
            Self::NoAddress => LinkProblem::NoAddress,
            Self::NoRoute => LinkProblem::NoRoute,
            Self::Absent => LinkProblem::Absent,
            _ => return None,
        };
        Some(problem.fix())
    }
}

impl fmt::Display for UplinkState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

pub(crate) fn state_of(problem: Option<LinkProblem>) -> UplinkState {
    match problem {
        None => UplinkState::Up,
        Some(LinkProblem::Absent) => UplinkState::Absent,
        Some(LinkProblem::Down) => UplinkState::Down,
        Some(LinkProblem::NoAddress) => UplinkState::NoAddress,
        Some(LinkProblem::NoRoute) => UplinkState::NoRoute,
    }
}

/// What the host says of an uplink, and where to find what the connections know of it.
#[derive(Clone, Debug)]
pub(crate) struct UplinkRecord {
    pub link: Uplink,
    /// The stack's own addresses that leave by it.
    pub sources: Vec<IpAddr>,
    /// Payload sent and received from sources that it had before.
    pub earlier: (u64, u64),
}

impl UplinkRecord {
    fn status(&self, all: &[(AddressStats, u32)]) -> UplinkStatus {
        let own = || {
            all.iter()
                .filter(|(stats, _)| self.sources.contains(&stats.ip))
        };
        let stats = || own().map(|(stats, _)| stats);
        let any = |health| stats().any(|stats| stats.health == health);
        let subflows = stats().map(|stats| stats.subflows).sum();
        let state = match self.link.problem {
            Some(LinkProblem::NoRoute) if subflows > 0 && any(Health::Up) => UplinkState::Up,
            None if any(Health::Up) => UplinkState::Up,
            None if any(Health::StripsMptcp) => UplinkState::StripsMptcp,
            None if any(Health::Silent) => UplinkState::Silent,
            problem => state_of(problem),
        };
        let mut status = UplinkStatus {
            cause: None,
            fix: None,
            name: self.link.name.clone(),
            state,
            backup: self.link.backup,
            addresses: self.link.addresses.clone(),
            rtt: stats().filter_map(|stats| stats.rtt).min(),
            bytes_sent: self.earlier.0 + stats().map(|stats| stats.bytes_sent).sum::<u64>(),
            bytes_received: self.earlier.1 + stats().map(|stats| stats.bytes_received).sum::<u64>(),
            subflows,
            local_queue: own().map(|&(_, packets)| packets).max().unwrap_or(0),
        };
        status.set_state(state);
        status
    }
}

/// Joins the host's view with each source's statistics and local queue.
pub(crate) fn report(records: &[UplinkRecord], all: &[(AddressStats, u32)]) -> Vec<UplinkStatus> {
    let mut uplinks: Vec<_> = records.iter().map(|record| record.status(all)).collect();
    if uplinks
        .iter()
        .any(|uplink| uplink.state == UplinkState::Up && !uplink.backup)
    {
        for uplink in uplinks
            .iter_mut()
            .filter(|u| u.state == UplinkState::Up && u.backup)
        {
            uplink.set_state(UplinkState::Backup);
        }
    }
    uplinks
}
