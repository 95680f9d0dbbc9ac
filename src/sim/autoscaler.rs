//! Starts and drains simulated workers, as Kubernetes' HorizontalPodAutoscaler would.

use std::collections::VecDeque;
use std::time::Duration;

use super::Simulation;
use super::agenda::{Step, Timer};
use crate::dispatch::{DispatchSettings, WorkersWanted};
use crate::engine::Engine;
use crate::run::{Autoscale, FleetSizes, ScalingRule, seconds};
use crate::scenario::Change;

/// Kubernetes' defaults.
const SYNC_PERIOD: Duration = Duration::from_secs(15);
const TOLERANCE: f64 = 0.1;
const LEAST_STEP_UP: usize = 4;
/// As the manual sets it.
const SCALE_DOWN_WINDOW: Duration = Duration::from_secs(60);
/// What one worker stands for under the rules on engines' gauges.
const WAITING_PER_WORKER: f64 = 5.0;
const KV_USAGE_PER_WORKER: f64 = 0.8;

/// The recommendations of the last window, from which the number of replicas follows.
#[derive(Debug, Default)]
struct Recommendations(VecDeque<(Duration, usize)>);

impl Recommendations {
    /// `demand` is in workers.
    fn replicas(&mut self, now: Duration, current: usize, demand: f64) -> usize {
        let is_near = (demand / current as f64 - 1.0).abs() <= TOLERANCE;
        let advised = if is_near { current } else { demand.ceil() as usize };
        self.0.retain(|&(at, _)| now < at + SCALE_DOWN_WINDOW);
        self.0.push_back((now, advised));
        let highest = self.0.iter().map(|&(_, advised)| advised).fold(0, usize::max);
        advised.min(current + current.max(LEAST_STEP_UP)).max(highest.min(current))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Pod {
    Absent,
    Starting { ready_at: Duration },
    Ready,
    Draining,
}

pub(super) struct Autoscaler<'a> {
    settings: Autoscale,
    /// By worker.
    pods: Vec<Pod>,
    /// By replica.
    gauges: Vec<WorkersWanted>,
    recommendations: Recommendations,
    next_sync: Duration,
    timer: Timer,
    sizes: &'a mut FleetSizes,
}

impl<'a> Simulation<'a> {
    /// The fleet begins at its least, and notes its sizes as it goes.
    pub fn with_autoscale(
        mut self,
        settings: Option<Autoscale>,
        sizes: &'a mut FleetSizes,
    ) -> Self {
        let Some(settings) = settings else { return self };
        let mut pods = vec![Pod::Ready; self.workers.len()];
        for (worker, pod) in pods.iter_mut().enumerate().skip(settings.min_workers) {
            *pod = self.stop_worker(worker);
        }
        self.autoscaler = Some(Box::new(Autoscaler {
            settings,
            pods,
            gauges: self.routers.replicas.iter().map(|_| WorkersWanted::default()).collect(),
            recommendations: Recommendations::default(),
            next_sync: SYNC_PERIOD,
            timer: Timer::default(),
            sizes,
        }));
        self.scale();
        self
    }

    pub(super) fn scale(&mut self) {
        let Some(mut scaler) = self.autoscaler.take() else { return };
        let now = self.now;
        for (gauge, dispatcher) in scaler.gauges.iter_mut().zip(self.routers.dispatchers()) {
            gauge.sample(now, dispatcher);
        }
        if now >= scaler.next_sync {
            scaler.next_sync = now + SYNC_PERIOD;
            self.resize(&mut scaler);
        }
        for (worker, pod) in scaler.pods.iter_mut().enumerate() {
            match *pod {
                Pod::Starting { ready_at } if ready_at <= now => {
                    self.change(worker, Change::Restart);
                    self.announce_worker(worker, DispatchSettings::SLOW_START);
                    *pod = Pod::Ready;
                }
                Pod::Draining if self.flights.values().all(|one| one.worker != Some(worker)) => {
                    *pod = self.stop_worker(worker);
                }
                _ => {}
            }
        }
        let size = scaler.pods.iter().filter(|&&pod| pod != Pod::Absent).count();
        if scaler.sizes.last().is_none_or(|&(_, last)| last != size) {
            scaler.sizes.push((seconds(now), size));
        }
        self.agenda.set(&mut scaler.timer, Step::Scale, Some(now + WorkersWanted::INTERVAL));
        self.autoscaler = Some(scaler);
    }

