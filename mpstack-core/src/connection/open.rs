//! Opening a connection: the first subflow's handshake with MP_CAPABLE (RFC 8684 3.1).

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use mpstack_sched::Instant;

use super::keys::Key;
use super::{Connection, Ending, Inbound, Mode, Outbound, Phase, Planning, Role, Stage, Subflow};
use crate::endpoint::Host;
use crate::path::{PathManager, Signals};
use crate::tcp::{PeerOffer, State, SubflowSeq, Tcb, backed_off};
use crate::wire::mptcp::{Capable, reason};
use crate::wire::{Flags, FourTuple, Segment};
use crate::{ConnectionConfig, ConnectionId, Event, StreamError};

const OPEN_TIMEOUT: Duration = Duration::from_secs(30);
/// The next address is tried when the last has not answered for this long, as in RFC 8305.
const RACE_DELAY: Duration = Duration::from_millis(250);
/// Some firewalls drop SYNs with unknown options. From this attempt on, every second SYN has none.
const FIRST_PLAIN_SYN: u32 = 3;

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
        Self {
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
            inbound: Inbound::new(now, config.receive_buffer, host.memory_is_short()),
            planning: Planning::new(config.scheduler.build()),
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
        }
    }

    pub fn connect(
        now: Instant,
        host: &mut Host,
        id: ConnectionId,
        tuple: FourTuple,
        config: Arc<ConnectionConfig>,
    ) -> Self {
        // The best address strips options only if all do, and then MPTCP would fail after the handshake.
        let multipath = config.multipath && !host.addresses.lately_stripped(now, tuple.local.ip());
        let key = multipath.then(|| host.new_key());
        let mut connection = Self::new(now, host, id, Role::Client, tuple, key, config);
        connection.send_syn(now, host, tuple);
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

    fn send_syn(&mut self, now: Instant, host: &mut Host, tuple: FourTuple) {
        let opening = host.opening(now, tuple, None);
        let expected = opening
            .known_rtt
            .map_or(RACE_DELAY, |rtt| (rtt * 3).max(Duration::from_millis(50)));
        // A backup link is usually metered, so a slow answer alone is no reason to open through it.
        let next = self.untried_address(now, host, Some(tuple.local.ip()));
        let next_is_backup = next.is_some_and(|ip| host.addresses.is_backup(ip));
        let delay = if next_is_backup {
            expected.max(2 * RACE_DELAY)
        } else {
            expected.min(RACE_DELAY)
        };
        self.paths.review_at = next.map(|_| now + delay);
        self.add_subflow(
            host,
            Subflow::new(now, Tcb::connect(now, opening, &self.config), Stage::First),
        );
    }

    fn untried_address(
        &self,
        now: Instant,
        host: &Host,
        besides: Option<IpAddr>,
    ) -> Option<IpAddr> {
        let is_tried = |ip| {
            besides == Some(ip)
                || self
                    .subflows
                    .iter()
                    .any(|subflow| subflow.tcb.tuple.local.ip() == ip)
        };
        host.best_address(now, self.tuple.remote, &self.config, |ip| !is_tried(ip))
    }

    /// No link is the master: SYNs race from one address after another, and the first answer wins.
    pub(crate) fn race_next_address(&mut self, now: Instant, host: &mut Host) {
        if let Some(tuple) = self
            .untried_address(now, host, None)
            .and_then(|ip| host.free_tuple(ip, self.tuple.remote))
        {
            self.send_syn(now, host, tuple);
        }
    }

    /// MP_CAPABLE for a SYN or SYN-ACK.
    pub(super) fn capable_for_syn(&self, host: &Host, tcb: &Tcb) -> Option<Capable> {
        let is_answer = tcb.state() == State::SynReceived;
        let omits = !is_answer && tcb.retries() >= FIRST_PLAIN_SYN && tcb.retries() % 2 == 1;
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
                self.end_subflow(now, host, index, Ending::Refused);
            }
            return false;
        }
        if segment.is_bare_syn() {
            if tcb.repeats_syn(segment) {
                tcb.repeat_syn_ack();
            } else if is_active && stage == Stage::First && self.subflows.len() == 1 {
                // RFC 9293 3.5: a simultaneous open.
                self.subflows[index].tcb.on_syn(now, PeerOffer::of(segment));
                self.stay_plain(host);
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
        for overtaken in &self.subflows[..index] {
            host.addresses
                .note_unanswered(overtaken.tcb.tuple.local.ip(), overtaken.created_at);
        }
        self.subflows.swap(0, index);
        while self.subflows.len() > 1 {
            self.end_subflow(now, host, 1, Ending::Vanished);
        }
        self.tuple = segment.tuple;
        let answer = segment.options.capable().filter(|_| self.is_multipath());
        if self.is_multipath() {
            host.estimates
                .note_mptcp(now, &segment.tuple, answer.is_some());
        }
        match answer {
            Some(Capable {
                sender_key: Some(key),
                wants_checksum,
                denies_joins,
                ..
            }) => {
                self.remote_key = Key::new(key);
                self.checksum |= wants_checksum;
                self.paths.first_address_takes_joins = !denies_joins;
            }
            _ => self.stay_plain(host),
        }
        self.establish(now, host, segment);
        if self.is_multipath() {
            // The application's first data usually brings the answer, so it gets a moment.
            self.confirmation.ask_at = Some(now + Duration::from_millis(1));
        }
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
                self.subflows[0].tcb.repeat_syn_ack();
                return false;
            }
            None => self.stay_plain(host),
        }
        self.establish(now, host, segment);
        self.announce_addresses(now, host);
        true
    }

    fn establish(&mut self, now: Instant, host: &mut Host, segment: &Segment<'_>) {
        self.subflows[0].tcb.establish(now, segment);
        self.subflows[0].local_backup = host.addresses.is_backup(self.tuple.local.ip());
        self.outbound.extend_window(0, segment.window.into());
        self.outbound.progress_at = now;
        self.phase = Phase::Open;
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
        self.confirmation.ask_at = None;
        self.paths.review_at = Some(now);
        if self.subflows[0].local_backup {
            self.signals.send_priority(now, self.tuple);
        }
    }

    /// Repeats the third packet, with a probe that the server must answer.
    pub(super) fn ask_for_confirmation(&mut self, now: Instant) {
        let Some(Subflow { tcb, .. }) = self.subflows.first_mut() else {
            return;
        };
        if tcb.sender.scoreboard.next() == SubflowSeq::FIRST_DATA {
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
