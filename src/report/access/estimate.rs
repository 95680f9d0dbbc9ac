//! Means with intervals, where one session's requests are not independent of one another.
//!
//! A mean is a ratio of two sums over sessions, and its variance comes from how sessions differ.

use statrs::distribution::{ContinuousCDF, StudentsT};

use super::log::Request;
use crate::report::verdict::ERROR_RATE;

/// With fewer, the spread of skewed latencies can't be told.
const LEAST_SESSIONS: usize = 5;

/// What a request adds above and below the line.
pub(super) type Term = fn(&Request) -> Option<(f64, f64)>;

#[derive(Debug, Clone, Copy)]
pub(super) struct Mean {
    pub value: f64,
    variance: f64,
    sessions: usize,
}

impl Mean {
    /// Each session's requests must be together.
    pub fn of(requests: &[&Request], term: Term) -> Option<Self> {
        let add = |a: (f64, f64), b: (f64, f64)| (a.0 + b.0, a.1 + b.1);
        let sessions = requests.chunk_by(|a, b| a.session == b.session);
        let sums = sessions.filter_map(|own| own.iter().filter_map(|&one| term(one)).reduce(add));
        let sums = Vec::from_iter(sums);
        let (above, below) = sums.iter().copied().reduce(add).filter(|&(_, below)| below > 0.0)?;
        let value = above / below;
        let count = sums.len() as f64;
        let squares: f64 = sums.iter().map(|(above, below)| (above - value * below).powi(2)).sum();
        let variance = squares / below.powi(2) * count / (count - 1.0);
        Some(Self { value, variance, sessions: sums.len() })
    }

    /// The same for its logarithm.
    fn logarithm(self) -> Option<Self> {
        let variance = self.variance / self.value.powi(2);
        (self.value > 0.0).then(|| Self { value: self.value.ln(), variance, ..self })
    }
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Change {
    pub value: f64,
    pub interval: Option<(f64, f64)>,
}

impl Change {
    /// With Welch's interval.
    pub fn difference(before: Mean, after: Mean) -> Self {
        let value = after.value - before.value;
        let variance = before.variance + after.variance;
        let margin = || {
            (before.sessions.min(after.sessions) >= LEAST_SESSIONS && variance > 0.0)
                .then_some(())?;
            let part = |mean: Mean| (mean.variance / variance).powi(2) / (mean.sessions - 1) as f64;
            let freedom = (part(before) + part(after)).recip();
            let spread = StudentsT::new(0.0, 1.0, freedom).ok()?;
            Some(spread.inverse_cdf(1.0 - ERROR_RATE / 2.0) * variance.sqrt())
        };
        Self { value, interval: margin().map(|margin| (value - margin, value + margin)) }
    }

    /// As a share of what it was.
    pub fn relative(before: Mean, after: Mean) -> Option<Self> {
        let Self { value, interval } = Self::difference(before.logarithm()?, after.logarithm()?);
        let interval = interval.map(|(low, high)| (low.exp_m1(), high.exp_m1()));
        Some(Self { value: value.exp_m1(), interval })
    }

    /// Its interval leaves out zero.
    pub fn is_clear(self) -> bool {
        self.interval.is_some_and(|(low, high)| low > 0.0 || high < 0.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::access::log::End;

    fn mean(times: &[f64], turns: usize) -> Mean {
        let request = |(session, &e2e_ms): (u64, &f64)| Request {
            session,
            tenant: None,
            end: End::Served,
            arrived_s: 0.0,
            ttft_ms: None,
            e2e_ms,
            prompt_tokens: None,
            cached_tokens: None,
            output_tokens: None,
        };
        let sessions = Vec::from_iter((0..).zip(times).map(request));
        let all = Vec::from_iter(sessions.iter().flat_map(|one| std::iter::repeat_n(one, turns)));
        Mean::of(&all, |request| Some((request.e2e_ms, 1.0))).unwrap()
    }

    #[test]
    fn the_interval_is_welchs_over_sessions_however_many_turns_each_repeats() {
        for turns in [1, 50] {
            let before = mean(&[10.0, 12.0, 14.0, 16.0, 18.0], turns);
            let after = mean(&[5.0, 6.0, 7.0, 8.0, 9.0, 13.0], turns);
            // As SciPy's `ttest_ind` gives it, with `equal_var=False`.
            let (low, high) = Change::difference(before, after).interval.unwrap();
            assert!((low + 10.1926).abs() < 1e-3 && (high + 1.8074).abs() < 1e-3, "{low} {high}");
            assert!(Change::difference(mean(&[10.0, 12.0], turns), after).interval.is_none());
        }
    }
}
