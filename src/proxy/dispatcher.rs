//! The routing core on the real clock, shared between threads.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use dashmap::DashMap;
use metrics::Histogram;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

use super::Settings;
use crate::clock::Clock;
use crate::routing::{
    Answer, Arrival, Bulletin, Dispatch, Fact, Outcome, PolicySpec, RequestId, Router, Usage,
};

pub(super) struct Dispatcher {
    router: Mutex<Router>,
    clock: Clock,
    /// The handlers of held requests.
    waiting: DashMap<RequestId, oneshot::Sender<Option<Ticket>>>,
    wake_changed: Notify,
    bulletin_changed: Notify,
    next_request: AtomicU64,
    decision_seconds: Histogram,
}

/// A booking on a worker. Dropping it releases the booking as cancelled.
pub(super) struct Ticket {
    dispatcher: Arc<Dispatcher>,
    request: Option<RequestId>,
    pub dispatch: Dispatch,
}

impl Ticket {
    pub fn first_token(&self) {
        if let Some(request) = self.request {
            self.dispatcher.apply(Fact::FirstToken { request });
        }
    }

    pub fn end(&mut self, outcome: Outcome, usage: Usage) {
        if let Some(request) = self.request.take() {
            self.dispatcher.apply(Fact::Ended { request, outcome, usage });
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.end(Outcome::Cancelled, Usage::default());
    }
}

/// Takes a held request back when its client goes away.
struct Withdrawal<'a>(&'a Dispatcher, RequestId);

impl Drop for Withdrawal<'_> {
    fn drop(&mut self) {
        self.0.with_router(|router, _| router.withdraw(self.1));
        self.0.waiting.remove(&self.1);
    }
}

impl Dispatcher {
    pub fn new(settings: &Settings, clock: Clock, decision_seconds: Histogram) -> Arc<Self> {
        Arc::new(Self {
            router: Mutex::new(Router::new(settings.policy.build(), settings.router.clone())),
            clock,
            waiting: DashMap::new(),
            wake_changed: Notify::new(),
            bulletin_changed: Notify::new(),
            next_request: AtomicU64::new(0),
            decision_seconds,
        })
    }

    pub fn now(&self) -> Duration {
        self.clock.now()
    }

    pub fn new_request(&self) -> RequestId {
        RequestId(self.next_request.fetch_add(1, Ordering::Relaxed))
    }

    /// Runs `step` on the router. The time is read under the lock, so it never goes backwards.
    pub fn with_router<T>(&self, step: impl FnOnce(&mut Router, Duration) -> T) -> T {
        let mut router = self.router.lock();
        let (wake_before, bulletin_before) = (router.next_wake(), router.next_bulletin());
        let result = step(&mut router, self.clock.now());
        if router.next_wake() != wake_before {
            self.wake_changed.notify_one();
        }
        if router.next_bulletin() != bulletin_before {
            self.bulletin_changed.notify_one();
        }
        result
    }

    /// Waits until there is something to tell other replicas.
    pub async fn next_bulletin(&self) -> Bulletin {
        loop {
            let due = self.router.lock().next_bulletin();
            tokio::select! {
                biased;
                () = self.clock.sleep_until(due) => {}
                () = self.bulletin_changed.notified() => continue,
            }
            if let Some(bulletin) = self.with_router(Router::bulletin) {
                return bulletin;
            }
        }
    }

    pub fn apply(&self, fact: Fact) {
        self.with_router(|router, now| router.apply(now, fact));
    }

    pub fn set_policy(&self, policy: &PolicySpec) {
        self.with_router(|router, now| router.set_policy(now, policy.build()));
    }

    /// Books a worker, waiting for as long as the policy holds the request.
    pub async fn route(self: &Arc<Self>, arrival: Arrival) -> Option<Ticket> {
        let request = arrival.request;
        let started = Instant::now();
        let answer = self.with_router(|router, now| match router.arrive(now, arrival) {
            Answer::Held => {
                let (sender, receiver) = oneshot::channel();
                self.waiting.insert(request, sender);
                Err(receiver)
            }
            answer => Ok(answer),
        });
        self.decision_seconds.record(started.elapsed());
        match answer {
            Ok(answer) => self.ticket(request, answer),
            Err(receiver) => {
                let _withdrawal = Withdrawal(self, request);
                receiver.await.ok().flatten()
            }
        }
    }

    fn ticket(self: &Arc<Self>, request: RequestId, answer: Answer) -> Option<Ticket> {
        let Answer::Send(dispatch) = answer else { return None };
        Some(Ticket { dispatcher: self.clone(), request: Some(request), dispatch })
    }

    /// Releases held requests when the router wants, for as long as this is polled.
    pub async fn release_held(self: Arc<Self>) {
        loop {
            let wake = self.router.lock().next_wake();
            tokio::select! {
                () = self.wake_changed.notified() => continue,
                () = self.clock.sleep_until(wake) => {}
            }
            for (request, answer) in self.with_router(|router, now| router.poll(now)) {
                // If the client has just gone, the ticket is dropped here and frees its booking.
                let ticket = self.ticket(request, answer);
                if let Some((_, handler)) = self.waiting.remove(&request) {
                    let _ = handler.send(ticket);
                }
            }
        }
    }
}
