//! A synthetic trace with the statistics that the agentic-kvc study published for its own.
//!
//! Sessions are drawn from the study's distributions, then redrawn one at a time while that brings
//! the totals nearer to the study's. No routing result enters into it.

use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;

use super::draw::{Quantiles, log_normal, milliseconds};
use super::script::{BLOCK_TOKENS, Session, Turn, assemble};
use crate::trace::Trace;

pub(super) const STUDY_SESSIONS: u32 = 274;

const WINDOW_SECONDS: f64 = 600.0;
const LONGEST_PROMPT: f64 = 140_000.0;
const LONGEST_OUTPUT: f64 = 8000.0;
/// Most sessions begin with one of a few agents' system prompts.
const SYSTEM_PROMPTS: u64 = 4;
const SYSTEM_BLOCKS: u32 = 4;
const REDRAWS_A_SESSION: usize = 400;

const CLASS_STARTS: [u32; 3] = [5000, 20_000, 50_000];
/// Requests of each class; input, output and reusable tokens.
type Totals = [f64; 7];
const STUDY_TOTALS: Totals = [92.0, 278.0, 248.0, 189.0, 26.3e6, 230_773.0, 0.70 * 26.3e6];
/// How much of each total weighs as much as one request in the wrong class.
const TOLERANCES: Totals = [1.0, 1.0, 1.0, 1.0, 1e5, 1e3, 1e5];
/// The chance of another turn after the first, the second and so on.
const GOES_ON: [f64; 8] = [0.75, 0.51, 0.74, 0.81, 0.87, 0.87, 0.91, 0.93];
const THINK_SECONDS: Quantiles = Quantiles(&[
    (0.0, 0.1),
    (0.25, 0.69),
    (0.5, 1.6),
    (0.75, 8.6),
    (0.9, 44.0),
    (0.99, 738.0),
    (1.0, 1500.0),
]);

fn draw(start: f64, random: &mut Pcg64Mcg) -> Session {
    let mut input = log_normal(random, 16_000.0, 1.15).clamp(200.0, LONGEST_PROMPT);
    let has_room = input > f64::from((SYSTEM_BLOCKS + 1) * BLOCK_TOKENS);
    let system_prompt =
        (has_room && random.random_bool(0.8)).then(|| random.random_range(0..SYSTEM_PROMPTS));
    let mut timestamp = start;
    let mut think = None;
    let mut turns = Vec::new();
    while timestamp <= WINDOW_SECONDS && input <= LONGEST_PROMPT {
        let output = log_normal(random, 80.0, 1.7).clamp(1.0, LONGEST_OUTPUT);
        turns.push(Turn::new(timestamp, think, input, output));
        if !random.random_bool(GOES_ON[(turns.len() - 1).min(GOES_ON.len() - 1)]) {
            break;
        }
        let pause = milliseconds(THINK_SECONDS.draw(random));
        // The timestamps stand for a production fleet that served 50 tokens per second.
        timestamp = milliseconds(timestamp + 2.0 + output / 50.0 + pause);
        think = Some(pause);
        input += output + log_normal(random, 600.0, 1.4);
    }
    let opening = system_prompt.map(|prompt| (prompt * u64::from(SYSTEM_BLOCKS), SYSTEM_BLOCKS));
    Session { opening: opening.into_iter().collect(), turns }
}

fn totals(session: &Session) -> Totals {
    let mut totals = Totals::default();
    let mut reusable = if session.opening.is_empty() { 0 } else { SYSTEM_BLOCKS * BLOCK_TOKENS };
    for turn in &session.turns {
        totals[CLASS_STARTS.partition_point(|&start| start <= turn.input)] += 1.0;
        totals[4] += f64::from(turn.input);
        totals[5] += f64::from(turn.output);
        totals[6] += f64::from(reusable);
        reusable = turn.input / BLOCK_TOKENS * BLOCK_TOKENS;
    }
    totals
}

/// A trace of `count` sessions in ten minutes, with the study's totals in proportion.
pub(crate) fn synthesize(count: u32, seed: u64) -> Trace {
    let mut random = Pcg64Mcg::seed_from_u64(seed);
    let mut sessions: Vec<Session> = (0..count)
        .map(|_| draw(milliseconds(random.random::<f64>() * WINDOW_SECONDS), &mut random))
        .collect();

    let scale = f64::from(count) / f64::from(STUDY_SESSIONS);
    let mut excess: Totals = STUDY_TOTALS.map(|total| -(total * scale).round());
    let add = |sum: Totals, sign: f64, session: &Session| -> Totals {
        let totals = totals(session);
        std::array::from_fn(|i| sum[i] + sign * totals[i])
    };
    let distance = |excess: &Totals| {
        excess.iter().zip(TOLERANCES).map(|(e, unit)| (e / unit).powi(2)).sum::<f64>()
    };
    for session in &sessions {
        excess = add(excess, 1.0, session);
    }
    for index in (0..sessions.len()).cycle().take(sessions.len() * REDRAWS_A_SESSION) {
        let redrawn = draw(sessions[index].turns[0].timestamp, &mut random);
        let changed = add(add(excess, -1.0, &sessions[index]), 1.0, &redrawn);
        if distance(&changed) < distance(&excess) {
            (sessions[index], excess) = (redrawn, changed);
        }
        if distance(&excess) < 0.25 {
            break;
        }
    }
    assemble(&sessions, SYSTEM_PROMPTS * u64::from(SYSTEM_BLOCKS))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::trace::{Stats, read_bundled};

    #[test]
    fn any_seed_gives_the_studys_statistics() {
        for seed in 0..3 {
            let trace = synthesize(STUDY_SESSIONS, seed);
            let mut classes = [0; 4];
            for request in &trace.requests {
                classes[CLASS_STARTS.partition_point(|&start| start <= request.input_tokens)] += 1;
            }
            let stats = Stats::of(&trace);
            assert_eq!((stats.requests, stats.sessions, classes), (807, 274, [92, 278, 248, 189]));
            assert!((stats.apc_ceiling - 0.70).abs() < 0.01, "{}", stats.apc_ceiling);
            assert!((stats.input_tokens as f64 / 26.3e6 - 1.0).abs() < 0.01);
            assert!(trace.duration() <= WINDOW_SECONDS && trace.is_synthetic());
        }
    }

    #[test]
    fn the_bundled_trace_is_the_one_that_seed_zero_makes() {
        assert_eq!(read_bundled().unwrap().digest(), synthesize(STUDY_SESSIONS, 0).digest());
    }
}
