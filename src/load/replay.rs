//! Sends a trace's requests to a server when its schedule says, and makes a record of each.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use http::HeaderValue;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::body::{Forced, PromptFormat, forced_chat, forced_completion};
use super::{Probe, Target};
use crate::engine::Profile;
use crate::run::{Record, Withheld, Workload, millis, seconds};
use crate::runtime::clock::Clock;
use crate::trace::{Prompts, Schedule, TokenRange};
use crate::wire::header;

/// Real time by which a prompt is built before it is due, so that building never delays it.
const LOOKAHEAD: Duration = Duration::from_millis(150);
/// Real time behind schedule at which the client, not the server, may be what is measured.
const WORRYING_LAG: Duration = Duration::from_millis(100);

#[derive(Debug)]
pub(crate) struct Replay {
    pub workload: Arc<Workload>,
    pub target: Target,
    pub format: PromptFormat,
    pub tokens: TokenRange,
    pub withheld: BTreeSet<Withheld>,
    /// Makes this run's prompts and names its own, so that it finds no cache from an earlier one.
    pub salt: u64,
    /// For the records' floors.
    pub profiles: Vec<Profile>,
}

impl Replay {
    /// Real time from a run's call to its time zero.
    pub const LEAD: Duration = LOOKAHEAD;

    /// The tokens that text prompts leave room for.
    pub async fn template_tokens(&self) -> u32 {
        match self.format {
            PromptFormat::Ids => 0,
            PromptFormat::Text => self.target.template_tokens().await,
        }
    }

    /// Gives each record to `keep` as its request ends. Stopping drops the requests in flight.
    pub async fn run<E>(
        self: Arc<Self>,
        mut schedule: Schedule<'_>,
        template_tokens: u32,
        clock: Clock,
        stop: &CancellationToken,
        mut keep: impl FnMut(Record) -> Result<(), E>,
    ) -> Result<(), E> {
        let lookahead = LOOKAHEAD.mul_f64(clock.speed());
        let mut in_flight = JoinSet::new();
        let mut warned_of_lag = false;
        loop {
            while let Some((due, index)) = schedule.pop_due(clock.now() + lookahead) {
                in_flight.spawn(self.clone().send(index, due, template_tokens, clock));
            }
            let next = schedule.next_due().map(|due| due.saturating_sub(lookahead));
            if next.is_none() && in_flight.is_empty() {
                return Ok(());
            }
            let (record, end) = tokio::select! {
                biased;
                Some(ended) = in_flight.join_next() => ended.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic())),
                () = stop.cancelled() => return Ok(()),
                () = clock.sleep_until(next) => continue,
            };
            let lag = (record.sent_s - record.due_s) / clock.speed();
            if lag > WORRYING_LAG.as_secs_f64() && !std::mem::replace(&mut warned_of_lag, true) {
                tracing::warn!(
                    "the replayer is {:.0} ms behind schedule, which counts as latency: lower --speed or --load",
                    lag * 1000.0
                );
            }
            schedule.finished(record.index, end);
            keep(record)?;
            if stop.is_cancelled() {
                return Ok(());
            }
        }
    }

    fn probe(&self, index: usize, template_tokens: u32) -> Probe {
        let trace = &self.workload.trace;
        let request = &trace.requests[index];
        let prompts = Prompts::new(trace, self.salt, self.tokens);
        let model = self.target.access.model.as_deref();
        let input = request.input_tokens;
        let output = request.output_tokens;
        let asks_for_usage = !self.withheld.contains(&Withheld::Usage);
        let reply = Forced { model, output_tokens: output, asks_for_usage };
        let body = match self.format {
            PromptFormat::Ids => forced_completion(reply, prompts.tokens(index), input),
            PromptFormat::Text => forced_chat(
                reply,
                prompts.words(index),
                input.saturating_sub(template_tokens).max(1),
            ),
        };
        // Numbers stand in for the trace's own names, which could be anything.
        let name = |kind: char, number: usize| {
            HeaderValue::try_from(format!("{:016x}-{kind}{number}", self.salt)).ok()
        };
        let mut probe = Probe::forced(self.format.api(), body, output);
        probe.headers.extend(name('r', index).map(|id| (header::REQUEST_ID, id)));
        if trace.has_sessions && !self.withheld.contains(&Withheld::Sessions) {
            probe.headers.extend(name('s', request.session).map(|id| (header::SESSION_ID, id)));
        }
        let priority = Some(request.tags().priority).filter(|&priority| priority != 0);
        probe.headers.extend(priority.map(|priority| (header::PRIORITY, priority.into())));
        probe
    }

    async fn send(
        self: Arc<Self>,
        index: usize,
        due: Duration,
        template_tokens: u32,
        clock: Clock,
    ) -> (Record, Duration) {
        let probe = self.probe(index, template_tokens);
        clock.sleep_until(due).await;
        let measured = self.target.measure(probe, clock).await;
        let retries = measured.placement.retries;
        let record = Record {
            worker: measured.placement.worker,
            prefill_worker: measured.placement.prefill_worker,
            attempts: measured.placement.worker.map_or(0, |_| retries.saturating_add(1)),
            decision: measured.placement.decision.map(|word| word.into_owned().into()),
            due_s: seconds(due),
            sent_s: seconds(measured.sent.max(due)),
            held_ms: millis(measured.placement.held),
            first_token_s: measured.first_token.map(seconds),
            last_token_s: measured.last_token.map(seconds),
            end_s: seconds(measured.end),
            prompt_tokens: measured.usage.prompt_tokens,
            cached_tokens: measured.usage.cached_tokens,
            output_tokens: measured.usage.output_tokens,
            error: measured.error,
            ..self.workload.blank_record(index, &self.profiles)
        };
        (record, measured.end)
    }
}
