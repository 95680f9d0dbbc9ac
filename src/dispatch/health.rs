//! Whether a worker should get requests, from probes and from how its requests fare.
//!
//! The two are kept apart, since a worker can pass its probes and hang, or fail them and work.

use std::collections::VecDeque;
use std::time::Duration;

use foldhash::HashMap;

use super::breaker::Breaker;
use super::{ClientKey, Probes, RouteId};

const LONGEST_REST: Duration = Duration::from_secs(300);
/// For a worker that is too busy and doesn't say for how long. It doubles while that lasts.
const FIRST_BACK_OFF: Duration = Duration::from_millis(500);
const LONGEST_BACK_OFF: Duration = Duration::from_secs(10);
/// For this long, a reply proves a worker to be alive whatever its probes say.
const REPLY_PROOF: Duration = Duration::from_secs(30);
/// After this long, a worker is asked again for a route that it lacked.
const ROUTE_MISSING_FOR: Duration = Duration::from_secs(60);
const OPENING_AVOIDED_FOR: Duration = Duration::from_secs(30);
/// After this many failed transfers in a row, a prefill worker is tried only once in a while.
const MOST_FAILED_TRANSFERS: u32 = 3;
const BETWEEN_FAILED_TRANSFERS: Duration = Duration::from_secs(30);
const MAX_LIMITED_KEYS: usize = 1024;
const SOURCES_REMEMBERED: usize = 16;

/// Whether a worker is given requests and, if not, why.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum WorkerState {
    /// It takes requests.
    Serving,
    /// Its first probe has not ended.
    Starting,
    /// It has missed several probes.
    Down,
    /// It has had errors that its peers haven't, and a second opinion is awaited.
    Suspect,
    /// It is out for failing its requests.
    Ejected,
    /// After an ejection, it has one request to prove itself with.
    OnTrial,
    /// It has said that it is too busy, or decode workers can't pull its KV.
    Resting,
    /// A trainer has paused its engine.
    Paused,
    /// A trainer has put its engine to sleep.
    Asleep,
    /// An operator has drained it.
    Draining,
    /// Discovery no longer finds it.
    Leaving,
}

impl WorkerState {
    /// Such a worker isn't even a last resort.
    pub(crate) fn is_withdrawn(self) -> bool {
        matches!(self, Self::Draining | Self::Leaving)
    }

    /// Such a state comes and goes within seconds, and is no news to an operator.
    pub(crate) fn is_brief(self) -> bool {
        matches!(self, Self::Suspect | Self::OnTrial | Self::Resting)
    }
}

/// An engine that has been told to stop for a while, as RL trainers do.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Pause {
    pub is_sleep: bool,
    pub lost_cache: bool,
}

#[derive(Debug, Default)]
pub(super) struct Health {
    pub draining: bool,
    pub leaving: bool,
    /// `None` until the first probe.
    up: Option<bool>,
    /// Probes in a row that have disagreed with `up`.
    contrary_probes: u32,
    /// It counts as up while its first probe is under way.
    pub is_presumed_up: bool,
    /// `None` while a probe is under way.
    pub next_probe: Option<Duration>,
    /// Something has happened that a probe may explain, so the next comes at once.
    pub wants_probe: bool,
    pub last_passed_probe: Duration,
    /// When it last missed a probe, or turned out to have restarted.
    pub last_seen_dead: Option<Duration>,
    /// Why it last missed a probe, until it passes one.
    trouble: Option<String>,
    pub breaker: Breaker,
    /// The last error that counted against it.
    pub last_failure: Option<String>,
    /// The sessions or applications whose errors have lately counted with no second opinion.
    error_sources: VecDeque<u64>,
    /// It has kept failing requests that open like this, which go elsewhere until then.
    failing_opening: Option<(u64, Duration)>,
    pause: Option<Pause>,
    pub last_seen_paused: Option<Duration>,
    last_abort: Duration,
    resting_until: Duration,
    /// It rests because its queue was full, so the end of any request ends the rest.
    is_full: bool,
    back_off: Duration,
    failed_transfers: u32,
    /// Until when it refuses each of these.
    limited_keys: HashMap<ClientKey, Duration>,
    missing_routes: Vec<(RouteId, Duration)>,
    last_success: Option<Duration>,
    /// When a request last had its first token or its last.
    last_output: Option<Duration>,
    /// When the latest request that has had either was sent.
    pub last_accepted: Option<Duration>,
    /// When its engine's count of generated tokens was last found to have risen.
    pub last_seen_generating: Option<Duration>,
    /// Since its last output: the time for which some client waited on it and then left, and when
    /// the last of them left.
    waited_in_vain: Duration,
    last_abandoned: Duration,
}

