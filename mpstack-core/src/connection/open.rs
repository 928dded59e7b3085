//! Opening a connection: the first subflow's handshake with MP_CAPABLE (RFC 8684 3.1).

use std::net::SocketAddr;
use std::sync::Arc;

use mpstack_sched::Instant;

use super::give_up::GiveUp;
use super::mpcb::Mpcb;
use super::stall::StallTimer;
use super::{Connection, Inbound, Mode, Outbound, Phase, Planner, Role};
use crate::common::Common;
use crate::guarded::Guarded;
use crate::keys::Key;
use crate::memory::Loan;
use crate::path::{PathManager, Race, Signal, Signals, Step};
use crate::subflow::{Ending, Stage, Subflow, SubflowId, Subflows, reset_reason};
use crate::tcp::{PeerOffer, State, SubflowSeq, Tcb};
use crate::wire::mptcp::{Capable, reason};
use crate::wire::{Flags, FourTuple, Segment};
use crate::{ConnectionConfig, ConnectionId, Event};

/// A peer's request for a connection, from its SYN or from our cookie.
#[derive(Clone, Copy)]
pub(crate) struct SynRequest {
    pub tuple: FourTuple,
    pub offer: PeerOffer,
    pub isn: u32,
    /// Our key, if both ends speak MPTCP.
    pub key: Option<Key>,
    pub checksum: bool,
}

impl Connection {
    fn new(
        now: Instant,
        common: &mut Common,
        id: ConnectionId,
        role: Role,
        tuple: FourTuple,
        offer: Option<(Key, bool)>,
        mut config: Arc<ConnectionConfig>,
    ) -> Self {
        if let Some(factory) = config.controller.as_ref().map(|f| f.for_connection()) {
            Arc::make_mut(&mut config).controller = Some(factory);
        }
        let token = offer.map(|(key, _)| key.token);
        common.tokens.extend(token.map(|token| (token, id.index)));
        let mut loan = Loan::default();
        if let Some(group) = &config.group {
            common.memory.transfer(&mut loan, group);
        }
        let mut connection = Self {
            id,
            role,
            phase: Phase::Opening,
            mode: offer.map_or(Mode::PLAIN_FROM_START, |(local, checksum)| Mode::Offered {
                local,
                checksum,
            }),
            tuple,
            token,
            subflows: Subflows::default(),
            outbound: Outbound::new(config.priority),
            inbound: Inbound::new(now, config.receive_buffer),
            loan,
            planner: Planner::new(Guarded::build(&config.scheduler)),
            race: None,
            manager: PathManager::default(),
            signals: Signals::default(),
            metered_ids: None,
            stall: StallTimer::default(),
            give_up: GiveUp::opening(now, config.timeout),
            last_data_at: now,
            reader_waits: true,
            released: role != Role::Client,
            config,
        };
        connection.open_window(&mut common.memory);
        connection
    }

    /// `tuple` lies on the best path to `remote`, or to another of that peer's addresses.
    pub fn connect(
        now: Instant,
        common: &mut Common,
        id: ConnectionId,
        remote: SocketAddr,
        tuple: FourTuple,
        config: Arc<ConnectionConfig>,
    ) -> Self {
        let offer = config
            .multipath
            .then(|| (common.new_key(), config.checksum));
        let offers_mptcp = common.paths.should_offer_mptcp(now, &config, tuple.path());
        let mut connection = Self::new(now, common, id, Role::Client, tuple, offer, config);
        connection.race = Some(Box::new(Race::new(remote)));
        connection.send_syn(now, common, tuple, offers_mptcp);
        (connection.manager).on_first_syn(now, connection.config.join_delay);
        connection
    }

    pub fn accept(
        now: Instant,
        common: &mut Common,
        id: ConnectionId,
        listener: SocketAddr,
        request: SynRequest,
        config: Arc<ConnectionConfig>,
    ) -> Self {
        let SynRequest {
            tuple,
            offer,
            isn,
            key,
            checksum,
        } = request;
        let (role, key) = (Role::Server { listener }, key.map(|key| (key, checksum)));
        let mut connection = Self::new(now, common, id, role, tuple, key, config);
        let tcb = Tcb::accept(
            now,
            common.opening(now, tuple, Some(isn)),
            &connection.config,
            offer,
        );
        connection.add_subflow(common, Subflow::new(now, tcb, Stage::First));
        connection
    }

    fn send_syn(
        &mut self,
        now: Instant,
        common: &mut Common,
        tuple: FourTuple,
        offers_mptcp: bool,
    ) {
        if let Some(race) = &mut self.race {
            race.on_sent(now, &common.paths, &self.config, tuple, offers_mptcp);
        }
        let tcb = Tcb::connect(now, common.opening(now, tuple, None), &self.config);
        self.add_subflow(common, Subflow::new(now, tcb, Stage::First));
    }

