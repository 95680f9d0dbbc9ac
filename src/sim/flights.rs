//! A simulated request, from its arrival to its record, carried as the proxy would carry it.

use std::time::Duration;

use super::Simulation;
use super::agenda::{Step, Timer};
use crate::dispatch::{
    Answer, AttemptEnd, AttemptError, AttemptOutcome, Denial, Dispatch, Dispatcher, Next,
};
use crate::engine::{KvTransfer, Output, Sequence, Spent};
use crate::prefix::BytesPerToken;
use crate::routing::{RequestId, TenantId, Usage};
use crate::run::{Record, RequestError, Split, Stay, millis, seconds};
use crate::trace::Tags;

/// A request that hasn't ended.
pub(super) struct Flight {
    pub record: Record,
    /// The worker that has it now.
    pub worker: Option<usize>,
    /// That is its prefill worker.
    is_prefilling: bool,
    /// When it was sent there, by the run's clock and by that engine's.
    sent_at: (Duration, Duration),
    /// What the engine told of the legs that completed, and all its other time on workers.
    spent: Spent,
    fault: Duration,
    /// From this time on, an error reaches its client as an event and not as a status.
    status_due: Duration,
    /// The length of its prompt, if that is text.
    text_bytes: Option<usize>,
    /// The error that its client gets if no later attempt succeeds.
    last_resort: Option<AttemptError>,
    patience: Timer,
    silence: Timer,
}

pub(super) fn id_of(index: usize) -> RequestId {
    RequestId(index as u64)
}

