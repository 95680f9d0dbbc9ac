//! Changes to a trace's lengths and prefixes. Each one that is made leaves a note.

use serde::{Deserialize, Serialize};

use super::ids::{BlockIds, make_room_for_new_ids};
use super::shape::ShapeError;
use super::{Format, Request, Trace};
use crate::prefix::hash_pair;

/// Scaled blocks are merged until they have this many tokens, so that rounding costs little.
const LEAST_SCALED_BLOCK: f64 = 16.0;

/// What was lost by ending sessions at their first request that was too long.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Cut {
    pub limit_tokens: u32,
    /// Of the requests.
    pub share_left_out: f64,
}

impl Cut {
    /// `None` while most of the trace is left.
    pub fn warning(self) -> Option<String> {
        (self.share_left_out > 0.5).then(|| {
            format!(
                "{:.0}% of the trace's requests are left out, since sessions end at their first request longer than {limit} \
                 tokens, so what is left is lighter traffic: keep them all, scaled down, with --fit-tokens {limit}",
                100.0 * self.share_left_out,
                limit = self.limit_tokens
            )
        })
    }
}

impl Request {
    fn total_tokens(&self) -> u32 {
        self.input_tokens + self.output_tokens
    }
}

impl Trace {
    pub fn longest_request(&self) -> u32 {
        self.requests.iter().map(Request::total_tokens).max().unwrap_or(0)
    }

    /// Checks that every request fits a model, or for coding agents' own logs sees to it.
    pub(super) fn fit_model(&mut self, limit: u32) -> Result<(), ShapeError> {
        let too_long =
            self.requests.iter().filter(|request| request.total_tokens() > limit).count();
        match (too_long, self.format) {
            (0, _) => Ok(()),
            (_, Format::ClaudeCode | Format::TraceLab) => self.cut_sessions_at(limit),
            _ => Err(ShapeError(format!(
                "{too_long} of {} requests are longer than the {limit} tokens that a worker takes (the longest has {}, \
                 prompt and output together): raise its --max-model-len or its KV pool, \
                 scale all lengths down with --fit-tokens {limit}, or end sessions there with \
                 --cut-sessions-at-tokens {limit}",
                self.requests.len(),
                self.longest_request(),
            ))),
        }
    }

    pub(super) fn cut_sessions_at(&mut self, limit: u32) -> Result<(), ShapeError> {
        let before = self.requests.len();
        let sessions = self.sessions.len();
        let too_long = self.requests.iter().filter(|request| request.total_tokens() > limit);
        let cut = foldhash::HashSet::from_iter(too_long.map(|request| request.session)).len();
        self.retain(|request, parent_kept| parent_kept && request.total_tokens() <= limit);
        if self.requests.is_empty() {
            return Err(ShapeError(format!(
                "every session begins with a request longer than {limit} tokens: scale all lengths down with --fit-tokens {limit}"
            )));
        }
        let dropped = before - self.requests.len();
        if dropped > 0 {
            let earlier = self.cut.map_or(0.0, |cut| cut.share_left_out);
            let share_left_out = earlier + (1.0 - earlier) * dropped as f64 / before as f64;
            self.cut = Some(Cut { limit_tokens: limit, share_left_out });
        }
        let whole = sessions - self.sessions.len();
        self.notes.push(format!(
            "sessions end at their first request longer than {limit} tokens, which leaves out {dropped} of {before} requests: \
             of {sessions} sessions, {whole} are dropped whole and {} end early (--cut-sessions-at-tokens)",
            cut.saturating_sub(whole)
        ));
        Ok(())
    }

    /// Engines refuse an empty prompt and an output of none.
    pub(super) fn fill_empty_lengths(&mut self) {
        let outputs = self.requests.iter().filter(|request| request.output_tokens == 0).count();
        let prompts = self.requests.iter().filter(|request| request.input_tokens == 0).count();
        if outputs > 0 {
            self.requests
                .iter_mut()
                .for_each(|request| request.output_tokens = request.output_tokens.max(1));
            self.notes.push(format!("{outputs} outputs of 0 tokens become 1"));
        }
        if prompts > 0 {
            let unused =
                make_room_for_new_ids(self.requests.iter_mut().map(|request| &mut request.ids))..;
            for (request, id) in
                self.requests.iter_mut().filter(|request| request.input_tokens == 0).zip(unused)
            {
                (request.input_tokens, request.ids) = (1, BlockIds::from_iter([id]));
            }
            self.notes.push(format!("{prompts} prompts of 0 tokens become 1"));
        }
    }

    pub(super) fn cap_outputs(&mut self, limit: u32) {
        let capped = self.requests.iter().filter(|request| request.output_tokens > limit).count();
        self.requests
            .iter_mut()
            .for_each(|request| request.output_tokens = request.output_tokens.min(limit));
        self.notes.push(format!("{capped} outputs capped at {limit} tokens (--max-output-tokens)"));
    }

