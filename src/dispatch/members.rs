//! The workers as the dispatcher knows them, and which of them a request can use.

use std::sync::Arc;
use std::time::Duration;

use hashlink::LruCache;
use smallvec::SmallVec;

use super::breaker::Peers;
use super::error::Blame;
use super::health::Health;
use super::request::{Attempt, FailedAttempt, Request};
use super::{ModelId, Needs, WorkerState};
use crate::routing::{PoolId, Role, WorkerId, WorkerSet};

/// A model whose last worker has left is expected back for this long.
const MODEL_REMEMBERED_FOR: Duration = Duration::from_secs(3600);
const MAX_MODELS_REMEMBERED: usize = 4096;
/// The most workers that one is compared with.
const MOST_PEERS: usize = 32;
/// The context of a worker that hasn't stated one.
const UNSTATED: u32 = u32::MAX;

/// What a worker has said of itself.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct WorkerInfo {
    /// The workers that serve the same weights.
    pub pool: PoolId,
    /// What it is given to do.
    pub role: Role,
    /// The size of its KV pool.
    pub kv_tokens: u32,
    /// The size of its CPU tier, from which it loads what its pool has evicted.
    pub offload_tokens: u32,
    /// With none, it may serve anything.
    pub models: Option<ModelList>,
    pub(crate) is_sglang: bool,
}

impl WorkerInfo {
    /// A worker of the default pool that serves any model.
    pub fn with_kv_tokens(kv_tokens: u32) -> Self {
        let pool = PoolId::default();
        Self {
            pool,
            role: Role::Decode,
            kv_tokens,
            offload_tokens: 0,
            models: None,
            is_sglang: false,
        }
    }

    /// `None` if it doesn't serve the model.
    pub(super) fn context_for(&self, model: Option<ModelId>) -> Option<u32> {
        let Some(list) = &self.models else { return Some(UNSTATED) };
        let Some(model) = model else { return Some(list.own_context) };
        let found = list.contexts.binary_search_by_key(&model, |&(id, _)| id).ok()?;
        Some(list.contexts[found].1)
    }
}

/// The models that a worker serves, each with its longest context if that is known.
#[derive(Debug, Clone, PartialEq)]
pub struct ModelList {
    own_context: u32,
    /// In order of id.
    contexts: Arc<[(ModelId, u32)]>,
}

/// The first model is the one that answers a request which names none.
impl FromIterator<(ModelId, Option<u32>)> for ModelList {
    fn from_iter<I: IntoIterator<Item = (ModelId, Option<u32>)>>(models: I) -> Self {
        let models = models.into_iter().map(|(id, context)| (id, context.unwrap_or(UNSTATED)));
        let mut contexts = Vec::from_iter(models);
        let own_context = contexts.first().map_or(UNSTATED, |&(_, context)| context);
        contexts.sort_unstable();
        Self { own_context, contexts: contexts.into() }
    }
}

#[derive(Debug)]
pub(super) struct Member {
    pub id: WorkerId,
    pub info: WorkerInfo,
    pub joined: Duration,
    /// As its health last gave it.
    pub state: WorkerState,
    /// Likewise. A pass over the fleet then seldom needs to look at its health.
    pub has_caveats: bool,
    pub health: Box<Health>,
    /// The length of its slow start, until it first serves.
    pub slow_start: Option<Duration>,
}

/// How good a place a worker is for a request. Only the best that there is gets offered.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Fitness {
    Good,
    /// It is serving, but has lately failed this request or its like, or refused this client.
    Avoided,
    /// It is thought to be failing, though it may well work.
    Suspect,
    /// It has not been heard from. A newcomer tries it, but a request that has waited waits on.
    Absent,
    /// It has asked to be left alone.
    Resting,
    Paused,
    /// It would only answer that it has no such route.
    LacksRoute,
}

/// The workers that one request can use.
#[derive(Debug, Default)]
pub(super) struct Reach {
    /// Those that meet its needs and haven't failed it, whatever state they are in.
    pub suitable: WorkerSet,
    /// The indices of the fittest of those, and how fit they are.
    pub best: SmallVec<[usize; 16]>,
    pub fitness: Option<Fitness>,
    /// The longest context of any worker of its model, if there is such a worker.
    pub longest_context: Option<u32>,
}

#[derive(Debug)]
pub(super) struct Members {
    /// By the workers' indices.
    all: Vec<Option<Member>>,
    /// It spares a fleet that was never split a pass over its workers.
    pub has_had_prefill_workers: bool,
    /// When each model last left a worker, or its worker left.
    departed: LruCache<ModelId, Duration>,
}

