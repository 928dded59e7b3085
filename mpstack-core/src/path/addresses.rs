//! The host's own addresses, and what all connections together have seen of each.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use mpstack_sched::{Instant, MAX_PATHS};

use crate::wire::Path;
use crate::{AddressStats, ConnectionConfig, Health, Reserve};

const DEFAULT_MTU: u16 = 1500;
/// IDs below this belong to the first subflow and to announced addresses.
const FIRST_ID: u8 = 1 + MAX_PATHS as u8;
/// For this long after an MPTCP handshake with one peer, a link is not blamed for trouble with another.
const GOOD_STANDING: Duration = Duration::from_secs(60);

/// One of the host's addresses, usually one per uplink and family.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct LocalAddress {
    pub(crate) ip: IpAddr,
    mtu: u16,
    overhead: u16,
    pub(crate) backup: bool,
    metered: bool,
    reserve: Reserve,
    /// Set if only the connections whose `udp_fallback` is the same use it.
    only_for: Option<bool>,
    uplink: bool,
    link: Option<u32>,
}

impl LocalAddress {
    /// A regular uplink with an MTU of 1,500 bytes.
    pub fn new(ip: IpAddr) -> Self {
        Self {
            ip,
            mtu: DEFAULT_MTU,
            overhead: 0,
            backup: false,
            metered: false,
            reserve: Reserve::default(),
            only_for: None,
            uplink: true,
            link: None,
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

    /// A metered link carries its share of the data, but no speculative copies from this end and
    /// few probes. Connections open on other links first.
    pub fn metered(mut self, metered: bool) -> Self {
        self.metered = metered;
        self
    }

    /// Keeps the link for certain traffic, while another works.
    pub fn reserve(mut self, reserve: Reserve) -> Self {
        self.reserve = reserve;
        self
    }

    /// Keeps it to the connections that have, or to those that lack,
    /// [`udp_fallback`](ConnectionConfig::udp_fallback).
    pub fn only_for_udp_fallback(mut self, udp_fallback: Option<bool>) -> Self {
        self.only_for = udp_fallback;
        self
    }

    /// With `false`, only listeners and connections that name the address use it.
    pub fn uplink(mut self, uplink: bool) -> Self {
        self.uplink = uplink;
        self
    }

    /// Addresses with the same `id` leave by the same link, which then needs only one subflow to a
    /// peer with [several addresses](crate::ConnectionConfig::peer_addresses).
    pub fn link(mut self, id: u32) -> Self {
        self.link = Some(id);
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
    /// What went wrong, and towards which peer.
    blame: Option<(Health, SocketAddr)>,
    /// The last MPTCP handshake that it completed.
    bonded: Option<(Instant, SocketAddr)>,
    rtt: Option<Duration>,
    bytes_sent: u64,
    bytes_received: u64,
}

impl Entry {
    fn health(&self) -> Health {
        match self.blame {
            Some((Health::Unreachable, _)) => Health::Unreachable,
            _ if self.is_silent => Health::Silent,
            Some((health, _)) => health,
            None if self.heard_at.is_some() => Health::Up,
            None => Health::Unknown,
        }
    }
}

/// In order of preference. A listener may also use addresses that are not here.
#[derive(Debug, Default)]
pub(crate) struct Addresses {
    entries: Vec<Entry>,
    last_id: u8,
    pub(super) one_fell_silent: bool,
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
            blame: None,
            bonded: None,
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
    pub fn usable(&self, config: &ConnectionConfig) -> impl Iterator<Item = IpAddr> + use<'_> {
        let (named, udp_fallback) = (config.local_ip, config.udp_fallback);
        let uplinks = (self.entries.iter().map(|entry| &entry.address)).filter(move |address| {
            named.is_none() && address.uplink && address.only_for != Some(!udp_fallback)
        });
        named.into_iter().chain(uplinks.map(|address| address.ip))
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

    pub fn is_metered(&self, ip: IpAddr) -> bool {
        self.get(ip).is_some_and(|entry| entry.address.metered)
    }

    pub fn reserve(&self, ip: IpAddr) -> Reserve {
        self.get(ip)
            .map(|entry| entry.address.reserve)
            .unwrap_or_default()
    }

    /// Whether a quiet connection should do without it. An interactive link must be ready for a
    /// flow's first byte.
    pub fn is_costly(&self, ip: IpAddr) -> bool {
        self.is_backup(ip) || (self.is_metered(ip) && !self.reserve(ip).interactive)
    }

    pub fn is_silent(&self, ip: IpAddr) -> bool {
        self.get(ip).is_some_and(|entry| entry.is_silent)
    }

    pub fn share_link(&self, one: IpAddr, other: IpAddr) -> bool {
        let link = |ip| self.get(ip).and_then(|entry| entry.address.link);
        one == other || (link(one).is_some() && link(one) == link(other))
    }

    /// The peer towards which the address has the trouble that its health names.
    pub fn blamed_for(&self, ip: IpAddr) -> Option<SocketAddr> {
        Some(self.get(ip)?.blame?.1)
    }

    pub fn local_queue(&self, ip: IpAddr) -> u32 {
        self.get(ip).map_or(0, |entry| entry.local_queue)
    }

    pub fn set_local_queue(&mut self, ip: IpAddr, packets: u32) {
        self.update(ip, |entry| entry.local_queue = packets);
    }

    pub fn note_heard(&mut self, now: Instant, ip: IpAddr, rtt: Duration) {
        self.update(ip, |entry| {
            (entry.heard_at, entry.is_silent, entry.rtt) = (Some(now), false, Some(rtt));
            entry
                .blame
                .take_if(|(health, _)| *health == Health::Unreachable);
        });
    }

    /// Something sent at `sent_at` got no answer. That is the link's fault only if nobody else answered either.
    pub fn note_unanswered(&mut self, ip: IpAddr, sent_at: Instant) {
        let was_silent = self.is_silent(ip);
        self.update(ip, |entry| {
            entry.is_silent |= entry.heard_at.is_none_or(|heard| heard <= sent_at)
        });
        self.one_fell_silent |= self.is_silent(ip) && !was_silent;
    }

    pub fn blame(&mut self, now: Instant, path: Path, health: Health) {
        self.update(path.local, |entry| {
            // Only an ICMP error may come from this side of an outage.
            entry.is_silent &= health == Health::Unreachable;
            let is_sound = entry
                .bonded
                .is_some_and(|(at, remote)| remote != path.remote && now.since(at) < GOOD_STANDING);
            if !is_sound {
                entry.blame = Some((health, path.remote));
            }
        });
    }

    pub fn note_bonded(&mut self, now: Instant, path: Path) {
        self.update(path.local, |entry| {
            (entry.blame, entry.bonded) = (None, Some((now, path.remote)))
        });
    }

    /// A peer accepted a SYN from the address, which says nothing of MPTCP.
    pub fn note_accepted(&mut self, ip: IpAddr) {
        self.update(ip, |entry| {
            entry
                .blame
                .take_if(|(health, _)| *health != Health::StripsMptcp);
        });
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
