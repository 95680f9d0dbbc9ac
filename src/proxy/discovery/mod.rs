//! Finds workers by looking them up again and again, and keeps the last good list of each source.

mod source;

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use metrics::{Counter, Label};
pub(crate) use source::Source;
use tokio::task::JoinHandle;

use super::metrics::{Family, Metrics};
use super::{Proxy, Settings, WorkerSpec, probe};

const LOOKUPS: Family = ("warmlane_discovery_lookups_total", "Look-ups of a source of workers.");
/// A resolver that loses a packet tries again after 5 s.
const PATIENCE: Duration = Duration::from_secs(6);

type Listed = Result<Vec<WorkerSpec>, String>;

#[derive(Debug, Clone)]
pub(crate) struct Discovery {
    pub sources: Vec<Source>,
    pub interval: Duration,
    /// How long a worker that joins a running router takes to get its full share.
    pub ease_in: Duration,
}

impl Discovery {
    pub const DEFAULT: Self = Self {
        sources: Vec::new(),
        interval: Duration::from_secs(5),
        ease_in: Duration::from_secs(30),
    };
}

/// One source, and what it last said.
struct WatchedSource {
    source: Source,
    workers: Vec<WorkerSpec>,
    /// Why the last look-up failed.
    trouble: Option<String>,
    /// A blocking call can't be cancelled, so a slow one is waited for again, not made again.
    unfinished: Option<JoinHandle<Listed>>,
}

impl WatchedSource {
    fn new(source: Source) -> Self {
        Self { source, workers: Vec::new(), trouble: None, unfinished: None }
    }

    async fn look_up(&mut self, ranks: u32) -> Listed {
        let call = self.unfinished.get_or_insert_with(|| {
            let source = self.source.clone();
            tokio::task::spawn_blocking(move || source.look_up(ranks))
        });
        let ended = tokio::time::timeout(PATIENCE, call).await;
        let ended = ended.map_err(|_| format!("no answer within {PATIENCE:?}"))?;
        self.unfinished = None;
        ended.map_err(|error| error.to_string())?
    }

    fn note(&mut self, listed: Listed, metrics: &Metrics) {
        let source = self.source.to_string();
        let counter = |outcome| -> Counter {
            let labels = [Label::new("source", source.clone()), Label::new("outcome", outcome)];
            metrics.counter(LOOKUPS, &labels)
        };
        // Prometheus sees no increase in a series that first appears at 1.
        counter("ok").increment(listed.is_ok().into());
        counter("error").increment(listed.is_err().into());
        match listed {
            Ok(workers) => {
                if self.trouble.take().is_some() || workers != self.workers {
                    tracing::info!(source, workers = workers.len(), "workers looked up");
                }
                self.workers = workers;
            }
            Err(cause) if self.trouble.as_ref() != Some(&cause) => {
                let kept = self.workers.len();
                tracing::warn!(
                    source,
                    kept,
                    "look-up failed, so the last good list stays: {cause}"
                );
                self.trouble = Some(cause);
            }
            Err(_) => {}
        }
    }
}

/// The sources in force.
#[derive(Default)]
pub(super) struct WatchedSources(Vec<WatchedSource>);

impl WatchedSources {
    pub fn of(discovery: &Discovery) -> Self {
        Self(discovery.sources.iter().cloned().map(WatchedSource::new).collect())
    }

    /// Changes to the sources of `settings`, unless a new one fails: a misspelt name that took the
    /// place of a good one would empty the fleet.
    pub async fn adopt(&mut self, settings: &Settings, metrics: &Metrics) -> Result<(), String> {
        let sources = &settings.discovery.sources;
        let mut new = Vec::new();
        for source in sources.iter().filter(|&s| self.0.iter().all(|watch| watch.source != *s)) {
            let mut watch = WatchedSource::new(source.clone());
            let workers = watch.look_up(settings.ranks).await;
            let workers = workers.map_err(|cause| format!("cannot look up {source}: {cause}"))?;
            new.push((watch, workers));
        }
        self.0.retain(|watch| sources.contains(&watch.source));
        // A worker may have been moved from the settings into one of these.
        self.refresh(settings, metrics).await;
        for (mut watch, workers) in new {
            watch.note(Ok(workers), metrics);
            self.0.push(watch);
        }
        Ok(())
    }

    /// Looks up every source at once.
    pub async fn refresh(&mut self, settings: &Settings, metrics: &Metrics) {
        let answers = join_all(self.0.iter_mut().map(|watch| watch.look_up(settings.ranks))).await;
        for (watch, listed) in self.0.iter_mut().zip(answers) {
            watch.note(listed, metrics);
        }
    }

    pub fn workers(&self) -> impl Iterator<Item = &WorkerSpec> {
        self.0.iter().flat_map(|watch| &watch.workers)
    }
}

/// Keeps the workers in step with the sources, for as long as this is polled.
pub(super) async fn keep_looking(proxy: Arc<Proxy>) {
    loop {
        let interval = proxy.settings.load().discovery.interval;
        if tokio::time::timeout(interval, proxy.reloaded.notified()).await.is_ok() {
            continue;
        }
        let mut watches = proxy.watches.lock().await;
        let settings = proxy.settings.load_full();
        watches.refresh(&settings, &proxy.metrics).await;
        let added = proxy.roster.set_found(&proxy.registry, &settings, watches.workers());
        if !added.is_empty() {
            let proxy = proxy.clone();
            tokio::spawn(async move { probe::all(&proxy, &added).await });
        }
    }
}
