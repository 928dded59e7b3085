//! Opening a connection: the first subflow's handshake with MP_CAPABLE (RFC 8684 3.1).

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use mpstack_sched::Instant;

use super::close::reset_reason;
use super::keys::Key;
use super::{Connection, Ending, Inbound, Mode, Outbound, Phase, Planning, Role, Stage, Subflow};
use crate::congestion::{Flow, backed_off};
use crate::endpoint::Host;
use crate::memory::Loan;
use crate::path::race::{self, Race, Step};
use crate::path::{PathManager, Signals};
use crate::tcp::{PeerOffer, State, SubflowSeq, Tcb};
use crate::wire::mptcp::{Capable, reason};
use crate::wire::{Flags, FourTuple, Segment};
use crate::{ConnectionConfig, ConnectionId, Event, StreamError};

const OPEN_TIMEOUT: Duration = Duration::from_secs(30);
/// How often a server that has the keys is asked for a DSS.
const MAX_ASKS: u32 = 8;

/// A peer's request for a connection, from its SYN or from our cookie.
#[derive(Clone, Copy)]
pub(crate) struct Invitation {
    pub tuple: FourTuple,
    pub offer: PeerOffer,
    pub isn: u32,
    /// Our key, if both ends speak MPTCP.
    pub key: Option<Key>,
    pub checksum: bool,
}

/// A client cannot join or close until the server has shown that it has the keys. A server with
/// nothing to say does not do so by itself, so it is asked.
#[derive(Debug, Default)]
pub(super) struct Confirmation {
    pub ask_at: Option<Instant>,
    asked: u32,
    pub bare_answers: u8,
    /// Whether the path has ever let a DSS through to us.
    pub saw_dss: bool,
}

impl Connection {
    fn new(
        now: Instant,
        host: &mut Host,
        id: ConnectionId,
        role: Role,
        tuple: FourTuple,
        key: Option<Key>,
        config: Arc<ConnectionConfig>,
    ) -> Self {
        if let Some(key) = key {
            host.tokens.insert(key.token, id.index);
        }
        let mut loan = Loan::default();
        if let Some(group) = &config.group {
            host.memory.transfer(&mut loan, group);
        }
        let mut connection = Self {
            id,
            role,
            phase: Phase::Opening,
            mode: if key.is_some() {
                Mode::Multipath
            } else {
                Mode::PLAIN_FROM_START
            },
            tuple,
            local_key: key.unwrap_or_default(),
            remote_key: Key::default(),
            checksum: config.checksum,
            confirmed: false,
            has_joined: false,
            subflows: Vec::new(),
            outbound: Outbound::default(),
            inbound: Inbound::new(now, config.receive_buffer),
            loan,
            flow: Flow::new(config.priority),
            planning: Planning::new(config.scheduler.build()),
            race: None,
            paths: PathManager::default(),
            signals: Signals::default(),
            confirmation: Confirmation::default(),
            give_up: Some((
                now + config.timeout.min(OPEN_TIMEOUT),
                StreamError::TimedOut,
            )),
            peer_in_doubt_until: Instant::ZERO,
            last_data_at: now,
            reader_waits: true,
            released: role != Role::Client,
            config,
        };
        connection.open_window(&mut host.memory);
        connection
    }

    /// `tuple` lies on the best path to `remote`, or to another of that peer's addresses.
    pub fn connect(
        now: Instant,
        host: &mut Host,
        id: ConnectionId,
        remote: SocketAddr,
        tuple: FourTuple,
        config: Arc<ConnectionConfig>,
    ) -> Self {
        let key = config.multipath.then(|| host.new_key());
        let offers_mptcp = race::offers_mptcp(now, host, &config, tuple.into());
        let mut connection = Self::new(now, host, id, Role::Client, tuple, key, config);
        connection.race = Some(Box::new(Race::new(remote)));
        connection.send_syn(now, host, tuple, offers_mptcp);
        connection.paths.review_at = Some(now);
        connection
    }

    pub fn accept(
        now: Instant,
        host: &mut Host,
        id: ConnectionId,
        listener: SocketAddr,
        invitation: Invitation,
        config: Arc<ConnectionConfig>,
    ) -> Self {
        let Invitation {
            tuple,
            offer,
            isn,
            key,
            checksum,
        } = invitation;
        let mut connection =
            Self::new(now, host, id, Role::Server { listener }, tuple, key, config);
        connection.checksum = checksum;
        let tcb = Tcb::accept(
            now,
            host.opening(now, tuple, Some(isn)),
            &connection.config,
            offer,
        );
        connection.add_subflow(host, Subflow::new(now, tcb, Stage::First));
        connection
    }

