//! A thread that takes readings, since NVML's calls block and exporters' pages are long.

use std::io;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use tokio::time::MissedTickBehavior;
use tokio_util::sync::CancellationToken;

use super::group::GpuGroup;
use super::reader::Gpus;
use super::reading::Reading;
use crate::transport::Client;

/// NVML's own sample period is up to a second, so reading faster only repeats values.
const INTERVAL: Duration = Duration::from_secs(1);

/// Dropping it stops the thread.
#[derive(Debug)]
pub(crate) struct Sampler {
    stop: CancellationToken,
    thread: Option<JoinHandle<()>>,
}

impl Sampler {
    /// At once and then every second, reads the GPUs of each of `workers` and gives them to `note`.
    pub fn start<W>(
        gpus: Arc<Gpus>,
        workers: impl Fn() -> Vec<(W, GpuGroup)> + Send + 'static,
        note: impl Fn(W, Reading) + Send + 'static,
    ) -> io::Result<Self> {
        let runtime =
            tokio::runtime::Builder::new_current_thread().enable_io().enable_time().build()?;
        let stop = CancellationToken::new();
        let stopped = stop.clone();
        let thread = std::thread::Builder::new().name("gpus".to_owned()).spawn(move || {
            runtime.block_on(stopped.run_until_cancelled(async {
                let client = Client::new(&gpus.client);
                let mut ticks = tokio::time::interval(INTERVAL);
                ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
                loop {
                    ticks.tick().await;
                    let (workers, groups): (Vec<W>, Vec<GpuGroup>) = workers().into_iter().unzip();
                    let readings = gpus.read(&client, &groups).await;
                    workers.into_iter().zip(readings).for_each(|(worker, read)| note(worker, read));
                }
            }));
            runtime.shutdown_background();
        })?;
        Ok(Self { stop, thread: Some(thread) })
    }
}

impl Drop for Sampler {
    fn drop(&mut self) {
        self.stop.cancel();
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
