//! The way of an arriving segment: TCP's checks, then MPTCP's options, then its payload.

use arrayvec::ArrayVec;
use mpstack_sched::{Instant, MAX_PATHS};

use super::close::reset_reason;
use super::{Connection, Ending, Mode, Stage};
use crate::congestion::Sibling;
use crate::endpoint::Host;
use crate::tcp::{Accepted, Arrival};
use crate::wire::mptcp::{Join, MptcpOption, reason};
use crate::wire::{Flags, IcmpCause, IcmpError, Segment};
use crate::{Event, StreamError};

impl Connection {
    pub fn on_segment(&mut self, now: Instant, host: &mut Host, segment: &Segment<'_>) {
        self.take_segment(now, host, segment);
        self.run_race(now, host);
    }

    fn take_segment(&mut self, now: Instant, host: &mut Host, segment: &Segment<'_>) {
        let Some(index) = self.find(&segment.tuple) else {
            return;
        };
        if self.subflows[index].stage == Stage::Held {
            let tcb = &self.subflows[index].tcb;
            if segment.flags.has(Flags::RST) && tcb.seq_of(segment) == tcb.receiver.next() {
                self.end_subflow(now, host, index, Ending::Refused { reason: None });
            }
            return;
        }
        if self.subflows[index].tcb.is_opening()
            && !self.on_handshake_segment(now, host, index, segment)
        {
            return;
        }
        // Each step may end this subflow or others, so the next one looks for it again.
        let Some(index) = self.find(&segment.tuple) else {
            return;
        };
        let siblings = self.siblings(index);
        match self.subflows[index].tcb.on_segment(
            now,
            segment,
            self.inbound.offered_window(),
            &siblings,
        ) {
            Arrival::Ignored => self.on_heard(now, host, index, segment, false),
            Arrival::Reset { exact } => self.on_reset(now, host, index, segment, exact),
            Arrival::Accepted(accepted) => {
                self.on_accepted(now, host, index, segment, &accepted);
                self.after_input(now, host);
            }
        }
    }

    pub fn on_icmp(&mut self, now: Instant, host: &mut Host, error: &IcmpError) {
        let Some(index) = self.find(&error.tuple) else {
            return;
        };
        let tcb = &mut self.subflows[index].tcb;
        match error.cause {
            IcmpCause::TooBig { mtu } => tcb.on_too_big(now, error.seq, mtu),
            // RFC 5927 4.1 and 5.2: it must quote our SYN, and it ends no established subflow.
            IcmpCause::Unreachable(cause) if tcb.awaits_answer_to(error.seq) => {
                self.end_subflow(now, host, index, Ending::Unreachable(cause));
                self.run_race(now, host);
            }
            IcmpCause::Unreachable(_) => {}
        }
    }

    fn siblings(&self, index: usize) -> ArrayVec<Sibling, MAX_PATHS> {
        if !self.config.congestion_control.is_coupled() {
            return ArrayVec::new();
        }
        let in_use = |other: usize| {
            self.subflows[other].is_working()
                && self.subflows[other].is_backup() == self.subflows[index].is_backup()
        };
        (0..self.subflows.len())
            .filter(|&other| other != index && in_use(other))
            .map(|other| self.subflows[other].tcb.sender.share.as_sibling())
            .collect()
    }

    fn is_fast_close(&self, option: &MptcpOption) -> bool {
        self.is_multipath()
            && *option
                == MptcpOption::FastClose {
                    receiver_key: self.local_key.value,
                }
    }

    fn on_reset(
        &mut self,
        now: Instant,
        host: &mut Host,
        index: usize,
        segment: &Segment<'_>,
        exact: bool,
    ) {
        let options = &segment.options.mptcp;
        // Our key proves more than an exact sequence number does.
        if options.iter().any(|option| self.is_fast_close(option)) {
            self.fail(now, host, StreamError::Reset, false);
        } else if exact {
            let reason = reset_reason(segment);
            self.end_subflow(now, host, index, Ending::PeerReset { reason });
        }
    }

