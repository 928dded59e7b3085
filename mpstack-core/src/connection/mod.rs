//! One MPTCP connection: two byte streams over up to eight subflows.
//!
//! [`Connection`] is one struct whose methods are grouped by job: `open` and `join` for handshakes,
//! `input` and `receive` on the way up, `planning` and `output` on the way down, then `reinjection`,
//! `fallback`, `close` and `timers`. Path management adds more in [`crate::path`].

mod close;
mod fallback;
mod inbound;
mod input;
mod join;
pub(crate) mod keys;
mod mappings;
mod objects;
mod open;
mod outbound;
mod output;
mod planning;
mod reassembly;
mod receive;
mod reinjection;
mod send_queue;
mod stream;
mod subflow;
mod timers;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use mpstack_sched::Instant;

pub(crate) use close::Ending;
pub(crate) use open::Invitation;
pub(crate) use send_queue::SendQueue;
pub use stream::Stream;
pub(crate) use subflow::{Stage, Subflow};

use self::inbound::Inbound;
use self::keys::Key;
use self::outbound::Outbound;
use self::planning::Planning;
use self::subflow::Anchor;
use crate::congestion::{Flow, PathKey};
use crate::endpoint::Host;
use crate::memory::{Buffer, Loan, Memory};
use crate::path::race::Race;
use crate::path::{PathManager, Signals};
use crate::tcp::SubflowSeq;
use crate::wire::FourTuple;
use crate::{ConnectionConfig, ConnectionId, Event, StreamError};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Client,
    Server { listener: SocketAddr },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    Opening,
    Open,
    /// The streams are over. Subflows may still be saying goodbye.
    Closed {
        at: Instant,
        error: Option<StreamError>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    Multipath,
    /// A checksum failed on the only subflow, and we are asking the peer to fall back (RFC 8684 3.7).
    Failing {
        offset: u64,
        attempts: u32,
        retry_at: Instant,
    },
    Plain {
        incoming: Anchor,
        /// Segments announce the infinite mapping until this is acknowledged.
        infinite_mapping: Option<SubflowSeq>,
        /// The peer asked for this with MP_FAIL: whether we owe it one back.
        fail_answer_due: Option<bool>,
    },
}

pub(crate) struct Connection {
    pub id: ConnectionId,
    pub config: Arc<ConnectionConfig>,
    pub role: Role,
    pub phase: Phase,
    pub mode: Mode,
    /// The addresses that the application knows it by: those of the first subflow.
    pub tuple: FourTuple,
    pub local_key: Key,
    pub remote_key: Key,
    checksum: bool,
    /// Whether the peer is known to have both keys.
    pub confirmed: bool,
    /// Until a second subflow has joined, data leaves in order, so that fallback stays possible.
    has_joined: bool,
    pub subflows: Vec<Subflow>,
    pub outbound: Outbound,
    inbound: Inbound,
    pub loan: Loan,
    flow: Flow,
    pub planning: Planning,
    /// While a client is opening.
    race: Option<Box<Race>>,
    pub paths: PathManager,
    pub signals: Signals,
    confirmation: open::Confirmation,
    /// When the connection fails, and how, unless a subflow works by then.
    pub give_up: Option<(Instant, StreamError)>,
    /// Until then the peer is presumed dead once no subflow works, because one of its sockets closed.
    peer_in_doubt_until: Instant,
    pub last_data_at: Instant,
    reader_waits: bool,
    /// Whether the application is done with it, or has not been told of it yet.
    pub released: bool,
}

impl Connection {
    pub fn is_open(&self) -> bool {
        self.phase == Phase::Open
    }

    pub fn is_multipath(&self) -> bool {
        !matches!(self.mode, Mode::Plain { .. })
    }

    /// Whether the endpoint can forget it.
    pub fn is_gone(&self) -> bool {
        self.released && self.subflows.is_empty() && matches!(self.phase, Phase::Closed { .. })
    }

    pub fn error(&self) -> Option<StreamError> {
        match self.phase {
            Phase::Closed { error, .. } => error,
            _ => None,
        }
    }

    pub fn notify(&self, host: &mut Host, event: Event) {
        if !self.released {
            host.events.push_back((self.id, event));
        }
    }

