//! Restarts the servers between runs, and waits for them to answer.

use std::process::Stdio;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::fleet::POLL;
use crate::experiment::failure::Failure;
use crate::load::{Access, DiscoveryError};
use crate::transport::Address;

/// A shell command that gives fresh servers.
#[derive(Debug, Clone)]
pub(crate) struct Restart {
    pub command: String,
    /// For the command to end and the servers to answer.
    pub timeout: Duration,
}

impl Restart {
    pub async fn run(&self, access: &Access, addresses: &[Address]) -> Result<(), Failure> {
        let deadline = Instant::now() + self.timeout;
        let failed = |cause: String| Failure::Server(format!("--restart-command {cause}"));
        let mut shell = tokio::process::Command::new("sh");
        shell
            .arg("-c")
            .arg(&self.command)
            .stdin(Stdio::null())
            .stdout(std::io::stderr())
            .kill_on_drop(true);
        match tokio::time::timeout_at(deadline, shell.status()).await {
            Ok(Ok(status)) if status.success() => {}
            Ok(Ok(status)) => return Err(failed(format!("failed with {status}"))),
            Ok(Err(error)) => return Err(failed(format!("could not be run: {error}"))),
            Err(_) => {
                return Err(failed(format!(
                    "didn't end within {:?} (--restart-timeout-secs)",
                    self.timeout
                )));
            }
        }
        loop {
            match access.discover(addresses).await {
                Err(DiscoveryError::NotReady(..)) if Instant::now() < deadline => sleep(POLL).await,
                outcome => {
                    return outcome
                        .map(drop)
                        .map_err(|error| failed(format!("ended, but {error}")));
                }
            }
        }
    }
}
