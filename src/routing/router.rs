//! A policy, and the picture of the fleet that it decides from.

use std::time::Duration;

use super::picture::{NewBooking, Picture};
use super::replicas::{Replicas, Update};
use super::sessions::Turn;
use super::{
    Appraisal, Booking, Candidate, Choice, ConversationId, Event, Fact, HoldReason, Leg, Policy,
    PoolId, PrefillPlace, Queue, RequestId, Reuse, Role, Scene, SessionId, Shape, Waited, Worker,
    WorkerId, WorkerSet, slow_start,
};
use crate::prefix::hash_pair;

/// A request, as it is put to the policy.
pub(crate) struct Question<'a> {
    pub request: RequestId,
    pub shape: &'a Shape,
    pub conversation: ConversationId,
    pub arrived: Duration,
    pub waited: Waited,
    pub max_hold: Duration,
    /// The indices of the workers to choose from, in order. There is at least one.
    pub workers: &'a [usize],
    /// Likewise for those that could compute its prompt instead. There may be none.
    pub prefill_workers: &'a [usize],
}

pub(crate) enum Decision {
    Send(Selection),
    Hold { until: Duration, rank: Duration, reason: HoldReason, pool: PoolId, on: Option<usize> },
}

/// A worker that has been chosen, and its hit.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Chosen {
    pub worker: WorkerId,
    pub index: usize,
    pub hit: u32,
}

impl Chosen {
    fn of(candidate: &Candidate<'_>) -> Self {
        Self { worker: candidate.worker.id(), index: candidate.worker.index(), hit: candidate.hit }
    }
}

/// A decision that has not been booked yet.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Selection {
    pub decode: Chosen,
    pub prefill: Option<Chosen>,
    pub decision: &'static str,
    pub moved: bool,
    broke_a_tie: bool,
}

/// What the policy would do with a request, and why.
#[derive(Debug)]
#[non_exhaustive]
pub struct Explanation<'a> {
    /// What it would do. A request that would be split has its prefill worker named.
    pub choice: Choice,
    /// Each worker that the request may use, with the policy's view of it.
    pub appraisals: Vec<(Candidate<'a>, Appraisal)>,
}

pub(crate) struct Router {
    pub(super) policy: Box<dyn Policy>,
    /// It chooses among prefill workers in the other's place.
    pub prefill_policy: Option<Box<dyn Policy>>,
    pub(super) view: View,
    /// Something has happened that could change the policy's answer to a held request.
    pub has_changed: bool,
}

/// All that a scene is drawn from. The policy is apart, so that it can learn while one is open.
pub(super) struct View {
    pub picture: Picture,
    pub replicas: Option<Replicas>,
    seed: u64,
    /// Ties are broken by the seed, and not in rotation.
    draws_ties: bool,
    rotation: u64,
}

impl Router {
    pub fn new(policy: Box<dyn Policy>, max_sessions: usize, seed: u64, draws_ties: bool) -> Self {
        let mut picture = Picture::new(max_sessions);
        picture.index.pins_blocks_in_use = policy.pins_prompts_in_flight();
        let view = View { picture, replicas: None, seed, draws_ties, rotation: 0 };
        Self { policy, prefill_policy: None, view, has_changed: false }
    }

    /// Load, caches and sessions carry over.
    pub fn set_policy(&mut self, policy: Box<dyn Policy>) {
        self.view.picture.index.pins_blocks_in_use = policy.pins_prompts_in_flight();
        self.policy = policy;
    }

    /// Brings estimates up to date. Call it before anything else that takes a time.
    pub fn catch_up(&mut self, now: Duration) {
        let View { picture, replicas, .. } = &mut self.view;
        picture.expire_readings(now);
        self.policy.on_event(now, Event::Tick);
        let mut update = Update { now, picture, policy: self.policy.as_mut() };
        self.has_changed |= replicas.as_mut().is_some_and(|all| all.expire(&mut update));
        self.has_changed |= picture.assume_first_tokens(now, self.policy.as_mut());
    }

    /// When an estimate next changes with no fact to say so.
    pub fn next_change(&self) -> Option<Duration> {
        self.view.picture.next_assumed_first_token()
    }

    pub fn apply(&mut self, now: Duration, fact: Fact) {
        if let Some(replicas) = &mut self.view.replicas {
            replicas.note(now, &fact);
        }
        self.view.picture.apply(now, fact, self.policy.as_mut());
        self.has_changed = true;
    }

    /// The conversation that a request continues, or else the id of a new one.
    pub fn conversation_of(&self, request: RequestId, shape: &Shape) -> ConversationId {
        self.view.picture.sessions.identify(request, Turn::of(shape))
    }

    /// Ask it before the request is booked, which makes it its conversation's last.
    pub fn reuse(&self, conversation: ConversationId, shape: &Shape, at: Chosen) -> Reuse {
        self.view.picture.sessions.reuse(conversation, Turn::of(shape), at.worker, at.hit)
    }

