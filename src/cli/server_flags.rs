//! The flags that the commands which send to servers have in common.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use clap::Args;

use super::values::{in_seconds, seconds, secret, within};
use crate::experiment::failure::Failure;
use crate::experiment::{Restart, Servers};
use crate::gpu::{GpuGroup, Gpus};
use crate::load::{Access, PromptFormat, Served};
use crate::proxy::Settings;
use crate::run::Slo;
use crate::trace::TokenRange;
use crate::transport::{ClientSettings, client_tls};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// An overloaded fleet can keep a request waiting for many minutes.
pub(super) const TOKEN_TIMEOUT: Duration = Duration::from_secs(1800);

#[derive(Debug, Args)]
#[command(next_help_heading = "Talking to servers")]
pub(super) struct AccessFlags {
    /// The model to ask for [default: the first that the server lists]
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
    /// The servers' API key
    #[arg(long, value_name = "KEY", env = "WARMLANE_API_KEY", hide_env_values = true)]
    api_key: Option<String>,
    /// Trust these authorities (PEM) for https, instead of the public ones
    #[arg(long, value_name = "FILE")]
    ca_cert: Option<PathBuf>,
    /// Fail a request that waits this long for a token, its first or a later one
    #[arg(long, value_name = "SECS", value_parser = seconds, default_value = in_seconds(TOKEN_TIMEOUT))]
    pub token_timeout_secs: Duration,
    /// The token ids that generated prompts use
    #[arg(long, value_name = "FIRST-LAST", default_value_t)]
    token_range: TokenRange,
}

impl AccessFlags {
    pub fn access(&self) -> Result<Access, Failure> {
        Ok(Access {
            settings: ClientSettings {
                connect_timeout: CONNECT_TIMEOUT,
                tls: client_tls(self.ca_cert.as_deref())?,
            },
            key: self.api_key.as_deref().map(|key| secret("--api-key", key)).transpose()?,
            model: self.model.clone(),
            token_timeout: self.token_timeout_secs,
            is_llama_cpp: false,
        })
    }

    pub fn token_range(&self, served: &Served) -> Result<TokenRange, Failure> {
        match served.vocabulary.filter(|&size| size <= self.token_range.last()) {
            Some(size) => Err(Failure::Input(format!(
                "the model has only {size} token ids: give a --token-range below that"
            ))),
            None => Ok(self.token_range),
        }
    }

    /// With no workers, GPUs or restarts yet.
    pub fn servers(
        &self,
        access: Access,
        served: Served,
        format: PromptFormat,
    ) -> Result<Servers, Failure> {
        let tokens =
            if format == PromptFormat::Ids { self.token_range(&served)? } else { self.token_range };
        Ok(Servers {
            access,
            served,
            workers: Vec::new(),
            format,
            tokens,
            gpus: None,
            restart: None,
            kv_tokens: Settings::KV_TOKENS,
        })
    }
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Fresh servers")]
pub(super) struct RestartFlags {
    /// A shell command that restarts the servers, run before every run
    #[arg(long, value_name = "COMMAND")]
    restart_command: Option<String>,
    /// How long the command may take, and the servers to answer again
    #[arg(long, value_name = "SECS", value_parser = seconds, default_value = "900")]
    restart_timeout_secs: Duration,
}

impl RestartFlags {
    pub fn restart(&self) -> Option<Restart> {
        self.restart_command
            .clone()
            .map(|command| Restart { command, timeout: self.restart_timeout_secs })
    }
}

#[derive(Debug, Args)]
#[command(next_help_heading = "GPU readings")]
pub(super) struct GpuFlags {
    /// Each worker's GPU, by index or UUID; join several with +. For another host's, add its
    /// dcgm-exporter: 0+1@http://host:9400
    #[arg(long, value_name = "GPU", value_delimiter = ',', num_args = 1..)]
    gpus: Vec<GpuGroup>,
    /// The NVML library, if it isn't where the driver puts it
    #[arg(long, value_name = "FILE", env = "WARMLANE_NVML_LIBRARY")]
    pub nvml_library: Option<PathBuf>,
}

impl GpuFlags {
    /// The same servers, with their GPUs to be read during each run.
    pub fn attach(&self, servers: Servers) -> Result<Servers, Failure> {
        if self.gpus.is_empty() {
            return Ok(servers);
        }
        let client = servers.access.settings.clone();
        let gpus = Gpus::open(self.nvml_library.as_deref(), client, &self.gpus)?;
        Ok(Servers { gpus: Some((Arc::new(gpus), self.gpus.clone())), ..servers })
    }

    /// A group for each worker, or none at all.
    pub fn groups(&self, workers: usize) -> Result<&[GpuGroup], Failure> {
        match self.gpus.len() {
            given if given == 0 || given == workers => Ok(&self.gpus),
            _ if workers == 0 => {
                Err(Failure::input("--gpus needs --worker-urls, whose GPUs they are"))
            }
            given => Err(Failure::Input(format!(
                "--gpus has {given} entries for the {workers} workers of --worker-urls: give one each, such as 0,1 or 0+1,2+3"
            ))),
        }
    }
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Service-level objective")]
pub(super) struct SloFlags {
    /// The limit on time to first token (TTFT)
    #[arg(long, value_name = "MS", value_parser = within(0.0..=1e12))]
    slo_ttft_ms: Option<f64>,
    /// The limit on time per output token (TPOT)
    #[arg(long, value_name = "MS", value_parser = within(0.0..=1e12))]
    slo_tpot_ms: Option<f64>,
    /// The share of requests that must meet both, failed ones included
    #[arg(long, value_name = "SHARE", value_parser = within(0.0..=1.0), default_value_t = 0.95)]
    slo_target: f64,
}

impl SloFlags {
    pub fn slo(&self) -> Option<Slo> {
        self.slo_ttft_ms.or(self.slo_tpot_ms).map(|_| self.limits())
    }

    pub fn limits(&self) -> Slo {
        Slo { ttft_ms: self.slo_ttft_ms, tpot_ms: self.slo_tpot_ms, target: self.slo_target }
    }
}
