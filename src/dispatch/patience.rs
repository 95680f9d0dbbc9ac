//! The timeouts of clients, learned from the held requests that they give up on.
//!
//! A person gives up at any age, and a cancelled job takes all its requests at one instant. Only a
//! timeout ends requests at one age and at different times.

use std::collections::VecDeque;
use std::time::Duration;

use hashlink::LruCache;

use super::{Arrival, ClientKey};
use crate::routing::TenantId;

/// This many departures at one age show a timeout.
const EVIDENCE: usize = 3;
/// Ages are the same if they differ by at most this share.
const TOLERANCE: f64 = 0.02;
/// A client that leaves sooner was not waiting for a reply.
const SHORTEST_TIMEOUT: Duration = Duration::from_secs(1);
/// A hold may take this share of a timeout, which leaves the rest for the engine.
const SHARE_FOR_A_HOLD: f64 = 0.6;
/// A timeout that hasn't shown for this long may have been raised.
const REMEMBERED_FOR: Duration = Duration::from_secs(6 * 3600);
const DEPARTURES_KEPT: usize = 12;
const MAX_CLIENTS: usize = 4096;

#[derive(Debug, Clone, Copy)]
struct Departure {
    at: Duration,
    age: Duration,
}

#[derive(Debug, Default)]
struct Client {
    departures: VecDeque<Departure>,
    /// The latest departure that showed its shortest timeout.
    timeout: Option<Departure>,
}

/// Kept by tenant and key, so that one client can't shorten the holds of others.
#[derive(Debug)]
pub(super) struct Patience(LruCache<(TenantId, Option<ClientKey>), Client>);

impl Default for Patience {
    fn default() -> Self {
        Self(LruCache::new(MAX_CLIENTS))
    }
}

impl Client {
    fn timeout(&self, now: Duration) -> Option<Duration> {
        self.timeout.filter(|shown| now < shown.at + REMEMBERED_FOR).map(|shown| shown.age)
    }
}

impl Patience {
    /// Notes that a request which had waited was abandoned at this age, with no token sent.
    pub fn note_departure(&mut self, now: Duration, arrival: &Arrival, age: Duration) {
        if age < SHORTEST_TIMEOUT {
            return;
        }
        let key = (arrival.class.tenant, arrival.key);
        let mut client = self.0.remove(&key).unwrap_or_default();
        let tolerance = age.mul_f64(TOLERANCE);
        let alike = || client.departures.iter().filter(|one| one.age.abs_diff(age) <= tolerance);
        if alike().all(|one| one.at + tolerance < now) {
            let is_shorter = client.timeout(now).is_none_or(|known| age <= known + tolerance);
            if alike().count() + 1 >= EVIDENCE && is_shorter {
                client.timeout = Some(Departure { at: now, age });
            }
            client.departures.truncate(DEPARTURES_KEPT - 1);
            client.departures.push_front(Departure { at: now, age });
        }
        self.0.insert(key, client);
    }

    /// The longest that a policy should hold this client's requests.
    pub fn longest_hold(&self, now: Duration, arrival: &Arrival) -> Duration {
        let client = self.0.peek(&(arrival.class.tenant, arrival.key));
        let timeout = client.and_then(|client| client.timeout(now));
        timeout.map_or(Duration::MAX, |timeout| timeout.mul_f64(SHARE_FOR_A_HOLD))
    }
}
