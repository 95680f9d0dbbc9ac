//! GPU utilisation and memory: through NVML on this host, and from dcgm-exporter on others.

mod dcgm;
mod group;
mod nvml;
mod reader;
mod reading;
mod sampler;

#[cfg(fuzzing)]
pub(crate) use self::dcgm::ExporterPage;
pub(crate) use self::group::GpuGroup;
pub(crate) use self::nvml::NoSuchGpu;
pub(crate) use self::reader::Gpus;
pub(crate) use self::reading::Reading;
pub(crate) use self::sampler::Sampler;
