//! Whether a subflow still works.
//!
//! A sender learns it from missing ACKs. A receiver, and anyone on an unused path, must ask: about
//! once a second while the connection carries data, and at the keepalive interval otherwise.

use std::time::Duration;

use mpstack_sched::Instant;

use crate::PathChange;
use crate::congestion::backed_off;
use crate::connection::{Connection, Ending, Role, Stage, Subflow};
use crate::endpoint::Host;
use crate::tcp::earliest;
use crate::wire::Segment;
use crate::wire::mptcp::reason;

const ACTIVE_PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// Backup links are usually metered.
const BACKUP_PROBE_INTERVAL: Duration = Duration::from_secs(10);
const PROBES_UNTIL_SILENT: u32 = 2;
/// A silent subflow is reset after this long if another works.
const SILENT_LIFETIME: Duration = Duration::from_secs(15);
/// Or sooner, if it keeps this much acknowledged data from being freed.
const MAX_PINNED: u64 = 32 << 20;
const PINNED_CHECK_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Debug)]
pub(crate) struct Liveness {
    silent_since: Option<Instant>,
    /// The peer said that its address is gone, and has not been heard there since.
    pub(super) is_withdrawn: bool,
    checked_at: Instant,
    /// While a probe is out: how many went unanswered before it.
    probe: Option<u32>,
    /// The timestamp that the answer will echo. The peer's own probe may arrive before that answer.
    probe_timestamp: Option<u32>,
    probed_at: Instant,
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
            patience: None,
        }
    }

    pub fn is_silent(&self) -> bool {
        self.silent_since.is_some()
    }

    pub fn silent_since(&self) -> Option<Instant> {
        self.silent_since
    }
}

impl Subflow {
    /// Asks for a sign of life, unless the question is already out.
    pub fn probe(&mut self, now: Instant) {
        if self.liveness.probe.is_none() {
            self.send_probe(now, 0);
        }
    }

    fn send_probe(&mut self, now: Instant, unanswered: u32) {
        self.liveness.probe = Some(unanswered);
        self.liveness.probe_timestamp = Some(self.tcb.timestamp(now));
        self.liveness.probed_at = now;
        self.tcb.probe();
    }

    fn patience_ends(&self) -> Option<Instant> {
        let patience = self
            .liveness
            .patience
            .filter(|_| self.is_working() && !self.tcb.peer_is_full())?;
        Some(self.tcb.sender.waiting_since()? + patience)
    }
}

impl Connection {
    fn probe_deadline(&self, subflow: &Subflow) -> Option<Instant> {
        let (liveness, sender) = (&subflow.liveness, &subflow.tcb.sender);
        if !sender.scoreboard.is_empty() {
            return None;
        }
        if let Some(unanswered) = liveness.probe {
            return Some(liveness.probed_at + backed_off(sender.rtt.timeout(), unanswered));
        }
        if self.last_data_at > liveness.probed_at || liveness.is_silent() {
            let interval = if subflow.is_backup() {
                BACKUP_PROBE_INTERVAL
            } else {
                ACTIVE_PROBE_INTERVAL
            };
            return Some(liveness.probed_at.max(sender.rtt.sampled_at()) + interval);
        }
        // Only a client can reopen a NAT, and its probes spare the server from asking.
        let keepalive = self.config.keepalive * if self.role == Role::Client { 1 } else { 3 };
        Some(subflow.tcb.last_received_at + keepalive)
    }

    pub fn liveness_deadline(&self, subflow: &Subflow) -> Option<Instant> {
        if subflow.stage != Stage::Ready || !self.is_open() {
            return None;
        }
        let may_be_dropped = subflow.liveness.is_silent() && self.has_working_subflow();
        let check_at = may_be_dropped.then(|| subflow.liveness.checked_at + PINNED_CHECK_INTERVAL);
        earliest(
            earliest(self.probe_deadline(subflow), subflow.patience_ends()),
            check_at,
        )
    }

