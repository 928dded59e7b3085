//! Taking a segment's payload from its subflow into the stream, by its mapping.

use bytes::Bytes;
use mpstack_sched::Instant;

use super::session::Session;
use super::{Connection, Mode};
use crate::host::Host;
use crate::subflow::{Ending, Received, Subflow, SubflowId};
use crate::tcp::{Accepted, Mapping, SubflowSeq};
use crate::wire::mptcp::reason;
use crate::wire::{Flags, Segment, dss_checksum};

impl Connection {
    pub(super) fn receive(
        &mut self,
        now: Instant,
        host: &mut Host,
        id: SubflowId,
        segment: &Segment<'_>,
        accepted: &Accepted<'_>,
    ) {
        let learned = self.learn_mapping(id, segment);
        let taken = if accepted.payload.is_empty() {
            0
        } else {
            self.take_payload(id, accepted, segment.buffer)
        };
        let tcb = &mut self.subflows[id].tcb;
        tcb.commit(now, accepted, taken, segment.flags);
        if taken == 0 && learned.is_none() {
            return;
        }
        self.last_data_at = now;
        host.paths
            .addresses
            .count_received(tcb.tuple.local.ip(), taken as u64);
        if let Some(age) = accepted.echo_age.filter(|_| !segment.flags.has(Flags::PSH)) {
            self.inbound.on_echo(age);
        }
        self.deliver_held(now, host, id, learned);
        // The DATA_FIN may have come earlier, on another subflow.
        if self.inbound.is_complete() {
            self.subflows[id].tcb.receiver.ack_now();
        }
    }

    fn learn_mapping(&mut self, id: SubflowId, segment: &Segment<'_>) -> Option<Mapping> {
        let session = self.mode.session()?;
        let wire = session.mapping_of(segment)?;
        let offset = (session.remote).offset(wire.data_seq, self.inbound.reassembly.next())?;
        let length = wire.length.checked_sub(wire.data_fin.into())?;
        let Subflow { tcb, mappings, .. } = &mut self.subflows[id];
        if wire.data_fin {
            self.inbound.set_end(offset + u64::from(length));
            tcb.receiver.ack_now();
        }
        let mapping = Mapping {
            seq: tcb.receiver.next().nearest(wire.subflow_seq),
            offset,
            length,
            checksum: wire.checksum,
        };
        (length > 0).then(|| {
            mappings.learn(
                Received {
                    mapping,
                    data_fin: wire.data_fin,
                },
                &tcb.receiver,
            );
            mapping
        })
    }

    /// Returns how many bytes the subflow may acknowledge.
    fn take_payload(
        &mut self,
        id: SubflowId,
        accepted: &Accepted<'_>,
        buffer: Option<&Bytes>,
    ) -> usize {
        let Subflow { tcb, mappings, .. } = &mut self.subflows[id];
        let Accepted { seq, payload, .. } = *accepted;
        let end = seq + payload.len() as u64;
        if !tcb.receiver.has_room_for(&(seq..end)) {
            return 0;
        }
        let offset = match self.mode {
            Mode::Plain { incoming, .. } => Some(incoming.offset_of(seq)),
            Mode::Multipath(session) if !session.checksum => mappings
                .covering(seq)
                .filter(|found| end <= found.mapping.end())
                .map(|found| found.mapping.offset_of(seq)),
            _ => None,
        };
        if let Some(offset) = offset {
            let taken = self.inbound.place(offset, payload, buffer);
            // Refusing it would block the subflow that may have to bring the missing bytes. It gets no
            // DATA_ACK, so the peer sends it again (RFC 8684 3.3.6).
            let blocks_repair =
                seq == tcb.receiver.next() && offset > self.inbound.reassembly.next();
            return if blocks_repair { payload.len() } else { taken };
        }
        // What is in order must always fit, or a full buffer could never drain.
        let allowance = self.inbound.promised();
        let completes_a_mapping = seq == tcb.receiver.next() && self.mode.is_sound();
        if mappings.memory() > allowance && !completes_a_mapping {
            return 0;
        }
        mappings.hold(seq, payload, &tcb.receiver);
        payload.len()
    }

    /// Delivers the held bytes that now have a mapping and, if checksums are on, all of it.
    fn deliver_held(
        &mut self,
        now: Instant,
        host: &mut Host,
        id: SubflowId,
        learned: Option<Mapping>,
    ) {
        let Mode::Multipath(Session {
            remote, checksum, ..
        }) = self.mode
        else {
            return;
        };
        if let Some(mapping) =
            learned.filter(|_| !checksum && self.subflows[id].mappings.first_held().is_some())
        {
            self.release(id, mapping);
        }
        loop {
            let Subflow { tcb, mappings, .. } = &mut self.subflows[id];
            let in_order = tcb.receiver.next();
            let Some(first) = mappings.first_held().filter(|&first| first < in_order) else {
                return mappings.prune(&tcb.receiver);
            };
            let Some(Received { mapping, data_fin }) = mappings.covering(first) else {
                return self.end_subflow(now, host, id, Ending::Reset(reason::MIDDLEBOX));
            };
            if checksum {
                if mapping.end() > in_order {
                    return mappings.prune(&tcb.receiver);
                }
                let data_seq = remote.data_seq(mapping.offset);
                let length = mapping.length + u16::from(data_fin);
                let sum = dss_checksum(
                    data_seq,
                    mapping.seq.relative(),
                    length,
                    mappings.pieces(mapping.seq..mapping.end()),
                );
                // One's complement has two zeros.
                if mapping
                    .checksum
                    .is_none_or(|sent| sent % 0xffff != sum % 0xffff)
                {
                    return self.on_bad_checksum(now, host, id, mapping);
                }
            }
            self.release(id, mapping);
        }
    }

    /// Bytes that no longer fit are dropped. They have no DATA_ACK, so the peer sends them again.
    fn release(&mut self, id: SubflowId, mapping: Mapping) {
        self.subflows[id]
            .mappings
            .release(mapping.seq..mapping.end(), |seq: SubflowSeq, piece| {
                self.inbound.place(mapping.offset_of(seq), piece, None);
            });
    }
}
