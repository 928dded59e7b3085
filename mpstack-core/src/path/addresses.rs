//! The host's own addresses, and what all connections together have seen of each.

use std::net::IpAddr;
use std::time::Duration;

use mpstack_sched::{Instant, MAX_PATHS};

use crate::{AddressStats, Health};

const DEFAULT_MTU: u16 = 1500;
/// IDs below this belong to the first subflow and to announced addresses.
const FIRST_ID: u8 = 1 + MAX_PATHS as u8;
/// For this long after it stripped options, an address is not trusted with them.
const STRIPPING_DISTRUST: Duration = Duration::from_secs(60);

/// One of the host's addresses, usually one per uplink and family.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct LocalAddress {
    pub(crate) ip: IpAddr,
    mtu: u16,
    overhead: u16,
    pub(crate) backup: bool,
    uplink: bool,
}

impl LocalAddress {
    /// A regular uplink with an MTU of 1,500 bytes.
    pub fn new(ip: IpAddr) -> Self {
        Self {
            ip,
            mtu: DEFAULT_MTU,
            overhead: 0,
            backup: false,
            uplink: true,
        }
    }

    /// The largest IP packet that the uplink carries.
    pub fn mtu(mut self, bytes: u16) -> Self {
        self.mtu = bytes;
        self
    }

    /// The bytes that a carrier wraps around each packet, after [`mtu`](Self::mtu) is applied. A
    /// path may then leave less than IPv6's minimum for the packet itself.
    pub fn overhead(mut self, bytes: u16) -> Self {
        self.overhead = bytes;
        self
    }

    /// A backup carries data, in either direction, only while no other path works.
    pub fn backup(mut self, backup: bool) -> Self {
        self.backup = backup;
        self
    }

    /// With `false`, only listeners and connections that name the address use it.
    pub fn uplink(mut self, uplink: bool) -> Self {
        self.uplink = uplink;
        self
    }
}

#[derive(Debug)]
struct Entry {
    address: LocalAddress,
    id: u8,
    local_queue: u32,
    heard_at: Option<Instant>,
    is_silent: bool,
    stripped_at: Option<Instant>,
    rtt: Option<Duration>,
    bytes_sent: u64,
    bytes_received: u64,
}

impl Entry {
    fn health(&self) -> Health {
        match self {
            Self {
                is_silent: true, ..
            } => Health::Silent,
            Self {
                stripped_at: Some(_),
                ..
            } => Health::StripsMptcp,
            Self {
                heard_at: Some(_), ..
            } => Health::Up,
            _ => Health::Unknown,
        }
    }
}

/// In order of preference. A listener may also use addresses that are not here.
#[derive(Debug, Default)]
pub(crate) struct Addresses {
    entries: Vec<Entry>,
    last_id: u8,
}

impl Addresses {
    fn get(&self, ip: IpAddr) -> Option<&Entry> {
        self.entries.iter().find(|entry| entry.address.ip == ip)
    }

    fn update(&mut self, ip: IpAddr, change: impl FnOnce(&mut Entry)) {
        if let Some(entry) = self.entries.iter_mut().find(|entry| entry.address.ip == ip) {
            change(entry);
        }
    }

    /// Adds an address or changes its settings. Returns whether anything changed.
    pub fn set(&mut self, address: LocalAddress) -> bool {
        if let Some(known) = self.get(address.ip).map(|entry| entry.address) {
            self.update(address.ip, |entry| entry.address = address);
            return known != address;
        }
        // IDs go round, so that a late REMOVE_ADDR does not hit the next address.
        let mut candidates = (self.last_id.max(FIRST_ID - 1)..u8::MAX)
            .map(|id| id + 1)
            .chain(FIRST_ID..=u8::MAX);
        self.last_id = candidates
            .find(|&id| self.entries.iter().all(|entry| entry.id != id))
            .unwrap_or(u8::MAX);
        self.entries.push(Entry {
            address,
            id: self.last_id,
            local_queue: 0,
            heard_at: None,
            is_silent: false,
            stripped_at: None,
            rtt: None,
            bytes_sent: 0,
            bytes_received: 0,
        });
        true
    }

