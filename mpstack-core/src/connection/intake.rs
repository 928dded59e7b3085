//! Taking a segment's payload from its subflow into the stream, by its mapping.

use bytes::Bytes;
use mpstack_sched::Instant;

use super::inbound::Inbound;
use super::mode::Mode;
use super::mpcb::Mpcb;
use crate::subflow::{Received, Subflow};
use crate::tcp::{Accepted, Mapping, SubflowSeq};
use crate::wire::{Flags, Segment, dss_checksum};

/// One subflow, with the stream that it feeds.
pub(super) struct Intake<'a> {
    pub mode: &'a Mode,
    pub subflow: &'a mut Subflow,
    pub inbound: &'a mut Inbound,
}

/// Why a subflow's bytes cannot enter the stream (RFC 8684 3.7).
pub(super) enum Undeliverable {
    Unmapped,
    BadChecksum(Mapping),
}

impl Intake<'_> {
    /// Returns how many bytes the subflow took, or `None` if the segment had neither any nor a mapping.
    pub fn take(
        &mut self,
        now: Instant,
        segment: &Segment<'_>,
        accepted: &Accepted<'_>,
    ) -> Option<usize> {
        let learned = self.learn_mapping(segment);
        let taken = match accepted.payload {
            [] => 0,
            _ => self.take_payload(accepted, segment.buffer),
        };
        (self.subflow.tcb).commit(now, accepted, taken, segment.flags);
        if taken == 0 && learned.is_none() {
            return None;
        }
        if let Some(age) = accepted.echo_age.filter(|_| !segment.flags.has(Flags::PSH)) {
            self.inbound.on_echo(age);
        }
        let is_unchecked = matches!(self.mode, Mode::Multipath(mpcb) if !mpcb.checksum);
        if let Some(mapping) =
            learned.filter(|_| is_unchecked && self.subflow.mappings.first_held().is_some())
        {
            self.release(mapping);
        }
        Some(taken)
    }

    fn learn_mapping(&mut self, segment: &Segment<'_>) -> Option<Mapping> {
        let mpcb = self.mode.mpcb()?;
        let wire = mpcb.mapping_of(segment)?;
        let offset = (mpcb.remote).offset(wire.data_seq, self.inbound.reassembly.next())?;
        let length = wire.length.checked_sub(wire.data_fin.into())?;
        let Subflow { tcb, mappings, .. } = &mut *self.subflow;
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
    fn take_payload(&mut self, accepted: &Accepted<'_>, buffer: Option<&Bytes>) -> usize {
        let Subflow { tcb, mappings, .. } = &mut *self.subflow;
        let Accepted { seq, payload, .. } = *accepted;
        let end = seq + payload.len() as u64;
        if !tcb.receiver.has_room_for(&(seq..end)) {
            return 0;
        }
        let offset = match *self.mode {
            Mode::Plain { incoming, .. } => Some(incoming.offset_of(seq)),
            Mode::Multipath(mpcb) if !mpcb.checksum => mappings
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
    pub fn deliver_held(&mut self) -> Result<(), Undeliverable> {
        let Mode::Multipath(Mpcb {
            remote, checksum, ..
        }) = *self.mode
        else {
            return Ok(());
        };
        loop {
            let Subflow { tcb, mappings, .. } = &mut *self.subflow;
            let in_order = tcb.receiver.next();
            let Some(first) = mappings.first_held().filter(|&first| first < in_order) else {
                break;
            };
            let Some(Received { mapping, data_fin }) = mappings.covering(first) else {
                return Err(Undeliverable::Unmapped);
            };
            if checksum {
                if mapping.end() > in_order {
                    break;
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
                    return Err(Undeliverable::BadChecksum(mapping));
                }
            }
            self.release(mapping);
        }
        self.subflow.mappings.prune(&self.subflow.tcb.receiver);
        Ok(())
    }

    /// Bytes that no longer fit are dropped. They have no DATA_ACK, so the peer sends them again.
    fn release(&mut self, mapping: Mapping) {
        self.subflow
            .mappings
            .release(mapping.seq..mapping.end(), |seq: SubflowSeq, piece| {
                self.inbound.place(mapping.offset_of(seq), piece, None);
            });
    }
}
