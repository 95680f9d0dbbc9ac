//! Everything that a policy may look at when it decides.

use std::cell::{Cell, OnceCell};
use std::cmp::Ordering;
use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use super::class::ServiceLedger;
use super::index::{IdleContext, LastUse, Occupancy, Owner, PrefixIndex};
use super::{
    Class, ConversationId, HoldReason, PoolId, Queue, RequestId, Role, Score, SessionId,
    WaitReason, Waited, Worker, WorkerId, WorkerSet,
};
use crate::prefix::{Prefix, hash_pair};

/// A worker that the request may use, with what it would find there.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Candidate<'a> {
    /// The worker and its load.
    pub worker: &'a Worker,
    /// Leading tokens of the prompt that it is thought to have cached.
    pub hit: u32,
    /// The rest of the prompt.
    pub uncached: u32,
    /// The conversation's last request went here or, if it is new, the session's.
    pub is_home: bool,
    pub(super) is_new_conversation: bool,
}

impl Candidate<'_> {
    /// The cached share of the prompt, from 0 to 1.
    pub fn hit_share(&self) -> f64 {
        f64::from(self.hit) / f64::from((self.hit + self.uncached).max(1))
    }

    /// Whether the conversation's last request went here, and some of it is still cached.
    pub fn is_warm_home(&self) -> bool {
        self.is_home && self.hit > 0 && !self.is_new_conversation
    }

    /// Prefill tokens that the worker would have left with this request added.
    pub fn prefill_left(&self) -> f64 {
        (self.worker.pending_prefill() + u64::from(self.uncached)) as f64
    }
}

/// One request and the workers that it may use, of which there is at least one.
#[derive(Debug)]
pub struct Scene<'a> {
    pub(super) request: RequestId,
    pub(super) now: Duration,
    pub(super) arrived: Duration,
    pub(super) waited: Waited,
    pub(super) max_hold: Duration,
    pub(super) tokens: u32,
    pub(super) prefix: Arc<Prefix>,
    pub(super) sequences: u32,
    pub(super) index: &'a PrefixIndex,
    pub(super) pool: PoolId,
    pub(super) session: SessionId,
    pub(super) conversation: ConversationId,
    pub(super) class: Class,
    pub(super) ledger: &'a ServiceLedger,
    pub(super) candidates: Vec<Candidate<'a>>,
    pub(super) prefill_side: Option<Box<Scene<'a>>>,
    /// The home's place among the candidates.
    pub(super) home: Option<usize>,
    pub(super) queue: &'a Queue,
    pub(super) held_elsewhere: usize,
    pub(super) seed: u64,
    pub(super) rotation: u64,
    /// A tie was broken, so the rotation moves on if this choice is booked.
    pub(super) tied: Cell<bool>,
    pub(super) mean_requests: OnceCell<f64>,
    pub(super) queue_range: OnceCell<(u32, u32)>,
    /// For each [`HoldReason`], the workers that a request which goes before this one waits for.
    pub(super) outranked_on: [OnceCell<WorkerSet>; 2],
}

impl<'a> Scene<'a> {
    /// The driver's time.
    pub fn now(&self) -> Duration {
        self.now
    }

    /// How long the request has been held so far, with any earlier try that its client gave up on.
    pub fn waited(&self) -> Duration {
        self.waited.held()
    }

    /// The part of that which a policy has held it for one reason.
    pub fn waited_for(&self, reason: HoldReason) -> Duration {
        self.waited.of(reason.into())
    }

    /// The longest that it may be held in all.
    pub fn max_hold(&self) -> Duration {
        self.max_hold
    }

    /// The pool of workers that serve its model.
    pub fn pool(&self) -> PoolId {
        self.pool
    }

    /// How many other requests are being held for its pool, by this router and its replicas.
    pub fn held(&self) -> usize {
        self.queue.count_in(self.pool, WaitReason::is_the_policys) + self.held_elsewhere
    }

