//! What a program is told, and what it may answer. `docs/own-policy.md` describes each key.

use std::time::Duration;

use serde::ser::SerializeMap;
use serde::{Deserialize, Serialize, Serializer};

use crate::policies::formula::Signal;
use crate::routing::{Booking, Candidate, Event, HoldReason, Outcome, Role, Scene};

const VERSION: u32 = 1;

/// Cut to what a double holds, since many languages read every number as one.
pub(super) fn id(whole: u64) -> u64 {
    whole & ((1 << f64::MANTISSA_DIGITS) - 1)
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub(super) enum Message<'a> {
    Start {
        version: u32,
        seed: u64,
        parameters: &'a toml::Table,
    },
    Scene {
        now: f64,
        request: u64,
        session: u64,
        conversation: u64,
        tenant: u64,
        priority: i32,
        prompt_tokens: u32,
        arrived: f64,
        waited: f64,
        held: usize,
        role: Role,
        workers: Vec<Signals<'a>>,
    },
    Dispatched(Sent),
    FirstToken(Sent),
    Ended {
        #[serde(flatten)]
        sent: Sent,
        outcome: &'static str,
        cached_tokens: Option<u32>,
        output_tokens: Option<u32>,
    },
    CacheLost {
        now: f64,
        worker: u64,
    },
}

#[derive(Serialize)]
pub(super) struct Sent {
    now: f64,
    request: u64,
    worker: u64,
    session: u64,
    conversation: u64,
    prompt_tokens: u32,
    uncached: u32,
}

pub(super) struct Signals<'a> {
    scene: &'a Scene<'a>,
    candidate: &'a Candidate<'a>,
    wanted: &'a [(&'static str, Signal)],
}

impl Serialize for Signals<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("id", &id(self.candidate.worker.id().0))?;
        for (name, signal) in self.wanted {
            match signal(self.scene, self.candidate) {
                count if count as i64 as f64 == count => {
                    map.serialize_entry(name, &(count as i64))?
                }
                value => map.serialize_entry(name, &value)?,
            }
        }
        map.end()
    }
}

impl<'a> Message<'a> {
    pub fn start(seed: u64, parameters: &'a toml::Table) -> Self {
        Self::Start { version: VERSION, seed: id(seed), parameters }
    }

    pub fn of_scene(scene: &'a Scene<'a>, wanted: &'a [(&'static str, Signal)]) -> Self {
        let signals = |candidate| Signals { scene, candidate, wanted };
        Self::Scene {
            now: scene.now().as_secs_f64(),
            request: id(scene.request().0),
            session: id(scene.session().0),
            conversation: id(scene.conversation().0),
            tenant: id(scene.class().tenant.0),
            priority: scene.class().priority,
            prompt_tokens: scene.tokens(),
            arrived: scene.arrived().as_secs_f64(),
            waited: scene.waited().as_secs_f64(),
            held: scene.held(),
            role: scene.role(),
            workers: scene.candidates().iter().map(signals).collect(),
        }
    }

    /// `None` for an event that tells a program nothing new, or that no simulation has.
    pub fn of_event(now: Duration, event: Event<'_>) -> Option<Self> {
        let sent = |booking: &Booking| Sent {
            now: now.as_secs_f64(),
            request: id(booking.request().0),
            worker: id(booking.worker().0),
            session: id(booking.session().0),
            conversation: id(booking.conversation().0),
            prompt_tokens: booking.tokens(),
            uncached: booking.uncached(),
        };
        Some(match event {
            Event::Dispatched(booking) => Self::Dispatched(sent(booking)),
            Event::FirstToken(booking) => Self::FirstToken(sent(booking)),
            Event::Ended(booking, outcome, usage) => Self::Ended {
                sent: sent(booking),
                outcome: match outcome {
                    Outcome::Completed => "completed",
                    Outcome::Cancelled => "cancelled",
                    Outcome::Failed => "failed",
                },
                cached_tokens: usage.cached_tokens,
                output_tokens: usage.output_tokens,
            },
            Event::CacheLost(worker) => {
                Self::CacheLost { now: now.as_secs_f64(), worker: id(worker.0) }
            }
            _ => return None,
        })
    }
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Answer {
    pub request: u64,
    pub send: Option<u64>,
    pub decision: Option<String>,
    pub hold: Option<Hold>,
    pub until: Option<f64>,
    pub rank: Option<f64>,
    pub scores: Option<Vec<f64>>,
}

#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Hold {
    Room,
    Prefill,
}

impl From<Hold> for HoldReason {
    fn from(hold: Hold) -> Self {
        match hold {
            Hold::Room => Self::Room,
            Hold::Prefill => Self::Prefill,
        }
    }
}