impl Default for Members {
    fn default() -> Self {
        Self {
            all: Vec::new(),
            has_had_prefill_workers: false,
            departed: LruCache::new(MAX_MODELS_REMEMBERED),
        }
    }
}

impl Members {
    pub fn iter(&self) -> impl Iterator<Item = (usize, &Member)> {
        self.all.iter().enumerate().filter_map(|(index, member)| Some((index, member.as_ref()?)))
    }

    /// Those that requests can be sent to whole.
    fn decoding(&self) -> impl Iterator<Item = (usize, &Member)> {
        self.iter().filter(|(_, member)| member.info.role == Role::Decode)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Member> {
        self.all.iter_mut().flatten()
    }

    pub fn get(&self, index: usize) -> Option<&Member> {
        self.all.get(index)?.as_ref()
    }

    pub fn get_mut(&mut self, index: usize) -> Option<&mut Member> {
        self.all.get_mut(index)?.as_mut()
    }

    pub fn insert(&mut self, index: usize, member: Member) {
        self.all.resize_with(self.all.len().max(index + 1), || None);
        self.all[index] = Some(member);
    }

    pub fn remove(&mut self, now: Duration, index: usize) {
        if let Some(member) = self.all[index].take() {
            self.note_departure(now, &member.info);
        }
    }

    /// Remembers the models on a list that is going out of force.
    pub fn note_departure(&mut self, now: Duration, old: &WorkerInfo) {
        for &(model, _) in old.models.iter().flat_map(|list| &*list.contexts) {
            self.departed.insert(model, now);
        }
    }

    /// Whether a model that no worker serves is one that a client shouldn't ask for again.
    pub fn is_unknown(&self, now: Duration, model: ModelId) -> bool {
        let is_expected_back = |&left: &Duration| now < left + MODEL_REMEMBERED_FOR;
        let is_prefilled = |(_, Member { info, .. }): (usize, &Member)| {
            info.role == Role::Prefill
                && info.models.is_some()
                && info.context_for(Some(model)).is_some()
        };
        self.decoding().next().is_some()
            && !self.iter().any(is_prefilled)
            && !self.departed.peek(&model).is_some_and(is_expected_back)
    }

    /// The other workers of a worker's pool that aren't on their way out.
    fn others_in_pool(&self, worker: &Member) -> impl Iterator<Item = &Member> {
        let all = self.all.iter().flatten().filter(|other| !other.state.is_withdrawn());
        all.filter(|other| other.info.pool == worker.info.pool && other.id != worker.id)
    }

    /// How the serving workers of the same pool are faring.
    pub fn peers_of(&self, worker: &Member) -> Peers {
        let serving = self.others_in_pool(worker).filter(|peer| peer.state == WorkerState::Serving);
        serving.take(MOST_PEERS).map(|peer| &peer.health.breaker).collect()
    }

    /// No more than half of a pool is ever out for errors, since so many failing at once points to
    /// the requests or to something that the workers share. A fleet can do without its prefill workers.
    pub fn may_take_out(&self, now: Duration, worker: &Member) -> bool {
        if worker.info.role == Role::Prefill {
            return true;
        }
        let is_out = |other: &&Member| other.health.breaker.is_out(now);
        let out = self.others_in_pool(worker).filter(is_out).count();
        2 * (out + 1) <= self.others_in_pool(worker).count() + 1
    }

    /// The least context that is longer than this worker's, if another of the model has stated one.
    pub fn longer_context(&self, worker: &Member, model: Option<ModelId>) -> Option<u32> {
        let longer = worker.info.context_for(model)?.checked_add(1)?;
        let mut contexts = self.decoding().filter_map(|(_, other)| other.info.context_for(model));
        contexts.any(|context| (longer..UNSTATED).contains(&context)).then_some(longer)
    }

    /// Also raises the request's least context as far as it needs and the fleet allows.
    pub fn reach(&self, now: Duration, request: &mut Request) -> Reach {
        let Needs { model, context, only, sglang, .. } = request.arrival.needs;
        let serving = || {
            self.decoding()
                .filter_map(|(index, one)| Some((index, one, one.info.context_for(model)?)))
        };
        let has_sglang = sglang && serving().any(|(_, member, _)| member.info.is_sglang);
        let has_only = only.is_some() && serving().any(|(_, member, _)| only == Some(member.id));
        for (_, member, stated) in serving() {
            if request.least_context >= context {
                break;
            }
            // A worker that hasn't stated a context is no better a last resort than one that has.
            if stated != UNSTATED && !member.may_lack_route(now, request) {
                request.least_context = request.least_context.max(context.min(stated));
            }
        }
        let is_first_try = request.failures.is_empty() && request.inherited.is_none();
        let mut reach = Reach { best: SmallVec::with_capacity(self.all.len()), ..Reach::default() };
        for (index, member, context) in serving() {
            reach.longest_context = reach.longest_context.max(Some(context));
            let is_suitable = if has_only {
                only == Some(member.id)
            } else {
                context >= request.least_context && (member.info.is_sglang || !has_sglang)
            };
            if !is_suitable
                || request.failures.iter().any(|failure| member.is_ruled_out_by(failure))
            {
                continue;
            }
            reach.suitable.insert(index);
            let fitness = match member.state {
                WorkerState::Serving if is_first_try && !member.has_caveats => Some(Fitness::Good),
                _ => member.fitness(now, request),
            };
            let Some(fitness) = fitness else { continue };
            if reach.fitness.is_none_or(|best| fitness < best) {
                reach.fitness = Some(fitness);
                reach.best.clear();
            }
            if reach.fitness == Some(fitness) {
                reach.best.push(index);
            }
        }
        reach
    }

    /// Those that are well, and could hand a request's KV to these decode workers. SGLang's protocol
    /// for that is another.
    pub fn prefill_workers(
        &self,
        now: Duration,
        request: &Request,
        decode: &[usize],
    ) -> SmallVec<[usize; 8]> {
        let mut decode = decode.iter().filter_map(|&index| self.get(index)).peekable();
        let pool = decode.peek().map(|first| first.info.pool.in_role(Role::Prefill));
        if !self.has_had_prefill_workers || decode.any(|member| member.info.is_sglang) {
            return SmallVec::new();
        }
        let Needs { model, prompt_tokens, .. } = request.arrival.needs;
        let is_usable = |(_, member): &(usize, &Member)| {
            Some(member.info.pool) == pool
                && member.info.role == Role::Prefill
                && !member.info.is_sglang
                && member.info.context_for(model) > Some(prompt_tokens)
                && member.fitness(now, request) == Some(Fitness::Good)
        };
        self.iter().filter(is_usable).map(|(index, _)| index).collect()
    }
}

impl Member {
    /// Whether the process that an attempt was sent to has gone since.
    pub fn has_died_since(&self, attempt: Attempt) -> bool {
        self.joined > attempt.dispatched || self.health.last_seen_dead > Some(attempt.dispatched)
    }

