//! What the driver of a router that has replicas calls.

use std::time::Duration;

use super::{Bulletin, Picture, ReplicaId, Replicas};
use crate::routing::Router;

impl Router {
    /// From now on, the router keeps what its requests do for the next bulletin.
    pub(crate) fn share_as(&mut self, id: ReplicaId) {
        self.replicas = Some(Replicas::new(id));
    }

    /// When there is next something to tell the others. It may have passed.
    pub(crate) fn next_bulletin(&self) -> Option<Duration> {
        Some(self.replicas.as_ref()?.next_bulletin(&self.held))
    }

    pub(crate) fn bulletin(&mut self, now: Duration) -> Option<Bulletin> {
        self.catch_up(now);
        Some(self.replicas.as_mut()?.bulletin(now, &self.fleet, &self.held))
    }

    /// A bulletin that isn't `current` was sent while this router was not listening.
    pub(crate) fn hear(&mut self, now: Duration, bulletin: &Bulletin, is_current: bool) {
        self.catch_up(now);
        let mut picture = Picture { now, fleet: &mut self.fleet, policy: self.policy.as_mut() };
        if self.replicas.as_mut().is_some_and(|all| all.hear(bulletin, is_current, &mut picture)) {
            self.note_change(now);
        }
    }

    /// The other replicas that have been heard from lately.
    pub(crate) fn live_peers(&self) -> usize {
        self.replicas.as_ref().map_or(0, Replicas::live_peers)
    }
}
