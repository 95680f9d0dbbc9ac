//! The consumers of requests' records. None knows another.

mod access_log;
mod append_file;
mod key;
mod logs;
mod metrics;
mod recent;
mod recorder;
mod spans;
mod summary;
mod tenants;

use std::io;
use std::sync::Arc;

use self::access_log::AccessLog;
pub(crate) use self::access_log::AccessLogFile;
pub(crate) use self::key::RecordKey;
use self::logs::Logs;
use self::metrics::RequestMetrics;
pub(crate) use self::recent::{Problem, Recent, SlowRequest, Waiter};
use self::recorder::Recorder;
pub(crate) use self::recorder::TraceFile;
pub(crate) use self::spans::{Spans, Tracing};
pub(crate) use self::summary::millis;
use self::tenants::TenantMetrics;
use crate::proxy::fleet::Fleet;
use crate::proxy::request::{Observer, Observers};
use crate::proxy::series::{Family, Series, label};
use crate::proxy::supervisor::Supervisor;
use crate::runtime::line_queue::LineQueue;

const DROPPED_LINES: Family = (
    "warmlane_log_lines_dropped_total",
    "Lines that were dropped since their log was blocked or could not be written.",
);

/// The files that were asked for, open but not yet in use.
#[derive(Default)]
pub(crate) struct Outputs {
    pub recording: Option<TraceFile>,
    pub access_log: Option<AccessLogFile>,
    pub tracing: Option<Tracing>,
    /// That of the ids in those three.
    pub key: Option<Arc<RecordKey>>,
    /// Where the router's own log goes, whose drops are counted with the others.
    pub stderr: Option<LineQueue>,
}

pub(crate) struct Accounting {
    pub observers: Arc<Observers>,
    pub recent: Arc<Recent>,
    pub spans: Option<Arc<Spans>>,
    recorder: Option<Arc<Recorder>>,
    access_log: Option<Arc<AccessLog>>,
    stderr: Option<LineQueue>,
}

impl Accounting {
    pub fn start(
        outputs: Outputs,
        fleet: &Arc<Fleet>,
        series: &Arc<Series>,
        supervisor: &Supervisor,
    ) -> io::Result<Self> {
        let Outputs { recording, access_log, tracing, key, stderr } = outputs;
        let key = key.unwrap_or_default();
        let recorder =
            recording.map(|file| Recorder::start(file, key.clone(), fleet.clock, supervisor));
        let recorder = recorder.transpose()?.map(Arc::new);
        let access_log = access_log.map(|file| AccessLog::start(file, key.clone(), supervisor));
        let access_log = access_log.transpose()?.map(Arc::new);
        let client = &fleet.settings.load().client;
        let spans =
            tracing.map(|tracing| Spans::start(tracing, key.clone(), client, fleet.clock, series));
        let spans = spans.transpose()?.map(Arc::new);
        let recent = Arc::new(Recent::new(key));
        let mut all: Vec<Arc<dyn Observer>> = vec![
            Arc::new(Logs),
            Arc::new(RequestMetrics::new(series.clone())),
            Arc::new(TenantMetrics::new(series.clone(), &fleet.settings.load().keys.tenants)),
            recent.clone(),
        ];
        all.extend(recorder.clone().map(|recorder| recorder as _));
        all.extend(access_log.clone().map(|log| log as _));
        all.extend(spans.clone().map(|spans| spans as _));
        let observers = Arc::new(Observers { clock: fleet.clock, all });
        Ok(Self { observers, recent, spans, recorder, access_log, stderr })
    }

    /// Adds the counts that the writers keep.
    pub fn render(&self, page: &Series) {
        if let Some(recorder) = &self.recorder {
            recorder.render(page);
        }
        let access_log = self.access_log.as_ref().map(|log| &log.lines);
        for (name, lines) in [("stderr", self.stderr.as_ref()), ("access", access_log)] {
            if let Some(lines) = lines {
                page.counter(DROPPED_LINES, &label("log", name)).absolute(lines.dropped());
            }
        }
    }

    /// Gives the last rows, lines and spans a little time to be written.
    pub async fn flush(&self) {
        if let Some(recorder) = &self.recorder {
            recorder.flush().await;
        }
        if let Some(log) = self.access_log.clone() {
            let _ = tokio::task::spawn_blocking(move || log.flush()).await;
        }
        if let Some(spans) = self.spans.clone() {
            let _ = tokio::task::spawn_blocking(move || spans.flush()).await;
        }
    }
}
