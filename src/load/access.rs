//! How to talk to servers, whichever they are.

use std::time::Duration;

use super::discover::{check_readiness, discover};
use super::{DiscoveryError, Served, Target};
use crate::transport::{Address, Client, ClientSettings, Secret};

#[derive(Debug, Clone)]
pub(crate) struct Access {
    pub settings: ClientSettings,
    pub key: Option<Secret>,
    pub model: Option<String>,
    /// The longest wait for a token.
    pub token_timeout: Duration,
    pub is_llama_cpp: bool,
}

impl Access {
    /// With no connections yet.
    pub fn client(&self) -> Client {
        Client::new(&self.settings)
    }

    pub fn target(&self, address: Address) -> Target {
        Target { client: self.client(), address, access: self.clone() }
    }

    pub async fn discover(&self, addresses: &[Address]) -> Result<Served, DiscoveryError> {
        discover(&self.client(), addresses, self.key.as_ref(), self.model.as_deref()).await
    }

    pub async fn check_readiness(&self, router: &Address) -> Result<(), DiscoveryError> {
        check_readiness(&self.client(), router, self.key.as_ref()).await
    }

    /// Checks the servers and, if no model was named, takes theirs.
    pub async fn settle_model(&mut self, addresses: &[Address]) -> Result<Served, DiscoveryError> {
        let served = self.discover(addresses).await?;
        self.model.clone_from(&served.model);
        // No other server publishes the size of its vocabulary.
        self.is_llama_cpp |= served.vocabulary.is_some();
        Ok(served)
    }
}
