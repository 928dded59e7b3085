//! The way of an arriving segment: TCP's checks, then MPTCP's options, then its payload.

use arrayvec::ArrayVec;
use mpstack_sched::{Instant, MAX_PATHS};

use super::Connection;
use super::intake::{Intake, Undeliverable};
use crate::common::Common;
use crate::congestion::Sibling;
use crate::subflow::{Ending, Stage, Subflow, SubflowId, reset_reason};
use crate::tcp::{Accepted, Arrival};
use crate::wire::mptcp::{Join, MptcpOption, reason};
use crate::wire::{Flags, IcmpCause, IcmpError, Segment};
use crate::{Event, StreamError};

impl Connection {
    pub fn on_segment(&mut self, now: Instant, common: &mut Common, segment: &Segment<'_>) {
        self.take_segment(now, common, segment);
        self.run_race(now, common);
    }

    fn take_segment(&mut self, now: Instant, common: &mut Common, segment: &Segment<'_>) {
        let Some(id) = self.subflows.find(&segment.tuple) else {
            return;
        };
        if self.subflows[id].stage == Stage::Held {
            let tcb = &self.subflows[id].tcb;
            if segment.flags.has(Flags::RST) && tcb.seq_of(segment) == tcb.receiver.next() {
                self.end_subflow(now, common, id, Ending::Refused { reason: None });
            }
            return;
        }
        if self.subflows[id].tcb.is_opening()
            && !self.on_handshake_segment(now, common, id, segment)
        {
            return;
        }
        let siblings = self.siblings(id);
        match self.subflows[id].tcb.on_segment(
            now,
            segment,
            self.inbound.offered_window(),
            &siblings,
        ) {
            Arrival::Ignored => self.on_heard(now, common, id, segment, false),
            Arrival::Reset { exact } => self.on_reset(now, common, id, segment, exact),
            Arrival::Accepted(accepted) => {
                self.on_accepted(now, common, id, segment, &accepted);
                self.after_input(now, common);
            }
        }
    }

    pub fn on_icmp(&mut self, now: Instant, common: &mut Common, error: &IcmpError) {
        let Some(id) = self.subflows.find(&error.tuple) else {
            return;
        };
        let tcb = &mut self.subflows[id].tcb;
        match error.cause {
            IcmpCause::TooBig { mtu } => tcb.on_too_big(now, error.seq, mtu),
            // RFC 5927 4.1 and 5.2: it must quote our SYN, and it ends no established subflow.
            IcmpCause::Unreachable(cause) if tcb.awaits_answer_to(error.seq) => {
                self.end_subflow(now, common, id, Ending::Unreachable(cause));
                self.run_race(now, common);
            }
            IcmpCause::Unreachable(_) => {}
        }
    }

    fn siblings(&self, id: SubflowId) -> ArrayVec<Sibling, MAX_PATHS> {
        if !self.config.congestion_control.is_coupled() {
            return ArrayVec::new();
        }
        let is_backup = self.subflows[id].is_backup();
        (self.subflows.working())
            .filter(|other| other.id() != id && other.is_backup() == is_backup)
            .map(|other| other.tcb.sender.share.as_sibling())
            .collect()
    }

    fn is_fast_close(&self, option: &MptcpOption) -> bool {
        (self.mode.mpcb()).is_some_and(|mpcb| mpcb.is_fast_close(option))
    }

    fn on_reset(
        &mut self,
        now: Instant,
        common: &mut Common,
        id: SubflowId,
        segment: &Segment<'_>,
        exact: bool,
    ) {
        let options = &segment.options.mptcp;
        // Our key proves more than an exact sequence number does.
        if options.iter().any(|option| self.is_fast_close(option)) {
            self.fail(now, common, StreamError::Reset, false);
        } else if exact {
            let reason = reset_reason(segment);
            self.end_subflow(now, common, id, Ending::PeerReset { reason });
        }
    }