impl Health {
    /// Notes a probe, which failed if it met trouble. Returns true if the worker is back from an
    /// absence, and so has probably restarted.
    pub fn probed(&mut self, now: Duration, trouble: Option<String>, probes: &Probes) -> bool {
        let passed = trouble.is_none() || probes.interval.is_none();
        self.trouble = trouble;
        if passed {
            self.last_passed_probe = now;
        } else {
            self.last_seen_dead = Some(now);
        }
        let was = self.up;
        self.contrary_probes = if was == Some(passed) { 0 } else { self.contrary_probes + 1 };
        let needed = if passed { probes.up_after } else { probes.down_after };
        if was.is_none() || self.contrary_probes >= needed {
            self.up = Some(passed);
            self.contrary_probes = 0;
        }
        was == Some(false) && self.up == Some(true) && !self.replied_lately(now)
    }

    pub fn unreachable(&mut self, now: Duration, trouble: String, probes: &Probes) {
        self.last_success = None;
        self.probed(now, Some(trouble), probes);
    }

    /// Forgets what was true only of the process that ran there before.
    pub fn restarted(&mut self, now: Duration) {
        self.last_seen_dead = Some(now);
        self.missing_routes.clear();
    }

    pub fn succeeded(&mut self, now: Duration, dispatched: Duration) {
        self.last_accepted = self.last_accepted.max(Some(dispatched));
        self.last_success = Some(now);
        self.last_output = Some(now);
        self.waited_in_vain = Duration::ZERO;
        self.back_off = Duration::ZERO;
        self.failing_opening = None;
        self.breaker.succeeded(now);
        if std::mem::take(&mut self.is_full) {
            self.resting_until = Duration::ZERO;
        }
    }

    /// Notes a first token, which shows that the engine is turning.
    pub fn produced(&mut self, now: Duration, dispatched: Duration) {
        self.last_accepted = self.last_accepted.max(Some(dispatched));
        self.last_output = Some(now);
        self.waited_in_vain = Duration::ZERO;
        self.breaker.began_to_stream(now, dispatched);
    }

    /// One pause aborts all that is in flight, and counts once.
    pub fn is_new_abort(&mut self, dispatched: Duration, aborted: Duration) -> bool {
        let is_new = dispatched >= self.last_abort;
        self.last_abort = self.last_abort.max(aborted);
        is_new
    }

    /// Requests come back to the worker that has their prefix, so however often those of one source
    /// fail there, that is one piece of news. A request may have several, and all must be new.
    pub fn are_new_sources(&mut self, sources: &[u64]) -> bool {
        let is_new = !sources.iter().any(|source| self.error_sources.contains(source));
        if is_new {
            sources.iter().for_each(|&source| self.error_sources.push_front(source));
            self.error_sources.truncate(SOURCES_REMEMBERED);
        }
        is_new
    }

    /// Has requests that open like this tried elsewhere for a while, for a second opinion.
    pub fn keeps_failing(&mut self, now: Duration, opening: u64) {
        self.failing_opening = Some((opening, now + OPENING_AVOIDED_FOR));
    }

    pub fn is_failing(&self, now: Duration, opening: impl FnOnce() -> u64) -> bool {
        self.failing_opening.is_some_and(|(failing, until)| now < until && failing == opening())
    }

    /// Notes what a probe has shown. Returns true if the cache has been lost since the last.
    pub fn note_pause(&mut self, now: Duration, pause: Option<Pause>) -> bool {
        let before = std::mem::replace(&mut self.pause, pause);
        if pause.or(before).is_some() {
            self.said_paused(now);
            self.waited_in_vain = Duration::ZERO;
            self.resting_until = Duration::ZERO;
        }
        let lost_cache = |pause: Option<Pause>| pause.is_some_and(|pause| pause.lost_cache);
        lost_cache(pause) && !lost_cache(before)
    }

    /// Notes a reply that said so, from a worker whose probes may not show it.
    pub fn said_paused(&mut self, now: Duration) {
        self.last_seen_paused = Some(now);
        self.breaker.pardon();
    }

    pub fn is_paused(&self) -> bool {
        self.pause.is_some()
    }

    pub fn has_paused_since(&self, time: Duration) -> bool {
        self.is_paused() || self.last_seen_paused > Some(time)
    }

    /// Notes that a client left with nothing, and returns how long such clients have waited in all.
    /// Where they give up before our timeout, a hung worker would otherwise look idle for ever.
    pub fn abandoned(&mut self, now: Duration, dispatched: Duration) -> Duration {
        self.waited_in_vain += now.saturating_sub(dispatched.max(self.last_abandoned));
        self.last_abandoned = now;
        self.waited_in_vain
    }

    /// Leaves the worker alone for as long as it asked or, if it didn't say, for longer each time.
    pub fn rest(&mut self, now: Duration, wanted: Option<Duration>, is_full: bool) {
        if now >= self.resting_until {
            self.is_full = is_full;
            if wanted.is_none() {
                self.back_off = (2 * self.back_off).clamp(FIRST_BACK_OFF, LONGEST_BACK_OFF);
            }
        }
        let rest = wanted.unwrap_or(self.back_off).min(LONGEST_REST);
        self.resting_until = self.resting_until.max(now + rest);
    }

