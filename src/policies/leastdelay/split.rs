//! What a request would cost if a prefill worker computed its prompt.
//!
//! It then stalls no reply. But it waits behind that worker's prefills and delays those that follow,
//! and all that its decode worker lacks must cross a link, which others use too. Evictions
//! from decode workers also cost less, since a prefill worker may still have the prompt.

use super::Decision;
use super::delay::Delay;
use crate::routing::{Candidate, Scene, Term};

/// The seconds that a prompt would cost on one prefill worker.
#[derive(Debug, Clone, Copy)]
pub(super) struct RemotePrefill<'a> {
    pub candidate: &'a Candidate<'a>,
    queue: f64,
    prefill: f64,
    stalled: f64,
}

impl RemotePrefill<'_> {
    pub fn terms(&self) -> [Term; 3] {
        [("queue", self.queue), ("prefill", self.prefill), ("stalled", self.stalled)]
    }

    pub fn total(&self) -> f64 {
        self.queue + self.prefill + self.stalled
    }
}

impl<'a> Decision<'a> {
    pub(super) fn remote_prefill(&self, candidate: &'a Candidate<'a>) -> RemotePrefill<'a> {
        let scene = self.scene;
        let worker = candidate.worker;
        // One that has never been tried may be as quick as the decode workers have proved to be.
        let is_untried = worker.last_dispatch() == 0;
        let costs =
            if is_untried { scene.candidates()[0].worker.pool_costs() } else { worker.costs() };
        let compute = costs.compute_seconds_of(scene.prefix(), candidate.hit);
        RemotePrefill {
            candidate,
            queue: worker.backlog_seconds(scene.now()),
            prefill: costs.prefill_seconds_of(scene.prefix(), candidate.hit),
            // About as many will come behind it as are there now.
            stalled: compute * self.weighted_requests(candidate),
        }
    }

    pub(super) fn least_remote_prefill(&self, side: &'a Scene<'a>) -> RemotePrefill<'a> {
        let rank = |one: &RemotePrefill<'_>| (one.total(), side.random(one.candidate));
        let all = side.candidates().iter().map(|candidate| self.remote_prefill(candidate));
        let least = all.reduce(|best, next| if rank(&next) < rank(&best) { next } else { best });
        least.expect("a scene has a candidate")
    }

    /// What it costs to bring back the part of a prompt that a decode worker has evicted, as seconds
    /// for which all its requests stand still. That is `local`, unless a split would harm less.
    pub(super) fn seconds_to_restore(
        &self,
        candidate: &Candidate<'_>,
        prompt: u32,
        kept: u32,
        local: f64,
    ) -> f64 {
        let Some(side) = self.scene.prefill_side() else { return local };
        let worker = candidate.worker;
        let compute = side.candidates()[0].worker.pool_costs().compute_seconds(prompt, kept);
        let transfer = worker.pool_costs().transfer_seconds(prompt - kept);
        let harm = self.traffic.recomputed_share() * compute * (side.mean_requests() + 1.0)
            + transfer * f64::from(worker.pending_transfers() + 1);
        local.min(harm / f64::from(worker.requests() + 1))
    }

    /// The delay on the same decode worker, with the prompt computed elsewhere.
    pub(super) fn when_split(&self, local: Delay<'a>, remote: RemotePrefill<'a>) -> Delay<'a> {
        let Candidate { worker, uncached, .. } = *local.candidate;
        let elsewhere = remote.queue + remote.prefill;
        let transfer = local.costs.transfer_seconds(uncached);
        let behind_transfers = (worker.transfer_backlog_seconds() - elsewhere).max(0.0);
        // What is left by then of the decode worker's own prefills will stall its reply.
        let behind_prefills = (local.queue - elsewhere - behind_transfers - transfer).max(0.0);
        Delay {
            prefill_on: Some(remote.candidate),
            queue: remote.queue + behind_transfers + behind_prefills,
            prefill: remote.prefill,
            transfer,
            stalled: remote.stalled + transfer * f64::from(worker.pending_transfers()),
            ..local
        }
    }
}
