//! Blocking Estimation: Hurtig et al., "Low-Latency Scheduling in MPTCP", IEEE/ACM Transactions
//! on Networking 27(1), 2019, Algorithm 1.
//!
//! Line 6 of the listing prints a product where the text subtracts. We follow the text.

use std::ops::RangeInclusive;

use crate::model::{Unblocker, nearest, ranked, retag};
use crate::{Backlog, Instant, Path, Scheduler, View};

/// Lowest RTT first, except that a slower path sends only if the fastest one will not run out of
/// send window while that data is under way.
#[derive(Clone, Debug)]
pub struct Blest {
    lambda: f64,
    lambda_range: RangeInclusive<f64>,
    increase: f64,
    decrease: f64,
    slow_start_estimate: bool,
    penalisation: bool,
    /// When the fast path's current round trip ends, and whether it has been blocked in it.
    round_ends: Option<Instant>,
    blocked: bool,
    unblocker: Option<Unblocker>,
}

impl Default for Blest {
    fn default() -> Self {
        Self {
            lambda: 1.0,
            lambda_range: 1.0..=1.3,
            increase: 0.04,
            decrease: 0.01,
            slow_start_estimate: true,
            penalisation: true,
            round_ends: None,
            blocked: false,
            unblocker: Some(Unblocker::default()),
        }
    }
}

impl Blest {
    /// Algorithm 1 alone, without what the later Linux version added. It resends nothing.
    pub fn published() -> Self {
        Self {
            slow_start_estimate: false,
            unblocker: None,
            ..Self::default()
        }
    }

    /// The first value of λ, the factor that corrects the estimate. The paper's is 1.0; the Linux
    /// version began at 1.2.
    #[must_use]
    pub fn lambda(mut self, lambda: f64) -> Self {
        self.lambda = lambda;
        self
    }

    /// The limits of λ. The paper gives none; the default is Linux's, 1.0 to 1.3.
    #[must_use]
    pub fn lambda_range(mut self, range: RangeInclusive<f64>) -> Self {
        self.lambda_range = range;
        self
    }

    /// How much λ rises after a round trip with blocking, and falls after one without. The paper
    /// gives no value; the defaults are Linux's, 0.04 and 0.01.
    #[must_use]
    pub fn lambda_steps(mut self, increase: f64, decrease: f64) -> Self {
        (self.increase, self.decrease) = (increase, decrease);
        self
    }

    /// Whether the estimate doubles the fast path's window in each round of its first slow start,
    /// as the later Linux version does. The paper's adds one segment. On by default.
    #[must_use]
    pub fn slow_start_estimate(mut self, enabled: bool) -> Self {
        self.slow_start_estimate = enabled;
        self
    }

    /// Whether to halve the window of a path that blocks the connection all the same, as the later
    /// Linux version does. The paper does not. On by default.
    #[must_use]
    pub fn penalisation(mut self, enabled: bool) -> Self {
        self.penalisation = enabled;
        self
    }

    /// Lines 4 and 5: X, the bytes that `fast` will send during one round trip of `slow`.
    #[inline]
    fn sent_meanwhile(&self, fast: &Path, slow: &Path) -> f64 {
        let rtts = slow.rtt() as f64 / fast.rtt() as f64;
        let linear = (fast.cwnd as f64 + fast.mss as f64 * (rtts - 1.0) / 2.0) * rtts;
        if self.slow_start_estimate && fast.ssthresh == u64::MAX {
            let doubled = fast.cwnd.saturating_mul((1 << (rtts as u32).min(32)) - 1);
            return linear.max(doubled as f64);
        }
        linear
    }

    fn adapt_lambda(&mut self, now: Instant, fast: &Path, blocked: bool) {
        if now >= *self.round_ends.get_or_insert(now + fast.srtt) {
            self.lambda += if self.blocked {
                self.increase
            } else {
                -self.decrease
            };
            self.lambda = self
                .lambda
                .max(*self.lambda_range.start())
                .min(*self.lambda_range.end());
            (self.round_ends, self.blocked) = (Some(now + fast.srtt), false);
        }
        self.blocked |= blocked;
    }
}

impl Scheduler for Blest {
    fn name(&self) -> &str {
        "blest"
    }

    fn schedule(&mut self, view: &View<'_>, backlog: &mut Backlog) {
        retag(view, backlog);
        let Some(fast) = nearest(view) else { return };
        let blocking = Unblocker::blocking(view, backlog);
        self.adapt_lambda(
            view.now,
            fast,
            blocking.is_some_and(|b| b.idle.id == fast.id),
        );

        // Lines 1 and 2.
        backlog.tag(fast.id, fast.sendable());

        // Lines 3 to 7, for as many segments as pass the test. Every slower path takes its bytes
        // from the same send window.
        let is_slow = |path: &Path| path.id != fast.id;
        let held: u64 = view
            .paths
            .iter()
            .filter(|p| is_slow(p))
            .map(|p| p.in_flight)
            .sum();
        let mut window = view
            .window_end
            .saturating_sub(view.acked)
            .saturating_sub(held);
        for slow in ranked(view.paths, |p| {
            (is_slow(p) && p.can_send()).then(|| p.rtt())
        }) {
            let spare =
                window.saturating_sub((self.sent_meanwhile(fast, slow) * self.lambda) as u64);
            window -= backlog.tag(slow.id, slow.sendable().min(spare - spare % slow.segment()));
        }

        // For when the estimate was wrong.
        if let Some(unblocker) = &mut self.unblocker {
            unblocker.run(view, backlog, self.penalisation);
        }
    }
}
