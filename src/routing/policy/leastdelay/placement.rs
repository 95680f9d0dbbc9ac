//! Where a request goes: of the workers that have room for it, the one where it adds the least delay.

use super::admission::has_room;
use super::delay::Delay;
use super::outlook::{Knowledge, Outlook};
use super::traffic::SHORT_SECONDS;
use crate::routing::{Candidate, Scene, Term, WaitReason};

/// In a larger fleet, workers are weighed in full this many at a time, the most promising first.
const SHORTLIST: usize = 64;
/// A warm session leaves its worker only to gain more than this share of a reply's decoding, and
/// more than this many seconds, since smaller gains are within the estimates' error.
const LEAST_GAIN_TO_MOVE: f64 = 0.15;
const LEAST_SECONDS_TO_MOVE: f64 = 0.02;
/// A short prompt's first token is due at once, so its time behind a long prefill counts this many times more.
const SHORT_PROMPT_QUEUE_WEIGHT: f64 = 3.0;
/// A wait counts extra by its cube, and by this many times itself when it equals the patience.
const IMPATIENCE: f64 = 6.0;
/// A worker's learned speed stops counting once it has this many times the others' mean requests,
/// and this many more.
const MOST_SHARE: f64 = 2.0;
const SHARE_SLACK: f64 = 4.0;

/// What sending the request to one candidate would cost.
#[derive(Debug, Clone, Copy)]
pub(super) struct Quote<'a> {
    pub candidate: &'a Candidate<'a>,
    pub outlook: Outlook<'a>,
    pub delay: Delay<'a>,
    /// What counts for or against it beyond the delay.
    bias: f64,
}

impl Quote<'_> {
    pub fn cost(&self) -> f64 {
        self.delay.total() + self.bias
    }

    pub fn terms(&self) -> Vec<Term> {
        let Delay { queue, kv_wait, load, prefill, decode, stalled, blocked, evicted, .. } =
            self.delay;
        vec![
            ("queue", queue),
            ("kv_wait", kv_wait),
            ("load", load),
            ("prefill", prefill),
            ("decode", decode),
            ("stalled", stalled),
            ("blocked", blocked),
            ("evicted", evicted),
            ("bias", self.bias),
        ]
    }
}

/// Whose timings a worker is weighed by.
#[derive(Clone, Copy)]
enum Speeds {
    Own,
    Pools,
}

/// What has been worked out so far about one candidate.
struct Estimate<'a> {
    candidate: &'a Candidate<'a>,
    outlook: Outlook<'a>,
    delay: Delay<'a>,
    /// `None` until it is asked. The delay of one that has room includes the harm to sessions.
    has_room: Option<bool>,
}

impl<'a> Estimate<'a> {
    /// `None` if it has no room.
    fn in_full(&mut self, scene: &Scene<'_>, bias: f64) -> Option<Quote<'a>> {
        let Self { candidate, outlook, .. } = *self;
        if self.has_room.is_none() && *self.has_room.insert(has_room(scene, candidate, outlook)) {
            self.delay = self.delay.with_harm_to_sessions(scene, candidate, outlook);
        }
        self.has_room?.then_some(Quote { candidate, outlook, delay: self.delay, bias })
    }

    fn bias(&self, scene: &Scene<'_>, patience: Option<f64>) -> f64 {
        let Self { candidate, delay, .. } = self;
        let mut bias = 0.0;
        if candidate.is_warm_home() {
            bias -= (LEAST_GAIN_TO_MOVE * delay.decode).max(LEAST_SECONDS_TO_MOVE);
        }
        if let Some(patience) = patience {
            let extra = |wait: f64| IMPATIENCE * wait * (wait / patience).powi(2);
            let waited = scene.waited.of(WaitReason::Prefill).as_secs_f64();
            bias += extra(waited + delay.queue) - extra(waited);
        } else if delay.queue > SHORT_SECONDS
            && candidate.worker.pool_costs().compute_seconds_of(&scene.prefix, 0) < SHORT_SECONDS
        {
            bias += SHORT_PROMPT_QUEUE_WEIGHT * (delay.queue - SHORT_SECONDS);
        }
        bias
    }
}

/// One request's search, which keeps its work because a long prefill is placed twice.
pub(super) struct Search<'a> {
    scene: &'a Scene<'a>,
    knowledge: &'a Knowledge,
    has_warm_home: bool,
    /// By [`Speeds`], each made when it is first needed.
    estimates: [Option<Vec<Estimate<'a>>>; 2],
}

impl<'a> Search<'a> {
    pub fn new(scene: &'a Scene<'a>, knowledge: &'a Knowledge) -> Self {
        let has_warm_home = scene.home().is_some_and(Candidate::is_warm_home);
        Self { scene, knowledge, has_warm_home, estimates: [None, None] }
    }

