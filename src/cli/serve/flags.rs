//! The flags of `serve`. Where vllm-router has the same setting, it has vllm-router's name.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, ValueEnum, ValueHint};
use http::HeaderName;
use http::uri::PathAndQuery;

use super::discovery::DiscoveryFlags;
use super::kv_events::KvEventFlags;
use super::spans::TraceFlags;
use super::split::SplitFlags;
use crate::cli::server_flags::GpuFlags;
use crate::cli::values::{count, in_seconds, seconds, within};
use crate::dispatch::{DispatchSettings, Failover, Probes, QueueLimits, Timeouts};
use crate::engine::Profile;
use crate::proxy::{ExtraRoute, HealthCheck, Limits, Settings};
use crate::routing::PolicySpec;
use crate::transport::Address;

const MOST: u64 = Limits::MOST as u64;
const MOST_BYTES: u64 = 1 << 40;

#[derive(Debug, Clone, Copy, ValueEnum)]
pub(super) enum LogLevel {
    Debug,
    Info,
    #[value(alias = "warn")]
    Warning,
    #[value(alias = "critical")]
    Error,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(super) enum LogFormat {
    Text,
    Json,
}

fn route(text: &str) -> Result<PathAndQuery, &'static str> {
    match text.parse() {
        Ok(path) if text.starts_with('/') => Ok(path),
        _ => Err("expected a path such as /health"),
    }
}

#[derive(Debug, Args)]
#[command(after_help = "\
SIGHUP reloads the workers, the policy, keys, the certificate and the failure settings. SIGTERM drains.

Examples:
  warmlane serve --worker-urls http://127.0.0.1:8000 http://127.0.0.1:8001
  warmlane serve --worker-dns http://vllm.default.svc.cluster.local:8000
  warmlane serve --config warmlane.toml --record traffic.jsonl")]
pub(in crate::cli) struct Flags {
    /// The workers. More can be added while running
    #[arg(long, value_name = "URL", num_args = 0.., value_delimiter = ',')]
    pub(super) worker_urls: Option<Vec<Address>>,
    /// The policy, by a name that `warmlane policies` lists or by file [default: leastdelay]
    #[arg(long, value_name = "NAME|FILE", value_parser = crate::cli::policies::servable, value_hint = ValueHint::FilePath)]
    pub(super) policy: Option<PolicySpec>,
    /// The address for clients
    #[arg(long, default_value = "127.0.0.1")]
    pub(super) host: String,
    /// The port for clients
    #[arg(long, default_value_t = 30000)]
    pub(super) port: u16,
    /// The address for /metrics and the admin routes
    #[arg(long, value_name = "HOST", default_value = "127.0.0.1")]
    pub(super) prometheus_host: String,
    /// The port for /metrics and the admin routes
    #[arg(long, value_name = "PORT", default_value_t = 29000)]
    pub(super) prometheus_port: u16,
    /// A TOML file whose keys are these flags. Flags given here win
    #[arg(long, value_name = "FILE")]
    pub(super) config: Option<PathBuf>,
    /// Share load, prefixes and sessions with other replicas through this Redis or Valkey
    #[arg(long, value_name = "URL", env = "WARMLANE_REDIS_URL", hide_env_values = true)]
    pub(super) redis_url: Option<String>,
    /// Add the traffic to this trace, with no prompts or session names
    #[arg(long, value_name = "FILE")]
    pub(super) record: Option<PathBuf>,
    /// A secret for the ids in recordings, access logs and spans. Files can be joined if they share one
    /// [default: the replicas' own, or one kept in ~/.local/state/warmlane]
    #[arg(long, value_name = "FILE")]
    pub(super) record_key_file: Option<PathBuf>,
    /// Tokens per block id in the recording
    #[arg(long, value_name = "TOKENS", value_parser = count::<u32>(16..=4096), default_value_t = 32)]
    pub(super) record_block_size: u32,

    #[command(flatten)]
    pub(super) discovery: DiscoveryFlags,
    #[command(flatten)]
    pub(super) routing: RoutingFlags,
    #[command(flatten)]
    pub(super) split: SplitFlags,
    #[command(flatten)]
    pub(super) kv_events: KvEventFlags,
    #[command(flatten)]
    pub(super) security: SecurityFlags,
    #[command(flatten)]
    pub(super) timeouts: TimeoutFlags,
    #[command(flatten)]
    pub(super) failure: FailureFlags,
    #[command(flatten)]
    pub(super) limits: LimitFlags,
    #[command(flatten)]
    pub(super) gpus: GpuFlags,
    #[command(flatten)]
    pub(super) spans: TraceFlags,

