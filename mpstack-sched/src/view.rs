//! What a transport tells its scheduler. Offsets count the stream's bytes from 0.

use std::ops::Range;

use crate::{Instant, Path, PathId, Paths};

/// A piece of the stream that the application needs whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Object {
    /// The offset of its first byte.
    pub start: u64,
    /// One past its last byte. That of a declared object may not be written yet.
    pub end: u64,
    /// Whether the application stated the size. Otherwise the object is one write.
    pub declared: bool,
}

impl Object {
    /// The object that covers `range`.
    #[inline]
    pub const fn new(range: Range<u64>, declared: bool) -> Self {
        Self {
            start: range.start,
            end: range.end,
            declared,
        }
    }
}

/// One transmission of a range on a path.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Flight {
    /// The path that carries it.
    pub path: PathId,
    /// The bytes carried.
    pub range: Range<u64>,
    /// When they left.
    pub sent_at: Instant,
    /// Whether they had been sent before, on any path.
    pub is_repeat: bool,
}

impl Flight {
    /// `range`, sent on `path` at `sent_at`.
    #[inline]
    pub const fn new(path: PathId, range: Range<u64>, sent_at: Instant) -> Self {
        Self {
            path,
            range,
            sent_at,
            is_repeat: false,
        }
    }
}

/// A read-only picture of the connection at one instant.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct View<'a> {
    /// The time.
    pub now: Instant,
    /// The usable paths.
    pub paths: &'a [Path],
    /// Every byte below this has reached the peer.
    pub acked: u64,
    /// The end of what the application has written.
    pub written: u64,
    /// The peer's window: nothing at or past this can be sent.
    pub window_end: u64,
    /// The send buffer: the application cannot write past this.
    pub buffer_end: u64,
    /// The objects not yet fully acknowledged, in order. There may be thousands.
    pub objects: &'a [Object],
    /// Whether the application's objects are larger than `objects` show, as inside TLS. A scheduler
    /// may then guess their sizes from the writes.
    pub guess_sizes: bool,
    /// The transmission that holds byte `acked`, if that was sent.
    pub oldest: Option<Flight>,
}

impl<'a> View<'a> {
    /// A connection that has written nothing and whose buffers have no limit.
    #[inline]
    pub fn new(now: Instant, paths: &'a Paths) -> Self {
        Self {
            now,
            paths: paths.as_slice(),
            acked: 0,
            written: 0,
            window_end: u64::MAX,
            buffer_end: u64::MAX,
            objects: &[],
            guess_sizes: false,
            oldest: None,
        }
    }

    /// The path in slot `id`, if it is usable.
    #[inline]
    pub fn path(&self, id: PathId) -> Option<&'a Path> {
        self.paths.iter().find(|path| path.id == id)
    }
}

/// An acknowledgement of new data on one path.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Ack {
    /// The path.
    pub path: PathId,
    /// When it arrived.
    pub now: Instant,
    /// The bytes newly delivered.
    pub bytes: u64,
    /// When the newest first transmission that it covers left.
    pub sent_at: Instant,
    /// The bytes in flight ahead of and including that segment when it left.
    pub in_flight_at_send: u64,
    /// The packets in the uplink's queue when it left.
    pub local_queue_at_send: u32,
}

impl Ack {
    /// An acknowledgement at `now` of a segment that left at `sent_at`.
    #[inline]
    pub const fn new(path: PathId, now: Instant, sent_at: Instant) -> Self {
        Self {
            path,
            now,
            bytes: 0,
            sent_at,
            in_flight_at_send: 0,
            local_queue_at_send: 0,
        }
    }
}
