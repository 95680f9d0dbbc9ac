//! The servers that an experiment sends to, and starting mock ones.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;

use super::{Arm, Restart};
use crate::clock::Clock;
use crate::engine::Profile;
use crate::failure::Failure;
use crate::gpu::{GpuGroup, Gpus};
use crate::load::{Access, DiscoveryError, PromptFormat, Served};
use crate::mock::{Mock, MockSettings};
use crate::run::PromptSettings;
use crate::trace::TokenRange;
use crate::transport::{Address, bind};

pub(super) const LOOPBACK: &str = "127.0.0.1";
pub(super) const POLL: Duration = Duration::from_millis(250);

#[derive(Debug, Clone)]
pub(crate) struct Servers {
    pub access: Access,
    pub served: Served,
    /// Empty for a mock fleet, and where only an outside router's address is known.
    pub workers: Vec<Address>,
    pub format: PromptFormat,
    pub tokens: TokenRange,
    /// With a group for each worker.
    pub gpus: Option<(Arc<Gpus>, Vec<GpuGroup>)>,
    pub restart: Option<Restart>,
    /// The pool of a worker that doesn't publish its own.
    pub kv_tokens: u32,
}

impl Servers {
    pub fn prompt_settings(&self) -> PromptSettings {
        PromptSettings {
            model: self.access.model.clone(),
            format: self.format.to_string(),
            token_range: self.tokens.to_string(),
        }
    }

    /// The servers that an arm sends to, other than a mock fleet.
    pub(super) fn needed_by(&self, arm: &Arm) -> Vec<Address> {
        self.workers.iter().chain(arm.address()).cloned().collect()
    }

    /// Why an arm can't be served now, if it can't.
    pub(super) async fn outage(&self, arm: &Arm) -> Option<DiscoveryError> {
        if let Some(router) = arm.address()
            && let Err(error) = self.access.check_readiness(router).await
        {
            return Some(error);
        }
        self.access.discover(&self.needed_by(arm)).await.err()
    }
}

/// Mock workers on loopback, which serve until `tasks` is dropped.
pub(super) fn start_mocks(
    profiles: &[Profile],
    workers: usize,
    clock: Clock,
    tasks: &mut JoinSet<()>,
) -> Result<Vec<Address>, Failure> {
    let start = |profile: &Profile| {
        let (listener, socket) = bind(LOOPBACK, 0)?;
        tasks.spawn(Mock::start(listener, None, MockSettings::of(profile.clone()), clock).1);
        Ok(Address::of_socket(socket))
    };
    profiles.iter().cycle().take(workers).map(start).collect()
}
