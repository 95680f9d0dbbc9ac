//! The router, which passes facts to its picture of the fleet and sends, holds or refuses arrivals.

use std::time::Duration;

use super::easing;
use super::fleet::{Fleet, Placement};
use super::held::{Held, HeldRequests, Wait};
use super::replicas::{Picture, Replicas};
use super::{
    Answer, Arrival, Candidate, Choice, Dispatch, Explanation, Fact, Policy, RequestId, Scene,
    SessionId, Standing, Worker, WorkerId,
};
use crate::prefix::hash_pair;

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
        Self {
            policy,
            fleet: Fleet::new(settings.max_sessions),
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
        for request in self.held.to_offer(now, self.changed_at.take().is_some()) {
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
        let scene = self.scene(now, now, self.session_of(arrival), arrival)?;
        let scores = scene.candidates.iter().map(|c| (*c, self.policy.score(&scene, c))).collect();
        Some(Explanation { choice: self.policy.choose(&scene), scores })
    }

    /// Brings estimates up to date. Every call that takes `&mut self` and a time does this too.
    pub fn catch_up(&mut self, now: Duration) {
        self.fleet.expire_readings(now);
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
        self.fleet.index.cached_tokens(worker.slot)
    }

    /// The number of requests being held.
    pub fn held(&self) -> usize {
        self.held.len()
    }

    /// The number of sessions remembered.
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

    fn session_of(&self, Arrival { request, prefix, session, .. }: &Arrival) -> SessionId {
        self.fleet.session_of(*request, prefix, *session)
    }

    fn offer(&mut self, now: Duration, arrival: Arrival, so_far: Option<Wait>) -> Answer {
        let (since, session) = match so_far {
            Some(wait) => (wait.since, wait.session),
            None => (now.saturating_sub(arrival.held_before), self.session_of(&arrival)),
        };
        let Some(scene) = self.scene(now, since, session, &arrival) else {
            return Answer::NoWorker;
        };
        let deadline = since.saturating_add(self.settings.max_hold);
        let may_hold =
            arrival.may_be_held && now < deadline && self.held.len() < self.settings.max_held;
        let lowest = || scene.lowest(|candidate| self.policy.score(&scene, candidate));
        let (candidate, decision) = match self.policy.choose(&scene) {
            Choice::Send { worker, decision } => {
                if let Some(wait) = so_far
                    && let until = self.turn_of(now, wait).min(deadline)
                    && now < until
                {
                    let wait = Wait { until, is_for_turn: true, ..wait };
                    self.held.insert(Held { arrival, wait });
                    return Answer::Held;
                }
                let chosen = scene.candidates.iter().find(|c| c.worker.id() == worker);
                (chosen.unwrap_or_else(lowest), decision)
            }
            Choice::Hold { until, rank } if may_hold => {
                let until = until.max(now + SHORTEST_HOLD).min(deadline);
                drop(scene);
                self.policy.observe_hold(now, session);
                let wait = Wait { session, since, until, rank, is_for_turn: false };
                self.held.insert(Held { arrival, wait });
                return Answer::Held;
            }
            Choice::Hold { .. } => (lowest(), "hold_limit"),
        };
        let dispatch = Dispatch {
            worker: candidate.worker.id(),
            decision,
            predicted_hit: candidate.hit,
            session,
            held_for: scene.waited,
        };
        let placement = Placement {
            request: arrival.request,
            slot: candidate.worker.slot,
            prefix: arrival.prefix,
            hit: candidate.hit,
            session,
            session_inferred: arrival.session.is_none(),
            streamed: arrival.streamed,
        };
        self.rotation += u64::from(scene.tied.get());
        if let Some(replicas) = &mut self.replicas {
            let Arrival { request, session, streamed, .. } = arrival;
            let (worker, prefix) = (dispatch.worker, placement.prefix.clone());
            replicas.note(now, &Fact::Dispatched { request, worker, prefix, session, streamed });
        }
        self.fleet.book(now, placement, self.policy.as_mut());
        Answer::Send(dispatch)
    }

    fn scene(
        &self,
        now: Duration,
        since: Duration,
        session: SessionId,
        arrival: &Arrival,
    ) -> Option<Scene<'_>> {
        let Arrival { request, prefix, allowed, .. } = arrival;
        let home = self.fleet.sessions.home(session);
        let hits = self.fleet.index.hits(prefix);

        let mut candidates = Vec::with_capacity(self.fleet.workers.len());
        for standing in [Standing::Serving, Standing::Suspect] {
            let usable =
                self.workers().filter(|w| w.standing == standing && allowed.admits(w.id()));
            candidates.extend(usable.map(|worker| Candidate {
                worker,
                hit: hits[worker.slot],
                uncached: prefix.tokens() - hits[worker.slot],
                is_home: home == Some(worker.id()),
            }));
            if !candidates.is_empty() {
                break;
            }
        }
        easing::drop_those_at_their_share(&mut candidates, now);
        let seed = hash_pair(self.settings.seed, request.0);
        (!candidates.is_empty()).then(|| Scene {
            now,
            waited: now.saturating_sub(since),
            tokens: prefix.tokens(),
            session,
            candidates,
            held: self.held.len() + self.replicas.as_ref().map_or(0, Replicas::held_elsewhere),
            seed,
            rotation: if self.settings.draw_ties { seed } else { self.rotation },
            tied: false.into(),
            mean_requests: Default::default(),
            queue_range: Default::default(),
        })
    }
}
