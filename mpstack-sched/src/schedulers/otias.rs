//! Out-of-order Transmission for In-order Arrival (Yang et al., WAINA 2014), as Hurtig et al.
//! describe it in section III-B.

use crate::model::{MAX_RUNS, keep_tags};
use crate::{Backlog, Path, Scheduler, View};

/// Queues each segment, as soon as it is written, on the path where it should arrive first, even
/// if that path's window is full. It assumes constant windows and never reschedules.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Otias {}

/// Where the next segment would stand in a path's queue.
struct Place {
    /// Its transfer time, doubled to keep it whole.
    arrival: u64,
    /// The bytes that can join the queue before the transfer time rises.
    alike: u64,
}

/// A segment waits one RTT for each window's worth queued beyond the room, then travels RTT/2.
#[inline]
fn place(path: &Path, queued: u64) -> Place {
    let window = path.window_segments() * path.segment();
    let (waits, alike) = match queued.checked_sub(path.sendable()) {
        None => (0, path.sendable() - queued),
        Some(beyond) => (1 + beyond / window, window - beyond % window),
    };
    Place {
        arrival: (2 * waits + 1).saturating_mul(path.rtt()),
        alike,
    }
}

impl Scheduler for Otias {
    fn name(&self) -> &str {
        "otias"
    }

    fn queues_ahead(&self) -> bool {
        true
    }

    fn schedule(&mut self, view: &View<'_>, backlog: &mut Backlog) {
        keep_tags(view, backlog);
        while backlog.untagged() > 0 && backlog.runs() < MAX_RUNS {
            let places = view
                .paths
                .iter()
                .map(|path| (path, place(path, backlog.tagged(path.id))));
            let Some((path, place)) = places.min_by_key(|(_, place)| place.arrival) else {
                break;
            };
            backlog.tag(path.id, place.alike.next_multiple_of(path.segment()));
        }
    }
}
