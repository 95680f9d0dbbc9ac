//! What the workers' own metrics say of a run.

use std::time::Duration;

use futures_util::future::join_all;
use http::uri::PathAndQuery;
use tokio::time::{Instant, sleep};

use super::fleet::POLL;
use crate::load::Access;
use crate::run::WorkerTotals;
use crate::transport::{Address, Client, Secret};
use crate::wire::EngineMetrics;

const PAGE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long busy workers get to finish before a run starts regardless.
const IDLE_WAIT: Duration = Duration::from_secs(30);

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
            EngineMetrics::parse(&page.unwrap_or_default(), None)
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

    /// The workers' KV pools together, if each publishes its own.
    pub fn pool_tokens(&self) -> Option<u64> {
        let pools = self.0.iter().map(|page| page.kv_tokens.map(u64::from));
        pools.sum::<Option<u64>>().filter(|&tokens| tokens > 0)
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
