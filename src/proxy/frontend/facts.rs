//! Reads what the picker needs from a request's headers and body.

use http::HeaderMap;
use http::header::CONTENT_TYPE;

use super::headers;
use crate::proxy::fleet::Fleet;
use crate::proxy::picker::RequestFacts;
use crate::proxy::request::Refusal;
use crate::wire::{Api, RequestView, ScanError, multipart_model};

pub(super) const SGLANG_GENERATE: &str = "/generate";

pub(crate) fn read_facts(
    (path, api): (&str, Api),
    headers: &HeaderMap,
    body: &[u8],
    fleet: &Fleet,
) -> Result<RequestFacts, Refusal> {
    let content_type = headers.get(CONTENT_TYPE).and_then(|kind| kind.to_str().ok());
    let view = match content_type {
        Some(kind) if kind.starts_with("multipart/") => {
            RequestView { model: multipart_model(kind, body), ..RequestView::default() }
        }
        _ => view_of_json(api, body, fleet)?,
    };
    Ok(RequestFacts {
        api,
        view,
        session: headers::session(headers),
        needs_sglang: path == SGLANG_GENERATE,
    })
}

fn view_of_json(api: Api, body: &[u8], fleet: &Fleet) -> Result<RequestView, Refusal> {
    let depth = fleet.settings.load().limits.json_depth;
    match RequestView::of(api, body, depth, |model| fleet.registry.catalog.load().keying(model)) {
        Ok(view) => Ok(view),
        // The worker knows best what is wrong with it.
        Err(ScanError::Malformed) => Ok(RequestView::default()),
        Err(ScanError::TooDeep) => Err(Refusal::TooDeep(depth)),
        Err(ScanError::TooManyValues) => Err(Refusal::TooManyValues),
    }
}
