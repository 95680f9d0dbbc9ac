//! Whether a worker should get requests, from probes and from how its requests fare.
//!
//! The two are kept apart, since a worker can pass its probes and hang, or fail them and work.

use std::time::Duration;

use super::breaker::Breaker;
use crate::proxy::settings::Probes;
use crate::routing::Standing;

const LONGEST_REST: Duration = Duration::from_secs(300);
/// For a worker that is too busy and doesn't say for how long. It doubles while that lasts.
const FIRST_BACK_OFF: Duration = Duration::from_millis(500);
const LONGEST_BACK_OFF: Duration = Duration::from_secs(10);
/// For this long, a reply proves a worker to be alive whatever its probes say.
const REPLY_PROOF: Duration = Duration::from_secs(30);

/// An engine that has been told to stop for a while, as RL trainers do.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Pause {
    pub is_sleep: bool,
    pub lost_cache: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Health {
    /// By an admin call.
    pub draining: bool,
    /// Discovery no longer finds it.
    pub leaving: bool,
    /// `None` until the first probe.
    up: Option<bool>,
    /// Probes in a row that have disagreed with `up`.
    contrary_probes: u32,
    /// It counts as up while its first probe is under way.
    pub is_presumed_up: bool,
    pub breaker: Breaker,
    pause: Option<Pause>,
    last_seen_paused: Option<Duration>,
    last_abort: Duration,
    resting_until: Duration,
    back_off: Duration,
    last_success: Option<Duration>,
    /// Since its last output: the time for which some client waited on it and then left, and when
    /// the last of them left.
    waited_in_vain: Duration,
    last_abandoned: Duration,
}

impl Health {
    /// Notes a probe. Returns true if the worker is back from an absence, so probably restarted.
    pub fn probed(&mut self, now: Duration, passed: bool, probes: &Probes) -> bool {
        let was = self.up;
        self.contrary_probes = if was == Some(passed) { 0 } else { self.contrary_probes + 1 };
        if was.is_none()
            || self.contrary_probes >= if passed { probes.up_after } else { probes.down_after }
        {
            (self.up, self.contrary_probes) = (Some(passed), 0);
        }
        was == Some(false) && self.up == Some(true) && !self.replied_lately(now)
    }

    pub fn unreachable(&mut self, now: Duration, probes: &Probes) {
        self.last_success = None;
        self.probed(now, false, probes);
    }

    pub fn succeeded(&mut self, now: Duration) {
        self.last_success = Some(now);
        (self.waited_in_vain, self.back_off) = (Duration::ZERO, Duration::ZERO);
        self.breaker.succeeded(now);
    }

    /// Notes a first token, which shows that the engine is turning.
    pub fn produced(&mut self, now: Duration, dispatched: Duration) {
        self.waited_in_vain = Duration::ZERO;
        self.breaker.began_to_stream(now, dispatched);
    }

    /// One pause aborts all that is in flight, and counts once.
    pub fn is_new_abort(&mut self, dispatched: Duration, aborted: Duration) -> bool {
        let is_new = dispatched >= self.last_abort;
        self.last_abort = self.last_abort.max(aborted);
        is_new
    }

    /// Notes what a probe has shown. Returns true if the cache has been lost since the last.
    pub fn note_pause(&mut self, now: Duration, pause: Option<Pause>) -> bool {
        let before = std::mem::replace(&mut self.pause, pause);
        if pause.or(before).is_some() {
            self.last_seen_paused = Some(now);
            self.breaker.pardon();
            (self.waited_in_vain, self.resting_until) = (Duration::ZERO, Duration::ZERO);
        }
        let lost_cache = |pause: Option<Pause>| pause.is_some_and(|pause| pause.lost_cache);
        lost_cache(pause) && !lost_cache(before)
    }

    /// Notes a reply that said so, from a worker whose probes may not show it.
    pub fn said_paused(&mut self, now: Duration) {
        self.last_seen_paused = Some(now);
        self.breaker.pardon();
    }

    pub fn last_seen_paused(&self) -> Option<Duration> {
        self.last_seen_paused
    }

    pub fn is_paused(&self) -> bool {
        self.pause.is_some()
    }

    pub fn is_asleep(&self) -> bool {
        self.pause.is_some_and(|pause| pause.is_sleep)
    }

    /// Notes that a client left with nothing, and returns how long such clients have waited in all.
    /// Where they give up before our timeout, a hung worker would otherwise look idle for ever.
    pub fn abandoned(&mut self, now: Duration, dispatched: Duration) -> Duration {
        self.waited_in_vain += now.saturating_sub(dispatched.max(self.last_abandoned));
        self.last_abandoned = now;
        self.waited_in_vain
    }

    /// Notes that the worker asked to be left alone for a while.
    pub fn rest(&mut self, now: Duration, wanted: Option<Duration>) {
        if wanted.is_none() && now >= self.resting_until {
            self.back_off = (2 * self.back_off).clamp(FIRST_BACK_OFF, LONGEST_BACK_OFF);
        }
        let rest = wanted.unwrap_or(self.back_off).min(LONGEST_REST);
        self.resting_until = self.resting_until.max(now + rest);
    }

    /// Such a worker isn't even a retry's last resort.
    pub fn wants_no_requests(&self, now: Duration) -> bool {
        now < self.resting_until || self.is_paused()
    }

    fn replied_lately(&self, now: Duration) -> bool {
        self.last_success.is_some_and(|at| now.saturating_sub(at) < REPLY_PROOF)
    }

    pub fn is_up(&self) -> bool {
        self.up.unwrap_or(self.is_presumed_up)
    }

    pub fn is_ready(&self, now: Duration) -> bool {
        !self.draining && !self.leaving && (self.is_up() || self.replied_lately(now))
    }

    pub fn is_serving(&self, now: Duration) -> bool {
        self.standing(now).0 == Standing::Serving
    }

    /// The standing, and the word for it that an operator sees.
    pub fn standing(&self, now: Duration) -> (Standing, &'static str) {
        match self.up {
            _ if self.leaving => (Standing::Draining, "leaving"),
            _ if self.draining => (Standing::Draining, "draining"),
            None if !self.is_presumed_up => (Standing::Suspect, "starting"),
            Some(false) => (Standing::Suspect, "down"),
            _ if self.is_asleep() => (Standing::Suspect, "asleep"),
            _ if self.is_paused() => (Standing::Suspect, "paused"),
            _ if let Some(word) = self.breaker.objection(now) => (Standing::Suspect, word),
            _ if now < self.resting_until => (Standing::Suspect, "resting"),
            _ => (Standing::Serving, "serving"),
        }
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
        health.probed(at(0), true, &Probes::DEFAULT);
        health
    }

    #[test]
    fn only_a_run_of_probes_changes_anything() {
        let mut health = up();
        let words = [false, true, false, false, false, true, false, true, true].map(|passed| {
            let returned = health.probed(at(1), passed, &Probes::DEFAULT);
            if returned { "returned" } else { health.standing(at(1)).1 }
        });
        assert_eq!(
            words,
            [
                "serving", "serving", "serving", "serving", "down", "down", "down", "down",
                "returned"
            ]
        );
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
