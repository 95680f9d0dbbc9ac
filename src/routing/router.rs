//! The router, which passes facts to its picture of the fleet and sends, holds or refuses arrivals.

use std::time::Duration;

use super::fleet::{Fleet, Placement};
use super::held::{Held, HeldRequests, Queue, Wait, Waited, Waiting};
use super::replicas::{Picture, Replicas};
use super::sessions::Turn;
use super::view::View;
use super::{
    Answer, Arrival, Choice, Class, Dispatch, Explanation, Fact, HoldReason, Policy, RequestId,
    SessionId, Worker, WorkerId,
};

/// A policy that asks to be woken at once would otherwise spin its driver.
const SHORTEST_HOLD: Duration = Duration::from_millis(1);

/// The bounds and the seed of a [`Router`].
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct RouterSettings {
    /// Seeds [`Scene::random`].
    pub seed: u64,
    /// Break ties by the seed instead of in rotation.
    pub(crate) draw_ties: bool,
    /// Sessions remembered. The least recently used is forgotten first.
    pub max_sessions: usize,
    /// Requests held at once. Past this, a request goes to its lowest-scoring worker.
    pub max_held: usize,
    /// The longest that a request is held, whatever the policy wants.
    pub max_hold: Duration,
}

impl Default for RouterSettings {
    fn default() -> Self {
        Self {
            seed: 0,
            draw_ties: false,
            max_sessions: 50_000,
            max_held: 10_000,
            max_hold: Duration::from_secs(300),
        }
    }
}

/// A policy and the picture of the fleet that it decides from.
pub struct Router {
    pub(super) policy: Box<dyn Policy>,
    settings: RouterSettings,
    pub(super) fleet: Fleet,
    pub(super) held: HeldRequests,
    pub(super) replicas: Option<Replicas>,
    /// When the fleet first changed since held requests were last offered to the policy.
    changed_at: Option<Duration>,
    rotation: u64,
}

impl Router {
    /// A router with no workers.
    pub fn new(policy: Box<dyn Policy>, settings: RouterSettings) -> Self {
        let mut fleet = Fleet::new(settings.max_sessions);
        fleet.index.pins_blocks_in_use = policy.pins_prompts_in_flight();
        Self {
            policy,
            fleet,
            settings,
            held: HeldRequests::default(),
            replicas: None,
            changed_at: None,
            rotation: 0,
        }
    }

    /// Changes the policy. Load, caches and sessions carry over, and held requests fall due.
    pub fn set_policy(&mut self, now: Duration, policy: Box<dyn Policy>) {
        self.catch_up(now);
        self.fleet.index.pins_blocks_in_use = policy.pins_prompts_in_flight();
        self.policy = policy;
        for request in self.held.all() {
            if let Some(Held { arrival, wait }) = self.held.remove(request) {
                self.held.insert(Held { arrival, wait: Wait { until: now, ..wait } });
            }
        }
    }

    /// Updates the picture of the fleet.
    pub fn apply(&mut self, now: Duration, fact: Fact) {
        self.catch_up(now);
        if let Some(replicas) = &mut self.replicas {
            replicas.note(now, &fact);
        }
        self.fleet.apply(now, fact, self.policy.as_mut());
        self.note_change(now);
    }

    /// Decides where a request goes and, unless it is held, books it there.
    /// Its id must not be that of a request in flight.
    pub fn arrive(&mut self, now: Duration, arrival: Arrival) -> Answer {
        self.catch_up(now);
        self.offer(now, arrival, None)
    }

    /// Forgets a held request whose client has gone. Says whether it was still held.
    pub fn withdraw(&mut self, request: RequestId) -> bool {
        self.held.remove(request).is_some()
    }

    /// When to call [`poll`](Self::poll) next. `None` while nothing is held.
    pub fn next_wake(&self) -> Option<Duration> {
        let due = self.held.next_due()?;
        let sooner = [self.changed_at, self.fleet.next_assumed_first_token()];
        Some(sooner.into_iter().flatten().fold(due, Duration::min))
    }