    /// Asks the policy. If it wants a hold that isn't allowed, the lowest score is selected.
    pub fn decide(
        &mut self,
        now: Duration,
        question: &Question<'_>,
        queue: &Queue,
        may_hold: bool,
    ) -> Decision {
        let scene = self.view.scene(now, question, queue);
        let lowest = || scene.lowest(|candidate| self.policy.score(&scene, candidate));
        let choice = self.policy.choose(&scene);
        let (candidate, decision) = match choice {
            Choice::Send { worker, decision, .. } => {
                (scene.candidate(worker).unwrap_or_else(lowest), decision)
            }
            Choice::Hold { until, rank, reason, worker } if may_hold => {
                self.policy.on_event(now, Event::Held(&scene, choice));
                let on = worker.and_then(|worker| Some(scene.candidate(worker)?.worker.index()));
                let pool = scene.pool;
                self.view.picture.note_held(question.conversation, question.request);
                return Decision::Hold { until, rank, reason, pool, on };
            }
            Choice::Hold { .. } => (lowest(), "hold_limit"),
        };
        let prefill = self.prefill_candidate(&scene, candidate, choice);
        Decision::Send(Selection {
            decode: Chosen::of(candidate),
            prefill: prefill.map(Chosen::of),
            decision,
            moved: scene.tokens() > 0 && !candidate.is_home && !candidate.is_new_conversation,
            broke_a_tie: scene.tied.get() || scene.prefill_side().is_some_and(|it| it.tied.get()),
        })
    }

    fn policy_for(&self, role: Role) -> &dyn Policy {
        self.prefill_policy.as_deref().filter(|_| role == Role::Prefill).unwrap_or(&*self.policy)
    }

    /// `None` if the decode worker is to compute the prompt.
    fn prefill_candidate<'s, 'a>(
        &self,
        scene: &'s Scene<'a>,
        decode: &Candidate<'_>,
        choice: Choice,
    ) -> Option<&'s Candidate<'a>> {
        // A request that names no model may have been offered the decode workers of several.
        let pool = decode.worker.pool().in_role(Role::Prefill);
        let side = scene.prefill_side().filter(|side| side.pool == pool)?;
        let policy = self.policy_for(Role::Prefill);
        let worker = match choice {
            Choice::Send { prefill: PrefillPlace::Local, .. } => return None,
            Choice::Send { prefill: PrefillPlace::On(id), .. } if self.prefill_policy.is_none() => {
                Some(id)
            }
            _ => match policy.choose(side) {
                Choice::Send { worker, .. } => Some(worker),
                Choice::Hold { .. } => None,
            },
        };
        let chosen = worker.and_then(|worker| side.candidate(worker));
        Some(chosen.unwrap_or_else(|| side.lowest(|one| policy.score(side, one))))
    }

    /// Puts a request's load on the workers that were selected for it.
    pub fn book(&mut self, now: Duration, question: &Question<'_>, selection: Selection) {
        let Question { request, shape, conversation, .. } = *question;
        self.view.rotation += u64::from(selection.broke_a_tie);
        let mut book = |request, Chosen { worker, index: slot, hit }, shape: Shape| {
            if let Some(replicas) = &mut self.view.replicas {
                replicas.note(now, &Fact::Dispatched { request, worker, shape: shape.clone() });
            }
            let booking = NewBooking { request, slot, shape, hit, conversation };
            self.view.picture.book(now, booking, self.policy.as_mut());
        };
        let Some(prefill) = selection.prefill else {
            return book(request, selection.decode, shape.clone());
        };
        let first = Shape { leg: Leg::Prefill, shows_first_token: true, ..shape.clone() };
        book(request.prefill_leg(), prefill, first);
        let leg = Leg::Decode { prefill_worker: prefill.worker, prefill_hit: prefill.hit };
        book(request, selection.decode, Shape { leg, ..shape.clone() });
    }

