//! Simulates a run again, and watches what its policy makes of one request.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rayon::prelude::*;
use tokio_util::sync::CancellationToken;

use super::{Experiment, Job};
use crate::experiment::failure::Failure;
use crate::report::{Appraised, Explanation, Offer};
use crate::routing::{
    Appraisal, Candidate, Choice, Event, Policy, PrefillPlace, RequestId, Role, Scene, Score,
};

/// The first offer, any later one that was the last, any choice of a prefill worker, and how many
/// offers there were.
type Offers = (Vec<Offer>, usize);

/// Decides as the policy inside it does.
struct Watched {
    policy: Box<dyn Policy>,
    request: RequestId,
    /// The run's number for each of the router's workers.
    workers: Vec<usize>,
    offers: Arc<Mutex<Offers>>,
}

impl Watched {
    fn offer(&self, scene: &Scene<'_>, choice: Choice) -> Offer {
        let appraised = |candidate: &Candidate<'_>| {
            let Appraisal { score, terms, has_room, .. } = self.policy.appraise(scene, candidate);
            let Candidate { worker, hit, is_home, .. } = *candidate;
            Appraised {
                worker: self.workers.get(worker.index()).copied().unwrap_or(worker.index()),
                is_chosen: matches!(choice, Choice::Send { worker: id, .. } if id == worker.id()),
                score: score.keys().to_vec(),
                terms,
                has_room,
                hit,
                is_home,
                requests: worker.requests(),
                pending_prefill: worker.pending_prefill(),
            }
        };
        let mut workers = Vec::from_iter(scene.candidates().iter().map(appraised));
        workers.sort_by_key(|appraised| appraised.worker);
        let held_for = match choice {
            Choice::Hold { reason, .. } => Some(reason.into()),
            Choice::Send { .. } => None,
        };
        Offer { at: scene.now(), is_for_prefill: scene.role() == Role::Prefill, held_for, workers }
    }
}

impl Policy for Watched {
    fn choose(&self, scene: &Scene<'_>) -> Choice {
        let choice = self.policy.choose(scene);
        if scene.request() == self.request {
            let (kept, count) = &mut *self.offers.lock();
            if scene.role() == Role::Decode {
                kept.truncate(1);
                *count += 1;
            }
            kept.push(self.offer(scene, choice));
            if let Choice::Send { prefill: PrefillPlace::On(id), decision, .. } = choice
                && let Some(side) = scene.prefill_side()
                && let Some(chosen) = side.candidate(id)
            {
                kept.push(self.offer(side, Choice::send(chosen, decision)));
            }
        }
        choice
    }

    fn score(&self, scene: &Scene<'_>, candidate: &Candidate<'_>) -> Score {
        self.policy.score(scene, candidate)
    }

    fn on_event(&mut self, now: Duration, event: Event<'_>) {
        self.policy.on_event(now, event);
    }

    fn pins_prompts_in_flight(&self) -> bool {
        self.policy.pins_prompts_in_flight()
    }
}

impl Experiment {
    /// For each mode and arm. Nothing is written.
    pub fn explain(
        &self,
        index: usize,
        repeat: u32,
        stop: &CancellationToken,
    ) -> Result<Vec<Explanation>, Failure> {
        let requests = self.workload.info.requests;
        if index >= requests || repeat >= self.settings.repeats {
            return Err(Failure::Input(format!(
                "--explain: the requests are numbered from 0 to {}, and the repeats from 0 to {}",
                requests - 1,
                self.settings.repeats - 1
            )));
        }
        let explain = |job: Job<'_>| {
            let offers = Arc::<Mutex<Offers>>::default();
            let request = RequestId(index as u64);
            let workers = job.worker_order(self.settings.workers);
            let watch = |policy| -> Box<dyn Policy> {
                Box::new(Watched {
                    policy,
                    request,
                    workers: workers.clone(),
                    offers: offers.clone(),
                })
            };
            let records = self.simulate(&job, watch, None, &mut Vec::new(), stop)?;
            let record = records.into_iter().find(|record| record.index == index);
            let record = record.ok_or(Failure::Interrupted)?;
            let (offers, times_offered) = std::mem::take(&mut *offers.lock());
            Ok(Explanation { info: self.info(&job), record, offers, times_offered })
        };
        let modes = self.settings.modes.iter();
        let jobs = modes.flat_map(|&mode| {
            self.arms.iter().map(move |arm| Job { mode, arm, repeat, seed: self.seed })
        });
        Vec::from_iter(jobs).into_par_iter().map(explain).collect()
    }
}
