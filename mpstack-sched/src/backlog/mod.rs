//! The tags of the send queue.
//!
//! Tags do not name stream offsets. They name *ranks*: positions among the bytes still unsent.
//! So writing or clearing them never visits the data or the holes that paths have left in it,
//! and a rank becomes an offset only once, when a path pulls.

mod duplicates;
mod requests;
mod tags;
mod unsent;

use std::ops::Range;

use crate::{Instant, MAX_PATHS, PathId};
use duplicates::Duplicates;
pub use requests::Requests;
use tags::Tags;
use unsent::{Cut, Unsent};

/// A range that a path is to send.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Pulled {
    /// The stream offsets, never empty.
    pub range: Range<u64>,
    /// Whether these bytes were pulled before.
    pub duplicate: bool,
}

/// The unsent bytes of a stream and their path tags, as runs.
///
/// It holds offsets and no payload. Tagging costs the same however much data waits and however
/// scattered it is, and nothing allocates once the first few runs have been written.
#[derive(Debug, Default)]
pub struct Backlog {
    unsent: Unsent,
    tags: Tags,
    duplicates: [Duplicates; MAX_PATHS],
    alignment: u64,
    requests: Requests,
}

/// For the transport.
impl Backlog {
    /// An empty backlog. It allocates nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Appends `bytes` that the application has written, untagged.
    #[inline]
    pub fn push(&mut self, bytes: u64) {
        self.unsent.push(bytes);
    }

    /// The bytes never pulled, tagged or not.
    #[inline]
    pub fn unsent(&self) -> u64 {
        self.unsent.len()
    }

    /// The lowest offset never pulled: the end of the stream so far if nothing waits.
    #[inline]
    pub fn first_unsent(&self) -> u64 {
        self.unsent.first()
    }

    /// One past the highest offset ever pulled.
    #[inline]
    pub fn sent_end(&self) -> u64 {
        self.unsent.sent_end()
    }

    /// Takes the next range tagged for `path`: its duplicates first, then unsent data.
    ///
    /// The range is at most `max` long and wholly below `window_end`. Duplicates below `acked`
    /// are dropped.
    #[inline]
    pub fn pull(&mut self, path: PathId, max: u64, acked: u64, window_end: u64) -> Option<Pulled> {
        if let Some(range) = self.duplicates[path.index()].take(max, acked, window_end) {
            return Some(Pulled {
                range,
                duplicate: true,
            });
        }
        let run = self.tags.first_run(path)?;
        let cut = Cut {
            rank: run.rank,
            alignment: self.alignment,
            max: max.min(run.len),
            window_end,
        };
        let range = self.unsent.take(path.index(), cut)?;
        self.tags.shorten(run.index, range.end - range.start);
        Some(Pulled {
            range,
            duplicate: false,
        })
    }

    /// Takes the lowest unsent bytes whatever their tag, within the same limits as
    /// [`pull`](Self::pull).
    #[inline]
    pub fn pull_first(&mut self, max: u64, window_end: u64) -> Option<Range<u64>> {
        let range = self.unsent.take(
            0,
            Cut {
                rank: 0,
                alignment: 1,
                max,
                window_end,
            },
        )?;
        self.tags.drop_front(range.end - range.start);
        Some(range)
    }

    /// Drops the tags and duplicates of a path that is no longer usable.
    pub fn untag_path(&mut self, path: PathId) {
        self.tags.clear_path(path);
        self.duplicates[path.index()].clear();
    }

    /// Takes what the scheduler has asked for since the last call.
    #[inline]
    pub fn take_requests(&mut self) -> Requests {
        std::mem::take(&mut self.requests)
    }
}

/// For schedulers.
impl Backlog {
    /// Removes the tags of all unsent data and resets [`align`](Self::align). Duplicates stay.
    #[inline]
    pub fn untag_all(&mut self) {
        self.tags.clear();
        self.alignment = 1;
    }

    /// Tags up to `bytes` of the lowest untagged bytes for `path`, and returns how many.
    #[inline]
    pub fn tag(&mut self, path: PathId, bytes: u64) -> u64 {
        self.tag_at(path, 0, bytes)
    }

    /// Like [`tag`](Self::tag), but leaves the first `skip` unsent bytes as they are.
    #[inline]
    pub fn tag_at(&mut self, path: PathId, skip: u64, bytes: u64) -> u64 {
        self.tags.write(path, skip, bytes, self.unsent.len())
    }

    /// Makes a path that pulls from the middle of the unsent data start a little earlier where
    /// needed, so that the piece left in front of it is a multiple of `bytes` long.
    ///
    /// A scheduler that rewrites its tags should pass a multiple of the MSS after
    /// [`untag_all`](Self::untag_all). Otherwise its cuts land anywhere, and the pieces between
    /// them leave as short segments and short bursts.
    #[inline]
    pub fn align(&mut self, bytes: u64) {
        self.alignment = bytes;
    }

    /// The unsent bytes tagged for `path`.
    #[inline]
    pub fn tagged(&self, path: PathId) -> u64 {
        self.tags.of(path)
    }

    /// The unsent bytes without a tag.
    #[inline]
    pub fn untagged(&self) -> u64 {
        self.unsent.len() - self.tags.total()
    }

    /// The stream offset of the unsent byte that has `skip` unsent bytes in front of it. The
    /// search starts where `near` last pulled.
    #[inline]
    pub fn offset_after(&self, skip: u64, near: PathId) -> Option<u64> {
        (skip < self.unsent.len()).then(|| self.unsent.offset_of(near.index(), skip))
    }

    /// The unsent bytes below `offset`. The search starts where `near` last pulled.
    #[inline]
    pub fn unsent_below(&self, offset: u64, near: PathId) -> u64 {
        self.unsent.rank_of(near.index(), offset)
    }

    /// The unsent bytes up to the end of the last run, tagged or not.
    #[inline]
    pub(crate) fn horizon(&self) -> u64 {
        self.tags.span()
    }

    /// The number of tagged runs and of gaps between them. A pull looks through these, so a
    /// scheduler that keeps its tags should stop at a few dozen.
    #[inline]
    pub fn runs(&self) -> usize {
        self.tags.runs()
    }

    /// Queues those bytes of `range` that were pulled before to be sent on `path` as well.
    ///
    /// A path queues at most 64 separate ranges and ignores more.
    pub fn duplicate(&mut self, path: PathId, range: Range<u64>) {
        let queue = &mut self.duplicates[path.index()];
        self.unsent.for_each_sent(range, |sent| queue.push(sent));
    }

    /// The duplicate bytes queued for `path`.
    #[inline]
    pub fn duplicates_waiting(&self, path: PathId) -> u64 {
        self.duplicates[path.index()].bytes()
    }

    /// Asks the transport to halve the congestion window of `path`.
    #[inline]
    pub fn penalise(&mut self, path: PathId) {
        self.requests.penalise(path);
    }

    /// Asks the transport to set the smoothed RTT of `path` back to its minimum.
    #[inline]
    pub fn reset_rtt(&mut self, path: PathId) {
        self.requests.reset_rtt(path);
    }

    /// Asks to be called again at `at`, even if nothing happens. The earliest request counts.
    #[inline]
    pub fn wake_at(&mut self, at: Instant) {
        self.requests.wake_at = Some(self.requests.wake_at.map_or(at, |earlier| earlier.min(at)));
    }
}
