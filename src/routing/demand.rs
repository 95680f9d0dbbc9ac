//! What each pool is being asked for, by this router's requests and by those of its replicas.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{ConversationId, PoolId, Router, Worker};

/// What the requests that a policy holds would add to a pool.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Backlog {
    /// Those that the working set doesn't count already.
    pub tokens: u64,
    /// The time to compute them.
    pub prefill_ms: u64,
}

impl Backlog {
    pub fn add(&mut self, more: Self) {
        self.tokens = self.tokens.saturating_add(more.tokens);
        self.prefill_ms = self.prefill_ms.saturating_add(more.prefill_ms);
    }
}

/// A list, since that is how replicas send it.
pub(crate) type Backlogs = Vec<(PoolId, Backlog)>;

/// One held request.
pub(crate) struct Held {
    pub pool: PoolId,
    pub conversation: ConversationId,
    pub tokens: u32,
}

impl Router {
    pub fn backlogs_of(&self, now: Duration, held: impl Iterator<Item = Held>) -> Backlogs {
        let costs = BTreeMap::from_iter(self.workers().map(|one| (one.pool, one.pool_costs())));
        let mut backlogs = BTreeMap::<PoolId, Backlog>::new();
        for Held { pool, conversation, tokens } in held {
            let Some(costs) = costs.get(&pool) else { continue };
            let counted = self.view.picture.sessions.home_of(conversation).map_or(0, |home| {
                let idle = home.idle.map_or(0, |idle| idle.counted(now));
                home.shared_tokens.saturating_add(idle)
            });
            backlogs.entry(pool).or_default().add(Backlog {
                tokens: tokens.saturating_sub(counted).into(),
                prefill_ms: (1000.0 * costs.compute_seconds(tokens, counted)) as u64,
            });
        }
        backlogs.into_iter().collect()
    }

    /// As the live replicas last told of them.
    pub fn backlogs_elsewhere(&self) -> impl Iterator<Item = &(PoolId, Backlog)> {
        self.view.replicas.iter().flat_map(|replicas| replicas.backlogs())
    }
}

impl Worker {
    /// The share of its decode step that its batch adds to an empty one. Unlike the time that it
    /// spends decoding, this adds up to about the same however the requests are spread.
    pub(crate) fn decode_load(&self) -> f64 {
        let costs = self.pool_costs();
        let batch = self.sequences().saturating_sub(self.prefilling() + self.pending_transfers());
        let step = costs.step_seconds(batch, self.decoding_tokens());
        if step > 0.0 { (1.0 - costs.step_seconds(0, 0) / step).max(0.0) } else { 0.0 }
    }
}
