//! Measuring the paths for an application that asks for its bandwidth and sends too little to show it.
//!
//! A rate is read from the spacing of ACKs, which takes several segments in a row. Where the
//! application's data makes no such train, copies of its unacknowledged bytes do, as padding does
//! in WebRTC. A receiver discards them like any other copy (RFC 8684 3.3.1).

use std::ops::Range;
use std::time::Duration;

use mpstack_sched::{Instant, MAX_PATHS, PathId};

use crate::congestion::Class;
use crate::subflow::Subflow;

/// A path is sounded when its rate is this old, so that a fall shows within a second.
const INTERVAL: Duration = Duration::from_millis(200);
/// But copies take no more of a path than one part in this many.
const SHARE: u64 = 8;
/// It is sounded again at once if its rate has risen by one part in this many.
const RISE: u64 = 4;
/// Two segments draw the first ACK, and a train that counts has three more.
const TRAIN_SEGMENTS: u64 = 6;
/// Smaller copies would measure mostly headers.
pub(super) const MIN_COPY: u64 = 500;
/// Probing stops this long after the application last asked for its bandwidth.
const INTEREST: Duration = Duration::from_secs(2);

#[derive(Debug, Default)]
pub(super) struct RateProbe {
    wanted_until: Instant,
    /// The subflow, and the bytes that its train still lacks.
    train: Option<(PathId, u64)>,
    /// When each path's last train began, and the rate that it had then.
    last: [(Instant, Option<u64>); MAX_PATHS],
}

impl RateProbe {
    pub fn on_question(&mut self, now: Instant) {
        self.wanted_until = now + INTEREST;
    }

    /// The subflow that should send copies now, of those that take data.
    pub fn choose<'a>(
        &mut self,
        now: Instant,
        mut usable: impl Iterator<Item = &'a Subflow>,
    ) -> Option<&'a Subflow> {
        if now >= self.wanted_until {
            return None;
        }
        self.train
            .take_if(|(slot, _)| now.since(self.last[slot.index()].0) >= INTERVAL);
        if let Some((slot, _)) = self.train {
            return usable.find(|subflow| subflow.slot == Some(slot));
        }
        let (subflow, slot) = usable.find_map(|subflow| {
            let slot = (subflow.describe(Class::Bulk))
                .filter(|path| !path.metered && !path.in_recovery)?
                .id;
            let spaced = SHARE * TRAIN_SEGMENTS * subflow.tcb.sender.mss() * 1000;
            let rest =
                (subflow.bandwidth()).map_or(INTERVAL, |rate| Duration::from_millis(spaced / rate));
            let (began_at, before) = self.last[slot.index()];
            // A train leaves only a little faster than the known rate, so a large rise takes several.
            let is_rising = (before.zip(subflow.bandwidth()))
                .is_some_and(|(before, rate)| rate > before + before / RISE);
            let is_due =
                is_rising || now.since(began_at.max(subflow.measured_at())) >= rest.max(INTERVAL);
            is_due.then_some((subflow, slot))
        })?;
        self.last[slot.index()] = (now, subflow.bandwidth());
        self.train = Some((slot, TRAIN_SEGMENTS * subflow.tcb.sender.mss()));
        Some(subflow)
    }

    /// The part of `unacknowledged` to send again, at most `budget` bytes.
    pub fn take(&mut self, unacknowledged: Range<u64>, budget: u64) -> Option<Range<u64>> {
        let (_, lacking) = self.train.as_mut()?;
        let length = (unacknowledged.end - unacknowledged.start)
            .min(budget)
            .min(*lacking);
        *lacking -= length;
        self.train.take_if(|(_, lacking)| *lacking == 0);
        (length > 0).then(|| unacknowledged.end - length..unacknowledged.end)
    }
}