    fn on_accepted(
        &mut self,
        now: Instant,
        host: &mut Host,
        index: usize,
        segment: &Segment<'_>,
        accepted: &Accepted<'_>,
    ) -> Option<()> {
        let mut index = index;
        if let Stage::AwaitingAck { .. } = self.subflows[index].stage {
            if segment.options.mptcp.is_empty() || !self.complete_join(now, host, index) {
                return None;
            }
            index = self.find(&segment.tuple)?;
        }
        self.on_heard(now, host, index, segment, accepted.ack.delivered > 0);
        let subflow = &mut self.subflows[index];
        if let Some(path) = subflow.path {
            self.planning.on_ack(
                accepted.ack.for_scheduler(path, now),
                accepted.ack.congested.then_some((path, now)),
            );
        }
        if accepted.ack.advanced {
            host.share_estimates(now, subflow);
        }
        if self.is_multipath() {
            if !self.has_checksum_as_agreed(segment) {
                self.end_subflow(now, host, index, Ending::Reset(reason::MPTCP_ERROR));
                return None;
            }
            self.on_options(now, host, segment, accepted);
            index = self.find(&segment.tuple)?;
            self.check_options_arrive(now, host, index, segment, accepted);
            index = self.find(&segment.tuple)?;
        } else if segment
            .options
            .mptcp
            .iter()
            .any(|option| matches!(option, MptcpOption::Fail { .. }))
        {
            self.answer_fail_again();
        }
        self.receive(now, host, index, segment, accepted);

        index = self.find(&segment.tuple)?;
        if let Mode::Plain { .. } = self.mode {
            self.follow_plain_subflow(now, host, index);
        } else if self.subflows[index].tcb.peer_closed() && !self.needs_half_closed(index) {
            self.retire(now, index);
        }
        if self.subflows[index].tcb.is_finished() {
            self.close_if_done(now, host);
            self.end_subflow(now, host, self.find(&segment.tuple)?, Ending::Finished);
        }
        Some(())
    }

    /// RFC 8684 3.3.3: a FIN ends only its subflow. But after a DATA_FIN it may be the peer's way to
    /// half-close, and the peer then awaits our data on it.
    fn needs_half_closed(&self, index: usize) -> bool {
        let takes_over = |other: &super::Subflow| other.is_working() && !other.tcb.peer_closed();
        self.is_open()
            && self.inbound.has_end()
            && self.subflows[index].path.is_some()
            && !self.subflows.iter().any(takes_over)
    }

    /// RFC 8684 3.3: a mapping has a checksum exactly if the handshake asked for them.
    fn has_checksum_as_agreed(&self, segment: &Segment<'_>) -> bool {
        let checksum = match (segment.options.dss(), segment.options.capable()) {
            (Some(dss), _) => (dss.mapping)
                .filter(|mapping| mapping.length > 0)
                .map(|mapping| mapping.checksum),
            (None, Some(capable)) => capable.data_length.map(|_| capable.checksum),
            (None, None) => None,
        };
        checksum.is_none_or(|checksum| checksum.is_some() == self.checksum)
    }