    fn on_accepted(
        &mut self,
        now: Instant,
        common: &mut Common,
        id: SubflowId,
        segment: &Segment<'_>,
        accepted: &Accepted<'_>,
    ) {
        if matches!(self.subflows[id].stage, Stage::AwaitingAck { .. })
            && (segment.options.mptcp.is_empty() || !self.complete_join(now, common, id))
        {
            return;
        }
        self.on_heard(now, common, id, segment, accepted.ack.delivered > 0);
        let subflow = &mut self.subflows[id];
        if let Some(slot) = subflow.slot {
            let ack = accepted.ack.for_scheduler(slot, now);
            if let Some(ack) = &ack {
                let sender = &subflow.tcb.sender;
                (subflow.gauge).on_ack(ack, sender.rtt.minimum(), sender.mss());
            }
            (self.planner).on_ack(ack, accepted.ack.congested.then_some((slot, now)));
        }
        if accepted.ack.advanced {
            common.paths.share_estimates(now, subflow);
        }
        // Each of these steps may end the subflow.
        self.on_options(now, common, id, segment, accepted);
        if self.subflows.is_live(id) {
            self.check_options_arrive(now, common, id, segment, accepted);
        }
        if self.subflows.is_live(id) {
            self.receive(now, common, id, segment, accepted);
        }
        if self.subflows.is_live(id) {
            self.follow_tcp_state(now, common, id);
        }
    }

    fn receive(
        &mut self,
        now: Instant,
        common: &mut Common,
        id: SubflowId,
        segment: &Segment<'_>,
        accepted: &Accepted<'_>,
    ) {
        let mut intake = Intake {
            mode: &self.mode,
            subflow: &mut self.subflows[id],
            inbound: &mut self.inbound,
        };
        let Some(taken) = intake.take(now, segment, accepted) else {
            return;
        };
        self.last_data_at = now;
        (common.paths.addresses).count_received(segment.tuple.local.ip(), taken as u64);
        match intake.deliver_held() {
            Ok(()) => {}
            Err(Undeliverable::Unmapped) => {
                self.end_subflow(now, common, id, Ending::Reset(reason::MIDDLEBOX))
            }
            Err(Undeliverable::BadChecksum(mapping)) => {
                self.on_bad_checksum(now, common, id, mapping)
            }
        }
        // The DATA_FIN may have come earlier, on another subflow.
        if self.inbound.is_complete() {
            self.subflows[id].tcb.receiver.ack_now();
        }
    }

    fn follow_tcp_state(&mut self, now: Instant, common: &mut Common, id: SubflowId) {
        if self.mode.is_plain() {
            self.follow_plain_subflow(now, common, id);
        } else if self.subflows[id].tcb.peer_closed() && !self.needs_half_closed(id) {
            self.retire(now, id);
        }
        if self.subflows[id].tcb.is_finished() {
            self.close_if_done(now, common);
            if self.subflows.is_live(id) {
                self.end_subflow(now, common, id, Ending::Finished);
            }
        }
    }

    /// RFC 8684 3.3.3: a FIN ends only its subflow. But after a DATA_FIN it may be the peer's way to
    /// half-close, and the peer then awaits our data on it.
    fn needs_half_closed(&self, id: SubflowId) -> bool {
        let takes_over = |other: &Subflow| other.is_working() && !other.tcb.peer_closed();
        self.is_open()
            && self.inbound.has_end()
            && self.subflows[id].slot.is_some()
            && !self.subflows.iter().any(takes_over)
    }

    fn on_options(
        &mut self,
        now: Instant,
        common: &mut Common,
        id: SubflowId,
        segment: &Segment<'_>,
        accepted: &Accepted<'_>,
    ) {
        let options = &segment.options.mptcp;
        let Some(mpcb) = self.mode.mpcb() else {
            if (options.iter()).any(|option| matches!(option, MptcpOption::Fail { .. })) {
                self.answer_fail_again();
            }
            return;
        };
        if !mpcb.has_checksum_as_agreed(segment) {
            return self.end_subflow(now, common, id, Ending::Reset(reason::MPTCP_ERROR));
        }
        let local_key = mpcb.local;
        for option in options {
            if !self.subflows.is_live(id) || self.mode.is_plain() {
                return;
            }
            match option {
                MptcpOption::Dss(dss) => {
                    self.confirm(now, id, true);
                    if let Some(offset) = dss
                        .data_ack
                        .and_then(|ack| local_key.offset(ack, self.outbound.acked))
                    {
                        self.on_data_ack(now, common, offset, accepted.window);
                    }
                    if dss.mapping.is_some_and(|mapping| mapping.length == 0) {
                        self.on_infinite_mapping(now, common, id);
                    }
                }
                // These repeat until they are answered, so our answer was lost or is still to come.
                MptcpOption::Capable(_) | MptcpOption::Join(Join::Ack { .. }) => {
                    self.subflows[id].tcb.receiver.ack_now();
                    if self.outbound.acked == 0 && !self.mode.has_joined() {
                        self.on_data_ack(now, common, 0, accepted.window);
                    }
                }
                MptcpOption::AddAddress(address) => {
                    self.confirm(now, id, false);
                    self.on_add_address(now, common, address);
                }
                MptcpOption::RemoveAddresses(ids) => self.on_remove_addresses(now, common, ids),
                MptcpOption::Priority { backup } => {
                    self.subflows[id].remote_backup = *backup;
                    self.on_paths_changed(now);
                }
                MptcpOption::Fail { .. } => self.on_fail(now, common, id),
                MptcpOption::FastClose { .. } if self.is_fast_close(option) => {
                    self.fail(now, common, StreamError::Reset, true)
                }
                MptcpOption::FastClose { .. }
                | MptcpOption::Join(_)
                | MptcpOption::Reset { .. } => {}
            }
        }
    }