    /// Does what the race asks for.
    pub(crate) fn run_race(&mut self, now: Instant, common: &mut Common) {
        while let Some(race) = self.race.as_mut().filter(|_| self.phase == Phase::Opening) {
            match race.review(now, &common.paths, &self.config) {
                Step::Send { path, offers_mptcp } => {
                    let Some(tuple) = common.free_tuple(path) else {
                        self.manager.review_at(None);
                        return self.manager.on_ports_exhausted(now);
                    };
                    self.send_syn(now, common, tuple, offers_mptcp);
                }
                Step::Repeat(tuples) => (self.subflows.iter_mut())
                    .filter(|subflow| tuples.contains(&subflow.tcb.tuple))
                    .for_each(|subflow| subflow.tcb.repeat_syn()),
                Step::Settle(tuple) => {
                    self.stay_plain(common);
                    if let Some(id) = self.subflows.find(&tuple) {
                        self.subflows[id].tcb.receiver.ack_now();
                        self.establish(now, common, id);
                    }
                }
                Step::Fail(error) => self.fail(now, common, error, false),
                Step::Wait(until) => return self.manager.review_at(until),
            }
        }
    }

    /// Leaves only the subflow that won.
    fn end_race(&mut self, now: Instant, common: &mut Common, winner: SubflowId) {
        self.tuple = self.subflows[winner].tcb.tuple;
        if let Some(race) = self.race.take() {
            let is_multipath = self.is_multipath();
            let failed = race.finish(
                now,
                &mut common.paths,
                &self.config,
                self.tuple,
                is_multipath,
            );
            self.manager.attempts.on_race_won(now, failed);
        }
        for loser in self.subflows.ids().filter(|&id| id != winner) {
            self.end_subflow(now, common, loser, Ending::Reset(reason::UNSPECIFIED));
        }
    }

    /// Whether a new connection to the same peer would probably be MPTCP, although this one is not.
    pub(super) fn could_bond(&self, now: Instant, common: &Common) -> bool {
        let may_do_better = |path| common.paths.may_do_better(now, self.tuple.path(), path);
        self.role == Role::Client
            && self.is_open()
            && self.config.multipath
            && !self.is_multipath()
            && common
                .paths
                .ranked(now, &self.config, self.tuple.remote)
                .into_iter()
                .any(may_do_better)
    }

    /// MP_CAPABLE for a SYN or SYN-ACK.
    pub(super) fn capable_for_syn(&self, common: &Common, tcb: &Tcb) -> Option<Capable> {
        let Mode::Offered { local, checksum } = self.mode else {
            return None;
        };
        let is_answer = tcb.state() == State::SynReceived;
        let omits = (self.race.as_ref()).is_some_and(|race| !race.offers_mptcp(tcb.tuple));
        (!omits).then(|| Capable {
            wants_checksum: checksum,
            denies_joins: is_answer && common.config.deny_initial_joins,
            sender_key: is_answer.then_some(local.value),
            ..Capable::default()
        })
    }

    /// Takes a segment for a subflow whose TCP handshake is under way. Returns whether the handshake
    /// completed and the segment has more to give.
    pub(super) fn on_handshake_segment(
        &mut self,
        now: Instant,
        common: &mut Common,
        id: SubflowId,
        segment: &Segment<'_>,
    ) -> bool {
        let window = self.inbound.window();
        let Subflow { tcb, stage, .. } = &mut self.subflows[id];
        let (is_active, stage) = (tcb.state() == State::SynSent, *stage);
        if segment.flags.has(Flags::RST) {
            let is_valid = if is_active {
                tcb.acks_our_syn(segment)
            } else {
                tcb.seq_of(segment) == SubflowSeq::FIRST_DATA
            };
            if is_valid {
                let reason = reset_reason(segment);
                self.end_subflow(now, common, id, Ending::Refused { reason });
            }
            return false;
        }
        if segment.is_bare_syn() {
            if tcb.repeats_syn(segment) {
                tcb.repeat_syn();
            } else if is_active && stage == Stage::First && self.subflows.len() == 1 {
                // RFC 9293 3.5: a simultaneous open.
                self.subflows[id].tcb.on_syn(now, PeerOffer::of(segment));
                self.stay_plain(common);
                self.race = None;
            }
            return false;
        }
        if !tcb.acks_our_syn(segment) {
            if segment.flags.has(Flags::ACK) {
                common.refuse(segment, None);
            }
            return false;
        }
        let is_expected = if is_active {
            segment.flags.has(Flags::SYN)
        } else {
            tcb.repeats_syn(segment)
                || (!segment.flags.has(Flags::SYN) && tcb.is_in_window(tcb.seq_of(segment), window))
        };
        match (stage, is_active) {
            _ if !is_expected => false,
            (Stage::First, true) => {
                self.on_first_syn_ack(now, common, id, segment);
                false
            }
            (Stage::First, false) => self.on_first_ack(now, common, id, segment),
            _ => self.on_join_segment(now, common, id, segment),
        }
    }

