//! One attempt's accounts: its booking, its metrics and what its reply teaches.

use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, HeaderValue, StatusCode};

use super::dispatcher::Ticket;
use super::forward::Inbound;
use super::record::Sighting;
use super::registry::Worker;
use super::{Proxy, Settings, headers};
use crate::routing::{Outcome, Usage};
use crate::wire::{Api, Progress, ReplyWatcher, header};

/// How an attempt ended, as the metrics name it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "snake_case")]
pub(super) enum Ending {
    Ok,
    ClientError,
    WorkerError,
    Unreachable,
    Timeout,
    Cancelled,
}

impl Ending {
    fn of_error(code: u16) -> Self {
        if (400..500).contains(&code) && code != 429 {
            Self::ClientError
        } else {
            Self::WorkerError
        }
    }
}

/// The headers that tell a client where its request went, and why.
pub(super) struct Stamp {
    worker: HeaderValue,
    decision: &'static str,
    held_for: Duration,
}

impl Stamp {
    pub fn apply(self, headers: &mut HeaderMap) {
        headers.insert(header::WORKER, self.worker);
        // The word comes from a policy, which may be someone else's.
        headers.extend(
            HeaderValue::from_str(self.decision).ok().map(|decision| (header::DECISION, decision)),
        );
        if !self.held_for.is_zero() {
            headers.insert(header::HELD_MS, (self.held_for.as_millis() as u64).into());
        }
    }
}

/// Dropping it before it has ended counts as the client's having gone.
pub(super) struct Exchange {
    proxy: Arc<Proxy>,
    pub settings: Arc<Settings>,
    pub worker: Arc<Worker>,
    pub api: Api,
    request_id: HeaderValue,
    ticket: Ticket,
    watcher: ReplyWatcher,
    text_bytes: Option<usize>,
    streamed: bool,
    arrived: Duration,
    dispatched: Duration,
    first_and_last_token: Option<(Duration, Duration)>,
    sighting: Option<Sighting>,
    ending: Option<Ending>,
}

impl Exchange {
    pub fn new(
        proxy: Arc<Proxy>,
        settings: Arc<Settings>,
        worker: Arc<Worker>,
        ticket: Ticket,
        inbound: &Inbound<'_>,
    ) -> Self {
        let dispatch = &ticket.dispatch;
        proxy.metrics.dispatched(dispatch, inbound.arrival.held_before);
        let sighting =
            proxy.recorder.as_ref().and_then(|recorder| recorder.sight(inbound, dispatch.session));
        Self {
            dispatched: proxy.clock.now(),
            proxy,
            settings,
            worker,
            api: inbound.api,
            request_id: inbound.head.headers[header::REQUEST_ID].clone(),
            ticket,
            watcher: ReplyWatcher::plain(),
            text_bytes: inbound.text_bytes,
            streamed: inbound.arrival.streamed,
            arrived: inbound.arrived,
            first_and_last_token: None,
            sighting,
            ending: None,
        }
    }

    pub fn stamp(&self) -> Stamp {
        let dispatch = &self.ticket.dispatch;
        Stamp {
            worker: self.worker.index_header.clone(),
            decision: dispatch.decision,
            held_for: dispatch.held_for,
        }
    }

    pub fn progress(&self) -> &Progress {
        self.watcher.progress()
    }

    pub fn watcher(&self) -> &ReplyWatcher {
        &self.watcher
    }

    pub fn has_ended(&self) -> bool {
        self.ending.is_some()
    }

    pub fn ending(&self) -> Option<Ending> {
        self.ending
    }

    pub fn begin_reply(&mut self, status: StatusCode, is_stream: bool) {
        if !status.is_success() {
            self.end(Ending::of_error(status.as_u16()));
        } else if is_stream {
            self.watcher = ReplyWatcher::skimming();
        }
    }

    /// Looks at bytes on their way to the client. A stream's last event ends the exchange before
    /// it is passed on, so a client that answers at once finds the books closed.
    pub fn see(&mut self, bytes: &[u8]) {
        if self.has_ended() {
            return;
        }
        let (tokens_before, had_id) =
            (self.progress().token_events, self.progress().response_id.is_some());
        self.watcher.feed(bytes);
        if self.progress().token_events > tokens_before {
            self.note_token();
        }
        if !had_id {
            self.remember_response();
        }
        if self.progress().fault.is_some() || self.progress().stream_ended {
            self.body_ended();
        }
    }

