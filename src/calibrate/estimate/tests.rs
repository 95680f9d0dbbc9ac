use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;

fn with(mut config: Value, more: Value) -> Value {
    config.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    config
}

fn qwen3_32b() -> Value {
    json!({"hidden_size": 5120, "num_hidden_layers": 64, "num_attention_heads": 64, "head_dim": 128,
        "num_key_value_heads": 8, "intermediate_size": 25_600, "vocab_size": 151_936})
}

fn llama_8b() -> Value {
    json!({"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32,
        "num_key_value_heads": 8, "intermediate_size": 14_336, "vocab_size": 128_256})
}

fn qwen3_30b() -> Value {
    json!({"hidden_size": 2048, "num_hidden_layers": 48, "num_attention_heads": 32, "head_dim": 128,
        "num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8,
        "moe_intermediate_size": 768, "vocab_size": 151_936})
}

fn on(gpu: &str, gpus: u32) -> Deployment {
    Deployment::on(Gpu::named(gpu).unwrap(), gpus)
}

fn attempt(config: &Value, deployment: Deployment) -> Result<Estimate, EstimateError> {
    estimate(&Config::parse(&config.to_string()).unwrap(), &deployment)
}

fn profile(config: &Value, deployment: Deployment) -> Profile {
    attempt(config, deployment).unwrap().profile
}

#[track_caller]
fn assert_near(value: impl Into<f64>, expected: impl Into<f64>, tolerance: f64) {
    let value = value.into();
    let expected = expected.into();
    assert!((value / expected - 1.0).abs() <= tolerance, "{value}, not {expected}");
}

#[test]
fn pools_are_within_8_percent_of_those_that_vllm_reported() {
    assert_near(profile(&qwen3_32b(), on("h100", 2)).kv_tokens, 301_808, 0.08);
    assert_near(profile(&llama_8b(), on("rtx-4090", 1)).kv_tokens, 41_408, 0.08);
    assert_near(profile(&qwen3_30b(), on("h20", 1)).kv_tokens, 288_000, 0.08);
}

#[test]
fn every_gpu_keeps_a_whole_latent_cache_and_at_least_one_kv_head() {
    let fp8 = json!({"quantization_config": {"quant_method": "fp8"}});
    let latent = json!({"hidden_size": 7168, "num_hidden_layers": 61, "num_attention_heads": 128,
        "kv_lora_rank": 512, "qk_rope_head_dim": 64, "q_lora_rank": 1536, "qk_nope_head_dim": 128,
        "v_head_dim": 128, "first_k_dense_replace": 3, "n_routed_experts": 256, "n_shared_experts": 1,
        "num_experts_per_tok": 8, "moe_intermediate_size": 2048, "intermediate_size": 18_432,
        "vocab_size": 129_280});
    assert_near(profile(&with(latent, fp8.clone()), on("h200", 8)).kv_tokens, 670_000, 0.08);
    let four_heads = json!({"hidden_size": 4096, "num_hidden_layers": 94, "num_attention_heads": 64,
        "moe_intermediate_size": 1536});
    let four_heads = with(with(qwen3_30b(), four_heads), fp8);
    assert_near(profile(&four_heads, on("h100", 8)).kv_tokens, 950_000, 0.08);
}

#[test]
fn only_full_attention_takes_room_by_the_token_and_the_rest_is_a_warning() {
    let full = profile(&llama_8b(), on("h100", 1));
    for (kind, word) in [("linear_attention", "linear"), ("sliding_attention", "sliding window")] {
        let layers = [kind, kind, kind, "full_attention"].repeat(8);
        let hybrid = with(llama_8b(), json!({"layer_types": layers, "sliding_window": 1024}));
        let Estimate { profile, warnings, .. } = attempt(&hybrid, on("h100", 1)).unwrap();
        assert_near(profile.kv_tokens, 4 * full.kv_tokens, 0.1);
        assert!(profile.is_hybrid() && warnings[0].contains(word), "{warnings:?}");
    }
}

