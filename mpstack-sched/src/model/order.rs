//! Putting paths in order, and starting a new set of tags.

use crate::{Backlog, MAX_PATHS, Path, View};

/// The longest burst that a transport hands to a device with segmentation offload.
const MAX_BURST: u64 = 64 * 1024;

/// A run may be moved by as much as its path sends in this many nanoseconds.
const RUN_TIME: f64 = 1e6;

/// The paths for which `key` gives a value, lowest first. Equal keys keep their order.
#[inline]
pub(crate) fn ranked(
    paths: &[Path],
    mut key: impl FnMut(&Path) -> Option<u64>,
) -> impl Iterator<Item = &Path> {
    let mut order = [(0, 0); MAX_PATHS];
    let mut len = 0;
    for (index, path) in paths.iter().enumerate().take(MAX_PATHS) {
        let Some(key) = key(path) else { continue };
        let mut slot = len;
        while slot > 0 && order[slot - 1].0 > key {
            order[slot] = order[slot - 1];
            slot -= 1;
        }
        order[slot] = (key, index);
        len += 1;
    }
    (0..len).map(move |slot| &paths[order[slot].1])
}

/// Clears the tags, and has the new ones cut where the nearest path can follow in full bursts:
/// single segments on slow links, up to 64 kB on fast ones.
#[inline]
pub(crate) fn retag(view: &View<'_>, backlog: &mut Backlog) {
    backlog.untag_all();
    if let Some(nearest) = view.paths.iter().min_by_key(|path| path.srtt) {
        let per_run_time = (nearest.cwnd as f64 * RUN_TIME / nearest.rtt() as f64) as u64;
        // A quarter of the window at most, so that a cut never skips a path's whole turn.
        let burst = per_run_time.min(nearest.cwnd / 4).min(MAX_BURST);
        backlog.align((burst / nearest.segment()).max(1) * nearest.segment());
    }
}