    pub fn body_ended(&mut self) {
        if !self.has_ended() {
            self.watcher.finish();
            self.remember_response();
            self.end(
                self.progress()
                    .fault
                    .as_ref()
                    .map_or(Ending::Ok, |fault| Ending::of_error(fault.code.unwrap_or(500))),
            );
        }
    }

    /// Notes a failure that came too late for a retry, and counts it against the worker.
    pub fn failed_midway(&self, cause: impl std::fmt::Display) {
        let request_id = headers::shown(&self.request_id);
        tracing::warn!(request_id, worker = %self.worker.spec, "{cause}");
        self.proxy.metrics.failures.increment(1);
        self.proxy
            .registry
            .update_health(&self.worker, |health, now| health.strike(now, &self.settings.failover));
    }

    fn note_token(&mut self) {
        let now = self.proxy.clock.now();
        match &mut self.first_and_last_token {
            Some((_, last)) => *last = now,
            None => {
                self.first_and_last_token = Some((now, now));
                self.ticket.first_token();
                self.proxy.registry.update_health(&self.worker, |health, _| health.produced());
                self.proxy.metrics.ttft.record(now.saturating_sub(self.arrived));
            }
        }
    }

    fn remember_response(&self) {
        if let Some(id) =
            self.progress().response_id.as_ref().filter(|_| self.api == Api::Responses)
        {
            self.proxy.responses.remember(id, self.worker.id, self.ticket.dispatch.session);
        }
    }

    /// Closes the books. Only the first call counts.
    pub fn end(&mut self, ending: Ending) {
        if self.has_ended() {
            return;
        }
        self.ending = Some(ending);
        let progress = self.progress();
        // Most streams don't ask for usage, and nearly always have one token to an event.
        let events = Some(progress.token_events).filter(|&events| events > 0);
        let usage =
            Usage { output_tokens: progress.usage.output_tokens.or(events), ..progress.usage };
        let outcome = match ending {
            Ending::Ok => Outcome::Completed,
            Ending::Cancelled => Outcome::Cancelled,
            _ => Outcome::Failed,
        };
        self.ticket.end(outcome, usage);
        self.worker.counts.ended(ending);
        let now = self.proxy.clock.now();
        tracing::debug!(request_id = headers::shown(&self.request_id), worker = %self.worker.spec, decision = self.ticket.dispatch.decision, outcome = <&str>::from(ending), elapsed_ms = now.saturating_sub(self.arrived).as_millis() as u64, "attempt ended");
        if ending == Ending::Ok {
            self.note_success(now, usage);
        } else if ending == Ending::Cancelled && self.first_and_last_token.is_none() {
            self.note_abandoned();
        }
        if let Some((recorder, sighting)) = self.proxy.recorder.as_ref().zip(self.sighting.take())
            && outcome != Outcome::Failed
        {
            recorder.record(sighting, now, usage);
        }
    }

    fn note_abandoned(&self) {
        let (patience, _) = self.settings.timeouts.to_begin(self.streamed);
        self.proxy.registry.update_health(&self.worker, |health, now| {
            if health.abandoned(now, self.dispatched) >= patience {
                health.strike(now, &self.settings.failover);
            }
        });
    }

    fn note_success(&self, now: Duration, usage: Usage) {
        let Proxy { registry, metrics, .. } = &*self.proxy;
        // A worker's front end can go on tokenizing after its engine has hung.
        if self.api != Api::Other {
            registry.update_health(&self.worker, |health, now| health.succeeded(now));
        }
        self.worker.counts.served(self.ticket.dispatch.predicted_hit, usage);
        metrics.e2e.record(now.saturating_sub(self.arrived));
        if let (Some((first, last)), Some(tokens @ 2..)) =
            (self.first_and_last_token, usage.output_tokens)
        {
            metrics.tpot.record((last - first) / (tokens - 1));
        }
        if let (Some(bytes), Some(tokens)) = (self.text_bytes, usage.prompt_tokens) {
            registry.catalog.load().observe_text(self.worker.id, bytes, tokens);
        }
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        // Many clients hang up at the finish reason, without waiting for the stream's last event.
        self.end(if self.progress().generation_ended { Ending::Ok } else { Ending::Cancelled });
    }
}
