//! Which requests run in a step: one token budget, running requests first, then those that wait.

use std::collections::VecDeque;
use std::time::Duration;

use super::link::Link;
use super::offload::CpuTier;
use super::pool::KvPool;
use super::sequence::{KvTransfer, Sequence};
use super::timing::{Batch, Picos, Prefill, duration_of};
use super::{Event, Gauges, Profile, SchedulingPolicy};

#[derive(Debug)]
pub(super) struct Scheduler {
    pub profile: Profile,
    pub pool: KvPool,
    /// In order of admission.
    running: Vec<Sequence>,
    waiting: VecDeque<Sequence>,
    /// Those that ended with the last step, and still hold their blocks.
    finished: Vec<Sequence>,
    /// Those that have ended, and whose blocks are pinned for a decode worker.
    pinned: Vec<Sequence>,
    /// The last step only decoded, a token each, and nothing has happened since that could admit a request.
    steady: bool,
    preemptions: u64,
    arrivals: u64,
}

/// What a running request takes of a step.
#[derive(Clone, Copy)]
enum Scheduled {
    Decode {
        context_tokens: u32,
        drafts: u32,
    },
    Prefill {
        tokens: u32,
        seconds: f64,
    },
    /// It waits for blocks to reach the GPU, or for a budget of a whole page, and the others go on.
    Skipped,
}

/// A step being put together.
struct Step {
    start: Picos,
    budget: u32,
    /// The most that one request may take of the budget.
    longest_chunk: u32,
    /// In the order of the running requests.
    scheduled: Vec<Scheduled>,
}

impl Scheduled {
    fn tokens(self) -> u32 {
        match self {
            Self::Decode { drafts, .. } => 1 + drafts,
            Self::Prefill { tokens, .. } => tokens,
            Self::Skipped => 0,
        }
    }
}

