//! The few figures that we read from an engine's `/metrics` page.

use std::collections::BTreeMap;

use crate::formats::exposition::{Sample, samples};

/// Beyond any real counter, and so far below the largest float that no sum overflows.
const MOST: f64 = 1e18;

/// What vLLM's `/sleep` has done to an engine.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Sleep {
    Awake,
    /// Level 0, which only stops the scheduler.
    KeepingCache,
    WithoutCache,
}

/// `None` is unknown, which never counts as zero.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) struct EngineMetrics {
    pub kv_tokens: Option<u32>,
    pub page_tokens: Option<u32>,
    /// The size of its CPU tier.
    pub offload_tokens: Option<u32>,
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
    /// Those of them that speculative decoding added to a step's one.
    pub accepted_draft_tokens: Option<f64>,
    pub sleep: Option<Sleep>,
    /// The lowest data-parallel rank on the page, which is not 0 on a deployment's later nodes.
    pub first_rank: u32,
    pub is_sglang: bool,
}

fn rank_of(sample: &Sample<'_>) -> Option<u32> {
    sample.number("engine").or_else(|| sample.number("dp_rank"))
}

/// The samples of one rank, or of all.
struct Page<'a>(Vec<Sample<'a>>);

impl Page<'_> {
    /// Those under the first of the names that it has.
    fn named(&self, names: &[&str]) -> impl Iterator<Item = &Sample<'_>> {
        let found = names.iter().find_map(|name| self.0.iter().find(|sample| sample.name == *name));
        self.0.iter().filter(move |sample| found.is_some_and(|found| found.name == sample.name))
    }

    fn sum(&self, names: &[&str]) -> Option<f64> {
        self.named(names).map(|sample| sample.value).reduce(|a, b| a + b)
    }

    fn highest(&self, names: &[&str]) -> Option<f64> {
        self.named(names).map(|sample| sample.value).reduce(f64::max)
    }

    /// SGLang may repeat a rank's figure for each of its GPUs, and split it by priority as well.
    fn sum_over_ranks(&self, name: &str, wanted: impl Fn(&Sample<'_>) -> bool) -> Option<f64> {
        let mut by_rank = BTreeMap::<_, f64>::new();
        for sample in self.named(&[name]).filter(|sample| wanted(sample)) {
            let highest = by_rank.entry(rank_of(sample)).or_default();
            *highest = highest.max(sample.value);
        }
        by_rank.into_values().reduce(|a, b| a + b)
    }

    fn vllm_pool(&self) -> Option<u32> {
        let tokens = |info: &Sample<'_>| {
            let from_blocks =
                || info.number("num_gpu_blocks")?.checked_mul(info.number("block_size")?);
            info.number("kv_cache_size_tokens").or_else(from_blocks)
        };
        self.named(&["vllm:cache_config_info"]).filter_map(tokens).reduce(u32::saturating_add)
    }

    /// A setting that is published as a label, for each rank.
    fn settings(&self, name: &'static str, label: &'static str) -> impl Iterator<Item = u32> {
        let samples = self.0.iter().filter(move |sample| sample.name == name);
        samples.filter_map(move |info| info.number(label)).filter(|&number| number > 0)
    }

    fn sleep(&self) -> Option<Sleep> {
        let states = |is_awake: bool| {
            let all = self.named(&["vllm:engine_sleep_state"]);
            all.filter(move |state| (state.label("sleep_state") == Some("awake")) == is_awake)
        };
        let is_asleep = states(true).map(|awake| awake.value == 0.0).reduce(|a, b| a || b)?;
        let is_deep = states(false).map(|level| level.value > 0.0).reduce(|a, b| a || b);
        Some(match (is_asleep, is_deep) {
            (false, _) => Sleep::Awake,
            (true, Some(false)) => Sleep::KeepingCache,
            (true, _) => Sleep::WithoutCache,
        })
    }
}

