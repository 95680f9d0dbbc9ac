//! The flags of `serve`, checked against one another and turned into the proxy's settings.

use std::path::Path;
use std::time::Duration;

use super::flags::{Flags, RoutingFlags};
use crate::cli::values::secret;
use crate::dispatch::{DispatchSettings, Failover, Probes, QueueLimits, Timeouts};
use crate::experiment::failure::Failure;
use crate::proxy::{HealthCheck, Keys, Limits, Settings, Tenant, WorkerSpec};
use crate::routing::{PolicySpec, Role};
use crate::run::{FileError, read_text};
use crate::transport::{ClientSettings, client_tls};

pub(super) const DEFAULT_POLICY: &str = "leastdelay";
const CACHE_AWARE: &str = "cache_aware";
/// A container sees its own cgroup at the root.
const MEMORY_LIMIT: &str = "/sys/fs/cgroup/memory.max";

impl Flags {
    pub(super) fn settings(&self) -> Result<Settings, Failure> {
        let Self { routing, timeouts, failure, limits, security, .. } = self;
        let discovery = self.discovery.discovery(security.ca_cert.as_deref())?;
        let policy = self.policy()?;
        let [decode_policy, prefill_policy] =
            [&self.split.decode_policy, &self.split.prefill_policy].map(|own| {
                own.as_ref().map_or_else(|| policy.clone(), |own| self.with_thresholds(own.clone()))
            });
        let settings = Settings {
            workers: self.workers(!discovery.sources.is_empty())?,
            discovery,
            ranks: routing.intra_node_data_parallel_size,
            prefill_policy: Some(prefill_policy)
                .filter(|own| own.definition() != decode_policy.definition()),
            policy: decode_policy,
            is_split: self.split.vllm_pd_disaggregation,
            allows_transfer_params: self.split.allow_kv_transfer_params,
            dispatch: self.dispatch_settings(),
            kv_tokens: routing.kv_tokens,
            kv_events: self.kv_events.settings(routing.intra_node_data_parallel_size)?,
            forwards_unknown_models: routing.forward_unknown_models,
            extra_routes: routing.extra_route.clone(),
            client: ClientSettings {
                connect_timeout: timeouts.connect_timeout_secs,
                tls: client_tls(security.ca_cert.as_deref())?,
            },
            limits: Limits {
                body_bytes: limits.max_payload_size,
                json_depth: limits.max_json_depth,
                buffered_bytes: limits.max_buffered_bytes.unwrap_or_else(|| {
                    Limits::buffered_bytes_within(
                        &std::fs::read_to_string(MEMORY_LIMIT).unwrap_or_default(),
                    )
                }),
                upload: limits.upload_timeout_secs,
                send: limits.send_timeout_secs,
            },
            health_check: HealthCheck {
                path: failure.health_check_endpoint.clone(),
                timeout: failure.health_check_timeout_secs,
            },
            keys: self.keys()?,
            // Parsed here, since clap would repeat a wrong one, password and all.
            redis: (self.redis_url.as_deref().map(str::parse).transpose())
                .map_err(|cause| Failure::Input(format!("--redis-url: {cause}")))?,
            request_id_headers: self.request_id_headers.clone(),
        };
        let is_worker = |url: &&String| {
            settings.workers.iter().any(|worker| worker.address.to_string() == **url)
        };
        if settings.discovery.sources.is_empty()
            && let Some(url) = settings.kv_events.listed.keys().find(|url| !is_worker(url))
        {
            tracing::warn!("--kv-event-source: {url} is not among the --worker-urls");
        }
        Ok(settings)
    }

    fn dispatch_settings(&self) -> DispatchSettings {
        let Self { routing, timeouts, failure, limits, .. } = self;
        DispatchSettings {
            seed: rand::random(),
            draw_ties: false,
            max_sessions: routing.max_sessions,
            queue: QueueLimits {
                max_in_flight: limits.max_concurrent_requests,
                max_queued: limits.queue_size,
                queue_timeout: limits.queue_timeout_secs,
                max_held: limits.max_held_requests,
                max_hold: Duration::from_secs_f64(routing.max_hold_secs),
            },
            timeouts: Timeouts {
                first_token: timeouts.first_token_timeout_secs,
                idle: timeouts.idle_timeout_secs,
                request: timeouts.request_timeout_secs,
                retry_window: Duration::from_secs_f64(timeouts.retry_window_secs),
            },
            failover: Failover {
                retries: if failure.disable_retries { 0 } else { failure.retry_max_retries },
                eject_after: (!failure.disable_circuit_breaker)
                    .then_some(failure.cb_failure_threshold),
                ejection: failure.cb_timeout_duration_secs,
                ..Failover::DEFAULT
            },
            probes: Probes {
                interval: Some(failure.health_check_interval_secs),
                down_after: failure.health_failure_threshold,
                up_after: failure.health_success_threshold,
            },
        }
    }