impl Simulation<'_> {
    pub(super) fn dispatcher_of(&mut self, index: usize) -> &mut Dispatcher {
        &mut self.routers.of(id_of(index)).dispatcher
    }

    pub(super) fn arrive(&mut self, due: Duration, index: usize) {
        let now = self.now;
        let bytes_per_token = self.routers.of(id_of(index)).bytes_per_token.get();
        let mut arrival = self.clients.arrival(self.workload, index, bytes_per_token);
        let Tags { tenant, priority, .. } = self.workload.trace.requests[index].tags();
        arrival.class.priority = *priority;
        if let Some(tenant) = tenant.as_deref() {
            arrival.class.tenant = TenantId::named(tenant);
            arrival.class.weight = self.tenant_weights.get(tenant).map_or(1.0, |&own| own as f32);
        }
        if arrival.streamed {
            arrival.status_due = now + self.routers.timeouts.to_send_headers();
        }
        let blank = self.workload.blank_record(index, self.lineup.profiles);
        let text_bytes = arrival.prefix.nominal_tokens() as f32 * BytesPerToken::INITIAL;
        let mut flight = Flight {
            record: Record { due_s: seconds(due), sent_s: seconds(now), ..blank },
            worker: None,
            is_prefilling: false,
            sent_at: Default::default(),
            spent: Spent::default(),
            fault: Duration::ZERO,
            status_due: arrival.status_due,
            text_bytes: (!arrival.prefix.is_token_ids()).then_some(text_bytes as usize),
            last_resort: None,
            patience: Timer::default(),
            silence: Timer::default(),
        };
        self.agenda.set(
            &mut flight.patience,
            Step::Patience(index),
            now.checked_add(self.patience),
        );
        self.flights.insert(index, flight);
        let answer = self.dispatcher_of(index).arrive(now, arrival);
        self.answer(index, answer);
    }

    pub(super) fn answer(&mut self, index: usize, answer: Answer) {
        match answer {
            Answer::Send(dispatch) => self.send(index, dispatch),
            Answer::Wait => {}
            Answer::Denied(denial, waited) => {
                if let Some(flight) = self.flights.get_mut(&index) {
                    flight.record.held_ms = millis(waited.held());
                }
                self.refuse(index, denial);
            }
        }
    }

    fn send(&mut self, index: usize, dispatch: Dispatch) {
        let Some(Flight { record, .. }) = self.flights.get_mut(&index) else { return };
        let worker = self.index_of[&dispatch.worker];
        record.worker = Some(worker);
        record.prefill_worker = dispatch.prefill.map(|leg| self.index_of[&leg.worker]);
        record.decision = Some(dispatch.decision.into());
        record.held_ms = millis(dispatch.waited.held());
        record.attempts += 1;
        match record.prefill_worker {
            Some(prefill_worker) => self.submit(index, prefill_worker, Some(KvTransfer::Offer)),
            None => self.submit(index, worker, None),
        }
    }

    /// Gives a worker a request, or one leg of it.
    pub(super) fn submit(&mut self, index: usize, worker: usize, transfer: Option<KvTransfer>) {
        let now = self.now;
        let page_tokens = self.profile_of(worker).page_tokens;
        let Some(Flight { record, silence, worker: on, is_prefilling, sent_at, .. }) =
            self.flights.get_mut(&index)
        else {
            return;
        };
        *on = None;
        *is_prefilling = transfer == Some(KvTransfer::Offer);
        let target = &mut self.workers[worker];
        let Some(engine) = &mut target.engine else {
            return self.fail(index, AttemptError::NotListening, None);
        };
        *on = Some(worker);
        *sent_at = (now, target.clock.engine_time(now));
        let prefix = self.workload.tree.engine_prefix(index, page_tokens);
        let output_tokens = self.workload.trace.requests[index].output_tokens;
        let sequence =
            Sequence::new(index as u64, prefix, if *is_prefilling { 1 } else { output_tokens });
        engine.submit(sent_at.1, sequence.with_priority(record.priority).with_transfer(transfer));
        if self.workers_fail {
            let look = now + Dispatcher::first_look(self.routers.timeouts, self.clients.stream);
            self.agenda.set(silence, Step::Silence(index), Some(look));
        }
        self.reschedule(worker);
    }

    pub(super) fn first_token(&mut self, index: usize, at: Duration, cached_tokens: u32) {
        let Some(Flight { record, .. }) = self.flights.get_mut(&index) else { return };
        record.first_token_s = Some(seconds(at));
        if record.prefill_worker.is_some() {
            self.unpin(index);
        } else {
            record.cached_tokens = Some(cached_tokens);
        }
        if self.clients.stream {
            let now = self.now;
            self.dispatcher_of(index).first_token(now, id_of(index));
        }
    }

    /// Accounts for an attempt's time, if it is on a worker. Only one that completed has `spent` any.
    pub(super) fn account(&mut self, index: usize, at: Duration, spent: Spent) {
        let Some(flight) = self.flights.get_mut(&index) else { return };
        let Some(worker) = flight.worker else { return };
        let (start, engine_start) = flight.sent_at;
        flight.fault += at.saturating_sub(start + spent.total());
        flight.spent = spent.after(flight.spent);
        if let Some(timeline) = &mut self.timeline {
            let admitted = spent.admitted_at.map(|time| start + time.saturating_sub(engine_start));
            timeline.stays.push(Stay {
                request: index,
                worker,
                start: seconds(start),
                admitted: admitted.map(seconds),
                first_token: flight.record.first_token_s,
                end: seconds(at),
            });
        }
    }

    pub(super) fn complete(&mut self, index: usize, at: Duration, spent: Spent) {
        self.account(index, at, spent);
        let Some(Flight { record, text_bytes, worker, .. }) = self.flights.get_mut(&index) else {
            return;
        };
        let request = &self.workload.trace.requests[index];
        record.last_token_s = Some(seconds(at));
        record.prompt_tokens = Some(request.input_tokens);
        record.output_tokens = Some(request.output_tokens);
        let Record { prompt_tokens, cached_tokens, output_tokens, .. } = *record;
        let usage = self.clients.usage(Usage { prompt_tokens, cached_tokens, output_tokens });
        if let Some(worker) = *worker {
            self.workers[worker].finished_tokens += u64::from(request.output_tokens);
        }
        let replica = self.routers.of(id_of(index));
        if let Some((bytes, tokens)) = text_bytes.zip(usage.prompt_tokens) {
            replica.bytes_per_token.observe(bytes, tokens);
        }
        replica.dispatcher.attempt_ended(self.now, id_of(index), AttemptEnd::Completed, usage);
        self.close(index, at, None);
    }

    /// Ends a request's attempt with an error. `output` is what it had generated.
    pub(super) fn fail(&mut self, index: usize, error: AttemptError, output: Option<Output>) {
        self.account(index, self.now, Spent::default());
        let Some(flight) = self.flights.get_mut(&index) else { return };
        flight.worker = None;
        self.agenda.set(&mut flight.silence, Step::Silence(index), None);
        if flight.is_prefilling {
            return self.prefill_failed(index, error);
        }
        let end = if self.clients.stream && flight.record.first_token_s.is_some() {
            flight.record.last_token_s = output.map(|output| seconds(output.last_at));
            flight.status_due = Duration::ZERO;
            AttemptEnd::BrokeOff(error.clone())
        } else {
            flight.record.first_token_s = None;
            flight.record.cached_tokens = None;
            AttemptEnd::Failed(error.clone())
        };
        if flight.last_resort.is_none() || error.outcome() != AttemptOutcome::Unreachable {
            flight.last_resort = Some(error);
        }
        let now = self.now;
        let usage = self.clients.counted(output.map_or(0, |it| it.tokens));
        self.leave_to_expire(index);
        match self.dispatcher_of(index).attempt_ended(now, id_of(index), end, usage) {
            Next::Retry(answer) => self.answer(index, answer),
            Next::Done | Next::GiveUp => self.refuse(index, Denial::NoWorker),
        }
    }

    /// Ends a request with the error that the proxy would give, as the replayer would name it.
    fn refuse(&mut self, index: usize, denial: Denial) {
        let Some(flight) = self.flights.get(&index) else { return };
        let ((status, _), message) = match &flight.last_resort {
            Some(error) if denial == Denial::NoWorker => (error.status(), error.to_string()),
            _ => (denial.status(), denial.to_string()),
        };
        let status = (self.now < flight.status_due).then_some(status);
        self.close(index, self.now, Some(RequestError::reported(status, message)));
    }

    /// What a request has generated by now, if it is still on a worker.
    pub(super) fn output_by_now(&mut self, index: usize) -> Option<Output> {
        let worker = self.flights.get(&index)?.worker?;
        self.advance_engine(worker);
        self.workers[worker].output_of(index)
    }

    pub(super) fn abort(&mut self, index: usize) {
        self.unpin(index);
        if let Some(worker) = self.flights.get(&index).and_then(|flight| flight.worker) {
            self.workers[worker].engine.iter_mut().for_each(|engine| engine.abort(index as u64));
            self.reschedule(worker);
        }
    }

    /// Tokens are not steps of the simulation, so a deadline moves on only when it falls due.
    pub(super) fn check_silence(&mut self, index: usize) {
        let now = self.now;
        let output = self.output_by_now(index);
        let since = output.filter(|_| self.clients.stream).map(|output| output.last_at);
        let Some(flight) = self.flights.get_mut(&index) else { return };
        let dispatcher = &mut self.routers.of(id_of(index)).dispatcher;
        match dispatcher.check_silence(now, id_of(index), since, since.is_none()) {
            Ok(later) => self.agenda.set(&mut flight.silence, Step::Silence(index), Some(later)),
            Err(error) => {
                self.abort(index);
                self.fail(index, error, output);
            }
        }
    }

    /// The client gives up, unless it has had a token lately.
    pub(super) fn check_patience(&mut self, index: usize) {
        let now = self.now;
        let output = self.output_by_now(index);
        let Some(flight) = self.flights.get_mut(&index) else { return };
        let deadline = output.map(|output| output.last_at.saturating_add(self.patience));
        if deadline > Some(now) {
            return self.agenda.set(&mut flight.patience, Step::Patience(index), deadline);
        }
        flight.record.last_token_s = output.map(|output| seconds(output.last_at));
        let dispatcher = &mut self.routers.of(id_of(index)).dispatcher;
        if flight.worker.is_some() {
            let usage = self.clients.counted(output.map_or(0, |output| output.tokens));
            dispatcher.attempt_ended(now, id_of(index), AttemptEnd::Cancelled, usage);
        } else if let Some(waiting) = dispatcher.withdraw(now, id_of(index)) {
            flight.record.held_ms = millis(waiting.waited.held());
        }
        self.abort(index);
        self.account(index, now, Spent::default());
        self.close(index, now, Some(RequestError::timeout(self.patience)));
    }

    fn close(&mut self, index: usize, at: Duration, error: Option<RequestError>) {
        let Some(mut flight) = self.flights.remove(&index) else { return };
        self.agenda.set(&mut flight.patience, Step::Patience(index), None);
        self.agenda.set(&mut flight.silence, Step::Silence(index), None);
        self.schedule.finished(index, at);
        let Flight { record, spent, fault, .. } = flight;
        let [queue, prefill, decode, stall, fault] =
            [spent.queue, spent.prefill, spent.decode, spent.stall, fault].map(millis);
        let split_ms = Some(Split { hold: record.held_ms, queue, prefill, decode, stall, fault });
        let preemptions = error.is_none().then_some(spent.preemptions);
        self.finished.push(Record { end_s: seconds(at), error, split_ms, preemptions, ..record });
    }
}
