//! A published result, and what became of it.

use std::fmt;

use crate::stats::Estimate;

/// What a paper says, and when we accept it.
#[derive(Clone, Copy, Default)]
pub(super) struct Claim {
    pub claim: &'static str,
    pub published: &'static str,
    /// In words, the condition that the experiment computes.
    pub rule: &'static str,
    /// Values that the paper does not give, beyond those of the whole study.
    pub assumed: &'static str,
    /// What is cut without `--full`.
    pub shortened: &'static str,
}

/// A suspected cause of a miss, and what an experiment on it showed.
pub(super) struct Cause {
    pub suspected: &'static str,
    pub finding: String,
    pub confirmed: bool,
}

impl Cause {
    /// A cause that is confirmed if the claim holds after one `change`, by its own rule.
    pub fn rerun(suspected: &'static str, change: &str, (measured, holds): (String, bool)) -> Self {
        Self {
            suspected,
            finding: format!("{change} {measured}"),
            confirmed: holds,
        }
    }
}

pub(super) const UNEXPLAINED: &str = "Unexplained.";

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            suspected, finding, ..
        } = self;
        match self.confirmed {
            true => write!(f, "Confirmed that {suspected}: {finding}."),
            false => write!(f, "We could not confirm that {suspected}: {finding}."),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Replication {
    /// Under the study's conditions, and with every assumption varied.
    Holds,
    /// Under the study's conditions, but not with some assumption varied.
    Fragile,
    Misses,
}

/// A claim's experiment again, with another algorithm or one assumption changed.
#[derive(Debug, serde::Serialize)]
pub(super) struct Rerun {
    pub with: String,
    pub measured: String,
    pub holds: bool,
}

#[derive(Debug, serde::Serialize)]
pub(super) struct Judgement {
    pub paper: &'static str,
    pub claim: &'static str,
    pub published: &'static str,
    pub measured: String,
    pub verdict: Replication,
    /// Whether the verdict is [`Replication::Holds`].
    pub holds: bool,
    pub rule: &'static str,
    /// For the whole paper, then for this claim.
    pub assumed: [&'static str; 2],
    pub shortened: Option<&'static str>,
    /// Only beside a miss.
    pub reason: Option<String>,
    /// With other algorithms, which leave the verdict alone.
    pub beside: Vec<Rerun>,
    pub varied: Vec<Rerun>,
}

impl Judgement {
    /// For a claim that held under the study's conditions.
    pub fn add_variation(&mut self, result: Rerun) {
        if !result.holds {
            (self.verdict, self.holds) = (Replication::Fragile, false);
        }
        self.varied.push(result);
    }
}

impl fmt::Display for Rerun {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let outcome = if self.holds { "holds" } else { "misses" };
        write!(f, "with {}, it {outcome}: {}", self.with, self.measured)
    }
}

impl fmt::Display for Judgement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verdict = match self.verdict {
            Replication::Holds => "holds",
            Replication::Fragile => "FRAGILE",
            Replication::Misses => "MISSES",
        };
        write!(f, "{}: {verdict}", self.claim)?;
        let (held, flips): (Vec<_>, Vec<_>) = self.varied.iter().partition(|rerun| rerun.holds);
        let held: Vec<_> = held.iter().map(|rerun| rerun.with.as_str()).collect();
        let fields = [
            ("published", self.published),
            ("measured", &self.measured),
            ("rule", self.rule),
            ("assumed", self.assumed[1]),
            ("shortened", self.shortened.unwrap_or_default()),
            ("reason", self.reason.as_deref().unwrap_or_default()),
            ("withstood", &held.join("; ")),
        ];
        let mut filled = fields.iter().filter(|(_, text)| !text.is_empty());
        filled.try_for_each(|(label, text)| write!(f, "\n{}", field(label, text)))?;
        let flips = flips.into_iter().map(|rerun| ("flips", rerun));
        let mut reruns = flips.chain(self.beside.iter().map(|rerun| ("beside", rerun)));
        reruns.try_for_each(|(label, rerun)| write!(f, "\n{}", field(label, &rerun.to_string())))
    }
}

/// A label, and its text wrapped beside it.
pub(super) fn field(label: &str, text: &str) -> String {
    const INDENT: usize = 12;
    const WIDTH: usize = 100;
    let mut out = format!("{:INDENT$}", format!("  {label}"));
    let mut column = INDENT;
    for word in text.split_whitespace() {
        let len = 1 + word.chars().count();
        if column + len > WIDTH {
            out += &format!("\n{:INDENT$}", "");
            column = INDENT;
        }
        out += &format!(" {word}");
        column += len;
    }
    out
}

/// The highest and the lowest of some values.
pub(super) fn extremes(values: impl IntoIterator<Item = f64>) -> (f64, f64) {
    let start = (f64::NEG_INFINITY, f64::INFINITY);
    values.into_iter().fold(start, |(high, low), value| {
        (high.max(value), low.min(value))
    })
}

/// Values to `decimals` places, between slashes.
pub(super) fn list(values: impl IntoIterator<Item = f64>, decimals: usize) -> String {
    // A small negative value would print as "-0".
    let scale = 10f64.powi(decimals as i32);
    let text = |value: f64| format!("{:.decimals$}", (value * scale).round() / scale + 0.0);
    values.into_iter().map(text).collect::<Vec<_>>().join(" / ")
}

/// Like [`list`], each with the half-width of its interval unless that rounds to nothing.
pub(super) fn intervals(estimates: impl IntoIterator<Item = Estimate>, decimals: usize) -> String {
    let text = |Estimate { value, margin }| {
        let (value, margin) = (list([value], decimals), list(margin, decimals));
        match margin.trim_matches(['0', '.']) {
            "" => value,
            _ => format!("{value} ±{margin}"),
        }
    };
    let texts: Vec<_> = estimates.into_iter().map(text).collect();
    texts.join(" / ")
}
