//! Coding agents, with the statistics of the Claude Code sessions published with kv-cache-tester.
//!
//! They were measured on each session's first 40 turns, up to a prompt of 120,000 tokens, without
//! sub-agents, and with gaps capped at 60 s.

use rand::RngExt;
use rand_pcg::Pcg64Mcg;

use super::draw::{Quantiles, milliseconds};
use super::script::{BLOCK_TOKENS, Session, Turn, assemble};
use crate::trace::Trace;

pub(super) const SESSIONS: u32 = 500;
pub(super) const MOST_TURNS: usize = 40;
const LONGEST_PROMPT: f64 = 120_000.0;
/// Replayed by their timestamps, about 30 sessions run at once.
const SECONDS_BETWEEN_STARTS: f64 = 25.0;
/// The chance, after any turn but the first, that the user is done.
const ENDS: f64 = 0.009;

const FIRST_PROMPT: Quantiles = Quantiles(&[
    (0.0, 10e3),
    (0.1, 14e3),
    (0.25, 17.5e3),
    (0.5, 20.5e3),
    (0.62, 25e3),
    (0.75, 57e3),
    (0.9, 90e3),
    (1.0, 118e3),
]);
const OUTPUT: Quantiles = Quantiles(&[
    (0.0, 20.0),
    (0.05, 90.0),
    (0.25, 135.0),
    (0.5, 215.0),
    (0.75, 420.0),
    (0.9, 865.0),
    (0.95, 1500.0),
    (0.99, 4200.0),
    (1.0, 8000.0),
]);
const THINK_SECONDS: Quantiles = Quantiles(&[
    (0.0, 1.0),
    (0.05, 3.1),
    (0.25, 5.0),
    (0.5, 8.2),
    (0.75, 18.5),
    (0.875, 60.0),
    (1.0, 60.0),
]);
/// A prompt grows faster in the first turns, in which the agent reads the code.
const EARLY_TURNS: usize = 5;
const EARLY_GROWTH: Quantiles = Quantiles(&[
    (0.0, 50.0),
    (0.1, 180.0),
    (0.25, 360.0),
    (0.5, 1000.0),
    (0.75, 3900.0),
    (0.9, 12e3),
    (0.95, 23e3),
    (0.99, 53e3),
    (1.0, 95e3),
]);
const LATER_GROWTH: Quantiles = Quantiles(&[
    (0.0, 50.0),
    (0.1, 185.0),
    (0.25, 320.0),
    (0.5, 620.0),
    (0.75, 1430.0),
    (0.9, 3100.0),
    (0.95, 5000.0),
    (0.99, 11.5e3),
    (1.0, 40e3),
]);

/// The chance that a turn changes the last block of the prompt before.
const REWRITES_TAIL: f64 = 0.008;
/// The chance that it keeps only the system prompt and tools, as when a context is compacted.
const REWRITES_HISTORY: f64 = 0.013;
const SYSTEM_TOKENS: u32 = 13_000;
/// The length of such a prompt, over that of the one before.
const REWRITTEN_LENGTH: Quantiles =
    Quantiles(&[(0.0, 0.15), (0.1, 0.4), (0.25, 1.0), (0.75, 1.06), (0.9, 2.0), (1.0, 4.0)]);

/// Sessions share nothing, since the published ones don't say what they had in common.
pub(super) fn make(count: u32, random: &mut Pcg64Mcg) -> Trace {
    let span = f64::from(count) * SECONDS_BETWEEN_STARTS;
    let session = |_| {
        let start = milliseconds(random.random::<f64>() * span);
        loop {
            let turns = turns(start, random);
            if turns.len() > 1 {
                return Session { opening: Vec::new(), turns };
            }
        }
    };
    assemble(&Vec::from_iter((0..count).map(session)), 0)
}

fn turns(start: f64, random: &mut Pcg64Mcg) -> Vec<Turn> {
    let mut last = Turn::new(start, None, FIRST_PROMPT.draw(random), OUTPUT.draw(random));
    let mut turns = vec![last];
    while turns.len() < MOST_TURNS && (turns.len() == 1 || !random.random_bool(ENDS)) {
        let before = f64::from(last.input);
        let growth = if turns.len() <= EARLY_TURNS { EARLY_GROWTH } else { LATER_GROWTH };
        let (input, rewritten_from) = if random.random_bool(REWRITES_HISTORY) {
            let length = before * REWRITTEN_LENGTH.draw(random);
            (length.max(SYSTEM_TOKENS.into()), Some(SYSTEM_TOKENS))
        } else {
            let tail = random.random_bool(REWRITES_TAIL).then_some(last.input - BLOCK_TOKENS);
            (before + growth.draw(random), tail)
        };
        if input > LONGEST_PROMPT {
            break;
        }
        let next = last.followed_by(THINK_SECONDS.draw(random), input, OUTPUT.draw(random));
        last = Turn { rewritten_from, ..next };
        turns.push(last);
    }
    turns
}

#[cfg(test)]
mod tests {
    use crate::trace::{Stats, SynthKind};

    #[test]
    fn any_seed_gives_the_statistics_of_the_real_sessions() {
        for seed in 0..3 {
            let trace = SynthKind::Agents.make(None, seed).unwrap();
            let stats = Stats::of(&trace);
            for (figure, real) in [
                (stats.turns_per_session, 27.8),
                (stats.input_length, 66_500.0),
                (stats.output_length, 437.0),
                (stats.think_time_s, 17.0),
            ] {
                assert!((figure.mean.unwrap() / real - 1.0).abs() < 0.08, "{figure:?}");
            }
            assert!((stats.apc_ceiling - 0.941).abs() < 0.005, "{}", stats.apc_ceiling);
            let shrinks = trace.requests.iter().filter(|request| {
                request
                    .parent
                    .is_some_and(|p| trace.requests[p].input_tokens > request.input_tokens)
            });
            assert!((10..80).contains(&shrinks.count()));
            assert!(stats.sessions == 500 && trace.is_synthetic());
        }
    }
}
