//! The workers, and the routing core's picture of them.

mod breaker;
mod catalog;
mod counts;
mod health;
mod kv_counts;
mod registry;
mod relisting;
mod responses;
mod roster;
mod shared_router;
mod worker;

use std::sync::Arc;

use arc_swap::ArcSwap;

pub(crate) use self::catalog::pool_serving;
pub(crate) use self::counts::{AttemptOutcome, HitCounts};
pub(crate) use self::health::{Health, Pause};
pub(crate) use self::kv_counts::{KvCount, KvCounts};
use self::registry::Registry;
use self::relisting::Relisting;
pub(crate) use self::responses::ResponseOwner;
use self::responses::ResponseOwners;
use self::roster::Roster;
pub(crate) use self::roster::RosterError;
use self::shared_router::SharedRouter;
pub(crate) use self::shared_router::{BookingGuard, Hold, Routed};
pub(crate) use self::worker::Worker;
use crate::clock::Clock;
use crate::proxy::settings::Settings;

/// What serving and the control plane both work on.
pub(crate) struct Fleet {
    pub settings: ArcSwap<Settings>,
    pub clock: Clock,
    pub router: Arc<SharedRouter>,
    pub registry: Registry,
    pub roster: Roster,
    pub relisting: Relisting,
    pub responses: ResponseOwners,
}

impl Fleet {
    /// It has no workers yet.
    pub fn new(settings: Settings, clock: Clock) -> Arc<Self> {
        let router = SharedRouter::new(&settings, clock);
        Arc::new(Self {
            clock,
            registry: Registry::new(router.clone()),
            router,
            roster: Roster::default(),
            relisting: Relisting::default(),
            responses: ResponseOwners::new(settings.redis.is_some()),
            settings: ArcSwap::from_pointee(settings),
        })
    }
}
