//! How a model is to be served.

use super::gpu::Gpu;
use super::precision::{KvDtype, Quantization};
use crate::calibrate::Sizes;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Deployment {
    pub gpu: Gpu,
    /// Of one worker, which splits each layer over them.
    pub gpus: u32,
    pub quantization: Option<Quantization>,
    pub kv_dtype: KvDtype,
    pub memory_utilization: f64,
    /// The CPU tier's size, over all of a worker's GPUs.
    pub offload_gib: Option<f64>,
    pub sizes: Sizes,
}

impl Deployment {
    pub const MEMORY_UTILIZATION: f64 = 0.9;

    /// With vLLM's defaults.
    pub fn on(gpu: Gpu, gpus: u32) -> Self {
        Self {
            gpu,
            gpus,
            quantization: None,
            kv_dtype: KvDtype::Auto,
            memory_utilization: Self::MEMORY_UTILIZATION,
            offload_gib: None,
            sizes: Sizes::default(),
        }
    }
}
