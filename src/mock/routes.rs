//! The routes of vLLM's that the mock serves.

use std::convert::Infallible;
use std::fmt::Write;
use std::sync::Arc;

use axum::body::Body as HttpBody;
use axum::extract::{DefaultBodyLimit, State};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, StatusCode};
use serde_json::{Value, json};

use super::events::Prompt;
use super::reply::Reply;
use super::request::{Body, bad_request, check_vocabulary};
use super::tokens;
use super::worker::Worker;
use crate::wire::header::REQUEST_ID;
use crate::wire::{Api, ApiError, MOCK_ROOT};

const MAX_BODY_BYTES: usize = 256 << 20;
const EVENT_STREAM: [(http::HeaderName, &str); 1] =
    [(CONTENT_TYPE, "text/event-stream; charset=utf-8")];

type Shared = State<Arc<Worker>>;

pub(super) fn app(worker: Arc<Worker>) -> Router {
    let generating = |api| {
        post(move |State(worker): Shared, headers: HeaderMap, body: Bytes| async move {
            generate(&worker, api, &headers, &body)
                .await
                .unwrap_or_else(|error| refusal(&error, api))
        })
    };
    Router::new()
        .route("/v1/completions", generating(Api::Completions))
        .route("/v1/chat/completions", generating(Api::Chat))
        .route("/v1/responses", generating(Api::Responses))
        .route("/v1/messages", generating(Api::Messages))
        .route("/tokenize", post(tokenize))
        .route("/v1/models", get(models))
        .route("/health", get(StatusCode::OK))
        .route("/version", get(Json(json!({"version": "0.32.0"}))))
        .route("/metrics", get(metrics))
        .route("/kv_event_sources", get(kv_event_sources))
        .route(
            "/reset_prefix_cache",
            post(async |State(worker): Shared| Json(json!({"success": worker.reset_cache()}))),
        )
        .fallback((StatusCode::NOT_FOUND, Json(json!({"detail": "Not Found"}))))
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .with_state(worker)
}

fn refusal(error: &ApiError, api: Api) -> Response {
    (error.status, Json(error.body(api))).into_response()
}

async fn generate(
    worker: &Arc<Worker>,
    api: Api,
    headers: &HeaderMap,
    bytes: &[u8],
) -> Result<Response, ApiError> {
    let arrived = worker.clock.now();
    if headers
        .get(CONTENT_TYPE)
        .is_some_and(|kind| !kind.as_bytes().starts_with(b"application/json"))
    {
        return Err(bad_request(
            "1 validation error: Unsupported Media Type: Only 'application/json' is allowed",
        ));
    }
    let body = Body::parse(bytes, &worker.model)?;
    let streamed = body.stream == Some(true);
    let prompt = body.prompt_tokens(api)?;
    let output_tokens = body.output_tokens(prompt.len(), worker.profile.longest_request())?;
    match check_vocabulary(&prompt) {
        Err(error) if streamed => return Ok((EVENT_STREAM, error.events(api, 0)).into_response()),
        checked => checked?,
    }
    let given_id = headers.get(REQUEST_ID).and_then(|id| id.to_str().ok());
    let reply = Reply {
        api,
        id: given_id.map_or_else(|| format!("{:016x}", rand::random::<u64>()), str::to_owned),
        model: worker.model.clone(),
        created: std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
        prompt_tokens: prompt.len() as u32,
        output_tokens,
        wants_usage: body.wants_usage(),
    };
    let prefix = tokens::paged(
        &prompt,
        body.cache_salt.as_deref().unwrap_or_default(),
        worker.profile.page_tokens,
    );
    let salt = body.cache_salt.clone().filter(|salt| !salt.is_empty());
    let prompt = Prompt { token_ids: prompt, salt, prefix };
    let mut generation = worker.submit(arrived, prompt, output_tokens);
    if !streamed {
        drop(body);
        let generated = generation.reach(output_tokens).await.unwrap_or_default();
        return Ok(Json(reply.whole(generated.cached_tokens)).into_response());
    }
    let events = futures_util::stream::unfold(
        (generation, reply, 0),
        |(mut generation, reply, sent)| async move {
            let generated = generation.reach(sent + 1).await?;
            Some((
                Ok::<_, Infallible>(reply.events(sent, generated)),
                (generation, reply, generated.tokens),
            ))
        },
    );
    Ok((EVENT_STREAM, HttpBody::from_stream(events)).into_response())
}

async fn tokenize(State(worker): Shared, bytes: Bytes) -> Response {
    match Body::parse(&bytes, &worker.model).and_then(|body| body.prompt_tokens(Api::Other)) {
        Ok(tokens) => Json(json!({"count": tokens.len(), "max_model_len": worker.profile.longest_request(), "tokens": tokens})).into_response(),
        Err(error) => refusal(&error, Api::Other),
    }
}

async fn models(State(worker): Shared) -> Json<Value> {
    Json(json!({"object": "list", "data": [{
        "id": worker.model, "object": "model", "created": worker.started_at.as_secs(), "owned_by": "vllm", "root": MOCK_ROOT,
        "parent": null, "max_model_len": worker.profile.longest_request(),
    }]}))
}

async fn kv_event_sources(State(worker): Shared) -> Json<Value> {
    Json(worker.log.as_ref().map_or_else(|| json!({}), |log| log.sources.clone()))
}

async fn metrics(State(worker): Shared) -> String {
    let (gauges, totals) = worker.readings();
    let profile = &worker.profile;
    let model = format!("engine=\"0\",model_name={}", Value::from(&*worker.model));
    let finished = format!("{model},finished_reason=\"length\"");
    let cache = format!(
        "block_size=\"{}\",enable_prefix_caching=\"True\",engine=\"0\",kv_cache_size_tokens=\"{}\",num_gpu_blocks=\"{}\"",
        profile.page_tokens,
        profile.kv_tokens,
        profile.kv_tokens / profile.page_tokens,
    );
    let mut page = String::new();
    for (name, labels, value) in [
        ("process_start_time_seconds", "", worker.started_at.as_secs_f64()),
        ("vllm:cache_config_info", &cache, 1.0),
        ("vllm:num_requests_running", &model, gauges.running as f64),
        ("vllm:num_requests_waiting", &model, gauges.waiting as f64),
        ("vllm:kv_cache_usage_perc", &model, gauges.kv_usage),
        ("vllm:num_preemptions_total", &model, gauges.preemptions as f64),
        ("vllm:prefix_cache_queries_total", &model, totals.prompt_tokens as f64),
        ("vllm:prefix_cache_hits_total", &model, totals.cached_tokens as f64),
        ("vllm:prompt_tokens_total", &model, totals.prompt_tokens as f64),
        ("vllm:prompt_tokens_cached_total", &model, totals.cached_tokens as f64),
        ("vllm:generation_tokens_total", &model, totals.output_tokens as f64),
        ("vllm:request_success_total", &finished, totals.requests as f64),
    ] {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let labels = if labels.is_empty() { String::new() } else { format!("{{{labels}}}") };
        // Writing to a string can't fail.
        let _ = writeln!(
            page,
            "# HELP {name} Modelled.\n# TYPE {name} {kind}\n{name}{labels} {value:?}"
        );
    }
    page
}
