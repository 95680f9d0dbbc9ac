//! Corrects the router's picture of each cache from the engine's own KV events.
//!
//! Each worker has a [`follower`], which finds its [`source`] and reads its [`sockets`]. The
//! [`stream`] puts the messages in order, and the [`mirror`] works out what they mean for the
//! router's blocks. Only the resulting facts take the routing lock.

mod counts;
mod follower;
mod mirror;
mod sockets;
mod source;
mod stream;

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use foldhash::HashMap;
use metrics::Label;
pub(crate) use source::{EventSource, KvEvents, Link};
use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;

use self::counts::Counts;
use self::follower::{Follower, Plan};
use super::Proxy;
use super::metrics::Page;
use super::registry::Worker;
use crate::routing::WorkerId;
use crate::wire::Model;

/// How often a change of workers, models or settings is noticed.
const TICK: Duration = Duration::from_millis(200);
/// Each name of a model takes another copy of its blocks in the router.
const MAX_MODEL_NAMES: usize = 3;

/// What a worker's follower shares with the rest of the proxy.
#[derive(Debug, Default)]
pub(super) struct FollowerHandle {
    counts: Arc<Counts>,
    doubted: Notify,
}

impl FollowerHandle {
    /// Has the follower connect afresh, and tell the router again what it then knows.
    pub fn doubt(&self) {
        self.doubted.notify_waiters();
    }

    pub fn render(&self, page: &Page, labels: &[Label]) {
        self.counts.render(page, labels);
    }
}

struct Following {
    worker: Arc<Worker>,
    plan: Plan,
    task: AbortOnDropHandle<()>,
}

/// Keeps a follower for each worker whose events are wanted, for as long as this is polled.
pub(super) async fn keep_following(proxy: Arc<Proxy>) {
    let mut following = HashMap::<WorkerId, Following>::default();
    loop {
        let mut before = std::mem::take(&mut following);
        for worker in proxy.registry.all() {
            let Some(plan) = plan_for(&proxy, &worker) else { continue };
            if let Some(old) = before.remove(&worker.id) {
                if Arc::ptr_eq(&old.worker, &worker) && old.plan == plan {
                    following.insert(worker.id, old);
                    continue;
                }
                // Its last word to the router must come before the new one's first.
                old.task.abort();
                let _ = old.task.await;
            }
            let follower = Follower::new(proxy.clone(), worker.clone(), plan.clone());
            let task = AbortOnDropHandle::new(tokio::spawn(follower.run()));
            following.insert(worker.id, Following { worker, plan, task });
        }
        drop(before);
        tokio::time::sleep(TICK).await;
    }
}

/// `None` if the worker's events aren't wanted, or it has yet to say what it serves.
fn plan_for(proxy: &Proxy, worker: &Worker) -> Option<Plan> {
    let settings = proxy.settings.load();
    let source = settings.kv_events.listed_for(&worker.spec).cloned();
    let wanted = settings.kv_events.ask || source.is_some();
    worker.kv.counts.wanted.store(wanted, Ordering::Relaxed);
    wanted.then_some(())?;
    let model_names = base_names(worker.state.lock().models.as_deref()?);
    let kv_tokens =
        proxy.dispatcher.with_router(|router, _| Some(router.worker(worker.id)?.kv_tokens()))?;
    Some(Plan { source, model_names, kv_tokens })
}

/// An adapter's entry names its parent.
fn base_names(models: &[Model]) -> Vec<String> {
    let bases = models.iter().filter(|model| model.entry["parent"].is_null());
    bases.flat_map(Model::names).take(MAX_MODEL_NAMES).map(str::to_owned).collect()
}