    fn on_options(
        &mut self,
        now: Instant,
        host: &mut Host,
        segment: &Segment<'_>,
        accepted: &Accepted<'_>,
    ) {
        for option in &segment.options.mptcp {
            let Some(index) = self.find(&segment.tuple).filter(|_| self.is_multipath()) else {
                return;
            };
            match option {
                MptcpOption::Dss(dss) => {
                    if !self.confirmation.saw_dss {
                        self.on_first_dss(now);
                    }
                    if let Some(offset) = dss
                        .data_ack
                        .and_then(|ack| self.local_key.offset(ack, self.outbound.acked))
                    {
                        self.on_data_ack(now, host, offset, accepted.window);
                    }
                    if dss.mapping.is_some_and(|mapping| mapping.length == 0) {
                        self.on_infinite_mapping(now, host, index);
                    }
                }
                // These repeat until they are answered, so our answer was lost or is still to come.
                MptcpOption::Capable(_) | MptcpOption::Join(Join::Ack { .. }) => {
                    self.subflows[index].tcb.receiver.ack_now();
                    if self.outbound.acked == 0 && !self.has_joined {
                        self.on_data_ack(now, host, 0, accepted.window);
                    }
                }
                MptcpOption::AddAddress(address) => {
                    if !self.confirmed {
                        self.confirm(now);
                    }
                    self.on_add_address(now, host, address);
                }
                MptcpOption::RemoveAddresses(ids) => self.on_remove_addresses(now, host, ids),
                MptcpOption::Priority { backup } => {
                    self.subflows[index].remote_backup = *backup;
                    self.on_paths_changed(now);
                }
                MptcpOption::Fail { .. } => self.on_fail(now, host, index),
                MptcpOption::FastClose { .. } if self.is_fast_close(option) => {
                    self.fail(now, host, StreamError::Reset, true)
                }
                MptcpOption::FastClose { .. }
                | MptcpOption::Join(_)
                | MptcpOption::Reset { .. } => {}
            }
        }
    }

    /// RFC 8684 3.3.4: the window counts from the DATA_ACK, and its end never moves back.
    fn on_data_ack(&mut self, now: Instant, host: &mut Host, offset: u64, window: u64) {
        if offset <= self.outbound.backlog.sent_end() + u64::from(self.outbound.fin_sent) {
            self.planning.is_stale |= self.outbound.extend_window(offset, window);
            self.on_data_acked(now, host, offset);
        }
    }

    /// Notices a path that has begun to strip options (RFC 8684 3.7).
    fn check_options_arrive(
        &mut self,
        now: Instant,
        host: &mut Host,
        index: usize,
        segment: &Segment<'_>,
        accepted: &Accepted<'_>,
    ) {
        let is_open = self.is_open();
        // A peer that fell back would take our FIN in answer for the end of the stream.
        let may_end_stream = segment.flags.has(Flags::FIN) && !self.has_joined;
        let subflow = &mut self.subflows[index];
        if !segment.options.mptcp.is_empty() || self.mode != Mode::Multipath {
            subflow.bare_acks = 0;
        } else if !self.confirmed {
            // One bare answer may come from a server that has yet to see our third packet.
            self.confirmation.bare_answers = self.confirmation.bare_answers.saturating_add(1);
            let is_plain = accepted.ack.advanced
                || !accepted.payload.is_empty()
                || segment.flags.has(Flags::FIN);
            if is_plain || self.confirmation.bare_answers > 2 {
                self.fall_back(now, host, index, "the peer's packets carry no MPTCP option");
            }
        } else if (accepted.ack.advanced || may_end_stream) && is_open {
            // A proxy on the path may acknowledge a few segments on the peer's behalf.
            subflow.bare_acks += 1;
            let is_persistent = subflow.bare_acks >= 3 || may_end_stream;
            if !self.has_joined {
                // The peer may have fallen back, and would take a second copy for new data.
                self.outbound.reinjections.clear();
            }
            if !self.has_joined && !self.confirmation.saw_dss && self.can_fall_back(index) {
                self.fall_back(now, host, index, "the peer's ACKs carry no DATA_ACK");
            } else if is_persistent {
                self.end_subflow(now, host, index, Ending::Reset(reason::MIDDLEBOX));
            }
        }
    }

    fn after_input(&mut self, now: Instant, host: &mut Host) {
        self.free_sent();
        let readable = self.inbound.reassembly.readable() > 0;
        if readable && self.released && self.is_open() {
            // RFC 9293 3.6.1: nobody will read it, and the peer must learn that.
            return self.fail(now, host, StreamError::Aborted, true);
        }
        if self.reader_waits && (readable || self.inbound.is_complete()) {
            self.reader_waits = false;
            self.notify(host, Event::Readable);
        }
        self.close_if_done(now, host);
    }
}
