//! GPU utilisation and memory, read through NVML.

use std::collections::HashSet;
use std::fmt;
use std::path::Path;
use std::str::FromStr;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::Duration;

use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};
use parking_lot::Mutex;

/// NVML's own sample period is up to a second, so reading faster only repeats values.
const INTERVAL: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
enum GpuId {
    Index(u32),
    Uuid(String),
}

impl fmt::Display for GpuId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Index(index) => index.fmt(formatter),
            Self::Uuid(uuid) => uuid.fmt(formatter),
        }
    }
}

/// One worker's GPUs, written as indices or UUIDs joined by `+`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct GpuGroup(Vec<GpuId>);

impl FromStr for GpuGroup {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let id = |text: &str| match text.parse() {
            Ok(index) => Ok(GpuId::Index(index)),
            Err(_) if text.starts_with("GPU-") || text.starts_with("MIG-") => {
                Ok(GpuId::Uuid(text.to_owned()))
            }
            Err(_) => Err("expected a GPU's index or UUID (GPU-...), or several joined by +"),
        };
        text.split('+').map(str::trim).map(id).collect::<Result<_, _>>().map(Self)
    }
}

/// A figure is `None` unless every GPU of the group gave it.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) struct Reading {
    /// The mean over the group, in percent.
    pub utilization: Option<f64>,
    /// The sum over the group.
    pub memory_bytes: Option<u64>,
}

#[derive(Debug, thiserror::Error)]
#[error("--gpus names GPU {0}, but this host has no such GPU (it has {1})")]
pub(crate) struct NoSuchGpu(String, u32);

#[derive(Debug)]
pub(crate) struct Gpus {
    nvml: Nvml,
    /// The figures whose failure has been logged.
    warned: Mutex<HashSet<(GpuId, &'static str)>>,
}

impl Gpus {
    /// Loads NVML and checks that the GPUs exist. With no driver it warns and returns `None`.
    pub fn open<'a>(
        library: Option<&Path>,
        groups: impl IntoIterator<Item = &'a GpuGroup>,
    ) -> Result<Option<Self>, NoSuchGpu> {
        let mut ids = groups.into_iter().flat_map(|group| &group.0).peekable();
        if ids.peek().is_none() {
            return Ok(None);
        }
        let nvml = library
            .map_or_else(Nvml::init, |path| Nvml::builder().lib_path(path.as_os_str()).init());
        let gpus = match nvml {
            Ok(nvml) => Self { nvml, warned: Mutex::default() },
            Err(error) => {
                tracing::warn!("no GPU readings, since NVML could not be loaded: {error}");
                return Ok(None);
            }
        };
        match ids
            .find(|id| matches!(gpus.device(id), Err(NvmlError::InvalidArg | NvmlError::NotFound)))
        {
            Some(id) => Err(NoSuchGpu(id.to_string(), gpus.nvml.device_count().unwrap_or(0))),
            None => Ok(Some(gpus)),
        }
    }

    fn device(&self, id: &GpuId) -> Result<Device<'_>, NvmlError> {
        match id {
            GpuId::Index(index) => self.nvml.device_by_index(*index),
            GpuId::Uuid(uuid) => self.nvml.device_by_uuid(uuid.as_str()),
        }
    }

    pub fn read(&self, group: &GpuGroup) -> Reading {
        let utilization =
            self.sum(group, "utilisation", |device| Ok(device.utilization_rates()?.gpu.into()));
        Reading {
            utilization: utilization.map(|total| total as f64 / group.0.len() as f64),
            memory_bytes: self.sum(group, "memory", |device| Ok(device.memory_info()?.used)),
        }
    }

    fn sum(
        &self,
        group: &GpuGroup,
        figure: &'static str,
        read: fn(&Device<'_>) -> Result<u64, NvmlError>,
    ) -> Option<u64> {
        let of_one = |id: &GpuId| match self.device(id).and_then(|device| read(&device)) {
            Ok(value) => Some(value),
            Err(error) => {
                if self.warned.lock().insert((id.clone(), figure)) {
                    tracing::warn!("GPU {id} gives no {figure}: {error}");
                }
                None
            }
        };
        group.0.iter().map(of_one).sum()
    }
}

/// A thread for NVML's blocking calls. Dropping it stops the thread.
#[derive(Debug)]
pub(crate) struct Sampler {
    stop: mpsc::Sender<()>,
    thread: Option<JoinHandle<()>>,
}

impl Sampler {
    /// Calls `sample` at once and then every second.
    pub fn start(mut sample: impl FnMut() + Send + 'static) -> Self {
        let (stop, stopped) = mpsc::channel();
        let thread = std::thread::spawn(move || {
            sample();
            while stopped.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Timeout) {
                sample();
            }
        });
        Self { stop, thread: Some(thread) }
    }
}

impl Drop for Sampler {
    fn drop(&mut self) {
        let _ = self.stop.send(());
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
