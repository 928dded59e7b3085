//! One MPTCP connection: two byte streams over up to eight subflows.
//!
//! Each job has a type that owns its state and returns decisions: the [`Mode`], the [`Outbound`] and
//! [`Inbound`] streams, the [`Planner`], the path manager and the timers. [`Connection`] carries
//! them out. Its methods are the protocol's event handlers, as in RFC 9293 3.10: `open` and `join`
//! for handshakes, `input`, `output` and `timers`, then `paths`, `fallback` and `close`.

mod close;
mod fallback;
mod forecast;
mod frames;
mod give_up;
mod inbound;
mod input;
mod intake;
mod join;
mod mode;
mod mpcb;
mod objects;
mod open;
mod outbound;
mod output;
mod paths;
mod planner;
mod rate_probe;
mod reassembly;
mod reinjection;
mod send_buffer;
mod stall;
mod stream;
mod timers;

use std::net::SocketAddr;
use std::sync::Arc;

use mpstack_sched::{Instant, SchedulerFactory};

pub use frames::Frame;
pub(crate) use open::SynRequest;
pub use stream::Stream;

use self::give_up::GiveUp;
use self::inbound::Inbound;
use self::mode::Mode;
use self::outbound::Outbound;
use self::planner::{Planner, Sending};
use self::send_buffer::SendBuffer;
use self::stall::StallTimer;
use crate::common::Common;
use crate::congestion::PathKey;
use crate::guarded::Guarded;
use crate::memory::{Buffer, GUARANTEED_BUFFER, Loan, Memory};
use crate::path::{PathManager, Race, Signals};
use crate::subflow::{Stage, Subflow, SubflowId, Subflows};
use crate::wire::FourTuple;
use crate::{ConnectionConfig, ConnectionId, Event, PathChange, PathEvent, StreamError};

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

pub(crate) struct Connection {
    pub id: ConnectionId,
    config: Arc<ConnectionConfig>,
    pub role: Role,
    pub phase: Phase,
    mode: Mode,
    /// The addresses that the application knows it by: those of the first subflow.
    tuple: FourTuple,
    /// The token by which joins find it. It is kept after a fallback, so that it can refuse them itself.
    pub token: Option<u32>,
    pub subflows: Subflows,
    pub outbound: Outbound,
    inbound: Inbound,
    pub loan: Loan,
    planner: Planner,
    /// While a client is opening.
    race: Option<Box<Race>>,
    pub manager: PathManager,
    signals: Signals,
    /// At a server: the client's metered addresses by their IDs, once the application has named them.
    metered_ids: Option<Box<[(u8, crate::Reserve)]>>,
    stall: StallTimer,
    give_up: GiveUp,
    last_data_at: Instant,
    reader_waits: bool,
    /// Whether the application is done with it, or has not been told of it yet.
    pub released: bool,
}

impl Connection {
    pub fn is_open(&self) -> bool {
        self.phase == Phase::Open
    }

