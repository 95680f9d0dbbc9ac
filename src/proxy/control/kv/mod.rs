//! Corrects the router's picture of each cache from the engine's own KV events.
//!
//! Each worker has a [`follower`], which finds its publisher and reads its [`sockets`]. The
//! [`stream`] puts the messages in order, and the [`mirror`] works out what they mean for the
//! router's blocks. Only the resulting facts take the routing lock.

#[cfg(test)]
mod against_vllm;
mod follower;
mod mirror;
mod sockets;
mod stream;

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use foldhash::HashMap;
use indexmap::IndexSet;
use tokio_util::task::AbortOnDropHandle;

use self::follower::{Follower, Plan};
use crate::proxy::fleet::{Fleet, Upstream};
use crate::proxy::supervisor::Supervisor;
use crate::routing::WorkerId;
use crate::transport::Client;
use crate::wire::Model;

/// How often a change of workers, models or settings is noticed.
const TICK: Duration = Duration::from_millis(200);
/// Each name that the catalog keeps apart takes another copy of its blocks in the router.
const MAX_MODEL_NAMES: usize = 3;

struct Following {
    worker: Arc<Upstream>,
    plan: Plan,
    task: AbortOnDropHandle<Infallible>,
}

/// Keeps a follower for each worker whose events are wanted.
pub(super) async fn keep_following(
    fleet: Arc<Fleet>,
    client: Client,
    supervisor: Supervisor,
) -> Infallible {
    let mut following = HashMap::<WorkerId, Following>::default();
    loop {
        let mut before = std::mem::take(&mut following);
        for worker in fleet.registry.all() {
            let Some(plan) = plan_for(&fleet, &worker) else { continue };
            if let Some(old) = before.remove(&worker.id) {
                if Arc::ptr_eq(&old.worker, &worker) && old.plan == plan {
                    following.insert(worker.id, old);
                    continue;
                }
                // Its last word to the router must come before the new one's first.
                old.task.abort();
                let _ = old.task.await;
            }
            let follower =
                Follower::new(fleet.clone(), client.clone(), worker.clone(), plan.clone());
            let task = AbortOnDropHandle::new(supervisor.keep("KV events", follower.run()));
            following.insert(worker.id, Following { worker, plan, task });
        }
        drop(before);
        tokio::time::sleep(TICK).await;
    }
}

/// `None` if the worker's events aren't wanted, or it has yet to say what it serves.
fn plan_for(fleet: &Fleet, worker: &Upstream) -> Option<Plan> {
    let settings = fleet.settings.load();
    let source = settings.kv_events.listed_for(&worker.spec).cloned();
    let wanted = settings.kv_events.ask || source.is_some();
    worker.kv_counts.wanted.store(wanted, Ordering::Relaxed);
    wanted.then_some(())?;
    let (models, first_rank, cache_tokens) = {
        let state = worker.readings.lock();
        let cache_tokens = state.kv_tokens.max(state.engine.offload_tokens.unwrap_or(0));
        (state.models.clone()?, state.engine.first_rank, cache_tokens)
    };
    let catalog = fleet.registry.catalog.load();
    let names = models.iter().filter(|model| !model.is_adapter()).flat_map(Model::names);
    let names = IndexSet::<_>::from_iter(names.map(|name| catalog.first_name(name)));
    let model_names = names.into_iter().take(MAX_MODEL_NAMES).map(str::to_owned).collect();
    let rank = worker.spec.rank.map(|rank| first_rank.saturating_add(rank));
    Some(Plan { source, model_names, rank, cache_tokens })
}