    pub fn find(&self, tuple: &FourTuple) -> Option<usize> {
        self.subflows
            .iter()
            .position(|subflow| subflow.tcb.tuple == *tuple)
    }

    /// RFC 8684 3.1: a client may join only once a DSS has shown that the peer has not fallen back.
    pub fn may_join(&self) -> bool {
        self.mode == Mode::Multipath && self.confirmation.saw_dss
    }

    pub fn working_subflows(&self) -> usize {
        self.subflows.iter().filter(|s| s.is_working()).count()
    }

    pub fn has_working_subflow(&self) -> bool {
        self.subflows.iter().any(Subflow::is_working)
    }

    /// The working subflow with the lowest RTT, a backup only if there is no other.
    pub fn best_subflow(&self) -> Option<usize> {
        let working = self
            .subflows
            .iter()
            .enumerate()
            .filter(|(_, subflow)| subflow.is_working());
        working
            .min_by_key(|(_, subflow)| (subflow.is_backup(), subflow.tcb.sender.rtt.smoothed()))
            .map(|(index, _)| index)
    }

    fn slowest_rtt(&self) -> Duration {
        let working = self.subflows.iter().filter(|subflow| subflow.is_working());
        working
            .map(|subflow| subflow.tcb.sender.rtt.smoothed())
            .max()
            .unwrap_or_default()
    }

    /// The payload that it buffers, in bytes.
    pub fn memory(&self) -> u64 {
        self.outbound.queue.held() + self.inbound.reassembly.span() + self.held_on_subflows()
    }

    fn held_on_subflows(&self) -> u64 {
        let held = self.subflows.iter().map(|s| s.mappings.memory());
        held.sum()
    }

    pub fn record_memory(&mut self, memory: &mut Memory) {
        let promised = match self.phase {
            Phase::Closed { .. } => self.inbound.reassembly.span(),
            _ => self.inbound.promised().max(self.held_on_subflows()),
        };
        memory.record(&mut self.loan, Buffer::Receive, promised);
        memory.record(&mut self.loan, Buffer::Send, self.outbound.queue.held());
    }

    /// Offers the peer as much window as the reader's pace and the endpoint's memory allow.
    fn open_window(&mut self, memory: &mut Memory) {
        let claim = self.inbound.claim();
        let mut size = memory.allow(&self.loan, Buffer::Receive, claim);
        if self.phase == Phase::Opening {
            // A SYN can offer no more (RFC 7323 2.2), and a flood of them should borrow little.
            size = size.min(u16::MAX.into());
        }
        self.inbound.open_window(size);
        self.record_memory(memory);
    }

    /// Puts each established subflow on its group's path. A join can show where the first one belongs.
    fn share_paths(&mut self, now: Instant, host: &Host) {
        let Some(group) = &self.config.group else {
            return;
        };
        let is_client = self.role == Role::Client;
        let place = |subflow: &Subflow| {
            let FourTuple { local, remote } = subflow.tcb.tuple;
            let id = if is_client { 0 } else { subflow.remote_id };
            (subflow.stage == Stage::Ready).then_some(((local.ip(), remote.ip()), id))
        };
        let places: Vec<_> = self.subflows.iter().map(place).collect();
        for (subflow, own) in self.subflows.iter_mut().zip(&places) {
            let Some((addresses, address_id)) = *own else {
                continue;
            };
            let neighbours = (places.iter().flatten())
                .filter(|&&(others, id)| others == addresses && id != address_id);
            let key = PathKey {
                addresses,
                address_id,
                neighbours: &neighbours.map(|&(_, id)| id).collect::<Vec<_>>(),
            };
            let wakeup = host.wakeups.of(self.id.index);
            subflow.tcb.sender.share.join(now, group, &key, wakeup);
        }
    }

    fn add_subflow(&mut self, host: &mut Host, subflow: Subflow) {
        host.flows.insert(subflow.tcb.tuple, self.id.index);
        // Subflows are large and few.
        self.subflows.reserve_exact(1);
        self.subflows.push(subflow);
    }

    /// Gives back the memory of past activity.
    pub fn shrink(&mut self) {
        self.outbound.queue.shrink();
        self.outbound.objects.shrink();
        self.inbound.reassembly.shrink();
        self.subflows.iter_mut().for_each(Subflow::shrink);
    }
}
