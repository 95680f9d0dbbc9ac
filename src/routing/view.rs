//! Draws a request's scene from the router's state.

use std::time::Duration;

use super::fleet::Fleet;
use super::held::{HeldRequests, Waited};
use super::replicas::Replicas;
use super::{Arrival, Candidate, RouterSettings, Scene, SessionId, Standing, slow_start};
use crate::prefix::hash_pair;

/// All of a router but its policy, which may then change while a scene is open.
#[derive(Clone, Copy)]
pub(super) struct View<'a> {
    pub fleet: &'a Fleet,
    pub held: &'a HeldRequests,
    pub replicas: Option<&'a Replicas>,
    pub settings: &'a RouterSettings,
    pub rotation: u64,
}

impl<'a> View<'a> {
    /// `None` if the request has no worker to go to.
    pub fn scene(
        self,
        now: Duration,
        waited: Waited,
        conversation: SessionId,
        arrival: &Arrival,
    ) -> Option<Scene<'a>> {
        let candidates = self.candidates(now, conversation, arrival);
        let pool = candidates.first()?.worker.pool();
        let seed = hash_pair(self.settings.seed, arrival.request.0);
        Some(Scene {
            now,
            waited,
            max_hold: self.settings.max_hold,
            tokens: arrival.prefix.tokens(),
            prefix: arrival.prefix.clone(),
            sequences: arrival.sequences,
            index: &self.fleet.index,
            pool,
            session: arrival.session.unwrap_or(conversation),
            conversation,
            class: arrival.class,
            ledger: &self.fleet.ledger,
            candidates,
            held: self.held,
            held_elsewhere: self.replicas.map_or(0, Replicas::held_elsewhere),
            seed,
            rotation: if self.settings.draw_ties { seed } else { self.rotation },
            tied: false.into(),
            mean_requests: Default::default(),
            queue_range: Default::default(),
        })
    }

    fn candidates(
        self,
        now: Duration,
        conversation: SessionId,
        arrival: &Arrival,
    ) -> Vec<Candidate<'a>> {
        let Arrival { prefix, allowed, .. } = arrival;
        let own_home = self.fleet.sessions.home(conversation);
        let home = own_home.or_else(|| self.fleet.sessions.latest_home(arrival.session?));
        let hits = self.fleet.index.hits(prefix);
        let mut candidates = Vec::with_capacity(self.fleet.workers.len());
        for standing in [Standing::Serving, Standing::Suspect] {
            let workers = self.fleet.workers.iter().map(|(_, worker)| worker);
            let usable = workers.filter(|w| w.standing == standing && allowed.admits(w.id()));
            candidates.extend(usable.map(|worker| Candidate {
                worker,
                hit: hits[worker.slot],
                uncached: prefix.tokens() - hits[worker.slot],
                is_home: home == Some(worker.id()),
                is_new_conversation: own_home.is_none(),
            }));
            if !candidates.is_empty() {
                break;
            }
        }
        slow_start::drop_those_at_their_share(&mut candidates, now);
        candidates
    }
}
