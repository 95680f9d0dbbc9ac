//! A request's claim on the dispatcher, which can't be left open.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;

use super::shared_dispatcher::SharedDispatcher;
use crate::dispatch::{Answer, Arrival, AttemptEnd, Denial, Dispatcher, Next, Waiting};
use crate::routing::{RequestId, Usage, Waited};

/// Dropping it withdraws the request, from the queue or from its worker.
pub(crate) struct Ticket {
    dispatcher: Arc<SharedDispatcher>,
    pub request: RequestId,
    /// The dispatcher's last word on it.
    pub next: Next,
    /// Where the answer comes, while that word is to wait.
    later: Option<oneshot::Receiver<Answer>>,
}

impl Ticket {
    pub fn arrive(dispatcher: Arc<SharedDispatcher>, arrival: Arrival) -> Self {
        let request = arrival.request;
        let mut ticket = Self { dispatcher, request, next: Next::Done, later: None };
        ticket.ask(|dispatcher, now| Next::Retry(dispatcher.arrive(now, arrival)));
        ticket
    }

    pub fn end_attempt(&mut self, end: AttemptEnd, usage: Usage) {
        let request = self.request;
        self.ask(|dispatcher, now| dispatcher.attempt_ended(now, request, end, usage));
    }

    fn ask(&mut self, step: impl FnOnce(&mut Dispatcher, Duration) -> Next) {
        self.next = self.dispatcher.with(|dispatcher, now| {
            let next = step(dispatcher, now);
            // This is under the lock, or a poll could answer before anyone was listening.
            if next == Next::Retry(Answer::Wait) {
                let (sender, receiver) = oneshot::channel();
                self.dispatcher.waiting.insert(self.request, sender);
                self.later = Some(receiver);
            }
            next
        });
    }

    /// Returns once the request no longer waits.
    pub async fn answered(&mut self) {
        if let Some(later) = &mut self.later {
            let stopped = Answer::Denied(Denial::ShuttingDown, Waited::default());
            self.next = Next::Retry(later.await.unwrap_or(stopped));
            self.later = None;
        }
    }

    /// Says what the request was waiting for, if it was.
    pub fn withdraw(&mut self) -> Option<Waiting> {
        let last_word = std::mem::replace(&mut self.next, Next::Done);
        if !matches!(last_word, Next::Retry(Answer::Send(_) | Answer::Wait)) {
            return None;
        }
        let waiting =
            self.dispatcher.with(|dispatcher, now| dispatcher.withdraw(now, self.request));
        if self.later.take().is_some() {
            self.dispatcher.waiting.remove(&self.request);
        }
        waiting
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.withdraw();
    }
}
