//! NVIDIA Dynamo's router queue: hold while every worker is busy with prefill, then place by its cost.

use std::time::Duration;

use serde::Deserialize;

use super::dynamo;
use crate::routing::{Appraisal, Candidate, Choice, HoldReason, Policy, Scene, Score};

#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Order {
    /// Weighted shortest processing time: the fewest uncached tokens on the best worker go first.
    Wspt,
    /// First come, first served.
    Fcfs,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct DynamoQueue {
    /// A worker is busy while its pending prefill is over this many times `step_tokens`.
    queue_threshold: f64,
    /// The engine's token budget for a step.
    step_tokens: f64,
    order: Order,
    scale: f64,
}

impl Default for DynamoQueue {
    fn default() -> Self {
        Self { queue_threshold: 0.0, step_tokens: 8192.0, order: Order::Wspt, scale: 1.0 }
    }
}

impl Policy for DynamoQueue {
    fn score(&self, scene: &Scene<'_>, candidate: &Candidate<'_>) -> Score {
        dynamo::cost(self.scale, scene, candidate)
    }

    fn appraise(&self, scene: &Scene<'_>, candidate: &Candidate<'_>) -> Appraisal {
        Appraisal::new(self.score(scene, candidate), dynamo::terms(self.scale, scene, candidate))
    }

    fn choose(&self, scene: &Scene<'_>) -> Choice {
        let candidates = || scene.candidates().iter();
        let busy_above = self.queue_threshold * self.step_tokens;
        if candidates().any(|candidate| candidate.worker.pending_prefill() as f64 <= busy_above) {
            return Choice::send(scene.lowest(|c| self.score(scene, c)), "lowest_score");
        }
        let rank = match self.order {
            Order::Wspt => {
                let uncached = candidates().map(|candidate| candidate.uncached).min();
                Duration::from_millis(uncached.unwrap_or(0).into())
            }
            Order::Fcfs => scene.arrived(),
        };
        Choice::hold_for(HoldReason::Prefill, Duration::MAX, rank)
    }

    fn pins_prompts_in_flight(&self) -> bool {
        true
    }
}
