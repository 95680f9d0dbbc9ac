//! `--record`: live traffic as a trace, with no text and no names.
//!
//! A request only hands its body to a bounded queue. A thread of its own does the hashing and the
//! writing, so a slow or full disk costs rows and never delays a request.

mod file;
mod rows;

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use tokio::sync::{mpsc, oneshot};

use self::file::TraceFile;
use self::rows::RowMaker;
use super::forward::Inbound;
use crate::clock::Clock;
use crate::routing::{SessionId, Usage};
use crate::wire::{Api, header};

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

/// A request whose row can be made once it has ended.
pub(super) struct Sighting {
    api: Api,
    body: Bytes,
    session: SessionId,
    arrived: Duration,
    estimated_tokens: u32,
    tally: Arc<Tally>,
}

impl Drop for Sighting {
    fn drop(&mut self) {
        self.tally.kept_bytes.fetch_sub(self.body.len(), Ordering::Relaxed);
    }
}

enum Message {
    Ended(Sighting, Duration, Usage),
    /// Answered when everything before it has been written.
    Flush(oneshot::Sender<()>),
}

pub(crate) struct Recorder {
    queue: mpsc::Sender<Message>,
    tally: Arc<Tally>,
}

impl Recorder {
    /// Opens the file, to add to it if it exists.
    pub fn start(path: &Path, block_tokens: u32, clock: Clock) -> io::Result<Self> {
        let mut file = TraceFile::open(path, block_tokens)?;
        let since_1970 =
            SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().saturating_sub(clock.now());
        let mut rows = RowMaker::new(block_tokens, since_1970);
        let (queue, mut messages) = mpsc::channel(MAX_QUEUED_REQUESTS);
        std::thread::Builder::new().name("recorder".to_owned()).spawn(move || {
            while let Some(message) = messages.blocking_recv() {
                match message {
                    Message::Ended(sighting, ended, usage) => {
                        let count = match rows.row(&sighting, ended, usage) {
                            Some(row) if file.append(&row) => &sighting.tally.written,
                            Some(_) => &sighting.tally.failed,
                            None => &sighting.tally.unreadable,
                        };
                        count.fetch_add(1, Ordering::Relaxed);
                    }
                    Message::Flush(done) => drop(done.send(())),
                }
            }
        })?;
        Ok(Self { queue, tally: Arc::default() })
    }

    pub(super) fn sight(&self, inbound: &Inbound<'_>, session: SessionId) -> Option<Sighting> {
        if !inbound.api.generates() || inbound.head.headers.contains_key(header::UNRECORDED) {
            return None;
        }
        let kept_before = self.tally.kept_bytes.fetch_add(inbound.body.len(), Ordering::Relaxed);
        let sighting = Sighting {
            api: inbound.api,
            body: inbound.body.clone(),
            session,
            arrived: inbound.arrived,
            estimated_tokens: inbound.arrival.prefix.tokens(),
            tally: self.tally.clone(),
        };
        if kept_before > MAX_KEPT_BYTES {
            self.count_drop();
            return None;
        }
        Some(sighting)
    }

    pub(super) fn record(&self, sighting: Sighting, ended: Duration, usage: Usage) {
        if self.queue.try_send(Message::Ended(sighting, ended, usage)).is_err() {
            self.count_drop();
        }
    }

    fn count_drop(&self) {
        let dropped = self.tally.dropped.fetch_add(1, Ordering::Relaxed) + 1;
        if dropped.is_power_of_two() {
            tracing::warn!("recording can't keep up, and has left out {dropped} requests so far");
        }
    }

    pub(super) fn counts(&self) -> [(&'static str, u64); 4] {
        let Tally { written, dropped, failed, unreadable, .. } = &*self.tally;
        [("written", written), ("dropped", dropped), ("failed", failed), ("unreadable", unreadable)]
            .map(|(name, count)| (name, count.load(Ordering::Relaxed)))
    }

    pub(super) async fn finish(&self) {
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
