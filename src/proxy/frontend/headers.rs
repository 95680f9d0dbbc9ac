//! What the proxy reads in headers, and which of them it passes on.

use std::sync::Arc;
use std::time::Duration;

use http::header::{self, AUTHORIZATION, CONNECTION, RETRY_AFTER};
use http::{HeaderMap, HeaderName, HeaderValue, Method};
use opentelemetry::Context;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{SpanContext, TraceContextExt};
use opentelemetry_http::HeaderInjector;
use opentelemetry_sdk::propagation::TraceContextPropagator;

use super::browser;
use crate::dispatch::ClientKey;
use crate::prefix::hash_bytes;
use crate::proxy::request::Refusal;
use crate::proxy::settings::{Keys, Tenant};
use crate::routing::{Class, SessionId};
use crate::transport::Secret;
use crate::wire::header::{PRIORITY, REQUEST_ID, SESSION_ID};
use crate::wire::{PriorityScale, parse_priority};

/// Claude Code's sub-agents send it beside their parent's session.
const AGENT_ID: HeaderName = HeaderName::from_static("x-claude-code-agent-id");
const API_KEY: HeaderName = HeaderName::from_static("x-api-key");
pub(super) const DATA_PARALLEL_RANK: HeaderName = HeaderName::from_static("x-data-parallel-rank");
const MAX_REQUEST_ID_BYTES: usize = 256;

static HOP_BY_HOP: [HeaderName; 9] = [
    CONNECTION,
    HeaderName::from_static("keep-alive"),
    HeaderName::from_static("proxy-connection"),
    header::PROXY_AUTHENTICATE,
    header::PROXY_AUTHORIZATION,
    header::TE,
    header::TRAILER,
    header::TRANSFER_ENCODING,
    header::UPGRADE,
];

/// Ours and vLLM's, then those of agent clients and of other routers.
static SESSION_HEADERS: [HeaderName; 11] = [
    SESSION_ID,
    HeaderName::from_static("x-claude-code-session-id"),
    HeaderName::from_static("thread-id"),
    HeaderName::from_static("session-id"),
    HeaderName::from_static("session_id"),
    HeaderName::from_static("x-session-affinity"),
    HeaderName::from_static("x-dynamo-session-id"),
    HeaderName::from_static("x-smg-routing-key"),
    HeaderName::from_static("x-routing-key"),
    HeaderName::from_static("x-litellm-session-id"),
    HeaderName::from_static("x-user-id"),
];

/// Where a sub-agent with a session of its own names its parent's. Codex has the root's in the last.
static PARENT_SESSION_HEADERS: [HeaderName; 4] = [
    HeaderName::from_static("x-parent-session-id"),
    HeaderName::from_static("x-dynamo-parent-session-id"),
    HeaderName::from_static("x-codex-parent-thread-id"),
    HeaderName::from_static("session-id"),
];

pub(super) fn drop_hop_by_hop(headers: &mut HeaderMap) {
    if !headers.keys().any(|name| HOP_BY_HOP.contains(name)) {
        return;
    }
    let listed = headers
        .get_all(CONNECTION)
        .iter()
        .filter_map(|value| value.to_str().ok())
        .flat_map(|value| value.split(','));
    let listed: Vec<HeaderName> = listed.filter_map(|name| name.trim().parse().ok()).collect();
    for name in listed.iter().chain(&HOP_BY_HOP) {
        headers.remove(name);
    }
}

/// Copies headers out of the read buffer that they were parsed in, so that a request that
/// waits doesn't keep that buffer as well as the one that replaced it.
pub(super) fn detach_head(head: &mut http::request::Parts) {
    for value in head.headers.values_mut() {
        if let Ok(copy) = HeaderValue::from_bytes(value.as_bytes()) {
            *value = copy;
        }
    }
    if let Ok(copy) = head.uri.to_string().parse() {
        head.uri = copy;
    }
}

/// Turns a client's headers into those that workers get.
pub(super) fn prepare_for_workers(headers: &mut HeaderMap, keys: &Keys, request_id: HeaderValue) {
    drop_hop_by_hop(headers);
    for name in [header::HOST, header::EXPECT, header::CONTENT_LENGTH] {
        headers.remove(name);
    }
    // With no keys of our own, the client's is meant for the worker.
    if !keys.clients.is_empty() || keys.worker.is_some() {
        headers.remove(AUTHORIZATION);
        headers.remove(API_KEY);
        headers.extend(keys.worker.as_ref().map(|key| (AUTHORIZATION, key.bearer())));
    }
    // We must be able to read the reply. With no such header, any coding would be allowed.
    headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
    headers.insert(REQUEST_ID, request_id);
}

/// Makes the worker's span a child of ours, in place of the client's.
pub(super) fn continue_trace(headers: &mut HeaderMap, span: SpanContext) {
    let context = Context::new().with_remote_span_context(span);
    TraceContextPropagator::new().inject_context(&context, &mut HeaderInjector(headers));
}

/// The client's own key, if the headers that were prepared for workers have one.
pub(super) fn passed_on_key(headers: &HeaderMap, keys: &Keys) -> Option<ClientKey> {
    let key = headers.get(AUTHORIZATION).or_else(|| headers.get(API_KEY))?;
    keys.worker.is_none().then(|| ClientKey(hash_bytes(0, key.as_bytes())))
}