    /// `None` if no worker has room. Beyond `patience` seconds of waiting for prefills, the
    /// request's own wait outweighs others' delay.
    pub fn best(&mut self, patience: Option<f64>) -> Option<Quote<'a>> {
        let best = self.least_cost(Speeds::Own, patience)?;
        if self.is_over_its_share(best.candidate) {
            return self.least_cost(Speeds::Pools, patience);
        }
        Some(best)
    }

    /// One candidate in full, whether or not it has room.
    pub fn weigh(&self, candidate: &'a Candidate<'a>) -> Quote<'a> {
        let estimate @ Estimate { outlook, delay, .. } = self.estimate_for(candidate, Speeds::Own);
        let delay = delay.with_harm_to_sessions(self.scene, candidate, outlook);
        Quote { candidate, outlook, delay, bias: estimate.bias(self.scene, None) }
    }

    fn least_cost(&mut self, speeds: Speeds, patience: Option<f64>) -> Option<Quote<'a>> {
        let mut estimates = self.estimates[speeds as usize].take().unwrap_or_else(|| {
            self.scene.candidates().iter().map(|each| self.estimate_for(each, speeds)).collect()
        });
        let best = cheapest(self.scene, &mut estimates, patience);
        self.estimates[speeds as usize] = Some(estimates);
        best
    }

    fn estimate_for(&self, candidate: &'a Candidate<'a>, speeds: Speeds) -> Estimate<'a> {
        let costs = match speeds {
            // A session gives up a hit to leave a slow worker, but never to try one out.
            Speeds::Own if self.has_warm_home && !candidate.is_home => {
                candidate.worker.cautious_costs()
            }
            Speeds::Own => candidate.worker.costs(),
            Speeds::Pools => candidate.worker.pool_costs(),
        };
        let outlook = self.knowledge.outlook(candidate);
        let delay = Delay::direct(self.scene, candidate, outlook, costs);
        Estimate { candidate, outlook, delay, has_room: None }
    }

    fn is_over_its_share(&self, candidate: &Candidate<'_>) -> bool {
        let (own, workers) =
            (f64::from(candidate.worker.requests()), self.scene.candidates().len());
        if own <= SHARE_SLACK || workers == 1 || candidate.is_warm_home() {
            return false;
        }
        let others = (self.scene.mean_requests() * workers as f64 - own) / (workers - 1) as f64;
        own > MOST_SHARE * others + SHARE_SLACK
    }
}

/// The harm to sessions is dear to work out and only adds, so workers are weighed in order of their
/// direct cost, until that alone rules the rest out.
fn cheapest<'a>(
    scene: &Scene<'_>,
    estimates: &mut [Estimate<'a>],
    patience: Option<f64>,
) -> Option<Quote<'a>> {
    struct Ranked {
        direct_cost: f64,
        /// Drawing among equals keeps a large fleet's shortlist from always being the same.
        draw: f64,
        index: usize,
    }
    let ranked = |(index, estimate): (usize, &Estimate<'_>)| Ranked {
        direct_cost: estimate.delay.direct_total() + estimate.bias(scene, patience),
        draw: scene.random(estimate.candidate),
        index,
    };
    let order = |a: &Ranked, b: &Ranked| {
        a.direct_cost.total_cmp(&b.direct_cost).then_with(|| a.draw.total_cmp(&b.draw))
    };
    let mut all: Vec<_> = estimates.iter().enumerate().map(ranked).collect();
    let (mut left, mut best) = (&mut all[..], None::<Quote<'a>>);
    while best.is_none() && !left.is_empty() {
        if left.len() > SHORTLIST {
            left.select_nth_unstable_by(SHORTLIST, order);
        }
        let (shortlist, rest) = left.split_at_mut(left.len().min(SHORTLIST));
        shortlist.sort_unstable_by(order);
        for &Ranked { direct_cost, index, .. } in &*shortlist {
            let to_beat = best.as_ref().map(Quote::cost);
            if to_beat.is_some_and(|cost| direct_cost >= cost) {
                break;
            }
            let estimate = &mut estimates[index];
            if let Some(next) = estimate.in_full(scene, estimate.bias(scene, patience))
                && to_beat.is_none_or(|cost| next.cost() < cost)
            {
                best = Some(next);
            }
        }
        left = rest;
    }
    best
}
