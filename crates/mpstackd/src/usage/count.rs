//! One link's use of data in its billing period.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use time::OffsetDateTime;

/// A clock that shows a time before this has not been set: 1 January 2025.
pub const CLOCK_IS_SET: i64 = 1_735_689_600;
/// A count that lies this far in the future was made under a wrong clock. Less may be a router
/// that boots with the time of its last shutdown.
const FAR_AHEAD: i64 = 62 * 86_400;

/// What each interface has carried, both ways, since it appeared.
pub type Counters = BTreeMap<String, u64>;

#[derive(Clone, Default, Deserialize, Serialize)]
pub struct PeriodUsage {
    pub used_bytes: u64,
    /// A time within the period, in seconds since 1970, unless the clock was never set.
    pub counted_at: Option<i64>,
    /// The link's counters when they were last added.
    pub counters: Counters,
}

impl PeriodUsage {
    /// A counter that is new or has fallen belongs to a modem that was plugged in again.
    pub fn add(&mut self, counters: Counters) {
        for (interface, &now) in &counters {
            let before = self
                .counters
                .get(interface)
                .filter(|&&before| before <= now);
            self.used_bytes = self.used_bytes.saturating_add(now - before.unwrap_or(&0));
        }
        self.counters = counters;
    }

    /// Starts a new period if a reset day has begun, in UTC, since the last call.
    pub fn follow_calendar(&mut self, now: i64, reset_day: u8) {
        if now < CLOCK_IS_SET {
            return;
        }
        let then = self.counted_at.filter(|&then| then < now + FAR_AHEAD);
        if then.is_some_and(|then| is_new_period(then, now, reset_day)) {
            self.used_bytes = 0;
        }
        self.counted_at = Some(then.unwrap_or(now).max(now));
    }
}

pub fn is_new_period(then: i64, now: i64, reset_day: u8) -> bool {
    then >= CLOCK_IS_SET && period(then, reset_day) < period(now, reset_day)
}

/// Counts the months, each from its reset day.
fn period(time: i64, reset_day: u8) -> Option<i32> {
    let date = OffsetDateTime::from_unix_timestamp(time).ok()?.date();
    let is_early = date.day() < reset_day.min(date.month().length(date.year()));
    Some(12 * date.year() + date.month() as i32 - i32::from(is_early))
}

#[cfg(test)]
mod tests {
    use time::{Date, Month};

    use super::*;

    /// On which of the dates the count starts afresh.
    fn resets(reset_day: u8, dates: &[(i32, u8, u8)]) -> Vec<usize> {
        let mut count = PeriodUsage::default();
        let mut is_reset = |&(year, month, day): &(i32, u8, u8)| {
            let date = Date::from_calendar_date(year, Month::try_from(month).unwrap(), day);
            count.used_bytes = 1;
            count.follow_calendar(
                date.unwrap().midnight().assume_utc().unix_timestamp(),
                reset_day,
            );
            count.used_bytes == 0
        };
        (0..dates.len())
            .filter(|&at| is_reset(&dates[at]))
            .collect()
    }

    #[test]
    fn a_period_ends_on_its_reset_day_or_the_last_of_a_shorter_month() {
        let dates = [(2026, 12, 14), (2026, 12, 15), (2027, 1, 14), (2027, 6, 1)];
        assert_eq!(resets(15, &dates), [1, 3]);
        let dates = [
            (2027, 1, 31),
            (2027, 2, 27),
            (2027, 2, 28),
            (2027, 3, 30),
            (2027, 3, 31),
        ];
        assert_eq!(resets(31, &dates), [2, 4]);
    }

    #[test]
    fn a_clock_that_is_unset_or_steps_back_resets_nothing() {
        let dates = [
            (1970, 1, 1),
            (2027, 3, 2),
            (1970, 1, 1),
            (2027, 2, 27),
            (2027, 3, 3),
            (2027, 4, 1),
        ];
        assert_eq!(resets(1, &dates), [5]);
        // Nor does a time far ahead stop the resets to come.
        assert_eq!(resets(1, &[(2099, 1, 1), (2027, 3, 2), (2027, 4, 1)]), [2]);
    }

    #[test]
    fn a_replugged_modem_adds_to_the_count() {
        let mut count = PeriodUsage::default();
        for readings in [
            &[("wwan0", 100)][..],
            &[("wwan0", 150)],
            &[("wwan0", 20)],
            &[],
            &[("wwan1", 500)],
        ] {
            count.add(
                readings
                    .iter()
                    .map(|&(name, bytes)| (name.into(), bytes))
                    .collect(),
            );
        }
        assert_eq!(count.used_bytes, 670);
    }
}
