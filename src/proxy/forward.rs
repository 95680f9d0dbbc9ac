//! Takes a request to workers until one answers or no retry is left, and settles who was to blame.

use std::sync::Arc;
use std::time::Duration;

use axum::response::Response;
use bytes::Bytes;
use http::StatusCode;
use tower::retry::budget::Budget;

use super::admission::Place;
use super::attempt::{Failure, attempt};
use super::exchange::Exchange;
use super::refusal::Refusal;
use super::registry::Worker;
use super::routes::Lane;
use super::{Proxy, Settings, headers};
use crate::routing::{Arrival, Dispatch, Outcome};
use crate::transport::SendError;
use crate::wire::Api;
use crate::wire::header::REQUEST_ID;

/// Workers that couldn't be reached got no work, so this many of them don't count as retries.
const FREE_CONNECT_FAILURES: u32 = 8;

/// A client's request, ready to go to any worker.
pub(super) struct Inbound<'a> {
    pub api: Api,
    pub head: &'a http::request::Parts,
    pub body: Bytes,
    pub arrival: Arrival,
    pub model: Option<String>,
    pub text_bytes: Option<usize>,
    pub arrived: Duration,
}

impl Inbound<'_> {
    /// The chosen worker, unless it has gone, or joined since the request came and lacks its model.
    fn worker_for(&self, dispatch: &Dispatch, proxy: &Proxy) -> Option<Arc<Worker>> {
        let is_at_once = dispatch.held_for.is_zero() && self.arrival.allowed.except.is_empty();
        let may_serve =
            || proxy.registry.catalog.load().may_serve(dispatch.worker, self.model.as_deref());
        proxy.registry.get(dispatch.worker).filter(|_| is_at_once || may_serve())
    }

    /// Makes it a new attempt, for any worker but this one.
    fn turn_from(&mut self, dispatch: &Dispatch, proxy: &Proxy) {
        self.arrival.allowed.except.push(dispatch.worker);
        self.arrival.held_before = dispatch.held_for;
        self.arrival.request = proxy.dispatcher.new_request();
    }
}

/// What a request's failed attempts have been.
#[derive(Default)]
struct History {
    retries: u32,
    connect_failures: u32,
    /// Workers that failed it, which is their fault only if another then serves it.
    suspects: Vec<Arc<Worker>>,
    timed_out: bool,
}

pub(super) async fn forward(
    lane: &Lane,
    settings: &Arc<Settings>,
    mut inbound: Inbound<'_>,
    place: Place,
) -> Result<Response, Refusal> {
    let proxy = &lane.proxy;
    proxy.retry_budget.deposit();
    let mut history = History::default();
    let mut last_failure = None;
    while let Some(mut ticket) = proxy.dispatcher.route(inbound.arrival.clone()).await {
        let Some(worker) = inbound.worker_for(&ticket.dispatch, proxy) else {
            ticket.end(Outcome::Failed, Default::default());
            inbound.turn_from(&ticket.dispatch, proxy);
            continue;
        };
        if last_failure.is_some() {
            proxy.metrics.retries.increment(1);
        }
        let dispatch = ticket.dispatch;
        let exchange =
            Exchange::new(proxy.clone(), settings.clone(), worker.clone(), ticket, &inbound);
        match attempt(&lane.client, settings, &inbound, exchange).await {
            Ok(reply) => {
                for suspect in history.suspects.iter().filter(|_| reply.is_success()) {
                    proxy.registry.update_health(suspect, |health, now| {
                        health.strike(now, &settings.failover)
                    });
                }
                return Ok(reply.into_response(place));
            }
            Err(failure) => {
                tracing::warn!(request_id = headers::shown(&inbound.head.headers[REQUEST_ID]), worker = %worker.spec, "attempt failed: {failure}");
                inbound.turn_from(&dispatch, proxy);
                history.assign_blame(proxy, settings, worker, &failure);
                let retry = history.may_retry(proxy, settings, &failure);
                // What a worker said tells the client more than that another was not there.
                if last_failure.is_none() || !failure.is_unreachable() {
                    last_failure = Some(failure);
                }
                if !retry {
                    break;
                }
                inbound.arrival.allowed.except.extend(proxy.registry.resting());
            }
        }
    }
    let failure = last_failure.ok_or(Refusal::NoWorker)?;
    proxy.metrics.failures.increment(1);
    Ok(failure.into_response(inbound.api, place))
}

impl History {
    fn assign_blame(
        &mut self,
        proxy: &Proxy,
        settings: &Settings,
        worker: Arc<Worker>,
        failure: &Failure,
    ) {
        let Settings { failover, probes, .. } = settings;
        let registry = &proxy.registry;
        match failure {
            Failure::Send(_, SendError::OutOfFiles) => {}
            Failure::Send(_, error @ (SendError::Refused | SendError::Connect(_))) => {
                if matches!(error, SendError::Refused) {
                    registry.suspect_restart(&worker);
                }
                if probes.interval.is_some() {
                    worker.state.lock().trouble = Some(error.to_string());
                    registry.update_health(&worker, |health, now| health.unreachable(now, probes));
                }
            }
            Failure::Reply(reply) if let Some(rest) = headers::retry_after(reply.headers()) => {
                if failover.heed_retry_after {
                    registry.update_health(&worker, |health, now| health.rest(now, rest));
                }
            }
            Failure::Reply(reply) if reply.status() == StatusCode::TOO_MANY_REQUESTS => {}
            // Waiting for a second opinion would leave a hung worker in for another whole timeout.
            Failure::Timeout(..) if !std::mem::replace(&mut self.timed_out, true) => {
                registry.update_health(&worker, |health, now| health.strike(now, failover));
            }
            // With no retries there never is a second opinion.
            _ if failover.retries == 0 => {
                registry.update_health(&worker, |health, now| health.strike(now, failover))
            }
            _ => self.suspects.push(worker),
        }
    }

    fn may_retry(&mut self, proxy: &Proxy, settings: &Settings, failure: &Failure) -> bool {
        let limit = settings.failover.retries;
        if failure.is_unreachable() && self.connect_failures < FREE_CONNECT_FAILURES {
            self.connect_failures += 1;
            return limit > 0;
        }
        self.retries += 1;
        // Workers that answer with errors are alive and in trouble, and retries could swamp them.
        // The requests of one that died or hung are only moved, so they don't draw on the budget.
        self.retries <= limit
            && (!matches!(failure, Failure::Reply(_)) || proxy.retry_budget.withdraw())
    }
}
