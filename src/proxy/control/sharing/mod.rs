//! Carries deltas between this router and its replicas, through Redis.
//!
//! No request waits on any of this. With Redis slow or gone, the router goes on from what it knows.

mod stream;

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use redis::{RedisError, RedisResult};
use tokio_util::sync::CancellationToken;

use self::stream::{Entry, Position, Stream};
use crate::proxy::accounting::RecordKey;
use crate::proxy::fleet::{Fleet, ResponseOwner};
use crate::proxy::series::{Family, Series};
use crate::proxy::settings::RedisUrl;
use crate::routing::{ReplicaId, StateDelta};

const UP: Family =
    ("warmlane_sharing_up", "1 while this replica's facts pass through Redis within a second.");
const DELAY: Family =
    ("warmlane_sharing_delay_seconds", "How long its last facts took to pass through Redis.");
const ERRORS: Family =
    ("warmlane_sharing_errors_total", "Failed calls to Redis, and entries that can't be read.");
const PEERS: Family = ("warmlane_sharing_peers", "Other replicas that were heard from lately.");
const OTHER_RELEASE: Family = (
    "warmlane_sharing_other_release",
    "1 while a replica of another release is heard, with which nothing can be shared.",
);

/// After a delta, facts gather for at least this long.
const GATHERING: Duration = Duration::from_millis(2);
const RETRY: Duration = Duration::from_millis(500);
/// The recordings' key is offered this often, so that a Redis which has lost it soon has it again.
const KEY_INTERVAL: Duration = Duration::from_secs(1);
const MAX_COMPLAINTS: usize = 8;
/// Sharing counts as up while our own deltas come back, and take less than this to do it.
const LONGEST_TRIP: Duration = Duration::from_secs(1);
const LONGEST_SILENCE: Duration = Duration::from_secs(4);
/// The stream is trimmed to about this size, going by the mean of its latest entries.
const HISTORY_BYTES: usize = 32 << 20;
const MEAN_OF_ENTRIES: usize = 1024;
const ENTRY_OVERHEAD_BYTES: usize = 128;

pub(crate) struct Sharing {
    fleet: Arc<Fleet>,
    url: RedisUrl,
    id: ReplicaId,
    /// If this replica records, under whichever key came to Redis first.
    record_key: Option<Arc<RecordKey>>,
    /// When our own last delta came back and how long it took, unless Redis has failed since.
    echo: Mutex<Option<(Duration, Duration)>>,
    /// What has been logged since sharing last worked.
    complaints: Mutex<Vec<String>>,
    errors: AtomicU64,
    /// When a replica of another release was last heard.
    other_release: Mutex<Option<Duration>>,
    /// The size of `MEAN_OF_ENTRIES` typical entries.
    recent_bytes: AtomicUsize,
    /// Set once the history has been read, or can't be.
    pub(super) caught_up: CancellationToken,
}

fn is_recent(heard: Option<Duration>, now: Duration) -> bool {
    heard.is_some_and(|at| now.saturating_sub(at) < LONGEST_SILENCE)
}

impl Sharing {
    pub(super) fn new(
        url: RedisUrl,
        fleet: Arc<Fleet>,
        record_key: Option<Arc<RecordKey>>,
    ) -> Self {
        Self {
            fleet,
            url,
            id: ReplicaId(rand::random()),
            record_key: record_key.filter(|key| !key.is_given),
            echo: Mutex::default(),
            complaints: Mutex::default(),
            errors: AtomicU64::new(0),
            other_release: Mutex::default(),
            recent_bytes: AtomicUsize::new(MEAN_OF_ENTRIES * ENTRY_OVERHEAD_BYTES),
            caught_up: CancellationToken::new(),
        }
    }

    pub fn render(&self, page: &Series) {
        let (now, peers) = self.fleet.dispatcher.with(|dispatcher, now| {
            dispatcher.catch_up(now);
            (now, dispatcher.router().live_peers())
        });
        let echo = self.echo.lock().filter(|&(at, _)| now.saturating_sub(at) < LONGEST_SILENCE);
        let delay = echo.map(|(_, trip)| trip);
        page.gauge(UP, &[], f64::from(delay.is_some_and(|delay| delay < LONGEST_TRIP)));
        page.gauge(DELAY, &[], delay.map(|delay| delay.as_secs_f64()));
        page.counter(ERRORS, &[]).absolute(self.errors.load(Relaxed));
        page.gauge(PEERS, &[], peers as f64);
        page.gauge(OTHER_RELEASE, &[], f64::from(is_recent(*self.other_release.lock(), now)));
    }

