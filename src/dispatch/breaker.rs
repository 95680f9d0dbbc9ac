//! Takes a worker out for failing its requests, and lets it back in one request at a time.

use std::cmp::Reverse;
use std::time::Duration;

use super::{Failover, WorkerState};

const LONGEST_EJECTION: Duration = Duration::from_secs(300);
/// Shares of errors and failures are taken over this many attempts.
const WINDOW: u32 = 20;
/// An outlier's share is over this many times that of the better half of its peers.
const OUTLIER_FACTOR: u32 = 3;
const ERRORS_OF_AN_OUTLIER: u32 = 3;
const FAILURES_OF_AN_OUTLIER: u32 = 4;
/// A worker that fails at once looks idle, and would draw every request until it is proved wrong.
const WAIT_FOR_SECOND_OPINION: Duration = Duration::from_secs(1);
/// With no other worker in use, it takes the next requests to get one, however far apart they come.
const WAIT_FOR_FIRST_OPINION: Duration = Duration::from_secs(30);
/// A trial that has streamed for this long lets the next one in.
const TRIAL_STREAMING: Duration = Duration::from_secs(5);

/// Which of the last attempts went wrong, as bits with the newest lowest.
#[derive(Debug, Clone, Copy, Default)]
struct Window {
    bits: u32,
    attempts: u32,
}

impl Window {
    fn push(&mut self, went_wrong: bool) {
        self.bits = (self.bits << 1 | u32::from(went_wrong)) & ((1 << WINDOW) - 1);
        self.attempts = WINDOW.min(self.attempts + 1);
    }

    fn share(self) -> Share {
        Share { wrong: self.bits.count_ones(), attempts: self.attempts }
    }
}

#[derive(Debug, Clone, Copy, Default)]
struct Share {
    wrong: u32,
    attempts: u32,
}

impl Share {
    fn add(&mut self, more: Self) {
        self.wrong += more.wrong;
        self.attempts += more.attempts;
    }

    fn is_far_above(self, others: Self) -> bool {
        others.wrong == 0
            || self.wrong * others.attempts > OUTLIER_FACTOR * others.wrong * self.attempts
    }
}

/// How the last attempts of a worker's peers have gone.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Peers {
    workers: usize,
    /// Of the better half alone, or two bad workers would shield each other.
    errors: Share,
    failures: Share,
    /// Of them all, since clients' errors gather on whichever workers those clients are sent to.
    errors_of_all: Share,
    have_been_tried: bool,
    pub have_succeeded: bool,
}

impl<'a> FromIterator<&'a Breaker> for Peers {
    fn from_iter<I: IntoIterator<Item = &'a Breaker>>(breakers: I) -> Self {
        let mut all = Vec::from_iter(breakers);
        all.sort_by_key(|peer| (peer.errors.share().wrong, Reverse(peer.errors.attempts)));
        let mut peers = Self {
            workers: all.len(),
            have_been_tried: all.iter().any(|peer| peer.errors.attempts > 0),
            have_succeeded: all.iter().any(|peer| peer.errors.attempts > peer.errors.share().wrong),
            ..Self::default()
        };
        all.iter().for_each(|peer| peers.errors_of_all.add(peer.errors.share()));
        for peer in &all[..all.len().div_ceil(2)] {
            peers.errors.add(peer.errors.share());
            peers.failures.add(peer.failures.share());
        }
        peers
    }
}

/// An *error* is any attempt that went wrong. A *failure* is one that was the worker's own doing.
#[derive(Debug, Default)]
pub(super) struct Breaker {
    errors: Window,
    failures: Window,
    failures_in_a_row: u32,
    is_outlier: bool,
    suspect_until: Duration,
    ejected_until: Duration,
    /// Since its record was last good. Each doubles the next.
    ejections_in_a_row: u32,
    pub ejections: u64,
    is_on_probation: bool,
    /// When its one request on probation was sent, and until when that keeps others away.
    trial: Option<(Duration, Duration)>,
}

impl Breaker {
    pub fn succeeded(&mut self, now: Duration) {
        self.errors.push(false);
        self.failures.push(false);
        (self.failures_in_a_row, self.suspect_until) = (0, Duration::ZERO);
        if now >= self.ejected_until {
            self.is_on_probation = false;
            if self.failures.share().wrong < FAILURES_OF_AN_OUTLIER {
                self.ejections_in_a_row = 0;
            }
        }
    }

    /// Notes an error, whoever is to blame for it.
    pub fn erred(&mut self, now: Duration, peers: Peers, may_be_clients: bool, may_suspect: bool) {
        self.errors.push(true);
        let own = self.errors.share();
        self.is_outlier = own.wrong >= ERRORS_OF_AN_OUTLIER
            && peers.workers > 0
            && own.is_far_above(if may_be_clients { peers.errors_of_all } else { peers.errors });
        if may_suspect
            && self.is_outlier
            && self.errors.bits.trailing_ones() >= ERRORS_OF_AN_OUTLIER
        {
            self.suspect_until = now + WAIT_FOR_SECOND_OPINION;
        }
    }

