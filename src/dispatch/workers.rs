//! Workers joining, leaving and being probed.

use std::time::Duration;

use super::health::Health;
use super::members::Member;
use super::{Dispatcher, Pause, Probes, WorkerInfo, WorkerState};
use crate::routing::{Fact, Role, WaitReason, WorkerId};

/// A worker that is down or paused is asked this often, so that it is used soon after it returns.
const INTERVAL_WHILE_AWAITED: Duration = Duration::from_secs(1);

/// How a health check went.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum ProbeResult {
    /// The worker is well.
    Passed,
    /// It gave no answer or a bad one, as described.
    Failed(String),
    /// Nothing listens there, as described, so its cache is lost too.
    Refused(String),
    /// The router couldn't ask, which says nothing of the worker.
    NotMade,
}

/// What a worker's own pages say of its engine.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct EngineReading {
    pub has_restarted: bool,
    pub pause: Option<Pause>,
    /// Those that it has running and waiting, whoever sent them.
    pub requests: Option<u32>,
    /// Its count of generated tokens has risen since the last reading.
    pub is_generating: bool,
}

/// News of a worker, for a driver's log.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum StateChange {
    Entered { worker: WorkerId, from: WorkerState, to: WorkerState, cause: Option<String> },
    SlowStart { worker: WorkerId, over: Duration },
    CacheLost { worker: WorkerId },
}

impl Dispatcher {
    /// Adds a worker, which is a last resort until it has been [`probed`](Self::probed), or takes
    /// what a known one now says of itself. Returns its index.
    pub fn add_worker(&mut self, now: Duration, worker: WorkerId, info: WorkerInfo) -> usize {
        self.catch_up(now);
        let info = WorkerInfo { pool: info.pool.in_role(info.role), ..info };
        self.members.has_had_prefill_workers |= info.role == Role::Prefill;
        if let Some(index) = self.router.index_of(worker)
            && self.members.get(index).is_some_and(|member| member.info == info)
        {
            return index;
        }
        let WorkerInfo { pool, role, kv_tokens, offload_tokens, .. } = info;
        self.router
            .apply(now, Fact::WorkerDescribed { worker, pool, role, kv_tokens, offload_tokens });
        let index = self.router.index_of(worker).expect("a worker that is described is known");
        match self.members.get_mut(index) {
            Some(member) => {
                let old = std::mem::replace(&mut member.info, info);
                self.members.note_departure(now, &old);
            }
            None => {
                let state = WorkerState::Starting;
                let health = Box::default();
                let member = Member {
                    has_caveats: false,
                    id: worker,
                    info,
                    joined: now,
                    state,
                    health,
                    slow_start: None,
                };
                self.members.insert(index, member);
            }
        }
        self.offers_all = true;
        index
    }

    /// Has a worker that has just been added take its share of the load only gradually.
    pub(crate) fn start_slowly(&mut self, worker: WorkerId, over: Duration) {
        if let Some(member) = self.router.index_of(worker).and_then(|at| self.members.get_mut(at)) {
            member.slow_start = (!over.is_zero()).then_some(over);
        }
    }

    /// Forgets a worker. The attempts that are on it must still be ended.
    pub fn remove_worker(&mut self, now: Duration, worker: WorkerId) {
        self.catch_up(now);
        if let Some(index) = self.router.index_of(worker) {
            self.router.apply(now, Fact::WorkerRemoved { worker });
            self.members.remove(now, index);
            self.offers_all = true;
        }
    }

    /// Stops or resumes new requests to a worker.
    pub fn set_draining(&mut self, now: Duration, worker: WorkerId, draining: bool) {
        self.catch_up(now);
        self.update_health(worker, |health| health.draining = draining);
    }

    /// The same on discovery's word, which an operator's doesn't undo.
    pub(crate) fn set_leaving(&mut self, now: Duration, worker: WorkerId, leaving: bool) {
        self.catch_up(now);
        self.update_health(worker, |health| health.leaving = leaving);
    }

    /// The workers to probe now. None is named again until it has been [`probed`](Self::probed).
    pub fn due_probes(&mut self, now: Duration) -> Vec<WorkerId> {
        self.catch_up(now);
        let take_if_due = |Member { id, health, .. }: &mut Member| {
            let is_wanted = health.wants_probe;
            health.next_probe.take_if(|due| *due <= now || is_wanted)?;
            health.wants_probe = false;
            Some(*id)
        };
        self.members.iter_mut().filter_map(take_if_due).collect()
    }

