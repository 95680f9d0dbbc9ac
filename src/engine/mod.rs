//! A model of one vLLM worker: its V1 scheduler, its KV pool and the time that a step takes.
//!
//! It has no clock. Feed it with [`Engine::submit`] and [`Engine::abort`], and call
//! [`Engine::advance`] at [`Engine::next_wake`] or at any other time: the result is the same.

mod account;
mod checkpoints;
mod journal;
mod link;
mod offload;
mod pool;
mod profile;
mod scheduler;
mod sequence;
mod states;
#[cfg(test)]
mod tests;
mod timing;

use std::collections::BTreeMap;
use std::time::Duration;

use account::Account;
pub(crate) use account::Spent;
pub(crate) use journal::{CacheChange, Page, StoredPage};
pub(crate) use profile::{Profile, SchedulingPolicy};
use scheduler::Scheduler;
pub(crate) use sequence::{KvTransfer, Sequence};
use timing::{Batch, Picos, StepTimes, duration_of, picos_of, picos_of_seconds};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Event {
    FirstToken { request: u64, at: Duration, cached_tokens: u32 },
    Finished { request: u64, at: Duration, spent: Spent },
}

/// What a request has generated so far.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Output {
    pub tokens: u32,
    pub last_at: Duration,
}

/// What vLLM's metrics page would show.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Gauges {
    pub running: usize,
    pub waiting: usize,
    pub kv_usage: f64,
    pub preemptions: u64,
}

#[derive(Debug)]
pub(crate) struct Engine {
    scheduler: Scheduler,
    times: StepTimes,
    /// Requests still in the front end, by when they leave it.
    arriving: BTreeMap<(Picos, u64), Sequence>,
    /// Under async scheduling, those that came too late for the step that is running.
    noticed: Vec<Sequence>,
    /// The start of the current step or, when idle, the end of the last.
    clock: Picos,
    step_end: Option<Picos>,
}

impl Engine {
    pub fn new(profile: Profile) -> Self {
        Self {
            times: StepTimes::new(&profile),
            scheduler: Scheduler::new(profile),
            arriving: BTreeMap::new(),
            noticed: Vec::new(),
            clock: 0,
            step_end: None,
        }
    }

    /// Accepts a request. The caller has checked that it has a prompt and an output, and is no
    /// longer than [`Profile::longest_request`].
    pub fn submit(&mut self, now: Duration, mut sequence: Sequence) {
        let front = picos_of_seconds(self.scheduler.profile.front_seconds(sequence.tokens()));
        sequence.account = Account::open(now, duration_of(picos_of(now) + front));
        self.arriving.insert((picos_of(now) + front, sequence.id), sequence);
    }

    /// Also frees the blocks that a finished request has kept for a decode worker.
    pub fn abort(&mut self, request: u64) {
        self.arriving.retain(|&(_, id), _| id != request);
        self.noticed.retain(|sequence| sequence.id != request);
        self.scheduler.abort(request);
    }

    /// Runs every step that has ended by `now`, and begins the next.
    pub fn advance(&mut self, now: Duration, events: &mut Vec<Event>) {
        let now = picos_of(now);
        loop {
            if let Some(end) = self.step_end {
                if end > now {
                    return;
                }
                (self.clock, self.step_end) = (end, None);
                self.scheduler.end_step(duration_of(end), events);
            }
            self.noticed.drain(..).for_each(|sequence| self.scheduler.enqueue(sequence));
            let is_idle = self.scheduler.is_empty();
            if is_idle {
                let Some(ready) = self.next_ready().filter(|&ready| ready <= now) else { return };
                self.clock = self.clock.max(ready);
            }
            while let Some(entry) =
                self.arriving.first_entry().filter(|entry| entry.key().0 <= self.clock)
            {
                if self.scheduler.profile.async_scheduling && !is_idle {
                    self.noticed.push(entry.remove())
                } else {
                    self.scheduler.enqueue(entry.remove())
                }
            }
            self.skip_quiet_steps(self.next_ready().map_or(now, |ready| now.min(ready - 1)));
            let (batch, prefill) = self.scheduler.begin_step(self.clock);
            let length = self.times.of_step(batch, prefill);
            if prefill.tokens > 0 {
                let added = length.saturating_sub(self.times.without_prefills(batch));
                self.scheduler.share_step(duration_of(added), prefill.seconds);
            }
            self.step_end = Some(self.clock + length);
        }
    }

    fn quiet_steps(&self) -> Option<(Batch, u32)> {
        if self.noticed.is_empty() { self.scheduler.quiet_steps() } else { None }
    }

    /// Takes at once the steps before `limit` in which nothing happens but decoding.
    fn skip_quiet_steps(&mut self, limit: Picos) {
        if let Some((batch, quiet)) = self.quiet_steps() {
            let steps = self.times.steps_within(batch, quiet, limit.saturating_sub(self.clock));
            self.clock += self.times.of(batch, steps);
            self.scheduler.decode(steps, duration_of(self.clock));
        }
    }

    /// A time no later than the next event. `None` when there is nothing to do.
    pub fn next_wake(&self) -> Option<Duration> {
        let Some(step_end) = self.step_end else { return self.next_ready().map(duration_of) };
        let mut wake = step_end;
        if let Some((mut batch, quiet)) = self.quiet_steps() {
            batch.context_tokens += u64::from(batch.requests);
            let quiet_until = step_end + self.times.of(batch, quiet);
            wake =
                self.next_ready().map_or(quiet_until, |ready| ready.clamp(step_end, quiet_until));
        }
        Some(duration_of(wake))
    }

    /// When the next step ends or begins, for a driver that passes on every token.
    pub fn next_step(&self) -> Option<Duration> {
        self.step_end.or(self.next_ready()).map(duration_of)
    }

    /// Each running request and the tokens that it has generated.
    pub fn progress(&self) -> impl Iterator<Item = (u64, u32)> {
        self.scheduler.running().iter().map(|sequence| (sequence.id, sequence.generated))
    }

    /// `None` before its first token and after its last.
    pub fn output_of(&self, request: u64) -> Option<Output> {
        let sequence = self.scheduler.find(request).filter(|sequence| sequence.generated > 0)?;
        Some(Output { tokens: sequence.generated, last_at: sequence.last_token_at })
    }

    pub fn gauges(&self) -> Gauges {
        self.scheduler.gauges()
    }

    /// Empties the cache, unless a request is running. Says whether it did.
    pub fn reset_cache(&mut self) -> bool {
        self.scheduler.reset_cache()
    }

    /// Starts to keep what [`cache_changes`](Self::cache_changes) returns, which must then be called.
    pub fn note_cache_changes(&mut self) {
        self.scheduler.pool.journal.get_or_insert_default();
    }

    /// Those since the last call.
    pub fn cache_changes(&mut self) -> Vec<CacheChange> {
        let journal = self.scheduler.pool.journal.as_mut();
        journal.map(|journal| std::mem::take(&mut journal.changes)).unwrap_or_default()
    }

    fn next_ready(&self) -> Option<Picos> {
        self.arriving.first_key_value().map(|(&(ready, _), _)| ready)
    }
}
