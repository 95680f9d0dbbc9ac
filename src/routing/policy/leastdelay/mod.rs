//! Sends a request where it adds the least delay, to itself and to others, and spaces long
//! prefills out so that a worker's sessions can run between them.
//!
//! An engine runs prefills one after another, and a decode beside one barely moves. So a long
//! prefill costs its own time again for everyone who is on that worker or comes back meanwhile.
//! `docs/leastdelay.md` has the rule and what each term is worth.

mod delay;
mod residents;
mod returns;

use std::time::Duration;

use foldhash::HashMap;
use serde::Deserialize;
use smallvec::SmallVec;

use self::delay::{Delay, Outlook, Yardstick};
use self::residents::{Residents, State};
use self::returns::Returns;
use crate::routing::{
    Booking, Candidate, Choice, Milestone, Outcome, Policy, Scene, Score, SessionId, WorkerId,
};

/// A prefill is long if it takes this share of a typical reply's decoding, and at least this time.
const LONG_SHARE: f64 = 0.7;
const LEAST_LONG_SECONDS: f64 = 0.25;
/// A long prefill is sent when the worker has this much prefill left, so that it never runs dry.
const SLACK_SECONDS: f64 = 0.2;
/// Between long prefills a worker gets a pause: these shares of the harm that the next would do to
/// running requests and to resting sessions, up to this many times its own length.
const PAUSE_FOR_RUNNING: f64 = 0.8;
const PAUSE_FOR_RESTING: f64 = 0.4;
const LONGEST_PAUSE: f64 = 4.0;
/// The queue that is let form on a worker, to see whether its prefills wait for one another.
const TEST_QUEUE: u32 = 6;
/// Requests held for each worker at which that is worth doing, and at which it can't wait.
const HELD_FOR_A_TEST: f64 = 0.5;
const HELD_FOR_AN_URGENT_TEST: f64 = 8.0;
/// Held requests go shortest first: each second of prefill ranks as arriving this much later.
const SECONDS_LATER: f64 = 8.0;
/// In a larger fleet, only this many of the most promising workers are weighed in full.
const SHORTLIST: usize = 64;

/// The mean output starts as if from one reply of this length, and follows the latest 500.
const FIRST_GUESS_OUTPUT: (f64, f64) = (200.0, 1.0);
const OUTPUT_MEMORY: f64 = 500.0;

/// It has none.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Settings {}

#[derive(Debug, Clone, Deserialize)]
#[serde(from = "Settings")]
pub(super) struct LeastDelay {
    returns: Returns,
    workers: HashMap<WorkerId, Residents>,
    /// Stands in for a worker that has had no request.
    nobody: Residents,
    mean_output: f64,
    replies: f64,
}

impl From<Settings> for LeastDelay {
    fn from(_: Settings) -> Self {
        let (mean_output, replies) = FIRST_GUESS_OUTPUT;
        Self {
            returns: Returns::default(),
            workers: HashMap::default(),
            nobody: Residents::default(),
            mean_output,
            replies,
        }
    }
}

fn duration(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds.clamp(0.0, 1e9)).unwrap_or_default()
}

