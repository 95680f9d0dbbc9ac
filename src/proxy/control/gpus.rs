//! Keeps a reading for every worker that has GPUs.

use std::io;
use std::sync::Arc;

use crate::gpu::{Gpus, Sampler};
use crate::proxy::fleet::{Fleet, Upstream};
use crate::proxy::supervisor::Supervisor;

/// It goes on until the sampler is dropped.
pub(crate) fn sample_gpus(
    fleet: Arc<Fleet>,
    gpus: Gpus,
    supervisor: &Supervisor,
) -> io::Result<Sampler> {
    let guard = supervisor.guard("GPU sampling");
    let with_gpus = |worker: Arc<Upstream>| {
        let group = worker.readings.lock().gpus.clone();
        Some((worker, group?))
    };
    let workers = move || {
        let _kept_by_the_thread = &guard;
        fleet.registry.all().into_iter().filter_map(with_gpus).collect()
    };
    Sampler::start(Arc::new(gpus), workers, |worker, reading| worker.readings.lock().gpu = reading)
}
