//! `warmlane serve`.

mod discovery;
mod flags;
mod kubernetes;
mod kv_events;
mod migration;
mod reload;
mod settings;
mod spans;
mod split;

use std::ffi::OsString;
use std::sync::Arc;
use std::time::Duration;

use tracing::Level;

pub(super) use self::flags::Flags;
use self::flags::{LogFormat, LogLevel};
pub(super) use self::migration::{translate, with_a_tip};
use self::settings::DEFAULT_POLICY;
use super::console;
use super::signals::{self, Stops};
use crate::experiment::failure::Failure;
use crate::gpu::Gpus;
use crate::proxy::{
    AccessLogFile, AdminPort, Launch, Outputs, RecordKey, Running, Settings, TraceFile,
};
use crate::run::FileError;
use crate::runtime::clock::Clock;
use crate::runtime::line_queue::LineQueue;
use crate::transport::{Identity, bind, resolve};

/// Beyond this, threads would only wait for the routing state.
const MOST_DEFAULT_THREADS: usize = 16;

impl Flags {
    /// `typed` is the command line, which a reload parses again with the files that it names.
    pub(super) async fn run(
        self,
        typed: Vec<OsString>,
        warnings: &[String],
    ) -> Result<(), Failure> {
        let level = match self.log_level {
            LogLevel::Debug => Level::DEBUG,
            LogLevel::Info => Level::INFO,
            LogLevel::Warning => Level::WARN,
            LogLevel::Error => Level::ERROR,
        };
        let stderr = console::log_for_operators(level, self.log_format == LogFormat::Json);
        let stderr = stderr.map_err(Failure::cannot_start)?;
        let mut stops = Stops::catch()?;
        let mut hangups = signals::hangups()?;

        let naming = |flag: &'static str| move |error| Failure::Input(format!("{error} ({flag})"));
        let admin_is_local = resolve(&self.prometheus_host, self.prometheus_port)
            .map_err(naming("--prometheus-host"))?
            .ip()
            .to_canonical()
            .is_loopback();
        let settings = self.settings()?;
        warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        self.warn_of_risky_settings(&settings, admin_is_local);
        let identity = self.certificate().map(|(chain, key)| Identity::load(chain, key));
        let identity = identity.transpose()?;
        let tls = identity.clone().map(Identity::server_tls).transpose()?;
        let (public, address) = bind(&self.host, self.port).map_err(naming("--host, --port"))?;
        let (admin, admin_address) = bind(&self.prometheus_host, self.prometheus_port)
            .map_err(naming("--prometheus-host, --prometheus-port"))?;
        let gpus = Gpus::open(
            self.gpus.nvml_library.as_deref(),
            settings.client.clone(),
            settings.workers.iter().flat_map(|w| &w.gpus),
        )?;
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let threads = self.threads.unwrap_or(cores.min(MOST_DEFAULT_THREADS));
        let policy = settings.policy.name().to_owned();
        let launch = Launch {
            admin: Some(AdminPort {
                listener: admin,
                is_local: admin_is_local,
                shares_worker_routes: self.security.public_worker_routes,
            }),
            tls,
            gpus: Some(gpus),
            outputs: self.outputs(stderr)?,
            reloader: Some(self.reloader(typed, identity)),
            ..Launch::bare(settings, Clock::start(1.0), public, threads)
        };
        let running = Running::start(launch).await.map_err(Failure::cannot_start)?;
        let workers = running.workers();
        tracing::info!(%address, admin = %admin_address, policy, workers, "listening");

        loop {
            tokio::select! {
                () = stops.next() => break,
                _ = hangups.recv() => running.ask_for_reload(),
                job = running.death() => {
                    running.stop().await;
                    return Err(Failure::Server(format!(
                        "a bug in warmlane ended a background task ({job}), so the router has stopped"
                    )));
                }
            }
        }
        shut_down(running, self.timeouts.shutdown_timeout_secs, stops).await
    }

    fn warn_of_risky_settings(&self, settings: &Settings, admin_is_local: bool) {
        let keys = &settings.keys;
        let longest_hold = self.routing.max_hold_secs;
        if self.policy.is_none() && settings.policy.name() == DEFAULT_POLICY && longest_hold > 0.0 {
            tracing::info!(
                "the default policy may hold a request for up to {longest_hold} s when the fleet is overloaded (--max-hold-secs, --policy)"
            );
        }
        if !admin_is_local && keys.admin.is_none() {
            tracing::info!(
                "--prometheus-host is not loopback, so only /metrics is open there until --admin-token is set"
            );
        }
        if self.security.public_worker_routes && keys.admin.is_none() {
            tracing::warn!(
                "any client can add and remove workers (--public-worker-routes, --admin-token)"
            );
        }
        if keys.clients.is_empty() && std::env::var_os("API_KEY_VALIDATION_URLS").is_some() {
            tracing::warn!(
                "vllm-router's API_KEY_VALIDATION_URLS is not read, so clients are unchecked: list their keys in --client-api-keys or --tenants"
            );
        }
    }

    fn record_key(&self) -> Result<RecordKey, FileError> {
        if let Some(path) = &self.record_key_file {
            let unusable = |error| format!("cannot use --record-key-file: {error}");
            return RecordKey::given(path).map_err(|error| FileError::new(path, unusable(error)));
        }
        let kept = RecordKey::kept();
        if let Err(error) = &kept
            && (self.record.is_some() || self.redis_url.is_none())
        {
            tracing::warn!(
                "the key for ids can't be kept ({error}), so only a replica's Redis can join this run's recording and sessions to a later run's: give --record-key-file"
            );
        }
        Ok(kept.unwrap_or_default())
    }

    fn outputs(&self, stderr: LineQueue) -> Result<Outputs, FileError> {
        let tracing = self.spans.tracing();
        let writes_ids = self.record.is_some() || self.access_log.is_some() || tracing.is_some();
        let key = writes_ids.then(|| self.record_key().map(Arc::new)).transpose()?;
        let recording = self.record.as_deref().map(|path| {
            TraceFile::open(path, self.record_block_size)
                .map_err(|error| FileError::new(path, format!("cannot --record: {error}")))
        });
        let access_log = self.access_log.as_deref().map(|path| {
            AccessLogFile::open(path)
                .map_err(|error| FileError::new(path, format!("cannot open --access-log: {error}")))
        });
        let recording = recording.transpose()?;
        let access_log = access_log.transpose()?;
        Ok(Outputs { recording, access_log, tracing, key, stderr: Some(stderr) })
    }
}

/// A second signal ends the wait.
async fn shut_down(running: Running, grace: Duration, mut stops: Stops) -> Result<(), Failure> {
    tracing::info!("draining");
    tokio::select! {
        _ = tokio::time::timeout(grace, running.drain()) => {}
        () = stops.next() => {}
    }
    match running.stop().await {
        0 => Ok(()),
        cut_off => Err(Failure::Server(format!(
            "{cut_off} requests were still running and were cut off (--shutdown-timeout-secs)"
        ))),
    }
}
