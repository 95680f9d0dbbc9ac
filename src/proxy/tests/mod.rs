//! The proxy from within. The picker and the consumers of records run under paused time.

mod admin_port;
mod blame;
mod catalog;
mod outliers;
mod pauses;
mod records;
mod retries;
mod timeouts;

use std::future::poll_fn;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::accounting::{Accounting, Outputs};
use super::fleet::{Fleet, Pause};
use super::picker::{Lease, PendingRequest, Picker, RequestFacts};
use super::request::{AttemptError, Milestone, Observer, Observers, RequestOutcome, RequestRecord};
use super::series::Series;
use super::settings::{Failover, Probes, Settings, Timeouts, WorkerSpec};
use super::supervisor::Supervisor;
use crate::clock::Clock;
use crate::prefix::Prefix;
use crate::routing::{PolicySpec, Usage};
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
        Self::with(workers, policy, Failover::DEFAULT)
    }

    fn with(workers: usize, policy: &str, failover: Failover) -> Self {
        let urls = Vec::from_iter((0..workers).map(|n| format!("http://w{n}").parse().unwrap()));
        let client = ClientSettings { connect_timeout: seconds(1), tls: client_tls(None).unwrap() };
        let specs = WorkerSpec::list(&urls, 1, &[]).unwrap();
        let settings = Settings {
            timeouts: Timeouts::DEFAULT,
            probes: Probes::DEFAULT,
            failover,
            kv_tokens: KV_TOKENS,
            ..Settings::for_experiment(specs, PolicySpec::preset(policy).unwrap(), client)
        };
        let fleet = Fleet::new(settings.clone(), Clock::start(1.0));
        for worker in fleet.roster.replace(&fleet.registry, &settings, [].iter()) {
            fleet
                .registry
                .update_health(&worker, |health, now| health.probed(now, true, &settings.probes));
        }
        fleet.registry.refresh_catalog();
        tokio::spawn(fleet.router.clone().keep_releasing());
        let (series, ended) = (Arc::new(Series::new()), Arc::<EndedRecords>::default());
        let accounting =
            Accounting::start(Outputs::default(), &fleet, &series, &Supervisor::default());
        let mut all = accounting.unwrap().observers.all.clone();
        all.push(ended.clone());
        let observers = Arc::new(Observers { clock: fleet.clock, all });
        Self { picker: Picker::new(fleet.clone(), &series), fleet, observers, ended }
    }

    /// Its prompt shares nothing with another's.
    fn request(&self, tokens: usize, stream: bool) -> PendingRequest {
        let ids = vec![self.fleet.router.new_request().0 as u32; tokens];
        let view =
            RequestView { prefix: Prefix::from_token_ids(&ids), stream, ..Default::default() };
        let facts = RequestFacts {
            api: Api::Completions,
            view,
            session: None,
            tenant: None,
            class: Default::default(),
            needs_sglang: false,
        };
        let record = self.observers.open("id".to_owned(), "/route".into(), facts.api);
        let request =
            PendingRequest::new(facts, record, self.fleet.clone(), self.fleet.settings.load_full());
        request.map_err(|(refusal, _)| refusal).unwrap()
    }

    async fn lease(&self, request: PendingRequest) -> Lease {
        self.picker.pick(request).await.ok().expect("no worker was given")
    }

    async fn stream(&self) -> Lease {
        self.lease(self.request(100, true)).await
    }

    /// Carries a request as the frontend does. Returns the workers that it was tried on.
    async fn carry(&self, error_of: impl Fn(usize) -> Option<AttemptError>) -> Vec<usize> {
        // As the prober does, so that standings which have run out are noticed.
        for worker in self.fleet.registry.all() {
            self.fleet.registry.update_health(&worker, |_, _| ());
        }
        let (mut request, mut tried) = (self.request(100, true), Vec::new());
        while let Ok(mut lease) = self.picker.pick(request).await {
            tried.push(lease.worker.index);
            let error = error_of(lease.worker.index);
            error.inspect(|error| lease.fail(error.clone(), Usage::default()));
            if !lease.is_worth_retrying() {
                lease.record().commit();
                lease.complete(Usage::default());
                break;
            }
            request = lease.into_request();
        }
        tried
    }

    /// As a probe that finds it so.
    fn set_pause(&self, worker: usize, pause: Option<Pause>) {
        let registry = &self.fleet.registry;
        registry
            .update_health(&registry.all()[worker], |health, now| health.note_pause(now, pause));
    }

    fn states(&self) -> Vec<&'static str> {
        let (now, workers) = (self.fleet.clock.now(), self.fleet.registry.all());
        workers.iter().map(|worker| worker.state.lock().health().standing(now).1).collect()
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
