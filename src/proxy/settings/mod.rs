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

pub(crate) use self::discovery::{ApiServer, Discovery, DnsName, Found, Pods, Source, WorkerFile};
pub(crate) use self::extra_route::ExtraRoute;
pub(crate) use self::kv_events::{EventSource, KvEvents, Link};
pub(crate) use self::redis_url::RedisUrl;
pub(crate) use self::tenants::Tenant;
pub(crate) use self::worker_spec::WorkerSpec;
use crate::dispatch::DispatchSettings;
use crate::routing::{PolicySpec, Role};
use crate::transport::{ClientSettings, Secret};

#[derive(Debug, Clone)]
pub(crate) struct Settings {
    pub workers: Vec<WorkerSpec>,
    pub discovery: Discovery,
    /// The data-parallel ranks behind each URL that is found or added while running.
    pub ranks: u32,
    pub policy: PolicySpec,
    /// It chooses among prefill workers in the other's place.
    pub prefill_policy: Option<PolicySpec>,
    /// Prefill workers may be added, and workers' roles are shown.
    pub is_split: bool,
    pub allows_transfer_params: bool,
    pub dispatch: DispatchSettings,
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
    pub health_check: HealthCheck,
    pub keys: Keys,
    /// Where a request's id is looked for, besides `x-request-id`.
    pub request_id_headers: Vec<HeaderName>,
}

impl Settings {
    pub const KV_TOKENS: u32 = 262_144;

    /// With no limits on clients, so that none colours an experiment.
    pub fn for_experiment(
        workers: Vec<WorkerSpec>,
        policy: PolicySpec,
        dispatch: DispatchSettings,
        client: ClientSettings,
    ) -> Self {
        let never = DispatchSettings::NEVER;
        Self {
            is_split: workers.iter().any(|worker| worker.role == Role::Prefill),
            workers,
            discovery: Discovery::DEFAULT,
            ranks: 1,
            policy,
            prefill_policy: None,
            allows_transfer_params: false,
            dispatch,
            kv_tokens: Self::KV_TOKENS,
            kv_events: KvEvents::default(),
            forwards_unknown_models: false,
            extra_routes: Vec::new(),
            redis: None,
            client,
            limits: Limits {
                body_bytes: 1 << 30,
                buffered_bytes: usize::MAX / 2,
                upload: never,
                send: never,
                ..Limits::DEFAULT
            },
            health_check: HealthCheck::DEFAULT,
            keys: Keys::default(),
            request_id_headers: Vec::new(),
        }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Limits {
    pub body_bytes: usize,
    pub json_depth: usize,
    pub buffered_bytes: usize,
    pub upload: Duration,
    pub send: Duration,
}

impl Limits {
    pub const MOST: usize = 10_000_000;
    pub const DEFAULT: Self = Self {
        body_bytes: 128 << 20,
        json_depth: 128,
        buffered_bytes: 4 << 30,
        upload: Duration::from_secs(120),
        send: Duration::from_secs(300),
    };

    /// Past a cgroup's limit the router would be killed, with all its requests. That is `max` if there is none.
    pub fn buffered_bytes_within(memory_limit: &str) -> usize {
        let bytes = memory_limit.trim().parse().unwrap_or(usize::MAX);
        Self::DEFAULT.buffered_bytes.min(bytes / 2)
    }
}

#[derive(Debug, Clone)]
pub(crate) struct HealthCheck {
    pub path: PathAndQuery,
    /// It also bounds the reading of each of the worker's pages.
    pub timeout: Duration,
}

impl HealthCheck {
    pub const DEFAULT: Self =
        Self { path: PathAndQuery::from_static("/health"), timeout: Duration::from_secs(5) };
}

#[derive(Debug, Clone, Default)]
pub(crate) struct Keys {
    /// The tenants' keys are among them.
    pub clients: Vec<Secret>,
    /// If there are any, every client's key is one of theirs.
    pub tenants: Vec<Arc<Tenant>>,
    /// Where a client with a key of the default tenant may name another.
    pub tenant_header: Option<HeaderName>,
    pub worker: Option<Secret>,
    pub admin: Option<Secret>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bodies_get_at_most_half_of_a_containers_memory() {
        let limits = ["1073741824\n", "68719476736\n", "max\n", ""];
        assert_eq!(limits.map(Limits::buffered_bytes_within), [1 << 29, 4 << 30, 4 << 30, 4 << 30]);
    }
}
