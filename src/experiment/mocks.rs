//! The mock workers of one run, and acting out its scenario on them and on the proxy.

use std::convert::Infallible;

use super::fleet::LOOPBACK;
use crate::experiment::failure::Failure;
use crate::mock::{Mock, MockFleet, MockSettings};
use crate::proxy::Running;
use crate::run::RunSettings;
use crate::runtime::clock::Clock;
use crate::scenario::{Change, Scenario};
use crate::transport::{Address, Port, bind};

/// Workers on loopback, which serve until this is dropped.
pub(super) struct LoopbackMocks {
    fleet: MockFleet,
    /// Those that are yet to join are among them.
    pub addresses: Vec<Address>,
}

impl LoopbackMocks {
    pub async fn start(settings: &RunSettings, clock: Clock) -> Result<Self, Failure> {
        let mut mocks = Vec::new();
        let mut addresses = Vec::new();
        for worker in 0..settings.all_workers() {
            let profile = settings.lineup().profile_of(worker);
            let (listener, socket) = bind(LOOPBACK, 0)?;
            mocks.push(Mock::new(
                Port::new(listener),
                None,
                MockSettings::of(profile.clone()),
                clock,
            ));
            addresses.push(Address::of_socket(socket));
        }
        Ok(Self { fleet: MockFleet::start(mocks, settings.workers).await?, addresses })
    }

    /// The proxy is told what an operator would tell it, and must find out the rest for itself.
    pub async fn act_out(
        &mut self,
        scenario: &Scenario,
        proxy: &Running,
        clock: Clock,
    ) -> Result<Infallible, Failure> {
        for (time, worker, change) in scenario.changes() {
            // An event at time zero must not race the first requests.
            if !time.is_zero() {
                clock.sleep_until(time).await;
            }
            let address = &self.addresses[worker];
            // The proxy stops sending before the worker stops taking, and starts after it starts.
            if change == Change::Drain {
                proxy.set_draining(address, true);
            }
            self.fleet.apply(worker, change).await?;
            match change {
                Change::Restart => proxy.set_draining(address, false),
                Change::Join => proxy.add_worker(address).map_err(|error| {
                    Failure::Server(format!("worker {worker} cannot join: {error}"))
                })?,
                Change::Crash | Change::Pace(_) | Change::Drain => {}
            }
        }
        std::future::pending().await
    }
}