    fn send_syn(&mut self, now: Instant, host: &mut Host, tuple: FourTuple, offers_mptcp: bool) {
        if let Some(race) = &mut self.race {
            race.on_sent(now, host, &self.config, tuple, offers_mptcp);
        }
        let tcb = Tcb::connect(now, host.opening(now, tuple, None), &self.config);
        self.add_subflow(host, Subflow::new(now, tcb, Stage::First));
    }

    /// Does what the race asks for.
    pub(crate) fn run_race(&mut self, now: Instant, host: &mut Host) {
        while let Some(race) = self.race.as_mut().filter(|_| self.phase == Phase::Opening) {
            match race.review(now, host, &self.config) {
                Step::Send {
                    route,
                    offers_mptcp,
                } => {
                    let Some(tuple) = host.free_tuple(route.local, route.remote) else {
                        self.paths.review_at = Some(now + Duration::from_secs(1));
                        return;
                    };
                    self.send_syn(now, host, tuple, offers_mptcp);
                }
                Step::Repeat(tuples) => (self.subflows.iter_mut())
                    .filter(|subflow| tuples.contains(&subflow.tcb.tuple))
                    .for_each(|subflow| subflow.tcb.repeat_syn()),
                Step::Settle(tuple) => {
                    self.stay_plain(host);
                    self.end_race(now, host, tuple);
                    self.subflows[0].tcb.receiver.ack_now();
                    self.establish(now, host);
                }
                Step::Fail(error) => self.fail(now, host, error, false),
                Step::Wait(until) => {
                    self.paths.review_at = until;
                    return;
                }
            }
        }
    }

    /// Leaves only the subflow that won.
    fn end_race(&mut self, now: Instant, host: &mut Host, winner: FourTuple) {
        if let Some(race) = self.race.take() {
            let failed = race.finish(now, host, &self.config, winner, self.is_multipath());
            self.paths.on_race_won(now, failed);
        }
        while let Some(loser) = (self.subflows.iter()).position(|s| s.tcb.tuple != winner) {
            self.end_subflow(now, host, loser, Ending::Reset(reason::UNSPECIFIED));
        }
        self.tuple = winner;
    }

    /// Whether a new connection to the same peer would probably be MPTCP, although this one is not.
    pub(super) fn could_bond(&self, now: Instant, host: &Host) -> bool {
        let may_do_better = |route| race::may_do_better(now, host, self.tuple.into(), route);
        self.role == Role::Client
            && self.is_open()
            && self.config.multipath
            && !self.is_multipath()
            && race::ranked_routes(now, host, &self.config, self.tuple.remote)
                .into_iter()
                .any(may_do_better)
    }

    /// MP_CAPABLE for a SYN or SYN-ACK.
    pub(super) fn capable_for_syn(&self, host: &Host, tcb: &Tcb) -> Option<Capable> {
        let is_answer = tcb.state() == State::SynReceived;
        let omits = (self.race.as_ref()).is_some_and(|race| !race.offers_mptcp(tcb.tuple));
        (self.is_multipath() && !omits).then(|| Capable {
            wants_checksum: self.checksum,
            denies_joins: is_answer && host.config.deny_initial_joins,
            sender_key: is_answer.then_some(self.local_key.value),
            ..Capable::default()
        })
    }

    /// MP_CAPABLE for the third packet, and for the first data in case that is lost.
    pub(super) fn capable_with_keys(&self) -> Capable {
        Capable {
            wants_checksum: self.checksum,
            sender_key: Some(self.local_key.value),
            receiver_key: Some(self.remote_key.value),
            ..Capable::default()
        }
    }

    /// Takes a segment for a subflow whose TCP handshake is under way. Returns whether the handshake
    /// completed and the segment has more to give.
    pub(super) fn on_handshake_segment(
        &mut self,
        now: Instant,
        host: &mut Host,
        index: usize,
        segment: &Segment<'_>,
    ) -> bool {
        let window = self.inbound.window();
        let Subflow { tcb, stage, .. } = &mut self.subflows[index];
        let (is_active, stage) = (tcb.state() == State::SynSent, *stage);
        if segment.flags.has(Flags::RST) {
            let is_valid = if is_active {
                tcb.acks_our_syn(segment)
            } else {
                tcb.seq_of(segment) == SubflowSeq::FIRST_DATA
            };
            if is_valid {
                let reason = reset_reason(segment);
                self.end_subflow(now, host, index, Ending::Refused { reason });
            }
            return false;
        }
        if segment.is_bare_syn() {
            if tcb.repeats_syn(segment) {
                tcb.repeat_syn();
            } else if is_active && stage == Stage::First && self.subflows.len() == 1 {
                // RFC 9293 3.5: a simultaneous open.
                self.subflows[index].tcb.on_syn(now, PeerOffer::of(segment));
                self.stay_plain(host);
                self.race = None;
            }
            return false;
        }
        if !tcb.acks_our_syn(segment) {
            if segment.flags.has(Flags::ACK) {
                host.refuse(segment, None);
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
                self.on_first_syn_ack(now, host, index, segment);
                false
            }
            (Stage::First, false) => self.on_first_ack(now, host, segment),
            _ => self.on_join_segment(now, host, index, segment),
        }
    }

