//! Drives an engine by the clock, and tells each request how far it has got.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use super::events::{Prompt, events};
use super::publisher::Log;
use super::settings::MockSettings;
use super::transfer::Connector;
use crate::engine::{Engine, Event, Gauges, KvTransfer, Profile, Sequence};
use crate::prefix::Prefix;
use crate::runtime::clock::Clock;
use crate::scenario::EngineClock;

const MOST_SPOILED_PROMPTS: usize = 4096;

/// How a request is to be run.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Handling {
    pub priority: i32,
    pub transfer: Option<KvTransfer>,
    /// The prefill worker's hit, which a decode worker reports as its own.
    pub remote_hit: Option<u32>,
    /// It pulls blocks that are not its prompt's.
    pub spoils: bool,
}

/// How far one sequence has got.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Generated {
    pub tokens: u32,
    pub cached_tokens: u32,
    pub has_ended: bool,
    pub is_aborted: bool,
    pub is_spoiled: bool,
}

#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Totals {
    pub requests: u64,
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
    pub output_tokens: u64,
}

/// What becomes of a new request.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Intake {
    Running,
    /// It waits, and those in flight stand still.
    Frozen,
    /// As that, at one of `/sleep`'s levels.
    Asleep(u8),
    Refusing,
    /// During a drain.
    Aborting,
}

struct Listener {
    /// Kept only if KV events are published.
    prompt: Option<Prompt>,
    prompt_tokens: u32,
    output_tokens: u32,
    remote_hit: Option<u32>,
    is_spoiled: bool,
    /// Its place among its request's sequences.
    index: usize,
    progress: watch::Sender<Vec<Generated>>,
}

impl Listener {
    fn update(&self, totals: &mut Totals, change: impl FnOnce(&mut Generated)) {
        self.progress.send_if_modified(|all| {
            let before = all[self.index];
            change(&mut all[self.index]);
            totals.output_tokens += u64::from(all[self.index].tokens.saturating_sub(before.tokens));
            all[self.index] != before
        });
    }
}

struct State {
    engine: Engine,
    listeners: HashMap<u64, Listener>,
    /// The last whole block of each prompt that has been cached with the wrong KV.
    spoiled: HashSet<u64>,
    next_sequence: u64,
    totals: Totals,
    intake: Intake,
    /// The pace that a scenario has set, which a pause overrides while it lasts.
    pace: f64,
    engine_clock: EngineClock,
}

pub(super) struct EngineDriver {
    pub settings: MockSettings,
    pub clock: Clock,
    pub started_at: Duration,
    pub log: Option<Arc<Log>>,
    pub connector: Connector,
    state: Mutex<State>,
    changed: Notify,
    is_idle: watch::Sender<bool>,
}

/// A request in the engine. Dropping it aborts the request, as a closed connection does in vLLM.
pub(super) struct Generation {
    worker: Arc<EngineDriver>,
    sequences: std::ops::Range<u64>,
    /// Its blocks outlast its end, until it is dropped.
    pins_blocks: bool,
    progress: watch::Receiver<Vec<Generated>>,
}

impl Generation {
    /// Waits until it has got further than this. `None` if it never will.
    pub async fn beyond(&mut self, seen: &[Generated]) -> Option<Vec<Generated>> {
        Some(self.progress.wait_for(|now| now != seen).await.ok()?.clone())
    }

    pub async fn begun(&mut self) {
        let _ = self
            .progress
            .wait_for(|all| all.iter().all(|one| one.tokens > 0 || one.has_ended))
            .await;
    }

    pub async fn end(&mut self) -> Option<Vec<Generated>> {
        let have_ended = |all: &Vec<Generated>| all.iter().all(|one| one.has_ended);
        Some(self.progress.wait_for(have_ended).await.ok()?.clone())
    }
}

impl Drop for Generation {
    fn drop(&mut self) {
        let mut state = self.worker.state.lock();
        self.sequences.clone().for_each(|sequence| state.abort(sequence));
        if self.pins_blocks {
            self.sequences.clone().for_each(|sequence| state.engine.abort(sequence));
        }
    }
}

impl EngineDriver {
    pub fn new(
        settings: MockSettings,
        clock: Clock,
        log: Option<Arc<Log>>,
        address: SocketAddr,
    ) -> Arc<Self> {
        let mut engine = Engine::new(settings.profile.clone());
        if log.is_some() {
            engine.note_cache_changes();
        }
        let state = State {
            engine,
            listeners: HashMap::default(),
            spoiled: HashSet::default(),
            next_sequence: 0,
            totals: Totals::default(),
            intake: Intake::Running,
            pace: 1.0,
            engine_clock: EngineClock::default(),
        };
        let started_at = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let state = Mutex::new(state);
        let changed = Notify::new();
        let is_idle = watch::Sender::new(true);
        Arc::new(Self {
            settings,
            clock,
            started_at,
            log,
            connector: Connector::at(address),
            state,
            changed,
            is_idle,
        })
    }