    /// Offers held requests to the policy again, and returns those that are no longer held.
    pub fn poll(&mut self, now: Duration) -> Vec<(RequestId, Answer)> {
        self.catch_up(now);
        let mut answers = Vec::new();
        for request in self.held.to_offer(now, self.changed_at.take().is_some(), &self.fleet.ledger)
        {
            let Some(held) = self.held.remove(request) else { continue };
            match self.offer(now, held.arrival, Some(held.wait)) {
                Answer::Held => {}
                answer => answers.push((request, answer)),
            }
        }
        // Others have moved up to the front, where they may be released too.
        if !answers.is_empty() {
            self.note_change(now);
        }
        answers
    }

    /// Scores a request without booking it. `None` if it has no worker to go to.
    /// Call [`catch_up`](Self::catch_up) first if time has passed.
    pub fn explain(&self, now: Duration, arrival: &Arrival) -> Option<Explanation<'_>> {
        let Self { fleet, held, replicas, settings, rotation, .. } = self;
        let view = View { fleet, held, replicas: replicas.as_ref(), settings, rotation: *rotation };
        let scene = view.scene(now, Waited::default(), self.conversation_of(arrival), arrival)?;
        let scores = scene.candidates.iter().map(|c| (*c, self.policy.score(&scene, c))).collect();
        let terms = scene.candidates.iter().map(|c| self.policy.terms(&scene, c)).collect();
        let has_room = scene.candidates.iter().map(|c| self.policy.has_room(&scene, c)).collect();
        Some(Explanation { choice: self.policy.choose(&scene), scores, terms, has_room })
    }

    /// Brings estimates up to date. Every call that takes `&mut self` and a time does this too.
    pub fn catch_up(&mut self, now: Duration) {
        self.fleet.expire_readings(now);
        self.policy.advance(now);
        let mut picture = Picture { now, fleet: &mut self.fleet, policy: self.policy.as_mut() };
        let peer_died = self.replicas.as_mut().is_some_and(|all| all.expire(&mut picture));
        if self.fleet.assume_first_tokens(now, self.policy.as_mut()) || peer_died {
            self.note_change(now);
        }
    }

    /// Every worker, in index order.
    pub fn workers(&self) -> impl Iterator<Item = &Worker> {
        self.fleet.workers.iter().map(|(_, worker)| worker)
    }

    /// One worker.
    pub fn worker(&self, id: WorkerId) -> Option<&Worker> {
        self.fleet.slots.get(&id).map(|&slot| &self.fleet.workers[slot])
    }

    /// The tokens that a worker is thought to have cached.
    pub(crate) fn cached_tokens(&self, worker: &Worker) -> u64 {
        let occupancy = self.fleet.index.occupancy(worker.slot);
        occupancy.idle + occupancy.in_use.min(worker.kv_tokens().into())
    }

    /// The prompts in flight on a worker, and those of its sessions that have lately fallen idle.
    pub(crate) fn working_set_tokens(&self, now: Duration, worker: &Worker) -> u64 {
        // The first count leaves out every shared prefix, and the second may be cut to the pool.
        let in_use = self.fleet.index.occupancy(worker.slot).in_use;
        worker.working_set.in_flight.max(in_use) + worker.working_set.idle_tokens(now)
    }

    /// `None` unless the request is being held.
    pub(crate) fn waiting(&self, now: Duration, request: RequestId) -> Option<Waiting> {
        self.held.waiting(now, request)
    }

    /// The number of requests being held.
    pub fn held(&self) -> usize {
        self.held.len()
    }

    /// The number of those that wait for one reason.
    pub fn held_for(&self, reason: HoldReason) -> usize {
        let queues = self.held.lengths().filter(|(queue, _)| queue.reason == reason);
        queues.map(|(_, length)| length).sum()
    }

    pub(crate) fn knows_session(&self, session: SessionId) -> bool {
        self.fleet.sessions.latest_home(session).is_some()
    }

    /// The number of conversations remembered.
    pub(crate) fn sessions(&self) -> usize {
        self.fleet.sessions.len()
    }

    pub(super) fn note_change(&mut self, now: Duration) {
        if self.held.len() > 0 {
            self.changed_at.get_or_insert(now);
        }
    }

    /// When a request that was held, and that the policy would now send, may go.
    fn turn_of(&self, now: Duration, wait: Wait) -> Duration {
        match &self.replicas {
            Some(_) if wait.is_for_turn => wait.until,
            Some(replicas) => replicas.turn_of(now, wait.rank),
            None => now,
        }
    }

    /// The conversation that a request continues, or else the id of a new one.
    pub(crate) fn conversation_of(&self, arrival: &Arrival) -> SessionId {
        let turn = Turn { name: arrival.session, prefix: &arrival.prefix };
        self.fleet.sessions.identify(arrival.request, turn)
    }

    fn offer(&mut self, now: Duration, arrival: Arrival, so_far: Option<Wait>) -> Answer {
        let unheld = Waited { in_all: arrival.held_before, ..Waited::default() };
        let waited = so_far.map_or(unheld, |wait| wait.waited_by(now));
        let conversation = match so_far {
            // Under a name, another request may have gone on with its conversation meanwhile.
            Some(wait) if arrival.session.is_none() => wait.conversation,
            _ => self.conversation_of(&arrival),
        };
        let (fleet, held, settings) = (&self.fleet, &self.held, &self.settings);
        let replicas = self.replicas.as_ref();
        let view = View { fleet, held, replicas, settings, rotation: self.rotation };
        let Some(scene) = view.scene(now, waited, conversation, &arrival) else {
            return Answer::NoWorker;
        };
        let deadline = now.saturating_add(self.settings.max_hold.saturating_sub(waited.in_all));
        let may_hold =
            arrival.may_be_held && now < deadline && self.held.len() < self.settings.max_held;
        let lowest = || scene.lowest(|candidate| self.policy.score(&scene, candidate));
        let choice = self.policy.choose(&scene);
        let (candidate, decision) = match choice {
            Choice::Send { worker, decision } => {
                if let Some(wait) = so_far
                    && let until = self.turn_of(now, wait).min(deadline)
                    && now < until
                {
                    drop(scene);
                    let wait = Wait { until, is_for_turn: true, ..wait };
                    self.held.insert(Held { arrival, wait });
                    return Answer::Held;
                }
                (scene.candidate(worker).unwrap_or_else(lowest), decision)
            }
            Choice::Hold { until, rank, reason, worker } if may_hold => {
                self.policy.observe_held(&scene, choice);
                let wait = Wait {
                    conversation,
                    queue: Queue { pool: scene.pool, reason, worker, tenant: arrival.class.tenant },
                    until: until.max(now + SHORTEST_HOLD).min(deadline),
                    rank,
                    offered: now,
                    waited,
                    is_for_turn: false,
                };
                drop(scene);
                self.held.insert(Held { arrival, wait });
                return Answer::Held;
            }
            Choice::Hold { .. } => (lowest(), "hold_limit"),
        };
        let dispatch = Dispatch {
            worker: candidate.worker.id(),
            decision,
            predicted_hit: candidate.hit,
            session: scene.session(),
            conversation,
            held_for: waited.in_all,
            held_for_room: waited.for_room,
            held_for_prefill: waited.for_prefill,
            moved: scene.tokens() > 0
                && !candidate.is_home
                && fleet.sessions.home(conversation).is_some(),
        };
        let (slot, tied) = (candidate.worker.slot, scene.tied.get());
        drop(scene);
        self.rotation += u64::from(tied);
        self.book(now, arrival, slot, dispatch);
        Answer::Send(dispatch)
    }

    fn book(&mut self, now: Duration, arrival: Arrival, slot: usize, dispatch: Dispatch) {
        let Arrival { request, prefix, session, streamed, sequences, class, .. } = arrival;
        if let Some(replicas) = &mut self.replicas {
            let (worker, prefix) = (dispatch.worker, prefix.clone());
            replicas.note(now, &Fact::Dispatched { request, worker, prefix, session, streamed });
            if class != Class::default() {
                replicas.note(now, &Fact::Classified { request, class });
            }
        }
        let placement = Placement {
            request,
            slot,
            prefix,
            sequences,
            hit: dispatch.predicted_hit,
            name: session,
            conversation: dispatch.conversation,
            class,
            streamed,
        };
        self.fleet.book(now, placement, self.policy.as_mut());
    }
}
