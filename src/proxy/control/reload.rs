//! Keeps the settings and the list of workers in step with their sources.
//!
//! One task does all of it, and callers only ask. So a reload and a round of look-ups take turns,
//! and a caller that hangs up can't stop either half-way.

use std::convert::Infallible;
use std::sync::Arc;

use metrics::Counter;
use tokio::sync::{mpsc, oneshot};
use tower::BoxError;

use super::blocking::BlockingCall;
use super::discovery::WatchedSources;
use super::probe::{FirstProbes, Prober};
use crate::proxy::fleet::{Fleet, Upstream};
use crate::proxy::series::{Family, Series, label};
use crate::proxy::settings::Settings;
use crate::routing::PolicySpec;
use crate::transport::Renewal;

const RELOADS: Family = ("warmlane_reloads_total", "Attempts to reload the settings.");
const MOST_WAITING_CALLS: usize = 8;

/// Reads the settings again, or says what is wrong with them. It may block.
pub(crate) type Reloader = Arc<dyn Fn() -> Result<Reloaded, BoxError> + Send + Sync>;

/// None of it is in force yet.
pub(crate) struct Reloaded {
    pub settings: Settings,
    pub certificate: Option<Renewal>,
}

type Call = oneshot::Sender<Result<FirstProbes, BoxError>>;

/// Asks for reloads.
#[derive(Clone)]
pub(crate) struct Reloads(mpsc::Sender<Call>);

impl Reloads {
    pub(super) fn channel() -> (Self, mpsc::Receiver<Call>) {
        let (sender, calls) = mpsc::channel(MOST_WAITING_CALLS);
        (Self(sender), calls)
    }

    /// The outcome is only logged. If other calls are waiting, they will read the same files.
    pub fn ask(&self) {
        let _ = self.0.try_send(oneshot::channel().0);
    }

    /// Returns once any new workers have been probed.
    pub async fn reload(&self) -> Result<(), BoxError> {
        let (call, outcome) = oneshot::channel();
        let _ = self.0.send(call).await;
        outcome.await.map_err(|_| "the router is shutting down")??.await;
        Ok(())
    }
}

pub(super) struct Configuration {
    fleet: Arc<Fleet>,
    prober: Prober,
    sources: WatchedSources,
    reloader: Option<Reloader>,
    reading: BlockingCall<Reloaded>,
    successes: Counter,
    failures: Counter,
}

impl Configuration {
    pub fn new(
        fleet: Arc<Fleet>,
        prober: Prober,
        series: Arc<Series>,
        reloader: Option<Reloader>,
    ) -> Self {
        let [successes, failures] =
            ["ok", "error"].map(|outcome| series.counter(RELOADS, &label("outcome", outcome)));
        let sources = WatchedSources::of(&fleet.settings.load().discovery, series);
        Self { fleet, prober, sources, reloader, reading: BlockingCall::new(), successes, failures }
    }

    pub async fn add_first_workers(&mut self) -> Vec<Arc<Upstream>> {
        let settings = self.fleet.settings.load_full();
        self.sources.refresh(&settings).await;
        self.fleet.roster.replace(&self.fleet.registry, &settings, self.sources.workers())
    }

    pub async fn keep_current(mut self, mut calls: mpsc::Receiver<Call>) -> Infallible {
        loop {
            let interval = self.fleet.settings.load().discovery.interval;
            tokio::select! {
                Some(call) = calls.recv() => drop(call.send(self.reload().await)),
                () = tokio::time::sleep(interval) => self.look_again().await,
                () = self.sources.changed() => self.look_again().await,
            }
        }
    }

    async fn look_again(&mut self) {
        let settings = self.fleet.settings.load_full();
        self.sources.refresh(&settings).await;
        let Fleet { roster, registry, .. } = &*self.fleet;
        drop(self.prober.probe_new(roster.set_found(registry, &settings, self.sources.workers())));
    }

    /// Requests in flight are not touched.
    async fn reload(&mut self) -> Result<FirstProbes, BoxError> {
        match self.prepare().await {
            Ok(reloaded) => {
                let added = self.put_in_force(reloaded);
                self.successes.increment(1);
                Ok(self.prober.probe_new(added))
            }
            Err(cause) => {
                self.failures.increment(1);
                tracing::error!("the old settings stay in force: {cause}");
                Err(cause)
            }
        }
    }

    /// Does all that can fail.
    async fn prepare(&mut self) -> Result<Reloaded, BoxError> {
        let read = self.reloader.clone().ok_or("there are no settings to read again")?;
        self.reading.forget_late_answer();
        let reloaded = self.reading.run(move || read()).await?;
        self.sources.adopt(&reloaded.settings).await?;
        Ok(reloaded)
    }

    /// Returns the workers that it added.
    fn put_in_force(&self, Reloaded { mut settings, certificate }: Reloaded) -> Vec<Arc<Upstream>> {
        let Fleet { dispatcher, roster, registry, .. } = &*self.fleet;
        let old = self.fleet.settings.load_full();
        // The bounds in force were sized at the start.
        settings.limits = old.limits.clone();
        settings.kv_tokens = old.kv_tokens;
        certificate.into_iter().for_each(Renewal::install);
        if settings.keys.clients.is_empty() && !old.keys.clients.is_empty() {
            tracing::warn!(
                "there are no --client-api-keys or --tenants any more, so any client is served"
            );
        }
        if settings.policy.definition() != old.policy.definition() {
            let policy = settings.policy.build();
            dispatcher.with(|dispatcher, now| dispatcher.set_policy(now, policy));
        }
        let prefill_policy = settings.prefill_policy.as_ref().map(PolicySpec::build);
        dispatcher.with(|dispatcher, _| {
            dispatcher.set_prefill_policy(prefill_policy);
            dispatcher.set_rules(&settings.dispatch);
        });
        let added = roster.replace(registry, &settings, self.sources.workers());
        let policy = settings.policy.name().to_owned();
        self.fleet.settings.store(Arc::new(settings));
        tracing::info!(workers = registry.len(), policy, "settings reloaded");
        added
    }
}
