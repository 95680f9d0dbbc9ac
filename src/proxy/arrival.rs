//! Turns a request's headers and body into what the router is told of it.

use std::sync::Arc;

use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue};

use super::refusal::Refusal;
use super::{Proxy, Settings, headers};
use crate::prefix::{PrefixBuilder, hash_bytes};
use crate::routing::{Allowed, Arrival, SessionId};
use crate::wire::{Api, RequestView, ScanError, multipart_model};

const MAX_MODEL_CHARS_IN_MESSAGE: usize = 200;

impl Proxy {
    pub(super) fn view(
        &self,
        api: Api,
        headers: &HeaderMap,
        body: &[u8],
        settings: &Settings,
    ) -> Result<RequestView, Refusal> {
        let content_type = headers
            .get(CONTENT_TYPE)
            .map(HeaderValue::to_str)
            .and_then(Result::ok)
            .unwrap_or_default();
        if content_type.starts_with("multipart/") {
            return Ok(RequestView {
                model: multipart_model(content_type, body),
                ..RequestView::default()
            });
        }
        let depth = settings.limits.json_depth;
        let builder_for = |model: Option<&str>| {
            PrefixBuilder::new(self.registry.catalog.load().bytes_per_token(model))
        };
        match RequestView::of(api, body, depth, builder_for) {
            Ok(view) => Ok(view),
            // The worker knows best what is wrong with it.
            Err(ScanError::Malformed) => Ok(RequestView::default()),
            Err(ScanError::TooDeep) => Err(Refusal::TooDeep(depth)),
            Err(ScanError::TooManyValues) => Err(Refusal::TooManyValues),
        }
    }

    /// Takes the view's prefix.
    pub(super) fn arrival(
        &self,
        api: Api,
        view: &mut RequestView,
        headers: &HeaderMap,
    ) -> Result<Arrival, Refusal> {
        let unknown = |_| {
            Refusal::UnknownModel(
                view.model
                    .iter()
                    .flat_map(|m| m.chars())
                    .take(MAX_MODEL_CHARS_IN_MESSAGE)
                    .collect(),
            )
        };
        let mut only =
            self.registry.catalog.load().serving(view.model.as_deref()).map_err(unknown)?;
        let named = headers::session(headers)
            .or_else(|| view.session.as_ref().map(|name| SessionId::named(name.as_bytes())));
        // A client's calls to another model share no cache with these, and may need other workers.
        let model = view.model.as_deref().unwrap_or_default();
        let mut session = named.map(|named| SessionId(hash_bytes(named.0, model.as_bytes())));
        let stored = view.previous_response.as_ref().and_then(|id| self.responses.find(id));
        if let Some(stored) = stored.filter(|stored| self.registry.get(stored.worker).is_some()) {
            only = Some(Arc::new([stored.worker].into_iter().collect()));
            session = session.or(Some(stored.session));
        }
        let arrival =
            Arrival::new(self.dispatcher.new_request(), Arc::new(std::mem::take(&mut view.prefix)));
        Ok(Arrival {
            session,
            streamed: view.stream,
            // A batch of inputs looks like one long prompt, and has no decodes to be spaced out for.
            may_be_held: api.generates(),
            allowed: Allowed { only, except: Vec::new() },
            ..arrival
        })
    }
}
