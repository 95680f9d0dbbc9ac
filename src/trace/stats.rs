//! What a trace is like, before any fleet has seen it.

use serde::Serialize;

use super::{Clock, Format, PromptTree, Shaping, Trace};
use crate::formats::summary::{Samples, Summary};

const SMALLEST_CACHE: u64 = 1 << 12;

#[derive(Debug, Serialize)]
pub(crate) struct Stats {
    pub format: Format,
    pub synthetic: bool,
    pub block_size: u32,
    pub requests: usize,
    pub sessions: usize,
    pub input_tokens: u64,
    pub output_tokens: u64,
    pub duration_s: f64,
    /// The share of input tokens that a cache which forgot nothing would hit.
    pub apc_ceiling: f64,
    /// The ceiling's two parts.
    pub reuse_within_sessions: f64,
    pub reuse_across_sessions: f64,
    pub input_length: Summary,
    pub output_length: Summary,
    pub turns_per_session: Summary,
    pub think_time_s: Summary,
    /// The share of input tokens that the largest hundredth and tenth of the sessions send.
    pub top_1_percent_session_share: f64,
    pub top_10_percent_session_share: f64,
    pub hit_rate_by_cache_size: Vec<CachePoint>,
    pub notes: Vec<String>,
    #[serde(skip)]
    pub samples: StatsSamples,
}

#[derive(Debug, Clone, Copy, Serialize)]
pub(crate) struct CachePoint {
    pub cache_tokens: u64,
    pub hit_rate: f64,
}

#[derive(Debug)]
pub(crate) struct StatsSamples {
    pub input_length: Samples,
    pub output_length: Samples,
    pub turns_per_session: Samples,
    pub think_time_s: Samples,
}

impl Stats {
    pub fn of(trace: &Trace) -> Self {
        let requests = &trace.requests;
        let input_tokens: u64 =
            requests.iter().map(|request| u64::from(request.input_tokens)).sum();
        let share = |tokens: u64| tokens as f64 / input_tokens.max(1) as f64;

        let tree = PromptTree::new(trace);
        let reuse = tree.reuse(trace);
        let reused: u64 = reuse.iter().map(|reuse| u64::from(reuse.tokens)).sum();
        let within: u64 = reuse.iter().map(|reuse| u64::from(reuse.within_session)).sum();

        let mut tokens_and_turns = vec![(0_u64, 0.0); trace.sessions.len()];
        for request in requests {
            tokens_and_turns[request.session].0 += u64::from(request.input_tokens);
            tokens_and_turns[request.session].1 += 1.0;
        }
        tokens_and_turns.sort_unstable_by_key(|&(tokens, _)| std::cmp::Reverse(tokens));
        let top_share = |one_in: usize| {
            share(
                tokens_and_turns
                    .iter()
                    .take(trace.sessions.len().div_ceil(one_in))
                    .map(|(tokens, _)| tokens)
                    .sum(),
            )
        };

        let samples = StatsSamples {
            input_length: requests.iter().map(|request| f64::from(request.input_tokens)).collect(),
            output_length: requests
                .iter()
                .map(|request| f64::from(request.output_tokens))
                .collect(),
            turns_per_session: tokens_and_turns.iter().map(|&(_, turns)| turns).collect(),
            think_time_s: requests.iter().filter_map(|request| request.think).collect(),
        };
        let mut notes = trace.notes.clone();
        if trace.clock == Clock::Absent {
            notes.push(
                "no row has a `timestamp`, so the trace runs only at --concurrent-sessions"
                    .to_owned(),
            );
        }
        let hits_by_size = match Self::on_a_common_clock(trace) {
            Some(placed) => {
                notes.push("sessions share no clock: the duration is the longest one's, and the hit rates by cache size assume the default starts and cap on gaps".to_owned());
                hits_by_size(&PromptTree::new(&placed))
            }
            None => hits_by_size(&tree),
        };
        Self {
            format: trace.format,
            synthetic: trace.is_synthetic(),
            block_size: trace.block_tokens,
            requests: requests.len(),
            sessions: trace.sessions.len(),
            input_tokens,
            output_tokens: requests.iter().map(|request| u64::from(request.output_tokens)).sum(),
            duration_s: trace.duration(),
            apc_ceiling: share(reused),
            reuse_within_sessions: share(within),
            reuse_across_sessions: share(reused - within),
            input_length: samples.input_length.summary(),
            output_length: samples.output_length.summary(),
            turns_per_session: samples.turns_per_session.summary(),
            think_time_s: samples.think_time_s.summary(),
            top_1_percent_session_share: top_share(100),
            top_10_percent_session_share: top_share(10),
            hit_rate_by_cache_size: hits_by_size
                .into_iter()
                .map(|(cache_tokens, hits)| CachePoint { cache_tokens, hit_rate: share(hits) })
                .collect(),
            notes,
            samples,
        }
    }

    fn on_a_common_clock(trace: &Trace) -> Option<Trace> {
        (trace.clock == Clock::PerSession)
            .then(|| Shaping::default().apply(trace.clone(), 0).ok())?
    }
}

/// Tokens hit at cache sizes that grow fourfold, up to one that forgets nothing.
fn hits_by_size(tree: &PromptTree) -> Vec<(u64, u64)> {
    let enough = tree.distinct_tokens();
    let sizes =
        std::iter::successors(Some(SMALLEST_CACHE), |&size| (size < enough).then_some(size * 4));
    let sizes = Vec::from_iter(sizes);
    sizes.iter().copied().zip(tree.lru_hits(&sizes)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reuse_is_split_between_a_sessions_own_turns_and_others() {
        let stats = Stats::of(&crate::trace::parse(
            r#"{"session_id":"a","timestamp":0,"input_length":4096,"output_length":1,"hash_ids":[1,2]}
               {"session_id":"b","timestamp":1,"input_length":4096,"output_length":1,"hash_ids":[1,3]}
               {"session_id":"a","timestamp":2,"input_length":8192,"output_length":1,"hash_ids":[1,2,4,5]}"#,
        ));
        assert_eq!(
            (stats.apc_ceiling, stats.reuse_within_sessions, stats.reuse_across_sessions),
            (0.375, 0.25, 0.125)
        );
        assert_eq!(stats.top_10_percent_session_share, 0.75);
        let curve: Vec<_> =
            stats.hit_rate_by_cache_size.iter().map(|p| (p.cache_tokens, p.hit_rate)).collect();
        assert_eq!(curve, [(4096, 0.25), (16_384, 0.375)]);
    }
}