impl EngineMetrics {
    /// Reads one data-parallel rank's series or, given none, adds up all of them. `rank` counts from
    /// the page's first.
    pub fn parse(page: &[u8], rank: Option<u32>) -> Self {
        let page = String::from_utf8_lossy(page);
        let is_wanted = |sample: &Sample<'_>| {
            (0.0..=MOST).contains(&sample.value) && !sample.name.ends_with("_bucket")
        };
        let mut page = Page(samples(&page).filter(is_wanted).collect());
        let first_rank = page.0.iter().filter_map(rank_of).min().unwrap_or(0);
        if let Some(rank) = rank {
            page.0.retain(|sample| rank_of(sample).is_none_or(|own| own - first_rank == rank));
        }
        let is_sglang = page.0.iter().any(|sample| sample.name.starts_with("sglang:"));
        let metrics = if is_sglang { Self::of_sglang(&page) } else { Self::of_vllm(&page) };
        Self {
            kv_tokens: metrics.kv_tokens.filter(|&tokens| tokens > 0),
            started_at: page.highest(&["process_start_time_seconds"]),
            first_rank,
            is_sglang,
            ..metrics
        }
    }

    /// Or of llama.cpp.
    fn of_vllm(page: &Page<'_>) -> Self {
        Self {
            kv_tokens: page.vllm_pool(),
            page_tokens: page.settings("vllm:cache_config_info", "block_size").next(),
            offload_tokens: page
                .settings("vllm:kv_offload_config_info", "cpu_kv_cache_size_tokens")
                .reduce(u32::saturating_add),
            kv_usage: page.highest(&["vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"]),
            running: page.sum(&["vllm:num_requests_running", "llamacpp:requests_processing"]),
            waiting: page.sum(&["vllm:num_requests_waiting", "llamacpp:requests_deferred"]),
            finished_requests: page.sum(&["vllm:request_success_total"]),
            prompt_tokens: page.sum(&["vllm:prompt_tokens_total"]),
            queried_tokens: page.sum(&["vllm:prefix_cache_queries_total"]),
            cached_tokens: page.sum(&["vllm:prefix_cache_hits_total"]),
            output_tokens: page
                .sum(&["vllm:generation_tokens_total", "llamacpp:tokens_predicted_total"]),
            accepted_draft_tokens: page.sum(&["vllm:spec_decode_num_accepted_tokens_total"]),
            sleep: page.sleep(),
            ..Self::default()
        }
    }

    fn of_sglang(page: &Page<'_>) -> Self {
        let gauge = |name| page.sum_over_ranks(name, |_| true);
        let prompt_tokens = page.sum(&["sglang:prompt_tokens_total"]);
        // Its other count of generated tokens rises only when a request ends.
        let is_decode = |sample: &Sample<'_>| sample.label("mode") == Some("decode");
        let generated = page.sum_over_ranks("sglang:realtime_tokens_total", is_decode);
        Self {
            kv_tokens: gauge("sglang:max_total_num_tokens").map(|tokens| tokens as u32),
            page_tokens: page.highest(&["sglang:page_size"]).map(|tokens| (tokens as u32).max(1)),
            offload_tokens: gauge("sglang:hicache_host_total_tokens").map(|tokens| tokens as u32),
            kv_usage: page.highest(&["sglang:token_usage"]),
            running: gauge("sglang:num_running_reqs"),
            waiting: gauge("sglang:num_queue_reqs"),
            finished_requests: page.sum(&["sglang:num_requests_total"]),
            prompt_tokens,
            queried_tokens: prompt_tokens,
            // It has no series until the first hit.
            cached_tokens: page
                .sum(&["sglang:cached_tokens_total"])
                .or(prompt_tokens.and(Some(0.0))),
            output_tokens: generated.or_else(|| page.sum(&["sglang:generation_tokens_total"])),
            ..Self::default()
        }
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
    fn each_rank_has_its_own_series_counted_from_the_nodes_first() {
        for first in [0, 4] {
            let pool = |rank: u32, blocks| {
                let labels = format!("block_size=\"16\",engine=\"{}\"", first + rank);
                format!("vllm:cache_config_info{{{labels},num_gpu_blocks=\"{blocks}\"}} 1.0\n")
            };
            let page = pool(0, 10) + &pool(1, 20);
            let read = [Some(1), None].map(|rank| EngineMetrics::parse(page.as_bytes(), rank));
            assert_eq!(read.map(|metrics| metrics.kv_tokens), [Some(320), Some(480)]);
            assert_eq!(read[0].first_rank, first);
        }
    }

    #[test]
    fn sglangs_gauges_count_each_rank_once() {
        let page = br#"
            sglang:max_total_num_tokens{dp_rank="0",tp_rank="0"} 1000
            sglang:max_total_num_tokens{dp_rank="0",tp_rank="1"} 1000
            sglang:max_total_num_tokens{dp_rank="1",tp_rank="2"} 3000
            sglang:num_running_reqs{dp_rank="1",priority=""} 5
            sglang:num_running_reqs{dp_rank="1",priority="7"} 2
            sglang:num_queue_reqs{dp_rank="1"} 1
            sglang:hicache_host_total_tokens{dp_rank="0",tp_rank="0"} 2000
            sglang:hicache_host_total_tokens{dp_rank="0",tp_rank="1"} 2000
            sglang:token_usage{dp_rank="1"} 0.5
            sglang:realtime_tokens_total{dp_rank="1",mode="prefill_compute"} 900
            sglang:realtime_tokens_total{dp_rank="1",mode="decode"} 70
        "#;
        let all = EngineMetrics::parse(page, None);
        assert_eq!(
            (all.kv_tokens, all.requests(), all.kv_usage),
            (Some(4000), Some(6.0), Some(0.5))
        );
        assert_eq!((all.is_sglang, all.output_tokens), (true, Some(70.0)));
        let first = EngineMetrics::parse(page, Some(0));
        assert_eq!((first.kv_tokens, first.offload_tokens), (Some(1000), Some(2000)));
    }

    #[test]
    fn only_the_lightest_sleep_keeps_the_cache() {
        let sleep = |values: &[u8]| {
            let line = |(state, value)| {
                format!("vllm:engine_sleep_state{{sleep_state=\"{state}\"}} {value}\n")
            };
            let states = ["awake", "weights_offloaded", "discard_all"];
            let page: String = states.iter().zip(values).map(line).collect();
            EngineMetrics::parse(page.as_bytes(), None).sleep
        };
        assert_eq!([sleep(&[]), sleep(&[1, 0, 0])], [None, Some(Sleep::Awake)]);
        let level_0 = EngineMetrics::parse(&crate::wire::captured("metrics-asleep.txt"), None);
        assert_eq!(level_0.sleep, Some(Sleep::KeepingCache));
        assert_eq!([sleep(&[0, 0, 1]), sleep(&[0])], [Some(Sleep::WithoutCache); 2]);
    }
}
