//! The servers that an experiment sends to.

use std::sync::Arc;
use std::time::Duration;

use super::{Arm, Restart};
use crate::gpu::{GpuGroup, Gpus};
use crate::load::{Access, DiscoveryError, PromptFormat, Served};
use crate::run::PromptSettings;
use crate::trace::TokenRange;
use crate::transport::Address;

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
