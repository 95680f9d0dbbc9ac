//! Whose request it is and how urgent, and how much service each tenant has had.

use std::cmp::Ordering;
use std::time::Duration;

use hashlink::LruCache;
use serde::{Deserialize, Serialize};

use super::PoolId;
use crate::prefix::hash_bytes;

/// Past service counts half after this long, which is several turns of an agent's, holds included.
const HALF_LIFE_SECONDS: f64 = 180.0;
/// Tenants whose service differs by less than this factor are level, so that they don't take turns
/// at displacing each other.
const LEVEL_WITHIN: f64 = 1.25;
const MAX_ACCOUNTS: usize = 10_000;

/// A tenant's identity. Requests of no tenant share the default one.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct TenantId(pub u64);

impl TenantId {
    /// The id of the tenant that is configured as `name`.
    pub fn named(name: &str) -> Self {
        Self(hash_bytes(0, name.as_bytes()))
    }
}

/// What decides the order of requests that have to wait.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Class {
    /// Lower goes first, as in vLLM.
    pub priority: i32,
    /// Tenants of equal priority share the fleet by weight.
    pub tenant: TenantId,
    /// The tenant's weight, which is positive.
    pub weight: f32,
}

impl Default for Class {
    fn default() -> Self {
        Self { priority: 0, tenant: TenantId::default(), weight: 1.0 }
    }
}

/// Each tenant's recent prompt tokens in each pool, over its weight. Cached tokens count too, since
/// the room that they take is what requests wait for.
#[derive(Debug)]
pub(super) struct ServiceLedger(LruCache<(PoolId, TenantId), (f64, Duration)>);

impl Default for ServiceLedger {
    fn default() -> Self {
        Self(LruCache::new(MAX_ACCOUNTS))
    }
}

impl ServiceLedger {
    pub fn service(&self, now: Duration, pool: PoolId, tenant: TenantId) -> f64 {
        self.0.peek(&(pool, tenant)).map_or(0.0, |&(service, since)| {
            service * (-now.saturating_sub(since).as_secs_f64() / HALF_LIFE_SECONDS).exp2()
        })
    }

    pub fn charge(&mut self, now: Duration, pool: PoolId, class: Class, tokens: f64) {
        let more = tokens / f64::from(class.weight.max(f32::EPSILON));
        let service = self.service(now, pool, class.tenant) + more;
        self.0.insert((pool, class.tenant), (service, now));
    }

    /// `Less` if the first goes before the second.
    pub fn order(&self, now: Duration, pool: PoolId, first: Class, second: Class) -> Ordering {
        first.priority.cmp(&second.priority).then_with(|| {
            if first.tenant == second.tenant {
                return Ordering::Equal;
            }
            let [first, second] = [first, second].map(|of| self.service(now, pool, of.tenant));
            (first > second * LEVEL_WITHIN).cmp(&(second > first * LEVEL_WITHIN))
        })
    }
}
