//! The datagrams and figures of calls and videos, the same for simulated and live runs.

use std::time::Duration;

use serde::Serialize;

use crate::stats::{millis, quantile, rounded};

/// A round trip beyond this is too late for a conversation.
const LATE_MS: f64 = 200.0;

/// The record of one flow to an echo server. Its datagrams are numbered from 0 as they are sent.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Echoes {
    /// When each was sent, and whether it has come back.
    datagrams: Vec<(Duration, bool)>,
    /// Only those that are sent in this time count.
    timed: std::ops::Range<Duration>,
    /// The highest number that has come back.
    highest: usize,
    last_arrival: Duration,
    round_trips_ms: Vec<f64>,
    longest_gap: Duration,
    reordered: usize,
    faulty: u64,
}

/// The results of one or more flows of a kind.
#[derive(Clone, Debug, Serialize)]
pub struct CallFigures {
    /// The share that never came back.
    pub lost: f64,
    /// The share that is lost or takes over 200 ms.
    pub late: f64,
    /// The median round trip of those that came back.
    pub p50_ms: Option<f64>,
    /// Its 99th percentile.
    pub p99_ms: Option<f64>,
    /// The longest time in which nothing came back.
    pub longest_gap_ms: f64,
    /// The share that came back after a later one (RFC 4737).
    pub reordered: f64,
    /// How many came back twice or changed.
    pub faulty: u64,
}

/// The datagram of this number: the number, then bytes that depend on it and on their place.
pub fn datagram(number: u64, size: usize) -> Vec<u8> {
    // A prime, so that a piece misplaced by a power of two does not match.
    let filling = (number..).map(|place| (place % 251) as u8);
    (number.to_be_bytes().into_iter().chain(filling).take(size)).collect()
}

/// The number of a datagram that has come back intact.
pub fn number_of(received: &[u8], size: usize) -> Option<u64> {
    let number = u64::from_be_bytes(*received.first_chunk()?);
    (number <= u32::MAX.into() && received == datagram(number, size)).then_some(number)
}

impl Echoes {
    /// How long after the timed part its last datagrams may still come back.
    pub const GRACE: Duration = Duration::from_secs(1);

    /// A flow of which the datagrams sent in this time count.
    pub fn new(timed: std::ops::Range<Duration>) -> Self {
        Self {
            last_arrival: timed.start,
            timed,
            ..Self::default()
        }
    }

    /// Returns the datagram's number.
    pub fn on_sent(&mut self, now: Duration) -> u64 {
        self.datagrams.push((now, false));
        self.datagrams.len() as u64 - 1
    }

    /// Records an echo. `number` is `None` if it came back damaged.
    pub fn on_echo(&mut self, now: Duration, number: Option<u64>) {
        let number = number.map_or(usize::MAX, |number| number as usize);
        let Some((sent_at, is_back @ false)) = self.datagrams.get_mut(number) else {
            self.faulty += 1;
            return;
        };
        *is_back = true;
        if self.last_arrival < self.timed.end && now > self.last_arrival {
            self.longest_gap = self.longest_gap.max(now - self.last_arrival);
            self.last_arrival = now;
        }
        if self.timed.contains(sent_at) {
            self.round_trips_ms.push(millis(now - *sent_at));
            self.reordered += usize::from(number < self.highest);
        }
        self.highest = self.highest.max(number);
    }

    /// How many of the timed datagrams came back.
    pub fn returned(&self) -> usize {
        self.round_trips_ms.len()
    }

    fn timed_count(&self) -> usize {
        let is_timed = |(sent_at, _): &&(Duration, bool)| self.timed.contains(sent_at);
        self.datagrams.iter().filter(is_timed).count()
    }

    fn longest_gap(&self) -> Duration {
        (self.longest_gap).max(self.timed.end.saturating_sub(self.last_arrival))
    }
}

impl CallFigures {
    /// The figures of all these flows together, if there are any.
    pub fn new<'a>(flows: impl IntoIterator<Item = &'a Echoes>) -> Option<Self> {
        let flows: Vec<_> = flows.into_iter().collect();
        let longest_gap = flows.iter().map(|flow| flow.longest_gap()).max()?;
        let sent: usize = flows.iter().map(|flow| flow.timed_count()).sum();
        let times: Vec<_> = (flows.iter().flat_map(|flow| &flow.round_trips_ms).copied()).collect();
        let percentile =
            |fraction| (!times.is_empty()).then(|| rounded(quantile(&times, fraction)));
        let reordered: usize = flows.iter().map(|flow| flow.reordered).sum();
        Some(Self {
            lost: (sent - times.len()) as f64 / sent.max(1) as f64,
            late: (sent - times.iter().filter(|&&ms| ms <= LATE_MS).count()) as f64
                / sent.max(1) as f64,
            p50_ms: percentile(0.5),
            p99_ms: percentile(0.99),
            longest_gap_ms: rounded(millis(longest_gap)),
            reordered: reordered as f64 / times.len().max(1) as f64,
            faulty: flows.iter().map(|flow| flow.faulty).sum(),
        })
    }

    /// The loss, the 99th percentile, the longest gap and the reordering as text.
    pub fn cells(&self) -> [String; 4] {
        let percent = |share: f64| format!("{:.1}%", share * 100.0);
        let p99 = self.p99_ms.map(|ms| format!("{ms:.0}")).unwrap_or_default();
        let gap = format!("{:.0}", self.longest_gap_ms);
        [percent(self.lost), p99, gap, percent(self.reordered)]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_changed_or_shortened_datagram_has_no_number() {
        let intact = datagram(7, 200);
        assert_eq!(number_of(&intact, 200), Some(7));
        assert_eq!(number_of(&intact[..199], 200), None);
        for place in [0, 7, 8, 199] {
            let mut changed = intact.clone();
            changed[place] ^= 0xff;
            assert_eq!(number_of(&changed, 200), None);
        }
    }

    #[test]
    fn losses_gaps_reordering_and_copies_are_counted_in_the_timed_part() {
        let ms = Duration::from_millis;
        let mut echoes = Echoes::new(ms(20)..ms(120));
        for number in 0..7 {
            assert_eq!(echoes.on_sent(ms(20 * number)), number);
        }
        // 0 is untimed, 3 is lost, 4 comes after 5 and again, and 9 was never sent.
        for (at, number) in [
            (10, 0),
            (30, 1),
            (50, 2),
            (110, 5),
            (111, 4),
            (112, 4),
            (113, 9),
        ] {
            echoes.on_echo(ms(at), Some(number));
        }
        let figures = CallFigures::new([&echoes]).unwrap();
        assert_eq!((figures.lost, figures.reordered), (0.2, 0.25));
        assert_eq!((figures.longest_gap_ms, figures.faulty), (60.0, 2));
        assert_eq!((figures.p50_ms, figures.p99_ms), (Some(10.0), Some(31.0)));

        let mut silent = Echoes::new(ms(0)..ms(500));
        silent.on_sent(ms(0));
        let figures = CallFigures::new([&silent]).unwrap();
        assert_eq!((figures.lost, figures.longest_gap_ms), (1.0, 500.0));
    }
}