impl LeastDelay {
    fn outlook(&self, candidate: &Candidate<'_>) -> Outlook<'_> {
        let residents = self.workers.get(&candidate.worker.id()).unwrap_or(&self.nobody);
        Outlook { residents, returns: &self.returns }
    }

    /// The harm to sessions is dear to work out and only adds, so workers are weighed in order of
    /// their direct delay, until that alone rules the rest out.
    fn best<'a, 'b>(&self, scene: &'a Scene<'b>) -> (&'a Candidate<'b>, Delay<'b>) {
        let yardstick = Yardstick::new(scene, self.mean_output);
        let direct = |candidate| {
            let delay = Delay::direct(scene, candidate, yardstick);
            // Drawing among equals keeps a large fleet's shortlist from always being the same.
            (delay.total(), scene.random(candidate), candidate, delay)
        };
        let mut promising: SmallVec<[_; 8]> = scene.candidates().iter().map(direct).collect();
        let order = |a: &(f64, f64, _, _), b: &(f64, f64, _, _)| {
            a.0.total_cmp(&b.0).then(a.1.total_cmp(&b.1))
        };
        if promising.len() > SHORTLIST {
            promising.select_nth_unstable_by(SHORTLIST, order);
            promising.truncate(SHORTLIST);
        }
        promising.sort_unstable_by(order);
        let weigh = |&(_, _, candidate, direct): &(f64, f64, &'a Candidate<'b>, Delay<'b>)| {
            (candidate, direct.with_harm_to_sessions(scene, candidate, self.outlook(candidate)))
        };
        let mut best = weigh(&promising[0]);
        for next in &promising[1..] {
            if next.0 >= best.1.total() {
                break;
            }
            best = Some(weigh(next))
                .filter(|(_, delay)| delay.total() < best.1.total())
                .unwrap_or(best);
        }
        best
    }

    fn is_long(&self, compute_seconds: f64, step_seconds: f64) -> bool {
        compute_seconds > (LONG_SHARE * self.mean_output * step_seconds).max(LEAST_LONG_SECONDS)
    }

    /// How much longer a long prefill should wait for this worker.
    fn seconds_to_hold(
        &self,
        scene: &Scene<'_>,
        candidate: &Candidate<'_>,
        delay: Delay<'_>,
    ) -> f64 {
        // Time taken for prefill may be time that requests can share, and then holding only starves
        // the worker. Holding would also hide that, so a backlog is now and then put to the test.
        let queueing = candidate.worker.queueing();
        let held_each = scene.held() as f64 / scene.candidates().len() as f64;
        let is_a_test = held_each >= HELD_FOR_A_TEST
            && queueing.wants_a_test(held_each >= HELD_FOR_AN_URGENT_TEST)
            && candidate.worker.prefilling() < TEST_QUEUE;
        if is_a_test || !queueing.is_serial() {
            return 0.0;
        }
        // A pause delays every held request, so it shrinks as they pile up.
        let pause = PAUSE_FOR_RUNNING * delay.stalled / (1.0 + held_each)
            + PAUSE_FOR_RESTING * (delay.blocked + delay.evicted);
        let since_last = self
            .outlook(candidate)
            .residents
            .long_prefill_ended
            .map(|ended| scene.now().saturating_sub(ended));
        let pause_left = since_last
            .map_or(0.0, |since| pause.min(LONGEST_PAUSE * delay.prefill) - since.as_secs_f64());
        pause_left.max(delay.queue - SLACK_SECONDS)
    }

    fn set_state_at_home(&mut self, session: SessionId, state: State) {
        if let Some(residents) =
            self.returns.home(session).and_then(|home| self.workers.get_mut(&home))
        {
            residents.set_state(session, state);
        }
    }
}

impl Policy for LeastDelay {
    fn score(&self, scene: &Scene<'_>, candidate: &Candidate<'_>) -> Score {
        let direct = Delay::direct(scene, candidate, Yardstick::new(scene, self.mean_output));
        Score::new(direct.with_harm_to_sessions(scene, candidate, self.outlook(candidate)).total())
    }

    fn choose(&self, scene: &Scene<'_>) -> Choice {
        let (best, delay) = self.best(scene);
        let step_seconds = delay.costs.step_seconds(1, scene.tokens().into());
        if !self.is_long(delay.prefill, step_seconds) {
            return Choice::send(best, "short_prefill");
        }
        let left = self.seconds_to_hold(scene, best, delay);
        if left <= 0.0 {
            return Choice::send(best, "long_prefill");
        }
        // Resting sessions grow less likely to return with no event to say so. Looking less often
        // at a request that has waited long keeps a large backlog cheap.
        let look_again = duration(left.min(1.0)).max(scene.waited() / 8);
        let arrived = scene.now().saturating_sub(scene.waited());
        Choice::Hold {
            until: scene.now() + look_again,
            rank: arrived + duration(SECONDS_LATER * delay.prefill),
        }
    }

    fn observe_hold(&mut self, now: Duration, session: SessionId) {
        self.returns.wake(now, session);
        self.set_state_at_home(session, State::Held { seen: now });
    }

    fn observe(&mut self, now: Duration, milestone: Milestone, booking: &Booking) {
        let (session, worker) = (booking.session(), booking.worker());
        match milestone {
            // With no prompt it is no turn of its session.
            _ if booking.tokens() == 0 => {}
            Milestone::Dispatched => {
                self.returns.wake(now, session);
                if self.returns.home(session) != Some(worker) {
                    self.set_state_at_home(session, State::Gone);
                    self.returns.settle(session, worker);
                }
                self.workers.entry(worker).or_default().begin(booking);
            }
            Milestone::FirstToken
                if self.is_long(booking.compute_seconds, booking.step_seconds) =>
            {
                self.workers.entry(worker).or_default().long_prefill_ended = Some(now);
            }
            Milestone::FirstToken => {}
            Milestone::Ended(outcome, usage) => {
                // Replies that are cut short end first, and would make every prefill look long.
                if let (Outcome::Completed, Some(tokens @ 1..)) = (outcome, usage.output_tokens) {
                    self.replies = (self.replies + 1.0).min(OUTPUT_MEMORY);
                    self.mean_output += (f64::from(tokens) - self.mean_output) / self.replies;
                }
                let state = State::Resting { since: now, kind: self.returns.rest(now, session) };
                let residents = self.workers.entry(worker).or_default();
                match booking.was_refused(outcome) {
                    true => residents.retract(booking, state),
                    false => residents.end(booking, state, usage.output_tokens.unwrap_or(0)),
                }
            }
        }
    }

    fn forget(&mut self, worker: WorkerId) {
        self.workers.remove(&worker);
    }
}
