//! Carries a request through the dispatcher, and keeps its record.
//!
//! It knows nothing of HTTP. Whatever carries the request gives it [`RequestFacts`], takes a
//! [`Lease`], and reports through that what the worker does. After a failure it turns the lease back
//! into a [`PendingRequest`], and asks again.

mod facts;
mod lease;
mod pending;
mod plausible;
mod silence;

use std::sync::Arc;
use std::time::Instant;

use metrics::Histogram;

pub(crate) use self::facts::{RequestFacts, arrival_of, finish_session};
pub(crate) use self::lease::{Lease, as_told};
pub(crate) use self::pending::PendingRequest;
use crate::dispatch::{Answer, AttemptEnd, AttemptError, Denial, Next};
use crate::proxy::fleet::{Fleet, Ticket};
use crate::proxy::request::OpenRecord;
use crate::proxy::series::{Family, Series};
use crate::proxy::settings::Settings;
use crate::routing::Usage;

const DECISION_SECONDS: Family =
    ("warmlane_decision_seconds", "Time taken to choose and book a worker.");

pub(crate) struct Picker {
    fleet: Arc<Fleet>,
    decision_seconds: Histogram,
}

impl Picker {
    pub fn new(fleet: Arc<Fleet>, series: &Series) -> Self {
        Self { fleet, decision_seconds: series.histogram(DECISION_SECONDS, &[]) }
    }

    /// Tells the dispatcher of a request.
    pub fn arrive(
        &self,
        mut facts: RequestFacts,
        mut record: OpenRecord,
        settings: Arc<Settings>,
    ) -> PendingRequest {
        let fleet = self.fleet.clone();
        let arrival = arrival_of(&mut facts, &fleet);
        facts::note_sub_agent(&facts, &arrival, &fleet);
        let RequestFacts { view, class, .. } = facts;
        record.estimated_tokens = Some(arrival.prefix.tokens());
        record.priority = Some(class.priority);
        record.model = view.model;
        record.streamed = view.stream;
        record.sequences = arrival.sequences;
        let is_counted = view.text_bytes.is_some() || arrival.prefix.is_token_ids();
        let prefix = &arrival.prefix;
        let is_one_text = !prefix.is_token_ids() && prefix.prompts() == 1 && prefix.tokens() > 0;
        let text = (is_one_text && arrival.generates).then(|| prefix.clone());
        let started = Instant::now();
        let ticket = Ticket::arrive(fleet.dispatcher.clone(), arrival);
        self.decision_seconds.record(started.elapsed());
        let text_bytes = view.text_bytes;
        PendingRequest { ticket, record, settings, fleet, text_bytes, is_counted, text }
    }
}

impl PendingRequest {
    /// Waits for a worker. The record comes back if there is none to be had, with the dispatcher's
    /// reason unless that is only that the request has had all its attempts.
    pub async fn lease(mut self) -> Result<Lease, (Option<Denial>, OpenRecord)> {
        loop {
            match self.ticket.next {
                // Boxed, or every request would carry room for the wait.
                Next::Retry(Answer::Wait) => Box::pin(self.wait()).await,
                Next::Retry(Answer::Send(dispatch)) => {
                    if let Some(worker) = self.fleet.registry.get(dispatch.worker) {
                        return Ok(Lease::new(self, worker, dispatch));
                    }
                    let removed = AttemptError::Unreachable("it has been removed".to_owned());
                    self.ticket.end_attempt(AttemptEnd::Failed(removed), Usage::default());
                }
                Next::Retry(Answer::Denied(denial, _)) => return Err((Some(denial), self.record)),
                Next::Done | Next::GiveUp => return Err((None, self.record)),
            }
        }
    }
}
