//! Keeps up with one worker's KV events, through gaps, breaks and restarts.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use http::uri::PathAndQuery;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, timeout};

use super::mirror::Mirror;
use super::sockets::{Replay, SocketError, Subscription};
use super::stream::{BadMessage, EventSequencer, Order};
use crate::proxy::fleet::{Fleet, KvCount, TaggedPrompt, Upstream};
use crate::proxy::settings::EventSource;
use crate::transport::Client;
use crate::wire::kv::{Endpoint, Message, parse_sources};

/// vLLM sends no heartbeat, so after this long a replay is asked for in place of one.
const QUIET: Duration = Duration::from_secs(5);
const FIRST_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// Replays asked for in one go. Any gap that is left is dealt with at the next live message.
const MAX_REPLAYS: usize = 32;
/// A hybrid model divides its pool among groups of layers, and any one may take more than its share.
const POOLS_A_MIRROR: usize = 8;
/// Served prompts that wait while a replay is read. Any more are left to the estimate.
const MAX_WAITING_PROMPTS: usize = 1024;

/// All that a follower's work depends on. When it changes, the follower is replaced.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct Plan {
    /// With none, the worker is asked.
    pub source: Option<EventSource>,
    pub model_names: Vec<String>,
    /// In the whole deployment, as its events give it.
    pub rank: Option<u32>,
    /// Of its pool or, if that is larger, its CPU tier.
    pub cache_tokens: u32,
}