    pub fn transferred(&mut self) {
        self.failed_transfers = 0;
    }

    /// Notes that a decode worker couldn't pull what this one had computed.
    pub fn transfer_failed(&mut self, now: Duration) {
        self.failed_transfers = self.failed_transfers.saturating_add(1);
        if self.failed_transfers >= MOST_FAILED_TRANSFERS {
            self.rest(now, Some(BETWEEN_FAILED_TRANSFERS), false);
        }
    }

    /// As [`rest`](Self::rest), for the requests of one key alone.
    pub fn limit_key(&mut self, now: Duration, key: ClientKey, wanted: Option<Duration>) {
        self.limited_keys.retain(|_, until| now < *until);
        if self.limited_keys.len() < MAX_LIMITED_KEYS {
            self.limited_keys
                .insert(key, now + wanted.unwrap_or(LONGEST_BACK_OFF).min(LONGEST_REST));
        }
    }

    pub fn is_limiting(&self, now: Duration, key: ClientKey) -> bool {
        self.limited_keys.get(&key).is_some_and(|&until| now < until)
    }

    /// Whether it may have to be avoided for some opening, key or route.
    pub fn has_caveats(&self) -> bool {
        self.failing_opening.is_some()
            || !self.limited_keys.is_empty()
            || !self.missing_routes.is_empty()
    }

    /// The router's own routes bound the list.
    pub fn note_route(&mut self, now: Duration, route: RouteId, is_missing: bool) {
        self.missing_routes.retain(|&(other, until)| other != route && now < until);
        self.missing_routes.extend(is_missing.then(|| (route, now + ROUTE_MISSING_FOR)));
    }

    pub fn lacks_route(&self, now: Duration, route: RouteId) -> bool {
        self.missing_routes.iter().any(|&(other, until)| other == route && now < until)
    }

    pub fn last_sign_of_life(&self) -> Option<Duration> {
        self.last_output.max(self.last_seen_generating)
    }

    pub fn replied_lately(&self, now: Duration) -> bool {
        self.last_success.is_some_and(|at| now.saturating_sub(at) < REPLY_PROOF)
    }

    pub fn is_up(&self) -> bool {
        self.up.unwrap_or(self.is_presumed_up)
    }

    /// Its state, and when that lapses unless something happens first.
    pub fn state(&self, now: Duration) -> (WorkerState, Duration) {
        let lasting = match (self.up, self.pause) {
            _ if self.leaving => WorkerState::Leaving,
            _ if self.draining => WorkerState::Draining,
            (None, _) if !self.is_presumed_up => WorkerState::Starting,
            (Some(false), _) => WorkerState::Down,
            (_, Some(Pause { is_sleep: true, .. })) => WorkerState::Asleep,
            (_, Some(_)) => WorkerState::Paused,
            _ => {
                let resting = (WorkerState::Resting, self.resting_until);
                let mut timed = self.breaker.objections().into_iter().chain([resting]);
                let objection = timed.find(|&(_, until)| now < until);
                return objection.unwrap_or((WorkerState::Serving, Duration::MAX));
            }
        };
        (lasting, Duration::MAX)
    }

    /// Why it gets no requests, where its state alone doesn't say.
    pub fn explanation(&self, state: WorkerState) -> Option<String> {
        if !matches!(state, WorkerState::Ejected | WorkerState::OnTrial) {
            return self.trouble.clone();
        }
        let last = self.last_failure.as_ref().map(|last| format!("; the last: {last}"));
        Some(self.breaker.record() + &last.unwrap_or_default())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(seconds: u64) -> Duration {
        Duration::from_secs(seconds)
    }

    fn up() -> Health {
        let mut health = Health::default();
        health.probed(at(0), None, &Probes::DEFAULT);
        health
    }

    #[test]
    fn only_a_run_of_probes_changes_anything() {
        let mut health = up();
        let words = [false, true, false, false, false, true, false, true, true].map(|passed| {
            let returned = health.probed(at(1), (!passed).then(String::new), &Probes::DEFAULT);
            if returned { "returned".to_owned() } else { health.state(at(1)).0.to_string() }
        });
        assert_eq!(words.join(" "), "serving serving serving serving down down down down returned");
    }

    #[test]
    fn waits_in_vain_add_up_without_their_overlaps_or_gaps_until_a_token_comes() {
        let mut health = up();
        let waits =
            [(0, 5), (2, 6), (100, 101)].map(|(from, to)| health.abandoned(at(to), at(from)));
        assert_eq!(waits, [at(5), at(6), at(7)]);
        health.produced(at(101), at(100));
        assert_eq!(health.abandoned(at(103), at(102)), at(1));
    }
}
