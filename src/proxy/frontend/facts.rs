//! Reads what the picker needs from a request's headers and body.

use std::sync::Arc;
use std::time::Duration;

use http::HeaderMap;
use http::header::CONTENT_TYPE;

use super::headers;
use super::route::{Route, SGLANG_GENERATE};
use crate::dispatch::RouteId;
use crate::prefix::hash_bytes;
use crate::proxy::fleet::Fleet;
use crate::proxy::picker::RequestFacts;
use crate::proxy::request::Refusal;
use crate::proxy::settings::Tenant;
use crate::wire::{Api, RequestView, ScanError, multipart_model};

const DIGESTED_BYTES: usize = 256;

pub(crate) fn read_facts(
    route: &Route,
    tenant: Option<Arc<Tenant>>,
    headers: &HeaderMap,
    body: &[u8],
    fleet: &Fleet,
) -> Result<RequestFacts, Refusal> {
    let by_body = || Api::of_body(body, fleet.settings.load().limits.json_depth);
    let api = route.api.unwrap_or_else(by_body);
    let content_type = headers.get(CONTENT_TYPE).and_then(|kind| kind.to_str().ok());
    let view = match content_type {
        Some(kind)
            if kind.starts_with("multipart/") && !body.trim_ascii_start().starts_with(b"{") =>
        {
            RequestView { model: multipart_model(kind, body), ..RequestView::default() }
        }
        _ => view_of_json(api, body, fleet)?,
    };
    if view.has_transfer_params && !fleet.settings.load().allows_transfer_params {
        return Err(Refusal::TransferParams);
    }
    let is_one_prompt = view.sequences() == 1 && view.prefix.tokens() > 0;
    let is_plain = !view.is_indivisible && !view.has_transfer_params;
    let needs_sglang = route.path == SGLANG_GENERATE;
    let scale = fleet.registry.catalog.load().priority_scale(view.model.as_deref(), needs_sglang);
    let (session, ancestors) = headers::session(headers);
    Ok(RequestFacts {
        may_split: route.can_be_split && is_one_prompt && is_plain,
        api,
        class: headers::class(headers, view.priority, scale, tenant.as_deref()),
        view,
        session,
        ancestors,
        tenant,
        needs_sglang,
        route: RouteId(hash_bytes(0, route.path.as_bytes())),
        key: None,
        body_digest: digest(body),
        status_due: Duration::MAX,
    })
}

/// Its length and a little of its middle are enough to know a body that is sent again. They also
/// leave out a multipart upload's boundary, which differs each time.
fn digest(body: &[u8]) -> Option<u64> {
    let middle = body[body.len() / 2..].chunks(DIGESTED_BYTES).next()?;
    Some(hash_bytes(body.len() as u64, middle))
}

/// Python reads JSON in UTF-16 and UTF-32 too, and a worker would then act on what we haven't seen.
fn is_wide_json(body: &[u8]) -> bool {
    let is_padding = |byte: &&u8| matches!(byte, 0 | 0xfe | 0xff) || byte.is_ascii_whitespace();
    body.iter().take(4).any(|&byte| byte == 0)
        && body.iter().find(|byte| !is_padding(byte)) == Some(&b'{')
}

fn view_of_json(api: Api, body: &[u8], fleet: &Fleet) -> Result<RequestView, Refusal> {
    let depth = fleet.settings.load().limits.json_depth;
    match RequestView::of(api, body, depth, |model| fleet.registry.catalog.load().keying(model)) {
        Ok(view) => Ok(view),
        Err(ScanError::Malformed) if is_wide_json(body) => Err(Refusal::NotUtf8),
        // The worker knows best what is wrong with it.
        Err(ScanError::Malformed) => Ok(RequestView::default()),
        Err(ScanError::TooDeep) => Err(Refusal::TooDeep(depth)),
        Err(ScanError::TooManyValues) => Err(Refusal::TooManyValues),
    }
}
