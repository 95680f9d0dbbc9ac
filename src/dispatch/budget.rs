//! The retries that all requests share: a fifth of the last 10 s of requests, and 10 per second.

use std::time::Duration;

const SECONDS: u64 = 10;
const REQUESTS_PER_RETRY: i64 = 5;
const RETRIES_PER_SECOND: i64 = 10;

/// A ring of seconds, each with its number and its balance in requests.
#[derive(Debug, Default)]
pub(super) struct RetryBudget([(u64, i64); SECONDS as usize]);

impl RetryBudget {
    pub fn note_request(&mut self, now: Duration) {
        self.add(now, 1);
    }

    /// Takes one retry, if there is one left.
    pub fn take(&mut self, now: Duration) -> bool {
        let recent = self.0.iter().filter(|(second, _)| second + SECONDS > now.as_secs());
        let reserve = SECONDS as i64 * RETRIES_PER_SECOND * REQUESTS_PER_RETRY;
        let has_one = reserve + recent.map(|(_, sum)| sum).sum::<i64>() >= REQUESTS_PER_RETRY;
        if has_one {
            self.add(now, -REQUESTS_PER_RETRY);
        }
        has_one
    }

    fn add(&mut self, now: Duration, requests: i64) {
        let entry = &mut self.0[(now.as_secs() % SECONDS) as usize];
        let before = if entry.0 == now.as_secs() { entry.1 } else { 0 };
        *entry = (now.as_secs(), before + requests);
    }
}
