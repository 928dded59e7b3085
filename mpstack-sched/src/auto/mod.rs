//! The default scheduler: every path is given what it can deliver before the others would finish.

mod budget;
mod copies;
mod exposure;
mod history;
mod outlook;
#[cfg(test)]
mod tests;

use std::time::Duration;

use self::budget::Budget;
use self::copies::Copies;
use self::history::History;
use self::outlook::Outlook;
use crate::model::retag;
use crate::time::nanos;
use crate::{Ack, Backlog, Flight, MAX_PATHS, Path, PathId, Scheduler, View};

/// A busy host can delay an ACK by this much, however short the path.
const MIN_SILENCE: Duration = Duration::from_millis(20);
/// Data is sent ahead only where that makes up for at least this many seconds.
const MIN_LEAD: f64 = 0.001;

/// Predicts when each path would deliver, from its rate, delay, queue, window and spread, and has all
/// of them finish together.
///
/// It also sends the end of a burst twice when that may be lost or late, measures unused
/// paths with copies, and has the transport take data back from a path that falls silent.
#[derive(Clone, Debug)]
pub struct Auto {
    caution: f64,
    probes: bool,
    rescues: bool,
    sends_ahead: bool,
    copies: Copies,
    histories: [History; MAX_PATHS],
    /// The two lowest minimum round trips among the paths, in nanoseconds.
    nearest_rtts: [u64; 2],
}

impl Default for Auto {
    fn default() -> Self {
        Self {
            caution: 1.0,
            probes: true,
            rescues: true,
            sends_ahead: true,
            copies: Copies::default(),
            histories: Default::default(),
            nearest_rtts: Default::default(),
        }
    }
}

impl Auto {
    /// Sends at most `share` of all new bytes twice, and none at 0.
    ///
    /// Without this the share is 0.01, and each burst has an allowance besides: all of itself up to
    /// 100 kB, and 7% of the first megabyte of a larger one. Data taken back from a silent path is
    /// sent whatever the budget says.
    #[must_use]
    pub fn duplicate_budget(mut self, share: f64) -> Self {
        self.copies.budget = Budget::strictly(share);
        self
    }

    /// The default without each of its mechanisms in turn, for the lab. The list may change.
    #[doc(hidden)]
    pub fn ablations() -> Vec<(&'static str, Self)> {
        let without = |remove: fn(&mut Self)| {
            let mut auto = Self::default();
            remove(&mut auto);
            auto
        };
        vec![
            ("copies", Self::default().duplicate_budget(0.0)),
            ("probes", without(|auto| auto.probes = false)),
            ("caution", without(|auto| auto.caution = 0.0)),
            ("rescue", without(|auto| auto.rescues = false)),
            ("sending ahead", without(|auto| auto.sends_ahead = false)),
        ]
    }

    /// Goes from the path that would deliver last to the one that would deliver first. Each takes part
    /// only if those that are left would not finish without it.
    fn share_out(&self, view: &View<'_>, backlog: &mut Backlog, outlooks: &[Outlook]) {
        let unsent = backlog.unsent() as f64;
        let mut order: [usize; MAX_PATHS] = std::array::from_fn(|index| index);
        let order = &mut order[..outlooks.len()];
        order.sort_unstable_by(|&a, &b| {
            outlooks[a]
                .cautious_next()
                .total_cmp(&outlooks[b].cautious_next())
        });
        let first = &outlooks[order[0]];
        // The gaps that one path leaves must fit the others' segments, or they would leave as runts.
        let may_lead =
            self.sends_ahead && view.paths.iter().all(|path| path.mss == view.paths[0].mss);
        let mut any_leads = false;
        for rank in (0..order.len()).rev() {
            let (path, own) = (&view.paths[order[rank]], &outlooks[order[rank]]);
            if !path.can_send() {
                continue;
            }
            let mut quicker = order[..rank].iter().map(|&index| &outlooks[index]);
            let ahead = quicker.try_fold((0.0, own.rate), |(bytes, rate), other| {
                let bytes = bytes + other.delivers_by(own.cautious_next());
                (bytes < unsent).then_some((bytes, rate + other.rate))
            });
            let Some((sooner, rate)) = ahead else {
                continue;
            };
            let mss = path.segment();
            let further = ((unsent - sooner - mss as f64) * own.rate / rate) as u64;
            let share = if rank == 0 {
                path.sendable()
            } else {
                path.sendable().min(mss + further - further % mss)
            };
            let leads = may_lead && own.next - first.next > MIN_LEAD;
            let skip = if leads {
                (sooner as u64).min(backlog.unsent().saturating_sub(share))
            } else {
                0
            };
            backlog.tag_at(path.id, skip, share);
            any_leads |= leads;
        }
        if !any_leads {
            // Whichever path pulls first takes the first bytes, so no gap is left at all.
            backlog.align(u64::MAX);
        }
    }
}

impl Scheduler for Auto {
    fn name(&self) -> &str {
        "auto"
    }

    fn schedule(&mut self, view: &View<'_>, backlog: &mut Backlog) {
        retag(view, backlog);
        let mut outlooks = [Outlook::default(); MAX_PATHS];
        self.copies.observe(view, backlog);
        let [mut nearest, mut second] = [u64::MAX; 2];
        for (path, outlook) in view.paths.iter().zip(&mut outlooks) {
            let history = &mut self.histories[path.id.index()];
            history.observe(view.now, path);
            *outlook = Outlook::of(
                view.now,
                path,
                history,
                backlog.unsent() as f64,
                self.caution,
            );

            let rtt = nanos(path.min_rtt);
            (nearest, second) = (nearest.min(rtt), second.min(nearest.max(rtt)));
        }
        self.nearest_rtts = [nearest, second];
        let outlooks = &outlooks[..view.paths.len().min(MAX_PATHS)];

        if backlog.unsent() > 0 && !outlooks.is_empty() {
            self.share_out(view, backlog, outlooks);
        } else if view
            .objects
            .last()
            .is_none_or(|object| object.end <= view.written)
        {
            let histories = self.probes.then_some(&mut self.histories);
            self.copies.plan(view, backlog, outlooks, histories);
        }
    }

    fn silence_limit(&self, path: &Path) -> Option<Duration> {
        let limit = path
            .rtt()
            .saturating_add(nanos(path.rttvar).saturating_mul(4).max(path.rtt() / 2));
        // Waiting costs little while every other path would take much longer anyway.
        let [nearest, second] = self.nearest_rtts;
        let detour = if nanos(path.min_rtt) <= nearest {
            second
        } else {
            nearest
        };
        self.rescues
            .then(|| Duration::from_nanos(limit.max(detour / 2)).max(MIN_SILENCE))
    }

    fn on_sent(&mut self, flight: &Flight) {
        self.copies.on_sent(flight);
        self.histories[flight.path.index()].on_sent(flight);
    }

    fn on_resent(&mut self, flight: &Flight) {
        self.copies.on_resent(flight);
    }

    fn on_ack(&mut self, ack: &Ack) {
        self.histories[ack.path.index()].on_ack(ack);
    }

    fn on_path_removed(&mut self, path: PathId) {
        self.histories[path.index()] = History::default();
        self.copies.forget(path);
    }
}
