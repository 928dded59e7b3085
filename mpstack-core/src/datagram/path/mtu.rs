//! Finding the largest packet that a path carries, without ICMP (RFC 8899). Sizes are UDP payloads.

use std::time::Duration;

use mpstack_sched::Instant;

/// Ethernet's MTU, less the IPv4 and UDP headers.
pub(super) const MAX_SIZE: u16 = 1472;
/// RFC 8899 5.1.2's BASE_PLPMTU.
const BASE_SIZE: u16 = 1200;
/// What any IPv4 path carries, whatever its options.
const MIN_SIZE: u16 = 508;
/// RFC 8899 5.1.2's MAX_PROBES, and the losses that make a black hole of a size that worked.
const MAX_LOSSES: u8 = 3;
/// The search ends this near to a size that failed.
const PRECISION: u16 = 8;
/// RFC 8899 5.1.1's PMTU_RAISE_TIMER is ten minutes. Ours is shorter because an outage can pass
/// for a narrow path.
const RAISE_TIME: Duration = Duration::from_secs(60);

pub(super) struct Mtu {
    size: u16,
    /// What the interface allows.
    limit: u16,
    /// The largest size that has not failed in this search.
    ceiling: u16,
    is_probing: bool,
    probes_lost: u8,
    search_began: Instant,
    /// Whether large data has crossed since then. An idle link is not worth a search's 10 kB.
    is_wanted: bool,
    /// The last packet above the fallback size that arrived, and how many have been lost after it.
    large_acked: u64,
    large_lost: u8,
}

impl Mtu {
    pub fn new(now: Instant, limit: u16) -> Self {
        let limit = limit.clamp(MIN_SIZE, MAX_SIZE);
        Self {
            size: BASE_SIZE.min(limit),
            limit,
            ceiling: limit,
            is_probing: false,
            probes_lost: 0,
            search_began: now,
            is_wanted: false,
            large_acked: 0,
            large_lost: 0,
        }
    }

    pub fn size(&self) -> u16 {
        self.size
    }

    fn fallback(&self) -> u16 {
        if self.size > BASE_SIZE {
            BASE_SIZE
        } else {
            MIN_SIZE
        }
    }

    /// The size of a probe to send now. Most paths carry the limit, so that is tried first.
    pub fn next_probe(&mut self, now: Instant) -> Option<u16> {
        if self.is_probing {
            return None;
        }
        if now.since(self.search_began) > RAISE_TIME && std::mem::take(&mut self.is_wanted) {
            (self.ceiling, self.search_began) = (self.limit, now);
        }
        let size = match self.ceiling.saturating_sub(self.size) {
            1.. if self.ceiling == self.limit => self.limit,
            gap @ PRECISION.. => self.size + gap.div_ceil(2),
            _ => return None,
        };
        self.is_probing = true;
        Some(size)
    }

    pub fn on_acked(&mut self, number: u64, size: u16, is_probe: bool) {
        if is_probe {
            (self.size, self.is_probing, self.probes_lost) = (self.size.max(size), false, 0);
        }
        self.is_wanted |= !is_probe && size > self.size / 2;
        if size > self.fallback() {
            (self.large_acked, self.large_lost) = (self.large_acked.max(number), 0);
        }
    }

    /// A packet was lost, although a later one arrived.
    pub fn on_lost(&mut self, now: Instant, number: u64, size: u16, is_probe: bool) {
        if is_probe {
            (self.is_probing, self.probes_lost) = (false, self.probes_lost + 1);
            if self.probes_lost == MAX_LOSSES {
                (self.ceiling, self.probes_lost) = (size - 1, 0);
            }
        } else if (self.fallback() + 1..=self.size).contains(&size) && number > self.large_acked {
            self.large_lost += 1;
            if self.large_lost == MAX_LOSSES {
                (self.size, self.large_lost) = (self.fallback(), 0);
                (self.ceiling, self.search_began) = (self.limit, now);
            }
        }
    }

    /// The probe was lost with everything else, which says nothing of its size.
    pub fn on_outage(&mut self) {
        self.is_probing = false;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_narrow_path_is_searched_again_only_if_it_carries_large_data() {
        let mut mtu = Mtu::new(Instant::ZERO, MAX_SIZE);
        while let Some(size) = mtu.next_probe(Instant::ZERO) {
            match size {
                ..=1400 => mtu.on_acked(0, size, true),
                _ => mtu.on_lost(Instant::ZERO, 0, size, true),
            }
        }
        let later = Instant::ZERO + 2 * RAISE_TIME;
        mtu.on_acked(1, 100, false);
        assert_eq!(mtu.next_probe(later), None);
        mtu.on_acked(2, 1300, false);
        assert_eq!(mtu.next_probe(later), Some(MAX_SIZE));
    }
}