#[test]
fn hybrid_layers_get_the_pages_and_checkpoints_that_vllm_plans() {
    let layout = |more| {
        let profile = profile(&with(llama_8b(), more), on("h100", 1));
        [
            profile.page_tokens,
            profile.window_page_tokens,
            profile.window_tokens,
            profile.checkpoint_tokens,
        ]
    };
    let every = |period: usize, kind, layers| {
        Vec::from_iter((1..=layers).map(|n| if n % period == 0 { "full_attention" } else { kind }))
    };
    let gemma_4 = json!({"num_hidden_layers": 30, "layer_types": every(6, "sliding_attention", 30),
        "sliding_window": 1024, "head_dim": 256, "global_head_dim": 512, "num_global_key_value_heads": 2});
    assert_eq!(layout(gemma_4), [128, 64, 1024, 10 * 1024]);
    let qwen_3_5 = json!({"num_hidden_layers": 64, "layer_types": every(4, "linear_attention", 64),
        "head_dim": 256, "num_key_value_heads": 4, "linear_num_value_heads": 48,
        "linear_key_head_dim": 128, "linear_value_head_dim": 128});
    assert_eq!(layout(qwen_3_5), [832, 0, 0, 3 * 832]);
    // Its 27 windows are padded to 6 groups of 5.
    let uneven = json!({"layer_types": every(6, "sliding_attention", 32), "sliding_window": 512});
    assert_eq!(layout(uneven), [64, 0, 512, 6 * 512]);
}

#[test]
fn layers_that_share_kv_are_counted_once_and_each_layers_embeddings_take_room() {
    let layers = [&["sliding_attention"; 5][..], &["full_attention"]].concat().repeat(7);
    let gemma_4_e4b = json!({"hidden_size": 2560, "intermediate_size": 10_240, "num_hidden_layers": 42,
        "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256, "global_head_dim": 512,
        "num_kv_shared_layers": 18, "sliding_window": 512, "layer_types": layers, "vocab_size": 262_144,
        "hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262_144,
        "tie_word_embeddings": true});
    assert_near(profile(&gemma_4_e4b, on("h100", 1)).kv_tokens, 3_430_000, 0.15);
    assert_near(profile(&gemma_4_e4b, on("l4", 1)).kv_tokens, 276_000, 0.15);
}

#[test]
fn a_mamba_hybrid_has_experts_only_in_the_layers_that_its_pattern_names() {
    let pattern = "MEMEM*E".repeat(5) + "MEMEMEM*EMEMEMEME";
    let config = json!({"hidden_size": 2688, "num_hidden_layers": 52, "num_attention_heads": 32,
        "num_key_value_heads": 2, "head_dim": 128, "n_routed_experts": 128, "n_shared_experts": 1,
        "num_experts_per_tok": 6, "moe_intermediate_size": 1856, "intermediate_size": 1856,
        "mlp_hidden_act": "relu2", "vocab_size": 131_072, "hybrid_override_pattern": pattern});
    let model = Model::of(&Config::parse(&config.to_string()).unwrap(), &on("h100", 1)).unwrap();
    assert_near(model.weight_bytes() / GIBIBYTE, 59, 0.05);
}

