//! A synthetic trace with the statistics that the agentic-kvc study published for its own.
//!
//! Sessions are drawn from the study's distributions, then redrawn one at a time while that brings
//! the totals nearer to the study's. No routing result enters into it.

use rand::{RngExt, SeedableRng};
use rand_distr::StandardNormal;
use rand_pcg::Pcg64Mcg;

use super::ids::BlockIds;
use super::{Format, Label, Request, Trace};

pub(super) const SYNTHETIC: &str = "synthetic";
pub(crate) const STUDY_SESSIONS: u32 = 274;

const BLOCK_TOKENS: u32 = 512;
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
const THINK_QUANTILES: [(f64, f64); 7] =
    [(0.0, 0.1), (0.25, 0.69), (0.5, 1.6), (0.75, 8.6), (0.9, 44.0), (0.99, 738.0), (1.0, 1500.0)];

struct Turn {
    timestamp: f64,
    think: Option<f64>,
    input: u32,
    output: u32,
}

struct Session {
    system_prompt: Option<u64>,
    turns: Vec<Turn>,
}

impl Session {
    fn draw(start: f64, random: &mut Pcg64Mcg) -> Self {
        let mut input = log_normal(random, 16_000.0, 1.15).clamp(200.0, LONGEST_PROMPT);
        let has_room = input > f64::from((SYSTEM_BLOCKS + 1) * BLOCK_TOKENS);
        let system_prompt =
            (has_room && random.random_bool(0.8)).then(|| random.random_range(0..SYSTEM_PROMPTS));
        let (mut timestamp, mut think) = (start, None);
        let mut turns = Vec::new();
        while timestamp <= WINDOW_SECONDS && input <= LONGEST_PROMPT {
            let output = log_normal(random, 80.0, 1.7).clamp(1.0, LONGEST_OUTPUT);
            turns.push(Turn { timestamp, think, input: input as u32, output: output as u32 });
            if !random.random_bool(GOES_ON[(turns.len() - 1).min(GOES_ON.len() - 1)]) {
                break;
            }
            let pause = milliseconds(think_time(random.random()));
            // The timestamps stand for a production fleet that served 50 tokens a second.
            timestamp = milliseconds(timestamp + 2.0 + output / 50.0 + pause);
            think = Some(pause);
            input += output + log_normal(random, 600.0, 1.4);
        }
        Self { system_prompt, turns }
    }

    fn totals(&self) -> Totals {
        let mut totals = Totals::default();
        let mut reusable = self.system_prompt.map_or(0, |_| SYSTEM_BLOCKS * BLOCK_TOKENS);
        for turn in &self.turns {
            totals[CLASS_STARTS.partition_point(|&start| start <= turn.input)] += 1.0;
            totals[4] += f64::from(turn.input);
            totals[5] += f64::from(turn.output);
            totals[6] += f64::from(reusable);
            reusable = turn.input / BLOCK_TOKENS * BLOCK_TOKENS;
        }
        totals
    }
}

fn log_normal(random: &mut Pcg64Mcg, median: f64, sigma: f64) -> f64 {
    median * (sigma * random.sample::<f64, _>(StandardNormal)).exp()
}

fn think_time(quantile: f64) -> f64 {
    let above = THINK_QUANTILES.partition_point(|&(known, _)| known <= quantile);
    let ((low, shorter), (high, longer)) = (THINK_QUANTILES[above - 1], THINK_QUANTILES[above]);
    shorter * (longer / shorter).powf((quantile - low) / (high - low))
}

fn milliseconds(seconds: f64) -> f64 {
    (seconds * 1000.0).round() / 1000.0
}

/// A trace of `count` sessions in ten minutes, with the study's totals in proportion.
pub(crate) fn synthesize(count: u32, seed: u64) -> Trace {
    let mut random = Pcg64Mcg::seed_from_u64(seed);
    let mut sessions: Vec<Session> = (0..count)
        .map(|_| Session::draw(milliseconds(random.random::<f64>() * WINDOW_SECONDS), &mut random))
        .collect();

    let scale = f64::from(count) / f64::from(STUDY_SESSIONS);
    let mut excess: Totals = STUDY_TOTALS.map(|total| -(total * scale).round());
    let add = |sum: Totals, sign: f64, session: &Session| -> Totals {
        let totals = session.totals();
        std::array::from_fn(|i| sum[i] + sign * totals[i])
    };
    let distance = |excess: &Totals| {
        excess.iter().zip(TOLERANCES).map(|(e, unit)| (e / unit).powi(2)).sum::<f64>()
    };
    for session in &sessions {
        excess = add(excess, 1.0, session);
    }
    for index in (0..sessions.len()).cycle().take(sessions.len() * REDRAWS_A_SESSION) {
        let redrawn = Session::draw(sessions[index].turns[0].timestamp, &mut random);
        let changed = add(add(excess, -1.0, &sessions[index]), 1.0, &redrawn);
        if distance(&changed) < distance(&excess) {
            (sessions[index], excess) = (redrawn, changed);
        }
        if distance(&excess) < 0.25 {
            break;
        }
    }
    assemble(&sessions)
}

fn assemble(sessions: &[Session]) -> Trace {
    let mut requests: Vec<Request> = Vec::new();
    let mut next_id = SYSTEM_PROMPTS * u64::from(SYSTEM_BLOCKS);
    for (index, session) in sessions.iter().enumerate() {
        let mut whole_blocks = BlockIds::default();
        if let Some(system_prompt) = session.system_prompt {
            whole_blocks.push_run(system_prompt * u64::from(SYSTEM_BLOCKS), SYSTEM_BLOCKS);
        }
        for (earlier, turn) in session.turns.iter().enumerate() {
            let mut grow = |ids: &mut BlockIds, blocks: u32| {
                let added = blocks - ids.len();
                ids.push_run(next_id, added);
                next_id += u64::from(added);
            };
            grow(&mut whole_blocks, turn.input / BLOCK_TOKENS);
            let mut ids = whole_blocks.clone();
            grow(&mut ids, turn.input.div_ceil(BLOCK_TOKENS));
            requests.push(Request {
                chat_id: Label::Number(requests.len() as u64),
                parent: (earlier > 0).then(|| requests.len() - 1),
                session: index,
                turn: earlier as u32 + 1,
                timestamp: turn.timestamp,
                think: turn.think,
                input_tokens: turn.input,
                output_tokens: turn.output,
                kind: Some(SYNTHETIC.into()),
                ids,
            });
        }
    }
    let mut trace = Trace {
        requests,
        sessions: (0..sessions.len())
            .map(|index| Label::Text(format!("s{index}").into()))
            .collect(),
        format: Format::Warmlane,
        block_tokens: BLOCK_TOKENS,
        has_sessions: true,
        has_common_clock: true,
        concurrent_sessions: None,
        assumed_prefix_blocks: 0,
        cut: None,
        notes: Vec::new(),
    };
    trace.put_in_order();
    trace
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