impl Scheduler {
    pub fn new(profile: Profile) -> Self {
        let tier = || CpuTier::new(profile.offload_tokens, profile.seconds_to_load_a_token());
        let mut pool =
            KvPool::new(profile.usable_kv_tokens(), (profile.offload_tokens > 0).then(tier));
        pool.from_prefill_workers = Link::new(profile.seconds_to_pull_a_token());
        Self {
            pool,
            profile,
            running: Vec::new(),
            waiting: VecDeque::new(),
            finished: Vec::new(),
            pinned: Vec::new(),
            steady: false,
            preemptions: 0,
            arrivals: 0,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty()
    }

    pub fn running(&self) -> &[Sequence] {
        &self.running
    }

    pub fn find(&self, request: u64) -> Option<&Sequence> {
        self.running.iter().chain(&self.waiting).find(|sequence| sequence.id == request)
    }

    pub fn enqueue(&mut self, mut sequence: Sequence) {
        self.arrivals += 1;
        let has_priorities = self.profile.scheduling_policy == SchedulingPolicy::Priority;
        sequence.rank = (if has_priorities { sequence.rank.0 } else { 0 }, self.arrivals);
        self.wait(sequence);
        self.steady = false;
    }

    fn wait(&mut self, sequence: Sequence) {
        let place = self.waiting.partition_point(|other| other.rank < sequence.rank);
        self.waiting.insert(place, sequence);
    }

    pub fn abort(&mut self, request: u64) {
        self.waiting.retain(|sequence| sequence.id != request);
        for holding in [&mut self.running, &mut self.pinned] {
            if let Some(index) = holding.iter().position(|sequence| sequence.id == request) {
                holding.remove(index).release(&mut self.pool, self.profile.page_tokens);
            }
        }
        self.steady = false;
    }

    /// Schedules a step, and returns its decodes and its prefills.
    pub fn begin_step(&mut self, start: Picos) -> (Batch, Prefill) {
        let scheduled = Vec::with_capacity(self.running.len() + 1);
        let budget = self.profile.step_tokens;
        let is_alone = self.running.len() + self.waiting.len() == 1;
        let longest_chunk = if is_alone { budget } else { self.profile.longest_chunk() };
        let mut step = Step { start, budget, longest_chunk, scheduled };
        self.pool.states.begin_step();
        let preemptions_before = self.preemptions;
        while step.scheduled.len() < self.running.len() && step.budget > 0 {
            if !self.schedule_next(&mut step) {
                self.preempt(&mut step);
            }
        }
        let preempted = self.preemptions > preemptions_before;
        while !preempted
            && !self.steady
            && step.budget > 0
            && self.running.len() < self.profile.max_sequences as usize
            && let Some(head) = self.waiting.pop_front_if(|head| {
                head.admit(start, step.budget.min(longest_chunk), &mut self.pool, &self.profile)
            })
        {
            self.running.push(head);
            if !self.schedule_next(&mut step) {
                break;
            }
        }
        let mut batch = Batch::default();
        let mut prefill = Prefill::default();
        for part in step.scheduled {
            match part {
                Scheduled::Decode { context_tokens, .. } => {
                    batch.requests += 1;
                    batch.context_tokens += u64::from(context_tokens);
                }
                Scheduled::Prefill { tokens, seconds } => {
                    prefill.tokens += tokens;
                    prefill.seconds += seconds;
                }
                Scheduled::Skipped => {}
            }
        }
        self.steady = !preempted
            && batch.requests as usize == self.running.len()
            && self.profile.draft_tokens == 0
            && !self.running.iter().any(Sequence::is_pulling)
            && self.steps_that_free_nothing().is_some();
        self.release_finished();
        (batch, prefill)
    }

    fn release_finished(&mut self) {
        for mut sequence in self.finished.drain(..) {
            sequence.release(&mut self.pool, self.profile.page_tokens);
            self.steady = false;
        }
    }

    /// Gives the next running request its share of the step. False if the pool has no room for that.
    fn schedule_next(&mut self, step: &mut Step) -> bool {
        let sequence = &mut self.running[step.scheduled.len()];
        if sequence.loaded_at > step.start {
            step.scheduled.push(Scheduled::Skipped);
            return true;
        }
        let start = sequence.computed;
        let budget = step.budget.min(step.longest_chunk);
        let (tokens, scheduled) = if sequence.is_decoding() {
            let drafts = self.profile.draft_tokens.min(budget - 1);
            let accepted = if drafts > 0 { sequence.accept(drafts, &self.profile) } else { 0 };
            (1 + accepted, Scheduled::Decode { context_tokens: sequence.tokens(), drafts })
        } else {
            let tokens = sequence.chunk(budget, &self.profile);
            if tokens == 0 {
                step.scheduled.push(Scheduled::Skipped);
                return true;
            }
            // The end of its prompt has come with the rest, and only the last token is computed again.
            if sequence.is_pulling() {
                (tokens, Scheduled::Decode { context_tokens: sequence.tokens(), drafts: 0 })
            } else {
                let seconds = self.profile.prefill_seconds(start, start + tokens);
                sequence.account.chunk_seconds = Some(seconds);
                (tokens, Scheduled::Prefill { tokens, seconds })
            }
        };
        if !sequence.extend(tokens, &mut self.pool, self.profile.page_tokens) {
            return false;
        }
        step.budget -= scheduled.tokens();
        step.scheduled.push(scheduled);
        true
    }

    /// Sends the least urgent request back to wait: of those, the last to arrive.
    fn preempt(&mut self, step: &mut Step) {
        let last = (0..self.running.len()).max_by_key(|&index| self.running[index].rank);
        let Some(index) = last else { return };
        if index < step.scheduled.len() {
            step.budget += step.scheduled.remove(index).tokens();
        }
        let mut victim = self.running.remove(index);
        victim.account.preempted(duration_of(step.start));
        victim.release(&mut self.pool, self.profile.page_tokens);
        self.wait(victim);
        self.preemptions += 1;
    }

    pub fn share_step(&mut self, added: Duration, prefill_seconds: f64) {
        self.running.iter_mut().for_each(|one| one.account.share_step(added, prefill_seconds));
    }

    pub fn end_step(&mut self, at: Duration, events: &mut Vec<Event>) {
        let have_finished = self.running.extract_if(.., |sequence| {
            if sequence.computed < sequence.tokens() {
                return false;
            }
            let request = sequence.id;
            sequence.generated += 1 + sequence.computed - sequence.tokens();
            sequence.last_token_at = at;
            sequence.account.generated(at);
            if sequence.generated == 1 {
                events.push(Event::FirstToken {
                    request,
                    at,
                    cached_tokens: sequence.cached_tokens.unwrap_or(0),
                });
            }
            let finished = sequence.generated >= sequence.output_tokens;
            if finished {
                events.push(Event::Finished { request, at, spent: sequence.account.close(at) });
                self.steady = false;
            }
            finished
        });
        for sequence in have_finished {
            let is_offered = sequence.transfer == Some(KvTransfer::Offer);
            if is_offered { &mut self.pinned } else { &mut self.finished }.push(sequence);
        }
        // Under async scheduling the next step is planned before these are seen to end. That changes
        // the order of eviction by a step, which matters only where a hit is all or nothing.
        if !(self.profile.async_scheduling && self.profile.is_hybrid()) || self.running.is_empty() {
            self.release_finished();
        }
    }

    /// The batch, and a number of steps in which it surely finishes nothing and finds room.
    pub fn quiet_steps(&self) -> Option<(Batch, u32)> {
        if !self.steady {
            return None;
        }
        let until_a_finish =
            self.running.iter().map(|s| s.output_tokens - s.generated - 1).min()?;
        let requests = self.running.len() as u32;
        let until_full =
            (self.pool.available() / requests).saturating_sub(self.profile.page_tokens);
        let until_full = self.profile.layout().map_or(until_full, |layout| {
            until_full.saturating_sub(layout.page_size)
                / (1 + layout.page_size.div_ceil(layout.page_tokens))
        });
        let steps = until_a_finish.min(until_full).min(self.steps_that_free_nothing()?);
        let context_tokens = self.running.iter().map(|sequence| u64::from(sequence.tokens())).sum();
        Some((Batch { requests, context_tokens }, steps))
    }

    /// Pages must fall idle in the same order however many steps are taken at once.
    fn steps_that_free_nothing(&self) -> Option<u32> {
        if !self.profile.is_hybrid() {
            return Some(u32::MAX);
        }
        self.running.iter().try_fold(u32::MAX, |steps, one| Some(steps.min(one.quiet_steps()?)))
    }

    /// Takes some of the [`quiet_steps`](Self::quiet_steps), of which the last ends `at`.
    pub fn decode(&mut self, steps: u32, at: Duration) {
        for sequence in &mut self.running {
            if steps > 0 {
                sequence.extend(steps, &mut self.pool, self.profile.page_tokens);
            }
            sequence.generated += steps;
            sequence.last_token_at = at;
        }
    }

    pub fn gauges(&self) -> Gauges {
        Gauges {
            running: self.running.len(),
            waiting: self.waiting.len(),
            kv_usage: 1.0
                - f64::from(self.pool.available()) / f64::from(self.profile.usable_kv_tokens()),
            preemptions: self.preemptions,
        }
    }

    pub fn reset_cache(&mut self) -> bool {
        let idle = self.running.is_empty() && self.pinned.is_empty();
        if idle {
            self.pool.evict_all();
        }
        idle
    }
}
