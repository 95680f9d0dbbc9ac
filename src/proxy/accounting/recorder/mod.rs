//! `--record`: live traffic as a trace, with no prompts and no sessions' names.
//!
//! A request only hands its body to a bounded queue. A thread of its own does the hashing and the
//! writing, so a slow or full disk costs rows and never delays a request.

mod file;
mod rows;

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use tokio::sync::{mpsc, oneshot};

pub(crate) use self::file::TraceFile;
use self::rows::{PendingRow, RowMaker};
use super::key::RecordKey;
use crate::proxy::request::{Milestone, Observer, RequestOutcome, RequestRecord};
use crate::proxy::series::{Family, Series, label};
use crate::proxy::supervisor::Supervisor;
use crate::runtime::clock::Clock;

const RECORDED: Family =
    ("warmlane_recorded_requests_total", "Requests offered to --record, by what became of them.");

const MAX_QUEUED_REQUESTS: usize = 4096;
/// Bodies are kept from a request's arrival until its row is written, up to this much in all.
const MAX_KEPT_BYTES: usize = 512 << 20;
/// How long a shutdown waits for the last rows.
const LAST_ROWS: Duration = Duration::from_secs(10);

#[derive(Debug, Default)]
struct Tally {
    written: AtomicU64,
    dropped: AtomicU64,
    failed: AtomicU64,
    unreadable: AtomicU64,
    kept_bytes: AtomicUsize,
}

/// A body that counts towards the limit for as long as it is kept.
struct KeptBody(Bytes, Arc<Tally>);

impl AsRef<[u8]> for KeptBody {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for KeptBody {
    fn drop(&mut self) {
        self.1.kept_bytes.fetch_sub(self.0.len(), Relaxed);
    }
}

enum Message {
    Row(PendingRow),
    /// Answered when everything before it has been written.
    Flush(oneshot::Sender<()>),
}

pub(super) struct Recorder {
    queue: mpsc::Sender<Message>,
    tally: Arc<Tally>,
}

impl Recorder {
    pub fn start(
        mut file: TraceFile,
        key: Arc<RecordKey>,
        clock: Clock,
        supervisor: &Supervisor,
    ) -> io::Result<Self> {
        let since_1970 =
            SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().saturating_sub(clock.now());
        let mut rows = RowMaker::new(file.block_tokens, since_1970);
        let (queue, mut messages) = mpsc::channel(MAX_QUEUED_REQUESTS);
        let recorder = Self { queue, tally: Arc::default() };
        let tally = recorder.tally.clone();
        let guard = supervisor.guard("the recorder");
        std::thread::Builder::new().name("recorder".to_owned()).spawn(move || {
            let _guard = guard;
            while let Some(message) = messages.blocking_recv() {
                match message {
                    Message::Row(pending) => {
                        let rows = rows.rows(&pending, key.get());
                        let count = match rows.iter().try_for_each(|row| file.append(row)) {
                            _ if rows.is_empty() => &tally.unreadable,
                            Ok(()) => &tally.written,
                            Err(_) => &tally.failed,
                        };
                        count.fetch_add(1, Relaxed);
                    }
                    Message::Flush(done) => drop(done.send(())),
                }
            }
        })?;
        Ok(recorder)
    }

    fn count_drop(&self) {
        let dropped = self.tally.dropped.fetch_add(1, Relaxed) + 1;
        if dropped.is_power_of_two() {
            tracing::warn!("recording can't keep up, and has left out {dropped} requests so far");
        }
    }

    pub fn render(&self, page: &Series) {
        let Tally { written, dropped, failed, unreadable, .. } = &*self.tally;
        for (outcome, count) in [
            ("written", written),
            ("dropped", dropped),
            ("failed", failed),
            ("unreadable", unreadable),
        ] {
            page.counter(RECORDED, &label("outcome", outcome)).absolute(count.load(Relaxed));
        }
    }

    pub async fn flush(&self) {
        let (done, flushed) = oneshot::channel();
        let flushing = async {
            let _ = self.queue.send(Message::Flush(done)).await;
            flushed.await
        };
        if tokio::time::timeout(LAST_ROWS, flushing).await.is_err() {
            tracing::warn!("the recording's last rows could not be written in time");
        }
    }
}

impl Observer for Recorder {
    fn keep_body(&self, record: &RequestRecord, body: &Bytes) -> Option<Bytes> {
        if !record.api.generates() {
            return None;
        }
        let kept_before = self.tally.kept_bytes.fetch_add(body.len(), Relaxed);
        let kept = KeptBody(body.clone(), self.tally.clone());
        if kept_before > MAX_KEPT_BYTES {
            self.count_drop();
            return None;
        }
        Some(Bytes::from_owner(kept))
    }

    fn observe(&self, milestone: Milestone<'_>, record: &RequestRecord) {
        if let Milestone::Ended(RequestOutcome::Ok | RequestOutcome::Abandoned) = milestone
            && let Some(pending) = PendingRow::of(record)
            && self.queue.try_send(Message::Row(pending)).is_err()
        {
            self.count_drop();
        }
    }
}
