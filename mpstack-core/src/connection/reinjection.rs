//! When data is sent again on another subflow, and on which (RFC 8684 3.3.6).

use arrayvec::ArrayVec;
use mpstack_sched::{Instant, MAX_PATHS};

use crate::subflow::{Subflow, SubflowId};
use crate::tcp::SubflowSeq;

/// Data this many round trips old has been resent before: a first retransmission leaves after little
/// more than one, and a tail-loss probe after two.
const OVERDUE_ROUNDS: f64 = 2.25;
/// A path that loses this much is given no reinjections beside one that loses less.
const HEAVY_LOSS: f64 = 0.1;

/// Whether `own`, which resends `seq`, has tried before and a `usable` subflow is better. Its lost
/// data then goes there too, or the hole would fill the buffers and stall every path. This applies
/// only under a scheduler that sets a silence limit.
pub(super) fn is_overdue<'a>(
    now: Instant,
    own: &Subflow,
    seq: SubflowSeq,
    mut usable: impl Iterator<Item = &'a Subflow>,
) -> bool {
    let age = now.since(own.scoreboard().first_sent_at(seq));
    let is_better = |other: &Subflow| {
        other.id() != own.id() && other.srtt() < age && other.loss() < own.loss() / 2.0
    };
    own.liveness.patience.is_some()
        && age > own.srtt().mul_f64(OVERDUE_ROUNDS)
        && usable.any(is_better)
}

/// The `usable` subflows that may take reinjections.
pub(super) fn rescuers<'a>(
    usable: impl Iterator<Item = &'a Subflow> + Clone,
) -> ArrayVec<SubflowId, MAX_PATHS> {
    let least = usable.clone().map(Subflow::loss).fold(1.0, f64::min);
    let fit = usable.filter(|subflow| subflow.loss() <= HEAVY_LOSS.max(2.0 * least));
    fit.map(Subflow::id).collect()
}
