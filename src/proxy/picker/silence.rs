//! Has the dispatcher look at a worker's silence whenever it may have lasted too long.

use std::task::{Context, Poll, ready};
use std::time::Duration;

use crate::dispatch::{AttemptError, Dispatcher, Timeouts};
use crate::proxy::fleet::Fleet;
use crate::routing::RequestId;
use crate::runtime::clock::SlidingTimer;

pub(super) struct Silence {
    /// `None` before any output.
    since: Option<Duration>,
    /// `None` if there has been output since the last poll.
    next_look: Option<Duration>,
    timer: SlidingTimer,
}

impl Silence {
    /// That before a reply begins.
    pub fn begin(dispatched: Duration, timeouts: Timeouts, streamed: bool) -> Self {
        let next_look = Some(dispatched + Dispatcher::first_look(timeouts, streamed));
        Self { since: None, next_look, timer: SlidingTimer::default() }
    }

    pub fn note_output(&mut self) {
        self.next_look = None;
    }

    /// `may_move` says that the client has been sent nothing of this attempt.
    pub fn poll(
        &mut self,
        context: &mut Context<'_>,
        (fleet, request): (&Fleet, RequestId),
        idle: Duration,
        may_move: bool,
    ) -> Poll<AttemptError> {
        let next_look =
            self.next_look.get_or_insert_with(|| *self.since.insert(fleet.clock.now()) + idle);
        loop {
            ready!(self.timer.poll_until(fleet.clock.instant(*next_look), context));
            let checked = fleet.dispatcher.with(|dispatcher, now| {
                dispatcher.check_silence(now, request, self.since, may_move)
            });
            match checked {
                Ok(later) => *next_look = later,
                Err(error) => return Poll::Ready(error),
            }
        }
    }
}
