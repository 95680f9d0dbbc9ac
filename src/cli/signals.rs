//! The signals that stop a command or make it reload.

use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::experiment::failure::Failure;

/// SIGINT and SIGTERM, caught from the moment that this is made.
pub(super) struct Stops(Signal, Signal);

impl Stops {
    pub fn catch() -> Result<Self, Failure> {
        let catch = |kind| signal(kind).map_err(Failure::cannot_start);
        Ok(Self(catch(SignalKind::interrupt())?, catch(SignalKind::terminate())?))
    }

    pub async fn next(&mut self) {
        tokio::select! {
            _ = self.0.recv() => {}
            _ = self.1.recv() => {}
        }
    }
}

pub(super) fn hangups() -> Result<Signal, Failure> {
    signal(SignalKind::hangup()).map_err(Failure::cannot_start)
}

/// Makes a write past the limit on a file's size fail, as on a full disk. Left alone, SIGXFSZ would
/// end the process without a word, and with it a router that is only recording.
pub(super) fn survive_file_size_limit() {
    const SIGXFSZ: i32 = 25;
    // Tokio's handler stays for the life of the process.
    let _ = signal(SignalKind::from_raw(SIGXFSZ));
}

/// Cancelled by the first signal, so that what has finished can be reported. A second ends the process.
pub(super) fn stop_token() -> Result<CancellationToken, Failure> {
    let mut stops = Stops::catch()?;
    let token = CancellationToken::new();
    let stop = token.clone();
    tokio::spawn(async move {
        stops.next().await;
        super::console::note("stopping, to report what has finished");
        stop.cancel();
        stops.next().await;
        std::process::exit(Failure::Interrupted.exit_status().into());
    });
    Ok(token)
}
