//! What a mock worker says of itself.

use std::fmt::Write;
use std::sync::atomic::Ordering;

use serde_json::{Value, json};

use super::worker::{EngineDriver, Intake};
use crate::engine::SchedulingPolicy;
use crate::wire::MOCK_ROOT;

/// A name, labels and a value.
type Series = (&'static str, String, f64);

pub(super) fn models(worker: &EngineDriver) -> Value {
    let settings = &worker.settings;
    json!({"object": "list", "data": [{
        "id": settings.model, "object": "model", "created": worker.started_at.as_secs(),
        "owned_by": if settings.is_sglang() { "sglang" } else { "vllm" }, "root": MOCK_ROOT,
        "parent": null, "max_model_len": settings.profile.longest_request(),
    }]})
}

pub(super) fn server_info(worker: &EngineDriver) -> Value {
    let has_priorities = worker.settings.profile.scheduling_policy == SchedulingPolicy::Priority;
    json!({
        "dp_size": 1, "enable_priority_scheduling": has_priorities,
        "schedule_low_priority_values_first": false, "default_priority_value": null,
    })
}

pub(super) fn metrics(worker: &EngineDriver) -> String {
    let model = format!("model_name={}", Value::from(&*worker.settings.model));
    let all = if worker.settings.is_sglang() {
        of_sglang(worker, &model)
    } else {
        of_vllm(worker, &model)
    };
    let mut page = String::new();
    let mut last_name = "";
    // Writing to a string can't fail.
    for (name, labels, value) in all {
        if std::mem::replace(&mut last_name, name) != name {
            let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
            let _ = writeln!(page, "# HELP {name} Modelled.\n# TYPE {name} {kind}");
        }
        let labels = if labels.is_empty() { labels } else { format!("{{{labels}}}") };
        let _ = writeln!(page, "{name}{labels} {value:?}");
    }
    page
}

fn of_vllm(worker: &EngineDriver, model: &str) -> Vec<Series> {
    let ((gauges, totals), profile) = (worker.readings(), &worker.settings.profile);
    let model = || format!("engine=\"0\",{model}");
    let cache = format!(
        "block_size=\"{}\",enable_prefix_caching=\"True\",engine=\"0\",kv_cache_size_tokens=\"{}\",num_gpu_blocks=\"{}\"",
        profile.page_tokens,
        profile.published_kv_tokens(),
        profile.kv_tokens / profile.page_tokens,
    );
    let level = match worker.intake() {
        Intake::Asleep(level) => Some(level),
        _ => None,
    };
    let sleep_state = |state: &str, own_level: Option<u8>| {
        (
            "vllm:engine_sleep_state",
            format!("{},sleep_state=\"{state}\"", model()),
            f64::from(level == own_level),
        )
    };
    let tier = format!("cpu_kv_cache_size_tokens=\"{}\",engine=\"0\"", profile.offload_tokens);
    let mut all = vec![
        ("process_start_time_seconds", String::new(), worker.started_at.as_secs_f64()),
        ("vllm:cache_config_info", cache, 1.0),
        sleep_state("awake", None),
        sleep_state("weights_offloaded", Some(1)),
        sleep_state("discard_all", Some(2)),
        ("vllm:num_requests_running", model(), gauges.running as f64),
        ("vllm:num_requests_waiting", model(), gauges.waiting as f64),
        ("vllm:kv_cache_usage_perc", model(), gauges.kv_usage),
        ("vllm:num_preemptions_total", model(), gauges.preemptions as f64),
        (
            "vllm:nixl_num_kv_expired_reqs_total",
            model(),
            worker.connector.expired.load(Ordering::Relaxed) as f64,
        ),
        ("vllm:prefix_cache_queries_total", model(), totals.prompt_tokens as f64),
        ("vllm:prefix_cache_hits_total", model(), totals.cached_tokens as f64),
        ("vllm:prompt_tokens_total", model(), totals.prompt_tokens as f64),
        ("vllm:prompt_tokens_cached_total", model(), totals.cached_tokens as f64),
        ("vllm:generation_tokens_total", model(), totals.output_tokens as f64),
        (
            "vllm:request_success_total",
            format!("{},finished_reason=\"length\"", model()),
            totals.requests as f64,
        ),
    ];
    all.extend((profile.offload_tokens > 0).then_some(("vllm:kv_offload_config_info", tier, 1.0)));
    all
}

fn of_sglang(worker: &EngineDriver, model: &str) -> Vec<Series> {
    let (gauges, totals) = worker.readings();
    let scheduler = || format!("engine_type=\"unified\",{model},pp_rank=\"0\",tp_rank=\"0\"");
    let mut all = vec![
        ("sglang:max_total_num_tokens", scheduler(), worker.settings.profile.kv_tokens.into()),
        ("sglang:num_running_reqs", scheduler(), gauges.running as f64),
        ("sglang:num_queue_reqs", scheduler(), gauges.waiting as f64),
        ("sglang:token_usage", scheduler(), gauges.kv_usage),
        (
            "sglang:realtime_tokens_total",
            format!("{},mode=\"decode\"", scheduler()),
            totals.output_tokens as f64,
        ),
        ("sglang:prompt_tokens_total", model.to_owned(), totals.prompt_tokens as f64),
        ("sglang:cached_tokens_total", model.to_owned(), totals.cached_tokens as f64),
        ("sglang:num_requests_total", model.to_owned(), totals.requests as f64),
    ];
    let tier = worker.settings.profile.offload_tokens;
    all.extend((tier > 0).then(|| ("sglang:hicache_host_total_tokens", scheduler(), tier.into())));
    all
}
