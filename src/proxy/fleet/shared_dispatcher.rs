//! The dispatcher on the real clock, shared between threads.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use dashmap::DashMap;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

use super::upstream::Upstreams;
use crate::dispatch::{Answer, Dispatcher, StateChange, WorkerState};
use crate::proxy::settings::Settings;
use crate::routing::{PolicySpec, RequestId, StateDelta};
use crate::runtime::clock::Clock;

pub(crate) struct SharedDispatcher {
    dispatcher: Mutex<Dispatcher>,
    clock: Clock,
    workers: Arc<Upstreams>,
    /// Where each waiting request's answer goes.
    pub(super) waiting: DashMap<RequestId, oneshot::Sender<Answer>>,
    wake_changed: Notify,
    delta_changed: Notify,
    next_request: AtomicU64,
}

/// Whether a timer that was set for `before` would now be late.
fn is_sooner(now: Option<Duration>, before: Option<Duration>) -> bool {
    now.is_some_and(|now| before.is_none_or(|before| now < before))
}

impl SharedDispatcher {
    pub(super) fn new(settings: &Settings, clock: Clock, workers: Arc<Upstreams>) -> Arc<Self> {
        let mut dispatcher = Dispatcher::new(settings.policy.build(), settings.dispatch.clone());
        dispatcher.set_prefill_policy(settings.prefill_policy.as_ref().map(PolicySpec::build));
        Arc::new(Self {
            dispatcher: Mutex::new(dispatcher),
            clock,
            workers,
            waiting: DashMap::new(),
            wake_changed: Notify::new(),
            delta_changed: Notify::new(),
            next_request: AtomicU64::new(0),
        })
    }

    pub fn new_request(&self) -> RequestId {
        RequestId(self.next_request.fetch_add(1, Ordering::Relaxed))
    }

    /// Runs `step` on the dispatcher. The time is read under the lock, so it never goes backwards.
    pub fn with<T>(&self, step: impl FnOnce(&mut Dispatcher, Duration) -> T) -> T {
        let mut dispatcher = self.dispatcher.lock();
        let wake_before = dispatcher.next_wake();
        let delta_before = dispatcher.next_delta();
        let result = step(&mut dispatcher, self.clock.now());
        if is_sooner(dispatcher.next_wake(), wake_before) {
            self.wake_changed.notify_one();
        }
        if is_sooner(dispatcher.next_delta(), delta_before) {
            self.delta_changed.notify_one();
        }
        let changes = dispatcher.take_state_changes();
        drop(dispatcher);
        changes.into_iter().for_each(|change| self.announce(change));
        result
    }

    fn announce(&self, change: StateChange) {
        let (StateChange::Entered { worker, .. }
        | StateChange::SlowStart { worker, .. }
        | StateChange::CacheLost { worker }) = change;
        let Some(upstream) = self.workers.get(&worker).map(|known| known.clone()) else { return };
        let worker = &upstream.spec;
        match change {
            // Its KV events may go on to show that the cache is still there.
            StateChange::CacheLost { .. } => upstream.kv_resync.notify_waiters(),
            StateChange::SlowStart { over, .. } => {
                tracing::info!(%worker, "worker has a slow start of {over:?}");
            }
            StateChange::Entered { from, to, cause, .. } => {
                if matches!(to, WorkerState::Down | WorkerState::Ejected) {
                    tracing::warn!(%worker, cause, "worker is {to}");
                } else if to.is_brief() || to == WorkerState::Serving && from.is_brief() {
                    tracing::debug!(%worker, "worker is {to}");
                } else {
                    tracing::info!(%worker, "worker is {to}");
                }
            }
        }
    }

    /// Polls the dispatcher when it wants, and passes its answers on.
    pub async fn keep_answering(self: Arc<Self>) -> Infallible {
        loop {
            let wake = self.dispatcher.lock().next_wake();
            tokio::select! {
                biased;
                () = self.clock.sleep_until(wake) => {}
                () = self.wake_changed.notified() => continue,
            }
            for (request, answer) in self.with(Dispatcher::poll) {
                // If the client has just gone, its ticket has withdrawn the request.
                if let Some((_, sender)) = self.waiting.remove(&request) {
                    let _ = sender.send(answer);
                }
            }
            // A backlog can fall due without a pause, and accepting shares this thread.
            tokio::task::yield_now().await;
        }
    }

    /// Waits until there is something to tell other replicas.
    pub async fn next_delta(&self) -> StateDelta {
        loop {
            let due = self.dispatcher.lock().next_delta();
            tokio::select! {
                biased;
                () = self.clock.sleep_until(due) => {}
                () = self.delta_changed.notified() => continue,
            }
            if let Some(delta) = self.with(Dispatcher::delta) {
                return delta;
            }
        }
    }
}