    fn stop_worker(&mut self, worker: usize) -> Pod {
        let now = self.now;
        let id = self.workers[worker].id;
        self.routers.dispatchers().for_each(|dispatcher| dispatcher.remove_worker(now, id));
        self.change(worker, Change::Crash);
        Pod::Absent
    }

    fn resize(&mut self, scaler: &mut Autoscaler<'_>) {
        let demand = self.demand(scaler);
        let Autoscaler { settings, pods, recommendations, .. } = scaler;
        let current =
            pods.iter().filter(|pod| matches!(pod, Pod::Starting { .. } | Pod::Ready)).count();
        let replicas =
            recommendations.replicas(self.now, current, demand).max(settings.min_workers);
        let ready_at = self.now + Duration::from_secs_f64(settings.startup_secs);
        let absent = pods.iter_mut().filter(|pod| **pod == Pod::Absent);
        absent
            .take(replicas.saturating_sub(current))
            .for_each(|pod| *pod = Pod::Starting { ready_at });
        for _ in replicas..current {
            self.remove_one(pods);
        }
    }

    /// The last to have been started goes if it isn't ready, and otherwise the coldest.
    fn remove_one(&mut self, pods: &mut [Pod]) {
        let starting = pods.iter_mut().filter_map(|pod| match *pod {
            Pod::Starting { ready_at } => Some((ready_at, pod)),
            _ => None,
        });
        if let Some((_, pod)) = starting.max_by_key(|&(ready_at, _)| ready_at) {
            *pod = Pod::Absent;
            return;
        }
        let router = self.routers.replicas[0].dispatcher.router();
        let warmth = |&worker: &usize| {
            router
                .worker(self.workers[worker].id)
                .map(|one| router.working_set_tokens(self.now, one))
        };
        let ready = (0..pods.len()).filter(|&worker| pods[worker] == Pod::Ready);
        if let Some(coldest) = ready.min_by_key(warmth) {
            pods[coldest] = Pod::Draining;
            self.change(coldest, Change::Drain);
        }
    }

    /// In workers.
    fn demand(&mut self, scaler: &Autoscaler<'_>) -> f64 {
        (0..self.workers.len()).for_each(|worker| self.advance_engine(worker));
        let engines = self.workers.iter().filter_map(|one| one.engine.as_ref()).map(Engine::gauges);
        match scaler.settings.rule {
            ScalingRule::Wanted => {
                let pools = scaler.gauges.iter().flat_map(WorkersWanted::of_each_pool);
                let figures = pools.map(|(_, workers)| f64::from(workers));
                // Replicas that share each count the traffic of all.
                let shares = self.routers.next_exchange().is_some();
                if shares { figures.fold(0.0, f64::max) } else { figures.sum() }
            }
            ScalingRule::Queue => {
                engines.map(|one| one.waiting as f64).sum::<f64>() / WAITING_PER_WORKER
            }
            ScalingRule::Kv => engines.map(|one| one.kv_usage).sum::<f64>() / KV_USAGE_PER_WORKER,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn follow(mut replicas: usize, demands: &[f64]) -> Vec<usize> {
        let mut recommendations = Recommendations::default();
        let step = |(sync, &demand): (u32, &f64)| {
            replicas = recommendations.replicas(SYNC_PERIOD * sync, replicas, demand);
            replicas
        };
        (0..).zip(demands).map(step).collect()
    }

    #[test]
    fn it_rises_in_bounded_steps_ignores_small_changes_and_falls_after_the_window() {
        assert_eq!(follow(1, &[30.0; 4]), [5, 10, 20, 30]);
        assert_eq!(follow(20, &[21.0, 19.0, 23.0]), [20, 20, 23]);
        assert_eq!(follow(8, &[8.0, 2.0, 3.0, 2.0, 2.0, 2.0, 2.0]), [8, 8, 8, 8, 3, 3, 2]);
    }
}
