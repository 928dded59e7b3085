//! Building the next packet: handshakes, retransmissions, new data, and last the bare ACKs that no data
//! took along.

use std::ops::Range;

use mpstack_sched::{Flight, Instant};

use super::planning::Assignment;
use super::{Connection, Mode, Stage, Subflow};
use crate::endpoint::Host;
use crate::tcp::{Mapping, SubflowSeq};
use crate::transmit::Outgoing;
use crate::wire::mptcp::{Capable, DataSeq, Dss, DssMapping, Join, MptcpOption};
use crate::wire::{Header, dss_checksum};

impl Connection {
    /// Fills `out` and returns `true` if there is something to send.
    pub fn poll_transmit(&mut self, now: Instant, host: &mut Host, out: &mut Outgoing) -> bool {
        if self.paths.review_at.take_if(|at| *at <= now).is_some() {
            self.review_paths(now, host);
        }
        let class = self.class();
        for index in 0..self.subflows.len() {
            let tcb = &mut self.subflows[index].tcb;
            self.planning.is_stale |= tcb.sender.share.begin_poll(now);
            let timestamp = tcb.timestamp(now);
            if let Some((mapping, range)) = tcb.sender.retransmission(now, timestamp, class) {
                host.counters.retransmitted_bytes += range.end - range.start;
                if let Some(path) = self.subflows[index].path {
                    let mut flight = Flight::new(path, mapping.offsets(&range), now);
                    flight.is_repeat = true;
                    self.planning.on_resent(&flight);
                }
                self.write_data(now, host, index, mapping, range, true, out);
                return true;
            }
        }
        if self.is_open() {
            if let Some(assignment) = self.next_assignment(now, host) {
                self.send_assignment(now, host, assignment, out);
                return true;
            }
            self.send_fin_if_owed();
        }
        let control = self.next_signal(now).or_else(|| {
            (0..self.subflows.len()).find_map(|index| self.next_control(now, host, index))
        });
        match &control {
            Some(header) => out.set_control(header),
            None => self.on_drained(now),
        }
        control.is_some()
    }

    fn on_drained(&mut self, now: Instant) {
        for subflow in &mut self.subflows {
            subflow.tcb.sender.on_nothing_to_send(now);
        }
        if self.is_open() {
            self.arm_stall_timer(now);
        }
    }

    fn send_assignment(
        &mut self,
        now: Instant,
        host: &mut Host,
        assignment: Assignment,
        out: &mut Outgoing,
    ) {
        let Assignment {
            index,
            range,
            is_repeat,
        } = assignment;
        let (seq, length) = (
            self.subflows[index].tcb.sender.scoreboard.next(),
            (range.end - range.start) as u16,
        );
        let checksum = (self.checksum && self.is_multipath()).then(|| {
            dss_checksum(
                self.local_key.data_seq(range.start),
                seq.relative(),
                length,
                self.outbound.queue.slices(range.clone()),
            )
        });
        if is_repeat {
            self.outbound.repeated_end = self.outbound.repeated_end.max(range.end);
            self.outbound.duplicate_bytes += u64::from(length);
            host.counters.duplicate_bytes += u64::from(length);
        } else {
            self.flow.on_sent(now, length.into());
        }
        let mapping = Mapping {
            seq,
            offset: range.start,
            length,
            checksum,
        };
        let subflow = &mut self.subflows[index];
        subflow.send(
            now,
            mapping,
            host.addresses.local_queue(subflow.tcb.tuple.local.ip()),
        );
        if let Some(path) = subflow.path {
            let mut flight = Flight::new(path, range, now);
            flight.is_repeat = is_repeat;
            self.planning.on_sent(&flight);
        }
        self.write_data(
            now,
            host,
            index,
            mapping,
            seq..mapping.end(),
            is_repeat,
            out,
        );
    }

