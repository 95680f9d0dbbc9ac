//! The distributions that synthetic traffic is drawn from.

use rand::RngExt;
use rand_distr::StandardNormal;
use rand_pcg::Pcg64Mcg;

/// Positive values at quantiles from 0 to 1, joined by straight lines on a logarithmic scale.
pub(super) struct Quantiles(pub &'static [(f64, f64)]);

impl Quantiles {
    pub fn draw(&self, random: &mut Pcg64Mcg) -> f64 {
        let quantile: f64 = random.random();
        let above = self.0.partition_point(|&(known, _)| known <= quantile);
        let ((low, smaller), (high, larger)) = (self.0[above - 1], self.0[above]);
        smaller * (larger / smaller).powf((quantile - low) / (high - low))
    }
}

pub(super) fn log_normal(random: &mut Pcg64Mcg, median: f64, sigma: f64) -> f64 {
    median * (sigma * random.sample::<f64, _>(StandardNormal)).exp()
}

pub(super) fn milliseconds(seconds: f64) -> f64 {
    (seconds * 1000.0).round() / 1000.0
}
