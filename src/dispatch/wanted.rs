//! How many workers each pool should have, for an autoscaler to follow.
//!
//! A pool needs enough memory and enough time, and wants the workers for whichever takes more.
//! Both count the requests that are held, which no engine's gauge can see.

use std::collections::BTreeMap;
use std::time::Duration;

use foldhash::HashMap;

use super::Dispatcher;
use crate::routing::{Backlog, Backlogs, Held, PoolId, Role, WorkerId};

/// The share of the caches that the working set may fill. The rest is for replies, for an uneven
/// spread, and for sessions that are idle for longer than the working set counts them.
const MEMORY_TARGET: f64 = 0.7;
/// The share of the workers' time that prefill and batching may take. At a half, tokens come at half
/// the speed of an idle worker's.
const TIME_TARGET: f64 = 0.5;
/// Prefills that wait should be worked off in this time.
const CATCH_UP_SECONDS: f64 = 30.0;
/// The time constant of the averages. One long prompt is then no reason for a worker.
const RISE_SECONDS: f64 = 12.0;
/// A worker takes minutes to come back, and its cache is lost.
const FALL_HALF_LIFE_SECONDS: f64 = 120.0;
/// So many pools with no worker are kept, and for so long, so that a gauge outlasts a restart.
const MOST_EMPTY_POOLS: usize = 16;
const EMPTY_POOL_KEPT: Duration = Duration::from_secs(3600);

/// One pool at one instant, summed over its workers.
#[derive(Debug, Default)]
struct Reading {
    workers: f64,
    kv_tokens: f64,
    cache_tokens: f64,
    working_set_tokens: f64,
    /// Those that must be on a GPU, whatever a CPU tier holds.
    running_tokens: f64,
    /// Since the last reading.
    prefill_done_seconds: f64,
    prefill_pending_seconds: f64,
    decode_load: f64,
    held: Backlog,
}

/// Each figure is in workers.
#[derive(Debug, Default)]
struct Need {
    prefill: f64,
    memory: f64,
    decode_and_backlog: f64,
    peak: f64,
    last_read: Duration,
}

impl Need {
    fn take(&mut self, reading: &Reading, elapsed: f64) {
        let Reading { workers, held, .. } = *reading;
        let weight = 1.0 - (-elapsed / RISE_SECONDS).exp();
        let follow = |mean: &mut f64, value: f64| *mean += weight * (value - *mean);
        let filling = |tokens: f64, room: f64| workers * tokens / (MEMORY_TARGET * room.max(1.0));

        let kept = filling(reading.working_set_tokens + held.tokens as f64, reading.cache_tokens);
        follow(&mut self.memory, kept.max(filling(reading.running_tokens, reading.kv_tokens)));

        follow(&mut self.prefill, reading.prefill_done_seconds / elapsed);
        let decode = reading.decode_load * (1.0 - self.prefill / workers).max(0.0);
        let waiting = reading.prefill_pending_seconds + held.prefill_ms as f64 / 1000.0;
        follow(&mut self.decode_and_backlog, decode + waiting / CATCH_UP_SECONDS);

        let time = (self.prefill + self.decode_and_backlog) / TIME_TARGET;
        self.peak = self.peak.max(self.memory).max(time);
    }
}

/// Follows a dispatcher that it is shown every [`INTERVAL`](Self::INTERVAL) or so.
#[derive(Debug, Default)]
pub(crate) struct WorkersWanted {
    pools: BTreeMap<(PoolId, Role), Need>,
    odometers: HashMap<WorkerId, f64>,
    last_sample: Option<Duration>,
}

impl WorkersWanted {
    pub const INTERVAL: Duration = Duration::from_secs(1);

