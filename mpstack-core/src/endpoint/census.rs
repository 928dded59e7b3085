//! What an endpoint's connections show about one local address.

use std::net::SocketAddr;

use crate::common::Common;
use crate::connection::Connection;
use crate::{AddressStats, Health};

pub(super) struct Census {
    stats: AddressStats,
    /// The destination towards which the address lost its MPTCP options.
    blamed_for: Option<SocketAddr>,
    works_elsewhere: bool,
    why_unused: Option<Health>,
}

impl Census {
    pub fn new(common: &Common, stats: AddressStats) -> Self {
        Self {
            blamed_for: common.paths.addresses.blamed_for(stats.ip),
            stats,
            works_elsewhere: false,
            why_unused: None,
        }
    }

    pub fn count(&mut self, common: &Common, connection: &Connection) {
        let ip = self.stats.ip;
        let own = (connection.subflows.iter()).filter(|subflow| subflow.path().local == ip);
        for subflow in own.filter(|subflow| subflow.slot.is_some()) {
            self.stats.subflows += 1;
            self.works_elsewhere |= (self.blamed_for)
                .is_some_and(|remote| remote != subflow.tcb.tuple.remote)
                && connection.is_multipath()
                && subflow.is_working();
        }
        if self.is_unused() && self.why_unused.is_none() {
            self.why_unused = connection.why_unused(common, ip);
        }
    }

    fn is_unused(&self) -> bool {
        self.stats.subflows == 0 && matches!(self.stats.health, Health::Up | Health::Unknown)
    }

    pub fn finish(mut self) -> AddressStats {
        if self.works_elsewhere {
            self.stats.health = Health::Up;
        } else if self.is_unused() {
            self.stats.health = self.why_unused.unwrap_or(self.stats.health);
        }
        self.stats
    }
}
