//! Steps that most schedulers share: ordering paths, and starting from no tags or from the old.

use crate::{Backlog, MAX_PATHS, Path, View};

/// Schedulers that keep their tags plan this many runs ahead, which bounds the cost of a pull.
pub const MAX_RUNS: usize = 48;

/// The longest burst that a transport hands to a device with segmentation offload.
const MAX_BURST: u64 = 64 * 1024;

/// Cuts are aligned to what the nearest path sends in this many nanoseconds.
const RUN_TIME: u64 = 1_000_000;

/// The path with the lowest smoothed RTT, the first if several have it.
#[inline]
pub fn nearest<'a>(view: &View<'a>) -> Option<&'a Path> {
    view.paths.iter().min_by_key(|path| path.rtt())
}

/// The paths for which `key` gives a value, lowest first. Equal keys keep their order.
#[inline]
pub fn ranked(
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
/// single segments on slow links, up to 64 kB on fast ones. Returns the length of such a burst.
#[inline]
pub fn retag(view: &View<'_>, backlog: &mut Backlog) -> u64 {
    backlog.untag_all();
    let Some(nearest) = nearest(view) else {
        return 0;
    };
    // A quarter of the window at most, so that a cut never skips a path's whole turn.
    let (rtt, mss) = (nearest.rtt().max(4 * RUN_TIME), nearest.segment());
    let bytes_by_rtt = nearest
        .cwnd
        .saturating_mul(RUN_TIME)
        .min(MAX_BURST.saturating_mul(rtt));
    let burst = (bytes_by_rtt / rtt.saturating_mul(mss)).max(1) * mss;
    backlog.align(burst);
    burst
}

/// Keeps the tags, unless a path that had some is no longer usable. Then it clears them all: the
/// other paths' tags may lie past the peer's window, behind bytes that nobody would send.
#[inline]
pub fn keep_tags(view: &View<'_>, backlog: &mut Backlog) {
    let usable: u64 = view.paths.iter().map(|path| backlog.tagged(path.id)).sum();
    if usable < backlog.horizon() {
        backlog.untag_all();
    }
}

/// Whether any unsent byte could leave now, whatever its tag.
#[inline]
pub fn can_send_new(view: &View<'_>, backlog: &Backlog) -> bool {
    backlog.unsent() > 0
        && backlog.first_unsent() < view.window_end
        && view.paths.iter().any(Path::can_send)
}

/// Whether the window of `path` has room for a segment beyond those already tagged for it.
#[inline]
pub fn starved(path: &Path, backlog: &Backlog) -> bool {
    match backlog.tagged(path.id) {
        0 => path.can_send(),
        tagged => path.room() >= tagged.saturating_add(path.segment()),
    }
}
