//! The largest packet that a path carries, with ICMP (RFC 1191, RFC 8201) or without (RFC 4821).

use std::time::Duration;

use mpstack_sched::Instant;

/// The sizes to fall back to at a black hole: IPv6's minimum, which passes any tunnel, then IPv4's.
/// Finer steps would each cost timeouts, and gain little.
const STEPS: [u32; 2] = [1280, 576];
/// RFC 1191 3.
const RETRY_LARGER_AFTER: Duration = Duration::from_secs(600);

/// A carrier repeats the headers in every segment, and one system call takes no more than this.
const MAX_CARRIED_BURST: u32 = 65_000;

#[derive(Debug)]
pub(crate) struct PathMtu {
    current: u32,
    /// What the interface and the peer's MSS allow.
    ceiling: u32,
    floor: u32,
    /// [`STEPS`], less what a carrier adds.
    steps: [u32; 2],
    lowered_at: Instant,
    /// Timeouts in a row during which small packets still got through.
    suspicion: u8,
    is_carried: bool,
}

impl PathMtu {
    pub fn new(ceiling: u32, is_ipv4: bool, overhead: u32) -> Self {
        let steps = STEPS.map(|step| step - overhead.min(STEPS[1] / 2));
        // An IPv6 packet inside a carrier may be crossing IPv4.
        let floor = steps[usize::from(is_ipv4 || overhead > 0)].min(ceiling);
        Self {
            current: ceiling,
            ceiling,
            floor,
            steps,
            lowered_at: Instant::ZERO,
            suspicion: 0,
            is_carried: overhead > 0,
        }
    }

    /// Takes in the peer's MSS, during the handshake.
    pub fn limit(&mut self, ceiling: u32) {
        self.ceiling = self.ceiling.min(ceiling);
        self.current = self.ceiling;
        self.floor = self.floor.min(ceiling);
    }

    /// How many segments a burst may have, if the carrier limits that.
    pub fn burst_segments(&self) -> Option<u32> {
        (self.is_carried).then(|| (MAX_CARRIED_BURST / self.current).max(1))
    }

    pub fn get(&self) -> u32 {
        self.current
    }

    /// The size, and when it was found, if it is less than the interfaces allow. It is for other
    /// subflows to start from, and so never below the first step.
    pub fn finding(&self) -> Option<(Instant, u32)> {
        (self.current < self.ceiling).then_some((self.lowered_at, self.current.max(self.steps[0])))
    }

    /// Starts from another subflow's finding. Returns whether the size changed.
    pub fn adopt(&mut self, now: Instant, (found_at, mtu): (Instant, u32)) -> bool {
        now.since(found_at) < RETRY_LARGER_AFTER && self.lower(found_at, mtu)
    }

    /// Returns whether the size changed.
    pub fn lower(&mut self, now: Instant, mtu: u32) -> bool {
        let lowered = mtu.max(self.floor) < self.current;
        if lowered {
            self.current = mtu.max(self.floor);
            self.lowered_at = now;
        }
        lowered
    }

    /// Full segments timed out. That points to their size only if the peer `answered` small ones
    /// meanwhile, twice running. Returns whether the size changed.
    pub fn on_timeout(&mut self, now: Instant, answered: bool) -> bool {
        self.suspicion = if answered {
            self.suspicion.saturating_add(1)
        } else {
            0
        };
        let step = self.steps.into_iter().find(|&step| step < self.current);
        self.suspicion >= 2 && step.is_some_and(|step| self.lower(now, step))
    }

    /// Returns whether the size changed.
    pub fn on_progress(&mut self, now: Instant) -> bool {
        self.suspicion = 0;
        let expired =
            self.current < self.ceiling && now.since(self.lowered_at) > RETRY_LARGER_AFTER;
        if expired {
            self.current = self.ceiling;
        }
        expired
    }
}
