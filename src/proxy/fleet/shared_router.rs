//! The routing core on the real clock, shared between threads.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use dashmap::DashMap;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

use crate::clock::Clock;
use crate::proxy::settings::Settings;
use crate::routing::{
    Answer, Arrival, Dispatch, Fact, Outcome, RequestId, Router, StateDelta, Usage, Waiting,
};

pub(crate) struct SharedRouter {
    router: Mutex<Router>,
    clock: Clock,
    /// Where each held request's answer goes.
    held: DashMap<RequestId, oneshot::Sender<Option<BookingGuard>>>,
    wake_changed: Notify,
    delta_changed: Notify,
    next_request: AtomicU64,
}

pub(crate) enum Routed {
    Booked(BookingGuard),
    Held(Hold),
    NoWorker,
}

/// A booking on a worker. Dropping it releases the booking as cancelled.
pub(crate) struct BookingGuard {
    router: Arc<SharedRouter>,
    request: Option<RequestId>,
    pub dispatch: Dispatch,
}

impl BookingGuard {
    pub fn first_token(&self) {
        if let Some(request) = self.request {
            self.router.apply(Fact::FirstToken { request });
        }
    }

    pub fn end(&mut self, outcome: Outcome, usage: Usage) {
        if let Some(request) = self.request.take() {
            self.router.apply(Fact::Ended { request, outcome, usage });
        }
    }
}

impl Drop for BookingGuard {
    fn drop(&mut self) {
        self.end(Outcome::Cancelled, Usage::default());
    }
}

/// A request that the policy is holding. Dropping it takes the request back.
pub(crate) struct Hold {
    router: Arc<SharedRouter>,
    request: RequestId,
    answer: oneshot::Receiver<Option<BookingGuard>>,
}

impl Hold {
    /// `None` if its last worker has gone meanwhile.
    pub async fn released(&mut self) -> Option<BookingGuard> {
        (&mut self.answer).await.ok().flatten()
    }

    /// `None` once it has been released.
    pub fn waiting(&self) -> Option<Waiting> {
        self.router.with(|router, now| router.waiting(now, self.request))
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.router.with(|router, _| router.withdraw(self.request));
        self.router.held.remove(&self.request);
    }
}

impl SharedRouter {
    pub(super) fn new(settings: &Settings, clock: Clock) -> Arc<Self> {
        Arc::new(Self {
            router: Mutex::new(Router::new(settings.policy.build(), settings.router.clone())),
            clock,
            held: DashMap::new(),
            wake_changed: Notify::new(),
            delta_changed: Notify::new(),
            next_request: AtomicU64::new(0),
        })
    }

    pub fn now(&self) -> Duration {
        self.clock.now()
    }

    pub fn new_request(&self) -> RequestId {
        RequestId(self.next_request.fetch_add(1, Ordering::Relaxed))
    }

    /// Runs `step` on the router. The time is read under the lock, so it never goes backwards.
    pub fn with<T>(&self, step: impl FnOnce(&mut Router, Duration) -> T) -> T {
        let mut router = self.router.lock();
        let (wake_before, delta_before) = (router.next_wake(), router.next_delta());
        let result = step(&mut router, self.clock.now());
        if router.next_wake() != wake_before {
            self.wake_changed.notify_one();
        }
        if router.next_delta() != delta_before {
            self.delta_changed.notify_one();
        }
        result
    }

    pub fn apply(&self, fact: Fact) {
        self.with(|router, now| router.apply(now, fact));
    }

    pub fn route(self: &Arc<Self>, arrival: Arrival) -> Routed {
        let request = arrival.request;
        self.with(|router, now| match router.arrive(now, arrival) {
            Answer::Send(dispatch) => Routed::Booked(self.guard(request, dispatch)),
            Answer::NoWorker => Routed::NoWorker,
            Answer::Held => {
                let (sender, answer) = oneshot::channel();
                self.held.insert(request, sender);
                Routed::Held(Hold { router: self.clone(), request, answer })
            }
        })
    }

    fn guard(self: &Arc<Self>, request: RequestId, dispatch: Dispatch) -> BookingGuard {
        BookingGuard { router: self.clone(), request: Some(request), dispatch }
    }

    /// Releases held requests when the router wants.
    pub async fn keep_releasing(self: Arc<Self>) -> Infallible {
        loop {
            let wake = self.router.lock().next_wake();
            tokio::select! {
                () = self.wake_changed.notified() => continue,
                () = self.clock.sleep_until(wake) => {}
            }
            for (request, answer) in self.with(|router, now| router.poll(now)) {
                // If the client has just gone, the guard is dropped here and frees its booking.
                let booking = match answer {
                    Answer::Send(dispatch) => Some(self.guard(request, dispatch)),
                    Answer::Held | Answer::NoWorker => None,
                };
                if let Some((_, sender)) = self.held.remove(&request) {
                    let _ = sender.send(booking);
                }
            }
            // A backlog can fall due without a pause, and accepting shares this thread.
            tokio::task::yield_now().await;
        }
    }

    /// Waits until there is something to tell other replicas.
    pub async fn next_delta(&self) -> StateDelta {
        loop {
            let due = self.router.lock().next_delta();
            tokio::select! {
                biased;
                () = self.clock.sleep_until(due) => {}
                () = self.delta_changed.notified() => continue,
            }
            if let Some(delta) = self.with(Router::delta) {
                return delta;
            }
        }
    }
}
