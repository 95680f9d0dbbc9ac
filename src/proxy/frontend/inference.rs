//! A request that a worker is to answer, from its arrival to its response's headers.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::Request;
use axum::response::Response;
use http::HeaderValue;
use http::request::Parts;
use http_body::Body as _;

use super::facts::read_facts;
use super::forward::forward;
use super::inbound::Inbound;
use super::limiter::Accepted;
use super::route::Route;
use super::sglang::ForSglang;
use super::state::Frontend;
use super::{errors, headers, keep_alive, upload, waiting};
use crate::proxy::picker::RequestFacts;
use crate::proxy::request::{OpenRecord, Refusal};
use crate::proxy::settings::Settings;
use crate::wire::header::{PRIORITY, REQUEST_ID, UNRECORDED};
use crate::wire::{Api, PriorityScale};

/// A body up to this size usually comes in the same read as its head.
const SHARES_ITS_HEADS_BUFFER: u64 = 4 << 10;

pub(super) async fn inference(frontend: Arc<Frontend>, route: Route, request: Request) -> Response {
    let (head, mut body) = request.into_parts();
    let api = route.api.unwrap_or(Api::Other);
    let (mut record, id) = frontend.open_record(route.path.clone(), api, &head.headers);
    let settings = frontend.fleet.settings.load_full();
    let receiving = receive(&frontend, &settings, route, head, &mut body, (&mut record, &id));
    let mut response = match receiving.await {
        Ok((inbound, accepted, facts)) => {
            if !inbound.head.headers.contains_key(UNRECORDED) {
                record.offer_body(&inbound.body);
            }
            let status_due = facts.status_due;
            let mut request = frontend.picker.arrive(facts, record, settings);
            if inbound.is_kept_alive {
                let due = frontend.fleet.clock.instant(status_due);
                let wait = waiting::Wait::of(&mut request, due, inbound.filler);
                wait.respond(Box::pin(forward(frontend, inbound, accepted, request))).await
            } else {
                Box::pin(forward(frontend, inbound, accepted, request)).await.into_response()
            }
        }
        Err(refusal) => {
            if !matches!(refusal, Refusal::SlowUpload(_)) {
                upload::discard(body);
            }
            errors::refuse(record, refusal)
        }
    };
    response.headers_mut().insert(REQUEST_ID, id);
    response
}

async fn receive(
    frontend: &Frontend,
    settings: &Settings,
    route: Route,
    mut head: Parts,
    body: &mut Body,
    (record, id): (&mut OpenRecord, &HeaderValue),
) -> Result<(Inbound, Accepted, RequestFacts), Refusal> {
    let tenant = headers::tenant(&head.method, &head.headers, &settings.keys)?;
    record.tenant = tenant.as_ref().map(|tenant| tenant.name.clone());
    let fleet = &frontend.fleet;
    let accepted = frontend.limiter.accept()?;
    // It is refused now, by what its headers say, if it would be once its body had been read.
    let class = headers::class(&head.headers, None, PriorityScale::default(), tenant.as_deref());
    fleet.dispatcher.with(|dispatcher, _| dispatcher.check_queue(class))?;
    if body.size_hint().upper().is_none_or(|bytes| bytes > SHARES_ITS_HEADS_BUFFER) {
        headers::detach_head(&mut head);
    }
    let mut buffered = frontend.limiter.buffer();
    let body = upload::read(body, &settings.limits, &mut buffered).await?;
    let mut facts = read_facts(&route, tenant, &head.headers, &body, fleet)?;
    record.api = facts.api;
    if facts.view.model.as_ref().is_some_and(|name| !fleet.registry.catalog.load().may_serve(name))
    {
        Box::pin(fleet.relisting.ask()).await;
    }
    facts.view.previous_response = facts.view.previous_response.or(route.stored_response);
    headers::prepare_for_workers(&mut head.headers, &settings.keys, id.clone());
    facts.key = headers::passed_on_key(&head.headers, &settings.keys);
    if facts.tenant.is_some() {
        // The engine would otherwise schedule by what the client asked for.
        head.headers.insert(PRIORITY, facts.class.priority.into());
    }
    let is_kept_alive = facts.view.stream && facts.api.generates() && route.is_known;
    if is_kept_alive {
        facts.status_due = record.arrived + settings.dispatch.timeouts.to_send_headers();
    }
    let has_priority = facts.view.priority.is_some() || head.headers.contains_key(PRIORITY);
    let for_sglang = ForSglang {
        api: facts.api,
        is_own_route: facts.needs_sglang,
        priority: has_priority.then_some(facts.class.priority),
        priority_in_body: facts.view.priority,
        is_capped: facts.tenant.is_some(),
    };
    let inbound = Inbound {
        filler: keep_alive::filler(facts.api, &head.headers),
        head,
        body,
        is_kept_alive,
        is_known_route: route.is_known,
        for_sglang,
        _buffered: buffered,
    };
    Ok((inbound, accepted, facts))
}