    #[expect(
        clippy::too_many_arguments,
        reason = "the three contexts and the burst's four facts"
    )]
    fn write_data(
        &mut self,
        now: Instant,
        host: &mut Host,
        index: usize,
        mapping: Mapping,
        part: Range<SubflowSeq>,
        is_repeat: bool,
        out: &mut Outgoing,
    ) {
        let option = self.data_option(index, mapping);
        let backlog = &self.outbound.backlog;
        let subflow = &mut self.subflows[index];
        let more_is_tagged = subflow.path.is_some_and(|path| {
            backlog.tagged(path) > 0 || (!self.has_joined && backlog.unsent() > 0)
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
        host.addresses
            .count_sent(header.tuple.local.ip(), part.end - part.start);
        self.last_data_at = now;
    }

    fn data_option(&self, index: usize, mapping: Mapping) -> Option<MptcpOption> {
        let Mapping {
            seq,
            offset,
            length,
            checksum,
        } = mapping;
        if let Mode::Plain {
            infinite_mapping, ..
        } = self.mode
        {
            return self
                .infinite_mapping(index)
                .filter(|_| infinite_mapping == Some(seq));
        }
        if !self.confirmed && seq == SubflowSeq::FIRST_DATA {
            return Some(MptcpOption::Capable(Capable {
                data_length: Some(length),
                checksum,
                ..self.capable_with_keys()
            }));
        }
        let data_seq = DataSeq::Long(self.local_key.data_seq(offset));
        Some(self.dss(Some(DssMapping {
            data_seq,
            subflow_seq: seq.relative(),
            length,
            checksum,
            data_fin: false,
        })))
    }

    /// RFC 8684 3.3.2: data that came with a 64-bit number must get a 64-bit DATA_ACK. Any other may.
    fn dss(&self, mapping: Option<DssMapping>) -> MptcpOption {
        let ack = self.remote_key.data_seq(self.inbound.ack_offset());
        let data_ack = Some(DataSeq::Long(ack));
        MptcpOption::Dss(Dss { data_ack, mapping })
    }

    pub(crate) fn data_ack(&self) -> MptcpOption {
        self.dss(None)
    }

    fn data_fin(&self) -> MptcpOption {
        let data_seq = self.local_key.data_seq(self.outbound.queue.end());
        let checksum = self.checksum.then(|| dss_checksum(data_seq, 0, 1, []));
        self.dss(Some(DssMapping {
            data_seq: DataSeq::Long(data_seq),
            subflow_seq: 0,
            length: 1,
            checksum,
            data_fin: true,
        }))
    }

    fn infinite_mapping(&self, index: usize) -> Option<MptcpOption> {
        let Subflow { tcb, run, .. } = &self.subflows[index];
        let Mode::Plain {
            infinite_mapping: Some(seq),
            ..
        } = self.mode
        else {
            return None;
        };
        let mapping = DssMapping {
            data_seq: DataSeq::Long(self.local_key.data_seq(run.offset_of(seq))),
            subflow_seq: seq.relative(),
            length: 0,
            checksum: self.checksum.then_some(0),
            data_fin: false,
        };
        (tcb.sender.scoreboard.unacked() <= seq).then_some(MptcpOption::Dss(Dss {
            data_ack: None,
            mapping: Some(mapping),
        }))
    }

    /// A bare ACK on the subflow, without any MPTCP option yet.
    pub(crate) fn bare_ack(&mut self, now: Instant, index: usize) -> Header {
        self.subflows[index].tcb.ack(now, self.inbound.window())
    }

    fn next_control(&mut self, now: Instant, host: &Host, index: usize) -> Option<Header> {
        let window = self.inbound.window();
        let Subflow {
            tcb,
            stage,
            data_fin_due,
            ..
        } = &mut self.subflows[index];
        if *stage == Stage::Held {
            return None;
        }
        let retry_is_due = tcb.take_retry(now);
        if tcb.is_opening() {
            let mut syn = retry_is_due.then(|| tcb.syn(now, window))?;
            let subflow = &self.subflows[index];
            syn.options.mptcp.extend(match subflow.stage {
                Stage::Joining {
                    local_nonce,
                    remote_nonce,
                } => Some(MptcpOption::Join(self.join_for_syn(
                    subflow,
                    local_nonce,
                    remote_nonce,
                ))),
                _ => self
                    .capable_for_syn(host, &subflow.tcb)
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
        let answers_fail = matches!(
            self.mode,
            Mode::Plain {
                fail_answer_due: Some(true),
                ..
            }
        );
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
        match self.mode {
            Mode::Multipath if !self.confirmed => {
                options.push(MptcpOption::Capable(self.capable_with_keys()))
            }
            Mode::Multipath if sends_data_fin => options.push(self.data_fin()),
            Mode::Multipath => options.push(self.data_ack()),
            Mode::Failing { offset, .. } => options.extend([
                self.data_ack(),
                MptcpOption::Fail {
                    data_seq: self.remote_key.data_seq(offset),
                },
            ]),
            Mode::Plain {
                incoming,
                ref mut fail_answer_due,
                ..
            } if answers_fail => {
                *fail_answer_due = Some(false);
                options.push(MptcpOption::Fail {
                    data_seq: self.remote_key.data_seq(incoming.offset),
                });
            }
            Mode::Plain { .. } => {
                options.extend(self.infinite_mapping(index).filter(|_| !has_blocks))
            }
        }
        Some(header)
    }
}
