//! The commands that start a planned fleet.

use std::ops::Range;

use super::answer::SizedFleet;
use crate::calibrate::{Deployment, Quantization};
use crate::experiment::Arm;

/// A context length that is cut to fit the pool is given in multiples of this.
const CONTEXT_STEP: u32 = 1024;

/// `None` for a policy that can't be served.
pub(super) fn router(binary: &str, fleet: &SizedFleet<'_>) -> Option<String> {
    let policy = shlex::try_quote(fleet.policy).unwrap_or_default();
    let urls = |numbers: Range<usize>| match numbers.len() {
        1 if fleet.workers == 1 => "URL".to_owned(),
        1 => format!("URL_{}", numbers.end),
        _ => format!("URL_{} ... URL_{}", numbers.start + 1, numbers.end),
    };
    let decode = urls(fleet.prefill_workers..fleet.workers);
    let workers = match fleet.prefill_workers {
        0 => format!("--worker-urls {decode}"),
        count => format!("--vllm-pd-disaggregation --prefill {} --decode {decode}", urls(0..count)),
    };
    matches!(fleet.arm, Arm::Policy(_))
        .then(|| format!("{binary} serve --policy {policy} {workers}"))
}

/// `None` for a measured worker, which its owner starts already.
pub(super) fn vllm(fleet: &SizedFleet<'_>, longest_request: u32) -> Option<String> {
    let candidate = fleet.candidate;
    let deployment = candidate.deployment?;
    let timing = &candidate.timing;
    let model = match deployment.quantization {
        None | Some(Quantization::None) => "MODEL".to_owned(),
        Some(format) => format!("MODEL_IN_{format}").to_uppercase(),
    };
    // The pool is only an estimate, and vLLM won't start if the real one can't hold the context.
    let context = if timing.is_limited_by_its_pool() {
        longest_request.next_multiple_of(CONTEXT_STEP).min(timing.longest_request())
    } else {
        timing.max_model_len
    };
    let Deployment { gpus, memory_utilization, kv_dtype, offload_gib, .. } = deployment;
    let mut command =
        format!("vllm serve {model} --tensor-parallel-size {gpus} --max-model-len {context}");
    if memory_utilization != Deployment::MEMORY_UTILIZATION {
        command += &format!(" --gpu-memory-utilization {memory_utilization}");
    }
    if kv_dtype != Default::default() {
        command += &format!(" --kv-cache-dtype {kv_dtype}");
    }
    if let Some(gib) = offload_gib {
        command += &format!(" --kv-offloading-size {gib}");
    }
    if let Some(limit) = candidate.long_prefill_token_threshold {
        command += &format!(" --long-prefill-token-threshold {limit}");
    }
    if fleet.prefill_workers > 0 {
        command += r#" --kv-transfer-config '{"kv_connector":"NixlConnector","kv_role":"KV_PRODUCER_OR_CONSUMER"}'"#;
    }
    Some(command + " --enable-prefix-caching --enable-prompt-tokens-details")
}
