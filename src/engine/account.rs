//! Where one request's time in the engine goes.

use std::time::Duration;

/// The four times add up to the time since it was submitted.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Spent {
    /// Waiting to be admitted, at first or after a preemption.
    pub queue: Duration,
    /// With the front end's time, loads and transfers of KV, and what a preemption made it do again.
    pub prefill: Duration,
    pub decode: Duration,
    /// What other requests' prefills added to its steps.
    pub stall: Duration,
    pub preemptions: u32,
    pub admitted_at: Option<Duration>,
}

impl Spent {
    /// With that of an earlier leg.
    pub fn after(self, earlier: Self) -> Self {
        Self {
            queue: self.queue + earlier.queue,
            prefill: self.prefill + earlier.prefill,
            decode: self.decode + earlier.decode,
            stall: self.stall + earlier.stall,
            preemptions: self.preemptions + earlier.preemptions,
            ..self
        }
    }

    pub fn total(&self) -> Duration {
        self.queue + self.prefill + self.decode + self.stall
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
enum Phase {
    #[default]
    Queue,
    Prefill,
    Decode,
}

/// It is touched only when a phase changes or a step has a prefill, so that decoding costs nothing.
#[derive(Debug, Default)]
pub(super) struct Account {
    spent: Spent,
    phase: Phase,
    /// The start of the phase, moved on by its stalls.
    since: Duration,
    /// What its own chunk adds to the step being put together.
    pub chunk_seconds: Option<f64>,
}

impl Account {
    /// It is in the front end until it is `ready`.
    pub fn open(now: Duration, ready: Duration) -> Self {
        let spent = Spent { prefill: ready - now, ..Spent::default() };
        Self { spent, since: ready, ..Self::default() }
    }

    fn enter(&mut self, phase: Phase, at: Duration) {
        let total = match std::mem::replace(&mut self.phase, phase) {
            Phase::Queue => &mut self.spent.queue,
            Phase::Prefill => &mut self.spent.prefill,
            Phase::Decode => &mut self.spent.decode,
        };
        *total += at.saturating_sub(self.since);
        self.since = at;
    }

    pub fn admitted(&mut self, at: Duration) {
        self.enter(Phase::Prefill, at);
        self.spent.admitted_at.get_or_insert(at);
    }

    pub fn preempted(&mut self, at: Duration) {
        self.enter(Phase::Queue, at);
        self.spent.preemptions += 1;
        self.chunk_seconds = None;
    }

    pub fn generated(&mut self, at: Duration) {
        if self.phase != Phase::Decode {
            self.enter(Phase::Decode, at);
        }
    }

    /// A step's prefills, of `all_seconds`, have lengthened it by `added`. Its own part is no stall.
    pub fn share_step(&mut self, added: Duration, all_seconds: f64) {
        let stall = match self.chunk_seconds.take() {
            None => added,
            Some(own) if own < all_seconds => added.mul_f64(1.0 - own / all_seconds),
            Some(_) => return,
        };
        self.spent.stall += stall;
        self.since += stall;
    }

    pub fn close(&mut self, at: Duration) -> Spent {
        self.enter(Phase::Decode, at);
        self.spent
    }
}
