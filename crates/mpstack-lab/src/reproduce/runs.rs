//! The figures of repeated runs, with their 95% confidence intervals.

use crate::{
    sim::{Delays, Outcome},
    stats::{self, Estimate},
};

/// A figure of any number of runs together.
pub(super) trait Metric: Fn(&[Outcome]) -> f64 + Copy {}
impl<F: Fn(&[Outcome]) -> f64 + Copy> Metric for F {}

/// The runs of one setup. Run n of every contender meets the same links and draws.
pub(super) struct Runs(pub Vec<Outcome>);

impl Runs {
    pub fn value(&self, metric: impl Metric) -> f64 {
        metric(&self.0)
    }

    pub fn each(&self, metric: impl Metric) -> Vec<f64> {
        self.0.chunks(1).map(metric).collect()
    }

    pub fn estimate(&self, metric: impl Metric) -> Estimate {
        Estimate {
            value: self.value(metric),
            ..of_samples(&self.each(metric))
        }
    }

    /// How far this is above `other`, in per cent of `whole`. The interval is that of the
    /// differences run by run.
    fn above(&self, other: &Self, whole: f64, metric: impl Metric) -> Estimate {
        let percent = |ours: f64, theirs: f64| 100.0 * (ours - theirs) / whole;
        let pairs = self.each(metric).into_iter().zip(other.each(metric));
        let differences: Vec<_> = pairs.map(|(ours, theirs)| percent(ours, theirs)).collect();
        Estimate {
            value: percent(self.value(metric), other.value(metric)),
            ..of_samples(&differences)
        }
    }

    /// How much lower this is than `baseline`, in per cent.
    pub fn saving(&self, baseline: &Self, metric: impl Metric) -> Estimate {
        baseline.above(self, baseline.value(metric), metric)
    }

    /// How much higher this is than `baseline`, in per cent.
    pub fn gain(&self, baseline: &Self, metric: impl Metric) -> Estimate {
        self.above(baseline, baseline.value(metric), metric)
    }

    /// Like [`gain`](Self::gain), but the geometric mean of the ratios run by run, which a few
    /// outliers cannot carry. The margin reaches to the lower end of its interval.
    pub fn typical_gain(&self, baseline: &Self, metric: impl Metric) -> Estimate {
        let pairs = self.each(metric).into_iter().zip(baseline.each(metric));
        let logs = of_samples(
            &pairs
                .map(|(ours, theirs)| (ours / theirs).ln())
                .collect::<Vec<_>>(),
        );
        let percent = |log: f64| 100.0 * log.exp_m1();
        let value = percent(logs.value);
        Estimate {
            value,
            margin: logs
                .margin
                .map(|margin| value - percent(logs.value - margin)),
        }
    }
}

/// The mean of independent samples.
pub(super) fn of_samples(samples: &[f64]) -> Estimate {
    Estimate::over_runs(&samples.chunks(1).collect::<Vec<_>>(), stats::mean)
}

/// The mean over several cases. Their runs of the same number count as one repetition.
pub(super) fn over_cases(cases: impl IntoIterator<Item = Vec<f64>>) -> Vec<f64> {
    let cases: Vec<_> = cases.into_iter().collect();
    let of_run = |run| stats::mean(&cases.iter().map(|case| case[run]).collect::<Vec<_>>());
    (0..cases[0].len()).map(of_run).collect()
}

/// The lower end of the interval.
pub(super) fn at_least(estimate: Estimate) -> f64 {
    estimate.value - estimate.margin.unwrap_or(0.0)
}

pub(super) fn mean_of(value: impl Fn(&Outcome) -> f64 + Copy) -> impl Metric {
    move |runs: &[Outcome]| stats::mean(&runs.iter().map(value).collect::<Vec<_>>())
}

fn pooled(runs: &[Outcome], samples: fn(&Outcome) -> &[f64]) -> Vec<f64> {
    runs.iter().flat_map(samples).copied().collect()
}

pub(super) fn mean_ms(runs: &[Outcome]) -> f64 {
    stats::mean(&pooled(runs, |run| &run.times_ms))
}

pub(super) fn p95_ms(runs: &[Outcome]) -> f64 {
    stats::quantile(&pooled(runs, |run| &run.times_ms), 0.95)
}

/// The mean time of the objects within pages.
pub(super) fn object_ms(runs: &[Outcome]) -> f64 {
    stats::mean(&pooled(runs, |run| &run.object_ms))
}

pub(super) fn object_p99_ms(runs: &[Outcome]) -> f64 {
    stats::quantile(&pooled(runs, |run| &run.object_ms), 0.99)
}

pub(super) fn goodput(runs: &[Outcome]) -> f64 {
    mean_of(|run| run.goodput_mbit)(runs)
}

/// The first path's part of the traffic, in per cent.
pub(super) fn first_share(runs: &[Outcome]) -> f64 {
    mean_of(|run| 100.0 * run.path_bytes[0] as f64 / run.path_bytes.iter().sum::<u64>() as f64)(
        runs,
    )
}

/// The out-of-order delay that 99% of the segments stay within.
pub(super) fn reordering_p99_ms(runs: &[Outcome]) -> f64 {
    let mut all = Delays::default();
    runs.iter().for_each(|run| all.merge(&run.out_of_order));
    all.quantile_ms(0.99)
}
