//! Building the next packet: handshakes, retransmissions, new data, and last the bare ACKs that no data
//! took along.

use std::ops::Range;

use mpstack_sched::{Flight, Instant};

use super::planner::Assignment;
use super::{Connection, Mode, reinjection};
use crate::Event;
use crate::common::Common;
use crate::subflow::{Stage, Subflow, SubflowId};
use crate::tcp::{Mapping, SubflowSeq};
use crate::transmit::Outgoing;
use crate::wire::mptcp::{Join, MptcpOption};
use crate::wire::{Header, dss_checksum};

impl Connection {
    /// Fills `out` and returns `true` if there is something to send.
    pub fn poll_transmit(&mut self, now: Instant, common: &mut Common, out: &mut Outgoing) -> bool {
        if self.manager.take_due_review(now, self.carried()) {
            self.review_paths(now, common);
        }
        let class = self.outbound.class();
        for id in self.subflows.ids() {
            let tcb = &mut self.subflows[id].tcb;
            self.planner.is_stale |= tcb.sender.share.begin_poll(now);
            let timestamp = tcb.timestamp(now);
            if let Some((mapping, range)) = tcb.sender.retransmission(now, timestamp, class) {
                common.counters.retransmitted_bytes += range.end - range.start;
                if let Some(path) = self.subflows[id].slot {
                    let mut flight = Flight::new(path, mapping.offsets(&range), now);
                    flight.is_repeat = true;
                    self.planner.on_resent(&flight);
                }
                let usable = self.planner.usable(&self.subflows);
                if reinjection::is_overdue(now, &self.subflows[id], range.start, usable) {
                    let missing = self.subflows[id].tcb.sender.scoreboard.take_missing();
                    missing.for_each(|range| self.outbound.reinject(range));
                }
                self.write_data(now, common, id, mapping, range, true, out);
                return true;
            }
        }
        self.admit_frames(now, common);
        if self.is_open() {
            let (planner, mut parts) = self.sending();
            if let Some(assignment) = planner.next_assignment(&mut parts, now, common) {
                self.send_assignment(now, common, assignment, out);
                if self.outbound.writer_waits && self.send_buffer(common).limits_unsent() {
                    self.wake_writer(common);
                }
                return true;
            }
            self.outbound
                .send_fin_if_owed(&self.mode, &mut self.subflows);
        }
        self.fail_if_panicked(now, common);
        let control = self.next_signal(now).or_else(|| {
            self.subflows
                .ids()
                .find_map(|id| self.next_control(now, common, id))
        });
        match &control {
            Some(header) => out.set_control(header),
            None => self.on_drained(now),
        }
        control.is_some()
    }

    /// Drops the frames that are overdue, and lets the next into the stream if its first byte can leave.
    fn admit_frames(&mut self, now: Instant, common: &mut Common) {
        let waiting = self.outbound.frames.len();
        if waiting == 0 {
            return;
        }
        self.outbound.frames.drop_overdue(now);
        while !self.outbound.frames.is_empty()
            && self.is_open()
            && self.outbound.backlog.unsent() == 0
            && self.outbound.reinjections.is_empty()
            && let (planner, mut parts) = self.sending()
            && planner.quickest_with_room(&mut parts, now).is_some()
        {
            let forecast = self
                .outbound
                .forecast(now, self.planner.usable(&self.subflows), 0);
            let is_idle = self.outbound.unacknowledged() == 0;
            if let Some(frame) = self.outbound.frames.next(now, &forecast, is_idle) {
                self.prepare_to_append(now, common);
                self.outbound.append_frame(now, frame);
                self.report_objects(now, common);
            }
        }
        for report in self.outbound.frames.take_dropped() {
            self.notify(common, Event::FrameDropped(report));
        }
        if self.outbound.frames.len() < waiting {
            self.wake_writer(common);
        }
    }

    fn on_drained(&mut self, now: Instant) {
        for subflow in self.subflows.iter_mut() {
            subflow.tcb.sender.on_nothing_to_send(now);
        }
        if self.is_open() {
            self.stall.arm(now, &self.outbound, &self.subflows);
        }
    }

    fn send_assignment(
        &mut self,
        now: Instant,
        common: &mut Common,
        assignment: Assignment,
        out: &mut Outgoing,
    ) {
        let Assignment {
            id,
            range,
            is_repeat,
        } = assignment;
        let (seq, length) = (
            self.subflows[id].scoreboard().next(),
            (range.end - range.start) as u16,
        );
        let checksum = (self.mode.mpcb().filter(|mpcb| mpcb.checksum)).map(|mpcb| {
            dss_checksum(
                mpcb.local.data_seq(range.start),
                seq.relative(),
                length,
                self.outbound.queue.slices(range.clone()),
            )
        });
        if is_repeat {
            self.outbound.repeated_end = self.outbound.repeated_end.max(range.end);
            self.outbound.duplicate_bytes += u64::from(length);
            common.counters.duplicate_bytes += u64::from(length);
        } else {
            self.outbound.classifier.on_sent(now, length.into());
            self.outbound.entitlement.on_sent(length.into());
            self.outbound.review_entitlement(now);
        }
        let mapping = Mapping {
            seq,
            offset: range.start,
            length,
            checksum,
        };
        let subflow = &mut self.subflows[id];
        subflow.send(
            now,
            mapping,
            common.paths.addresses.local_queue(subflow.path().local),
        );
        if let Some(path) = subflow.slot {
            let mut flight = Flight::new(path, range, now);
            flight.is_repeat = is_repeat;
            self.planner.on_sent(&flight);
        }
        self.write_data(now, common, id, mapping, seq..mapping.end(), is_repeat, out);
    }