    fn on_first_syn_ack(
        &mut self,
        now: Instant,
        host: &mut Host,
        index: usize,
        segment: &Segment<'_>,
    ) {
        let tuple = segment.tuple;
        let Some(race) = &mut self.race else { return };
        let subflow = &mut self.subflows[index];
        subflow.tcb.establish(now, segment);
        let answer = segment.options.capable();
        let Some(Capable {
            sender_key: Some(key),
            wants_checksum,
            denies_joins,
            ..
        }) = answer.filter(|_| race.offers_mptcp(tuple))
        else {
            subflow.stage = Stage::Held;
            subflow.tcb.receiver.on_ack_sent();
            race.on_plain_answer(now, tuple, subflow.tcb.sender.rtt.smoothed());
            return;
        };
        self.remote_key = Key::new(key);
        self.checksum |= wants_checksum;
        self.paths.first_address_takes_joins = !denies_joins;
        self.end_race(now, host, tuple);
        self.outbound.extend_window(0, segment.window.into());
        self.establish(now, host);
        // The application's first data usually brings the answer, so it gets a moment.
        self.confirmation.ask_at = Some(now + Duration::from_millis(1));
    }

    fn on_first_ack(&mut self, now: Instant, host: &mut Host, segment: &Segment<'_>) -> bool {
        match segment.options.capable().filter(|_| self.is_multipath()) {
            Some(Capable {
                sender_key: Some(theirs),
                receiver_key: Some(ours),
                ..
            }) if ours == self.local_key.value => {
                self.remote_key = Key::new(theirs);
                self.confirmed = true;
                // A Linux client joins only after it has seen a DATA_ACK.
                self.subflows[0].tcb.receiver.ack_now();
            }
            Some(_) => {
                self.end_subflow(now, host, 0, Ending::Reset(reason::MPTCP_ERROR));
                return false;
            }
            // Later data overtook the keys, which come again with the first.
            None if self.is_multipath()
                && segment.options.dss().is_some()
                && self.subflows[0].tcb.seq_of(segment) > SubflowSeq::FIRST_DATA =>
            {
                self.subflows[0].tcb.repeat_syn();
                return false;
            }
            None => self.stay_plain(host),
        }
        self.subflows[0].tcb.establish(now, segment);
        self.outbound.extend_window(0, segment.window.into());
        self.establish(now, host);
        self.announce_addresses(now, host);
        true
    }

    fn establish(&mut self, now: Instant, host: &mut Host) {
        self.subflows[0].local_backup = host.addresses.is_backup(self.tuple.local.ip());
        self.outbound.progress_at = now;
        self.phase = Phase::Open;
        self.open_window(&mut host.memory);
        match self.role {
            Role::Client => {
                host.counters.connections_opened += 1;
                self.notify(host, Event::Connected);
            }
            Role::Server { listener } => {
                host.counters.connections_accepted += 1;
                self.released = false;
                self.notify(host, Event::Accepted { listener });
            }
        }
        self.make_ready(now, host, 0);
    }

    pub(super) fn confirm(&mut self, now: Instant) {
        self.confirmed = true;
        if self.subflows[0].local_backup {
            self.signals.send_priority(now, self.tuple);
        }
    }

    pub(super) fn on_first_dss(&mut self, now: Instant) {
        self.confirmation.saw_dss = true;
        self.confirmation.ask_at = None;
        if self.role == Role::Client {
            self.paths.review_at = Some(now);
        }
        if !self.confirmed {
            self.confirm(now);
        }
    }

    /// Repeats the third packet, with a probe that the server must answer.
    pub(super) fn ask_for_confirmation(&mut self, now: Instant) {
        let Some(Subflow { tcb, .. }) = self.subflows.first_mut() else {
            return;
        };
        let is_hopeless = self.confirmed && self.confirmation.asked >= MAX_ASKS;
        if tcb.sender.scoreboard.next() == SubflowSeq::FIRST_DATA && !is_hopeless {
            if self.confirmation.asked > 0 {
                tcb.receiver.ack_now();
            }
            tcb.probe();
            self.confirmation.asked += 1;
            self.confirmation.ask_at =
                Some(now + backed_off(tcb.sender.rtt.timeout(), self.confirmation.asked));
        }
    }
}
