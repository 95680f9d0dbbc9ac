//! How many tokens a worker puts in one event of a stream, for replies that give no usage.
//!
//! It is one, unless the engine decodes speculatively or sends several steps at once.

use crate::wire::EngineMetrics;

/// The sums forget what came more than about this many events ago.
const HORIZON: f64 = 100_000.0;
const LEAST_EVENTS: f64 = 100.0;
/// Less than this over one comes from tokens that were still on their way, or that had no text.
const LEAST_RATIO: f64 = 1.1;
const MOST_RATIO: f64 = 32.0;

/// What this router has had from a worker so far.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Relayed {
    pub token_events: u64,
    /// Of replies that weren't streamed.
    pub plain_tokens: u64,
    pub requests: u64,
}

#[derive(Debug, Default)]
pub(crate) struct EventSize {
    last: Option<(EngineMetrics, Relayed)>,
    tokens: f64,
    events: f64,
    plain_tokens: f64,
    /// Those that have ended here, and how many more the engine has finished.
    requests: f64,
    others_requests: f64,
}

impl EventSize {
    /// `has_other_clients` says that the engine's count of tokens is known not to be ours alone.
    pub fn note(&mut self, engine: EngineMetrics, relayed: Relayed, has_other_clients: bool) {
        let Some((before, relayed_before)) = self.last.replace((engine, relayed)) else { return };
        // A counter that falls has started again.
        let gain = |counter: fn(&EngineMetrics) -> Option<f64>| {
            Some(counter(&engine)? - counter(&before)?).filter(|&gain| gain >= 0.0)
        };
        let Some(tokens) = gain(|engine| engine.output_tokens) else { return };
        if let Some(accepted) = gain(|engine| engine.accepted_draft_tokens) {
            // Each step gives one token and those of its draft that were accepted, whoever asked.
            self.add(tokens, (tokens - accepted).max(0.0));
        } else if !has_other_clients {
            let ours =
                |count: fn(&Relayed) -> u64| (count(&relayed) - count(&relayed_before)) as f64;
            let requests = ours(|all| all.requests);
            self.requests += requests;
            self.others_requests +=
                gain(|engine| engine.finished_requests).map_or(0.0, |all| all - requests);
            self.plain_tokens += ours(|all| all.plain_tokens);
            self.add(tokens, ours(|all| all.token_events));
        }
    }

    fn add(&mut self, new_tokens: f64, new_events: f64) {
        let Self { tokens, events, plain_tokens, requests, others_requests, .. } = self;
        *tokens += new_tokens;
        *events += new_events;
        let kept = (HORIZON / (*events + *plain_tokens)).min(1.0);
        for sum in [tokens, events, plain_tokens, requests, others_requests] {
            *sum *= kept;
        }
    }

    pub fn tokens_in(&self, events: u32) -> u32 {
        let ratio = (self.tokens - self.plain_tokens) / self.events;
        // A plain reply is counted only at its end, so many of those would drown the streams.
        let is_sound = self.events >= LEAST_EVENTS.max(self.plain_tokens)
            && self.others_requests <= 0.05 * self.requests
            && (LEAST_RATIO..=MOST_RATIO).contains(&ratio);
        if is_sound { (f64::from(events) * ratio).round() as u32 } else { events }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The tokens in 100 events, once the engine has generated 3,000 and we have had 10 replies.
    fn learned(
        accepted_draft_tokens: Option<f64>,
        finished_requests: Option<f64>,
        [token_events, plain_tokens]: [u64; 2],
        has_other_clients: bool,
    ) -> u32 {
        let engine = |share: f64| EngineMetrics {
            output_tokens: Some(3000.0 * share),
            accepted_draft_tokens: accepted_draft_tokens.map(|tokens| tokens * share),
            finished_requests: finished_requests.map(|requests| requests * share),
            ..EngineMetrics::default()
        };
        let mut size = EventSize::default();
        size.note(engine(1.0), Relayed::default(), has_other_clients);
        let relayed = Relayed { token_events, plain_tokens, requests: 10 };
        size.note(engine(2.0), relayed, has_other_clients);
        // The engine restarts.
        size.note(engine(0.1), relayed, has_other_clients);
        size.tokens_in(100)
    }

    #[test]
    fn the_count_of_accepted_drafts_holds_whoever_else_uses_the_engine() {
        assert_eq!(learned(Some(1800.0), Some(90.0), [100, 0], true), 250);
        assert_eq!(learned(Some(0.0), Some(90.0), [100, 0], false), 100);
    }

    #[test]
    fn without_it_the_engines_tokens_are_set_against_our_events_only_if_all_are_ours() {
        assert_eq!(learned(None, Some(10.0), [1000, 0], false), 300);
        assert_eq!(learned(None, None, [1000, 1000], false), 200);
        assert_eq!(learned(None, Some(10.0), [2900, 0], false), 100);
        assert_eq!(learned(None, Some(30.0), [1000, 0], false), 100);
        assert_eq!(learned(None, None, [1000, 0], true), 100);
    }
}
