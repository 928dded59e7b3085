//! The part of a declared object that the application has yet to write.

use std::time::Duration;

use crate::time::nanos;
use crate::{Backlog, Instant, Path, View};

/// A flight of this many segments lets the transport measure the link's rate.
pub(crate) const TRAIN_SEGMENTS: u64 = 8;

/// The end of the last object of which a byte has been written.
#[inline]
fn object_end(view: &View<'_>) -> u64 {
    let begun = match view.objects {
        [.., last] if last.start < view.written => view.objects.len(),
        objects => objects.partition_point(|object| object.start < view.written),
    };
    view.objects[..begun].last().map_or(0, |object| object.end)
}

/// The unwritten bytes of the object being written. A size is trusted only as far as the buffers
/// reach, so a wrong one does little harm.
#[inline]
pub fn unwritten(view: &View<'_>) -> u64 {
    object_end(view)
        .min(view.buffer_end)
        .min(view.window_end)
        .saturating_sub(view.written)
}

/// The few bytes that a piecemeal writer leaves for a path at a time never show its rate, and a path
/// presumed slow gets no more. So an idle path of unknown rate first sends a train of copies, as soon
/// as there is enough to copy and `budget` allows. Returns whether it must take no new data now.
#[inline]
pub(crate) fn measures_first(
    view: &View<'_>,
    backlog: &mut Backlog,
    path: &Path,
    budget: impl FnOnce() -> u64,
) -> bool {
    if path.link_rate > 0 || path.in_flight > 0 || path.metered {
        return false;
    }
    let train = (TRAIN_SEGMENTS * path.segment()).min(path.sendable());
    let end = backlog.first_unsent();
    let is_sent = end.saturating_sub(view.acked) >= train;
    if is_sent && backlog.duplicates_waiting(path.id) == 0 {
        if budget() < train {
            return false;
        }
        backlog.duplicate(path.id, end - train..end);
    }
    true
}

/// Measures how fast the current object is being written.
#[derive(Clone, Debug, Default)]
pub(crate) struct Inflow {
    /// The end of that object.
    object_end: u64,
    /// When its first piece was seen, and where that ended.
    first_piece: (Instant, u64),
}

/// What is still to be written of an object.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Coming {
    pub bytes: u64,
    /// The nanoseconds since the first piece, and the bytes written in them.
    pace: (u64, u64),
    /// The seconds of work that quicker paths keep for themselves, in case nothing more comes.
    pub reserve: f64,
}

impl Coming {
    /// Perhaps `bytes` more, from a writer that has taken this time for so many.
    pub fn guessed(bytes: u64, (time, written): (Duration, u64), reserve: Duration) -> Self {
        Self {
            bytes,
            pace: (nanos(time), written),
            reserve: reserve.as_secs_f64(),
        }
    }

    /// How long it will take at the pace so far: zero while only one piece has come.
    #[inline]
    pub fn seconds(&self) -> f64 {
        match self.pace {
            (_, 0) => 0.0,
            (nanos, written) => self.bytes as f64 * nanos as f64 * 1e-9 / written as f64,
        }
    }
}

impl Inflow {
    #[inline(always)]
    pub fn observe(&mut self, view: &View<'_>) -> Coming {
        let bytes = unwritten(view);
        if bytes == 0 {
            return Coming::default();
        }
        if view.written >= self.object_end {
            self.object_end = object_end(view);
            self.first_piece = (view.now, view.written);
        }
        let (since, from) = self.first_piece;
        let elapsed = view.now.as_nanos().saturating_sub(since.as_nanos());
        Coming {
            bytes,
            pace: (elapsed, view.written.saturating_sub(from)),
            reserve: 0.0,
        }
    }
}