/// True if no key is asked for, or the request has one of them.
pub(crate) fn is_authorized(headers: &HeaderMap, keys: &[Secret]) -> bool {
    let bearer = |value: &HeaderValue| {
        value.as_bytes().get(..7).is_some_and(|scheme| scheme.eq_ignore_ascii_case(b"Bearer "))
    };
    let token = headers
        .get(AUTHORIZATION)
        .filter(|value| bearer(value))
        .map(|value| &value.as_bytes()[7..]);
    let offered = [token, headers.get(API_KEY).map(HeaderValue::as_bytes)].into_iter().flatten();
    let matches =
        offered.flat_map(|offered| keys.iter().map(|key| key.matches(offered.trim_ascii())));
    keys.is_empty() || matches.fold(subtle::Choice::from(0), |any, matched| any | matched).into()
}

/// Checks that the client may use the workers, and says whose request it is if tenants are named.
pub(super) fn tenant(
    method: &Method,
    headers: &HeaderMap,
    keys: &Keys,
) -> Result<Option<Arc<Tenant>>, Refusal> {
    if !is_authorized(headers, &keys.clients) {
        return Err(Refusal::Unauthorized);
    }
    if keys.clients.is_empty() && keys.worker.is_some() && browser::is_web_page(method, headers) {
        return Err(Refusal::WebPage);
    }
    let has_the_key =
        |tenant: &&Arc<Tenant>| !tenant.keys.is_empty() && is_authorized(headers, &tenant.keys);
    let owner = keys.tenants.iter().find(has_the_key);
    let claimed = owner.filter(|owner| owner.is_default()).and_then(|_| claimed(headers, keys));
    Ok(claimed.or(owner).cloned())
}

/// A gateway may add its header beside one that its own client sent, so of several none counts.
fn claimed<'a>(headers: &HeaderMap, keys: &'a Keys) -> Option<&'a Arc<Tenant>> {
    let mut names = headers.get_all(keys.tenant_header.as_ref()?).iter();
    let name = names.next().filter(|_| names.next().is_none())?;
    keys.tenants.iter().find(|tenant| tenant.name.as_bytes() == name.as_bytes())
}

/// As in vLLM, the header's priority comes before the body's. Only the body's is on the workers' scale.
pub(super) fn class(
    headers: &HeaderMap,
    in_body: Option<i32>,
    scale: PriorityScale,
    tenant: Option<&Tenant>,
) -> Class {
    let in_header = headers.get(PRIORITY).and_then(|text| parse_priority(text.as_bytes()));
    let asked = in_header.or(in_body.map(|_| scale.read(in_body)));
    let unnamed = Class { priority: asked.unwrap_or(scale.read(None)), ..Class::default() };
    tenant.map_or(unnamed, |tenant| tenant.class(asked))
}

pub(super) fn wants_a_websocket(headers: &HeaderMap) -> bool {
    headers.get(header::UPGRADE).is_some_and(|to| to.as_bytes().eq_ignore_ascii_case(b"websocket"))
}

/// The request's session and, if that is a sub-agent's, its parent's and that one's parent's.
pub(super) fn session(headers: &HeaderMap) -> (Option<SessionId>, Vec<SessionId>) {
    // Comparing a request's few names with these costs less than hashing each of these.
    let first_of = |wanted: &[HeaderName]| {
        let given = headers.iter().filter(|(_, value)| !value.is_empty());
        let ranked = given
            .filter_map(|(name, value)| Some((wanted.iter().position(|it| it == name)?, value)));
        ranked.min_by_key(|&(rank, _)| rank).map(|(_, value)| SessionId::named(value.as_bytes()))
    };
    let named = first_of(&SESSION_HEADERS);
    let parent = first_of(&PARENT_SESSION_HEADERS).filter(|&it| Some(it) != named);
    match named.and_then(|named| Some((named, headers.get(AGENT_ID)?))) {
        Some((named, agent)) => {
            let own = SessionId(hash_bytes(named.0, agent.as_bytes()));
            (Some(own), [named].into_iter().chain(parent).collect())
        }
        None => (named, parent.into_iter().collect()),
    }
}

/// The client's id for its request, or a new one.
pub(super) fn request_id(headers: &HeaderMap, also_in: &[HeaderName]) -> HeaderValue {
    let usable = |name| {
        let id = headers.get(name).filter(|id| (1..=MAX_REQUEST_ID_BYTES).contains(&id.len()))?;
        // A clone would keep the connection's whole read buffer alive.
        HeaderValue::from_str(id.to_str().ok()?).ok()
    };
    also_in.iter().chain([&REQUEST_ID]).find_map(usable).unwrap_or_else(|| {
        HeaderValue::try_from(format!("{:032x}", rand::random::<u128>()))
            .unwrap_or_else(|_| 0.into())
    })
}

pub(super) fn is_event_stream(headers: &HeaderMap) -> bool {
    let kind = headers.get(header::CONTENT_TYPE);
    kind.is_some_and(|kind| kind.as_bytes().starts_with(b"text/event-stream"))
}

/// Whether the body is one JSON document, or doesn't say what it is.
pub(super) fn may_be_json(headers: &HeaderMap) -> bool {
    headers.get(header::CONTENT_TYPE).is_none_or(|kind| {
        let mut parts = kind.as_bytes().split(|&byte| byte == b';');
        parts.next().is_some_and(|kind| kind.trim_ascii().eq_ignore_ascii_case(b"application/json"))
    })
}

/// Seconds, or a date.
pub(super) fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get(RETRY_AFTER)?.to_str().ok()?.trim();
    let until_date =
        || httpdate::parse_http_date(text).ok()?.duration_since(std::time::SystemTime::now()).ok();
    text.parse()
        .ok()
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
        .or_else(until_date)
}
