//! A request that has no worker at the moment.

use std::sync::Arc;

use crate::dispatch::{Answer, Next};
use crate::prefix::Prefix;
use crate::proxy::fleet::{Fleet, Ticket};
use crate::proxy::request::OpenRecord;
use crate::proxy::settings::Settings;

pub(crate) struct PendingRequest {
    /// It is dropped before the record, so a request that has been accounted for has no load left.
    pub(super) ticket: Ticket,
    pub record: OpenRecord,
    /// Those in force when it arrived.
    pub settings: Arc<Settings>,
    pub(super) fleet: Arc<Fleet>,
    /// Its prompt's, if that is all text.
    pub(super) text_bytes: Option<usize>,
    /// All of its prompt could be counted.
    pub(super) is_counted: bool,
    /// Its prompt, if KV events can speak of that only through a tag.
    pub(super) text: Option<Arc<Prefix>>,
}

impl PendingRequest {
    /// Returns once the dispatcher has an answer.
    pub(super) async fn wait(&mut self) {
        let request = self.ticket.request;
        let waiting =
            self.fleet.dispatcher.with(|dispatcher, now| dispatcher.waiting(now, request));
        self.record.begin_wait(request, waiting);
        let waiter = Waiter(self);
        waiter.0.ticket.answered().await;
    }
}

/// Notes how long a request has waited, whether it is answered or its client leaves.
struct Waiter<'a>(&'a mut PendingRequest);

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        let PendingRequest { ticket, record, .. } = &mut *self.0;
        match ticket.next {
            Next::Retry(Answer::Send(dispatch)) => record.end_wait(Some(dispatch.waited)),
            Next::Retry(Answer::Denied(_, waited)) => record.end_wait(Some(waited)),
            _ => record.leave_wait(ticket.withdraw()),
        }
    }
}
