//! The few figures by which a set of measurements is reported.

use serde::{Deserialize, Serialize};

/// With no samples, every figure but `n` is `None`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Summary {
    pub n: usize,
    pub mean: Option<f64>,
    pub p50: Option<f64>,
    pub p90: Option<f64>,
    pub p95: Option<f64>,
    pub p99: Option<f64>,
    pub max: Option<f64>,
}

/// `None` where there is no whole to take a part of.
pub(crate) fn ratio(part: f64, whole: f64) -> Option<f64> {
    (whole > 0.0).then(|| part / whole)
}

/// Measurements in ascending order.
#[derive(Debug, Clone, Default)]
pub(crate) struct Samples(Vec<f64>);

impl FromIterator<f64> for Samples {
    fn from_iter<I: IntoIterator<Item = f64>>(values: I) -> Self {
        let mut values: Vec<f64> = values.into_iter().collect();
        values.sort_unstable_by(f64::total_cmp);
        Self(values)
    }
}

impl Samples {
    pub fn mean(&self) -> Option<f64> {
        (!self.0.is_empty()).then(|| self.0.iter().sum::<f64>() / self.0.len() as f64)
    }

    /// The sample at rank ceil(percent · n / 100), in whole numbers so that no rank is off by one.
    pub fn percentile(&self, percent: usize) -> Option<f64> {
        self.0.get((percent * self.0.len()).div_ceil(100).saturating_sub(1)).copied()
    }

    /// A quantile from 0 to 1 on a line between the two nearest samples, as NumPy's is.
    pub fn interpolated(&self, share: f64) -> Option<f64> {
        let position = share * self.0.len().checked_sub(1)? as f64;
        let below = self.0[position as usize];
        let above = self.0[position.ceil() as usize];
        Some(below + (above - below) * position.fract())
    }

    /// The population's standard deviation.
    pub fn deviation(&self) -> Option<f64> {
        (!self.0.is_empty()).then(|| statrs::statistics::Statistics::population_std_dev(&self.0))
    }

    pub fn values(&self) -> &[f64] {
        &self.0
    }

    pub fn min(&self) -> Option<f64> {
        self.0.first().copied()
    }

    pub fn max(&self) -> Option<f64> {
        self.0.last().copied()
    }

    pub fn summary(&self) -> Summary {
        Summary {
            n: self.0.len(),
            mean: self.mean(),
            p50: self.percentile(50),
            p90: self.percentile(90),
            p95: self.percentile(95),
            p99: self.percentile(99),
            max: self.max(),
        }
    }
}

impl FromIterator<f64> for Summary {
    fn from_iter<I: IntoIterator<Item = f64>>(values: I) -> Self {
        values.into_iter().collect::<Samples>().summary()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_percentile_is_the_sample_at_its_rank_rounded_up() {
        let summary: Summary = (1..=10).rev().map(f64::from).collect();
        assert_eq!(
            (summary.mean, summary.p50, summary.p90, summary.p99),
            (Some(5.5), Some(5.0), Some(9.0), Some(10.0))
        );
        assert_eq!(Summary::from_iter([]), Summary::default());
    }
}
