//! Servers that an experiment sends to: starting, restarting and waiting for them.

use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use http::uri::PathAndQuery;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use crate::clock::Clock;
use crate::engine::Profile;
use crate::failure::Failure;
use crate::gpu::{GpuGroup, Gpus};
use crate::load::{Access, DiscoveryError, PromptFormat, Served};
use crate::mock;
use crate::run::{PromptSettings, WorkerTotals};
use crate::trace::TokenRange;
use crate::transport::{Address, Client, Secret, bind};
use crate::wire::EngineMetrics;

pub(super) const LOOPBACK: &str = "127.0.0.1";
const POLL: Duration = Duration::from_millis(250);
const PAGE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long busy workers get to finish before a run starts regardless.
const IDLE_WAIT: Duration = Duration::from_secs(30);

/// A shell command that gives fresh servers.
#[derive(Debug, Clone)]
pub(crate) struct Restart {
    pub command: String,
    /// For the command to end and the servers to answer.
    pub patience: Duration,
}

impl Restart {
    pub async fn run(&self, access: &Access, addresses: &[Address]) -> Result<(), Failure> {
        let deadline = Instant::now() + self.patience;
        let failed = |cause: String| Failure::Server(format!("--restart-command {cause}"));
        let mut shell = tokio::process::Command::new("sh");
        shell
            .arg("-c")
            .arg(&self.command)
            .stdin(Stdio::null())
            .stdout(std::io::stderr())
            .kill_on_drop(true);
        match tokio::time::timeout_at(deadline, shell.status()).await {
            Ok(Ok(status)) if status.success() => {}
            Ok(Ok(status)) => return Err(failed(format!("failed with {status}"))),
            Ok(Err(error)) => return Err(failed(format!("could not be run: {error}"))),
            Err(_) => {
                return Err(failed(format!(
                    "didn't end within {:?} (--restart-timeout-secs)",
                    self.patience
                )));
            }
        }
        loop {
            match access.discover(addresses).await {
                Err(DiscoveryError::NotReady(..)) if Instant::now() < deadline => sleep(POLL).await,
                outcome => {
                    return outcome
                        .map(drop)
                        .map_err(|error| failed(format!("ended, but {error}")));
                }
            }
        }
    }
}

#[derive(Debug, Clone)]
pub(crate) struct Servers {
    pub access: Access,
    pub served: Served,
    /// Empty for a mock fleet, and where only an outside router's address is known.
    pub workers: Vec<Address>,
    pub format: PromptFormat,
    pub tokens: TokenRange,
    /// With a group for each worker.
    pub gpus: Option<(Arc<Gpus>, Vec<GpuGroup>)>,
    pub restart: Option<Restart>,
    /// The pool of a worker that doesn't publish its own.
    pub kv_tokens: u32,
}

impl Servers {
    pub fn prompt_settings(&self) -> PromptSettings {
        PromptSettings {
            model: self.access.model.clone(),
            format: format!("{:?}", self.format).to_lowercase(),
            token_range: self.tokens.to_string(),
        }
    }
}

/// Reads the workers' metrics pages, over connections that it keeps.
pub(super) struct Meter<'a> {
    client: Client,
    key: Option<&'a Secret>,
    workers: &'a [Address],
}

impl<'a> Meter<'a> {
    pub fn new(access: &'a Access, workers: &'a [Address]) -> Self {
        Self { client: access.client(), key: access.key.as_ref(), workers }
    }

    pub async fn read(&self) -> Readings {
        let path = PathAndQuery::from_static("/metrics");
        let read = async |worker| {
            let page = self.client.fetch(worker, &path, self.key, PAGE_TIMEOUT).await;
            EngineMetrics::parse(&String::from_utf8_lossy(&page.unwrap_or_default()), None)
        };
        Readings(join_all(self.workers.iter().map(read)).await)
    }

    pub async fn read_when_idle(&self) -> Readings {
        let deadline = Instant::now() + IDLE_WAIT;
        loop {
            let readings = self.read().await;
            if readings.idle() != Some(false) || Instant::now() >= deadline {
                return readings;
            }
            sleep(POLL).await;
        }
    }
}

/// Each worker's metrics page at one moment.
pub(super) struct Readings(Vec<EngineMetrics>);

impl Readings {
    /// A worker that doesn't say is not taken to be idle.
    pub fn idle(&self) -> Option<bool> {
        let requests = || self.0.iter().map(EngineMetrics::requests);
        if requests().flatten().any(|requests| requests > 0.0) {
            return Some(false);
        }
        (!self.0.is_empty() && requests().all(|requests| requests.is_some())).then_some(true)
    }

    pub fn since(&self, before: &Self) -> Vec<WorkerTotals> {
        let totals = |(now, before): (&EngineMetrics, &EngineMetrics)| {
            // A counter that fell was reset by a restart, and says nothing.
            let grown = |counter: fn(&EngineMetrics) -> Option<f64>| {
                Some(counter(now)? - counter(before)?).filter(|&growth| growth >= 0.0)
            };
            WorkerTotals {
                requests: grown(|page| page.finished_requests),
                new_prefill_tokens: grown(|page| Some(page.prompt_tokens? - page.cached_tokens?)),
                output_tokens: grown(|page| page.output_tokens),
            }
        };
        self.0.iter().zip(&before.0).map(totals).collect()
    }
}

/// Mock workers on loopback, which serve until `tasks` is dropped.
pub(super) fn start_mocks(
    profiles: &[Profile],
    workers: usize,
    clock: Clock,
    tasks: &mut JoinSet<()>,
) -> Result<Vec<Address>, Failure> {
    let start = |profile: &Profile| {
        let (listener, socket) = bind(LOOPBACK, 0)?;
        tasks.spawn(mock::serve(listener, profile.clone(), mock::DEFAULT_MODEL.to_owned(), clock));
        Ok(Address::of_socket(socket))
    };
    profiles.iter().cycle().take(workers).map(start).collect()
}