    /// Notes the end of a worker's health check.
    pub fn probed(&mut self, now: Duration, worker: WorkerId, result: ProbeResult) {
        self.catch_up(now);
        let probes = self.settings.probes;
        let is_refused = matches!(result, ProbeResult::Refused(_));
        // In a split fleet, a worker that stands still must be noticed within a lease.
        let is_split = self.members.has_had_prefill_workers;
        let longest = if is_split { Probes::INTERVAL } else { Duration::MAX };
        let has_returned = self.update_health(worker, |health| {
            let has_returned = match result {
                ProbeResult::Passed => health.probed(now, None, &probes),
                ProbeResult::Failed(trouble) => health.probed(now, Some(trouble), &probes),
                ProbeResult::Refused(trouble) => {
                    health.unreachable(now, trouble, &probes);
                    false
                }
                ProbeResult::NotMade => false,
            };
            let is_awaited = !health.is_up() || health.is_paused();
            let longest = if is_awaited { INTERVAL_WHILE_AWAITED } else { longest };
            health.next_probe = probes.interval.map(|interval| now + interval.min(longest));
            has_returned
        });
        if is_refused || has_returned == Some(true) {
            self.lose_cache(worker);
        }
        // A request that couldn't reach the worker may be waiting for it to pass.
        self.router.has_changed |= self.waiting_for(WaitReason::Worker) > 0;
    }

    /// Notes what was read from a worker's pages during a probe.
    pub(crate) fn engine_read(&mut self, now: Duration, worker: WorkerId, reading: EngineReading) {
        self.catch_up(now);
        let is_sglang = self.member(worker).is_some_and(|member| member.info.is_sglang);
        // An experiment with no failures shows its policies only what their requests do.
        let is_probed = self.settings.probes.interval.is_some();
        let lost_cache = self.update_health(worker, |health| {
            // Its first health check may take many seconds, and would fail at once if it weren't ready.
            health.is_presumed_up = is_sglang;
            if reading.is_generating {
                health.last_seen_generating = Some(now);
            }
            if reading.has_restarted {
                health.restarted(now);
            }
            is_probed && health.note_pause(now, reading.pause)
        });
        if reading.has_restarted || lost_cache == Some(true) {
            self.lose_cache(worker);
        }
        if let Some(requests) = reading.requests.filter(|_| is_probed) {
            self.router.apply(now, Fact::LoadReported { worker, requests });
        }
    }

    /// `None` for a worker that isn't in the fleet.
    pub fn state_of(&self, worker: WorkerId) -> Option<WorkerState> {
        self.member(worker).map(|member| member.state)
    }

    /// Why a worker failed its last probe or was ejected.
    pub(crate) fn trouble_of(&self, worker: WorkerId) -> Option<String> {
        self.member(worker).and_then(|member| member.health.explanation(member.state))
    }

    pub(crate) fn ejections_of(&self, worker: WorkerId) -> u64 {
        self.member(worker).map_or(0, |member| member.health.breaker.ejections)
    }

    /// The decode workers that are up, or have lately replied, and aren't on their way out.
    pub(crate) fn ready_workers(&self, now: Duration) -> usize {
        let is_ready = |(_, Member { state, health, info, .. }): &(usize, &Member)| {
            info.role == Role::Decode
                && !state.is_withdrawn()
                && (health.is_up() || health.replied_lately(now))
        };
        self.members.iter().filter(is_ready).count()
    }

    pub(crate) fn is_up(&self, worker: WorkerId) -> bool {
        self.member(worker).is_some_and(|member| member.health.is_up())
    }

    /// Those since the last call. None is kept before the first.
    pub(crate) fn take_state_changes(&mut self) -> Vec<StateChange> {
        std::mem::take(self.state_changes.get_or_insert_default())
    }

    pub(super) fn member(&self, worker: WorkerId) -> Option<&Member> {
        self.members.get(self.router.index_of(worker)?)
    }

    pub(super) fn lose_cache(&mut self, worker: WorkerId) {
        self.router.apply(self.now, Fact::CacheCleared { worker });
        self.announce(StateChange::CacheLost { worker });
    }

    fn announce(&mut self, change: StateChange) {
        if let Some(changes) = &mut self.state_changes {
            changes.push(change);
        }
    }

    /// Changes a worker's health, and acts on any change in its state.
    pub(super) fn update_health<T>(
        &mut self,
        worker: WorkerId,
        change: impl FnOnce(&mut Health) -> T,
    ) -> Option<T> {
        let member = self.members.get_mut(self.router.index_of(worker)?)?;
        let result = change(&mut member.health);
        member.has_caveats = member.health.has_caveats();
        let (to, lapse) = member.health.state(self.now);
        self.next_lapse = self.next_lapse.min(lapse);
        let from = std::mem::replace(&mut member.state, to);
        if from == to {
            return Some(result);
        }
        let cause = member.health.explanation(to);
        if let Some(over) = member.slow_start.take_if(|_| to == WorkerState::Serving) {
            self.router.apply(self.now, Fact::SlowStart { worker, over });
            self.announce(StateChange::SlowStart { worker, over });
        }
        self.announce(StateChange::Entered { worker, from, to, cause });
        self.router.has_changed = true;
        // A worker that is back for good may suit requests that are far from the front.
        self.offers_all |= to == WorkerState::Serving && !from.is_brief();
        Some(result)
    }

    pub(super) fn notice_lapses(&mut self) {
        self.next_lapse = Duration::MAX;
        let workers = Vec::from_iter(self.members.iter().map(|(_, member)| member.id));
        workers.into_iter().for_each(|worker| _ = self.update_health(worker, |_| ()));
    }
}
