//! What a session is told: its settings, the client's links, and where a packet travels.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use mpstack_sched::SchedulerFactory;

use super::Cipher;
use super::wire::Cost;
use crate::congestion::PathSettings;
use crate::{ConnectionConfig, Group};

/// Settings of one end of a [`Session`](super::Session).
#[derive(Clone)]
#[must_use]
pub struct SessionConfig {
    pub(super) cipher: Arc<dyn Cipher>,
    pub(super) settings: PathSettings,
    pub(super) group: Option<Group>,
    pub(super) scheduler: SchedulerFactory,
    pub(super) duplicates: Option<f64>,
}

impl SessionConfig {
    /// Takes the group, the scheduler and the congestion control of `connections`.
    pub fn new(connections: &ConnectionConfig, cipher: Arc<dyn Cipher>) -> Self {
        Self {
            cipher,
            settings: PathSettings {
                algorithm: connections.congestion_control,
                custom: None,
                idle_restart: connections.idle_restart,
                pacing: connections.pacing,
            },
            group: connections.group.clone(),
            scheduler: connections.scheduler.clone(),
            duplicates: None,
        }
    }

    /// Both ends must use the same.
    pub fn cipher(self, cipher: Arc<dyn Cipher>) -> Self {
        Self { cipher, ..self }
    }

    /// Limits copies to this share of the bytes that the session is given; 0 allows none. By
    /// default only the links' rates limit them.
    pub fn duplicates(self, share: f64) -> Self {
        Self {
            duplicates: Some(share.max(0.0)),
            ..self
        }
    }
}

impl fmt::Debug for SessionConfig {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = formatter.debug_struct("SessionConfig");
        (fields.field("duplicates", &self.duplicates)).finish_non_exhaustive()
    }
}

/// An address that a client sends from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Uplink {
    pub(super) ip: IpAddr,
    pub(super) link: u32,
    pub(super) mtu: u16,
    pub(super) cost: Cost,
    pub(super) address_id: u8,
}

impl Uplink {
    /// A regular one with an MTU of 1,500 bytes. Addresses with the same `link` make one path.
    pub fn new(ip: IpAddr, link: u32) -> Self {
        Self {
            ip,
            link,
            mtu: 1500,
            cost: Cost::default(),
            address_id: 0,
        }
    }

    /// The largest IP packet that its interface takes.
    pub fn mtu(self, mtu: u16) -> Self {
        Self { mtu, ..self }
    }

    /// A backup carries datagrams, in either direction, only while no regular link answers.
    pub fn backup(mut self, backup: bool) -> Self {
        self.cost.backup = backup;
        self
    }

    /// A metered link gets no copies, in either direction, and few probes.
    pub fn metered(mut self, metered: bool) -> Self {
        self.cost.metered = metered;
        self
    }

    /// The address's ID in MPTCP, by which a server tells two links behind one NAT apart.
    pub fn address_id(self, address_id: u8) -> Self {
        Self { address_id, ..self }
    }

    /// The address.
    pub fn ip(&self) -> IpAddr {
        self.ip
    }
}

/// The two ends between which a packet travels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Route {
    /// The address by which the caller knows its socket.
    pub local: IpAddr,
    /// The peer.
    pub remote: SocketAddr,
    pub(super) subflows: (IpAddr, IpAddr),
}

impl Route {
    /// A route whose subflows have the same two addresses.
    pub fn new(local: IpAddr, remote: SocketAddr) -> Self {
        Self {
            local,
            remote,
            subflows: (local, remote.ip()),
        }
    }

    /// Says that the endpoint knows this route's subflows by other addresses.
    #[must_use]
    pub fn shared_with(self, local: IpAddr, remote: IpAddr) -> Self {
        Self {
            subflows: (local, remote),
            ..self
        }
    }
}
