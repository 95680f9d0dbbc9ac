//! The profile whose times are nearest to some measurements.

use std::fmt;

use crate::engine::Profile;

const TIMES: usize = 7;
const SWEEPS: usize = 20_000;

/// What was timed.
#[derive(Debug, Clone, Copy)]
pub(super) enum Shape {
    FirstToken { tokens: u32, cached: u32 },
    Step { requests: u32, context_each: u32 },
}

impl Shape {
    pub fn seconds(self, profile: &Profile) -> f64 {
        match self {
            Self::FirstToken { tokens, cached } => profile.alone(tokens, cached, 1).ttft,
            Self::Step { requests, context_each } => {
                profile.step_seconds(requests, f64::from(requests) * f64::from(context_each))
            }
        }
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::FirstToken { tokens, cached } => {
                write!(formatter, "TTFT of {tokens} tokens, {cached} cached")
            }
            Self::Step { requests, context_each } => {
                write!(formatter, "decode step of {requests} at {context_each} tokens")
            }
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Observation {
    pub shape: Shape,
    pub seconds: f64,
    /// Kept out of the fit, to measure its error.
    pub is_check: bool,
}

fn with_times(sizes: &Profile, times: [f64; TIMES]) -> Profile {
    let [
        front,
        front_per_token,
        step,
        decode_per_request,
        decode_per_context_token,
        prefill_per_token,
        prefill_per_token_squared,
    ] = times;
    Profile {
        front,
        front_per_token,
        step,
        decode_per_request,
        decode_per_context_token,
        prefill_per_token,
        prefill_per_token_squared,
        ..sizes.clone()
    }
}

/// Least squares on relative errors, with no time negative, by improving one time after another.
/// Every latency is linear in the times, so the engine's own formulas give the coefficients.
pub(super) fn fit(sizes: &Profile, observations: &[Observation]) -> Profile {
    let columns: [Vec<f64>; TIMES] = std::array::from_fn(|time| {
        let unit = with_times(sizes, std::array::from_fn(|other| f64::from(other == time)));
        observations.iter().map(|seen| seen.shape.seconds(&unit) / seen.seconds).collect()
    });
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    let (mut times, mut unexplained) = ([0.0_f64; TIMES], vec![1.0; observations.len()]);
    for _ in 0..SWEEPS {
        for (time, column) in times.iter_mut().zip(&columns) {
            // `max` also turns the NaN of an empty column into 0.
            let better = (*time + dot(column, &unexplained) / dot(column, column)).max(0.0);
            unexplained
                .iter_mut()
                .zip(column)
                .for_each(|(rest, part)| *rest -= (better - *time) * part);
            *time = better;
        }
    }
    with_times(sizes, times)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exact_timings_give_their_profile_back() {
        let h20 = Profile::preset("h20").unwrap();
        let shapes = (6..17).flat_map(|power| {
            let tokens = 1 << power;
            [
                Shape::FirstToken { tokens, cached: 0 },
                Shape::FirstToken { tokens, cached: tokens },
                Shape::Step { requests: 1, context_each: tokens },
                Shape::Step { requests: power, context_each: 64 },
            ]
        });
        let seen: Vec<_> = shapes
            .map(|shape| Observation { shape, seconds: shape.seconds(&h20), is_check: false })
            .collect();
        let fitted = fit(&with_times(&h20, [0.0; TIMES]), &seen);
        assert_eq!(fitted.to_toml(), h20.to_toml());
    }
}
