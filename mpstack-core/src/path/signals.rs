//! ADD_ADDR, REMOVE_ADDR and MP_PRIO (RFC 8684 3.4, 3.3.8).
//!
//! They travel on bare ACKs, which nothing retransmits, so each is sent several times.

use std::net::SocketAddr;

use mpstack_sched::{Instant, MAX_PATHS};

use crate::congestion::backed_off;
use crate::connection::keys::{address_hmac, is_same};
use crate::connection::{Connection, Mode, Role, Stage};
use crate::endpoint::Host;
use crate::wire::mptcp::{AddAddress, MptcpOption};
use crate::wire::{FourTuple, Header};

const MAX_PENDING: usize = 4 * MAX_PATHS;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Signal {
    /// Without its HMAC.
    Announce(AddAddress),
    Echo(AddAddress),
    Removal(u8),
    Priority(FourTuple),
}

impl Signal {
    fn transmissions(self) -> u32 {
        match self {
            Self::Announce(_) => 6,
            Self::Echo(_) => 1,
            Self::Removal(_) | Self::Priority(_) => 3,
        }
    }
}

#[derive(Debug)]
struct Pending {
    signal: Signal,
    due_at: Instant,
    sent: u32,
}

#[derive(Debug, Default)]
pub(crate) struct Signals {
    pending: Vec<Pending>,
}

impl Signals {
    fn send(&mut self, now: Instant, signal: Signal) {
        self.cancel(signal);
        if self.pending.len() < MAX_PENDING {
            self.pending.push(Pending {
                signal,
                due_at: now,
                sent: 0,
            });
        }
    }

    fn cancel(&mut self, signal: Signal) {
        self.pending.retain(|pending| pending.signal != signal);
    }

    pub fn send_priority(&mut self, now: Instant, subflow: FourTuple) {
        self.send(now, Signal::Priority(subflow));
    }

    pub(super) fn send_removal(&mut self, now: Instant, id: u8) {
        self.send(now, Signal::Removal(id));
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.pending.iter().map(|pending| pending.due_at).min()
    }
}

impl Connection {
    /// RFC 8684 3.2: the first subflow's address has ID 0.
    pub fn address_id(&mut self, host: &Host, local: SocketAddr) -> u8 {
        let is_announced = |address: &SocketAddr| {
            address.ip() == local.ip() && [0, local.port()].contains(&address.port())
        };
        let id = match host.config.announced.iter().position(is_announced) {
            Some(position) if local != self.tuple.local => position as u8 + 1,
            _ if local.ip() == self.tuple.local.ip() => 0,
            _ => host.addresses.id(local.ip()).unwrap_or(0),
        };
        // The address is back, so a repeat of its removal would be wrong.
        self.signals.cancel(Signal::Removal(id));
        id
    }

    pub fn announce_addresses(&mut self, now: Instant, host: &Host) {
        for (id, address) in (1..).zip(&host.config.announced).filter(|_| self.confirmed) {
            let port = Some(address.port()).filter(|&port| port != 0);
            self.signals.send(
                now,
                Signal::Announce(AddAddress {
                    id,
                    ip: address.ip(),
                    port,
                    hmac: None,
                }),
            );
        }
    }

    pub fn on_add_address(&mut self, now: Instant, host: &mut Host, address: &AddAddress) {
        let echo = AddAddress {
            hmac: None,
            ..*address
        };
        let Some(hmac) = address.hmac else {
            return self.signals.cancel(Signal::Announce(echo));
        };
        if !is_same(
            &hmac,
            &address_hmac(&self.remote_key, &self.local_key, address),
        ) {
            host.counters.hmac_failures += 1;
            return;
        }
        self.signals.send(now, Signal::Echo(echo));
        let remote = SocketAddr::new(
            address.ip,
            address
                .port
                .filter(|&port| port != 0)
                .unwrap_or(self.tuple.remote.port()),
        );
        // A distant server has no business sending us to ourselves.
        let is_local = remote.ip().is_loopback() && !self.tuple.remote.ip().is_loopback();
        let is_usable = !is_local && !remote.ip().is_multicast() && !remote.ip().is_unspecified();
        let announced = &mut self.paths.announced;
        let is_new = announced
            .iter()
            .all(|&(id, known)| id != address.id && known != remote);
        if self.role == Role::Client && is_usable && is_new && announced.len() < MAX_PATHS {
            announced.push((address.id, remote));
            self.paths.review_at = Some(now);
        }
    }

    /// RFC 8684 3.4.2: the option is not authenticated, so the subflows go only if they fail a probe.
    pub fn on_remove_addresses(&mut self, now: Instant, host: &mut Host, ids: &[u8]) {
        self.paths.announced.retain(|(id, _)| !ids.contains(id));
        for index in 0..self.subflows.len() {
            let subflow = &mut self.subflows[index];
            if subflow.stage == Stage::Ready && ids.contains(&subflow.remote_id) {
                subflow.liveness.is_withdrawn = true;
                subflow.probe(now);
                self.fall_silent(now, host, index);
            }
        }
    }

    pub fn next_signal(&mut self, now: Instant) -> Option<Header> {
        loop {
            let position = self
                .signals
                .pending
                .iter()
                .position(|pending| pending.due_at <= now)?;
            let best = self.best_subflow()?;
            let Pending { signal, sent, .. } = self.signals.pending.remove(position);
            let index = match signal {
                Signal::Priority(tuple) => self.find(&tuple),
                _ => Some(best),
            };
            let Some(index) = index.filter(|_| self.mode == Mode::Multipath) else {
                continue;
            };
            let subflow = &self.subflows[index];
            // A subflow that cannot hear it now must hear it later.
            let sent = sent + u32::from(subflow.is_working());
            if sent < signal.transmissions() {
                let due_at = now + backed_off(subflow.tcb.sender.rtt.timeout(), sent);
                self.signals.pending.push(Pending {
                    signal,
                    due_at,
                    sent,
                });
            }
            if subflow.stage == Stage::Ready {
                return Some(self.signal_header(now, index, signal));
            }
        }
    }

    fn signal_header(&mut self, now: Instant, index: usize, signal: Signal) -> Header {
        let option = match signal {
            Signal::Announce(address) => MptcpOption::AddAddress(AddAddress {
                hmac: Some(address_hmac(&self.local_key, &self.remote_key, &address)),
                ..address
            }),
            Signal::Echo(address) => MptcpOption::AddAddress(address),
            Signal::Removal(id) => MptcpOption::RemoveAddresses([id].into_iter().collect()),
            Signal::Priority(_) => MptcpOption::Priority {
                backup: self.subflows[index].local_backup,
            },
        };
        let owed_ack = self.subflows[index].tcb.receiver.ack_at().is_some();
        let mut header = self.bare_ack(now, index);
        // An IPv6 address with port and HMAC leaves no room for a DATA_ACK, which then goes by itself.
        if !matches!(option, MptcpOption::AddAddress(_)) {
            header.options.mptcp.push(self.data_ack());
        } else if owed_ack {
            self.subflows[index].tcb.receiver.ack_now();
        }
        header.options.mptcp.push(option);
        header
    }
}
