//! The replicas in front of a simulated fleet, and the deltas on their way between them.

use std::collections::VecDeque;
use std::time::Duration;

use crate::dispatch::{Answer, DispatchSettings, Dispatcher, Timeouts};
use crate::prefix::{BytesPerToken, hash_pair};
use crate::routing::{Policy, ReplicaId, RequestId, StateDelta};
use crate::run::Replication;

pub(super) struct Replica {
    pub dispatcher: Dispatcher,
    pub bytes_per_token: BytesPerToken,
}

pub(crate) struct Routers {
    pub(super) replicas: Vec<Replica>,
    delay: Duration,
    /// As they would lie in Redis, with when each arrives.
    deltas: VecDeque<(Duration, Vec<u8>)>,
    pub(super) seed: u64,
    pub(super) timeouts: Timeouts,
}

impl Routers {
    #[cfg(test)]
    pub fn new(
        policy: &crate::routing::PolicySpec,
        settings: DispatchSettings,
        replication: Replication,
    ) -> Self {
        Self::with(|_| Some(policy.build()), settings, replication).unwrap()
    }

    /// `build` makes each replica's policy from its seed, if it can.
    pub fn with(
        build: impl Fn(u64) -> Option<Box<dyn Policy>>,
        settings: DispatchSettings,
        replication: Replication,
    ) -> Option<Self> {
        let replica = |number: u64| {
            let seed = settings.seed.wrapping_add(number << 32);
            let mut dispatcher =
                Dispatcher::new(build(seed)?, DispatchSettings { seed, ..settings });
            if replication.replicas > 1 && replication.delay_ms.is_some() {
                dispatcher.share_as(ReplicaId(number));
            }
            Some(Replica { dispatcher, bytes_per_token: BytesPerToken::default() })
        };
        Some(Self {
            replicas: (0..replication.replicas.into()).map(replica).collect::<Option<_>>()?,
            delay: Duration::from_secs_f64(replication.delay_ms.unwrap_or(0.0) / 1000.0),
            deltas: VecDeque::new(),
            seed: settings.seed,
            timeouts: settings.timeouts,
        })
    }

    /// The replica that a request comes through, as a load balancer that knows nothing picks it.
    pub(super) fn of(&mut self, request: RequestId) -> &mut Replica {
        let draw = hash_pair(!request.0, self.seed) % self.replicas.len() as u64;
        &mut self.replicas[draw as usize]
    }

    pub(super) fn dispatchers(&mut self) -> impl Iterator<Item = &mut Dispatcher> {
        self.replicas.iter_mut().map(|replica| &mut replica.dispatcher)
    }

    /// When a waiting request may next be answered.
    pub(super) fn next_wake(&self) -> Option<Duration> {
        self.replicas.iter().filter_map(|replica| replica.dispatcher.next_wake()).min()
    }

    pub(super) fn poll(&mut self, now: Duration) -> Vec<(RequestId, Answer)> {
        let is_due = |one: &&mut Dispatcher| one.next_wake().is_some_and(|wake| wake <= now);
        self.dispatchers().filter(is_due).flat_map(|dispatcher| dispatcher.poll(now)).collect()
    }

    /// When a delta is next sent or heard. Replicas that share never stop sending.
    pub(super) fn next_exchange(&self) -> Option<Duration> {
        let sendings = self.replicas.iter().filter_map(|replica| replica.dispatcher.next_delta());
        sendings.chain(self.deltas.front().map(|&(arrival, _)| arrival)).min()
    }

    pub(super) fn exchange(&mut self, now: Duration) {
        for Replica { dispatcher, .. } in &mut self.replicas {
            if dispatcher.next_delta().is_some_and(|due| due <= now) {
                let sent = dispatcher.delta(now).map(|delta| (now + self.delay, delta.encode()));
                self.deltas.extend(sent);
            }
        }
        while let Some((_, bytes)) = self.deltas.pop_front_if(|(arrival, _)| *arrival <= now) {
            let delta = StateDelta::decode(&bytes).expect("a replica can read what another wrote");
            self.dispatchers().for_each(|dispatcher| dispatcher.hear(now, &delta, true));
        }
    }
}
