//! Whether a worker should get requests, from probes and from how its requests fare.
//!
//! The two are kept apart, since a worker can pass its probes and hang, or fail them and work.

use std::time::Duration;

use crate::proxy::settings::{Failover, Probes};
use crate::routing::Standing;

const LONGEST_EJECTION: Duration = Duration::from_secs(300);
const LONGEST_REST: Duration = Duration::from_secs(300);
/// For this long, a reply proves a worker to be alive whatever its probes say.
const REPLY_PROOF: Duration = Duration::from_secs(30);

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
    failures_in_a_row: u32,
    ejections: u32,
    ejected_until: Duration,
    resting_until: Duration,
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
        self.failures_in_a_row = 0;
        self.produced();
        if now >= self.ejected_until {
            self.ejections = 0;
        }
    }

    /// Notes a first token, which shows that the engine is turning.
    pub fn produced(&mut self) {
        self.waited_in_vain = Duration::ZERO;
    }

    /// Notes that a client left with nothing, and returns how long such clients have waited in all.
    /// Where they give up before our timeout, a hung worker would otherwise look idle for ever.
    pub fn abandoned(&mut self, now: Duration, dispatched: Duration) -> Duration {
        self.waited_in_vain += now.saturating_sub(dispatched.max(self.last_abandoned));
        self.last_abandoned = now;
        self.waited_in_vain
    }

    /// Notes a failure that was the worker's own. Once back, it has one chance, and then is out
    /// for twice as long.
    pub fn failed(&mut self, now: Duration, failover: &Failover) {
        self.failures_in_a_row = self.failures_in_a_row.saturating_add(1);
        if now >= self.ejected_until
            && failover.eject_after.is_some_and(|limit| self.failures_in_a_row >= limit)
        {
            let doubled = failover.ejection.saturating_mul(1 << self.ejections.min(16));
            self.ejected_until = now + doubled.min(LONGEST_EJECTION.max(failover.ejection));
            self.ejections += 1;
        }
    }

    /// Notes that the worker asked to be left alone for a while.
    pub fn rest(&mut self, now: Duration, wanted: Duration) {
        self.resting_until = now + wanted.min(LONGEST_REST);
    }

    pub fn is_resting(&self, now: Duration) -> bool {
        now < self.resting_until
    }

    fn replied_lately(&self, now: Duration) -> bool {
        self.last_success.is_some_and(|at| now.saturating_sub(at) < REPLY_PROOF)
    }

    pub fn is_up(&self) -> bool {
        self.up == Some(true)
    }

    pub fn is_ready(&self, now: Duration) -> bool {
        !self.draining && !self.leaving && (self.is_up() || self.replied_lately(now))
    }

    /// The standing, and the word for it that an operator sees.
    pub fn standing(&self, now: Duration) -> (Standing, &'static str) {
        match self.up {
            _ if self.leaving => (Standing::Draining, "leaving"),
            _ if self.draining => (Standing::Draining, "draining"),
            None => (Standing::Suspect, "starting"),
            Some(false) => (Standing::Suspect, "down"),
            _ if now < self.ejected_until => (Standing::Suspect, "ejected"),
            _ if self.is_resting(now) => (Standing::Suspect, "resting"),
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
        health.produced();
        assert_eq!(health.abandoned(at(103), at(102)), at(1));
    }

    #[test]
    fn a_worker_that_fails_again_is_out_for_twice_as_long_until_it_succeeds() {
        let mut health = up();
        let word = |health: &Health, seconds| health.standing(at(seconds)).1;
        (0..5).for_each(|_| health.failed(at(0), &Failover::DEFAULT));
        assert_eq!([word(&health, 9), word(&health, 10)], ["ejected", "serving"]);
        health.failed(at(10), &Failover::DEFAULT);
        assert_eq!([word(&health, 29), word(&health, 30)], ["ejected", "serving"]);
        health.succeeded(at(30));
        health.failed(at(31), &Failover::DEFAULT);
        assert_eq!(word(&health, 31), "serving");
    }
}
