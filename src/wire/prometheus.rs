//! The few figures that we read from an engine's `/metrics` page.

use crate::exposition::samples;

/// Beyond any real counter, and so far below the largest float that no sum overflows.
const MOST: f64 = 1e18;

/// `None` is unknown, which never counts as zero.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) struct EngineMetrics {
    pub kv_tokens: Option<u32>,
    pub kv_usage: Option<f64>,
    pub running: Option<f64>,
    pub waiting: Option<f64>,
    pub started_at: Option<f64>,
    pub finished_requests: Option<f64>,
    pub prompt_tokens: Option<f64>,
    /// Of the tokens that were looked up in the prefix cache, those that were found.
    pub queried_tokens: Option<f64>,
    pub cached_tokens: Option<f64>,
    pub output_tokens: Option<f64>,
}

impl EngineMetrics {
    /// Reads one data-parallel rank's series or, given none, adds up all of them.
    pub fn parse(page: &[u8], rank: Option<u32>) -> Self {
        let page = String::from_utf8_lossy(page);
        let mut metrics = Self::default();
        let (mut usage, mut former_usage) = (None, None);
        for sample in samples(&page).filter(|sample| (0.0..=MOST).contains(&sample.value)) {
            if rank.is_some() && sample.number("engine").is_some_and(|engine| Some(engine) != rank)
            {
                continue;
            }
            let add = |total: &mut Option<f64>| *total = Some(total.unwrap_or(0.0) + sample.value);
            let keep_highest = |highest: &mut Option<f64>| {
                *highest = Some(highest.unwrap_or(0.0).max(sample.value))
            };
            match sample.name {
                "vllm:num_requests_running" | "llamacpp:requests_processing" => {
                    add(&mut metrics.running)
                }
                "vllm:num_requests_waiting" | "llamacpp:requests_deferred" => {
                    add(&mut metrics.waiting)
                }
                "vllm:request_success_total" => add(&mut metrics.finished_requests),
                "vllm:prompt_tokens_total" => add(&mut metrics.prompt_tokens),
                "vllm:prefix_cache_queries_total" => add(&mut metrics.queried_tokens),
                "vllm:prefix_cache_hits_total" => add(&mut metrics.cached_tokens),
                "vllm:generation_tokens_total" | "llamacpp:tokens_predicted_total" => {
                    add(&mut metrics.output_tokens)
                }
                "vllm:kv_cache_usage_perc" => keep_highest(&mut usage),
                "vllm:gpu_cache_usage_perc" => keep_highest(&mut former_usage),
                "process_start_time_seconds" => metrics.started_at = Some(sample.value),
                "vllm:cache_config_info" => {
                    let from_blocks = || {
                        sample.number("num_gpu_blocks")?.checked_mul(sample.number("block_size")?)
                    };
                    if let Some(tokens @ 1..) =
                        sample.number("kv_cache_size_tokens").or_else(from_blocks)
                    {
                        metrics.kv_tokens =
                            Some(metrics.kv_tokens.unwrap_or(0).saturating_add(tokens));
                    }
                }
                _ => {}
            }
        }
        Self { kv_usage: usage.or(former_usage), ..metrics }
    }

    /// Running or waiting.
    pub fn requests(&self) -> Option<f64> {
        Some(self.running? + self.waiting?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_real_page_gives_the_pool_size_and_the_load() {
        let metrics = EngineMetrics::parse(&crate::wire::captured("metrics.txt"), None);
        assert_eq!(
            (metrics.kv_tokens, metrics.running, metrics.waiting),
            (Some(4320), Some(1.0), Some(0.0))
        );
    }

    #[test]
    fn a_renamed_gauge_is_read_under_either_name_and_is_unknown_under_neither() {
        let usage = |name| {
            EngineMetrics::parse(format!("vllm:{name}{{engine=\"0\"}} 0.25\n").as_bytes(), None)
                .kv_usage
        };
        assert_eq!(
            [usage("kv_cache_usage_perc"), usage("gpu_cache_usage_perc"), usage("other")],
            [Some(0.25), Some(0.25), None]
        );
    }

    #[test]
    fn a_count_that_no_engine_could_have_is_unknown() {
        for value in ["-1", "1e308"] {
            let page = format!("vllm:num_requests_running {value}\nvllm:num_requests_waiting 0\n");
            assert_eq!(EngineMetrics::parse(page.as_bytes(), None).requests(), None);
        }
    }

    #[test]
    fn each_rank_has_its_own_series() {
        let page = "vllm:cache_config_info{block_size=\"16\",engine=\"0\",num_gpu_blocks=\"10\"} 1.0\n\
                    vllm:cache_config_info{block_size=\"16\",engine=\"1\",num_gpu_blocks=\"20\"} 1.0\n";
        assert_eq!(
            [Some(1), None].map(|rank| EngineMetrics::parse(page.as_bytes(), rank).kv_tokens),
            [Some(320), Some(480)]
        );
    }
}