#[test]
fn a_config_is_read_as_python_writes_it_and_under_each_familys_names() {
    let plain = profile(&qwen3_30b(), on("h100", 1));
    let renamed = qwen3_30b().to_string().replace("num_experts_per_tok", "top_k_experts");
    let text = format!(r#"{{"time_step_limit": [0.0, Infinity], "text_config": {renamed}}}"#);
    assert_eq!(estimate(&Config::parse(&text).unwrap(), &on("h100", 1)).unwrap().profile, plain);
}

#[test]
fn reading_experts_stops_growing_once_a_batch_reaches_them_all() {
    let profile = profile(&qwen3_30b(), on("h100", 1));
    let growth = |from: u32| profile.step_seconds(from + 4, 0.0) - profile.step_seconds(from, 0.0);
    assert!(growth(200) < growth(1) / 10.0);
}

#[test]
fn fewer_bits_and_more_memory_enlarge_the_pool() {
    let pool = |deployment| f64::from(profile(&llama_8b(), deployment).kv_tokens);
    let h100 = on("h100", 1);
    let token_bytes = 131_072.0;
    let plain = pool(h100);
    assert_near(pool(Deployment { kv_dtype: KvDtype::Fp8, ..h100 }), 2.0 * plain, 0.001);
    let fp8 = pool(Deployment { quantization: Some(Quantization::Fp8), ..h100 });
    assert_near((fp8 - plain) * token_bytes, 6.98e9, 0.01);
    let more = pool(Deployment { memory_utilization: 0.95, ..h100 });
    assert_near((more - plain) * token_bytes, 0.05 * 79.2 * GIBIBYTE, 0.01);
    let tier = profile(&llama_8b(), Deployment { offload_gib: Some(128.0), ..h100 });
    assert_eq!(tier.offload_tokens, 1 << 20);
}

#[test]
fn quantised_weights_are_counted_at_their_size_or_else_refused() {
    let bits = |scheme: Value| {
        let config = Config::parse(&json!({"quantization_config": scheme}).to_string()).unwrap();
        precision::Precision::of(&config, None, false).ok().map(|formats| formats.dense.bits)
    };
    assert_eq!(bits(json!({"config_groups": {"a": {"weights": {"num_bits": 4}}}})), Some(4.0));
    assert_eq!(bits(json!({"quant_method": "awq", "bits": 4, "group_size": 128})), Some(4.125));
    assert_eq!(bits(json!({"quant_method": "fp8"})), Some(8.0));
    assert_eq!(bits(json!({"quant_method": "mxfp4"})), Some(4.25), "it has no experts");
    assert_eq!(bits(json!({"quant_method": "other"})), None);
}

#[test]
fn a_model_that_does_not_fit_or_is_not_described_is_refused() {
    let refusal = |config| attempt(&config, on("l40s", 1)).unwrap_err().to_string();
    assert!(refusal(qwen3_30b()).contains("--tensor-parallel-size"));
    assert!(refusal(json!({})).contains("`hidden_size`"));
}

#[test]
fn gemma_3_takes_the_defaults_that_its_config_leaves_out() {
    let config = json!({"model_type": "gemma3", "text_config": {"model_type": "gemma3_text",
        "hidden_size": 2560, "intermediate_size": 10_240, "num_hidden_layers": 34, "sliding_window": 1024}});
    let model = Model::of(&Config::parse(&config.to_string()).unwrap(), &on("h100", 1)).unwrap();
    assert_near(model.weight_bytes(), 2.0 * 3.88e9, 0.01);
    assert_eq!(profile(&config, on("h100", 1)).max_model_len, 131_072);
}

#[test]
fn a_context_length_that_vllm_would_refuse_or_that_is_unknown_is_a_warning() {
    let warnings = |more, gpus, max_model_len| {
        let mut deployment = on("h100", gpus);
        deployment.sizes.max_model_len = max_model_len;
        attempt(&with(qwen3_32b(), more), deployment).unwrap().warnings.concat()
    };
    let plain = json!({"max_position_embeddings": 40_960});
    let yarn = json!({"rope_scaling": {"factor": 4.0, "original_max_position_embeddings": 32_768}});
    assert_eq!(warnings(plain.clone(), 2, None), "");
    assert_eq!(warnings(with(plain.clone(), yarn), 2, Some(131_072)), "");
    assert!(warnings(plain.clone(), 2, Some(131_072)).contains("RoPE scaling"));
    assert!(warnings(plain, 1, None).contains("the KV pool holds a request of only"));
    assert!(warnings(json!({}), 2, None).contains("no context length"));
}

#[test]
fn kv_heads_must_divide_over_the_gpus_or_be_copied_evenly() {
    let config = with(llama_8b(), json!({"num_attention_heads": 96, "head_dim": 128}));
    let splits = |gpus| attempt(&config, on("h100", gpus)).unwrap().uneven_split.is_none();
    assert_eq!([3, 4, 5, 12, 16].map(splits), [false, true, false, false, true]);
}

proptest! {
    #![proptest_config(crate::seeded_cases(300))]

    #[test]
    fn any_numbers_give_a_profile_that_reads_back_or_a_refusal(
        changes in proptest::collection::vec(
            (0..14_usize, proptest::sample::select(&[-1.0, 0.0, 0.5, 1.0, 7.0, 4096.0, 1e9, 1e300])),
            1..4,
        ),
    ) {
        let more = json!({"sliding_window": 0, "kv_lora_rank": 0, "full_attention_interval": 0,
            "max_position_embeddings": 0, "first_k_dense_replace": 0});
        let mut config = with(qwen3_30b(), more);
        for (key, value) in changes {
            *config.as_object_mut().unwrap().values_mut().nth(key).unwrap() = json!(value);
        }
        if let Ok(Estimate { profile, .. }) = attempt(&config, on("b200", 2)) {
            prop_assert_eq!(Profile::from_toml(&profile.to_toml()).unwrap().kv_tokens, profile.kv_tokens);
        }
    }
}