    fn on_first_syn_ack(
        &mut self,
        now: Instant,
        common: &mut Common,
        id: SubflowId,
        segment: &Segment<'_>,
    ) {
        let tuple = segment.tuple;
        let Some(race) = &mut self.race else { return };
        let subflow = &mut self.subflows[id];
        subflow.tcb.establish(now, segment);
        let answer = segment
            .options
            .capable()
            .filter(|_| race.offers_mptcp(tuple));
        let (Mode::Offered { local, checksum }, Some(answer), Some(key)) = (
            self.mode,
            answer,
            answer.and_then(|answer| answer.sender_key),
        ) else {
            subflow.stage = Stage::Held;
            subflow.tcb.receiver.on_ack_sent();
            return race.on_plain_answer(now, tuple, subflow.srtt());
        };
        let checksum = checksum || answer.wants_checksum;
        let mpcb = Mpcb::connected(now, local, Key::new(key), checksum);
        self.set_mode(Mode::Multipath(mpcb));
        self.manager.first_address_takes_joins = !answer.denies_joins;
        self.outbound.extend_window(0, segment.window.into());
        self.establish(now, common, id);
    }

    fn on_first_ack(
        &mut self,
        now: Instant,
        common: &mut Common,
        id: SubflowId,
        segment: &Segment<'_>,
    ) -> bool {
        let tcb = &mut self.subflows[id].tcb;
        if let Mode::Offered { local, checksum } = self.mode {
            match segment.options.capable() {
                Some(Capable {
                    sender_key: Some(theirs),
                    receiver_key: Some(ours),
                    ..
                }) if ours == local.value => {
                    // A Linux client joins only after it has seen a DATA_ACK.
                    tcb.receiver.ack_now();
                    let mpcb = Mpcb::accepted(local, Key::new(theirs), checksum);
                    self.set_mode(Mode::Multipath(mpcb));
                    self.signals.announce(now, &common.config.announced);
                }
                Some(_) => {
                    self.end_subflow(now, common, id, Ending::Reset(reason::MPTCP_ERROR));
                    return false;
                }
                // Later data overtook the keys, which come again with the first.
                None if segment.options.dss().is_some()
                    && tcb.seq_of(segment) > SubflowSeq::FIRST_DATA =>
                {
                    tcb.repeat_syn();
                    return false;
                }
                None => self.stay_plain(common),
            }
        }
        self.subflows[id].tcb.establish(now, segment);
        self.outbound.extend_window(0, segment.window.into());
        self.establish(now, common, id);
        true
    }

    fn establish(&mut self, now: Instant, common: &mut Common, id: SubflowId) {
        self.end_race(now, common, id);
        self.subflows[id].local_backup = common.paths.addresses.is_backup(self.tuple.local.ip());
        self.outbound.progress_at = now;
        self.set_phase(Phase::Open);
        self.open_window(&mut common.memory);
        match self.role {
            Role::Client => {
                common.counters.connections_opened += 1;
                self.notify(common, Event::Connected);
            }
            Role::Server { listener } => {
                common.counters.connections_accepted += 1;
                // The application already holds one that it has accepted by its SYN.
                match std::mem::take(&mut self.released) {
                    true => self.notify(common, Event::Accepted { listener }),
                    false => self.notify(common, Event::Connected),
                }
            }
        }
        self.make_ready(now, common, id);
    }

    /// An option has come that the peer can send only if it has both keys: a DSS, or else an ADD_ADDR.
    pub(super) fn confirm(&mut self, now: Instant, id: SubflowId, is_dss: bool) {
        let Some(mpcb) = self.mode.mpcb_mut().filter(|mpcb| !mpcb.saw_dss()) else {
            return;
        };
        // MP_CAPABLE has no flag for a backup.
        if !mpcb.is_confirmed() && self.subflows[id].local_backup {
            self.signals.send(now, Signal::Priority(self.tuple));
        }
        mpcb.confirm();
        if is_dss {
            mpcb.on_dss();
            if self.role == Role::Client {
                self.manager.review_by(now);
            }
        }
    }
}
