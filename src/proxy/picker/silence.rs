//! How long a worker may send nothing.

use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::time::Instant;

use crate::clock::{Clock, SlidingTimer};
use crate::proxy::fleet::{Fleet, Health, Worker};
use crate::proxy::request::AttemptError;
use crate::proxy::settings::{Timeout, Timeouts};

/// How often a request that has had nothing looks whether its worker has been found asleep.
const BETWEEN_LOOKS: Duration = Duration::from_secs(2);

pub(super) struct Silence {
    timeout: Timeout,
    has_output: bool,
    /// Since when it has been waited out.
    since: Option<Instant>,
    next_look: Instant,
    timer: SlidingTimer,
}

impl Silence {
    /// That before a reply begins.
    pub fn begin(timeout: Timeout) -> Self {
        let now = Instant::now();
        let next_look = now + BETWEEN_LOOKS.min(timeout.limit);
        Self {
            timeout,
            has_output: false,
            since: Some(now),
            next_look,
            timer: SlidingTimer::default(),
        }
    }

    pub fn note_output(&mut self, timeouts: &Timeouts) {
        (self.timeout, self.has_output, self.since) = (timeouts.between_bytes(), true, None);
    }

    /// `may_move` says whether another worker could take the request.
    pub fn poll(
        &mut self,
        context: &mut Context<'_>,
        (fleet, worker): (&Fleet, &Worker),
        timeouts: &Timeouts,
        may_move: impl Fn() -> bool,
    ) -> Poll<AttemptError> {
        let since = *self.since.get_or_insert_with(|| {
            let now = Instant::now();
            self.next_look = now + self.timeout.limit;
            now
        });
        loop {
            ready!(self.timer.poll_until(self.next_look, context));
            let (now, mut deadline) = (Instant::now(), since + self.timeout.limit);
            if self.has_output {
                let longest = since + timeouts.request.max(self.timeout.limit);
                let excused = last_excuse(worker, fleet.clock).map(|at| at + self.timeout.limit);
                deadline = excused.unwrap_or(deadline).clamp(deadline, longest);
                if now >= longest && timeouts.request > self.timeout.limit {
                    return Poll::Ready(AttemptError::Silent(timeouts.to_begin(false)));
                }
            } else if Health::is_asleep(worker.state.lock().health()) && may_move() {
                return Poll::Ready(AttemptError::Paused);
            }
            if now >= deadline {
                return Poll::Ready(AttemptError::Silent(self.timeout));
            }
            self.next_look =
                if self.has_output { deadline } else { deadline.min(now + BETWEEN_LOOKS) };
        }
    }
}

/// When the engine was last seen generating, perhaps tokens that it keeps back, or paused.
fn last_excuse(worker: &Worker, clock: Clock) -> Option<Instant> {
    let state = worker.state.lock();
    state.last_seen_generating.max(state.health().last_seen_paused()).map(|at| clock.instant(at))
}