    #[expect(
        clippy::too_many_arguments,
        reason = "the three contexts and the burst's four facts"
    )]
    fn write_data(
        &mut self,
        now: Instant,
        common: &mut Common,
        id: SubflowId,
        mapping: Mapping,
        part: Range<SubflowSeq>,
        is_repeat: bool,
        out: &mut Outgoing,
    ) {
        let option = self.data_option(id, mapping);
        let backlog = &self.outbound.backlog;
        let subflow = &mut self.subflows[id];
        let more_is_tagged = subflow.slot.is_some_and(|path| {
            backlog.tagged(path) > 0 || (!self.mode.has_joined() && backlog.unsent() > 0)
        });
        // The peer must not delay its ACK for a segment that waits for another turn.
        let push = is_repeat || !more_is_tagged || subflow.tcb.sender.share.is_contended();
        let window = self.inbound.window();
        let mut header = subflow.tcb.data_header(now, part.start, push, window);
        header.options.mptcp.extend(option);
        out.set_data(
            &header,
            mapping.offsets(&part),
            subflow.tcb.sender.mss(),
            is_repeat,
        );
        common
            .paths
            .addresses
            .count_sent(header.tuple.local.ip(), part.end - part.start);
        self.last_data_at = now;
    }

    fn data_option(&self, id: SubflowId, mapping: Mapping) -> Option<MptcpOption> {
        match &self.mode {
            Mode::Plain { fallback, .. } => (fallback.as_ref())
                .filter(|fallback| fallback.first_seq == mapping.seq)?
                .infinite_mapping(&self.subflows[id]),
            mode => Some(mode.mpcb()?.data_option(self.inbound.ack_offset(), mapping)),
        }
    }

    fn next_control(&mut self, now: Instant, common: &Common, id: SubflowId) -> Option<Header> {
        let window = self.inbound.window();
        let Subflow {
            tcb,
            stage,
            data_fin_due,
            ..
        } = &mut self.subflows[id];
        if *stage == Stage::Held {
            return None;
        }
        let retry_is_due = tcb.take_retry(now);
        if tcb.is_opening() {
            let mut syn = retry_is_due.then(|| tcb.syn(now, window))?;
            let subflow = &self.subflows[id];
            syn.options.mptcp.extend(match subflow.stage {
                Stage::Joining {
                    local_nonce,
                    remote_nonce,
                } => (self.mode.mpcb())
                    .map(|mpcb| mpcb.join_for_syn(subflow, local_nonce, remote_nonce))
                    .map(MptcpOption::Join),
                _ => self
                    .capable_for_syn(common, &subflow.tcb)
                    .map(MptcpOption::Capable),
            });
            return Some(syn);
        }
        if let Stage::AwaitingAck { hmac } = *stage {
            let mut ack =
                (retry_is_due || tcb.receiver.ack_is_due(now)).then(|| tcb.ack(now, window))?;
            ack.options
                .mptcp
                .push(MptcpOption::Join(Join::Ack { hmac }));
            return Some(ack);
        }
        let sends_data_fin =
            !retry_is_due && std::mem::take(data_fin_due) && !self.outbound.fin_acked;
        let answers_fail =
            (self.mode.fallback_mut()).is_some_and(|f| f.fail_answer_due == Some(true));
        let mut header = if retry_is_due {
            tcb.fin(now, window)
        } else if sends_data_fin
            || answers_fail
            || tcb.receiver.ack_is_due(now)
            || tcb.owes_window_update(window)
        {
            tcb.ack(now, window)
        } else {
            tcb.take_probe(now, window)?
        };
        let has_blocks = !header.options.sack.is_empty();
        let options = &mut header.options.mptcp;
        let ack_offset = self.inbound.ack_offset();
        match &mut self.mode {
            Mode::Multipath(mpcb) if !mpcb.is_confirmed() => {
                options.push(MptcpOption::Capable(mpcb.capable()))
            }
            Mode::Multipath(mpcb) if sends_data_fin => {
                options.push(mpcb.data_fin(ack_offset, self.outbound.queue.end()))
            }
            Mode::Multipath(mpcb) => options.push(mpcb.data_ack(ack_offset)),
            Mode::Failing(mpcb, failure) => {
                options.extend([mpcb.data_ack(ack_offset), mpcb.fail(failure.offset)])
            }
            Mode::Plain {
                incoming,
                fallback: Some(fallback),
            } if answers_fail => {
                fallback.fail_answer_due = Some(false);
                options.push(fallback.mpcb.fail(incoming.offset));
            }
            Mode::Plain {
                fallback: Some(fallback),
                ..
            } if !has_blocks => options.extend(fallback.infinite_mapping(&self.subflows[id])),
            Mode::Plain { .. } | Mode::Offered { .. } => {}
        }
        Some(header)
    }
}
