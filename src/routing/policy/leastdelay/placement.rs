//! Where a request goes: of the workers that have room for it, the one where it adds the least delay.

use smallvec::SmallVec;

use super::admission::has_room;
use super::delay::Delay;
use super::outlook::{Knowledge, Outlook};
use super::traffic::SHORT_SECONDS;
use crate::routing::{Candidate, Scene, Term};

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

#[derive(Debug, Clone, Copy)]
pub(super) struct Placement<'a> {
    pub candidate: &'a Candidate<'a>,
    pub outlook: Outlook<'a>,
    pub delay: Delay<'a>,
    /// What counts for or against it beyond the delay.
    bias: f64,
}

impl Placement<'_> {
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

#[derive(Clone, Copy)]
pub(super) struct Search<'a> {
    scene: &'a Scene<'a>,
    knowledge: &'a Knowledge,
    /// Seconds of waiting for prefills beyond which the request's own wait outweighs others' delay.
    patience: Option<f64>,
    trusts_speeds: bool,
    has_warm_home: bool,
}

impl<'a> Search<'a> {
    pub fn new(scene: &'a Scene<'a>, knowledge: &'a Knowledge) -> Self {
        let has_warm_home = scene.home().is_some_and(Candidate::is_warm_home);
        Self { scene, knowledge, patience: None, trusts_speeds: true, has_warm_home }
    }

    pub fn with_patience(self, seconds: f64) -> Self {
        Self { patience: Some(seconds), ..self }
    }

    /// `None` if no worker has room.
    pub fn best(self) -> Option<Placement<'a>> {
        let best = self.least_cost()?;
        if self.is_over_its_share(best.candidate) {
            return Self { trusts_speeds: false, ..self }.least_cost();
        }
        Some(best)
    }

    pub fn weigh(self, candidate: &'a Candidate<'a>) -> Placement<'a> {
        self.in_full(self.direct(candidate))
    }

    /// The harm to sessions is dear to work out and only adds, so workers are weighed in order of
    /// their direct cost, until that alone rules the rest out.
    fn least_cost(self) -> Option<Placement<'a>> {
        let scene = self.scene;
        // Drawing among equals keeps a large fleet's shortlist from always being the same.
        let ranked =
            |candidate| (self.direct(candidate).cost(), scene.random(candidate), candidate);
        let mut all: SmallVec<[_; 8]> = scene.candidates().iter().map(ranked).collect();
        let order =
            |a: &(f64, f64, _), b: &(f64, f64, _)| a.0.total_cmp(&b.0).then(a.1.total_cmp(&b.1));
        let (mut left, mut best) = (&mut all[..], None::<Placement<'a>>);
        while best.is_none() && !left.is_empty() {
            if left.len() > SHORTLIST {
                left.select_nth_unstable_by(SHORTLIST, order);
            }
            let (shortlist, rest) = left.split_at_mut(left.len().min(SHORTLIST));
            shortlist.sort_unstable_by(order);
            for &(least, _, candidate) in &*shortlist {
                if best.is_some_and(|best| least >= best.cost()) {
                    break;
                }
                if has_room(scene, candidate, self.knowledge.outlook(candidate)) {
                    let next = self.weigh(candidate);
                    best = best.filter(|best| best.cost() <= next.cost()).or(Some(next));
                }
            }
            left = rest;
        }
        best
    }

    fn direct(self, candidate: &'a Candidate<'a>) -> Placement<'a> {
        let (scene, worker) = (self.scene, candidate.worker);
        let costs = match self.trusts_speeds {
            // A session gives up a hit to leave a slow worker, but never to try one out.
            true if self.has_warm_home && !candidate.is_home => worker.cautious_costs(),
            true => worker.costs(),
            false => worker.pool_costs(),
        };
        let outlook = self.knowledge.outlook(candidate);
        let delay = Delay::direct(scene, candidate, outlook, costs);
        let mut bias = 0.0;
        if candidate.is_warm_home() {
            bias -= (LEAST_GAIN_TO_MOVE * delay.decode).max(LEAST_SECONDS_TO_MOVE);
        }
        if let Some(patience) = self.patience {
            let extra = |wait: f64| IMPATIENCE * wait * (wait / patience).powi(2);
            let waited = scene.waited.for_prefill.as_secs_f64();
            bias += extra(waited + delay.queue) - extra(waited);
        } else if worker.pool_costs().compute_seconds_of(&scene.prefix, 0) < SHORT_SECONDS {
            bias += SHORT_PROMPT_QUEUE_WEIGHT * (delay.queue - SHORT_SECONDS).max(0.0);
        }
        Placement { candidate, outlook, delay, bias }
    }

    fn in_full(self, direct: Placement<'a>) -> Placement<'a> {
        let delay =
            direct.delay.with_harm_to_sessions(self.scene, direct.candidate, direct.outlook);
        Placement { delay, ..direct }
    }

    fn is_over_its_share(self, candidate: &Candidate<'_>) -> bool {
        let (own, workers) =
            (f64::from(candidate.worker.requests()), self.scene.candidates().len());
        if own <= SHARE_SLACK || workers == 1 || candidate.is_warm_home() {
            return false;
        }
        let others = (self.scene.mean_requests() * workers as f64 - own) / (workers - 1) as f64;
        own > MOST_SHARE * others + SHARE_SLACK
    }
}
