//! Reading the command line and its files again while serving.

use std::ffi::OsString;
use std::fmt::Debug;
use std::sync::Arc;

use super::Flags;
use super::settings::check_worker_routes;
use crate::cli::{Command, Invocation};
use crate::experiment::failure::Failure;
use crate::proxy::{Reloaded, Reloader};
use crate::transport::Identity;

/// What the router started with, as far as a reload needs to know.
struct Start {
    typed: Vec<OsString>,
    identity: Option<Arc<Identity>>,
    shares_worker_routes: bool,
    fixed: Vec<(&'static str, String)>,
}

impl Flags {
    /// `typed` is the command line that these flags came from.
    pub(super) fn reloader(
        &self,
        typed: Vec<OsString>,
        identity: Option<Arc<Identity>>,
    ) -> Reloader {
        let start = Start {
            typed,
            identity,
            shares_worker_routes: self.security.public_worker_routes,
            fixed: self.fixed(),
        };
        Arc::new(move || match Invocation::parse(&start.typed).map(|parsed| parsed.command) {
            Ok(Command::Serve(flags)) => Ok(start.adopt(&flags)?),
            Ok(_) => Err("the command is not serve".into()),
            Err(error) => Err(crate::cli::config::in_a_line(&error).into()),
        })
    }

    /// The flags that only a start puts in force, each with its value.
    fn fixed(&self) -> Vec<(&'static str, String)> {
        let Self { routing, security, timeouts, limits, .. } = self;
        let values: &[(&'static str, &dyn Debug)] = &[
            ("--host", &self.host),
            ("--port", &self.port),
            ("--prometheus-host", &self.prometheus_host),
            ("--prometheus-port", &self.prometheus_port),
            ("--redis-url", &self.redis_url),
            ("--record", &self.record),
            ("--record-key-file", &self.record_key_file),
            ("--record-block-size", &self.record_block_size),
            ("--access-log", &self.access_log),
            ("--enable-trace or one of its settings", &self.spans),
            ("--log-level", &self.log_level),
            ("--log-format", &self.log_format),
            ("--threads", &self.threads),
            ("--kv-tokens", &routing.kv_tokens),
            ("--max-hold-secs", &routing.max_hold_secs),
            ("--max-sessions", &routing.max_sessions),
            ("--tls-cert", &security.tls_cert.is_some()),
            ("--public-worker-routes", &security.public_worker_routes),
            ("--ca-cert", &security.ca_cert),
            ("--connect-timeout-secs", &timeouts.connect_timeout_secs),
            ("--shutdown-timeout-secs", &timeouts.shutdown_timeout_secs),
            ("--max-concurrent-requests", &limits.max_concurrent_requests),
            ("--queue-size", &limits.queue_size),
            ("--queue-timeout-secs", &limits.queue_timeout_secs),
            ("--max-held-requests", &limits.max_held_requests),
            ("--max-payload-size", &limits.max_payload_size),
            ("--max-buffered-bytes", &limits.max_buffered_bytes),
            ("--max-json-depth", &limits.max_json_depth),
            ("--upload-timeout-secs", &limits.upload_timeout_secs),
            ("--send-timeout-secs", &limits.send_timeout_secs),
            ("--nvml-library", &self.gpus.nvml_library),
        ];
        values.iter().map(|(flag, value)| (*flag, format!("{value:?}"))).collect()
    }
}

impl Start {
    fn adopt(&self, flags: &Flags) -> Result<Reloaded, Failure> {
        let settings = flags.settings()?;
        check_worker_routes(self.shares_worker_routes, &settings.keys)?;
        let renewed = self.identity.clone().zip(flags.certificate());
        let certificate = renewed.map(|(identity, (chain, key))| identity.renewal(chain, key));
        let certificate = certificate.transpose()?;
        for (flag, _) in flags.fixed().iter().filter(|now| !self.fixed.contains(now)) {
            tracing::warn!("{flag} has changed, which takes effect only at the next start");
        }
        Ok(Reloaded { settings, certificate })
    }
}
