//! Recorded one-way delay.

use std::{fmt, str::FromStr, sync::Arc, time::Duration};

use super::trace::{TraceError, entries, parse_number};

const MAX_MILLIS: f64 = 10_000.0;

/// Recorded delay: each line is the milliseconds that a packet takes if it leaves within those
/// 10 ms. It repeats after its last line. Clones share the data.
#[derive(Clone, PartialEq, Eq)]
pub struct DelayTrace(Arc<[Duration]>);

impl DelayTrace {
    /// The time that one line covers.
    pub const STEP: Duration = Duration::from_millis(10);

    /// One of these delays for each [`STEP`](Self::STEP), unless there are none.
    pub fn new(delays: impl IntoIterator<Item = Duration>) -> Option<Self> {
        Some(Self(delays.into_iter().collect())).filter(|trace| !trace.0.is_empty())
    }

    /// How long it runs before it repeats.
    pub fn duration(&self) -> Duration {
        Self::STEP * self.0.len() as u32
    }

    pub(super) fn at(&self, time: Duration) -> Duration {
        self.0[(time.as_nanos() / Self::STEP.as_nanos()) as usize % self.0.len()]
    }
}

impl FromStr for DelayTrace {
    type Err = TraceError;

    fn from_str(text: &str) -> Result<Self, TraceError> {
        let delay = |(line, text): (usize, &str)| {
            let millis = parse_number(text).filter(|millis| (0.0..=MAX_MILLIS).contains(millis));
            let delay = millis.map(|millis| Duration::from_secs_f64(millis / 1e3));
            delay.ok_or_else(|| TraceError {
                line,
                cause: format!(
                    "expected a delay from 0 to {MAX_MILLIS} ms, found {:?}",
                    format!("{text:.40}")
                ),
            })
        };
        let delays = entries(text).map(delay).collect::<Result<Vec<_>, _>>()?;
        Self::new(delays).ok_or_else(|| TraceError {
            line: 1,
            cause: "the trace is empty".into(),
        })
    }
}

impl fmt::Debug for DelayTrace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DelayTrace({:?})", self.duration())
    }
}
