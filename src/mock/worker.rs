//! Drives an engine by the clock, and tells each request how far it has got.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use super::events::{Prompt, events};
use super::publisher::Log;
use crate::clock::Clock;
use crate::engine::{Engine, Event, Gauges, Profile};

#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Generated {
    pub tokens: u32,
    pub cached_tokens: u32,
}

#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Totals {
    pub requests: u64,
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
    pub output_tokens: u64,
}

struct Listener {
    /// Kept only if KV events are published.
    prompt: Option<Prompt>,
    prompt_tokens: u32,
    output_tokens: u32,
    progress: watch::Sender<Generated>,
}

struct State {
    engine: Engine,
    listeners: HashMap<u64, Listener>,
    next_request: u64,
    totals: Totals,
}

pub(super) struct Worker {
    pub profile: Profile,
    pub model: String,
    pub clock: Clock,
    pub started_at: Duration,
    pub log: Option<Arc<Log>>,
    state: Mutex<State>,
    submitted: Notify,
}

/// A request in the engine. Dropping it aborts the request, as a closed connection does in vLLM.
pub(super) struct Generation {
    worker: Arc<Worker>,
    request: u64,
    progress: watch::Receiver<Generated>,
}

impl Generation {
    /// Waits until there are at least this many tokens.
    pub async fn reach(&mut self, tokens: u32) -> Option<Generated> {
        self.progress
            .wait_for(|generated| generated.tokens >= tokens)
            .await
            .ok()
            .map(|generated| *generated)
    }
}

impl Drop for Generation {
    fn drop(&mut self) {
        let mut state = self.worker.state.lock();
        if state.listeners.remove(&self.request).is_some() {
            state.engine.abort(self.request);
        }
    }
}

impl Worker {
    pub fn new(profile: Profile, model: String, clock: Clock, log: Option<Arc<Log>>) -> Arc<Self> {
        let mut engine = Engine::new(profile.clone());
        if log.is_some() {
            engine.note_cache_changes();
        }
        let state = State {
            engine,
            listeners: HashMap::default(),
            next_request: 0,
            totals: Totals::default(),
        };
        let started_at = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Arc::new(Self {
            profile,
            model,
            clock,
            started_at,
            log,
            state: Mutex::new(state),
            submitted: Notify::new(),
        })
    }

    /// The profile's front-end time counts from `arrived`, and so covers our own parsing.
    pub fn submit(
        self: &Arc<Self>,
        arrived: Duration,
        prompt: Prompt,
        output_tokens: u32,
    ) -> Generation {
        let (prefix, prompt) = match self.log {
            Some(_) => (prompt.prefix.clone(), Some(prompt)),
            None => (prompt.prefix, None),
        };
        let (sender, progress) = watch::channel(Generated::default());
        let mut state = self.state.lock();
        let request = state.next_request;
        state.next_request += 1;
        state.listeners.insert(
            request,
            Listener { prompt, prompt_tokens: prefix.tokens(), output_tokens, progress: sender },
        );
        state.engine.submit(arrived, request, prefix, output_tokens);
        self.submitted.notify_one();
        Generation { worker: self.clone(), request, progress }
    }

    pub async fn drive(&self) {
        loop {
            let next_step = self.state.lock().advance(self.clock.now(), self.log.as_deref());
            tokio::select! {
                () = self.submitted.notified() => {}
                // Steps may be due faster than they can be taken, and replies must still get out.
                () = self.clock.sleep_until(next_step) => tokio::task::yield_now().await,
            }
        }
    }

    pub fn readings(&self) -> (Gauges, Totals) {
        let state = self.state.lock();
        (state.engine.gauges(), state.totals)
    }

    pub fn reset_cache(&self) -> bool {
        self.state.lock().engine.reset_cache()
    }
}

impl State {
    fn advance(&mut self, now: Duration, log: Option<&Log>) -> Option<Duration> {
        let mut progress = Vec::new();
        self.engine.advance(now, &mut progress);
        let changes = self.engine.cache_changes();
        if let Some(log) = log.filter(|_| !changes.is_empty()) {
            log.append(events(&changes, |request| self.listeners.get(&request)?.prompt.as_ref()));
        }
        for event in progress {
            match event {
                Event::FirstToken { request, cached_tokens, .. } => {
                    let Some(listener) = self.listeners.get(&request) else { continue };
                    listener.progress.send_replace(Generated { tokens: 1, cached_tokens });
                    self.totals.prompt_tokens += u64::from(listener.prompt_tokens);
                    self.totals.cached_tokens += u64::from(cached_tokens);
                }
                Event::Finished { request, .. } => {
                    let Some(listener) = self.listeners.remove(&request) else { continue };
                    listener
                        .progress
                        .send_modify(|generated| generated.tokens = listener.output_tokens);
                    self.totals.requests += 1;
                    self.totals.output_tokens += u64::from(listener.output_tokens);
                }
            }
        }
        for (request, tokens) in self.engine.progress() {
            if let Some(listener) = self.listeners.get(&request) {
                listener.progress.send_if_modified(|generated| {
                    std::mem::replace(&mut generated.tokens, tokens) != tokens
                });
            }
        }
        self.engine.next_step()
    }
}