    pub fn remove(&mut self, ip: IpAddr) {
        self.entries.retain(|entry| entry.address.ip != ip);
    }

    /// The addresses that a connection may use: the one that it names, or else every uplink.
    pub fn usable(&self, named: Option<IpAddr>) -> impl Iterator<Item = IpAddr> {
        let uplinks = self
            .entries
            .iter()
            .filter(move |entry| named.is_none() && entry.address.uplink);
        named
            .into_iter()
            .chain(uplinks.map(|entry| entry.address.ip))
    }

    pub fn id(&self, ip: IpAddr) -> Option<u8> {
        self.get(ip).map(|entry| entry.id)
    }

    pub fn overhead(&self, ip: IpAddr) -> u16 {
        self.get(ip).map_or(0, |entry| entry.address.overhead)
    }

    pub fn mtu(&self, ip: IpAddr) -> u16 {
        self.get(ip).map_or(DEFAULT_MTU, |entry| entry.address.mtu)
    }

    pub fn is_backup(&self, ip: IpAddr) -> bool {
        self.get(ip).is_some_and(|entry| entry.address.backup)
    }

    pub fn is_silent(&self, ip: IpAddr) -> bool {
        self.get(ip).is_some_and(|entry| entry.is_silent)
    }

    pub fn strips(&self, ip: IpAddr) -> bool {
        self.get(ip)
            .is_some_and(|entry| entry.stripped_at.is_some())
    }

    pub fn lately_stripped(&self, now: Instant, ip: IpAddr) -> bool {
        self.get(ip)
            .and_then(|entry| entry.stripped_at)
            .is_some_and(|at| now.since(at) < STRIPPING_DISTRUST)
    }

    pub fn local_queue(&self, ip: IpAddr) -> u32 {
        self.get(ip).map_or(0, |entry| entry.local_queue)
    }

    pub fn set_local_queue(&mut self, ip: IpAddr, packets: u32) {
        self.update(ip, |entry| entry.local_queue = packets);
    }

    pub fn note_heard(&mut self, now: Instant, ip: IpAddr, rtt: Duration) {
        self.update(ip, |entry| {
            (entry.heard_at, entry.is_silent, entry.rtt) = (Some(now), false, Some(rtt))
        });
    }

    /// Something sent at `sent_at` got no answer. That is the link's fault only if nobody else answered either.
    pub fn note_unanswered(&mut self, ip: IpAddr, sent_at: Instant) {
        self.update(ip, |entry| {
            entry.is_silent |= entry.heard_at.is_none_or(|heard| heard <= sent_at)
        });
    }

    pub fn note_stripping(&mut self, now: Instant, ip: IpAddr) {
        self.update(ip, |entry| {
            (entry.stripped_at, entry.is_silent) = (Some(now), false)
        });
    }

    /// A path that passes handshakes may still strip data segments, so one join does not clear it at once.
    pub fn note_joined(&mut self, now: Instant, ip: IpAddr) {
        if !self.lately_stripped(now, ip) {
            self.update(ip, |entry| entry.stripped_at = None);
        }
    }

    pub fn count_sent(&mut self, ip: IpAddr, bytes: u64) {
        self.update(ip, |entry| entry.bytes_sent += bytes);
    }

    pub fn count_received(&mut self, ip: IpAddr, bytes: u64) {
        self.update(ip, |entry| entry.bytes_received += bytes);
    }

    /// With `subflows` at zero.
    pub fn stats(&self) -> Vec<AddressStats> {
        let stats = |entry: &Entry| AddressStats {
            ip: entry.address.ip,
            health: entry.health(),
            backup: entry.address.backup,
            rtt: entry.rtt,
            bytes_sent: entry.bytes_sent,
            bytes_received: entry.bytes_received,
            subflows: 0,
        };
        self.entries.iter().map(stats).collect()
    }
}
