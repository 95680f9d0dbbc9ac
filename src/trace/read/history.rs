//! What prompts share, for traces whose block ids don't say it outright.

use foldhash::HashMap;

use super::blocks::Ids;
use crate::prefix::hash_pair;
use crate::trace::ids::{BlockIds, make_room_for_new_ids};
use crate::trace::{Format, MAX_ID_RUNS, MAX_TOKENS, Request, Trace, WARNING};

/// Turns that share less than this with the turns before them share almost nothing.
const LITTLE_REUSE: f64 = 0.1;
/// Whole prompts nearly always grow, and independent lengths do so half of the time.
const SELDOM_GROWING: f64 = 2.0 / 3.0;

/// What a row of a later turn holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum TurnRows {
    /// The whole prompt
    Whole,
    /// Only its new tokens, as in AIPerf's traces
    Incremental,
}

/// A request's prompt starts with this many tokens of an earlier request's.
type SharedStart = Option<(usize, u32)>;

/// Gives each request the ids that its prompt really has, and notes what was assumed.
pub(super) fn rebuild_prompts(
    trace: &mut Trace,
    ids: Ids,
    stated: Option<TurnRows>,
) -> Result<(), String> {
    if ids == Ids::Uneven {
        let starts = starts_in_proportion(trace);
        give_ids(trace, (0..starts.len()).collect(), &starts)?;
    }
    let turns = LaterTurns::of(trace);
    let inferred = turns.look_incremental(ids) && trace.format == Format::Mooncake;
    if stated.map_or(inferred, |rows| rows == TurnRows::Incremental) {
        return prepend_history(trace);
    }
    match (ids, trace.format) {
        (Ids::Absent, Format::TraceLab) => return assume_growing_prompts(trace),
        (Ids::Absent, _) => trace.notes.push(
            "the trace has no block ids, so its prompts share nothing (--shared-prefix-tokens assumes a common start)".to_owned(),
        ),
        _ if stated.is_none() && turns.count > 1 && turns.reuse() < LITTLE_REUSE => {
            trace.notes.push(format!(
                "{WARNING}sessions share only {:.0}% of each prompt with their previous turn, so no policy can gain much from \
                 the cache. If a row holds only its turn's new tokens, give --turn-rows incremental",
                100.0 * turns.reuse()
            ));
        }
        _ => {}
    }
    Ok(())
}

/// The turn before, in the same session.
fn previous(trace: &Trace, request: &Request) -> Option<usize> {
    request.parent.filter(|&parent| trace.requests[parent].session == request.session)
}

/// How turns stand to the turns before them.
#[derive(Debug, Default)]
struct LaterTurns {
    count: usize,
    longer: usize,
    with_delays: usize,
    tokens: u64,
    shared_blocks: u64,
    shareable_blocks: u64,
    mean_first_turn: f64,
}

impl LaterTurns {
    fn of(trace: &Trace) -> Self {
        let mut turns = Self::default();
        let mut first_tokens = 0;
        for request in &trace.requests {
            let Some(before) = previous(trace, request).map(|index| &trace.requests[index]) else {
                first_tokens += u64::from(request.input_tokens);
                continue;
            };
            turns.count += 1;
            turns.longer += usize::from(request.input_tokens > before.input_tokens);
            turns.with_delays += usize::from(request.think.is_some());
            turns.tokens += u64::from(request.input_tokens);
            turns.shared_blocks += u64::from(request.ids.compare(&before.ids).0);
            // A partial last block changes when the prompt grows.
            let whole_blocks = request.input_tokens.min(before.input_tokens) / trace.block_tokens;
            turns.shareable_blocks += u64::from(whole_blocks);
        }
        let mean_first_turn = first_tokens as f64 / (trace.requests.len() - turns.count) as f64;
        Self { mean_first_turn, ..turns }
    }

    /// Not a number if no turn had a whole block to share.
    fn reuse(&self) -> f64 {
        self.shared_blocks as f64 / self.shareable_blocks as f64
    }

    /// Unrelated whole prompts under one session id share nothing either, but they have no delays
    /// and are about as long as the first.
    fn look_incremental(&self, ids: Ids) -> bool {
        let share = |turns: usize| turns as f64 / self.count as f64;
        let seldom_grow = share(self.longer) < SELDOM_GROWING;
        let stand_alone = match ids {
            Ids::Absent => seldom_grow,
            _ if self.shareable_blocks == 0 => seldom_grow && self.shared_blocks == 0,
            _ => self.reuse() < LITTLE_REUSE,
        };
        let are_short = self.tokens as f64 / (self.count as f64) < self.mean_first_turn / 2.0;
        stand_alone && (share(self.with_delays) > 0.5 || are_short)
    }
}

