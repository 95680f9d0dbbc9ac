//! Calls that block, such as reading a file or asking a resolver, and that may never return.

use std::time::Duration;

use tokio::task::JoinHandle;
use tower::BoxError;

/// A resolver that loses a packet tries again after 5 s.
const TIMEOUT: Duration = Duration::from_secs(6);

/// Such a call can't be cancelled, so a slow one is waited for again, not made again.
pub(super) struct BlockingCall<T>(Option<JoinHandle<Result<T, BoxError>>>);

impl<T: Send + 'static> BlockingCall<T> {
    pub fn new() -> Self {
        Self(None)
    }

    pub async fn run(
        &mut self,
        call: impl FnOnce() -> Result<T, BoxError> + Send + 'static,
    ) -> Result<T, BoxError> {
        let running = self.0.get_or_insert_with(|| tokio::task::spawn_blocking(call));
        let ended = tokio::time::timeout(TIMEOUT, running).await;
        let ended = ended.map_err(|_| format!("no answer within {TIMEOUT:?}"))?;
        self.0 = None;
        ended?
    }

    /// Drops an answer that came after it was given up on.
    pub fn forget_late_answer(&mut self) {
        self.0.take_if(|call| call.is_finished());
    }
}
