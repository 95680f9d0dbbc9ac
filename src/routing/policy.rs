//! The interface that policies implement.

use std::time::Duration;

use super::{
    Booking, Candidate, ConversationId, Outcome, PoolId, PrefillPlace, Scene, SessionId, Usage,
    WorkerId,
};

/// A rule for placing requests.
///
/// Deciding takes `&self`, so any decision can be explained without being made.
pub trait Policy: Send {
    /// How poor a place the candidate is for the request. The lowest score wins.
    fn score(&self, scene: &Scene<'_>, candidate: &Candidate<'_>) -> Score;

    /// What to do with the request. By default, send it to the lowest score.
    ///
    /// If the scene has a [prefill side](Scene::prefill_side) and the choice doesn't say where the
    /// prompt is computed, this is called again with that side.
    fn choose(&self, scene: &Scene<'_>) -> Choice {
        Choice::send(scene.lowest(|candidate| self.score(scene, candidate)), "lowest_score")
    }

    /// The score with its reasons, for an explanation. By default it gives no reasons.
    fn appraise(&self, scene: &Scene<'_>, candidate: &Candidate<'_>) -> Appraisal {
        Appraisal::new(self.score(scene, candidate), [])
    }

    /// Told of each thing that happens, for a policy that keeps its own state.
    fn on_event(&mut self, _now: Duration, _event: Event<'_>) {}

    /// Whether its picture of each cache should keep the prompts in flight and evict only idle ones,
    /// as an engine does. Otherwise it evicts by last use alone, as most published rules' pictures do.
    fn pins_prompts_in_flight(&self) -> bool {
        false
    }
}

/// What a policy is told of. A request is followed only on the worker that generates its reply.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub enum Event<'a> {
    /// Time has passed. It comes before every decision and every other event.
    Tick,
    /// The policy has held a request, with this choice.
    Held(&'a Scene<'a>, Choice),
    /// A request was sent to a worker, by this router or by a replica.
    Dispatched(&'a Booking),
    /// Its prefill is over: seen in a stream, or estimated for a reply that isn't streamed.
    FirstToken(&'a Booking),
    /// It has left its worker.
    Ended(&'a Booking, Outcome, Usage),
    /// A session has said that it will send no more.
    SessionEnded(SessionId),
    /// This conversation belonged to such a session.
    ConversationEnded(ConversationId),
    /// A worker has restarted or left.
    CacheLost(WorkerId),
    /// A pool has long had no workers, so what was learned of it should go.
    PoolForgotten(PoolId),
}

/// A part of a score, with its name.
pub type Term = (&'static str, f64);

/// A policy's view of one candidate.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Appraisal {
    /// As [`Policy::score`] gives it.
    pub score: Score,
    /// The parts that add up to the score.
    pub terms: Vec<Term>,
    /// Whether the candidate has room for the request, if the policy asks that.
    pub has_room: Option<bool>,
}

impl Appraisal {
    /// One that says nothing of room.
    pub fn new(score: Score, terms: impl Into<Vec<Term>>) -> Self {
        Self { score, terms: terms.into(), has_room: None }
    }
}

/// What a policy holds a request for. Requests that wait for one never block those that wait for
/// the other.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum HoldReason {
    /// Room for its session in a worker's KV pool.
    Room,
    /// Other requests' prefills, or a pause between them.
    Prefill,
}

/// What a policy wants done with a request.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Choice {
    /// Send it now.
    #[non_exhaustive]
    Send {
        /// One of the scene's candidates. Any other is replaced by the lowest score.
        worker: WorkerId,
        /// A word for why, which appears in a header, a metric label and reports.
        decision: &'static str,
        /// Where its prompt is computed.
        prefill: PrefillPlace,
    },
    /// Keep it, and ask again when the fleet changes.
    #[non_exhaustive]
    Hold {
        /// Ask again by this time, even if nothing has changed.
        until: Duration,
        /// Its place among held requests, as if it had arrived at this time.
        rank: Duration,
        /// What it waits for.
        reason: HoldReason,
        /// The one worker that it waits for, if it is only one. It is then ranked among those that
        /// wait for the same.
        worker: Option<WorkerId>,
    },
}

impl Choice {
    /// Sends the request to a candidate.
    pub fn send(candidate: &Candidate<'_>, decision: &'static str) -> Self {
        Self::Send { worker: candidate.worker.id(), decision, prefill: PrefillPlace::Remote }
    }

    /// Has the prompt computed on a worker of the prefill side or, given none, where it is sent.
    #[must_use]
    pub fn prefilling_on(mut self, candidate: Option<&Candidate<'_>>) -> Self {
        if let Self::Send { prefill, .. } = &mut self {
            *prefill =
                candidate.map_or(PrefillPlace::Local, |one| PrefillPlace::On(one.worker.id()));
        }
        self
    }

    /// Keeps the request until a time at the latest, in the place that `rank` gives it.
    pub fn hold_for(reason: HoldReason, until: Duration, rank: Duration) -> Self {
        Self::Hold { until, rank, reason, worker: None }
    }

    /// Makes a hold wait for one worker alone or, given none, for any.
    #[must_use]
    pub fn on(mut self, only: Option<WorkerId>) -> Self {
        if let Self::Hold { worker, .. } = &mut self {
            *worker = only;
        }
        self
    }
}

/// A value and up to three tie-breaks, compared in that order. Lower is better.
#[derive(Debug, Clone, Copy, PartialEq, PartialOrd)]
pub struct Score {
    keys: [f64; Self::KEYS],
    len: u8,
}

impl Score {
    const KEYS: usize = 4;
    pub(super) const WORST: Self =
        Self { keys: [f64::INFINITY; Self::KEYS], len: Self::KEYS as u8 };

    /// A score with no tie-breaks. A value that is not a number is the worst possible.
    pub fn new(value: impl Into<f64>) -> Self {
        Self { keys: [0.0; Self::KEYS], len: 0 }.then(value)
    }

    /// A score that is the sum of its terms.
    pub fn sum_of<const N: usize>(terms: [Term; N]) -> Self {
        Self::new(terms.iter().map(|(_, value)| value).sum::<f64>())
    }

    /// Adds a tie-break. A fourth is ignored.
    #[must_use]
    pub fn then(mut self, tie_break: impl Into<f64>) -> Self {
        if let Some(key) = self.keys.get_mut(usize::from(self.len)) {
            // `min` turns NaN into infinity, which keeps scores totally ordered.
            *key = tie_break.into().min(f64::INFINITY);
            self.len += 1;
        }
        self
    }

    /// The value, then its tie-breaks.
    pub fn keys(&self) -> &[f64] {
        &self.keys[..usize::from(self.len)]
    }
}