    pub fn on_liveness_timer(&mut self, now: Instant, host: &mut Host, index: usize) {
        if self
            .liveness_deadline(&self.subflows[index])
            .is_none_or(|at| now < at)
        {
            return;
        }
        let mut is_silent = self.subflows[index]
            .patience_ends()
            .is_some_and(|at| at <= now);
        if self
            .probe_deadline(&self.subflows[index])
            .is_some_and(|at| at <= now)
        {
            let subflow = &mut self.subflows[index];
            let unanswered = subflow
                .liveness
                .probe
                .map_or(0, |unanswered| unanswered.saturating_add(1));
            if unanswered >= PROBES_UNTIL_SILENT {
                host.addresses
                    .note_unanswered(subflow.tcb.tuple.local.ip(), subflow.liveness.probed_at);
                is_silent = true;
            }
            subflow.send_probe(now, unanswered);
            if now.since(self.last_data_at) >= ACTIVE_PROBE_INTERVAL / 2 {
                self.shrink();
            }
        }
        if is_silent {
            let sender = &mut self.subflows[index].tcb.sender;
            let since = sender.waiting_since();
            let since = since.unwrap_or(now.saturating_sub(sender.rtt.timeout()));
            sender.share.report_silence(now, since);
            self.fall_silent(now, host, index);
        }
        self.drop_if_hopeless(now, host, index);
    }

    fn drop_if_hopeless(&mut self, now: Instant, host: &mut Host, index: usize) {
        self.subflows[index].liveness.checked_at = now;
        let subflow = &self.subflows[index];
        let Some(since) = subflow
            .liveness
            .silent_since
            .filter(|_| self.has_working_subflow())
        else {
            return;
        };
        let lifetime = match subflow.liveness.is_withdrawn {
            true => 2 * subflow.tcb.sender.rtt.timeout(),
            false => SILENT_LIFETIME,
        };
        let pinned = subflow
            .tcb
            .sender
            .scoreboard
            .lowest_offset()
            .map_or(0, |lowest| self.outbound.acked.saturating_sub(lowest));
        if pinned > MAX_PINNED || (pinned > 0 && host.memory.is_short()) {
            self.end_subflow(
                now,
                host,
                index,
                Ending::Reset(reason::TOO_MUCH_OUTSTANDING),
            );
        } else if now.since(since) >= lifetime {
            self.end_subflow(now, host, index, Ending::Reset(reason::UNSPECIFIED));
        }
    }

    pub fn fall_silent(&mut self, now: Instant, host: &mut Host, index: usize) {
        if self.subflows[index].liveness.is_silent() || !self.is_open() {
            return;
        }
        self.subflows[index].liveness.silent_since = Some(now);
        self.set_reinjected(index, true);
        self.notify(host, self.subflows[index].event(PathChange::Silent));
        self.on_paths_changed(now);
    }

    /// A segment arrived on the subflow. It `delivered` if it acknowledged new data.
    pub fn on_heard(
        &mut self,
        now: Instant,
        host: &mut Host,
        index: usize,
        segment: &Segment<'_>,
        delivered: bool,
    ) {
        let Subflow { tcb, liveness, .. } = &mut self.subflows[index];
        if tcb.last_received_at != now {
            return;
        }
        liveness.probe = None;
        let echo = segment.options.timestamp.map(|peer| peer.echo);
        // If the answer was lost, later segments echo the same time, however late they are.
        let is_prompt = now.since(liveness.probed_at) < tcb.sender.rtt.timeout()
            && segment.payload.is_empty()
            && tcb.seq_of(segment) >= tcb.receiver.next();
        if is_prompt
            && liveness
                .probe_timestamp
                .take_if(|sent| echo == Some(*sent))
                .is_some()
        {
            let sample = now.since(liveness.probed_at);
            // Amid other traffic the echo may answer a segment from earlier in the same millisecond.
            let floor = tcb.sender.rtt.minimum();
            tcb.sender.on_rtt_sample(
                now,
                if sample + Duration::from_millis(1) > floor {
                    sample.max(floor)
                } else {
                    sample
                },
            );
        }
        host.addresses
            .note_heard(now, tcb.tuple.local.ip(), tcb.sender.rtt.smoothed());
        // Hearing the peer proves only one direction, so data that is out must get through too.
        if liveness.is_silent()
            && (delivered || tcb.sender.scoreboard.is_empty() || tcb.peer_is_full())
        {
            (liveness.silent_since, liveness.is_withdrawn) = (None, false);
            self.set_reinjected(index, false);
            for other in 0..self.subflows.len() {
                if self.subflows[other].liveness.is_silent() {
                    self.set_reinjected(other, true);
                }
            }
            self.notify(host, self.subflows[index].event(PathChange::Recovered));
            self.on_paths_changed(now);
        }
    }
}
