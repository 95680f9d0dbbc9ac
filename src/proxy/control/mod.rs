//! Keeps the fleet up to date: probes, discovery, reloads, KV events, GPU readings and replicas.
//!
//! It has a thread of its own, so no request waits for any of it.

mod blocking;
mod discovery;
mod gpus;
mod kv;
mod pages;
mod probe;
mod reload;
mod scaling;
mod sharing;

use std::sync::Arc;
use std::time::Duration;

pub(crate) use self::gpus::sample_gpus;
use self::probe::Prober;
use self::reload::{Configuration, Reloads};
pub(crate) use self::reload::{Reloaded, Reloader};
use self::scaling::Scaling;
use self::sharing::Sharing;
use crate::proxy::accounting::RecordKey;
use crate::proxy::fleet::Fleet;
use crate::proxy::series::Series;
use crate::proxy::supervisor::Supervisor;
use crate::transport::Client;

/// How long the start waits for workers' first probes. Slower ones finish behind it.
const FIRST_PROBES: Duration = Duration::from_secs(2);
/// And then for what other replicas have done, which also goes on behind it.
const CATCHING_UP: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub(crate) struct Control {
    pub prober: Prober,
    pub reloads: Reloads,
    pub scaling: Scaling,
    pub sharing: Option<Arc<Sharing>>,
}

impl Control {
    /// Adds the first workers, and starts the tasks on the current runtime.
    pub async fn start(
        fleet: Arc<Fleet>,
        series: Arc<Series>,
        reloader: Option<Reloader>,
        record_key: Option<Arc<RecordKey>>,
        supervisor: Supervisor,
    ) -> Self {
        let settings = fleet.settings.load_full();
        let client = Client::new(&settings.client);
        let prober = Prober::new(fleet.clone(), client.clone(), supervisor.clone());
        let mut configuration = Configuration::new(fleet.clone(), prober.clone(), series, reloader);
        let workers = configuration.add_first_workers().await;
        let _ = tokio::time::timeout(FIRST_PROBES, prober.probe_new(workers)).await;
        fleet.registry.refresh_catalog();

        let (reloads, calls) = Reloads::channel();
        supervisor.keep("discovery and reloads", configuration.keep_current(calls));
        supervisor.keep("probing", prober.clone().keep_probing());
        supervisor.keep("reading lists of models", prober.clone().keep_relisting());
        supervisor.keep("KV events", kv::keep_following(fleet.clone(), client, supervisor.clone()));
        let scaling = Scaling::start(fleet.clone(), &supervisor);
        let sharing =
            settings.redis.clone().map(|url| Arc::new(Sharing::new(url, fleet, record_key)));
        if let Some(sharing) = &sharing {
            supervisor.keep("sharing with replicas", sharing.clone().keep_sharing());
            let _ = tokio::time::timeout(CATCHING_UP, sharing.caught_up.cancelled()).await;
        }
        Self { prober, reloads, scaling, sharing }
    }
}
