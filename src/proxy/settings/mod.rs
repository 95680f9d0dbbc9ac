//! The proxy's validated settings.

mod discovery;
mod extra_route;
mod kv_events;
mod redis_url;
mod tenants;
mod worker_spec;

use std::sync::Arc;
use std::time::Duration;

use http::HeaderName;
use http::uri::PathAndQuery;

pub(crate) use self::discovery::{Discovery, Source};
pub(crate) use self::extra_route::ExtraRoute;
pub(crate) use self::kv_events::{EventSource, KvEvents, Link};
pub(crate) use self::redis_url::RedisUrl;
pub(crate) use self::tenants::Tenant;
pub(crate) use self::worker_spec::WorkerSpec;
use crate::routing::{PolicySpec, RouterSettings};
use crate::transport::{ClientSettings, Secret};

#[derive(Debug, Clone)]
pub(crate) struct Settings {
    pub workers: Vec<WorkerSpec>,
    pub discovery: Discovery,
    /// The data-parallel ranks behind each URL that is found or added while running.
    pub ranks: u32,
    pub policy: PolicySpec,
    pub router: RouterSettings,
    /// The pool of a worker that doesn't publish its own.
    pub kv_tokens: u32,
    pub kv_events: KvEvents,
    /// A model that no worker lists goes to any of them.
    pub forwards_unknown_models: bool,
    pub extra_routes: Vec<ExtraRoute>,
    /// Where replicas meet.
    pub redis: Option<RedisUrl>,
    pub client: ClientSettings,
    pub limits: Limits,
    pub timeouts: Timeouts,
    pub failover: Failover,
    pub probes: Probes,
    pub keys: Keys,
    /// Where a request's id is looked for, besides `x-request-id`.
    pub request_id_headers: Vec<HeaderName>,
}

impl Settings {
    pub const KV_TOKENS: u32 = 262_144;

    /// With no retries, ejection, shedding or timeouts, so that nothing colours an experiment.
    pub fn for_experiment(
        workers: Vec<WorkerSpec>,
        policy: PolicySpec,
        client: ClientSettings,
    ) -> Self {
        let never = Duration::from_secs(365 * 24 * 3600);
        Self {
            workers,
            discovery: Discovery::DEFAULT,
            ranks: 1,
            policy,
            router: RouterSettings::default(),
            kv_tokens: Self::KV_TOKENS,
            kv_events: KvEvents::default(),
            forwards_unknown_models: false,
            extra_routes: Vec::new(),
            redis: None,
            client,
            limits: Limits {
                requests: Limits::MOST,
                body_bytes: 1 << 30,
                buffered_bytes: usize::MAX / 2,
                upload: never,
                send: never,
                ..Limits::DEFAULT
            },
            timeouts: Timeouts {
                first_token: never,
                idle: never,
                request: never,
                retry_window: Duration::ZERO,
            },
            failover: Failover {
                retries: 0,
                eject_after: None,
                heed_retry_after: false,
                ..Failover::DEFAULT
            },
            probes: Probes { interval: None, ..Probes::DEFAULT },
            keys: Keys::default(),
            request_id_headers: Vec::new(),
        }
    }

    /// With the probes, timeouts, retries and ejection that `serve` has by default.
    pub fn with_failover(self) -> Self {
        let (timeouts, failover, probes) = (Timeouts::DEFAULT, Failover::DEFAULT, Probes::DEFAULT);
        Self { timeouts, failover, probes, ..self }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Limits {
    pub requests: usize,
    pub queue: usize,
    pub queue_wait: Duration,
    pub body_bytes: usize,
    pub json_depth: usize,
    pub buffered_bytes: usize,
    pub upload: Duration,
    pub send: Duration,
}

impl Limits {
    pub const MOST: usize = 10_000_000;
    pub const DEFAULT: Self = Self {
        requests: 32_768,
        queue: 100,
        queue_wait: Duration::from_secs(60),
        body_bytes: 128 << 20,
        json_depth: 128,
        buffered_bytes: 4 << 30,
        upload: Duration::from_secs(120),
        send: Duration::from_secs(300),
    };
}

#[derive(Debug, Clone)]
pub(crate) struct Timeouts {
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
    pub const DEFAULT: Self = Self {
        first_token: Duration::from_secs(600),
        idle: Duration::from_secs(120),
        request: Duration::from_secs(1800),
        retry_window: Duration::from_secs(50),
    };

    /// A stream is never silent for this long, which is within any load balancer's idle timeout.
    const LONGEST_SILENCE: Duration = Duration::from_secs(15);
    /// With no retry window, a worker still gets this long to send its headers.
    const WAIT_FOR_HEADERS: Duration = Duration::from_secs(1);

    pub fn to_begin(&self, streamed: bool) -> Timeout {
        match streamed && self.first_token <= self.request {
            true => Timeout { limit: self.first_token, flag: "--first-token-timeout-secs" },
            false => Timeout { limit: self.request, flag: "--request-timeout-secs" },
        }
    }

    pub fn between_bytes(&self) -> Timeout {
        Timeout { limit: self.idle, flag: "--idle-timeout-secs" }
    }

    /// From a stream's arrival to when it gets headers, whether or not a worker has answered.
    pub fn to_send_headers(&self) -> Duration {
        if self.retry_window.is_zero() { Self::WAIT_FOR_HEADERS } else { self.retry_window }
    }

    /// It leaves room for a timer that is late.
    pub fn between_keep_alives(&self) -> Duration {
        self.to_send_headers().min(Self::LONGEST_SILENCE) * 2 / 3
    }
}

/// A limit on a worker's silence, with the flag that sets it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Timeout {
    pub limit: Duration,
    pub flag: &'static str,
}

#[derive(Debug, Clone)]
pub(crate) struct Failover {
    pub retries: u32,
    /// Failures in a row that take a worker out.
    pub eject_after: Option<u32>,
    pub ejection: Duration,
    pub heed_retry_after: bool,
}

impl Failover {
    pub const EJECT_AFTER: u32 = 3;
    pub const DEFAULT: Self = Self {
        retries: 3,
        eject_after: Some(Self::EJECT_AFTER),
        ejection: Duration::from_secs(10),
        heed_retry_after: true,
    };
}

#[derive(Debug, Clone)]
pub(crate) struct Probes {
    /// With none, workers are asked once what they serve and are always taken to be up.
    pub interval: Option<Duration>,
    pub timeout: Duration,
    pub path: PathAndQuery,
    pub down_after: u32,
    pub up_after: u32,
}

impl Probes {
    pub const INTERVAL: Duration = Duration::from_secs(5);
    pub const DEFAULT: Self = Self {
        interval: Some(Self::INTERVAL),
        timeout: Duration::from_secs(5),
        path: PathAndQuery::from_static("/health"),
        down_after: 3,
        up_after: 2,
    };
}

#[derive(Debug, Clone, Default)]
pub(crate) struct Keys {
    /// The tenants' keys are among them.
    pub clients: Vec<Secret>,
    /// If there are any, every client's key is one of theirs.
    pub tenants: Vec<Arc<Tenant>>,
    pub worker: Option<Secret>,
    pub admin: Option<Secret>,
}
