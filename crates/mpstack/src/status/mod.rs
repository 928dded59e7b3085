//! How each uplink is doing.

mod record;

use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use mpstack_tun::LinkProblem;

pub(crate) use record::{Obstacle, SourceRecord, UplinkRecord, report};

/// One uplink, over all connections.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct UplinkStatus {
    /// The interface's name, and for each gateway after its first, `NAME via GATEWAY`.
    pub name: String,
    /// Whether it carries data, and if not, why.
    pub state: UplinkState,
    /// Why it is unused or carries nothing, in plain words. `None` if it is up.
    pub cause: Option<String>,
    /// What to do about that, where that is known.
    pub fix: Option<String>,
    /// Whether it is configured as a backup.
    pub backup: bool,
    /// Whether it has [moved to the UDP carrier](crate::Options::udp_fallback).
    pub has_fallen_back: bool,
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
    /// Whether they differ in anything but their measurements.
    pub(crate) fn differs_from(&self, other: &Self) -> bool {
        (
            &self.name,
            self.state,
            &self.cause,
            self.backup,
            &self.addresses,
        ) != (
            &other.name,
            other.state,
            &other.cause,
            other.backup,
            &other.addresses,
        )
    }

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
    /// Connections through it are reset, while those through another uplink are accepted.
    Refused,
    /// Its network answers with ICMP errors, while another uplink reaches the peer.
    Unreachable,
    /// The limit on subflows, here or at the peer, keeps it out of every connection.
    OverLimit,
    /// It has only IPv4 and the peers only IPv6, or the other way round.
    WrongFamily,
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
            Self::Refused => "refused",
            Self::Unreachable => "unreachable",
            Self::OverLimit => "over-limit",
            Self::WrongFamily => "wrong-family",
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
            Self::Refused => "its network resets connections that another link gets through",
            Self::Unreachable => "its network reports the peer as unreachable",
            Self::OverLimit => "the limit on subflows, here or at the peer, leaves it no room",
            Self::WrongFamily => "the peer has no address in its family (IPv4 or IPv6)",
        })
    }

    fn fix(self) -> Option<&'static str> {
        Some(match self {
            Self::Down => LinkProblem::Down.fix(),
            Self::NoAddress => LinkProblem::NoAddress.fix(),
            Self::NoRoute => LinkProblem::NoRoute.fix(),
            Self::Absent => LinkProblem::Absent.fix(),
            Self::Refused => "look for a captive portal, a spent data plan or a firewall on it",
            Self::Unreachable => "check that its modem is online",
            Self::OverLimit => "raise the limit at both ends",
            Self::WrongFamily => "give the peer an address in both families, and use its name",
            Self::Up | Self::Backup | Self::Silent | Self::StripsMptcp | Self::Blocked => {
                return None;
            }
        })
    }
}

impl fmt::Display for UplinkState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
