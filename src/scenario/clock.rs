//! One engine's own time, which runs slower than the run's while the engine is slow or hung.

use std::num::NonZeroU64;
use std::time::Duration;

/// Times are scaled in whole millionths, so that mapping one there and back never loses any.
const MILLION: u64 = 1_000_000;

/// The default is an engine that has kept the normal pace since time zero.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct EngineClock {
    /// The run's time when the pace last changed.
    changed_at: Duration,
    /// The engine's time at that moment.
    reading: Duration,
    /// The run's nanoseconds for a million of the engine's. `None` while the engine stands still.
    stretch: Option<NonZeroU64>,
}

impl Default for EngineClock {
    fn default() -> Self {
        let stretch = NonZeroU64::new(MILLION);
        Self { changed_at: Duration::ZERO, reading: Duration::ZERO, stretch }
    }
}

impl EngineClock {
    /// From `now` on, the engine does `pace` seconds of work in a second: from 0 to 1.
    pub fn set_pace(&mut self, now: Duration, pace: f64) {
        let stretch = if pace > 0.0 {
            NonZeroU64::new((MILLION as f64 / pace.clamp(1e-9, 1.0)).round() as u64)
        } else {
            None
        };
        if stretch != self.stretch {
            let reading = self.engine_time(now);
            *self = Self { changed_at: now.max(self.changed_at), reading, stretch };
        }
    }

    /// A time before the last change of pace counts as the moment of that change.
    pub fn engine_time(&self, now: Duration) -> Duration {
        let elapsed = now.saturating_sub(self.changed_at);
        let worked = match self.stretch.map(NonZeroU64::get) {
            None => Duration::ZERO,
            Some(MILLION) => elapsed,
            Some(stretch) => nanos(elapsed.as_nanos() * u128::from(MILLION) / u128::from(stretch)),
        };
        self.reading.saturating_add(worked)
    }

    /// When the engine will reach a time of its own at the present pace. `None` while it is 0.
    pub fn run_time(&self, engine_time: Duration) -> Option<Duration> {
        let work = engine_time.saturating_sub(self.reading);
        let elapsed = match self.stretch?.get() {
            MILLION => work,
            stretch => {
                nanos(work.as_nanos().saturating_mul(stretch.into()).div_ceil(MILLION.into()))
            }
        };
        Some(self.changed_at.saturating_add(elapsed))
    }
}

fn nanos(count: u128) -> Duration {
    Duration::from_nanos_u128(count.min(Duration::MAX.as_nanos()))
}
