//! What simulated clients let the router know, which mirrors what the proxy can see of real ones.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::dispatch::Arrival;
use crate::prefix::hash_pair;
use crate::routing::{RequestId, SessionId, Usage};
use crate::run::{Withheld, Workload};

/// How far a count of tokens can be from the truth when it is estimated from a text's bytes.
const TEXT_LENGTH_ERROR: f64 = 0.15;

#[derive(Debug, Clone, Copy)]
pub(super) struct Clients {
    ask_for_usage: bool,
    pub stream: bool,
    name_sessions: bool,
    send_token_ids: bool,
    seed: u64,
}

impl Clients {
    pub fn new(withheld: &BTreeSet<Withheld>, seed: u64) -> Self {
        Self {
            ask_for_usage: !withheld.contains(&Withheld::Usage),
            stream: !withheld.contains(&Withheld::Streaming),
            name_sessions: !withheld.contains(&Withheld::Sessions),
            send_token_ids: !withheld.contains(&Withheld::Tokens),
            seed,
        }
    }

    /// `bytes_per_token` is what the router has learned so far.
    pub fn arrival(&self, workload: &Workload, index: usize, bytes_per_token: f32) -> Arrival {
        let Workload { trace, tree, .. } = workload;
        let prefix = if self.send_token_ids {
            tree.router_prefix(index)
        } else {
            // Each turn after the first adds a reply and a new message.
            let messages = trace.requests[index].turn.saturating_mul(2).saturating_sub(1).max(1);
            let text = tree.estimated_prefix(index, |session| self.length_scale(session));
            text.into_text(messages, bytes_per_token)
        };
        let session = (self.name_sessions && trace.has_sessions)
            .then(|| SessionId(hash_pair(!self.seed, trace.requests[index].session as u64)));
        Arrival {
            session,
            streamed: self.stream,
            ..Arrival::new(RequestId(index as u64), Arc::new(prefix))
        }
    }

    /// A session's text is all of one kind, so its error doesn't average out as it grows.
    fn length_scale(&self, session: usize) -> f64 {
        let uniform = hash_pair(session as u64, self.seed) as f64 / u64::MAX as f64;
        1.0 + TEXT_LENGTH_ERROR * (2.0 * uniform - 1.0)
    }

    /// What the router learns from a whole reply whose true counts these are.
    pub fn usage(&self, truth: Usage) -> Usage {
        if self.ask_for_usage { truth } else { self.counted(truth.output_tokens.unwrap_or(0)) }
    }

    /// What it learns with no usage: a stream's events can still be counted.
    pub fn counted(&self, tokens: u32) -> Usage {
        Usage { output_tokens: (self.stream && tokens > 0).then_some(tokens), ..Usage::default() }
    }
}

#[cfg(test)]
mod tests {
    use foldhash::HashMap;

    use super::*;
    use crate::formats::summary::Samples;
    use crate::trace::synthesize;

    fn withholding(withheld: &[Withheld]) -> Clients {
        Clients::new(&withheld.iter().copied().collect(), 7)
    }

    #[test]
    fn without_usage_only_a_streams_output_is_counted() {
        let truth =
            Usage { prompt_tokens: Some(900), cached_tokens: Some(512), output_tokens: Some(30) };
        assert_eq!(withholding(&[Withheld::Streaming]).usage(truth), truth);
        assert_eq!(
            withholding(&[Withheld::Usage]).usage(truth),
            Usage { output_tokens: Some(30), ..Usage::default() }
        );
        assert_eq!(
            withholding(&[Withheld::Usage, Withheld::Streaming]).usage(truth),
            Usage::default()
        );
    }

    #[test]
    fn an_arrival_lacks_only_what_is_withheld() {
        let workload = Workload::new(String::new(), synthesize(3, 1));
        let told = |withheld: &[Withheld]| {
            let arrival = withholding(withheld).arrival(&workload, 0, 4.0);
            let is_exact = arrival.prefix.tokens() == workload.trace.requests[0].input_tokens;
            [arrival.streamed, arrival.session.is_some(), is_exact]
        };
        assert_eq!(told(&[Withheld::Usage]), [true, true, true]);
        assert_eq!(told(&[Withheld::Streaming]), [false, true, true]);
        assert_eq!(told(&[Withheld::Sessions]), [true, false, true]);
        assert_eq!(told(&[Withheld::Tokens]), [true, true, false]);
    }

    #[test]
    fn estimated_lengths_are_off_by_up_to_15_percent_and_the_same_for_one_block_everywhere() {
        let workload = Workload::new(String::new(), synthesize(100, 1));
        let clients = withholding(&[Withheld::Tokens]);
        let mut ends = HashMap::default();
        let mut errors = Vec::new();
        for (index, request) in workload.trace.requests.iter().enumerate() {
            let estimated = clients.arrival(&workload, index, 4.0).prefix;
            let exact = workload.tree.router_prefix(index);
            assert_eq!(estimated.whole_blocks().len(), exact.whole_blocks().len());
            for (block, true_block) in estimated.blocks().iter().zip(exact.blocks()) {
                assert_eq!(block.hash, true_block.hash);
                assert_eq!(*ends.entry(block.hash).or_insert(block.end), block.end);
            }
            if request.input_tokens > 30_000 {
                errors.push(f64::from(estimated.tokens()) / f64::from(request.input_tokens) - 1.0);
            }
        }
        let errors = Samples::from_iter(errors);
        assert!((-0.151..-0.1).contains(&errors.min().unwrap()), "{errors:?}");
        assert!((0.1..0.151).contains(&errors.max().unwrap()), "{errors:?}");
    }
}
