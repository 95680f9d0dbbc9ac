//! A running `warmlane serve`, seen through its ports and its log.

use std::collections::BTreeMap;
use std::fs::File;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use super::{Connection, Fake, Reply, Request, get, post, until, wait_for};
use crate::support::{Process, Scratch};

pub struct Router {
    process: Process,
    pub here: Scratch,
    pub address: String,
    admin_address: String,
}

impl Router {
    pub fn over(workers: &[Fake], flags: &str) -> Self {
        let urls: Vec<&str> = workers.iter().map(|worker| &*worker.url).collect();
        Self::start(Scratch::new(), &format!("serve --worker-urls {} {flags}", urls.join(" ")))
    }

    /// Returns when every worker has had its first probe.
    pub fn start(here: Scratch, arguments: &str) -> Self {
        let mut command = here.command(&format!("{arguments} --port 0 --prometheus-port 0"));
        let log = File::create(here.path("log")).unwrap();
        let mut process = Process(command.stderr(log).spawn().unwrap());
        let line = wait_for("the router to listen", || {
            let exit = process.0.try_wait().unwrap();
            let log = here.text("log");
            assert_eq!(exit, None, "{log}");
            let listening = |line: &&str| line.contains("listening") && line.ends_with('\n');
            log.split_inclusive('\n').find(listening).map(str::to_owned)
        });
        Self::listening(process, here, &line)
    }

    /// `line` is the one in which the process has logged its addresses.
    pub fn listening(process: Process, here: Scratch, line: &str) -> Self {
        let words = line.split([' ', '=', '"']);
        let mut addresses = words.filter(|word| word.starts_with("127.0.0.1:")).map(str::to_owned);
        let address = addresses.next().unwrap();
        let admin_address = addresses.next().unwrap();
        let router = Self { process, here, address, admin_address };
        until("the first probes", || !router.admin(&get("/workers")).text().contains("starting"));
        router
    }

    /// Sends a request, and doesn't wait for its reply.
    pub fn open(&self, request: &Request) -> Connection {
        Connection::to(&self.address).send(request)
    }

    #[track_caller]
    pub fn send(&self, request: &Request) -> Reply {
        self.open(request).reply()
    }

    /// The index of the worker that served a request in full.
    #[track_caller]
    pub fn served_by(&self, request: &Request) -> usize {
        self.send(request).ok().worker()
    }

    #[track_caller]
    pub fn admin(&self, request: &Request) -> Reply {
        self.open_admin(request).reply()
    }

    pub fn open_admin(&self, request: &Request) -> Connection {
        Connection::to(&self.admin_address).send(request)
    }

    /// One field of each worker in the admin port's list.
    pub fn each(&self, field: &str) -> Vec<Value> {
        let list = self.admin(&get("/workers")).json();
        list["workers"].as_array().unwrap().iter().map(|worker| worker[field].clone()).collect()
    }

    #[track_caller]
    pub fn await_each<T: Into<Value>>(&self, field: &str, values: impl IntoIterator<Item = T>) {
        let values: Vec<Value> = values.into_iter().map(Into::into).collect();
        until(&format!("{field} to be {values:?}"), || self.each(field) == values);
    }

    /// The tokens of this body that each serving worker is thought to have cached.
    pub fn hits(&self, body: &Value) -> Vec<u64> {
        let explained = self.admin(&post("/explain", body)).json();
        let workers = explained["workers"].as_array().unwrap();
        workers.iter().map(|worker| worker["hit"].as_u64().unwrap()).collect()
    }

    pub fn metrics(&self) -> Metrics {
        Metrics::parse(&self.admin(&get("/metrics")).text())
    }

    #[track_caller]
    pub fn await_metric(&self, selector: &str, value: f64) {
        until(&format!("{selector} to be {value}"), || self.metrics().sum(selector) == value);
    }

    #[track_caller]
    pub fn await_idle(&self) {
        let counts = "in_flight_requests pending_prefill_tokens decoding_tokens admitted_requests \
            queued_requests held_requests buffered_bytes";
        until("every count to return to zero", || {
            let metrics = self.metrics();
            counts.split(' ').all(|count| metrics.sum(count) == 0.0)
        });
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.here.path("log")).unwrap_or_default()
    }

    #[track_caller]
    pub fn await_log(&self, text: &str) {
        until(&format!("`{text}` in the log"), || self.log().contains(text));
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.process.0), signal).unwrap();
    }

    /// It can open no file or socket meanwhile.
    #[cfg(target_os = "linux")]
    pub fn without_spare_files<T>(&self, meanwhile: impl FnOnce() -> T) -> T {
        use rustix::process::{Resource, Rlimit, getrlimit, prlimit};
        let pid = Some(Pid::from_child(&self.process.0));
        let files = Resource::Nofile;
        let before = prlimit(pid, files, Rlimit { current: Some(0), ..getrlimit(files) }).unwrap();
        let outcome = meanwhile();
        prlimit(pid, files, before).unwrap();
        outcome
    }

    pub fn exit_status(&mut self) -> Option<i32> {
        wait_for("the router to exit", || self.process.0.try_wait().unwrap()).code()
    }

    #[cfg(target_os = "linux")]
    pub fn resident_megabytes(&self) -> f64 {
        let status = format!("/proc/{}/status", self.process.0.id());
        let status = std::fs::read_to_string(status).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
        line.trim_end_matches("kB").trim().parse::<f64>().unwrap() / 1024.0
    }
}

impl Drop for Router {
    #[expect(clippy::print_stderr, reason = "the test harness shows only what the macros print")]
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the router's log:\n{}", self.log());
        }
    }
}

/// A metrics page's samples, by their names and labels as written.
pub struct Metrics(pub BTreeMap<String, f64>);

impl Metrics {
    pub fn parse(page: &str) -> Self {
        let samples = page.lines().filter(|line| !line.starts_with('#'));
        let samples = samples.filter_map(|line| line.rsplit_once(' '));
        Self(samples.map(|(series, value)| (series.to_owned(), value.parse().unwrap())).collect())
    }

    /// `selector` is a name without `warmlane_`, then any labels, as in `requests_total worker=0`.
    pub fn values(&self, selector: &str) -> Vec<f64> {
        let mut words = selector.split(' ');
        let name = format!("warmlane_{}", words.next().unwrap());
        let labels: Vec<String> = words.map(|label| label.replace('=', "=\"") + "\"").collect();
        let chosen = self.0.iter().filter(|(series, _)| {
            series.split('{').next() == Some(&name)
                && labels.iter().all(|label| series.contains(label))
        });
        chosen.map(|(_, value)| *value).collect()
    }

    #[track_caller]
    pub fn sum(&self, selector: &str) -> f64 {
        let values = self.values(selector);
        assert!(!values.is_empty(), "no series is {selector}");
        values.iter().sum()
    }
}