    pub fn is_multipath(&self) -> bool {
        !self.mode.is_plain()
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

    fn notify(&self, common: &mut Common, event: Event) {
        if !self.released {
            common.events.push_back((self.id, event));
        }
    }

    /// Tells the log and the application of a subflow's change.
    fn report(&self, common: &mut Common, id: SubflowId, change: PathChange) {
        let FourTuple { local, remote } = self.subflows[id].tcb.tuple;
        tracing::trace!(id = self.id.index, %local, %remote, ?change, "subflow");
        let event = PathEvent {
            local,
            remote,
            change,
        };
        self.notify(common, Event::Path(event));
    }

    fn set_phase(&mut self, phase: Phase) {
        debug_assert!(phase != Phase::Opening && !matches!(self.phase, Phase::Closed { .. }));
        tracing::trace!(id = self.id.index, from = ?self.phase, to = ?phase, "phase");
        self.phase = phase;
    }

    fn set_mode(&mut self, mode: Mode) {
        debug_assert!(self.mode.may_become(&mode));
        tracing::trace!(
            id = self.id.index,
            from = self.mode.name(),
            to = mode.name(),
            "mode"
        );
        self.mode = mode;
    }

    /// Drops the subflows that have ended. It follows every call from outside, so no ID outlives one.
    pub fn reap(&mut self) {
        self.subflows.reap();
        if cfg!(debug_assertions) {
            self.check_invariants();
        }
    }

    fn check_invariants(&self) {
        let (outbound, is_opening) = (&self.outbound, self.phase == Phase::Opening);
        assert!(outbound.acked <= outbound.backlog.first_unsent());
        assert!(outbound.backlog.sent_end() <= outbound.queue.end());
        assert!(outbound.finishing || !(outbound.fin_sent || outbound.fin_acked));
        assert!(self.race.is_none() || (is_opening && self.role == Role::Client));
        assert!(!self.is_open() || !matches!(self.mode, Mode::Offered { .. }));
        assert!(!is_opening || self.mode.mpcb().is_none());
        assert!(is_opening || self.is_multipath() || self.subflows.len() <= 1);
        assert!(self.error().is_none() || self.subflows.is_empty());
        assert!(self.subflows.ready().count() <= self.config.max_subflows);
        // Without a subflow that works, only a deadline keeps it from lasting for ever.
        assert!(!self.is_open() || self.subflows.any_works() || self.give_up.deadline().is_some());
    }

    pub fn build_scheduler(&mut self, factory: &SchedulerFactory) {
        (self.planner).replace_scheduler(Guarded::build(factory), &mut self.outbound.backlog);
    }

    fn sending(&mut self) -> (&mut Planner, Sending<'_>) {
        let parts = Sending {
            config: &self.config,
            mode: &self.mode,
            loan: &self.loan,
            subflows: &mut self.subflows,
            outbound: &mut self.outbound,
        };
        (&mut self.planner, parts)
    }

    fn send_buffer<'a>(&'a self, common: &'a Common) -> SendBuffer<'a> {
        SendBuffer {
            config: &self.config,
            subflows: &self.subflows,
            outbound: &self.outbound,
            loan: &self.loan,
            memory: &common.memory,
        }
    }

    /// Call before the stream grows.
    fn prepare_to_append(&mut self, now: Instant, common: &mut Common) {
        if self.outbound.unacknowledged() == 0 {
            self.manager.on_activity(now);
            for subflow in self.subflows.working_mut() {
                common.paths.estimates.seed(now, &mut subflow.tcb);
            }
        }
        self.planner.is_stale = true;
    }

    fn wake_writer(&mut self, common: &mut Common) {
        if self.outbound.writer_waits && self.send_buffer(common).has_ample_room() {
            self.outbound.writer_waits = false;
            self.notify(common, Event::Writable);
        }
    }

    fn report_objects(&mut self, now: Instant, common: &mut Common) {
        let (id, is_wanted) = (self.id, !self.released);
        (self.outbound.objects).on_acked(now, self.outbound.acked, |report| {
            if is_wanted {
                common
                    .events
                    .push_back((id, Event::ObjectDelivered(report)));
            }
        });
    }

    /// The bytes of both streams so far.
    fn carried(&self) -> u64 {
        self.outbound.queue.end() + self.inbound.reassembly.next()
    }

    /// The payload that it buffers, in bytes.
    pub fn memory(&self) -> u64 {
        self.outbound.held() + self.inbound.reassembly.span() + self.held_on_subflows()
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
        memory.record(&mut self.loan, Buffer::Send, self.outbound.held());
    }

    /// Offers the peer as much window as the reader's pace and the endpoint's memory allow.
    fn open_window(&mut self, memory: &mut Memory) {
        let claim = self.inbound.claim();
        let mut size = memory.allow(&self.loan, Buffer::Receive, claim);
        if self.phase == Phase::Opening {
            // A SYN can offer no more (RFC 7323 2.2), and a flood of them should borrow little.
            size = size.min(u16::MAX.into());
        }
        if self.config.is_group_pending && self.config.group.is_none() {
            size = size.min(GUARANTEED_BUFFER);
        }
        self.inbound.open_window(size);
        self.record_memory(memory);
    }

    /// Puts each established subflow on its group's path. A join can show where the first one belongs.
    fn share_paths(&mut self, now: Instant, common: &Common) {
        let Some(group) = &self.config.group else {
            return self.mark_metered(common);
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
            let wakeup = common.wakeups.of(self.id.index);
            let share = &mut subflow.tcb.sender.share;
            share.set_tenant(self.outbound.tenant);
            share.join(now, group, &key, wakeup);
        }
        self.mark_metered(common);
    }

    /// A server that was told nothing leaves its paths as others in the group have marked them.
    fn mark_metered(&self, common: &Common) {
        for subflow in self.subflows.ready() {
            let (addresses, ip) = (&common.paths.addresses, subflow.path().local);
            let metered = match (self.role, &self.metered_ids) {
                (Role::Client, _) => addresses.is_metered(ip).then(|| addresses.reserve(ip)),
                (_, Some(ids)) => (ids.iter().find(|it| it.0 == subflow.remote_id)).map(|it| it.1),
                (_, None) => continue,
            };
            let share = &subflow.tcb.sender.share;
            share.set_metered(metered.is_some());
            share.set_reserve(metered.unwrap_or_default());
        }
    }

    fn add_subflow(&mut self, common: &mut Common, subflow: Subflow) {
        let FourTuple { local, remote } = subflow.tcb.tuple;
        tracing::trace!(id = self.id.index, %local, %remote, "subflow opening");
        let displaced = common.tuples.insert(subflow.tcb.tuple, self.id.index);
        debug_assert_eq!(displaced, None);
        self.subflows.insert(subflow);
    }

    /// Gives back the memory of past activity.
    fn shrink(&mut self) {
        self.outbound.queue.shrink();
        self.outbound.objects.shrink();
        self.inbound.reassembly.shrink();
        self.subflows.iter_mut().for_each(Subflow::shrink);
    }
}
