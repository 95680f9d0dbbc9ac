//! Carries bulletins between this router and its replicas, through Redis.
//!
//! No request waits on any of this. With Redis slow or gone, the router goes on from what it knows.

mod entry;
mod stream;

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use redis::{RedisError, RedisResult};
use tokio_util::sync::CancellationToken;

use self::entry::Entry;
pub(crate) use self::stream::RedisUrl;
use self::stream::{Position, Stream};
use super::Proxy;
use crate::routing::ReplicaId;

/// After a bulletin, facts gather for at least this long.
const GATHERING: Duration = Duration::from_millis(2);
const RETRY: Duration = Duration::from_millis(500);
const MAX_COMPLAINTS: usize = 8;
/// Sharing counts as up while our own bulletins come back, and take less than this to do it.
const LONGEST_TRIP: Duration = Duration::from_secs(1);
const LONGEST_SILENCE: Duration = Duration::from_secs(4);
/// The stream is trimmed to about this size, going by the mean of its latest entries.
const HISTORY_BYTES: usize = 32 << 20;
const MEAN_OF_ENTRIES: usize = 1024;
const ENTRY_OVERHEAD_BYTES: usize = 128;

pub(super) struct Sharing {
    url: RedisUrl,
    id: ReplicaId,
    /// When our own last bulletin came back and how long it took, unless Redis has failed since.
    echo: Mutex<Option<(Duration, Duration)>>,
    /// What has been logged since sharing last worked.
    complaints: Mutex<Vec<String>>,
    errors: AtomicU64,
    /// The size of `MEAN_OF_ENTRIES` typical entries.
    recent_bytes: AtomicUsize,
    /// Set once the history has been read, or can't be.
    pub caught_up: CancellationToken,
}

pub(super) struct Status {
    pub is_up: bool,
    pub delay: Option<Duration>,
    pub errors: u64,
}

impl Sharing {
    pub fn new(url: RedisUrl) -> Self {
        Self {
            url,
            id: ReplicaId(rand::random()),
            echo: Mutex::default(),
            complaints: Mutex::default(),
            errors: AtomicU64::new(0),
            recent_bytes: AtomicUsize::new(MEAN_OF_ENTRIES * ENTRY_OVERHEAD_BYTES),
            caught_up: CancellationToken::new(),
        }
    }

    pub fn status(&self, now: Duration) -> Status {
        let echo = self.echo.lock().filter(|&(at, _)| now.saturating_sub(at) < LONGEST_SILENCE);
        let delay = echo.map(|(_, trip)| trip);
        let is_up = delay.is_some_and(|delay| delay < LONGEST_TRIP);
        Status { is_up, delay, errors: self.errors.load(Relaxed) }
    }

    /// `unsent` is the bulletin that was on its way when the last connection failed.
    async fn send(&self, proxy: &Proxy, unsent: &mut Option<Entry>) -> RedisResult<Infallible> {
        let mut stream = Stream::connect(&self.url).await?;
        loop {
            let entry = match unsent.take() {
                Some(entry) => entry.made_late(),
                None => {
                    let bulletin = proxy.dispatcher.next_bulletin().await;
                    Entry::of(&bulletin, &proxy.responses.take_unsent())
                }
            };
            let mean_bytes = self.recent_bytes.load(Relaxed) / MEAN_OF_ENTRIES;
            stream.add(&unsent.insert(entry).encode(), HISTORY_BYTES / mean_bytes.max(1)).await?;
            *unsent = None;
            tokio::time::sleep(GATHERING).await;
        }
    }

    async fn listen(&self, proxy: &Proxy, read: &mut Position) -> RedisResult<Infallible> {
        let mut stream = Stream::connect(&self.url).await?;
        let end_of_history = stream.end().await?;
        // A Redis that has lost entries may number new ones from an earlier point.
        *read = end_of_history.min(*read);
        loop {
            if *read >= end_of_history {
                self.caught_up.cancel();
            }
            for (position, entry) in stream.read_after(*read).await? {
                *read = position;
                self.take(proxy, &entry, position > end_of_history);
            }
        }
    }

    fn take(&self, proxy: &Proxy, entry: &[u8], is_current: bool) {
        let recent = self.recent_bytes.load(Relaxed);
        let added = entry.len() + ENTRY_OVERHEAD_BYTES;
        self.recent_bytes.store(recent - recent / MEAN_OF_ENTRIES + added, Relaxed);
        let Some((bulletin, responses)) = entry::decode(entry) else {
            self.errors.fetch_add(1, Relaxed);
            return;
        };
        proxy.dispatcher.with_router(|router, now| router.hear(now, &bulletin, is_current));
        if bulletin.from != self.id {
            proxy.responses.learn(responses);
        } else if is_current {
            let now = proxy.clock.now();
            self.complaints.lock().clear();
            if self.echo.lock().replace((now, now.saturating_sub(bulletin.dated))).is_none() {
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

/// Sends and hears bulletins for as long as this is polled.
pub(super) async fn keep_sharing(proxy: Arc<Proxy>) {
    let Some(sharing) = &proxy.sharing else { return };
    proxy.dispatcher.with_router(|router, _| router.share_as(sharing.id));
    let sending = async {
        // What is sent before the end of the history is known would be taken for part of it.
        sharing.caught_up.cancelled().await;
        let mut unsent = None;
        loop {
            let Err(error) = sharing.send(&proxy, &mut unsent).await;
            sharing.recover_from(error).await;
        }
    };
    let listening = async {
        let mut read = Position::default();
        loop {
            let Err(error) = sharing.listen(&proxy, &mut read).await;
            sharing.recover_from(error).await;
        }
    };
    tokio::join!(sending, listening);
}
