//! Statistics over samples and over runs.

use std::time::Duration;

use statrs::{
    distribution::{ContinuousCDF, StudentsT},
    statistics::{Data, OrderStatistics, Statistics},
};

/// The mean, or 0 without samples.
pub fn mean(samples: &[f64]) -> f64 {
    if samples.is_empty() {
        0.0
    } else {
        samples.mean()
    }
}

/// The geometric mean of positive samples.
pub fn geometric_mean(samples: &[f64]) -> f64 {
    samples.geometric_mean()
}

/// The median-unbiased quantile at `fraction`, or 0 without samples.
pub fn quantile(samples: &[f64], fraction: f64) -> f64 {
    match samples {
        [] => 0.0,
        _ => Data::new(samples.to_vec()).quantile(fraction),
    }
}

/// A statistic, and how far it could be off.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Estimate {
    /// The statistic of all samples together.
    pub value: f64,
    /// Half the width of its 95% confidence interval. One run gives none.
    pub margin: Option<f64>,
}

impl Estimate {
    /// The statistic of the pooled samples, with an interval by sectioning. Samples within a run
    /// are correlated but runs are independent, so the interval is Student's t over the deviations
    /// of each run's statistic from the pooled one.
    pub fn over_runs(runs: &[&[f64]], statistic: impl Fn(&[f64]) -> f64) -> Self {
        let value = statistic(&runs.concat());
        let freedom = runs.len() as f64 - 1.0;
        let margin = StudentsT::new(0.0, 1.0, freedom).ok().map(|student| {
            let spread = runs
                .iter()
                .map(|run| statistic(run) - value)
                .quadratic_mean();
            student.inverse_cdf(0.975) * spread / freedom.sqrt()
        });
        Self { value, margin }
    }
}

/// Rounds to three decimals, for output.
pub fn rounded(value: f64) -> f64 {
    (value * 1e3).round() / 1e3
}

/// A time as a sample, in milliseconds.
pub(crate) fn millis(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

/// How much each counter has grown.
pub(crate) fn differences(after: &[u64], before: &[u64]) -> Vec<u64> {
    after.iter().zip(before).map(|(a, b)| a - b).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn interval_of_a_mean_is_students() {
        // The runs' means are 1, 2 and 3: a deviation of 1, and t(0.975, 2) = 4.303.
        let estimate = Estimate::over_runs(&[&[0.0, 2.0], &[2.0, 2.0], &[1.0, 5.0]], mean);
        assert_eq!(rounded(estimate.value), 2.0);
        assert_eq!(
            estimate.margin.map(rounded),
            Some(rounded(4.302_653 / 3f64.sqrt()))
        );
        assert_eq!(Estimate::over_runs(&[&[1.0, 2.0]], mean).margin, None);
    }
}
