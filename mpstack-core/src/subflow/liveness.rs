//! Whether a subflow still works.
//!
//! A sender learns it from missing ACKs. A receiver, and anyone on an unused path, must ask: about
//! once a second while the connection carries data, and at the keepalive interval otherwise. In a
//! group, an answer to one subflow speaks for the others on its path, but each keeps its own NAT
//! mapping alive.

use std::time::Duration;

use mpstack_sched::Instant;

use crate::congestion::backed_off_from;
use crate::tcp::{Tcb, earliest};
use crate::wire::Segment;
use crate::wire::mptcp::reason;

/// With two probes until silence, a receiver notices a dead path within about 2 s.
const ACTIVE_PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// Backup links are usually metered.
const BACKUP_PROBE_INTERVAL: Duration = Duration::from_secs(10);
/// A backup or metered link is probed only once the connection has carried more than a few pings.
const COSTLY_PROBE_BYTES: u64 = 4096;
/// A subflow that has heard nothing for this many intervals probes even if others on its path get
/// answers: its own NAT mapping may be gone.
const SHARED_INTERVALS: u32 = 10;
/// Only a client can reopen a NAT, so a server waits this many keepalive intervals for it to ask.
const SERVER_KEEPALIVES: u32 = 3;
/// One unanswered probe may be chance loss.
const PROBES_UNTIL_SILENT: u32 = 2;
/// A silent subflow is reset after this long if another works.
const SILENT_LIFETIME: Duration = Duration::from_secs(15);
/// Or sooner, if it keeps this much acknowledged data from being freed.
const MAX_PINNED: u64 = 32 << 20;
const PINNED_CHECK_INTERVAL: Duration = Duration::from_millis(250);

/// What liveness needs to know of the subflow's place in its connection.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Circumstances {
    pub is_backup: bool,
    /// Whether it can take new data now.
    pub is_working: bool,
    /// Whether any subflow can.
    pub any_works: bool,
    pub last_data_at: Instant,
    /// The bytes of both streams so far.
    pub carried: u64,
    pub is_client: bool,
    /// Other connections count on it to notice when a free link fails.
    pub watches: bool,
    pub keepalive: Duration,
}

/// What a timer found.
#[derive(Debug, Default)]
pub(crate) struct TimerOutcome {
    pub is_silent: bool,
    /// When the last of several probes in a row left, none of which was answered.
    pub unanswered_at: Option<Instant>,
    /// The connection has carried nothing of late.
    pub is_idle: bool,
}

/// What a segment showed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Heard {
    /// It failed TCP's checks.
    Nothing,
    Peer,
    /// The subflow was silent, and works again.
    Recovery,
}

#[derive(Debug)]
pub(crate) struct Liveness {
    silent_since: Option<Instant>,
    /// The peer said that its address is gone, and has not been heard there since.
    is_withdrawn: bool,
    checked_at: Instant,
    /// While a probe is out: how many went unanswered before it.
    probe: Option<u32>,
    /// The timestamp that the answer will echo. The peer's own probe may arrive before that answer.
    probe_timestamp: Option<u32>,
    probed_at: Instant,
    /// The bytes that the connection had carried when the timer last sent a probe.
    carried: u64,
    /// How long the scheduler lets data go unacknowledged, if less than the retransmission timeout.
    pub patience: Option<Duration>,
}

impl Liveness {
    pub fn new(now: Instant) -> Self {
        Self {
            silent_since: None,
            is_withdrawn: false,
            checked_at: now,
            probe: None,
            probe_timestamp: None,
            probed_at: now,
            carried: 0,
            patience: None,
        }
    }

    pub fn is_silent(&self) -> bool {
        self.silent_since.is_some()
    }

    pub fn silent_since(&self) -> Option<Instant> {
        self.silent_since
    }

    pub fn fall_silent(&mut self, now: Instant) {
        self.silent_since.get_or_insert(now);
    }

    /// The peer has removed its address.
    pub fn withdraw(&mut self) {
        self.is_withdrawn = true;
    }

    /// Sends a keepalive probe, unless one is outstanding.
    pub fn probe(&mut self, now: Instant, tcb: &mut Tcb) {
        if self.probe.is_none() {
            self.send_probe(now, tcb, 0);
        }
    }

    fn send_probe(&mut self, now: Instant, tcb: &mut Tcb, unanswered: u32) {
        self.probe = Some(unanswered);
        self.probe_timestamp = Some(tcb.timestamp(now));
        self.probed_at = now;
        tcb.sender.share.on_probe(now);
        tcb.probe();
    }

    fn patience_ends(&self, tcb: &Tcb, around: Circumstances) -> Option<Instant> {
        let patience = (self.patience).filter(|_| around.is_working && !tcb.peer_is_full())?;
        Some(tcb.sender.waiting_since()? + patience)
    }

