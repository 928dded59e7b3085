//! Recorded link capacity in Mahimahi's format.

use std::{fmt, str::FromStr, sync::Arc};

/// What one line of a trace lets out of the queue, in IP bytes.
const OPPORTUNITY_BYTES: usize = 1500;
const NANOS_PER_MILLI: u64 = 1_000_000;

/// Recorded link capacity: each line is a millisecond at which 1,500 bytes may leave the queue.
/// The trace repeats after its last line. Clones share the data.
#[derive(Clone, PartialEq, Eq)]
pub struct Trace {
    millis: Arc<[u32]>,
}

/// Why a trace cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: {cause}")]
#[non_exhaustive]
pub struct TraceError {
    /// The line at fault, counted from 1.
    pub line: usize,
    /// What is wrong with it.
    pub cause: String,
}

impl Trace {
    /// A trace with one of these rates, in Mbit/s, for each millisecond. It is `None` if they
    /// carry less than one line does.
    pub fn from_rates(mbit: impl IntoIterator<Item = f64>) -> Option<Self> {
        let (mut millis, mut lines) = (Vec::new(), 0.0);
        for (time, mbit) in (1..).zip(mbit) {
            lines += mbit * 125.0 / OPPORTUNITY_BYTES as f64;
            millis.resize(millis.len().max(lines as usize), time);
        }
        (!millis.is_empty()).then(|| Self {
            millis: millis.into(),
        })
    }

    /// The mean rate over one round of the trace, in Mbit/s.
    pub fn mean_mbit(&self) -> f64 {
        (self.millis.len() * OPPORTUNITY_BYTES * 8) as f64 / (self.period() as f64 / 1e3)
    }

    /// How long the trace runs before it repeats.
    pub fn duration(&self) -> std::time::Duration {
        std::time::Duration::from_nanos(self.period())
    }

    fn period(&self) -> u64 {
        u64::from(self.millis[self.millis.len() - 1]) * NANOS_PER_MILLI
    }

    /// The time of an opportunity, numbered across repeats.
    fn time_of(&self, opportunity: u64) -> u64 {
        let lines = self.millis.len() as u64;
        let millis = self.millis[(opportunity % lines) as usize];
        opportunity / lines * self.period() + u64::from(millis) * NANOS_PER_MILLI
    }

    fn first_at_or_after(&self, time: u64) -> u64 {
        // The last lines of a round fall on the same instant as the start of the next.
        let round = time.saturating_sub(1) / self.period();
        let within = time - round * self.period();
        let line = self
            .millis
            .partition_point(|&millis| u64::from(millis) * NANOS_PER_MILLI < within);
        round * self.millis.len() as u64 + line as u64
    }
}

impl FromStr for Trace {
    type Err = TraceError;

    fn from_str(text: &str) -> Result<Self, TraceError> {
        let mut millis: Vec<u32> = Vec::new();
        let mut last_line = 1;
        for (number, line) in entries(text) {
            last_line = number;
            let fail = |cause| TraceError {
                line: last_line,
                cause,
            };
            let time = parse_millis(line).ok_or_else(|| {
                let shown: String = line.chars().take(40).collect();
                fail(format!(
                    "expected a whole number of milliseconds from 0 to {}, found {shown:?}",
                    u32::MAX
                ))
            })?;
            if let Some(previous) = millis.last().filter(|&&previous| previous > time) {
                return Err(fail(format!(
                    "the trace is not sorted: {time} comes after {previous}"
                )));
            }
            millis.push(time);
        }
        let cause = match millis.last() {
            None => "the trace is empty",
            Some(0) => "the trace has no length: its last time must be above 0",
            Some(_) => {
                return Ok(Self {
                    millis: millis.into(),
                });
            }
        };
        Err(TraceError {
            line: last_line,
            cause: cause.into(),
        })
    }
}

/// The lines that are neither empty nor comments, each with its number.
pub(super) fn entries(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let lines = (1..).zip(text.trim_start_matches('\u{feff}').lines().map(str::trim));
    lines.filter(|(_, line)| !line.is_empty() && !line.starts_with('#'))
}

/// Spreadsheets and NumPy save whole numbers as `25.0`, `2.5e+01`, `"25"` or `25,`.
pub(super) fn parse_number(text: &str) -> Option<f64> {
    text.trim_end_matches([',', ';'])
        .trim_matches('"')
        .parse()
        .ok()
}

fn parse_millis(text: &str) -> Option<u32> {
    let number = parse_number(text)?;
    Some(number as u32).filter(|&whole| f64::from(whole) == number)
}

impl fmt::Debug for Trace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (mbit, duration) = (self.mean_mbit(), self.duration());
        write!(f, "Trace({mbit:.2} Mbit/s for {duration:?})")
    }
}

/// How far a link has used its trace.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Cursor {
    opportunity: u64,
    bytes_used: usize,
}

impl Cursor {
    /// When `bytes` that are ready at `time` have left. Opportunities that passed unused are lost.
    pub(super) fn send(&mut self, trace: &Trace, time: u64, bytes: usize) -> u64 {
        if trace.time_of(self.opportunity) < time {
            self.opportunity = trace.first_at_or_after(time);
            self.bytes_used = 0;
        }
        self.bytes_used += bytes;
        while self.bytes_used > OPPORTUNITY_BYTES {
            self.bytes_used -= OPPORTUNITY_BYTES;
            self.opportunity += 1;
        }
        trace.time_of(self.opportunity)
    }
}
