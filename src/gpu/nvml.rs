//! The GPUs of this host, through the driver's library.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};

use super::group::GpuId;
use super::reading::Figure;

#[derive(Debug, thiserror::Error)]
#[error("--gpus names GPU {0}, but this host has no such GPU (it has {1})")]
pub(crate) struct NoSuchGpu(String, u32);

/// The library is loaded only when a GPU is asked about.
#[derive(Debug)]
pub(super) struct LocalGpus {
    library: Option<PathBuf>,
    loaded: OnceLock<Option<Nvml>>,
}

fn device<'a>(nvml: &'a Nvml, id: &GpuId) -> Result<Device<'a>, NvmlError> {
    match id {
        GpuId::Index(index) => nvml.device_by_index(*index),
        GpuId::Uuid(uuid) => nvml.device_by_uuid(uuid.as_str()),
    }
}

impl LocalGpus {
    pub fn new(library: Option<&Path>) -> Self {
        Self { library: library.map(Path::to_owned), loaded: OnceLock::new() }
    }

    /// With no driver it warns, once.
    fn nvml(&self) -> Option<&Nvml> {
        let load = || {
            let from = |path: &PathBuf| Nvml::builder().lib_path(path.as_os_str()).init();
            let nvml = self.library.as_ref().map_or_else(Nvml::init, from);
            nvml.inspect_err(|error| {
                tracing::warn!(
                    "no GPU readings on this host, since NVML could not be loaded: {error}"
                );
            })
            .ok()
        };
        self.loaded.get_or_init(load).as_ref()
    }

    pub fn check(&self, id: &GpuId) -> Result<(), NoSuchGpu> {
        let Some(nvml) = self.nvml() else { return Ok(()) };
        match device(nvml, id) {
            Err(NvmlError::InvalidArg | NvmlError::NotFound) => {
                Err(NoSuchGpu(id.to_string(), nvml.device_count().unwrap_or(0)))
            }
            _ => Ok(()),
        }
    }

    /// `None` with no driver.
    pub fn read(&self, id: &GpuId, figure: Figure) -> Option<Result<f64, NvmlError>> {
        Some(device(self.nvml()?, id).and_then(|device| match figure {
            Figure::Utilization => Ok(device.utilization_rates()?.gpu.into()),
            Figure::Memory => Ok(device.memory_info()?.used as f64),
        }))
    }
}
