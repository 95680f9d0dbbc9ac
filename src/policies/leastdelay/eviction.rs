//! What a request would evict from a worker, and what that would cost the owners.

use super::Decision;
use crate::routing::{Candidate, Owner, Scene};

/// Another conversation's idle tokens, and how many of them would be evicted.
#[derive(Debug, Clone, Copy)]
pub(super) struct Loss<'a> {
    pub owner: &'a Owner,
    pub tokens: f64,
    pub lost: f64,
}

impl Loss<'_> {
    /// The tokens may be those of several conversations that are like the owner.
    pub fn tokens_each(self) -> u32 {
        self.owner.left_tokens.min(self.tokens as u32).max(1)
    }

    pub fn idle_seconds(self, scene: &Scene<'_>) -> f64 {
        scene.now().saturating_sub(self.owner.idle_since).as_secs_f64()
    }
}

impl<'a> Decision<'a> {
    /// What each idle conversation would lose if the request took `wanted` more tokens, oldest first.
    pub(super) fn losses(
        &self,
        candidate: &Candidate<'_>,
        wanted: f64,
    ) -> impl Iterator<Item = Loss<'a>> + use<'a> {
        let scene = self.scene;
        let hit = candidate.hit;
        let occupancy = self.scene.occupancy(candidate);
        let free = scene.capacity(candidate) - (occupancy.in_use + occupancy.idle) as f64;
        let mut to_evict = wanted - free;
        let contexts = scene.idle_contexts(candidate).iter().filter(|context| context.tokens > 0);
        contexts.filter_map(move |context| {
            let owner = context.owner.as_ref();
            let is_own = owner.is_some_and(|owner| owner.conversation == scene.conversation());
            let tokens = f64::from(context.tokens.saturating_sub(if is_own { hit } else { 0 }));
            let lost = to_evict.clamp(0.0, tokens);
            to_evict -= tokens;
            Some(Loss { owner: owner.filter(|_| !is_own)?, tokens, lost })
        })
    }

    /// An engine evicts a prompt from its end. Where a hit needs a checkpoint, that loses all of it.
    pub(super) fn recompute_seconds(&self, candidate: &Candidate<'_>, loss: Loss<'_>) -> f64 {
        let each = f64::from(loss.tokens_each());
        let prompt = loss.owner.prompt_tokens;
        let is_whole = self.scene.needs_checkpoints(candidate);
        let lost_each = if is_whole { each } else { each.min(loss.lost) };
        let kept = prompt.saturating_sub(lost_each as u32);
        let local = candidate.worker.pool_costs().compute_seconds(prompt, kept);
        (loss.lost / lost_each).max(1.0) * self.seconds_to_restore(candidate, prompt, kept, local)
    }
}