/// Each session's requests together, which keeps the new ids of its turns in sequence.
fn by_session(trace: &Trace) -> Vec<usize> {
    let mut order = Vec::from_iter(0..trace.requests.len());
    order.sort_by_key(|&index| trace.requests[index].session);
    order
}

fn prepend_history(trace: &mut Trace) -> Result<(), String> {
    let mut starts = vec![None; trace.requests.len()];
    for (index, start) in starts.iter_mut().enumerate() {
        let Some(before) = previous(trace, &trace.requests[index]) else { continue };
        let Request { input_tokens, output_tokens, .. } = trace.requests[before];
        let request = &mut trace.requests[index];
        request.input_tokens += input_tokens + output_tokens;
        if request.input_tokens > MAX_TOKENS {
            return Err(format!(
                "with its history, a prompt of the session {} is over the limit of {MAX_TOKENS} tokens: \
                 if the rows hold whole prompts, give --turn-rows whole",
                trace.sessions[request.session]
            ));
        }
        *start = Some((before, input_tokens));
    }
    trace.notes.push(format!(
        "{} later turns are read as only their new tokens, after the session's earlier prompts and replies \
         (--turn-rows whole reads them as whole prompts)",
        starts.iter().flatten().count()
    ));
    give_ids(trace, by_session(trace), &starts)
}

fn assume_growing_prompts(trace: &mut Trace) -> Result<(), String> {
    let start = |request: &Request| {
        let before = previous(trace, request)?;
        let earlier = trace.requests[before].input_tokens;
        Some((
            before,
            if request.input_tokens >= earlier { earlier } else { request.cached_tokens },
        ))
    };
    let starts = Vec::from_iter(trace.requests.iter().map(start));
    trace.notes.push(
        "TraceLab has no block ids, so a round is assumed to start with the whole previous prompt or, if it is shorter, \
         with `prefix_tokens` of it. Sessions share nothing (--shared-prefix-tokens assumes a common start)"
            .to_owned(),
    );
    give_ids(trace, by_session(trace), &starts)
}

/// A row that shares half of its ids with an earlier one shares half of its tokens.
fn starts_in_proportion(trace: &mut Trace) -> Vec<SharedStart> {
    let mut first_with_prefix = HashMap::default();
    let start = |(index, request): (usize, &mut Request)| {
        let ids = std::mem::take(&mut request.ids);
        let mut prefix = 0;
        let mut longest = None;
        for (count, id) in (1_u64..).zip(ids.iter()) {
            prefix = hash_pair(prefix, id);
            let first = *first_with_prefix.entry(prefix).or_insert(index);
            if first != index {
                longest = Some((first, count));
            }
        }
        let (first, count) = longest?;
        Some((first, (u64::from(request.input_tokens) * count / u64::from(ids.len())) as u32))
    };
    trace.requests.iter_mut().enumerate().map(start).collect()
}

/// A request with no shared start keeps the ids that it has. `order` has each source before its users.
fn give_ids(trace: &mut Trace, order: Vec<usize>, starts: &[SharedStart]) -> Result<(), String> {
    let block = trace.block_tokens;
    let requests = &mut trace.requests;
    let mut unused = make_room_for_new_ids(requests.iter_mut().map(|request| &mut request.ids));
    let mut runs = 0;
    for index in order {
        let tokens = requests[index].input_tokens;
        let mut ids: BlockIds = match starts[index] {
            None => std::mem::take(&mut requests[index].ids),
            Some((source, shared)) => {
                let source = &requests[source];
                let most = source.input_tokens.min(tokens);
                let blocks = if shared >= most { most.div_ceil(block) } else { shared / block };
                source.ids.start(blocks)
            }
        };
        let new = tokens.div_ceil(block) - ids.len();
        ids.push_run(unused, new);
        ids.shrink_to_fit();
        (unused, runs) = (unused + u64::from(new), runs + ids.runs());
        if runs > MAX_ID_RUNS {
            return Err(format!(
                "the whole prompts have more than the limit of {MAX_ID_RUNS} block ids"
            ));
        }
        requests[index].ids = ids;
    }
    Ok(())
}
