//! Reads a scenario's TOML, and refuses by line what could not happen to the fleet.

use std::collections::BTreeSet;
use std::ops::{Range, RangeInclusive};

use serde::Deserialize;
use serde::de::DeserializeOwned;
use toml::Spanned;

use super::{Action, DEFAULT_FACTOR, Scenario, ScenarioEvent};
use crate::formats::version;

const FORMAT_VERSION: i64 = 1;
const MOST_EVENTS: usize = 1000;
/// As many as a router takes.
const MOST_WORKERS: usize = 10_000;
const TIMES: RangeInclusive<f64> = 0.0..=1e8;
const LENGTHS: RangeInclusive<f64> = 0.001..=1e8;
const FACTORS: RangeInclusive<f64> = 1.0..=1000.0;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: {cause}")]
pub(crate) struct ScenarioError {
    line: usize,
    cause: String,
}

/// What is wrong, and at which bytes of the text.
type Complaint = (Range<usize>, String);

/// The version is read alone first, since a newer file may have keys that this build doesn't know.
#[derive(Deserialize)]
struct VersionToml {
    version: Option<Spanned<toml::Value>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ScenarioToml {
    #[serde(rename = "version")]
    _version: Option<i64>,
    #[serde(default)]
    events: Vec<EventToml>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an [[events]] table")]
struct EventToml {
    at_secs: Spanned<f64>,
    worker: Spanned<i64>,
    action: Spanned<Action>,
    factor: Option<Spanned<f64>>,
    for_secs: Option<Spanned<f64>>,
}

impl Scenario {
    /// Reads a scenario for a fleet that starts with this many workers.
    pub fn from_toml(text: &str, workers: usize) -> Result<Self, ScenarioError> {
        read(text, workers).map_err(|(span, cause)| {
            let line = text.bytes().take(span.start).filter(|&byte| byte == b'\n').count() + 1;
            ScenarioError { line, cause }
        })
    }
}

fn read(text: &str, workers: usize) -> Result<Scenario, Complaint> {
    if let VersionToml { version: Some(found) } = deserialize(text)? {
        version::check(found.get_ref(), toml::Value::Integer(FORMAT_VERSION))
            .map_err(|cause| (found.span(), cause))?;
    }
    let ScenarioToml { events: mut entries, .. } = deserialize(text)?;
    if entries.is_empty() {
        return Err((0..0, "it has no [[events]]".to_owned()));
    }
    if let Some(extra) = entries.get(MOST_EVENTS) {
        return Err((extra.at_secs.span(), format!("a scenario has at most {MOST_EVENTS} events")));
    }
    entries.iter().try_for_each(EventToml::check_numbers)?;
    entries.sort_by(|a, b| a.at_secs().total_cmp(&b.at_secs()));
    let mut membership = Membership { workers, crashed: BTreeSet::new() };
    let events = entries.iter().map(|entry| Ok(entry.event(membership.apply(entry)?)));
    Ok(Scenario { events: events.collect::<Result<_, Complaint>>()? })
}

fn deserialize<T: DeserializeOwned>(text: &str) -> Result<T, Complaint> {
    toml::from_str(text)
        .map_err(|error| (error.span().unwrap_or_default(), error.message().to_owned()))
}

fn check_range(
    key: &str,
    value: &Spanned<f64>,
    range: RangeInclusive<f64>,
) -> Result<(), Complaint> {
    if range.contains(value.get_ref()) {
        return Ok(());
    }
    Err((value.span(), format!("`{key}` must be from {} to {}", range.start(), range.end())))
}

impl EventToml {
    /// TOML has a negative zero, which would sort before zero.
    fn at_secs(&self) -> f64 {
        self.at_secs.get_ref().abs()
    }

    fn check_numbers(&self) -> Result<(), Complaint> {
        let action = *self.action.get_ref();
        check_range("at_secs", &self.at_secs, TIMES)?;
        if let Some(factor) = &self.factor {
            if action != Action::Slow {
                return Err((factor.span(), format!("`factor` is for `slow`, not `{action}`")));
            }
            check_range("factor", factor, FACTORS)?;
        }
        if let Some(length) = &self.for_secs {
            if !matches!(action, Action::Hang | Action::Slow) {
                let cause = format!(
                    "`for_secs` is for `hang` and `slow`, not `{action}`: add a `restart` event"
                );
                return Err((length.span(), cause));
            }
            check_range("for_secs", length, LENGTHS)?;
        }
        Ok(())
    }

    fn event(&self, worker: usize) -> ScenarioEvent {
        let action = *self.action.get_ref();
        let factor = self.factor.as_ref().map_or(DEFAULT_FACTOR, |factor| *factor.get_ref());
        ScenarioEvent {
            at_secs: self.at_secs(),
            worker,
            action,
            factor: (action == Action::Slow).then_some(factor),
            for_secs: self.for_secs.as_ref().map(|length| *length.get_ref()),
        }
    }
}

/// The fleet as the events so far have left it.
struct Membership {
    workers: usize,
    crashed: BTreeSet<usize>,
}

impl Membership {
    /// Returns the event's worker.
    fn apply(&mut self, entry: &EventToml) -> Result<usize, Complaint> {
        let at = entry.at_secs();
        let named = *entry.worker.get_ref();
        let action = *entry.action.get_ref();
        let refuse = |cause: String| Err((entry.worker.span(), cause));
        let next = self.workers;
        if action == Action::Join {
            if usize::try_from(named) != Ok(next) {
                return refuse(format!(
                    "the worker that joins at {at} s must be {next}, the next free index, not {named}"
                ));
            }
            if next >= MOST_WORKERS {
                return refuse(format!("a fleet has at most {MOST_WORKERS} workers"));
            }
            self.workers += 1;
            return Ok(next);
        }
        let Some(worker) = usize::try_from(named).ok().filter(|&worker| worker < next) else {
            return refuse(format!(
                "there is no worker {named} at {at} s: the fleet then has {next}, counted from 0"
            ));
        };
        if action == Action::Restart {
            self.crashed.remove(&worker);
        } else if self.crashed.contains(&worker) {
            return refuse(format!(
                "worker {worker} can't `{action}` at {at} s, since it has crashed: `restart` it first"
            ));
        } else if action == Action::Crash {
            self.crashed.insert(worker);
        }
        Ok(worker)
    }
}