    /// RFC 8684 3.3.4: the window counts from the DATA_ACK, and its end never moves back.
    fn on_data_ack(&mut self, now: Instant, common: &mut Common, offset: u64, window: u64) {
        if offset <= self.outbound.backlog.sent_end() + u64::from(self.outbound.fin_sent) {
            self.planner.is_stale |= self.outbound.extend_window(offset, window);
            self.on_data_acked(now, common, offset);
        }
    }

    /// Takes the peer's word that it has everything below `offset`.
    pub(super) fn on_data_acked(&mut self, now: Instant, common: &mut Common, offset: u64) {
        if !self.outbound.acknowledge(now, offset) {
            return;
        }
        self.stall.on_progress();
        for subflow in self.subflows.iter_mut() {
            subflow.forget_below(self.outbound.acked);
        }
        self.report_objects(now, common);
        self.planner.is_stale = true;
        self.wake_writer(common);
    }

    /// Notices a path that has begun to strip options (RFC 8684 3.7).
    fn check_options_arrive(
        &mut self,
        now: Instant,
        common: &mut Common,
        id: SubflowId,
        segment: &Segment<'_>,
        accepted: &Accepted<'_>,
    ) {
        let is_open = self.is_open();
        // A peer that fell back would take our FIN in answer for the end of the stream.
        let may_end_stream = segment.flags.has(Flags::FIN) && !self.mode.has_joined();
        let subflow = &mut self.subflows[id];
        if !segment.options.mptcp.is_empty() || !self.mode.is_sound() {
            subflow.bare_acks = 0;
        } else if let Some(mpcb) = self.mode.mpcb_mut().filter(|s| !s.is_confirmed()) {
            // One bare answer may come from a server that has yet to see our third packet.
            mpcb.bare_answers = mpcb.bare_answers.saturating_add(1);
            let is_plain = accepted.ack.advanced
                || !accepted.payload.is_empty()
                || segment.flags.has(Flags::FIN);
            if is_plain || mpcb.bare_answers > 2 {
                self.fall_back(now, common, id, "the peer's packets carry no MPTCP option");
            }
        } else if (accepted.ack.advanced || may_end_stream) && is_open {
            // A proxy on the path may acknowledge a few segments on the peer's behalf.
            subflow.bare_acks += 1;
            let is_persistent = subflow.bare_acks >= 3 || may_end_stream;
            if !self.mode.has_joined() {
                // The peer may have fallen back, and would take a second copy for new data.
                self.outbound.reinjections.clear();
            }
            if !self.mode.has_joined() && !self.mode.saw_dss() && self.can_fall_back(id) {
                self.fall_back(now, common, id, "the peer's ACKs carry no DATA_ACK");
            } else if is_persistent {
                self.end_subflow(now, common, id, Ending::Reset(reason::MIDDLEBOX));
            }
        }
    }

    fn after_input(&mut self, now: Instant, common: &mut Common) {
        self.outbound.free_sent(&self.subflows);
        let readable = self.inbound.reassembly.readable() > 0;
        if readable && self.released && self.is_open() {
            // RFC 9293 3.6.1: nobody will read it, and the peer must learn that.
            return self.fail(now, common, StreamError::Aborted, true);
        }
        if self.reader_waits && (readable || self.inbound.is_complete()) {
            self.reader_waits = false;
            self.notify(common, Event::Readable);
        }
        self.close_if_done(now, common);
    }
}