    /// The least severe level that is logged
    #[arg(long, value_name = "LEVEL", default_value = "info", help_heading = "Operation")]
    pub(super) log_level: LogLevel,
    /// How logs are written, to standard error
    #[arg(long, value_name = "FORMAT", default_value = "text", help_heading = "Operation")]
    pub(super) log_format: LogFormat,
    /// Add a line of JSON for every request to this file; - for standard output
    #[arg(long, value_name = "FILE", help_heading = "Operation")]
    pub(super) access_log: Option<PathBuf>,
    /// Where a request's id is looked for, besides x-request-id
    #[arg(long, value_name = "NAME", num_args = 0.., value_delimiter = ',', help_heading = "Operation")]
    pub(super) request_id_headers: Vec<HeaderName>,
    /// Threads that serve requests [default: one per core, up to 16]
    #[arg(long, value_name = "N", value_parser = count::<usize>(1..=1024), help_heading = "Operation")]
    pub(super) threads: Option<usize>,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Routing")]
pub(super) struct RoutingFlags {
    /// The KV cache size of a worker whose metrics don't give one
    #[arg(long, value_name = "TOKENS", value_parser = count::<u32>(1..=Profile::MAX_COUNT), default_value_t = Settings::KV_TOKENS)]
    pub kv_tokens: u32,
    /// Data-parallel ranks behind each URL, routed as separate workers
    #[arg(long, value_name = "N", value_parser = count::<u32>(1..=1024), default_value_t = 1)]
    pub intra_node_data_parallel_size: u32,
    /// Pass on a request for a model that no worker lists, such as an adapter loaded on demand
    #[arg(long)]
    pub forward_unknown_models: bool,
    /// Also pass on POSTs to this path, such as an RL framework's own route. It can be repeated
    #[arg(long, value_name = "PATH", num_args = 1.., value_delimiter = ',')]
    pub extra_route: Vec<ExtraRoute>,
    /// The longest that a request is held, by the policy or for a worker to return; 0 turns that off
    #[arg(long, value_name = "SECS", value_parser = within(0.0..=1e6), default_value_t = QueueLimits::DEFAULT.max_hold.as_secs_f64())]
    pub max_hold_secs: f64,
    /// Sessions remembered; the least recently used is forgotten first
    #[arg(long, value_name = "N", value_parser = count::<usize>(1..=MOST), default_value_t = DispatchSettings::default().max_sessions)]
    pub max_sessions: usize,
    /// For cache_aware: the share of a prompt that must match
    #[arg(long, value_name = "SHARE", value_parser = within(0.0..=1.0))]
    pub cache_threshold: Option<f64>,
    /// For cache_aware: the gap in requests that counts as imbalance
    #[arg(long, value_name = "N", value_parser = within(0.0..=1e9))]
    pub balance_abs_threshold: Option<f64>,
    /// For cache_aware: the ratio of requests that counts as imbalance
    #[arg(long, value_name = "X", value_parser = within(0.0..=1e9))]
    pub balance_rel_threshold: Option<f64>,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Security")]
pub(super) struct SecurityFlags {
    /// The workers' API key. It replaces the client's
    #[arg(long, value_name = "KEY", env = "WARMLANE_API_KEY", hide_env_values = true)]
    pub api_key: Option<String>,
    /// API keys; a client must send one of them
    #[arg(long, value_name = "KEY", num_args = 1.., value_delimiter = ',', env = "WARMLANE_CLIENT_API_KEYS", hide_env_values = true)]
    pub client_api_keys: Vec<String>,
    /// A TOML file that gives clients' keys names, priorities and weights
    #[arg(long, value_name = "FILE")]
    pub tenants: Option<PathBuf>,
    /// Let a gateway with one of the --client-api-keys name a request's tenant in this header
    #[arg(long, value_name = "NAME", requires = "tenants")]
    pub tenant_header: Option<HeaderName>,
    /// Let workers be listed, added and removed on the clients' port, as slime expects
    #[arg(long)]
    pub public_worker_routes: bool,
    /// The token for admin routes. Without it they are open on loopback, and closed elsewhere
    #[arg(long, value_name = "KEY", env = "WARMLANE_ADMIN_TOKEN", hide_env_values = true)]
    pub admin_token: Option<String>,
    /// Serve clients over TLS with this certificate chain (PEM)
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    pub tls_cert: Option<PathBuf>,
    /// The chain's private key (PEM)
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    pub tls_key: Option<PathBuf>,
    /// Trust these authorities (PEM) for https workers, instead of the public ones
    #[arg(long, value_name = "FILE")]
    pub ca_cert: Option<PathBuf>,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Timeouts")]
pub(super) struct TimeoutFlags {
    /// The time allowed to connect to a worker
    #[arg(long, value_name = "SECS", value_parser = seconds, default_value = "5")]
    pub connect_timeout_secs: Duration,
    /// The time allowed from dispatch to a stream's first token
    #[arg(long, value_name = "SECS", value_parser = seconds, default_value = in_seconds(Timeouts::DEFAULT.first_token))]
    pub first_token_timeout_secs: Duration,
    /// The silence allowed in a reply that has begun. It restarts while the engine is generating
    #[arg(long, value_name = "SECS", value_parser = seconds, default_value = in_seconds(Timeouts::DEFAULT.idle))]
    pub idle_timeout_secs: Duration,
    /// The time allowed for a reply that isn't streamed, and for any one silence in a stream
    #[arg(long, value_name = "SECS", value_parser = seconds, default_value = in_seconds(Timeouts::DEFAULT.request))]
    pub request_timeout_secs: Duration,
    /// How long a stream may wait for its first event before the client gets headers and keep-alives
    #[arg(long, value_name = "SECS", value_parser = within(0.0..=1e8), default_value = in_seconds(Timeouts::DEFAULT.retry_window))]
    pub retry_window_secs: f64,
    /// How long requests get to finish after SIGTERM
    #[arg(long, value_name = "SECS", value_parser = seconds, default_value = "300")]
    pub shutdown_timeout_secs: Duration,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Failure")]
pub(super) struct FailureFlags {
    /// The most retries on other workers. A reply that has begun is never retried
    #[arg(long, value_name = "N", value_parser = count::<u32>(0..=100), default_value_t = Failover::DEFAULT.retries)]
    pub retry_max_retries: u32,
    /// Pass a worker's failure on, without trying another
    #[arg(long)]
    pub disable_retries: bool,
    /// Consecutive failed requests that eject a worker
    #[arg(long, value_name = "N", value_parser = count::<u32>(1..=MOST), default_value_t = Failover::EJECT_AFTER)]
    pub cb_failure_threshold: u32,
    /// How long a worker's first ejection lasts
    #[arg(long, value_name = "SECS", value_parser = seconds, default_value = in_seconds(Failover::DEFAULT.ejection))]
    pub cb_timeout_duration_secs: Duration,
    /// Never eject a worker for failed requests
    #[arg(long)]
    pub disable_circuit_breaker: bool,
    /// The path for health checks
    #[arg(long, value_name = "PATH", value_parser = route, default_value_t = HealthCheck::DEFAULT.path)]
    pub health_check_endpoint: PathAndQuery,
    /// The time between health checks
    #[arg(long, value_name = "SECS", value_parser = seconds, default_value = in_seconds(Probes::INTERVAL))]
    pub health_check_interval_secs: Duration,
    /// The time allowed for a health check
    #[arg(long, value_name = "SECS", value_parser = seconds, default_value = in_seconds(HealthCheck::DEFAULT.timeout))]
    pub health_check_timeout_secs: Duration,
    /// Consecutive failed health checks that mark a worker down
    #[arg(long, value_name = "N", value_parser = count::<u32>(1..=MOST), default_value_t = Probes::DEFAULT.down_after)]
    pub health_failure_threshold: u32,
    /// Consecutive passed health checks that mark it up again
    #[arg(long, value_name = "N", value_parser = count::<u32>(1..=MOST), default_value_t = Probes::DEFAULT.up_after)]
    pub health_success_threshold: u32,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Overload")]
pub(super) struct LimitFlags {
    /// The most requests on workers at once
    #[arg(long, value_name = "N", value_parser = count::<usize>(1..=MOST), default_value_t = QueueLimits::DEFAULT.max_in_flight)]
    pub max_concurrent_requests: usize,
    /// The most requests that may queue once --max-concurrent-requests is reached
    #[arg(long, value_name = "N", value_parser = count::<usize>(0..=MOST), default_value_t = QueueLimits::DEFAULT.max_queued)]
    pub queue_size: usize,
    /// How long a request may wait in that queue
    #[arg(long, value_name = "SECS", value_parser = seconds, default_value = in_seconds(QueueLimits::DEFAULT.queue_timeout))]
    pub queue_timeout_secs: Duration,
    /// The most requests that may be held
    #[arg(long, value_name = "N", value_parser = count::<usize>(1..=MOST), default_value_t = QueueLimits::DEFAULT.max_held)]
    pub max_held_requests: usize,
    /// The largest request body
    #[arg(long, value_name = "BYTES", value_parser = count::<usize>(1..=MOST_BYTES), default_value_t = Limits::DEFAULT.body_bytes)]
    pub max_payload_size: usize,
    /// The most memory for all request bodies together [default: 4 GiB, or half of the container's memory if that is less]
    #[arg(long, value_name = "BYTES", value_parser = count::<usize>(1..=MOST_BYTES))]
    pub max_buffered_bytes: Option<usize>,
    /// The deepest nesting in a request body
    #[arg(long, value_name = "N", value_parser = count::<usize>(1..=512), default_value_t = Limits::DEFAULT.json_depth)]
    pub max_json_depth: usize,
    /// The time allowed for a client to send its headers, and again for its body
    #[arg(long, value_name = "SECS", value_parser = seconds, default_value = in_seconds(Limits::DEFAULT.upload))]
    pub upload_timeout_secs: Duration,
    /// How long a client may leave a reply unread
    #[arg(long, value_name = "SECS", value_parser = seconds, default_value = in_seconds(Limits::DEFAULT.send))]
    pub send_timeout_secs: Duration,
}
