//! What connections have learned of each path, for those that follow (RFC 9040).

use std::net::IpAddr;
use std::time::Duration;

use mpstack_sched::Instant;

use crate::congestion::LossRate;
use crate::table::Table;
use crate::tcp::Tcb;
use crate::wire::FourTuple;

/// Peers choose the keys, so the table is emptied at this size.
const MAX_ENTRIES: usize = 16_384;
/// As long as RFC 7661 lets a window go unused.
const LIFETIME: Duration = Duration::from_secs(300);
/// A subflow that has delivered this much knows its path better than the others do.
const OWN_EXPERIENCE: u64 = 64 << 10;

#[derive(Clone, Copy, Debug, Default)]
struct Estimate {
    updated_at: Instant,
    rtt: Option<Duration>,
    measured_at: Instant,
    link_rate: u64,
    cwnd: u64,
    loss: LossRate,
    /// Subflows that start together must share the window.
    sharers: u64,
    shared_at: Instant,
    mtu: Option<(Instant, u32)>,
}

pub(crate) struct Estimates {
    /// Whether windows, rates and round trips are shared.
    enabled: bool,
    by_path: Table<(IpAddr, IpAddr), Estimate>,
}

fn path_of(tuple: &FourTuple) -> (IpAddr, IpAddr) {
    (tuple.local.ip(), tuple.remote.ip())
}

impl Estimates {
    pub fn new(enabled: bool, by_path: foldhash::fast::FixedState) -> Self {
        Self {
            enabled,
            by_path: Table::with_hasher(by_path),
        }
    }

    fn get(&self, now: Instant, path: (IpAddr, IpAddr)) -> Option<&Estimate> {
        self.by_path
            .get(&path)
            .filter(|estimate| now.since(estimate.updated_at) < LIFETIME)
    }

    fn entry(&mut self, now: Instant, tuple: &FourTuple) -> &mut Estimate {
        if self.by_path.len() >= MAX_ENTRIES {
            self.by_path.clear();
        }
        let estimate = self.by_path.entry(path_of(tuple)).or_default();
        estimate.updated_at = now;
        estimate
    }

    pub fn forget(&mut self, local: IpAddr) {
        self.by_path.retain(|(from, _), _| *from != local);
    }

    pub fn rtt(&self, now: Instant, local: IpAddr, remote: IpAddr) -> Option<Duration> {
        self.get(now, (local, remote))?.rtt.filter(|_| self.enabled)
    }

    /// The latest finding that the path takes only smaller packets, with its time (RFC 1191 6.2).
    pub fn mtu(&self, tuple: &FourTuple) -> Option<(Instant, u32)> {
        self.by_path.get(&path_of(tuple))?.mtu
    }

    pub fn record(&mut self, now: Instant, tcb: &Tcb) {
        let path = tcb.sender.share.experience();
        let estimate = self.entry(now, &tcb.tuple);
        estimate.mtu = estimate.mtu.max(tcb.mtu_finding());
        estimate.rtt = Some(tcb.sender.rtt.smoothed());
        estimate.loss.adopt(path.loss);
        if path.delivered >= OWN_EXPERIENCE / 8 && path.link_rate > 0 && path.has_window {
            estimate.measured_at = now;
            estimate.link_rate = path.link_rate;
            // No more than was ever tried, and no more than the path holds without a queue.
            let path_holds = (path.link_rate as f64 * path.min_rtt.as_secs_f64()) as u64;
            estimate.cwnd = estimate.cwnd.max(path.cwnd).min(path_holds);
        }
    }

    /// Lets a path that has carried little start from what others measured.
    pub fn seed(&mut self, now: Instant, tcb: &mut Tcb) {
        let path = tcb.sender.share.experience();
        if !self.enabled || path.delivered >= OWN_EXPERIENCE || !path.has_window {
            return;
        }
        let Some(estimate) = self.by_path.get_mut(&path_of(&tcb.tuple)) else {
            return;
        };
        tcb.sender.share.adopt_loss(estimate.loss);
        if estimate.link_rate == 0 || now.since(estimate.measured_at) >= LIFETIME {
            return;
        }
        if now.since(estimate.shared_at) > path.min_rtt {
            (estimate.sharers, estimate.shared_at) = (0, now);
        }
        estimate.sharers += 1;
        let cwnd = estimate.cwnd / estimate.sharers;
        tcb.sender.share.seed(cwnd, estimate.link_rate);
    }
}
