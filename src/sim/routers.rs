//! The replicas in front of a simulated fleet, and the deltas on their way between them.

use std::collections::VecDeque;
use std::time::Duration;

use crate::prefix::hash_pair;
use crate::routing::{
    Answer, Fact, PolicySpec, ReplicaId, RequestId, Router, RouterSettings, StateDelta,
};
use crate::run::Replication;

pub(crate) struct Routers {
    replicas: Vec<Router>,
    delay: Duration,
    /// With when each arrives.
    deltas: VecDeque<(Duration, StateDelta)>,
    pub(super) seed: u64,
}

impl Routers {
    pub fn new(policy: &PolicySpec, settings: RouterSettings, replication: Replication) -> Self {
        let replica = |number: u64| {
            let seed = settings.seed.wrapping_add(number << 32);
            let mut router = Router::new(policy.build(), RouterSettings { seed, ..settings });
            if replication.replicas > 1 && replication.delay_ms.is_some() {
                router.share_as(ReplicaId(number));
            }
            router
        };
        Self {
            replicas: (0..replication.replicas.into()).map(replica).collect(),
            delay: Duration::from_secs_f64(replication.delay_ms.unwrap_or(0.0) / 1000.0),
            deltas: VecDeque::new(),
            seed: settings.seed,
        }
    }

    /// The replica that a request comes through, as a load balancer that knows nothing picks it.
    pub(super) fn of(&mut self, request: RequestId) -> &mut Router {
        let draw = hash_pair(!request.0, self.seed) % self.replicas.len() as u64;
        &mut self.replicas[draw as usize]
    }

    pub(super) fn tell_all(&mut self, now: Duration, fact: &Fact) {
        self.replicas.iter_mut().for_each(|router| router.apply(now, fact.clone()));
    }

    /// When a held request may next be released.
    pub(super) fn next_wake(&self) -> Option<Duration> {
        self.replicas.iter().filter_map(Router::next_wake).min()
    }

    pub(super) fn poll(&mut self, now: Duration) -> Vec<(RequestId, Answer)> {
        let is_due = |router: &&mut Router| router.next_wake().is_some_and(|wake| wake <= now);
        self.replicas.iter_mut().filter(is_due).flat_map(|router| router.poll(now)).collect()
    }

    /// When a delta is next sent or heard. Replicas that share never stop sending.
    pub(super) fn next_exchange(&self) -> Option<Duration> {
        let sendings = self.replicas.iter().filter_map(Router::next_delta);
        sendings.chain(self.deltas.front().map(|&(arrival, _)| arrival)).min()
    }

    pub(super) fn exchange(&mut self, now: Duration) {
        for router in &mut self.replicas {
            if router.next_delta().is_some_and(|due| due <= now) {
                self.deltas.extend(router.delta(now).map(|sent| (now + self.delay, sent)));
            }
        }
        while let Some((_, delta)) = self.deltas.pop_front_if(|(arrival, _)| *arrival <= now) {
            self.replicas.iter_mut().for_each(|router| router.hear(now, &delta, true));
        }
    }
}
