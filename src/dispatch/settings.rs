//! The dispatcher's limits, and its rules for workers that fail.

use std::time::Duration;

/// All that a [`Dispatcher`](super::Dispatcher) can be told. The defaults are those of `serve`.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct DispatchSettings {
    /// Seeds [`Scene::random`](crate::routing::Scene::random).
    pub seed: u64,
    /// Break ties by the seed instead of in rotation.
    pub(crate) draw_ties: bool,
    /// Sessions remembered. The least recently used is forgotten first.
    pub max_sessions: usize,
    /// How many requests may wait, and for how long.
    pub queue: QueueLimits,
    /// How long a worker may be silent.
    pub timeouts: Timeouts,
    /// Retries and ejection.
    pub failover: Failover,
    /// Health checks.
    pub probes: Probes,
}

impl Default for DispatchSettings {
    fn default() -> Self {
        Self {
            seed: 0,
            draw_ties: false,
            max_sessions: 50_000,
            queue: QueueLimits::DEFAULT,
            timeouts: Timeouts::DEFAULT,
            failover: Failover::DEFAULT,
            probes: Probes::DEFAULT,
        }
    }
}

impl DispatchSettings {
    /// How long a worker that joins a running router takes to get its full share, by default.
    pub(crate) const SLOW_START: Duration = Duration::from_secs(30);
    /// Longer than any run.
    pub(crate) const NEVER: Duration = Duration::from_secs(365 * 24 * 3600);

    /// With no shedding, so that every policy is given every request. Unless `workers_fail`, it has
    /// no probes, timeouts, retries or ejection either, so that nothing colours an experiment.
    pub(crate) fn for_experiment(workers_fail: bool) -> Self {
        let all = usize::MAX / 4;
        let queue = QueueLimits { max_in_flight: all, max_held: all, ..QueueLimits::DEFAULT };
        let failing = Self { queue, ..Self::default() };
        if workers_fail {
            return failing;
        }
        Self {
            timeouts: Timeouts {
                first_token: Self::NEVER,
                idle: Self::NEVER,
                request: Self::NEVER,
                retry_window: Duration::ZERO,
            },
            failover: Failover { retries: 0, eject_after: None, rests: false, ..Failover::DEFAULT },
            probes: Probes { interval: None, ..Probes::DEFAULT },
            ..failing
        }
    }
}

/// A request is *queued* while it waits for a slot, and *held* while it waits for anything else.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct QueueLimits {
    /// The slots, of which each request that is on a worker has one.
    pub max_in_flight: usize,
    /// Requests queued at once.
    pub max_queued: usize,
    /// The longest that a request is queued before it is denied.
    pub queue_timeout: Duration,
    /// Requests held at once. Past this, one that would be held is denied.
    pub max_held: usize,
    /// The longest that a request is held, whatever the policy wants. The default leaves two
    /// minutes for its reply, since many clients hang up after five.
    pub max_hold: Duration,
}

impl QueueLimits {
    pub(crate) const DEFAULT: Self = Self {
        max_in_flight: 32_768,
        max_queued: 100,
        queue_timeout: Duration::from_secs(60),
        max_held: 10_000,
        max_hold: Duration::from_secs(180),
    };
}

/// Limits on a worker's silence.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Timeouts {
    /// From dispatch to a stream's first token.
    pub first_token: Duration,
    /// Between the bytes of a reply that has begun.
    pub idle: Duration,
    /// From dispatch to the start of any reply, which for one that isn't streamed is its end.
    pub request: Duration,
    /// From a stream's arrival, how long its headers wait for its first event. With none, a worker's
    /// headers are passed on as they come.
    pub retry_window: Duration,
}

impl Timeouts {
    pub(crate) const DEFAULT: Self = Self {
        first_token: Duration::from_secs(600),
        idle: Duration::from_secs(120),
        request: Duration::from_secs(1800),
        retry_window: Duration::from_secs(50),
    };

    /// A stream is never silent for this long, which is within any load balancer's idle timeout.
    const LONGEST_SILENCE: Duration = Duration::from_secs(15);
    /// With no retry window, a worker still gets this long to send its headers.
    const WAIT_FOR_HEADERS: Duration = Duration::from_secs(1);

    pub(crate) fn to_begin(self, streamed: bool) -> Timeout {
        if streamed && self.first_token <= self.request {
            Timeout { limit: self.first_token, flag: "--first-token-timeout-secs" }
        } else {
            Timeout { limit: self.request, flag: "--request-timeout-secs" }
        }
    }

    pub(crate) fn between_bytes(self) -> Timeout {
        Timeout { limit: self.idle, flag: "--idle-timeout-secs" }
    }

    /// From a stream's arrival to when it gets headers, whether or not a worker has answered.
    pub(crate) fn to_send_headers(self) -> Duration {
        if self.retry_window.is_zero() { Self::WAIT_FOR_HEADERS } else { self.retry_window }
    }

    /// It leaves room for a timer that is late.
    pub(crate) fn between_keep_alives(self) -> Duration {
        self.to_send_headers().min(Self::LONGEST_SILENCE) * 2 / 3
    }
}

/// One limit on a worker's silence.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Timeout {
    pub(crate) limit: Duration,
    /// The flag that sets it.
    pub(crate) flag: &'static str,
}

/// What is done about failed attempts.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Failover {
    /// The most attempts after a request's first.
    pub retries: u32,
    /// Failures in a row that take a worker out.
    pub eject_after: Option<u32>,
    /// How long a worker's first ejection lasts.
    pub ejection: Duration,
    /// Whether a worker that says that it is too busy is left alone for a while.
    pub rests: bool,
}

impl Failover {
    pub(crate) const EJECT_AFTER: u32 = 3;
    pub(crate) const DEFAULT: Self = Self {
        retries: 3,
        eject_after: Some(Self::EJECT_AFTER),
        ejection: Duration::from_secs(10),
        rests: true,
    };
}

/// How often workers are probed, and how many probes it takes to change their state.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Probes {
    /// With none, a worker is probed once and is then always taken to be up.
    pub interval: Option<Duration>,
    /// Failed probes in a row that mark a worker down.
    pub down_after: u32,
    /// Passed probes in a row that mark it up again.
    pub up_after: u32,
}

impl Probes {
    pub(crate) const INTERVAL: Duration = Duration::from_secs(5);
    /// How often a driver should ask which probes are due.
    pub(crate) const TICK: Duration = Duration::from_millis(200);
    pub(crate) const DEFAULT: Self =
        Self { interval: Some(Self::INTERVAL), down_after: 3, up_after: 2 };
}
