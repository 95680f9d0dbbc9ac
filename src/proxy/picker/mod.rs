//! Chooses a worker for each attempt at a request, and decides how many attempts it gets.
//!
//! It knows nothing of HTTP. Whatever carries the request gives it [`RequestFacts`], takes a
//! [`Lease`], and reports through that what the worker does. After a failure it turns the lease back
//! into a [`PendingRequest`], and asks again.

mod facts;
mod lease;
mod pending;
mod plausible;
mod retries;
mod silence;

use std::sync::Arc;
use std::time::Instant;

use metrics::Histogram;

pub(crate) use self::facts::{RequestFacts, arrival_of, finish_session};
pub(crate) use self::lease::Lease;
pub(crate) use self::pending::PendingRequest;
use self::retries::Retries;
use crate::proxy::fleet::{BookingGuard, Fleet, Health, Routed, Worker};
use crate::proxy::series::{Family, Series};
use crate::routing::{Dispatch, Outcome, Usage};

const DECISION_SECONDS: Family =
    ("warmlane_decision_seconds", "Time taken to choose and book a worker.");

pub(crate) struct Picker {
    fleet: Arc<Fleet>,
    retries: Retries,
    decision_seconds: Histogram,
}

impl Picker {
    pub fn new(fleet: Arc<Fleet>, series: &Series) -> Self {
        let decision_seconds = series.histogram(DECISION_SECONDS, &[]);
        Self { fleet, retries: Retries::new(), decision_seconds }
    }

    /// Books a worker, waiting for as long as the policy holds the request. The request comes back
    /// if it has no worker left to go to, or no retry.
    pub async fn pick(&self, mut request: PendingRequest) -> Result<Lease, PendingRequest> {
        if !self.retries.allow(&request.record.attempts, &request.settings.failover) {
            return Err(request);
        }
        if let Some(failed) = request.record.attempts.last().map(|attempt| attempt.dispatch) {
            request.exclude(failed);
            // They would otherwise be a last resort, and have asked to be left alone.
            let resting = self.fleet.registry.whose_health(Health::wants_no_requests);
            request.arrival.allowed.except.extend(resting);
        }
        while let Some(mut booking) = self.book(&mut request).await {
            if let Some(worker) = self.worker_for(&request, &booking.dispatch) {
                return Ok(Lease::new(request, worker, booking));
            }
            booking.end(Outcome::Failed, Usage::default());
            request.exclude(booking.dispatch);
        }
        Err(request)
    }

    async fn book(&self, request: &mut PendingRequest) -> Option<BookingGuard> {
        let started = Instant::now();
        let routed = self.fleet.router.route(request.arrival.clone());
        self.decision_seconds.record(started.elapsed());
        match routed {
            Routed::Booked(booking) => Some(booking),
            Routed::Held(hold) => request.wait_out(hold).await,
            Routed::NoWorker => None,
        }
    }

    /// The chosen worker, unless it has gone, or joined since the request came and lacks its model.
    fn worker_for(&self, request: &PendingRequest, dispatch: &Dispatch) -> Option<Arc<Worker>> {
        let (record, registry) = (&request.record, &self.fleet.registry);
        let has_waited = record.queued.is_some() || !record.holds.is_empty();
        let is_at_once = !has_waited && request.arrival.allowed.except.is_empty();
        let may_serve = || {
            let listed =
                registry.catalog.load().may_serve(dispatch.worker, record.model.as_deref());
            listed.unwrap_or(request.settings.forwards_unknown_models)
        };
        if is_at_once || may_serve() { registry.get(dispatch.worker) } else { None }
    }
}
