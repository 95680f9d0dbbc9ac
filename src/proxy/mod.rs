//! The production router: the routing core behind an HTTP server.
//!
//! A request passes through [`routes`], [`upload`] and [`admission`], then [`forward`] asks the
//! [`dispatcher`] for a worker and makes an [`attempt`] there. The reply's body, a [`relay`], owns
//! the [`exchange`] that holds the booking, so however the request ends, the booking is released.

mod admin;
mod admission;
mod arrival;
mod attempt;
mod catalog;
mod discovery;
mod dispatcher;
mod exchange;
mod forward;
mod headers;
mod health;
mod kv;
mod metrics;
mod probe;
mod record;
mod refusal;
mod registry;
mod relay;
mod responses;
mod roster;
mod routes;
mod server;
mod settings;
mod sharing;
mod status;
mod upload;
mod worker_spec;

use std::sync::Arc;

use arc_swap::ArcSwap;
pub(crate) use discovery::{Discovery, Source};
pub(crate) use kv::{EventSource, KvEvents, Link};
pub(crate) use record::Recorder;
pub(crate) use server::{Listeners, Running};
pub(crate) use settings::{Failover, Keys, Limits, Probes, Settings, Timeouts};
pub(crate) use sharing::RedisUrl;
use tokio::sync::Notify;
use tower::retry::budget::TpsBudget;
pub(crate) use worker_spec::WorkerSpec;

use self::admission::Admission;
use self::discovery::WatchedSources;
use self::dispatcher::Dispatcher;
use self::metrics::Metrics;
use self::registry::Registry;
use self::responses::Responses;
use self::roster::Roster;
use self::sharing::Sharing;
use crate::clock::Clock;
use crate::gpu::{Gpus, Sampler};
use crate::transport::{Client, Renewal};

/// Reads the settings again, or says what is wrong with them.
pub(crate) type Reloader = Box<dyn Fn() -> Result<Reloaded, String> + Send + Sync>;

/// None of it is in force yet.
pub(crate) struct Reloaded {
    pub settings: Settings,
    pub certificate: Option<Renewal>,
}

/// What all serving threads share.
pub(crate) struct Proxy {
    settings: ArcSwap<Settings>,
    reloader: Option<Reloader>,
    clock: Clock,
    dispatcher: Arc<Dispatcher>,
    registry: Registry,
    roster: Roster,
    /// Held through a round of look-ups or a reload, so that those take turns.
    watches: tokio::sync::Mutex<WatchedSources>,
    /// The time to the next round of look-ups may have changed.
    reloaded: Notify,
    admission: Admission,
    metrics: Metrics,
    retry_budget: TpsBudget,
    responses: Responses,
    sharing: Option<Sharing>,
    recorder: Option<Recorder>,
    /// For probes and other calls that aren't a client's request.
    control_client: Client,
}

impl Proxy {
    pub fn new(
        settings: Settings,
        clock: Clock,
        reloader: Option<Reloader>,
        recorder: Option<Recorder>,
    ) -> Arc<Self> {
        let metrics = Metrics::new();
        let dispatcher = Dispatcher::new(&settings, clock, metrics.decision_seconds.clone());
        Arc::new(Self {
            reloader,
            clock,
            registry: Registry::new(dispatcher.clone()),
            roster: Roster::default(),
            watches: WatchedSources::of(&settings.discovery).into(),
            reloaded: Notify::new(),
            dispatcher,
            admission: Admission::new(&settings.limits),
            metrics,
            retry_budget: Failover::budget(),
            responses: Responses::new(settings.redis.is_some()),
            sharing: settings.redis.clone().map(Sharing::new),
            recorder,
            control_client: Client::new(&settings.client),
            settings: ArcSwap::from_pointee(settings),
        })
    }

    /// Adds the workers that there are at the start.
    async fn enlist(&self) {
        let (settings, mut watches) = (self.settings.load_full(), self.watches.lock().await);
        watches.refresh(&settings, &self.metrics).await;
        self.roster.replace(&self.registry, &settings, watches.workers());
    }

    /// Puts the settings in force again, from their source. Requests in flight are not touched.
    pub async fn reload(self: &Arc<Self>) -> Result<(), String> {
        let mut watches = self.watches.lock().await;
        let reloaded: Result<Reloaded, String> = async {
            let read = self.reloader.as_ref().ok_or("there are no settings to read again")?;
            let reloaded = read()?;
            watches.adopt(&reloaded.settings, &self.metrics).await?;
            Ok(reloaded)
        }
        .await;
        self.metrics.reloaded(reloaded.is_ok());
        let Reloaded { mut settings, certificate } = reloaded
            .inspect_err(|cause| tracing::error!("the old settings stay in force: {cause}"))?;
        let old = self.settings.load_full();
        // The bounds in force were sized at the start.
        settings.limits = old.limits.clone();
        settings.kv_tokens = old.kv_tokens;
        certificate.into_iter().for_each(Renewal::install);
        if settings.keys.clients.is_empty() && !old.keys.clients.is_empty() {
            tracing::warn!("there are no --client-api-keys any more, so any client is served");
        }
        if settings.policy.definition() != old.policy.definition() {
            self.dispatcher.set_policy(&settings.policy);
        }
        let added = self.roster.replace(&self.registry, &settings, watches.workers());
        tracing::info!(
            workers = self.registry.len(),
            policy = settings.policy.name(),
            "settings reloaded"
        );
        self.settings.store(Arc::new(settings));
        drop(watches);
        self.reloaded.notify_one();
        probe::all(self, &added).await;
        Ok(())
    }

    /// Keeps a reading for every worker that has GPUs, until the sampler is dropped.
    pub fn sample_gpus(self: Arc<Self>, gpus: Gpus) -> std::io::Result<Sampler> {
        let with_gpus = |worker: Arc<registry::Worker>| {
            let group = worker.state.lock().gpus.clone();
            Some((worker, group?))
        };
        Sampler::start(
            Arc::new(gpus),
            move || self.registry.all().into_iter().filter_map(with_gpus).collect(),
            |worker, reading| worker.state.lock().gpu = reading,
        )
    }

    pub fn workers(&self) -> usize {
        self.registry.len()
    }
}
