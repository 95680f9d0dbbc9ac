//! What the driver of a router that has replicas calls.

use std::time::Duration;

use super::{Picture, ReplicaId, Replicas, StateDelta};
use crate::routing::Router;

impl Router {
    /// From now on, the router keeps what its requests do for the next delta.
    pub(crate) fn share_as(&mut self, id: ReplicaId) {
        self.replicas = Some(Replicas::new(id));
    }

    /// When there is next something to tell the others. It may have passed.
    pub(crate) fn next_delta(&self) -> Option<Duration> {
        Some(self.replicas.as_ref()?.next_delta(&self.held))
    }

    pub(crate) fn delta(&mut self, now: Duration) -> Option<StateDelta> {
        self.catch_up(now);
        Some(self.replicas.as_mut()?.delta(now, &self.fleet, &self.held))
    }

    /// A delta that isn't `current` was sent while this router was not listening.
    pub(crate) fn hear(&mut self, now: Duration, delta: &StateDelta, is_current: bool) {
        self.catch_up(now);
        let mut picture = Picture { now, fleet: &mut self.fleet, policy: self.policy.as_mut() };
        if self.replicas.as_mut().is_some_and(|all| all.hear(delta, is_current, &mut picture)) {
            self.note_change(now);
        }
    }

    /// The other replicas that have been heard from lately.
    pub(crate) fn live_peers(&self) -> usize {
        self.replicas.as_ref().map_or(0, Replicas::live_peers)
    }
}