    pub(super) async fn keep_sharing(self: Arc<Self>) -> Infallible {
        self.fleet.dispatcher.with(|dispatcher, _| dispatcher.share_as(self.id));
        let sending = async {
            // What is sent before the end of the history is known would be taken for part of it.
            self.caught_up.cancelled().await;
            let mut unsent = None;
            loop {
                let Err(error) = self.send(&mut unsent).await;
                self.recover_from(error).await;
            }
        };
        let listening = async {
            let mut read = Position::default();
            loop {
                let Err(error) = self.listen(&mut read).await;
                self.recover_from(error).await;
            }
        };
        tokio::select! {
            never = sending => never,
            never = listening => never,
        }
    }

    /// `unsent` is the delta that was on its way when the last connection failed.
    async fn send(
        &self,
        unsent: &mut Option<(StateDelta, Vec<ResponseOwner>)>,
    ) -> RedisResult<Infallible> {
        let mut stream = Stream::connect(&self.url).await?;
        loop {
            let (delta, responses) = match unsent.take() {
                Some((delta, responses)) => (delta.made_late(), responses),
                None => {
                    (self.fleet.dispatcher.next_delta().await, self.fleet.responses.take_unsent())
                }
            };
            let entry = Entry {
                delta: delta.encode(),
                responses: rmp_serde::to_vec(&responses)
                    .expect("plain data can be written to memory"),
            };
            *unsent = Some((delta, responses));
            let mean_bytes = self.recent_bytes.load(Relaxed) / MEAN_OF_ENTRIES;
            stream.add(&entry, HISTORY_BYTES / mean_bytes.max(1)).await?;
            *unsent = None;
            tokio::time::sleep(GATHERING).await;
        }
    }

    async fn listen(&self, read: &mut Position) -> RedisResult<Infallible> {
        let mut stream = Stream::connect(&self.url).await?;
        let mut end_of_history = stream.end().await?;
        *read = end_of_history.min(*read);
        let mut key_due = Duration::ZERO;
        loop {
            if let Some(key) = &self.record_key
                && self.fleet.clock.now() >= key_due
            {
                key.set(stream.agree_on_key(key.get()).await?);
                key_due = self.fleet.clock.now() + KEY_INTERVAL;
            }
            if *read >= end_of_history {
                self.caught_up.cancel();
            }
            let entries = stream.read_after(*read).await?;
            // A Redis that has lost entries, as by a flush, may number new ones from an earlier point.
            // All that it has was then added since.
            if entries.is_empty() && stream.end().await? < *read {
                (*read, end_of_history) = Default::default();
            }
            for (position, entry) in entries {
                *read = position;
                match (entry, position > end_of_history) {
                    (Some(entry), is_current) => self.take(&entry, is_current),
                    (None, true) => self.notice_other_release(),
                    (None, false) => {}
                }
            }
        }
    }

    fn notice_other_release(&self) {
        let now = self.fleet.clock.now();
        if !is_recent(self.other_release.lock().replace(now), now) {
            tracing::warn!(
                redis = %self.url,
                "a replica of another release is running: both serve, but they share nothing"
            );
        }
    }

    fn take(&self, entry: &Entry, is_current: bool) {
        let recent = self.recent_bytes.load(Relaxed);
        let added = entry.delta.len() + entry.responses.len() + ENTRY_OVERHEAD_BYTES;
        self.recent_bytes.store(recent - recent / MEAN_OF_ENTRIES + added, Relaxed);
        let responses = rmp_serde::from_slice(&entry.responses).ok();
        let Some((delta, responses)) = StateDelta::decode(&entry.delta).zip(responses) else {
            self.errors.fetch_add(1, Relaxed);
            return;
        };
        self.fleet.dispatcher.with(|dispatcher, now| dispatcher.hear(now, &delta, is_current));
        if delta.from != self.id {
            self.fleet.responses.learn(responses);
        } else if is_current {
            let now = self.fleet.clock.now();
            self.complaints.lock().clear();
            if self.echo.lock().replace((now, now.saturating_sub(delta.dated))).is_none() {
                tracing::info!(redis = %self.url, "sharing with other replicas");
            }
        }
    }

    fn complain(&self, cause: String) {
        let mut complaints = self.complaints.lock();
        if complaints.len() < MAX_COMPLAINTS && !complaints.contains(&cause) {
            tracing::warn!(redis = %self.url, "serving from this replica's own view: {cause}");
            complaints.push(cause);
        }
    }

    async fn recover_from(&self, error: RedisError) {
        self.errors.fetch_add(1, Relaxed);
        self.echo.lock().take();
        self.caught_up.cancel();
        self.complain(error.to_string());
        tokio::time::sleep(RETRY).await;
    }
}
