//! The default scheduler: every path is given what it can deliver before the others would finish.

mod budget;
mod copies;
mod exposure;
mod history;
mod outlook;
#[cfg(test)]
mod tests;

use std::time::Duration;

pub use self::budget::CopyBudget;
use self::copies::Copies;
use self::history::History;
use self::outlook::Outlook;
use crate::model::{Coming, Guess, Inflow, Limits, can_send_new, measures_first, retag};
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
    /// The weight of a path's jitter, loss and lateness in its forecast: 1, or 0 in an ablation.
    caution: f64,
    probes: bool,
    rescues: bool,
    sends_ahead: bool,
    copies: Copies,
    inflow: Inflow,
    /// None under a fixed budget for copies, which a wrong guess would exceed.
    guess: Option<Guess>,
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
            inflow: Inflow::default(),
            guess: Some(Guess::default()),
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
    /// sent whatever the budget says. With a share set, sizes are never [guessed](View::guess_sizes).
    #[must_use]
    pub fn duplicate_budget(mut self, share: f64) -> Self {
        self.copies.budget = CopyBudget::strictly(share);
        self.guess = None;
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

    /// Shares out what is unsent among up to `N` paths, or else copies what has been sent.
    #[inline(always)]
    fn plan<const N: usize>(&mut self, view: &View<'_>, paths: &[Path], backlog: &mut Backlog) {
        let (unsent, declared) = (backlog.unsent(), self.inflow.observe(view));
        let coming = self
            .guess
            .as_ref()
            .and_then(Guess::coming)
            .unwrap_or(declared);
        if unsent > 0 && !can_send_new(view, backlog) {
            return;
        }
        // Copies cover a small burst against a stall. Anything longer has to avoid it.
        let is_insured = self.copies.budget.covers_burst();
        let mut outlooks = [Outlook::default(); N];
        for (path, outlook) in paths.iter().zip(&mut outlooks) {
            let history = &self.histories[path.id.index()];
            *outlook = Outlook::of(view.now, path, history, unsent as f64, self.caution);
            if !is_insured {
                outlook.margin += self.caution * history.usual_stall;
            }
        }
        let outlooks = &outlooks[..paths.len().min(N)];

        if unsent > 0 {
            self.share_out::<N>(view, paths, backlog, outlooks, coming);
        } else if (view.objects.last()).is_none_or(|object| object.end <= view.written) {
            let histories = self.probes.then_some(&mut self.histories);
            self.copies.plan(view, backlog, outlooks, histories);
        }
    }

    /// Goes from the path that would deliver last to the one that would deliver first. Each takes part
    /// only if those that are left would not finish without it.
    #[inline(always)]
    fn share_out<const N: usize>(
        &self,
        view: &View<'_>,
        paths: &[Path],
        backlog: &mut Backlog,
        outlooks: &[Outlook],
        coming: Coming,
    ) {
        let unsent = backlog.unsent() as f64;
        let mut order: [usize; N] = std::array::from_fn(|index| index);
        let order = &mut order[..outlooks.len()];
        let next = |index: usize| outlooks[index].cautious_next();
        match order {
            [_, _] if next(1) < next(0) => order.reverse(),
            [_, _] => {}
            _ => order.sort_unstable_by(|&a, &b| next(a).total_cmp(&next(b))),
        }
        let first = &outlooks[order[0]];
        // The gaps that one path leaves must fit the others' segments, or they would leave as runts.
        let may_lead = self.sends_ahead && paths.iter().all(|path| path.mss == paths[0].mss);
        let mut any_leads = false;
        for rank in (0..order.len()).rev() {
            let (path, own) = (&paths[order[rank]], &outlooks[order[rank]]);
            if !path.can_send() {
                continue;
            }
            let quicker = || order[..rank].iter().map(|&index| &outlooks[index]);
            let (mut left, mut rate) = (unsent, own.rate);
            for other in quicker() {
                left -= other.delivers_by(own.cautious_next());
                rate += other.rate;
            }
            let whole = left + coming.bytes as f64;
            let wants_more = left * own.rate < path.room() as f64 * rate;
            let sooner = unsent - left;
            if rank > 0 && wants_more && whole > left.at_least(0.0) {
                let early = left_for_early_start(own, quicker(), unsent, coming).min(whole);
                let budget = || self.copies.budget.available();
                if early > 0.0 && left <= 0.0 && measures_first(view, backlog, path, budget) {
                    continue;
                }
                left = left.max(early);
            }
            if left <= 0.0 {
                continue;
            }
            let mss = path.segment();
            let share = if rank == 0 {
                path.sendable()
            } else {
                let further = ((left - mss as f64) * own.rate / rate) as u64;
                path.sendable().min(mss + further - further % mss)
            };
            let share = match path.quantum {
                0 => share,
                quantum => share.div_ceil(quantum).saturating_mul(quantum),
            };
            let leads = may_lead && own.next - first.next > MIN_LEAD;
            let skip = if leads {
                let skip = (sooner as u64).min(backlog.unsent().saturating_sub(share));
                skip - skip.checked_rem(path.quantum).unwrap_or(0)
            } else {
                0
            };
            backlog.tag_at(path.id, skip, share);
            if leads && path.quantum > 0 {
                backlog.align(path.quantum);
            }
            any_leads |= leads;
        }
        if !any_leads {
            // Whichever path pulls first takes the first bytes, so no gap is left at all.
            backlog.align(u64::MAX);
        }
    }
}

/// While an object is still being written, a far path's delay costs nothing, so it shares whatever
/// would have to queue on the quicker ones. That is nothing if they keep up with the writer.
fn left_for_early_start<'a>(
    own: &Outlook,
    quicker: impl Iterator<Item = &'a Outlook>,
    unsent: f64,
    coming: Coming,
) -> f64 {
    let (mut leave_sooner, mut while_written) = (0.0, 0.0);
    for other in quicker {
        leave_sooner += other.delivers_by(own.next - own.forward + other.forward + coming.reserve);
        while_written += other.delivers_by(coming.seconds() + other.forward);
    }
    match while_written < unsent + coming.bytes as f64 {
        true => unsent - leave_sooner,
        false => 0.0,
    }
}

impl Scheduler for Auto {
    fn name(&self) -> &str {
        "auto"
    }

    fn queues_ahead(&self) -> bool {
        true
    }

    fn schedule(&mut self, view: &View<'_>, backlog: &mut Backlog) {
        retag(view, backlog);
        self.copies.observe(view, backlog);
        let takes_back = (self.guess.as_mut()).is_some_and(|guess| guess.update(view, backlog));
        let must_wait = match backlog.unsent() {
            0 => !self.copies.is_due(view.now),
            _ => backlog.first_unsent() >= view.window_end,
        };
        if takes_back || must_wait {
            return;
        }
        let [mut nearest, mut second] = [u64::MAX; 2];
        for path in view.paths {
            self.histories[path.id.index()].observe(view.now, path);
            let rtt = nanos(path.min_rtt);
            (nearest, second) = (nearest.min(rtt), second.min(nearest.max(rtt)));
        }
        self.nearest_rtts = [nearest, second];

        // Two paths are the usual case, and the compiler unrolls their loops.
        match view.paths {
            paths @ [_, _] => self.plan::<2>(view, paths, backlog),
            paths => self.plan::<MAX_PATHS>(view, paths, backlog),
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
        if let Some(guess) = &mut self.guess {
            guess.on_sent(flight);
        }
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
