//! Predicted hits beside those of vLLM's own scheduler, given the events that it published.
//!
//! `scripts/record_kv_events.py` wrote the files. A third of their traffic bypasses the router.

use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use flate2::read::GzDecoder;
use serde_json::json;

use super::mirror::Mirror;
use super::stream::EventSequencer;
use crate::dispatch::{Arrival, AttemptEnd, DispatchSettings, Dispatcher, WorkerInfo};
use crate::prefix::{Prefix, PrefixBuilder};
use crate::proxy::fleet::TaggedPrompt;
use crate::routing::{PolicySpec, RequestId, Usage, WorkerId};
use crate::wire::kv::{Message, Tag};
use crate::wire::{Api, RequestView};

/// Each with the length of its pages.
const MODELS: [(&str, u32); 4] =
    [("qwen3-30b", 64), ("gpt-oss-120b", 64), ("gemma-4-26b", 128), ("qwen3.5-27b", 832)];
const LONGEST_REPLY: u32 = 200;
const NOW: Duration = Duration::ZERO;

/// Each is a token id, and how often that is repeated.
type Messages = Vec<(u32, usize)>;
/// Its messages, its session id, its cached tokens and its payloads.
type Request = (Messages, Option<String>, u32, Vec<Vec<u8>>);

fn prefix(api: Api, body: serde_json::Value) -> Prefix {
    let body = body.to_string();
    RequestView::of(api, body.as_bytes(), 8, |_| PrefixBuilder::new(4.0)).unwrap().prefix
}

fn as_ids(messages: &Messages) -> Prefix {
    let ids = messages.iter().flat_map(|&(id, length)| std::iter::repeat_n(id, length));
    prefix(Api::Completions, json!({"prompt": Vec::from_iter(ids)}))
}

/// A token has five bytes, where the router assumes four.
fn as_text(messages: &Messages) -> Prefix {
    let message = |&(id, length): &(u32, usize)| json!({"role": "user", "content": format!("{id:5}").repeat(length)});
    prefix(Api::Chat, json!({"messages": Vec::from_iter(messages.iter().map(message))}))
}

/// The predicted hit less the real one, in the engine's tokens, for each request through the router.
/// Each comes with the length of all but its last message, which is where the last reply began.
fn errors(model: &str, prefix_of: fn(&Messages) -> Prefix, has_usage: bool) -> Vec<(i64, u32)> {
    let path = format!("{}/tests/vllm_events/{model}.msgpack.gz", env!("CARGO_MANIFEST_DIR"));
    let file = GzDecoder::new(File::open(path).unwrap());
    let requests: Vec<Request> = rmp_serde::from_read(file).unwrap();
    let policy = PolicySpec::preset("leastwork").unwrap().build();
    let mut router = Dispatcher::new(policy, DispatchSettings::default());
    // The estimate evicts nothing, so only events can tell of a miss.
    router.add_worker(NOW, WorkerId(0), WorkerInfo::with_kv_tokens(1_000_000));
    let mirror = Mirror::new(Vec::new(), 1_000_000);
    let mut stream = EventSequencer::new(WorkerId(0), None, mirror, Arc::default());
    let mut errors = Vec::new();
    for (number, (messages, session, cached, payloads)) in (0..).zip(requests) {
        let request = RequestId(number);
        let prefix = Arc::new(prefix_of(&messages));
        let tokens = messages.iter().map(|&(_, length)| length as u32).sum();
        let tag = session.as_deref().and_then(Tag::of_session);
        if tag.is_some() {
            let arrival = || Arrival::new(request, prefix.clone());
            let hit = router.explain(NOW, arrival()).unwrap().appraisals[0].0.hit;
            let error = i64::from(hit * tokens / prefix.tokens()) - i64::from(cached);
            errors.push((error, tokens - messages.last().unwrap().1 as u32));
            router.arrive(NOW, arrival());
        }
        for payload in payloads {
            let sequence = stream.last().map_or(0, |last| last + 1);
            stream.take(&Message { sequence, payload: payload.into() }, false).unwrap();
            stream.facts().for_each(|fact| router.apply(NOW, fact));
        }
        let Some(tag) = tag else { continue };
        router.attempt_ended(NOW, request, AttemptEnd::Completed, Usage::default());
        if !prefix.is_token_ids() {
            stream.served(TaggedPrompt { tag, prefix, tokens: has_usage.then_some(tokens) });
            stream.facts().for_each(|fact| router.apply(NOW, fact));
        }
    }
    errors
}

/// These turns leave out the replies. The router can't see that within a page longer than its blocks.
fn reply_may_end_a_long_page(start: u32, page_tokens: u32) -> bool {
    page_tokens > 512 && start % page_tokens + LONGEST_REPLY > page_tokens
}

#[test]
fn a_hit_of_token_ids_is_vllms_rounded_down_to_the_routers_blocks() {
    for (model, page_tokens) in MODELS {
        let mut wrong = errors(model, as_ids, true);
        wrong.retain(|&(_, start)| !reply_may_end_a_long_page(start, page_tokens));
        assert!(wrong.len() > 20);
        wrong.retain(|(error, _)| !(-511..=0).contains(error));
        assert_eq!(wrong, [], "{model}");
    }
}

#[test]
fn a_hit_of_text_is_vllms_to_within_a_page_and_half_a_block_or_with_no_usage_a_whole_one() {
    let mut all = Vec::new();
    for (model, page_tokens) in MODELS {
        for (has_usage, most) in [(true, 256), (false, 512)] {
            // A router that has served no turn yet can't know what others' events are about.
            let later = errors(model, as_text, has_usage).into_iter().skip(1);
            let wrong = later.filter(|&(error, start)| {
                error.abs() > i64::from(most + page_tokens)
                    && !reply_may_end_a_long_page(start, page_tokens)
            });
            all.extend(wrong.map(|wrong| (model, has_usage, wrong)));
        }
    }
    assert_eq!(all, []);
}