    /// Whether, at its last error, it had far more of them than its peers.
    pub fn is_outlier(&self) -> bool {
        self.is_outlier
    }

    /// Whether it is an outlier whose errors are so many that they need no second opinion. If they
    /// may be clients' errors, that takes a long run of them.
    pub fn keeps_erring(&self, may_be_clients: bool) -> bool {
        let run = self.errors.bits.trailing_ones();
        let are_many =
            run >= ERRORS_OF_AN_OUTLIER || self.errors.share().wrong >= FAILURES_OF_AN_OUTLIER;
        self.is_outlier && if may_be_clients { run >= WINDOW / 2 } else { are_many }
    }

    /// Keeps requests away for long enough to try peers, if those have had none.
    pub fn defer_to_untried(&mut self, now: Duration, peers: Peers) {
        if !peers.have_been_tried && now < self.suspect_until {
            self.suspect_until = now + WAIT_FOR_FIRST_OPINION;
        }
    }

    /// Notes that no other worker did better with a request.
    pub fn excused(&mut self) {
        self.suspect_until = Duration::ZERO;
    }

    pub fn failed(&mut self, now: Duration, failover: &Failover, peers: Peers, may_eject: bool) {
        self.failures.push(true);
        self.failures_in_a_row = self.failures_in_a_row.saturating_add(1);
        let own = self.failures.share();
        let is_outlier = own.wrong >= FAILURES_OF_AN_OUTLIER
            && peers.have_succeeded
            && own.is_far_above(peers.failures);
        let is_due = |limit| is_outlier || self.is_on_probation || self.failures_in_a_row >= limit;
        if may_eject && !self.is_ejected(now) && failover.eject_after.is_some_and(is_due) {
            let doubled = failover.ejection.saturating_mul(1 << self.ejections_in_a_row.min(16));
            self.ejected_until = now + doubled.min(LONGEST_EJECTION.max(failover.ejection));
            self.ejections_in_a_row += 1;
            self.ejections += 1;
            self.is_on_probation = true;
        }
    }

    /// Forgets its record, which something else has turned out to explain.
    pub fn pardon(&mut self) {
        *self = Self { ejections: self.ejections, ..Self::default() };
    }

    pub fn dispatched(&mut self, at: Duration) {
        if self.is_on_probation && at >= self.ejected_until {
            self.trial = Some((at, Duration::MAX));
        }
    }

    pub fn began_to_stream(&mut self, now: Duration, dispatched: Duration) {
        if let Some((_, until)) = self.trial.as_mut().filter(|(sent, _)| *sent == dispatched) {
            *until = now + TRIAL_STREAMING;
        }
    }

    pub fn ended(&mut self, dispatched: Duration) {
        self.trial.take_if(|(sent, _)| *sent == dispatched);
    }

    /// Whether it is kept from requests for its errors.
    pub fn is_out(&self, now: Duration) -> bool {
        self.is_ejected(now) || now < self.suspect_until
    }

    fn is_ejected(&self, now: Duration) -> bool {
        now < self.ejected_until
    }

    /// The states that keep requests away, each with when it lapses, the gravest first.
    pub fn objections(&self) -> [(WorkerState, Duration); 3] {
        let trial = self.trial.filter(|_| self.is_on_probation);
        [
            (WorkerState::Ejected, self.ejected_until),
            (WorkerState::OnTrial, trial.map_or(Duration::ZERO, |(_, until)| until)),
            (WorkerState::Suspect, self.suspect_until),
        ]
    }

    /// For an operator.
    pub fn record(&self) -> String {
        let Share { wrong, attempts } = self.failures.share();
        format!("{wrong} of its last {attempts} requests failed")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(seconds: u64) -> Duration {
        Duration::from_secs(seconds)
    }

    #[test]
    fn a_worker_that_fails_again_is_out_for_twice_as_long_until_it_succeeds() {
        let mut breaker = Breaker::default();
        let fail = |breaker: &mut Breaker, now| {
            breaker.failed(at(now), &Failover::DEFAULT, Peers::default(), true)
        };
        let is_out = |breaker: &Breaker, now| breaker.is_ejected(at(now));
        (0..5).for_each(|_| fail(&mut breaker, 0));
        assert_eq!([is_out(&breaker, 9), is_out(&breaker, 10)], [true, false]);
        fail(&mut breaker, 10);
        assert_eq!([is_out(&breaker, 29), is_out(&breaker, 30)], [true, false]);
        breaker.succeeded(at(30));
        fail(&mut breaker, 31);
        assert_eq!((is_out(&breaker, 31), breaker.ejections), (false, 2));
    }
}
