//! Subflow sequence numbers, and their tie to the data stream.

use std::ops::{Add, Range, Sub};

use crate::wire::widen;

/// A position in one direction of a subflow. It counts from the SYN and never wraps, and it cannot be
/// mixed up with a stream offset, which is a plain `u64`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SubflowSeq(u64);

impl SubflowSeq {
    /// Far from zero, so that numbers from before the SYN still compare as old.
    pub const SYN: Self = Self(1 << 32);
    pub const FIRST_DATA: Self = Self(Self::SYN.0 + 1);

    /// The distance from the initial sequence number, as the wire has it.
    pub fn relative(self) -> u32 {
        self.0 as u32
    }

    /// The position near this one that `relative` stands for.
    pub fn nearest(self, relative: u32) -> Self {
        Self(widen(relative, self.0))
    }

    pub fn previous(self) -> Self {
        Self(self.0 - 1)
    }
}

impl Add<u64> for SubflowSeq {
    type Output = Self;

    fn add(self, bytes: u64) -> Self {
        Self(self.0 + bytes)
    }
}

impl Sub for SubflowSeq {
    type Output = u64;

    /// Zero if `earlier` is in fact later.
    fn sub(self, earlier: Self) -> u64 {
        self.0.saturating_sub(earlier.0)
    }
}

/// Binds subflow bytes to stream bytes (RFC 8684 3.3.1). It never changes once sent: Linux accepts a
/// repeated mapping only if it is identical.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Mapping {
    pub seq: SubflowSeq,
    pub offset: u64,
    pub length: u16,
    pub checksum: Option<u16>,
}

impl Mapping {
    pub fn end(&self) -> SubflowSeq {
        self.seq + u64::from(self.length)
    }

    pub fn offset_of(&self, seq: SubflowSeq) -> u64 {
        self.offset + (seq - self.seq)
    }

    pub fn offsets(&self, part: &Range<SubflowSeq>) -> Range<u64> {
        self.offset_of(part.start)..self.offset_of(part.end)
    }
}