    /// About how many of its pool's requests wait for one reason. Replicas tell only how many they
    /// hold, which are taken to be like those here, this one included.
    pub fn held_for(&self, reason: HoldReason) -> f64 {
        let here = self.queue.count_in(self.pool, |other| other == reason.into()) as f64;
        here + self.held_elsewhere as f64 * (here + 1.0) / (self.queue.held_by_policy() + 1) as f64
    }

    /// When the request arrived, or the first try that its client gave up on did.
    pub fn arrived(&self) -> Duration {
        self.arrived
    }

    /// What a candidate's cache is found to hold, which may not be the pool that it states.
    pub fn capacity(&self, candidate: &Candidate<'_>) -> f64 {
        self.index.capacity(candidate.worker.slot).into()
    }

    /// What its requests in flight have to fit in, which a CPU tier doesn't enlarge.
    pub fn running_capacity(&self, candidate: &Candidate<'_>) -> f64 {
        let worker = candidate.worker;
        if worker.has_a_tier() { worker.kv_tokens().into() } else { self.capacity(candidate) }
    }

    /// The part of a candidate's hit that it would have to load from its CPU tier.
    pub fn tokens_to_load(&self, candidate: &Candidate<'_>) -> u32 {
        let Candidate { worker, hit, .. } = *candidate;
        let last_use = worker.has_a_tier().then(|| self.last_use_of_hit(candidate)).flatten();
        last_use.map_or(0, |used| {
            worker.tokens_to_load(hit, self.index.tokens_since(worker.slot, used))
        })
    }

    /// What a candidate's cache is thought to hold, in use and idle.
    pub fn occupancy(&self, candidate: &Candidate<'_>) -> Occupancy {
        self.index.occupancy(candidate.worker.slot)
    }

    /// What a candidate has idle, in the order that it would evict it. There are at most a few dozen.
    pub fn idle_contexts(&self, candidate: &Candidate<'_>) -> &'a [IdleContext] {
        self.index.idle_contexts(candidate.worker.slot)
    }

    /// What an owner's next request is being held for, if it has come.
    pub fn holds(&self, owner: &Owner) -> Option<HoldReason> {
        match self.queue.place(owner.next_turn?)?.line.reason {
            WaitReason::Room => Some(HoldReason::Room),
            _ => Some(HoldReason::Prefill),
        }
    }

    /// Whether a hit on a candidate can end only where an earlier prompt did, as for a model with
    /// sliding windows or recurrent state. Evicting any of a context then loses all of it.
    pub fn needs_checkpoints(&self, candidate: &Candidate<'_>) -> bool {
        self.index.needs_checkpoints(candidate.worker.slot)
    }

    /// The part of a candidate's hit that requests in flight there are using.
    pub fn hit_in_use(&self, candidate: &Candidate<'_>) -> u32 {
        self.index.hit_in_use(candidate.worker.slot, &self.prefix, candidate.hit)
    }

    /// When the end of the request's hit on a candidate fell idle, if it is idle.
    pub(super) fn last_use_of_hit(&self, candidate: &Candidate<'_>) -> Option<LastUse> {
        self.index.last_use_of_hit(candidate.worker.slot, &self.prefix, candidate.hit)
    }

    /// The request, as later events name it.
    pub fn request(&self) -> RequestId {
        self.request
    }

    /// The prompt, as hashes of its blocks.
    pub fn prefix(&self) -> &Prefix {
        &self.prefix
    }

    /// The sequences that the request decodes side by side.
    pub fn sequences(&self) -> u32 {
        self.sequences
    }

    /// The length of the prompt.
    pub fn tokens(&self) -> u32 {
        self.tokens
    }

    /// The session that the request named, or one inferred from its prompt.
    pub fn session(&self) -> SessionId {
        self.session
    }

    /// The line of prompts that the request continues, of which a named session may have several.
    pub fn conversation(&self) -> ConversationId {
        self.conversation
    }

    /// The request's priority and tenant.
    pub fn class(&self) -> Class {
        self.class
    }

    /// `Less` if the request goes before one of another class: it is more urgent or, being equally
    /// so, its tenant has lately had less service for its weight.
    pub fn precedence(&self, other: Class) -> Ordering {
        self.ledger.order(self.now, self.pool, self.class, other)
    }

    /// The service that its tenant has lately had for its weight, over the mean of the other tenants
    /// that have equally urgent requests held. It is 1 if there are none.
    pub fn relative_service(&self) -> f64 {
        let Class { priority, tenant, .. } = self.class;
        let service = |tenant| self.ledger.service(self.now, self.pool, tenant);
        let others = self.queue.tenants_held(self.pool, priority).filter(|&other| other != tenant);
        let (count, sum) =
            others.fold((0.0, 0.0), |(count, sum), other| (count + 1.0, sum + service(other)));
        if sum > 0.0 { service(tenant) * count / sum } else { 1.0 }
    }

    /// Whether a request that goes before this one, and can use the candidate, is held for the reason.
    pub fn is_outranked(&self, reason: HoldReason, candidate: &Candidate<'_>) -> bool {
        let goes_before = |other| self.precedence(other).is_gt();
        let wanted = || self.queue.wanted_by(reason.into(), goes_before);
        self.outranked_on[reason as usize].get_or_init(wanted).contains(candidate.worker.slot)
    }

    /// The workers to choose from, in index order.
    pub fn candidates(&self) -> &[Candidate<'a>] {
        &self.candidates
    }

    /// The same request with the prefill workers that could compute its prompt, if there are any.
    pub fn prefill_side(&self) -> Option<&Self> {
        self.prefill_side.as_deref()
    }

    /// That of its candidates.
    pub fn role(&self) -> Role {
        self.candidates[0].worker.role()
    }

    /// The session's last worker, if the request may use it.
    pub fn home(&self) -> Option<&Candidate<'a>> {
        self.home.map(|place| &self.candidates[place])
    }

