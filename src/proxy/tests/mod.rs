//! The proxy from within. The picker and the consumers of records run under paused time.

mod admin_port;
mod catalog;
mod records;
mod timeouts;

use std::future::poll_fn;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::accounting::{Accounting, Outputs};
use super::fleet::Fleet;
use super::picker::{Lease, PendingRequest, Picker, RequestFacts};
use super::request::{Milestone, Observer, Observers, RequestOutcome, RequestRecord};
use super::series::Series;
use super::settings::{Settings, WorkerSpec};
use super::supervisor::Supervisor;
use crate::dispatch::{AttemptError, DispatchSettings, EngineReading, ProbeResult, RouteId};
use crate::prefix::Prefix;
use crate::routing::{PolicySpec, Usage};
use crate::runtime::clock::Clock;
use crate::transport::{ClientSettings, client_tls};
use crate::wire::{Api, RequestView};

const KV_TOKENS: u32 = 100_000;

fn seconds(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

fn status(code: u16) -> AttemptError {
    AttemptError::Status { code, retry_after: None }
}

#[derive(Default)]
struct EndedRecords(Mutex<Vec<RequestRecord>>);

impl Observer for EndedRecords {
    fn observe(&self, milestone: Milestone<'_>, record: &RequestRecord) {
        if let Milestone::Ended(_) = milestone {
            self.0.lock().push(record.clone());
        }
    }
}

/// A proxy without its frontend, whose workers have all passed a probe.
struct Rig {
    fleet: Arc<Fleet>,
    picker: Picker,
    observers: Arc<Observers>,
    ended: Arc<EndedRecords>,
}

impl Rig {
    fn new(workers: usize, policy: &str) -> Self {
        let urls = Vec::from_iter((0..workers).map(|n| format!("http://w{n}").parse().unwrap()));
        let client = ClientSettings { connect_timeout: seconds(1), tls: client_tls(None).unwrap() };
        let specs = WorkerSpec::list(&urls, 1, &[]).unwrap();
        let policy = PolicySpec::preset(policy).unwrap();
        let dispatch = DispatchSettings::default();
        let settings = Settings::for_experiment(specs, policy, dispatch, client);
        let settings = Settings { kv_tokens: KV_TOKENS, ..settings };
        let fleet = Fleet::new(settings.clone(), Clock::start(1.0));
        for worker in fleet.roster.replace(&fleet.registry, &settings, [].iter()) {
            fleet.dispatcher.with(|all, now| all.probed(now, worker.id, ProbeResult::Passed));
        }
        fleet.registry.refresh_catalog();
        tokio::spawn(fleet.dispatcher.clone().keep_answering());
        let series = Arc::new(Series::new());
        let ended = Arc::<EndedRecords>::default();
        let accounting =
            Accounting::start(Outputs::default(), &fleet, &series, &Supervisor::default());
        let mut all = accounting.unwrap().observers.all.clone();
        all.push(ended.clone());
        let observers = Arc::new(Observers { clock: fleet.clock, all });
        Self { picker: Picker::new(fleet.clone(), &series), fleet, observers, ended }
    }

    /// Its prompt shares nothing with another's.
    fn request(&self, tokens: usize, stream: bool) -> PendingRequest {
        let ids = vec![self.fleet.dispatcher.new_request().0 as u32; tokens];
        let view =
            RequestView { prefix: Prefix::from_token_ids(&ids), stream, ..Default::default() };
        let facts = RequestFacts {
            api: Api::Completions,
            view,
            session: None,
            ancestors: Vec::new(),
            tenant: None,
            class: Default::default(),
            needs_sglang: false,
            may_split: false,
            route: RouteId::default(),
            key: None,
            body_digest: None,
            status_due: Duration::MAX,
        };
        let record = self.observers.open("id".to_owned(), "/route".into(), facts.api);
        self.picker.arrive(facts, record, self.fleet.settings.load_full())
    }

    async fn lease(&self, request: PendingRequest) -> Lease {
        request.lease().await.ok().expect("no worker was given")
    }

    async fn stream(&self) -> Lease {
        self.lease(self.request(100, true)).await
    }

    fn outcomes(&self) -> Vec<RequestOutcome> {
        self.ended.0.lock().iter().map(|record| record.ended.unwrap().1).collect()
    }

    /// Waits for the lease to time out. Returns how long that took, and the flag that set the limit.
    async fn wait_out(&self, lease: &mut Lease) -> (Duration, &'static str) {
        let start = self.fleet.clock.now();
        let error = poll_fn(|context| lease.poll_timeout(context)).await;
        let AttemptError::Silent(timeout) = error else { panic!("{error}") };
        lease.fail(error, Usage::default());
        (self.fleet.clock.now() - start, timeout.flag)
    }
}
