//! One step of reinforcement learning: every sample of every task starts at once, and calls tools
//! until it is done. The figures are plausible, not measured.

use rand::RngExt;
use rand_pcg::Pcg64Mcg;

use super::draw::{log_normal, milliseconds};
use super::script::{BLOCK_TOKENS, Session, Turn, assemble};
use crate::trace::Trace;

pub(super) const SESSIONS: u32 = 256;
const SAMPLES_PER_TASK: u32 = 8;
const FEWEST_TURNS: usize = 8;
pub(super) const MOST_TURNS: usize = 30;
const LONGEST_PROMPT: f64 = 100_000.0;
const START_SECONDS: f64 = 0.2;
/// All tasks begin with one system prompt.
const SYSTEM_BLOCKS: u32 = 8;

pub(super) fn make(count: u32, random: &mut Pcg64Mcg) -> Trace {
    let mut sessions = Vec::new();
    let mut next_id = u64::from(SYSTEM_BLOCKS);
    for first in (0..count).step_by(SAMPLES_PER_TASK as usize) {
        let statement = log_normal(random, 900.0, 0.6);
        let prompt = f64::from(SYSTEM_BLOCKS * BLOCK_TOKENS) + statement;
        let blocks = prompt as u32 / BLOCK_TOKENS - SYSTEM_BLOCKS;
        // Every sample of a hard task writes more.
        let median_output = log_normal(random, 200.0, 0.6);
        for _ in first..count.min(first + SAMPLES_PER_TASK) {
            let opening = vec![(0, SYSTEM_BLOCKS), (next_id, blocks)];
            sessions.push(Session { opening, turns: sample(prompt, median_output, random) });
        }
        next_id += u64::from(blocks);
    }
    assemble(&sessions, next_id)
}

fn sample(prompt: f64, median_output: f64, random: &mut Pcg64Mcg) -> Vec<Turn> {
    let output =
        |random: &mut Pcg64Mcg| log_normal(random, median_output, 0.6).clamp(8.0, 16_000.0);
    let start = milliseconds(random.random::<f64>() * START_SECONDS);
    let mut last = Turn::new(start, None, prompt, output(random));
    let mut turns = vec![last];
    for _ in 1..random.random_range(FEWEST_TURNS..=MOST_TURNS) {
        let tool_seconds = log_normal(random, 1.0, 1.0);
        let tool_result = log_normal(random, 800.0, 1.0);
        let input = f64::from(last.input + last.output) + tool_result;
        if input > LONGEST_PROMPT {
            break;
        }
        last = last.followed_by(tool_seconds, input, output(random));
        turns.push(last);
    }
    turns
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::trace::SynthKind;

    #[test]
    fn eight_samples_share_each_tasks_prompt_and_all_start_at_once() {
        let trace = SynthKind::Rollouts.make(Some(20), 1).unwrap();
        let mut samples = BTreeMap::<(u32, Vec<u64>), usize>::new();
        for first in trace.requests.iter().filter(|request| request.parent.is_none()) {
            assert!(first.timestamp <= START_SECONDS);
            let whole = first.ids.iter().take((first.input_tokens / BLOCK_TOKENS) as usize);
            *samples.entry((first.input_tokens, whole.collect())).or_default() += 1;
        }
        let mut sizes = Vec::from_iter(samples.values().copied());
        sizes.sort_unstable();
        assert_eq!(sizes, [4, 8, 8]);
        assert!(samples.keys().all(|(_, ids)| ids.starts_with(&[0, 1, 2, 3, 4, 5, 6, 7])));
        assert!(trace.requests.len() >= 20 * FEWEST_TURNS);
    }
}
