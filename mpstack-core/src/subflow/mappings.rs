//! The mappings that arrive on one subflow, and the bytes that still wait for theirs (RFC 8684 3.3.1).
//!
//! Usually a segment brings its own mapping and goes straight to reassembly, even past a hole in the
//! subflow. Bytes wait here only if their mapping is on another segment, or a checksum covers it.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::tcp::{Mapping, Receiver, SubflowSeq};

/// Bounds the memory that a peer can tie up with mappings whose data it never sends.
const MAX_MAPPINGS: usize = 65_536;
/// Charged for each held piece, so that one-byte segments cannot multiply memory.
const PIECE_OVERHEAD: u64 = 96;

/// A mapping as it arrived. A DATA_FIN is not part of its length, but counts in its checksum.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Received {
    pub mapping: Mapping,
    pub data_fin: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Mappings {
    /// The newest mapping. It enters `known` only if it is incomplete when the next arrives.
    latest: Option<Received>,
    known: BTreeMap<SubflowSeq, Received>,
    held: BTreeMap<SubflowSeq, Vec<u8>>,
    held_cost: u64,
}

impl Mappings {
    pub fn memory(&self) -> u64 {
        self.held_cost + self.known.len() as u64 * PIECE_OVERHEAD
    }

    pub fn first_held(&self) -> Option<SubflowSeq> {
        self.held.first_key_value().map(|(&seq, _)| seq)
    }

    pub fn learn(&mut self, new: Received, receiver: &Receiver) {
        let Some(old) = self
            .latest
            .replace(new)
            .filter(|old| old.mapping.seq != new.mapping.seq)
        else {
            return;
        };
        let range = old.mapping.seq..old.mapping.end();
        let is_needed = receiver.missing(range.clone()).next().is_some()
            || self.held.range(range).next().is_some();
        if is_needed && self.known.len() < MAX_MAPPINGS {
            self.known.insert(old.mapping.seq, old);
        }
    }

    pub fn covering(&self, seq: SubflowSeq) -> Option<Received> {
        let covers =
            |received: &Received| (received.mapping.seq..received.mapping.end()).contains(&seq);
        self.latest.filter(covers).or_else(|| {
            self.known
                .range(..=seq)
                .next_back()
                .map(|(_, &found)| found)
                .filter(covers)
        })
    }

    /// Forgets the mappings of everything that has been delivered.
    pub fn prune(&mut self, receiver: &Receiver) {
        let delivered = self
            .first_held()
            .map_or(receiver.next(), |held| held.min(receiver.next()));
        while let Some(entry) = self
            .known
            .first_entry()
            .filter(|entry| entry.get().mapping.end() <= delivered)
        {
            entry.remove();
        }
    }

    /// Keeps the parts of `data` that are new to `receiver`.
    pub fn hold(&mut self, seq: SubflowSeq, data: &[u8], receiver: &Receiver) {
        for new in receiver.missing(seq..seq + data.len() as u64) {
            self.keep(
                new.start,
                data[(new.start - seq) as usize..(new.end - seq) as usize].to_vec(),
            );
        }
    }

    fn keep(&mut self, seq: SubflowSeq, piece: Vec<u8>) {
        self.held_cost += piece.len() as u64 + PIECE_OVERHEAD;
        self.held.insert(seq, piece);
    }

    fn remove(&mut self, seq: SubflowSeq) -> Vec<u8> {
        let piece = self.held.remove(&seq).unwrap_or_default();
        self.held_cost -= piece.len() as u64 + PIECE_OVERHEAD;
        piece
    }

    /// Makes `seq` a boundary between pieces.
    fn cut_at(&mut self, seq: SubflowSeq) {
        let Some((&start, piece)) = self.held.range_mut(..seq).next_back() else {
            return;
        };
        if seq < start + piece.len() as u64 {
            let rest = piece.split_off((seq - start) as usize);
            piece.shrink_to_fit();
            self.held_cost -= rest.len() as u64;
            self.keep(seq, rest);
        }
    }

    pub fn pieces(&mut self, range: Range<SubflowSeq>) -> impl Iterator<Item = &[u8]> {
        self.cut_at(range.start);
        self.cut_at(range.end);
        self.held.range(range).map(|(_, piece)| piece.as_slice())
    }

    /// Removes the held bytes within `range`, lowest first.
    pub fn release(
        &mut self,
        range: Range<SubflowSeq>,
        mut deliver: impl FnMut(SubflowSeq, &[u8]),
    ) {
        self.cut_at(range.start);
        self.cut_at(range.end);
        while let Some((&seq, _)) = self.held.range(range.clone()).next() {
            deliver(seq, &self.remove(seq));
        }
    }
}
