//! `POST /explain`: where a request would go and why, without sending it.

use axum::Json;
use axum::extract::{Query, State};
use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use serde::Deserialize;
use serde_json::json;

use super::{Answer, Rejection, Shared, bad_request};
use crate::proxy::refusal::Refusal;
use crate::proxy::routes::INFERENCE_ROUTES;
use crate::routing::Choice;
use crate::wire::Api;

#[derive(Deserialize)]
pub(super) struct ExplainQuery {
    route: Option<String>,
}

/// The API of the route named or, given none, the one whose field the body has.
fn api_of(route: Option<&str>, body: &[u8]) -> Result<Api, Rejection> {
    let fields: foldhash::HashMap<String, serde::de::IgnoredAny> = serde_json::from_slice(body)
        .map_err(|error| bad_request(format!("the body is not a JSON object: {error}")))?;
    let by_field =
        [("prompt", Api::Completions), ("system", Api::Messages), ("input", Api::Responses)];
    match route {
        Some(route) => INFERENCE_ROUTES
            .iter()
            .find(|(path, _)| *path == route)
            .map(|&(_, api)| api)
            .ok_or_else(|| bad_request("`route` is not an inference route")),
        None => Ok(by_field
            .iter()
            .find(|(field, _)| fields.contains_key(*field))
            .map_or(Api::Chat, |&(_, api)| api)),
    }
}

pub(super) async fn explain(
    State(proxy): Shared,
    Query(query): Query<ExplainQuery>,
    headers: HeaderMap,
    body: Bytes,
) -> Answer {
    let settings = proxy.settings.load();
    let api = api_of(query.route.as_deref(), &body)?;
    let mut view = proxy.view(api, &headers, &body, &settings).map_err(bad_request)?;
    let arrival = proxy.arrival(api, &mut view, &headers).map_err(bad_request)?;
    let explained = proxy.dispatcher.with_router(|router, now| {
        router.catch_up(now);
        let explanation = router.explain(now, &arrival)?;
        let (worker, decision, waits_for) = match explanation.choice {
            Choice::Send { worker, decision } => {
                (router.worker(worker).map(|worker| worker.index()), decision, None)
            }
            Choice::Hold { reason, .. } => (None, "hold", Some(<&str>::from(reason))),
        };
        let scores = explanation.scores.iter().map(|(candidate, score)| json!({
            "index": candidate.worker.index(),
            "url": proxy.registry.get(candidate.worker.id()).map(|worker| worker.spec.to_string()),
            "score": score.keys()[0],
            "tie_breaks": score.keys()[1..],
            "hit": candidate.hit,
            "uncached": candidate.uncached,
            "is_home": candidate.is_home,
            "requests": candidate.worker.requests(),
            "pending_prefill": candidate.worker.pending_prefill(),
        }));
        Some(json!({
            "policy": settings.policy.name(),
            "prompt_tokens": arrival.prefix.tokens(),
            "worker": worker,
            "decision": decision,
            "waits_for": waits_for,
            "workers": scores.collect::<Vec<_>>(),
        }))
    });
    explained
        .map(Json)
        .ok_or_else(|| Rejection(StatusCode::SERVICE_UNAVAILABLE, Refusal::NoWorker.to_string()))
}
