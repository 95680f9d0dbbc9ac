//! Finds workers by looking them up again and again, and keeps the last good list of each source.

use std::sync::Arc;

use futures_util::future::{BoxFuture, Fuse, join_all, pending};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use metrics::{Counter, Label};
use tower::BoxError;

use super::blocking::BlockingCall;
use crate::proxy::series::{Family, Series};
use crate::proxy::settings::{Discovery, Found, Settings, Source, WorkerSpec};

const LOOKUPS: Family = ("warmlane_discovery_lookups_total", "Look-ups of a source of workers.");

type Listed = Result<Found, BoxError>;

/// One source, and what it last said.
struct WatchedSource {
    source: Arc<dyn Source>,
    workers: Vec<WorkerSpec>,
    /// Why the last look-up failed.
    trouble: Option<String>,
    lookup: BlockingCall<Found>,
    change: Fuse<BoxFuture<'static, Result<(), BoxError>>>,
    /// Why the source last could not tell of changes.
    watch_trouble: Option<String>,
}

impl WatchedSource {
    fn new(source: Arc<dyn Source>) -> Self {
        Self {
            source,
            workers: Vec::new(),
            trouble: None,
            lookup: BlockingCall::new(),
            change: Fuse::terminated(),
            watch_trouble: None,
        }
    }

    async fn changed(&mut self) {
        let Err(cause) = (&mut self.change).await.map_err(|error| error.to_string()) else {
            return;
        };
        if self.watch_trouble.as_ref() != Some(&cause) {
            let source = self.source.to_string();
            tracing::warn!(source, "watch failed, so changes wait for the next look-up: {cause}");
            self.watch_trouble = Some(cause);
        }
        pending().await
    }

    async fn look_up(&mut self, ranks: u32) -> Listed {
        let source = self.source.clone();
        self.lookup.run(move || source.look_up(ranks)).await
    }

    fn note(&mut self, listed: Listed, series: &Series) {
        let source = self.source.to_string();
        let counter = |outcome| -> Counter {
            let labels = [Label::new("source", source.clone()), Label::new("outcome", outcome)];
            series.counter(LOOKUPS, &labels)
        };
        // Prometheus sees no increase in a series that first appears at 1.
        counter("ok").increment(listed.is_ok().into());
        counter("error").increment(listed.is_err().into());
        match listed.map_err(|error| error.to_string()) {
            Ok(Found { workers, change }) => {
                if self.trouble.take().is_some() || workers != self.workers {
                    tracing::info!(source, workers = workers.len(), "workers looked up");
                }
                self.workers = workers;
                self.change = change.fuse();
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
pub(super) struct WatchedSources {
    watched: Vec<WatchedSource>,
    series: Arc<Series>,
}

impl WatchedSources {
    pub fn of(discovery: &Discovery, series: Arc<Series>) -> Self {
        Self {
            watched: discovery.sources.iter().cloned().map(WatchedSource::new).collect(),
            series,
        }
    }

    /// Changes to the sources of `settings`, unless a new one fails: a misspelt name that took the
    /// place of a good one would empty the fleet.
    pub async fn adopt(&mut self, settings: &Settings) -> Result<(), BoxError> {
        let sources = &settings.discovery.sources;
        let mut new = Vec::new();
        for source in sources {
            if self.watched.iter().any(|watch| *watch.source == **source) {
                continue;
            }
            let mut watch = WatchedSource::new(source.clone());
            let workers = watch.look_up(settings.ranks).await;
            let workers = workers.map_err(|cause| format!("cannot look up {source}: {cause}"))?;
            new.push((watch, workers));
        }
        self.watched.retain(|watch| sources.contains(&watch.source));
        // A worker may have been moved from the settings into one of these.
        self.refresh(settings).await;
        for (mut watch, workers) in new {
            watch.note(Ok(workers), &self.series);
            self.watched.push(watch);
        }
        Ok(())
    }

    /// Looks up every source at once.
    pub async fn refresh(&mut self, settings: &Settings) {
        let answers =
            join_all(self.watched.iter_mut().map(|watch| watch.look_up(settings.ranks))).await;
        for (watch, listed) in self.watched.iter_mut().zip(answers) {
            watch.note(listed, &self.series);
        }
    }

    /// Returns when a source tells of a change to its last list.
    pub async fn changed(&mut self) {
        let changes = self.watched.iter_mut().map(WatchedSource::changed);
        if FuturesUnordered::from_iter(changes).next().await.is_none() {
            pending().await
        }
    }

    pub fn workers(&self) -> impl Iterator<Item = &WorkerSpec> {
        self.watched.iter().flat_map(|watch| &watch.workers)
    }
}
