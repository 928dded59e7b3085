//! Duplicates, within a budget: they insure the end of a burst, and measure paths that have none of it.

use std::ops::Range;

use super::Outlook;
use super::history::{History, TRAIN_SEGMENTS, seconds};
use crate::{Backlog, MAX_PATHS, Path, View};

/// Saved credit is capped, so that a long download cannot pay for a storm of copies later.
const MAX_CREDIT: f64 = 32_000.0;
/// A rate measured longer ago than this many seconds is worth measuring again.
const RATE_LIFETIME: f64 = 2.0;
/// Below this round trip a timeout is quick, and a second packet costs more than it saves.
const SHORT_RTT: f64 = 0.002;
/// Above this loss rate the tail of a burst is insured against loss.
const LOSSY: f64 = 0.003;
/// A path's bad luck, in multiples of its spread.
const WORST_SPREADS: f64 = 3.0;

#[derive(Clone, Debug)]
pub(super) struct Copies {
    pub share: f64,
    pub per_burst: u64,
    pub small_burst: u64,
    pub probes: bool,
    credit: f64,
    /// New bytes since the connection was last idle.
    burst: u64,
    /// What has been copied of this burst without charge, as a small one.
    copied_freely: u64,
}

impl Default for Copies {
    fn default() -> Self {
        Self {
            share: 0.01,
            per_burst: 11_000,
            small_burst: 100_000,
            probes: true,
            credit: 0.0,
            burst: 0,
            copied_freely: 0,
        }
    }
}

impl Copies {
    #[inline]
    pub fn on_idle(&mut self) {
        (self.burst, self.copied_freely) = (0, 0);
    }

    #[inline]
    pub fn on_sent(&mut self, bytes: u64, is_copy: bool) {
        if is_copy {
            let free = bytes.min(self.free());
            self.copied_freely += free;
            self.credit = (self.credit - (bytes - free) as f64).max(-MAX_CREDIT);
        } else {
            let allowance = bytes.min(self.per_burst.saturating_sub(self.burst));
            self.credit =
                (self.credit + allowance as f64 + self.share * bytes as f64).min(MAX_CREDIT);
            self.burst += bytes;
        }
    }

    /// A small burst may be sent twice: luck decides its time, and a copy of it costs little.
    #[inline]
    fn free(&self) -> u64 {
        if self.burst <= self.small_burst {
            self.burst.saturating_sub(self.copied_freely)
        } else {
            0
        }
    }

    fn available(&self) -> u64 {
        self.free() + self.credit as u64
    }

    /// Call when everything written has been sent. Queues at most one range.
    pub fn spend(
        &self,
        view: &View<'_>,
        backlog: &mut Backlog,
        outlooks: &[Outlook],
        histories: &mut [History; MAX_PATHS],
    ) {
        if self.available() == 0
            || view
                .paths
                .iter()
                .any(|path| backlog.duplicates_waiting(path.id) > 0)
        {
            return;
        }
        let paths = || view.paths.iter().zip(outlooks);
        // The path whose last byte may be latest, if it is unlucky.
        let holders =
            paths()
                .filter(|(path, _)| path.in_flight > 0)
                .filter_map(|(path, outlook)| {
                    let history = &histories[path.id.index()];
                    Some((
                        path,
                        outlook,
                        history.tail(view.acked)?,
                        self.worst_case(path, outlook, history),
                    ))
                });
        let Some((holder, holder_outlook, tail, worst)) =
            holders.max_by(|a, b| a.3.total_cmp(&b.3))
        else {
            return;
        };
        if holder_outlook.rtt < SHORT_RTT {
            return;
        }
        let helpers = || paths().filter(|(path, _)| path.id != holder.id && path.can_send());
        let is_unmeasured = |path: &Path| {
            histories[path.id.index()]
                .measured_at
                .is_none_or(|at| seconds(view.now, at) > RATE_LIFETIME)
        };
        let could_help = |path: &Path| path.min_rtt.as_secs_f64() / 2.0 < holder_outlook.drained;
        if let Some((stranger, _)) =
            helpers().find(|(path, _)| self.probes && is_unmeasured(path) && could_help(path))
        {
            let train = (TRAIN_SEGMENTS * stranger.segment()).saturating_sub(stranger.in_flight);
            let recent = view.written.saturating_sub(train).max(view.acked)..view.written;
            if let Some(copy) = self
                .affordable(stranger, &recent, train)
                .filter(|copy| copy.end - copy.start == train)
            {
                histories[stranger.id.index()].measured_at = Some(view.now);
                return backlog.duplicate(stranger.id, copy);
            }
        }
        if let Some((helper, outlook)) = helpers()
            .min_by(|a, b| a.1.next.total_cmp(&b.1.next))
            .filter(|(_, outlook)| outlook.next < worst)
        {
            // Each byte copied makes the holder's part end sooner, and the helper's later.
            let even = (worst - outlook.next) / (1.0 / outlook.rate + 1.0 / holder_outlook.rate);
            if let Some(copy) = self.affordable(helper, &tail, even as u64 + helper.segment()) {
                histories[holder.id.index()].mark_copied(&copy);
                backlog.duplicate(helper.id, copy);
            }
        }
    }

    fn worst_case(&self, path: &Path, outlook: &Outlook, history: &History) -> f64 {
        // No later segment reveals the loss of the last one, so its repair takes about three round trips.
        let may_be_lost = self.burst <= 2 * path.segment() || path.loss_rate > LOSSY;
        let repair = if may_be_lost && outlook.drained > 0.0 {
            3.0 * outlook.rtt
        } else {
            0.0
        };
        outlook.drained + WORST_SPREADS * history.spread + repair
    }

    /// The end of `range`, in whole segments unless that is all of it.
    fn affordable(&self, path: &Path, range: &Range<u64>, wanted: u64) -> Option<Range<u64>> {
        let limit = wanted.min(path.sendable()).min(self.available());
        let length = range.end - range.start;
        let length = if length <= limit {
            length
        } else {
            limit - limit % path.segment()
        };
        (length > 0).then(|| range.end - length..range.end)
    }
}
