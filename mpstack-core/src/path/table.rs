//! All that a host knows of its addresses and the paths from them.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use foldhash::fast::FixedState;
use mpstack_sched::Instant;

use super::addresses::Addresses;
use super::estimates::Estimates;
use super::history::{Finding, History};
use super::standby::Keepers;
use crate::subflow::Subflow;
use crate::tcp::Tcb;
use crate::wire::Path;
use crate::{ConnectionConfig, Health};

/// A busy subflow records its estimates this often, to spare every ACK a table lookup.
const SHARE_INTERVAL: Duration = Duration::from_millis(100);

pub(crate) struct PathTable {
    pub addresses: Addresses,
    pub estimates: Estimates,
    pub keepers: Keepers,
    pub(super) history: History,
}

impl PathTable {
    pub fn new(shares_estimates: bool, hasher: FixedState) -> Self {
        Self {
            addresses: Addresses::default(),
            estimates: Estimates::new(shares_estimates, hasher.clone()),
            keepers: Keepers::default(),
            history: History::new(hasher),
        }
    }

    pub fn remove_address(&mut self, ip: IpAddr) {
        self.addresses.remove(ip);
        self.estimates.forget(ip);
        self.history.forget(ip);
    }

    /// Whether every connection should review its paths, because some rest.
    pub fn take_alarm(&mut self, now: Instant) -> bool {
        let a_link_fell_silent = std::mem::take(&mut self.addresses.one_fell_silent);
        self.keepers.take_alarm(now, a_link_fell_silent)
    }

    /// Every path to the peer, the best first: one that works, is no backup, keeps options and is free.
    pub fn ranked(&self, now: Instant, config: &ConnectionConfig, remote: SocketAddr) -> Vec<Path> {
        let from_each_address = |remote: SocketAddr| {
            let locals = self.addresses.usable(config);
            locals
                .filter(move |local| local.is_ipv4() == remote.is_ipv4())
                .map(move |local| Path { local, remote })
        };
        let mut paths: Vec<_> = config.peer(remote).flat_map(from_each_address).collect();
        paths.sort_by_key(|&path| {
            (
                self.addresses.is_silent(path.local) || self.history.has_failed(now, path),
                self.addresses.is_backup(path.local),
                self.history.may_strip(now, path),
                self.addresses.is_metered(path.local),
            )
        });
        paths
    }

    /// Whether `other` may turn a connection that is plain on `plain` into MPTCP. A backup is
    /// usually metered, and would then carry everything.
    pub fn may_do_better(&self, now: Instant, plain: Path, other: Path) -> bool {
        self.history.may_pass_mptcp(now, other)
            && self.addresses.is_backup(other.local) <= self.addresses.is_backup(plain.local)
    }

    /// A path that strips options after the handshake would break the connection later.
    pub fn should_offer_mptcp(&self, now: Instant, config: &ConnectionConfig, path: Path) -> bool {
        config.multipath && !self.history.lately_stripped(now, path)
    }

    /// Records how one of a client's paths fared, and what that says of its link.
    pub fn note(&mut self, now: Instant, path: Path, finding: Finding) {
        if !self.history.note(now, path, finding) {
            return;
        }
        tracing::trace!(local = %path.local, remote = %path.remote, ?finding, "path tried");
        match finding {
            Finding::Multipath => self.addresses.note_bonded(now, path),
            Finding::Stripped => self.addresses.blame(now, path, Health::StripsMptcp),
            Finding::Refused => self.addresses.blame(now, path, Health::Refused),
            Finding::Unreachable => self.addresses.blame(now, path, Health::Unreachable),
            Finding::Plain | Finding::Unanswered => {}
        }
    }

    pub fn on_subflow_ready(&mut self, now: Instant, tcb: &mut Tcb) {
        self.addresses
            .note_heard(now, tcb.tuple.local.ip(), tcb.sender.rtt.smoothed());
        if let Some(finding) = self.estimates.mtu(&tcb.tuple) {
            tcb.adopt_mtu(now, finding);
        }
        self.estimates.record(now, tcb);
    }

    pub fn share_estimates(&mut self, now: Instant, subflow: &mut Subflow) {
        if subflow.scoreboard().is_empty()
            || now.since(subflow.estimates_shared_at) >= SHARE_INTERVAL
        {
            subflow.estimates_shared_at = now;
            self.estimates.record(now, &subflow.tcb);
        }
    }
}