    /// A worker, if the request may use it.
    pub fn candidate(&self, worker: WorkerId) -> Option<&Candidate<'a>> {
        self.candidates.iter().find(|candidate| candidate.worker.id() == worker)
    }

    /// The mean number of requests in flight on the candidates.
    pub fn mean_requests(&self) -> f64 {
        *self.mean_requests.get_or_init(|| {
            let requests = self.candidates.iter().map(|c| f64::from(c.worker.requests()));
            requests.sum::<f64>() / self.candidates.len() as f64
        })
    }

    /// The fewest and the most prefilling requests on any candidate.
    pub fn queue_range(&self) -> (u32, u32) {
        *self.queue_range.get_or_init(|| {
            let queues = self.candidates.iter().map(|candidate| candidate.worker.prefilling());
            queues.fold((u32::MAX, 0), |(least, most), queue| (least.min(queue), most.max(queue)))
        })
    }

    /// A number from 0 to 1 that is fixed for this request, worker and seed, and otherwise random.
    pub fn random(&self, candidate: &Candidate<'_>) -> f64 {
        hash_pair(self.seed, candidate.worker.id().0) as f64 / u64::MAX as f64
    }

    /// The candidate with the lowest score. Equal ones take turns.
    pub fn lowest(&self, mut score: impl FnMut(&Candidate<'a>) -> Score) -> &Candidate<'a> {
        let mut best = Score::WORST;
        let mut tied = SmallVec::<[&Candidate<'a>; 16]>::new();
        for candidate in &self.candidates {
            let score = score(candidate);
            if score < best {
                best = score;
                tied.clear();
            }
            if score == best {
                tied.push(candidate);
            }
        }
        self.tied.set(tied.len() > 1);
        tied[(self.rotation % tied.len() as u64) as usize]
    }
}