    pub fn explain<'a>(
        &'a self,
        now: Duration,
        question: &Question<'_>,
        queue: &'a Queue,
    ) -> Explanation<'a> {
        let scene = self.view.scene(now, question, queue);
        let mut appraisals = Vec::new();
        for side in [&scene].into_iter().chain(scene.prefill_side()) {
            let policy = self.policy_for(side.role());
            appraisals.extend(side.candidates.iter().map(|one| (*one, policy.appraise(side, one))));
        }
        let mut choice = self.policy.choose(&scene);
        if let Choice::Send { worker, .. } = choice
            && let Some(decode) = scene.candidate(worker)
        {
            choice = choice.prefilling_on(self.prefill_candidate(&scene, decode, choice));
        }
        Explanation { choice, appraisals }
    }

    /// The waiting requests to put to the policy again, in order: see [`Queue::to_offer`].
    pub fn to_offer(
        &self,
        now: Duration,
        queue: &Queue,
        due_by: Duration,
        with_fronts: bool,
        idle: &WorkerSet,
    ) -> Vec<RequestId> {
        queue.to_offer(now, due_by, with_fronts, idle, &self.view.picture.ledger)
    }

    /// In index order.
    pub fn workers(&self) -> impl Iterator<Item = &Worker> {
        self.view.picture.workers.iter().map(|(_, worker)| worker)
    }

    pub fn worker(&self, id: WorkerId) -> Option<&Worker> {
        self.index_of(id).map(|slot| &self.view.picture.workers[slot])
    }

    pub fn index_of(&self, id: WorkerId) -> Option<usize> {
        self.view.picture.slots.get(&id).copied()
    }

    /// The tokens that a worker is thought to have cached.
    pub fn cached_tokens(&self, worker: &Worker) -> u64 {
        let occupancy = self.view.picture.index.occupancy(worker.slot);
        occupancy.idle + occupancy.in_use.min(worker.kv_tokens().into())
    }

    /// The prompts in flight on a worker, and those of its sessions that have lately fallen idle.
    pub fn working_set_tokens(&self, now: Duration, worker: &Worker) -> u64 {
        self.running_tokens(worker) + worker.working_set.idle_tokens(now)
    }

    /// The first of those two parts.
    pub fn running_tokens(&self, worker: &Worker) -> u64 {
        // The first count leaves out every shared prefix, and the second may be cut to the pool.
        let in_use = self.view.picture.index.occupancy(worker.slot).in_use;
        worker.working_set.in_flight.max(in_use)
    }

    /// The requests in flight whose prompts are longer than their workers' pools, and will be refused.
    pub fn oversized_bookings(&self) -> impl Iterator<Item = &Booking> {
        let bookings = self.view.picture.bookings.values();
        bookings.filter(|booking| booking.prefix.longest_prompt() > booking.kv_tokens)
    }

    pub fn knows_session(&self, session: SessionId) -> bool {
        let picture = &self.view.picture;
        picture.sessions.latest_home(session).is_some()
            || picture.sub_agents.of(session).next().is_some()
    }

    /// The number of conversations remembered.
    pub fn conversations(&self) -> usize {
        self.view.picture.sessions.len()
    }
}

impl View {
    fn scene<'a>(&'a self, now: Duration, question: &Question<'_>, queue: &'a Queue) -> Scene<'a> {
        let hits = self.picture.index.hits(&question.shape.prefix);
        let side =
            |role| self.side(now, question, queue, self.candidates(now, question, role, &hits));
        let mut scene = side(Role::Decode);
        if !question.prefill_workers.is_empty() {
            scene.prefill_side = Some(Box::new(side(Role::Prefill)));
        }
        scene
    }

    fn side<'a>(
        &'a self,
        now: Duration,
        question: &Question<'_>,
        queue: &'a Queue,
        candidates: Vec<Candidate<'a>>,
    ) -> Scene<'a> {
        let Question { shape, conversation, .. } = *question;
        let seed = hash_pair(self.seed, question.request.0);
        Scene {
            request: question.request,
            now,
            arrived: question.arrived,
            waited: question.waited,
            max_hold: question.max_hold,
            tokens: shape.prefix.tokens(),
            prefix: shape.prefix.clone(),
            sequences: shape.sequences,
            index: &self.picture.index,
            pool: candidates[0].worker.pool(),
            session: shape.session_in(conversation),
            conversation,
            class: shape.class,
            ledger: &self.picture.ledger,
            home: candidates.iter().position(|candidate| candidate.is_home),
            candidates,
            prefill_side: None,
            queue,
            held_elsewhere: self.replicas.as_ref().map_or(0, Replicas::held_elsewhere),
            seed,
            rotation: if self.draws_ties { seed } else { self.rotation },
            tied: false.into(),
            mean_requests: Default::default(),
            queue_range: Default::default(),
            outranked_on: Default::default(),
        }
    }

    fn candidates(
        &self,
        now: Duration,
        question: &Question<'_>,
        role: Role,
        hits: &[u32],
    ) -> Vec<Candidate<'_>> {
        let Picture { sessions, workers, .. } = &self.picture;
        let Shape { prefix, session, .. } = question.shape;
        let (slots, own_home) = match role {
            Role::Decode => (question.workers, sessions.home(question.conversation)),
            Role::Prefill => {
                (question.prefill_workers, sessions.prefill_home(question.conversation))
            }
        };
        let home = own_home.or_else(|| sessions.latest_home((*session)?));
        let mut candidates = Vec::from_iter(slots.iter().map(|&slot| Candidate {
            worker: &workers[slot],
            hit: hits[slot],
            uncached: prefix.tokens() - hits[slot],
            is_home: home == Some(workers[slot].id()),
            is_new_conversation: own_home.is_none(),
        }));
        if now < self.picture.slow_starts_end {
            slow_start::drop_those_at_their_share(&mut candidates, now);
        }
        candidates
    }
}
