//! Gives each record its cause of a miss, by the router's own rule.
//!
//! What a prompt shares is taken from the trace and not from the router's answer, so that it is the
//! same for every policy, and known behind any router.

use super::{Record, Workload};
use crate::engine::Profile;
use crate::routing::{MissCause, Reuse, Usage};

/// The request that a prompt goes on from.
#[derive(Debug, Clone, Copy)]
struct Earlier {
    index: usize,
    tokens: u32,
    shared_tokens: u32,
}

#[derive(Debug)]
pub(crate) struct Misses<'a> {
    workload: &'a Workload,
    /// The worker of each request that has ended, and its prefill worker.
    workers: Vec<Option<(usize, Option<usize>)>>,
    /// Whether each request's whole prompt is repeated by a later one.
    is_continued: Vec<bool>,
    slack: u32,
}

impl<'a> Misses<'a> {
    /// vLLM's, for workers that have no profile.
    const PAGE_TOKENS: u32 = 16;

    pub fn new(workload: &'a Workload, profiles: &[Profile]) -> Self {
        let page_tokens = profiles.iter().map(|profile| profile.page_tokens).max();
        // A prompt's partial last block changes its id as the prompt grows.
        let slack = workload.trace.block_tokens.max(page_tokens.unwrap_or(Self::PAGE_TOKENS));
        let requests = &workload.trace.requests;
        let mut is_continued = vec![false; requests.len()];
        for reuse in &workload.reuse[..] {
            let Some(source) = reuse.source.map(|index| index as usize) else { continue };
            is_continued[source] |= reuse.tokens > 0
                && requests[source].input_tokens.saturating_sub(reuse.tokens) <= slack;
        }
        Self { workload, workers: vec![None; requests.len()], is_continued, slack }
    }

    pub fn explain(&mut self, records: &mut [Record]) {
        for record in &*records {
            self.workers[record.index] = record.worker.map(|one| (one, record.prefill_worker));
        }
        for record in records {
            let Some(cached) = record.cached_tokens else { continue };
            let earlier = self.earlier(record);
            let workers = earlier.and_then(|earlier| {
                self.workers[earlier.index].zip(record.prefill_worker.or(record.worker))
            });
            let last = earlier.map(|earlier| (earlier.tokens, earlier.shared_tokens));
            let has_moved =
                workers.is_some_and(|((one, other), now)| one != now && other != Some(now));
            let reuse = Reuse::exact(record.input_length, last, has_moved);
            let miss =
                reuse.miss(Usage { cached_tokens: Some(cached), ..Usage::default() }, self.slack);
            // With no worker named, an eviction may as well have been a move.
            let is_known = |&cause: &MissCause| cause != MissCause::Evicted || workers.is_some();
            record.miss_cause = miss.map(|miss| miss.cause).filter(is_known);
            record.recomputed_tokens = Some(miss.map_or(0, |miss| miss.tokens));
        }
    }

    /// Its parent, unless it goes on from a prompt with which it shares more. That is how
    /// conversations are found in a trace with no sessions, or past an agent's side requests.
    fn earlier(&self, record: &Record) -> Option<Earlier> {
        let Workload { trace, reuse, .. } = self.workload;
        let describe = |index: usize| Earlier {
            tokens: trace.requests[index].input_tokens,
            shared_tokens: trace
                .shared_tokens(&trace.requests[index], &trace.requests[record.index]),
            index,
        };
        let parent = record.parent.map(describe);
        let least_shared = parent.map_or(0, |parent| parent.shared_tokens) + self.slack;
        let source = reuse[record.index].source.map(|index| describe(index as usize));
        let goes_on = |one: &Earlier| {
            one.shared_tokens > least_shared && one.tokens - one.shared_tokens <= self.slack
        };
        // A sub-agent's first prompt is no change to its caller's, which goes on without it.
        let is_only_caller = |one: &Earlier| {
            self.is_continued[one.index] && one.tokens - one.shared_tokens > self.slack
        };
        source.filter(goes_on).or(parent.filter(|parent| !is_only_caller(parent)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::routing::MissCause::*;

    #[test]
    fn each_miss_is_traced_to_the_prompt_that_it_goes_on_from() {
        // A parent, block ids, a worker and cached tokens, and then what is expected.
        let requests: [(i32, &[u32], usize, u32, _); 8] = [
            (-1, &[1, 2, 3, 4], 0, 0, (Some(New), 400)),
            (0, &[1, 2, 3, 4, 5], 0, 400, (None, 0)),
            (1, &[1, 2, 3, 4, 5, 6], 0, 100, (Some(Evicted), 400)),
            (2, &[1, 20, 21, 22], 0, 100, (Some(New), 300)),
            (3, &[1, 2, 3, 4, 5, 6, 7], 1, 0, (Some(Moved), 600)),
            (-1, &[1, 2, 30, 31], 1, 200, (Some(New), 200)),
            (-1, &[1, 20, 21, 22, 23], 1, 100, (Some(Moved), 300)),
            (4, &[1, 2, 40, 41, 42], 1, 200, (Some(HistoryChanged), 300)),
        ];
        let rows = requests.iter().enumerate().map(|(n, (parent, ids, ..))| format!(
            r#"{{"chat_id":{n},"parent_chat_id":{parent},"timestamp":{n},"input_length":{}00,"output_length":1,"hash_ids":{ids:?},"block_size":100}}"#,
            ids.len()
        ));
        let workload = Workload::new(String::new(), crate::trace::parse(&String::from_iter(rows)));
        let mut misses = Misses::new(&workload, &[]);
        let unplaced =
            |index| Record { cached_tokens: Some(0), ..workload.blank_record(index, &[]) };
        let mut unplaced = [0, 1].map(unplaced);
        misses.explain(&mut unplaced);
        assert_eq!((unplaced[1].miss_cause, unplaced[1].recomputed_tokens), (None, Some(400)));
        for (index, (_, _, worker, cached, expected)) in requests.into_iter().enumerate() {
            let blank = workload.blank_record(index, &[]);
            let mut ended = [Record { worker: Some(worker), cached_tokens: Some(cached), ..blank }];
            misses.explain(&mut ended);
            assert_eq!(
                (ended[0].miss_cause, ended[0].recomputed_tokens.unwrap()),
                expected,
                "{index}"
            );
        }
    }
}