    pub fn sample(&mut self, now: Duration, dispatcher: &Dispatcher) {
        let elapsed = self.last_sample.map_or(Self::INTERVAL, |last| now.saturating_sub(last));
        if elapsed.is_zero() {
            return;
        }
        self.last_sample = Some(now);
        let elapsed = elapsed.as_secs_f64();
        for need in self.pools.values_mut() {
            need.peak *= (-elapsed / FALL_HALF_LIFE_SECONDS).exp2();
        }
        for (pool, reading) in self.read(now, dispatcher) {
            let need = self.pools.entry(pool).or_default();
            need.last_read = now;
            need.take(&reading, elapsed);
        }
        self.forget_empty_pools(now);
    }

    /// By each model's pool, and role. It is never under 1.
    pub fn of_each_pool(&self) -> impl Iterator<Item = ((PoolId, Role), u32)> {
        self.pools.iter().map(|(&pool, need)| (pool, (need.peak.ceil() as u32).max(1)))
    }

    fn read(
        &mut self,
        now: Duration,
        dispatcher: &Dispatcher,
    ) -> BTreeMap<(PoolId, Role), Reading> {
        let router = dispatcher.router();
        let before = std::mem::take(&mut self.odometers);
        let mut readings = BTreeMap::<_, Reading>::new();
        // No number of workers would serve these, and one can look like hours of work.
        let mut oversized = HashMap::<WorkerId, (u64, f64)>::default();
        for booking in router.oversized_bookings() {
            let (tokens, seconds) = oversized.entry(booking.worker()).or_default();
            *tokens += u64::from(booking.own_tokens);
            *seconds += booking.prefill_seconds;
        }
        for worker in router.workers() {
            let (tokens, seconds) = oversized.remove(&worker.id()).unwrap_or_default();
            let odometer = worker.compute_odometer;
            self.odometers.insert(worker.id(), odometer);
            let reading =
                readings.entry((worker.pool().in_role(worker.role()), worker.role())).or_default();
            reading.workers += 1.0;
            reading.kv_tokens += f64::from(worker.kv_tokens());
            reading.cache_tokens += f64::from(worker.cache_tokens());
            reading.working_set_tokens += (router.working_set_tokens(now, worker) - tokens) as f64;
            reading.running_tokens += (router.running_tokens(worker) - tokens) as f64;
            reading.prefill_done_seconds +=
                (odometer - before.get(&worker.id()).unwrap_or(&0.0)).max(0.0);
            reading.prefill_pending_seconds += (worker.backlog_seconds(now) - seconds).max(0.0);
            reading.decode_load += worker.decode_load();
        }
        for (pool, backlog) in dispatcher.backlogs(now).iter().chain(router.backlogs_elsewhere()) {
            // Prefill workers would compute the prompts, and decode workers would have to keep them.
            let mut backlog = *backlog;
            if let Some(reading) = readings.get_mut(&(*pool, Role::Prefill)) {
                reading.held.add(Backlog { tokens: 0, ..backlog });
                backlog.prefill_ms = 0;
            }
            if let Some(reading) = readings.get_mut(&(*pool, Role::Decode)) {
                reading.held.add(backlog);
            }
        }
        readings
    }

    /// Workers pass through the default pool until they have listed their models, so it isn't kept.
    fn forget_empty_pools(&mut self, now: Duration) {
        let mut kept = 0;
        self.pools.retain(|&(pool, _), need| {
            if need.last_read == now {
                return true;
            }
            kept += 1;
            pool != PoolId::default()
                && now < need.last_read + EMPTY_POOL_KEPT
                && kept <= MOST_EMPTY_POOLS
        });
    }
}

impl Dispatcher {
    /// More workers would not help the requests that wait for a slot or through a pause.
    pub(super) fn backlogs(&self, now: Duration) -> Backlogs {
        let held = self.queue.held_for_pools().filter_map(|(id, pool)| {
            let request = self.requests.get(&id)?;
            let tokens = request.arrival.prefix.tokens();
            Some(Held { pool, conversation: request.conversation, tokens })
        });
        self.router.backlogs_of(now, held)
    }
}