    fn probe_deadline(&self, tcb: &Tcb, around: Circumstances) -> Option<Instant> {
        let sender = &tcb.sender;
        if !sender.scoreboard.is_empty() {
            return None;
        }
        if let Some(unanswered) = self.probe {
            return Some(backed_off_from(
                self.probed_at,
                sender.rtt.timeout(),
                unanswered,
            ));
        }
        let interval = match around.is_backup {
            true => BACKUP_PROBE_INTERVAL,
            false => ACTIVE_PROBE_INTERVAL,
        };
        let own_turn = self.probed_at.max(sender.rtt.sampled_at()) + interval;
        if self.is_silent() {
            return Some(own_turn);
        }
        let keepalives = if around.is_client {
            1
        } else {
            SERVER_KEEPALIVES
        };
        let keepalive_at = tcb.last_received_at + around.keepalive * keepalives;
        let has_carried = around.last_data_at > self.probed_at;
        if !has_carried && !around.watches {
            return Some(keepalive_at);
        }
        let path = sender.share.signs_of_life();
        let vouched_at = if around.is_backup || path.is_metered {
            let is_busy = around.carried >= self.carried + COSTLY_PROBE_BYTES;
            if !is_busy || (around.is_backup && !around.is_client) {
                return Some(keepalive_at);
            }
            // Another subflow's outstanding probe counts too, or all would probe at once.
            path.answered_at.max(path.probed_at)
        } else {
            path.answered_at
        };
        let latest = keepalive_at.min(tcb.last_received_at + interval * SHARED_INTERVALS);
        Some(own_turn.max(latest.min(vouched_at + interval)))
    }

    pub fn deadline(&self, tcb: &Tcb, around: Circumstances) -> Option<Instant> {
        let may_be_dropped = self.is_silent() && around.any_works;
        let check_at = may_be_dropped.then(|| self.checked_at + PINNED_CHECK_INTERVAL);
        earliest(
            earliest(
                self.probe_deadline(tcb, around),
                self.patience_ends(tcb, around),
            ),
            check_at,
        )
    }

    /// `None` before the deadline.
    pub fn on_timer(
        &mut self,
        now: Instant,
        tcb: &mut Tcb,
        around: Circumstances,
    ) -> Option<TimerOutcome> {
        let is_due = |deadline: Option<Instant>| deadline.is_some_and(|at| at <= now);
        if !is_due(self.deadline(tcb, around)) {
            return None;
        }
        self.checked_at = now;
        let mut outcome = TimerOutcome {
            is_silent: is_due(self.patience_ends(tcb, around)),
            ..TimerOutcome::default()
        };
        if is_due(self.probe_deadline(tcb, around)) {
            let unanswered = self.probe.map_or(0, |count| count.saturating_add(1));
            if unanswered >= PROBES_UNTIL_SILENT {
                (outcome.is_silent, outcome.unanswered_at) = (true, Some(self.probed_at));
            }
            self.send_probe(now, tcb, unanswered);
            self.carried = around.carried;
            outcome.is_idle = now.since(around.last_data_at) >= ACTIVE_PROBE_INTERVAL / 2;
        }
        if outcome.is_silent {
            let sender = &mut tcb.sender;
            let since = sender.waiting_since();
            let since = since.unwrap_or(now.saturating_sub(sender.rtt.timeout()));
            sender.share.report_silence(now, since);
        }
        Some(outcome)
    }

    /// The MP_TCPRST reason for giving up a silent subflow beside one that works, if it is time.
    /// `acked` is the DATA_ACK.
    pub fn reason_to_reset(
        &self,
        now: Instant,
        tcb: &Tcb,
        acked: u64,
        memory_is_short: bool,
    ) -> Option<u8> {
        let since = self.silent_since?;
        let lifetime = match self.is_withdrawn {
            true => 2 * tcb.sender.rtt.timeout(),
            false => SILENT_LIFETIME,
        };
        let lowest = tcb.sender.scoreboard.lowest_offset();
        let pinned = lowest.map_or(0, |lowest| acked.saturating_sub(lowest));
        if pinned > MAX_PINNED || (pinned > 0 && memory_is_short) {
            return Some(reason::TOO_MUCH_OUTSTANDING);
        }
        (now.since(since) >= lifetime).then_some(reason::UNSPECIFIED)
    }

    /// A segment arrived on the subflow. It `delivered` if it acknowledged new data.
    pub fn on_segment(
        &mut self,
        now: Instant,
        tcb: &mut Tcb,
        segment: &Segment<'_>,
        delivered: bool,
    ) -> Heard {
        if tcb.last_received_at != now {
            return Heard::Nothing;
        }
        self.probe = None;
        self.time_probe(now, tcb, segment);
        // Hearing the peer proves only one direction, so data that is out must get through too.
        let works = delivered || tcb.sender.scoreboard.is_empty() || tcb.peer_is_full();
        if !(self.is_silent() && works) {
            return Heard::Peer;
        }
        (self.silent_since, self.is_withdrawn) = (None, false);
        Heard::Recovery
    }

    /// Takes the round trip from a segment that answers our probe.
    fn time_probe(&mut self, now: Instant, tcb: &mut Tcb, segment: &Segment<'_>) {
        let echo = segment.options.timestamp.map(|peer| peer.echo);
        let sample = now.since(self.probed_at);
        // If the answer was lost, later segments echo the same time, however late they are.
        let is_prompt = sample < tcb.sender.rtt.timeout()
            && segment.payload.is_empty()
            && tcb.seq_of(segment) >= tcb.receiver.next();
        if !is_prompt || echo.is_none() || self.probe_timestamp != echo {
            return;
        }
        self.probe_timestamp = None;
        // Amid other traffic the echo may answer a segment from earlier in the same millisecond.
        let floor = tcb.sender.rtt.minimum();
        let sample = match sample + Duration::from_millis(1) > floor {
            true => sample.max(floor),
            false => sample,
        };
        tcb.sender.on_rtt_sample(now, sample);
    }
}
