//! The router's part in sharing with replicas.

use std::time::Duration;

use super::{ReplicaId, Replicas, StateDelta, Update};
use crate::routing::{Queue, Router};

impl Router {
    /// From now on, the router keeps what its requests do for the next delta.
    pub fn share_as(&mut self, id: ReplicaId) {
        self.view.replicas = Some(Replicas::new(id));
    }

    /// When there is next something to tell the others. It may have passed.
    pub fn next_delta(&self, queue: &Queue) -> Option<Duration> {
        Some(self.view.replicas.as_ref()?.next_delta(queue))
    }

    pub fn delta(&mut self, now: Duration, queue: &Queue) -> Option<StateDelta> {
        Some(self.view.replicas.as_mut()?.delta(now, &self.view.picture, queue))
    }

    /// A delta that isn't `current` was sent while this router was not listening.
    pub fn hear(&mut self, now: Duration, delta: &StateDelta, is_current: bool) {
        let Some(replicas) = &mut self.view.replicas else { return };
        let mut update = Update { now, picture: &mut self.view.picture, policy: &mut *self.policy };
        self.has_changed |= replicas.hear(delta, is_current, &mut update);
    }

    /// When a held request of this rank may go, now that the policy would send it.
    pub fn turn_of(&self, now: Duration, rank: Duration) -> Duration {
        self.view.replicas.as_ref().map_or(now, |replicas| replicas.turn_of(now, rank))
    }

    /// The other replicas that have been heard from lately.
    pub fn live_peers(&self) -> usize {
        self.view.replicas.as_ref().map_or(0, Replicas::live_peers)
    }
}
