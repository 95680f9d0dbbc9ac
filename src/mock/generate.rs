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
use super::transfer::{self, Claim, Offer, Parameters};
use super::worker::{EngineDriver, Generated, Generation, Handling, Intake};
use crate::engine::KvTransfer;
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
    let parameters =
        if settings.is_sglang() { Parameters::default() } else { Parameters::of(bytes) };
    let pulls = parameters.do_remote_prefill == Some(true);
    let offers = parameters.do_remote_decode == Some(true) && !pulls;
    // Any refusal from here on drops the claim, which frees the blocks.
    let claim = if pulls { Claim::open(worker, &parameters).await } else { None };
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
            return Ok(
                (EVENT_STREAM, joined(reply.announcement(), ending_in(api, error))).into_response()
            );
        }
        checked => checked?,
    }
    if pulls && claim.is_none() {
        let events = || joined(reply.announcement(), failed_transfer(&reply));
        return streamed
            .then(|| (EVENT_STREAM, events()).into_response())
            .ok_or_else(transfer::failure);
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
    let sequences = Vec::from_iter(prompts.into_iter().flat_map(prompt).zip(outputs));
    let prefix = &sequences[0].0.prefix;
    let handling = Handling {
        priority,
        transfer: offers.then_some(KvTransfer::Offer).or(pulls.then_some(KvTransfer::Pull)),
        remote_hit: parameters.remote_prefill_cached_tokens.filter(|_| pulls),
        spoils: claim.as_ref().is_some_and(|claim| sequences.len() > 1 || !claim.is_for(prefix)),
    };
    let offer = offers.then(|| Offer { worker: worker.clone(), prefix: prefix.clone() });
    let mut generation = worker.submit(arrived, handling, sequences);
    if streamed {
        return Ok((EVENT_STREAM, stream_of(generation, reply, claim, offer)).into_response());
    }
    drop(body);
    if let Some(claim) = claim
        && !claim.pull_for(&mut generation).await
    {
        return Err(transfer::failure());
    }
    let ended = generation.end().await.unwrap_or_default();
    let mut whole = reply.whole(&ended);
    if let Some((offer, first)) = offer.zip(ended.first().filter(|first| !first.is_aborted)) {
        whole["kv_transfer_params"] = offer.make(generation, first.cached_tokens);
    }
    Ok(Json(whole).into_response())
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

/// A stream that `offer`s its blocks pins them, but has nowhere to give their parameters.
fn stream_of(
    mut generation: Generation,
    reply: Reply,
    claim: Option<Claim>,
    offer: Option<Offer>,
) -> HttpBody {
    let announcement = reply.announcement();
    let rest = async {
        if let Some(claim) = claim
            && !claim.pull_for(&mut generation).await
        {
            return failed_transfer(&reply);
        }
        let state = Some((generation, reply, offer));
        let events = stream::unfold(state, async |state| {
            let (mut generation, mut reply, offer) = state?;
            let now = generation.beyond(&reply.progress()).await?;
            let events = Ok::<_, io::Error>(reply.events(&now));
            if !reply.has_ended() {
                return Some((events, Some((generation, reply, offer))));
            }
            drop(offer.map(|offer| offer.make(generation, 0)));
            Some((events, None))
        });
        HttpBody::from_stream(events)
    };
    joined(
        announcement,
        HttpBody::from_stream(stream::once(rest).flat_map(HttpBody::into_data_stream)),
    )
}

fn joined(start: String, rest: HttpBody) -> HttpBody {
    let start = (!start.is_empty()).then(|| Ok(start.into()));
    HttpBody::from_stream(stream::iter(start).chain(rest.into_data_stream()))
}

fn failed_transfer(reply: &Reply) -> HttpBody {
    let api = reply.heading.api;
    let opening = if api == Api::Responses { String::new() } else { reply.opening() };
    joined(opening, ending_in(api, transfer::failure()))
}

/// On the Responses API, vLLM drops the connection.
fn ending_in(api: Api, error: ApiError) -> HttpBody {
    if api != Api::Responses {
        return in_words_of(api, error).events(api, &Progress::default()).into();
    }
    let dropping = async {
        // What came before is written out only once the body has nothing ready.
        tokio::task::yield_now().await;
        Err::<String, _>(io::Error::other(error.message))
    };
    HttpBody::from_stream(stream::once(dropping))
}