    /// Makes the start of every prompt the same, and leaves the lengths as they are.
    pub(super) fn assume_shared_prefix(&mut self, tokens: u32) {
        self.assumed_prefix_blocks = ((tokens + self.block_tokens / 2) / self.block_tokens).max(1);
        self.share_assumed_prefix();
        let tokens = self.assumed_prefix_blocks * self.block_tokens;
        self.notes.push(format!(
            "the first {tokens} tokens of every prompt are assumed to be the same (--shared-prefix-tokens)"
        ));
    }

    pub(super) fn share_assumed_prefix(&mut self) {
        let blocks = self.assumed_prefix_blocks;
        if blocks == 0 {
            return;
        }
        let first = make_room_for_new_ids(self.requests.iter_mut().map(|request| &mut request.ids));
        for request in &mut self.requests {
            let shared = blocks.min(request.ids.len());
            request.ids = (first..first + u64::from(shared))
                .chain(request.ids.iter().skip(shared as usize))
                .collect();
        }
    }

    /// Shrinks every block and output by one factor, which keeps the share that prompts have in common.
    pub(super) fn scale_to_fit(&mut self, limit: u32) {
        let longest = self.longest_request();
        if longest <= limit {
            return;
        }
        // Two tokens are kept back, since a prompt is rounded up and an output is at least 1.
        let block_share = f64::from(self.block_tokens) * f64::from(limit - 2) / f64::from(longest);
        let merged = (LEAST_SCALED_BLOCK / block_share).ceil() as u64;
        let old = u64::from(self.block_tokens) * merged;
        let new = (block_share * merged as f64) as u64;
        for request in &mut self.requests {
            request.input_tokens = (u64::from(request.input_tokens) * new).div_ceil(old) as u32;
            request.output_tokens = (u64::from(request.output_tokens) * new / old).max(1) as u32;
            if merged > 1 {
                let ids: Vec<u64> = request.ids.iter().collect();
                request.ids = ids
                    .chunks(merged as usize)
                    .map(|group| group.iter().copied().fold(0, hash_pair))
                    .collect();
            }
        }
        make_room_for_new_ids(self.requests.iter_mut().map(|request| &mut request.ids));
        self.block_tokens = new as u32;
        self.assumed_prefix_blocks /= merged as u32;
        let factor = new as f64 / old as f64;
        self.notes.push(format!(
            "prompts and outputs scaled by {factor:.4} to fit {limit} tokens (--fit-tokens)"
        ));
    }
}

#[cfg(test)]
mod tests {
    use crate::trace::{Shaping, Stats, read_bundled};

    #[test]
    fn scaling_fits_the_limit_and_keeps_the_reuse() {
        let ceiling = Stats::of(&read_bundled().unwrap()).apc_ceiling;
        for (limit, tolerance) in [(32_768, 0.002), (8192, 0.002), (2048, 0.03)] {
            let shaping = Shaping { fit_tokens: Some(limit), ..Shaping::default() };
            let trace = shaping.apply(read_bundled().unwrap(), 0).unwrap();
            assert!((limit * 9 / 10..=limit).contains(&trace.longest_request()));
            assert!(
                trace
                    .requests
                    .iter()
                    .all(|r| r.ids.len() == r.input_tokens.div_ceil(trace.block_tokens))
            );
            assert!((Stats::of(&trace).apc_ceiling - ceiling).abs() < tolerance, "{limit}");
        }
    }

    #[test]
    fn a_trace_too_long_for_the_model_is_refused_with_the_flags_that_help() {
        let message = read_bundled().unwrap().fit_model(4096).unwrap_err().to_string();
        assert!(
            message.contains("--fit-tokens 4096")
                && message.contains("--cut-sessions-at-tokens 4096")
        );
    }

    #[test]
    fn the_note_of_a_cut_counts_the_sessions_that_are_dropped_and_those_that_end_early() {
        let rows = "a,0,99,1\na,1,99,1\nb,0,99,1\nc,0,9,1\nc,1,99,1\nd,0,9,1";
        let mut trace = crate::trace::parse(&format!(
            "session_id,timestamp,input_length,output_length\n{rows}"
        ));
        trace.cut_sessions_at(50).unwrap();
        let said = "4 of 6 requests: of 4 sessions, 2 are dropped whole and 1 end early";
        assert!(trace.notes.last().unwrap().contains(said), "{:?}", trace.notes);
    }

    #[test]
    fn an_assumed_prefix_is_shared_by_prompts_that_had_nothing_in_common() {
        let azure = "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-01-01 00:00:00,2048,1\n2023-01-01 00:00:01,2048,1";
        let shaping = Shaping { shared_prefix: Some(1024), ..Shaping::default() };
        assert_eq!(
            Stats::of(&shaping.apply(crate::trace::parse(azure), 0).unwrap()).apc_ceiling,
            0.25
        );
    }
}
