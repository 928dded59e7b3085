//! The hook for boxes on a path that drop, rewrite, split, merge or inject segments.

use std::time::Duration;

use super::Side;
use crate::Segment;

/// A box on a path. It sees each segment, in both directions, just before the segment enters the
/// link, with the client's own address even behind a NAT. Whatever it does not forward is dropped.
///
/// Any `FnMut(Segment, &mut Wire)` is one.
pub trait Middlebox {
    /// Handles one segment.
    fn handle(&mut self, segment: Segment, wire: &mut Wire);

    /// Called when a host has sent all that it has for now: the time to let go of held segments.
    fn flush(&mut self, _wire: &mut Wire) {}
}

impl<F: FnMut(Segment, &mut Wire)> Middlebox for F {
    fn handle(&mut self, segment: Segment, wire: &mut Wire) {
        self(segment, wire);
    }
}

/// Where a [`Middlebox`] sends segments.
#[derive(Debug)]
pub struct Wire {
    now: Duration,
    towards: Side,
    pub(super) output: Vec<(Side, Segment)>,
}

impl Wire {
    pub(super) fn new(now: Duration, towards: Side) -> Self {
        Self {
            now,
            towards,
            output: Vec::new(),
        }
    }

    /// The network's time.
    pub fn now(&self) -> Duration {
        self.now
    }

    /// The side that the current segment is going to.
    pub fn towards(&self) -> Side {
        self.towards
    }

    /// Sends a segment on, the way that the current one is going.
    pub fn forward(&mut self, segment: Segment) {
        self.output.push((self.towards, segment));
    }

    /// Sends a segment the other way.
    pub fn reply(&mut self, segment: Segment) {
        self.output.push((self.towards.other(), segment));
    }
}