    fn is_ruled_out_by(&self, failure: &FailedAttempt) -> bool {
        let Health { last_passed_probe, last_seen_dead, .. } = *self.health;
        let is_back =
            Some(last_passed_probe) >= last_seen_dead && last_passed_probe > failure.ended;
        // The worker's own state says for how long it is busy.
        failure.attempt.worker == self.id
            && failure.error.blame() != Blame::Busy
            && !failure.error.is_of_a_transfer()
            && !(is_back && (failure.never_arrived() || self.has_died_since(failure.attempt)))
    }

    /// Workers of one pool most often have the same routes.
    fn may_lack_route(&self, now: Duration, request: &Request) -> bool {
        let was_lacking = |failure: &FailedAttempt| {
            failure.error.blame() == Blame::LacksRoute && failure.pool == self.info.pool
        };
        self.health.lacks_route(now, request.arrival.needs.route)
            || request.failures.iter().any(was_lacking)
    }

    /// `None` if it takes no new requests.
    fn fitness(&self, now: Duration, request: &Request) -> Option<Fitness> {
        let health = &*self.health;
        let is_avoided = || {
            let mut earlier = request.inherited.iter().flat_map(|earlier| &earlier.failures);
            earlier.any(|failure| failure.attempt.worker == self.id)
                || request.arrival.key.is_some_and(|key| health.is_limiting(now, key))
                || health.is_failing(now, || request.opening())
                || self.may_lack_route(now, request)
        };
        Some(match self.state {
            WorkerState::Draining | WorkerState::Leaving => return None,
            _ if health.lacks_route(now, request.arrival.needs.route) => Fitness::LacksRoute,
            WorkerState::Serving if is_avoided() => Fitness::Avoided,
            WorkerState::Serving => Fitness::Good,
            WorkerState::Down | WorkerState::Starting
                if request.has_waited() && !health.replied_lately(now) =>
            {
                Fitness::Absent
            }
            WorkerState::Resting => Fitness::Resting,
            WorkerState::Paused | WorkerState::Asleep => Fitness::Paused,
            _ => Fitness::Suspect,
        })
    }
}
