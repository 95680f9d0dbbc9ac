//! The real clock, as time since a start, optionally running faster.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::time::{Instant, Sleep};

/// Longer than any run, and short enough for the timer.
const FOR_EVER: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

#[derive(Debug, Clone, Copy)]
pub(crate) struct Clock {
    origin: Instant,
    speed: f64,
}

impl Clock {
    pub fn start(speed: f64) -> Self {
        Self { origin: Instant::now(), speed }
    }

    /// The same clock, with its zero `lead` of real time from now.
    pub fn restarted_in(self, lead: Duration) -> Self {
        Self { origin: Instant::now() + lead, ..self }
    }

    pub fn speed(self) -> f64 {
        self.speed
    }

    pub fn now(self) -> Duration {
        self.origin.elapsed().mul_f64(self.speed)
    }

    /// Deadlines are absolute, so a timer that fires late doesn't delay the next.
    pub fn instant(self, time: Duration) -> Instant {
        let real = Duration::try_from_secs_f64(time.as_secs_f64() / self.speed);
        self.origin + real.unwrap_or(FOR_EVER).min(FOR_EVER)
    }

    /// Sleeps until a time or, given none, for ever.
    pub async fn sleep_until(self, time: impl Into<Option<Duration>>) {
        match time.into().map(|time| self.instant(time)) {
            // The timer would round even a past deadline up to its next tick.
            Some(instant) if instant <= Instant::now() => {}
            Some(instant) => tokio::time::sleep_until(instant).await,
            None => std::future::pending().await,
        }
    }
}

/// A timer for a deadline that keeps moving later, as a stream's does with every chunk.
#[derive(Debug, Default)]
pub(crate) struct SlidingTimer(Option<Pin<Box<Sleep>>>);

impl SlidingTimer {
    pub fn poll_until(&mut self, deadline: Instant, context: &mut Context<'_>) -> Poll<()> {
        let sleep = self.0.get_or_insert_with(|| Box::pin(tokio::time::sleep_until(deadline)));
        loop {
            // Moving the timer on each time would cost more than letting it fire early.
            if sleep.deadline() > deadline || sleep.deadline() < deadline && sleep.is_elapsed() {
                sleep.as_mut().reset(deadline);
            }
            ready!(sleep.as_mut().poll(context));
            if sleep.deadline() >= deadline {
                return Poll::Ready(());
            }
        }
    }
}