    /// Takes each sequence's prompt and output length. The profile's front-end time counts from
    /// `arrived`, and so covers our own parsing.
    pub fn submit(
        self: &Arc<Self>,
        arrived: Duration,
        Handling { priority, transfer, remote_hit, spoils }: Handling,
        sequences: Vec<(Prompt, u32)>,
    ) -> Generation {
        let (sender, progress) = watch::channel(vec![Generated::default(); sequences.len()]);
        let mut state = self.state.lock();
        let ids = state.next_sequence..state.next_sequence + sequences.len() as u64;
        state.next_sequence = ids.end;
        let arrived = state.engine_clock.engine_time(arrived);
        for ((index, id), (prompt, output_tokens)) in ids.clone().enumerate().zip(sequences) {
            let (prefix, prompt) = match self.log {
                Some(_) => (prompt.prefix.clone(), Some(prompt)),
                None => (prompt.prefix, None),
            };
            let prompt_tokens = prefix.tokens();
            let is_spoiled = state.is_spoiled(&prefix, spoils);
            let progress = sender.clone();
            state.listeners.insert(
                id,
                Listener {
                    prompt,
                    prompt_tokens,
                    output_tokens,
                    remote_hit,
                    is_spoiled,
                    index,
                    progress,
                },
            );
            state.engine.submit(
                arrived,
                Sequence::new(id, prefix, output_tokens)
                    .with_priority(priority)
                    .with_transfer(transfer),
            );
            if state.intake == Intake::Aborting {
                state.abort(id);
            }
        }
        self.is_idle.send_replace(false);
        self.changed.notify_one();
        Generation {
            worker: self.clone(),
            sequences: ids,
            pins_blocks: transfer == Some(KvTransfer::Offer),
            progress,
        }
    }

    pub async fn drive(&self) {
        loop {
            let next_step = {
                let mut state = self.state.lock();
                let next_step =
                    state.advance(self.clock.now(), self.log.as_deref(), &self.settings.profile);
                self.is_idle.send_replace(state.listeners.is_empty());
                next_step
            };
            tokio::select! {
                () = self.changed.notified() => {}
                // Steps may be due faster than they can be taken, and replies must still get out.
                () = self.clock.sleep_until(next_step) => tokio::task::yield_now().await,
            }
        }
    }

    pub async fn until_idle(&self) {
        let _ = self.is_idle.subscribe().wait_for(|&is_idle| is_idle).await;
    }

    pub fn readings(&self) -> (Gauges, Totals) {
        let state = self.state.lock();
        (state.engine.gauges(), state.totals)
    }

    pub fn intake(&self) -> Intake {
        self.state.lock().intake
    }

    pub fn set_intake(&self, intake: Intake) {
        self.retime(|state| state.intake = intake);
    }

    pub fn set_pace(&self, pace: f64) {
        self.retime(|state| state.pace = pace);
    }

    /// Makes a change that may alter how fast the engine's own time passes.
    fn retime(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        change(&mut state);
        let pace = if state.is_frozen() { 0.0 } else { state.pace };
        state.engine_clock.set_pace(self.clock.now(), pace);
        self.changed.notify_one();
    }

    pub fn abort_all(&self) {
        let mut state = self.state.lock();
        let all: Vec<u64> = state.listeners.keys().copied().collect();
        all.into_iter().for_each(|sequence| state.abort(sequence));
        self.changed.notify_one();
    }

    pub fn reset_cache(&self) -> bool {
        let mut state = self.state.lock();
        let is_reset = state.engine.reset_cache();
        state.spoiled.retain(|_| !is_reset);
        is_reset
    }
}

impl State {
    fn is_frozen(&self) -> bool {
        self.pace == 0.0 || matches!(self.intake, Intake::Frozen | Intake::Asleep(_))
    }

    /// Whether a prompt rests on the wrong KV, which it leaves cached if it `spoils`.
    fn is_spoiled(&mut self, prefix: &Prefix, spoils: bool) -> bool {
        if spoils && self.spoiled.len() < MOST_SPOILED_PROMPTS {
            self.spoiled.extend(prefix.blocks().iter().rev().nth(1).map(|block| block.hash));
        }
        spoils
            || !self.spoiled.is_empty()
                && prefix.blocks().iter().any(|it| self.spoiled.contains(&it.hash))
    }

    fn abort(&mut self, sequence: u64) {
        if let Some(listener) = self.listeners.remove(&sequence) {
            self.engine.abort(sequence);
            listener.update(&mut self.totals, |own| (own.has_ended, own.is_aborted) = (true, true));
        }
    }

    /// Returns when the next step is due.
    fn advance(&mut self, now: Duration, log: Option<&Log>, profile: &Profile) -> Option<Duration> {
        if self.is_frozen() {
            return None;
        }
        let mut progress = Vec::new();
        self.engine.advance(self.engine_clock.engine_time(now), &mut progress);
        let changes = self.engine.cache_changes();
        if let Some(log) = log
            && !changes.is_empty()
        {
            log.append(events(changes, profile, |request| {
                self.listeners.get(&request)?.prompt.as_ref()
            }));
        }
        let Self { listeners, totals, .. } = self;
        for event in progress {
            match event {
                Event::FirstToken { request, cached_tokens, .. } => {
                    let Some(listener) = listeners.get(&request) else { continue };
                    // A reply of one token must not be seen before its end is.
                    let has_ended = listener.output_tokens == 1;
                    listener.update(totals, |own| {
                        let cached_tokens = listener.remote_hit.unwrap_or(cached_tokens);
                        let is_spoiled = listener.is_spoiled;
                        *own = Generated { tokens: 1, cached_tokens, has_ended, is_spoiled, ..*own }
                    });
                    totals.prompt_tokens += u64::from(listener.prompt_tokens);
                    totals.cached_tokens += u64::from(cached_tokens);
                }
                Event::Finished { request, .. } => {
                    let Some(listener) = listeners.remove(&request) else { continue };
                    listener.update(totals, |own| {
                        (own.tokens, own.has_ended) = (listener.output_tokens, true)
                    });
                    totals.requests += 1;
                }
            }
        }
        for (request, tokens) in self.engine.progress() {
            if let Some(listener) = listeners.get(&request) {
                listener.update(totals, |own| own.tokens = tokens);
            }
        }
        self.engine_clock.run_time(self.engine.next_step()?)
    }
}
