//! `POST /explain`: where a request would go and why, without sending it.

use axum::Json;
use axum::extract::{Query, State};
use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use serde::{Deserialize, Serialize, Serializer};
use serde_json::json;

use super::rejection::{JsonResult, Rejection, bad_request};
use super::state::Shared;
use crate::dispatch::Denial;
use crate::proxy::frontend::{Route, read_facts};
use crate::proxy::picker::arrival_of;
use crate::proxy::request::Refusal;
use crate::proxy::settings::Settings;
use crate::routing::{Appraisal, Choice, Explanation, PrefillPlace, Role, Score, Term, WorkerId};

#[derive(Deserialize)]
pub(super) struct ExplainQuery {
    route: Option<String>,
}

/// The route named or, given none, the one whose field the body has.
fn route_of(route: Option<&str>, body: &[u8], settings: &Settings) -> Result<Route, Rejection> {
    let fields: foldhash::HashMap<String, serde::de::IgnoredAny> = serde_json::from_slice(body)
        .map_err(|error| bad_request(format!("the body is not a JSON object: {error}")))?;
    let by_field = [
        ("prompt", "/v1/completions"),
        ("token_ids", "/inference/v1/generate"),
        ("system", "/v1/messages"),
        ("input", "/v1/responses"),
    ];
    let guess = by_field.iter().find(|(field, _)| fields.contains_key(*field));
    let route = route.or(guess.map(|&(_, route)| route)).unwrap_or("/v1/chat/completions");
    Route::at(route, settings).ok_or_else(|| bad_request("`route` is not an inference route"))
}

/// One worker's part of the answer. It is copied out under the routing lock, and written after.
#[derive(Serialize)]
struct Scored {
    #[serde(skip)]
    id: WorkerId,
    index: usize,
    role: Role,
    url: Option<String>,
    rank: Option<u32>,
    #[serde(flatten, serialize_with = "score_and_tie_breaks")]
    score: Score,
    #[serde(serialize_with = "by_name")]
    terms: Vec<Term>,
    has_room: Option<bool>,
    hit: u32,
    uncached: u32,
    is_home: bool,
    requests: u32,
    pending_prefill: u64,
}

fn score_and_tie_breaks<S: Serializer>(score: &Score, serializer: S) -> Result<S::Ok, S::Error> {
    json!({"score": score.keys()[0], "tie_breaks": score.keys()[1..]}).serialize(serializer)
}

fn by_name<S: Serializer>(terms: &[Term], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(terms.iter().copied())
}

fn copied(Explanation { choice, appraisals }: Explanation<'_>) -> (Choice, Vec<Scored>) {
    let all = appraisals.into_iter();
    let scored = all.map(|(candidate, Appraisal { score, terms, has_room })| Scored {
        id: candidate.worker.id(),
        index: candidate.worker.index(),
        role: candidate.worker.role(),
        url: None,
        rank: None,
        score,
        terms,
        has_room,
        hit: candidate.hit,
        uncached: candidate.uncached,
        is_home: candidate.is_home,
        requests: candidate.worker.requests(),
        pending_prefill: candidate.worker.pending_prefill(),
    });
    (choice, scored.collect())
}

pub(super) async fn explain(
    State(admin): Shared,
    Query(query): Query<ExplainQuery>,
    headers: HeaderMap,
    body: Bytes,
) -> JsonResult {
    let fleet = &admin.fleet;
    let route = route_of(query.route.as_deref(), &body, &fleet.settings.load())?;
    let mut facts = read_facts(&route, None, &headers, &body, fleet).map_err(bad_request)?;
    let arrival = arrival_of(&mut facts, fleet);
    let prompt_tokens = arrival.prefix.tokens();
    let explained = fleet.dispatcher.with(|all, now| all.explain(now, arrival).map(copied));
    let (choice, mut workers) = explained.map_err(|denial| match denial {
        Denial::UnknownModel => bad_request(Refusal::of(denial, facts.view.model.as_deref())),
        _ => Rejection(StatusCode::SERVICE_UNAVAILABLE, denial.to_string()),
    })?;
    for scored in &mut workers {
        if let Some(worker) = fleet.registry.get(scored.id) {
            scored.url = Some(worker.spec.address.to_string());
            scored.rank = worker.spec.rank;
        }
    }
    let (chosen, decision, waits_for) = match choice {
        Choice::Send { worker, decision, .. } => (Some(worker), decision, None),
        Choice::Hold { reason, .. } => (None, "hold", Some(<&str>::from(reason))),
    };
    let prefill_worker = match choice {
        Choice::Send { prefill: PrefillPlace::On(worker), .. } => Some(worker),
        _ => None,
    };
    let index_of =
        |id| workers.iter().find(|scored| Some(scored.id) == id).map(|scored| scored.index);
    Ok(Json(json!({
        "policy": fleet.settings.load().policy.name(),
        "prompt_tokens": prompt_tokens,
        "worker": index_of(chosen),
        "prefill_worker": index_of(prefill_worker),
        "decision": decision,
        "waits_for": waits_for,
        "workers": workers,
    })))
}
