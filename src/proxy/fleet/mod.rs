//! The workers, and the dispatcher that sends requests to them.

mod catalog;
mod counts;
mod event_size;
mod kv_counts;
mod registry;
mod relisting;
mod responses;
mod roster;
mod shared_dispatcher;
mod ticket;
mod upstream;

use std::sync::Arc;

use arc_swap::ArcSwap;

pub(crate) use self::counts::HitCounts;
pub(crate) use self::kv_counts::{KvCount, KvCounts};
use self::registry::Registry;
use self::relisting::Relisting;
pub(crate) use self::responses::ResponseOwner;
use self::responses::ResponseOwners;
use self::roster::Roster;
pub(crate) use self::roster::RosterError;
use self::shared_dispatcher::SharedDispatcher;
pub(crate) use self::ticket::Ticket;
use self::upstream::Upstreams;
pub(crate) use self::upstream::{TaggedPrompt, Upstream};
use crate::proxy::settings::Settings;
use crate::runtime::clock::Clock;

/// What serving and the control plane both work on.
pub(crate) struct Fleet {
    pub settings: ArcSwap<Settings>,
    pub clock: Clock,
    pub dispatcher: Arc<SharedDispatcher>,
    pub registry: Registry,
    pub roster: Roster,
    pub relisting: Relisting,
    pub responses: ResponseOwners,
}

impl Fleet {
    /// It has no workers yet.
    pub fn new(settings: Settings, clock: Clock) -> Arc<Self> {
        let workers = Arc::<Upstreams>::default();
        let dispatcher = SharedDispatcher::new(&settings, clock, workers.clone());
        Arc::new(Self {
            clock,
            registry: Registry::new(workers, dispatcher.clone()),
            dispatcher,
            roster: Roster::default(),
            relisting: Relisting::default(),
            responses: ResponseOwners::new(settings.redis.is_some()),
            settings: ArcSwap::from_pointee(settings),
        })
    }
}
