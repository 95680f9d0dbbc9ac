//! Answers a request to generate.

use std::io;
use std::sync::Arc;

use axum::Json;
use axum::body::Body as HttpBody;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderName, StatusCode};

use super::events::Prompt;
use super::reply::{Heading, Reply, Sequence};
use super::request::{Body, bad_request};
use super::settings::MockSettings;
use super::tokens;
use super::worker::{EngineDriver, Generated, Generation, Intake};
use crate::wire::header::{PRIORITY, REQUEST_ID, SESSION_ID};
use crate::wire::{Api, ApiError, PriorityScale, Progress, parse_priority};

const EVENT_STREAM: [(HeaderName, &str); 1] = [(CONTENT_TYPE, "text/event-stream; charset=utf-8")];

/// Anthropic's clients get a type of their own API's.
fn in_words_of(api: Api, error: ApiError) -> ApiError {
    match (api, error.status) {
        (Api::Messages, StatusCode::BAD_REQUEST) => {
            ApiError { kind: "invalid_request_error", ..error }
        }
        _ => error,
    }
}

pub(super) fn refusal(error: ApiError, api: Api) -> Response {
    (error.status, Json(in_words_of(api, error).body(api))).into_response()
}

pub(super) async fn generate(
    worker: &Arc<EngineDriver>,
    api: Api,
    headers: &HeaderMap,
    bytes: &[u8],
) -> Result<Response, ApiError> {
    let arrived = worker.clock.now();
    let settings = &worker.settings;
    if headers
        .get(CONTENT_TYPE)
        .is_some_and(|kind| !kind.as_bytes().starts_with(b"application/json"))
    {
        return Err(bad_request(
            "1 validation error: Unsupported Media Type: Only 'application/json' is allowed",
        ));
    }
    let body = Body::parse(bytes, settings)?;
    if settings.is_sglang() {
        body.check_rank(api, headers)?;
    }
    let prompts = body.prompts(api)?;
    let streamed = body.stream == Some(true);
    let reply = reply_to(&body, api, &prompts, headers, worker)?;
    if worker.intake() == Intake::Refusing {
        let message = "Generation is paused. Try again after it has been resumed.";
        return Err(ApiError::new(
            StatusCode::SERVICE_UNAVAILABLE,
            "ServiceUnavailableError",
            message,
        ));
    }
    match body.check_in_engine(api, &prompts) {
        Err(error) if streamed => {
            return Ok((EVENT_STREAM, failed_stream(&reply, error)).into_response());
        }
        checked => checked?,
    }
    let salt = body.cache_salt.clone().filter(|salt| !salt.is_empty());
    let named_in_header = headers.get(SESSION_ID).and_then(|name| name.to_str().ok());
    let names = [body.session_id.as_deref(), named_in_header];
    let session = names.into_iter().flatten().find(|name| !name.is_empty()).map(str::to_owned);
    let prompt = |token_ids: Vec<u32>| {
        let prefix = tokens::paged(
            &token_ids,
            salt.as_deref().unwrap_or_default(),
            settings.profile.page_tokens,
        );
        let prompt = Prompt { token_ids, salt: salt.clone(), session: session.clone(), prefix };
        std::iter::repeat_n(prompt, reply.heading.choices)
    };
    let outputs = reply.sequences.iter().map(|sequence| sequence.output.tokens);
    let priority = priority_of(&body, headers, settings);
    let mut generation = worker.submit(
        arrived,
        priority,
        prompts.into_iter().flat_map(prompt).zip(outputs).collect(),
    );
    if streamed {
        return Ok((EVENT_STREAM, stream_of(generation, reply)).into_response());
    }
    drop(body);
    Ok(Json(reply.whole(&generation.end().await.unwrap_or_default())).into_response())
}

/// On the scheduler's scale, where the lower goes first.
fn priority_of(body: &Body<'_>, headers: &HeaderMap, settings: &MockSettings) -> i32 {
    let in_body = body.priority.map(|priority| priority as i32);
    if settings.is_sglang() {
        return PriorityScale::SGLANG.read(in_body);
    }
    let in_header = headers.get(PRIORITY).and_then(|text| parse_priority(text.as_bytes()));
    in_header.or(in_body).unwrap_or(0)
}

fn reply_to(
    body: &Body<'_>,
    api: Api,
    prompts: &[Vec<u32>],
    headers: &HeaderMap,
    worker: &EngineDriver,
) -> Result<Reply, ApiError> {
    let choices = body.choices(api, prompts.len())?;
    let settings = &worker.settings;
    let sequence = |(index, prompt): (usize, &Vec<u32>)| {
        let output = body.output(api, prompt.len(), settings)?;
        Ok(Sequence {
            index,
            prompt_tokens: prompt.len() as u32,
            output,
            generated: Generated::default(),
            token_events: 0,
        })
    };
    let sequences = prompts.iter().flat_map(|prompt| std::iter::repeat_n(prompt, choices));
    let given_id = headers.get(REQUEST_ID).and_then(|id| id.to_str().ok());
    let heading = Heading {
        api,
        is_sglang: settings.is_sglang(),
        id: given_id.map_or_else(|| format!("{:016x}", rand::random::<u64>()), str::to_owned),
        model: settings.model.clone(),
        created: std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
        choices,
        wants_usage: body.wants_usage(),
        most_tokens_per_event: 1 + settings.profile.draft_tokens,
    };
    Ok(Reply { heading, sequences: sequences.enumerate().map(sequence).collect::<Result<_, _>>()? })
}

fn stream_of(generation: Generation, reply: Reply) -> HttpBody {
    let announcement = Some(reply.announcement()).filter(|events| !events.is_empty());
    let events = stream::unfold((generation, reply), async |(mut generation, mut reply)| {
        let now = generation.beyond(&reply.progress()).await?;
        if reply.has_ended() {
            return None;
        }
        Some((reply.events(&now), (generation, reply)))
    });
    HttpBody::from_stream(stream::iter(announcement).chain(events).map(Ok::<_, io::Error>))
}

/// On the Responses API, vLLM drops the connection after its announcement.
fn failed_stream(reply: &Reply, error: ApiError) -> HttpBody {
    let api = reply.heading.api;
    if api != Api::Responses {
        return in_words_of(api, error).events(api, &Progress::default()).into();
    }
    let dropping = async {
        // The announcement is written out only once the body has nothing ready.
        tokio::task::yield_now().await;
        Err(io::Error::other(error.message))
    };
    HttpBody::from_stream(stream::iter([Ok(reply.announcement())]).chain(stream::once(dropping)))
}