    /// The files of the chain and of its key.
    pub(super) fn certificate(&self) -> Option<(&Path, &Path)> {
        self.security.tls_cert.as_deref().zip(self.security.tls_key.as_deref())
    }

    fn workers(&self, discovers: bool) -> Result<Vec<WorkerSpec>, Failure> {
        // A file that an editor has just emptied must not empty the fleet.
        let has_others = discovers || !self.split.decode.is_empty();
        let whole = self.worker_urls.as_deref().or(has_others.then_some(&[])).ok_or_else(|| {
            Failure::input("give the workers with --worker-urls, --decode, --worker-dns, --worker-file or --service-discovery; to start with none, give --worker-urls with no value")
        })?;
        let prefill = Vec::from_iter(self.split.prefill_urls().cloned());
        let urls = [&prefill, whole, &self.split.decode].concat();
        let ranks = self.routing.intra_node_data_parallel_size;
        let gpus = self.gpus.groups(urls.len() * ranks as usize)?;
        let flags =
            if urls.len() > whole.len() { "--prefill and --decode" } else { "--worker-urls" };
        let mut workers = WorkerSpec::list(&urls, ranks, gpus)
            .map_err(|cause| Failure::Input(format!("{flags}: {cause}")))?;
        workers[..prefill.len() * ranks as usize]
            .iter_mut()
            .for_each(|one| one.role = Role::Prefill);
        Ok(workers)
    }

    fn thresholds(&self) -> impl Iterator<Item = (&'static str, f64)> {
        let RoutingFlags { cache_threshold, balance_abs_threshold, balance_rel_threshold, .. } =
            self.routing;
        let thresholds = [
            ("cache_threshold", cache_threshold),
            ("balance_abs_threshold", balance_abs_threshold),
            ("balance_rel_threshold", balance_rel_threshold),
        ];
        thresholds.into_iter().filter_map(|(key, value)| Some((key, value?)))
    }

    /// Thresholds with no policy mean cache_aware, since that is vllm-router's default.
    fn policy(&self) -> Result<PolicySpec, Failure> {
        let default = if self.thresholds().next().is_some() { CACHE_AWARE } else { DEFAULT_POLICY };
        let policy = self.policy.clone().map_or_else(|| PolicySpec::preset(default), Ok);
        Ok(self.with_thresholds(policy.map_err(Failure::input)?))
    }

    fn with_thresholds(&self, mut policy: PolicySpec) -> PolicySpec {
        for (key, value) in self.thresholds() {
            match policy.with_parameter(key, value) {
                Ok(changed) => policy = changed,
                Err(_) => tracing::warn!(
                    "--{} is only for {CACHE_AWARE}, and has no effect on {}",
                    key.replace('_', "-"),
                    policy.name()
                ),
            }
        }
        policy
    }

    fn keys(&self) -> Result<Keys, Failure> {
        let security = &self.security;
        let optional =
            |flag, key: &Option<String>| key.as_deref().map(|key| secret(flag, key)).transpose();
        let unnamed = security.client_api_keys.iter().map(|key| secret("--client-api-keys", key));
        let mut keys = Keys {
            clients: unnamed.collect::<Result<_, _>>()?,
            tenants: Vec::new(),
            tenant_header: security.tenant_header.clone(),
            worker: optional("--api-key", &security.api_key)?,
            admin: optional("--admin-token", &security.admin_token)?,
        };
        if let Some(path) = &security.tenants {
            let tenants =
                Tenant::list(&read_text(path)?, &keys.clients, keys.tenant_header.is_some());
            keys.tenants = tenants.map_err(|cause| FileError::new(path, cause))?;
            keys.clients = keys.tenants.iter().flat_map(|tenant| tenant.keys.clone()).collect();
        }
        check_worker_routes(security.public_worker_routes, &keys)?;
        Ok(keys)
    }
}

/// Whoever adds a worker is sent clients' prompts, so that must be no easier than being a client.
pub(super) fn check_worker_routes(are_public: bool, keys: &Keys) -> Result<(), Failure> {
    if are_public && keys.admin.is_none() && !keys.clients.is_empty() {
        return Err(Failure::input(
            "clients need a key, so --public-worker-routes needs one too: set --admin-token",
        ));
    }
    Ok(())
}