#[derive(Debug, thiserror::Error)]
enum Trouble {
    #[error("/kv_event_sources: {0}")]
    Unlisted(String),
    #[error(transparent)]
    Socket(#[from] SocketError),
    #[error(transparent)]
    Message(#[from] BadMessage),
    #[error("the engine has published events that didn't arrive")]
    Deaf,
}

pub(super) struct Follower {
    fleet: Arc<Fleet>,
    client: Client,
    worker: Arc<Upstream>,
    source: Option<EventSource>,
    stream: EventSequencer,
    /// What was last logged, so that a lasting fault is logged once.
    complaint: Option<String>,
}

impl Follower {
    pub fn new(fleet: Arc<Fleet>, client: Client, worker: Arc<Upstream>, plan: Plan) -> Self {
        let mirror = Mirror::new(plan.model_names, plan.cache_tokens as usize * POOLS_A_MIRROR);
        let stream = EventSequencer::new(worker.id, plan.rank, mirror, worker.kv_counts.clone());
        Self { fleet, client, worker, source: plan.source, stream, complaint: None }
    }

    pub async fn run(mut self) -> Infallible {
        let worker = self.worker.clone();
        let mut pause = FIRST_PAUSE;
        loop {
            let began = Instant::now();
            tokio::select! {
                Err(trouble) = self.follow() => {
                    self.complain(format!("no KV events, so its cache is estimated: {trouble}"));
                }
                () = worker.kv_resync.notified() => {}
            }
            self.fall_back();
            let lasted = began.elapsed() > LONGEST_PAUSE;
            pause = if lasted { FIRST_PAUSE } else { LONGEST_PAUSE.min(pause * 2) };
            sleep(pause).await;
        }
    }

    /// Follows one connection to its end.
    async fn follow(&mut self) -> Result<Infallible, Trouble> {
        let EventSource { events, replay } = self.find_source().await.map_err(Trouble::Unlisted)?;
        let mut subscription = Subscription::open(&events, QUIET).await?;
        let mut replays = self.try_to_catch_up(replay.as_ref()).await?;
        let (sender, mut prompts) = mpsc::channel(MAX_WAITING_PROMPTS);
        *self.worker.tagged_prompts.lock() = Some(sender);
        self.worker.kv_counts.connected.store(true, Ordering::Relaxed);
        tracing::info!(worker = %self.worker.spec, replays, "following its KV events");
        loop {
            let next = self.next_message(&mut subscription, &mut prompts);
            if let Ok(message) = timeout(QUIET, next).await {
                let message = message?;
                self.worker.kv_counts.add(KvCount::Live, 1);
                if matches!(self.stream.order(&message), Order::AfterGap | Order::AfterRestart) {
                    replays |= self.try_to_catch_up(replay.as_ref()).await?;
                }
                self.take(&message, false)?;
                self.complaint = None;
            } else if let Some(endpoint) = replay.as_ref()
                && replays
            {
                let last = self.stream.last();
                self.catch_up(endpoint).await?;
                if self.stream.last() != last {
                    // They may only have been published as we asked.
                    let late = timeout(QUIET, subscription.next()).await;
                    self.take(&late.map_err(|_| Trouble::Deaf)??, false)?;
                }
            }
        }
    }

    /// Takes served prompts meanwhile, and first, so that no eviction overtakes the one that it is about.
    async fn next_message(
        &mut self,
        subscription: &mut Subscription,
        prompts: &mut mpsc::Receiver<TaggedPrompt>,
    ) -> Result<Message, SocketError> {
        loop {
            tokio::select! {
                biased;
                Some(prompt) = prompts.recv() => self.stream.served(prompt),
                message = subscription.next() => return message,
            }
            self.tell_router();
        }
    }

    async fn find_source(&self) -> Result<EventSource, String> {
        if let Some(source) = &self.source {
            return Ok(source.clone());
        }
        let settings = self.fleet.settings.load_full();
        let spec = &self.worker.spec;
        let path = PathAndQuery::from_static("/kv_event_sources");
        let key = &settings.keys.worker;
        let page = self
            .client
            .fetch(&spec.address, &path, key.as_ref(), settings.health_check.timeout)
            .await;
        let page = page.map_err(|error| error.to_string())?;
        EventSource::among(&parse_sources(&page).map_err(|error| error.to_string())?, spec)
    }

    /// Says whether there was a replay. Live events are of use without one.
    async fn try_to_catch_up(&mut self, replay: Option<&Endpoint>) -> Result<bool, Trouble> {
        let Some(endpoint) = replay else { return Ok(false) };
        match self.catch_up(endpoint).await {
            Err(Trouble::Socket(error)) => {
                self.complain(format!("missed KV events can't be replayed: {error}"));
                Ok(false)
            }
            outcome => outcome.and(Ok(true)),
        }
    }

    async fn catch_up(&mut self, endpoint: &Endpoint) -> Result<(), Trouble> {
        let replayed = self.stream.last().is_none();
        for _ in 0..MAX_REPLAYS {
            if self.replay(endpoint, replayed).await? {
                break;
            }
        }
        Ok(())
    }

    /// Replays from the last message taken, which shows whether this is still the same engine.
    /// False if it must be asked again: it has restarted or, as it does when it gets a thousand
    /// messages ahead of us, has dropped part of its answer.
    async fn replay(&mut self, endpoint: &Endpoint, replayed: bool) -> Result<bool, Trouble> {
        let last = self.stream.last();
        let mut replay = Replay::request(endpoint, last.unwrap_or(0)).await?;
        let mut next = replay.next().await?;
        let restarted = |first: &Message| self.stream.order(first) == Order::AfterRestart;
        if next.as_ref().map_or(last.is_some(), restarted) {
            self.stream.restart();
            self.tell_router();
            return Ok(false);
        }
        while let Some(message) = next {
            self.worker.kv_counts.add(KvCount::Replay, 1);
            self.take(&message, replayed)?;
            // A long replay must not hold up the probes that share this thread.
            tokio::task::yield_now().await;
            next = match replay.next().await {
                Ok(Some(message)) if self.stream.order(&message) != Order::Next => {
                    return Ok(false);
                }
                Err(SocketError::Silent(_)) if self.stream.last() != last => return Ok(false),
                next => next?,
            };
        }
        Ok(true)
    }

    fn take(&mut self, message: &Message, replayed: bool) -> Result<(), BadMessage> {
        let taken = self.stream.take(message, replayed);
        self.tell_router();
        taken
    }

    /// Leaves the router with its estimate.
    fn fall_back(&mut self) {
        self.stream.suspend();
        self.tell_router();
        *self.worker.tagged_prompts.lock() = None;
        self.worker.kv_counts.connected.store(false, Ordering::Relaxed);
    }

    fn tell_router(&mut self) {
        for fact in self.stream.facts() {
            self.fleet.registry.tell(&self.worker, |dispatcher, now| dispatcher.apply(now, fact));
        }
    }

    fn complain(&mut self, complaint: String) {
        if self.complaint.as_ref() != Some(&complaint) {
            tracing::warn!(worker = %self.worker.spec, "{complaint}");
            self.complaint = Some(complaint);
        }
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        self.fall_back();
    }
}
