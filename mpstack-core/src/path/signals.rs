//! ADD_ADDR, REMOVE_ADDR and MP_PRIO (RFC 8684 3.4, 3.3.8).
//!
//! They travel on bare ACKs, which nothing retransmits, so each is sent several times.

use std::net::SocketAddr;

use mpstack_sched::{Instant, MAX_PATHS};

use crate::congestion::backed_off;
use crate::subflow::{Stage, SubflowId, Subflows};
use crate::wire::FourTuple;
use crate::wire::mptcp::AddAddress;

const MAX_PENDING: usize = 4 * MAX_PATHS;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Signal {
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
    pub fn send(&mut self, now: Instant, signal: Signal) {
        self.cancel(signal);
        if self.pending.len() < MAX_PENDING {
            self.pending.push(Pending {
                signal,
                due_at: now,
                sent: 0,
            });
        }
    }

    pub fn cancel(&mut self, signal: Signal) {
        self.pending.retain(|pending| pending.signal != signal);
    }

    /// Offers the server's addresses, whose IDs count from 1. Port 0 stands for the connection's own.
    pub fn announce(&mut self, now: Instant, addresses: &[SocketAddr]) {
        for (id, address) in (1..).zip(addresses) {
            let address = AddAddress {
                id,
                ip: address.ip(),
                port: Some(address.port()).filter(|&port| port != 0),
                hmac: None,
            };
            self.send(now, Signal::Announce(address));
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.pending.iter().map(|pending| pending.due_at).min()
    }

    /// A signal that is due, and the subflow to send it on. Unless `may_send`, they are dropped.
    pub fn next(
        &mut self,
        now: Instant,
        subflows: &Subflows,
        may_send: bool,
    ) -> Option<(SubflowId, Signal)> {
        loop {
            let position = self.pending.iter().position(|next| next.due_at <= now)?;
            let best = subflows.best()?;
            let Pending { signal, sent, .. } = self.pending.remove(position);
            let id = match signal {
                Signal::Priority(tuple) => subflows.find(&tuple),
                _ => Some(best),
            };
            let Some(subflow) = id.filter(|_| may_send).map(|id| &subflows[id]) else {
                continue;
            };
            // A subflow that cannot hear it now must hear it later.
            let sent = sent + u32::from(subflow.is_working());
            if sent < signal.transmissions() {
                let due_at = now + backed_off(subflow.rto(), sent);
                self.pending.push(Pending {
                    signal,
                    due_at,
                    sent,
                });
            }
            if subflow.stage == Stage::Ready {
                return Some((subflow.id(), signal));
            }
        }
    }
}
