//! The default scheduler: every path is given what it can deliver before the others would finish.

mod copies;
mod history;
mod outlook;

use std::time::Duration;

use self::copies::Copies;
use self::history::History;
use self::outlook::Outlook;
use crate::model::retag;
use crate::{Ack, Backlog, Flight, MAX_PATHS, Path, PathId, Scheduler, View};

/// A busy host can delay an ACK by this much, however short the path.
const MIN_SILENCE: Duration = Duration::from_millis(20);
/// Data is sent ahead only where that makes up for at least this many seconds.
const MIN_LEAD: f64 = 0.001;

/// Predicts when each path would deliver, from its rate, delay, queue, window and spread, and has all
/// of them finish together.
///
/// It also copies the end of a burst onto a second path when the first may be late, measures unused
/// paths with copies, and has the transport take data back from a path that falls silent.
#[derive(Clone, Debug)]
pub struct Auto {
    caution: f64,
    rescues: bool,
    copies: Copies,
    histories: [History; MAX_PATHS],
}

impl Default for Auto {
    fn default() -> Self {
        Self {
            caution: 1.0,
            rescues: true,
            copies: Copies::default(),
            histories: Default::default(),
        }
    }
}

impl Auto {
    /// How much may be sent twice: `share` of all new bytes, and as many again as the first
    /// `per_burst` after each pause. The defaults are 0.01 and 9,000; zero for both turns copies off.
    #[must_use]
    pub fn duplicate_budget(mut self, share: f64, per_burst: u64) -> Self {
        self.copies.share = share.max(0.0);
        self.copies.per_burst = per_burst;
        self
    }

    /// How much a path's varying delay and its losses count against it. The default is 1.
    #[must_use]
    pub fn caution(mut self, caution: f64) -> Self {
        self.caution = caution.max(0.0);
        self
    }

    /// With `false`, data on a silent path waits for the retransmission timeout.
    #[must_use]
    pub fn rescue(mut self, rescue: bool) -> Self {
        self.rescues = rescue;
        self
    }

    fn share_out(view: &View<'_>, backlog: &mut Backlog, outlooks: &[Outlook]) {
        let unsent = backlog.unsent() as f64;
        let first = (0..outlooks.len())
            .min_by(|&a, &b| outlooks[a].next.total_cmp(&outlooks[b].next))
            .unwrap_or(0);
        for (index, path) in view
            .paths
            .iter()
            .enumerate()
            .filter(|&(index, path)| index != first && path.can_send())
        {
            let own = &outlooks[index];
            let (mut sooner, mut rate) = (0.0, own.rate);
            for (other, outlook) in outlooks.iter().enumerate() {
                if other != index && outlook.next <= own.next {
                    sooner += outlook.delivers_by(own.next);
                    rate += outlook.rate;
                }
            }
            if sooner >= unsent {
                continue;
            }
            let mss = path.segment();
            let further = ((unsent - sooner - mss as f64) * own.rate / rate) as u64;
            let share = (mss + further - further % mss).min(path.sendable());
            let leads = own.next - outlooks[first].next > MIN_LEAD;
            let skip = if leads {
                (sooner as u64).min(backlog.unsent().saturating_sub(share))
            } else {
                0
            };
            backlog.tag_at(path.id, skip, share);
        }
        backlog.tag(view.paths[first].id, view.paths[first].sendable());
    }
}

impl Scheduler for Auto {
    fn name(&self) -> &str {
        "auto"
    }

    fn schedule(&mut self, view: &View<'_>, backlog: &mut Backlog) {
        retag(view, backlog);
        let mut outlooks = [Outlook::default(); MAX_PATHS];
        let mut is_idle = true;
        for (path, outlook) in view.paths.iter().zip(&mut outlooks) {
            let history = &mut self.histories[path.id.index()];
            history.observe(view.now, path);
            *outlook = Outlook::of(view.now, path, history, self.caution);
            is_idle &= path.in_flight == 0;
        }
        let outlooks = &outlooks[..view.paths.len().min(MAX_PATHS)];
        if is_idle {
            self.copies.on_idle();
        }
        if backlog.unsent() > 0 && !outlooks.is_empty() {
            Self::share_out(view, backlog, outlooks);
        } else if view
            .objects
            .last()
            .is_none_or(|object| object.end <= view.written)
        {
            self.copies
                .spend(view, backlog, outlooks, &mut self.histories);
        }
    }

    fn silence_limit(&self, path: &Path) -> Option<Duration> {
        let limit = path.srtt + path.rttvar.mul_f64(4.0).max(path.srtt.mul_f64(0.5));
        self.rescues.then(|| limit.max(MIN_SILENCE))
    }

    fn on_sent(&mut self, flight: &Flight) {
        let bytes = flight.range.end - flight.range.start;
        let is_copy = flight.is_repeat;
        self.copies.on_sent(bytes, is_copy);
        self.histories[flight.path.index()].on_sent(flight, is_copy);
    }

    fn on_ack(&mut self, ack: &Ack) {
        self.histories[ack.path.index()].on_ack(ack);
    }

    fn on_path_removed(&mut self, path: PathId) {
        self.histories[path.index()] = History::default();
    }
}
