use crate::support::{QUICK_PROFILE, Scratch};

#[test]
fn a_measured_profile_has_the_workers_sizes_and_runs_in_the_simulator() {
    let here = Scratch::new();
    let workers = here.mocks(1, "--profile quick.toml --speed 4");
    let command = format!(
        "calibrate --url {} --max-model-len 600 --max-sequences 4 --out worker.toml",
        workers.urls[0]
    );
    assert!(here.succeeds(&command).stdout.contains("probes that were not fitted"));
    let profile: toml::Table = here.text("worker.toml").parse().unwrap();
    assert_eq!(
        (profile["kv_tokens"].as_integer(), profile["page_tokens"].as_integer()),
        (Some(100_000), Some(16))
    );
    assert!(profile["description"].as_str().unwrap().starts_with("Measured (mock)"));
    here.succeeds("compare --profile worker.toml --sessions 3 --fit-tokens 600 --policy sticky --repeats 1 --dispatch-mode tracets");
    here.fails(&command, 2, "exists already");
}

#[test]
fn a_workers_cpu_tier_and_block_size_are_read_and_a_load_is_timed() {
    let here = Scratch::new();
    let small = QUICK_PROFILE.replace("kv_tokens = 100000", "kv_tokens = 2048");
    here.write("tier.toml", small + "offload_tokens = 20000\npage_tokens = 32\n");
    let workers = here.mocks(1, "--profile tier.toml --speed 4");
    let flags = "--max-model-len 600 --max-sequences 4 --out worker.toml";
    let said = here.succeeds(&format!("calibrate --url {} {flags}", workers.urls[0])).stderr;
    assert!(said.contains("to time a load") && !said.contains("is a guess"), "{said}");
    let profile: toml::Table = here.text("worker.toml").parse().unwrap();
    let sizes = ["offload_tokens", "page_tokens"].map(|key| profile[key].as_integer());
    assert_eq!(sizes, [Some(20_000), Some(32)]);
}

#[test]
fn a_hybrid_workers_layout_and_its_real_pool_are_found_by_probing() {
    for layout in [[100_032, 192, 0, 0, 576], [100_096, 128, 64, 256, 1024]] {
        let here = Scratch::new();
        let keys = [
            "kv_tokens",
            "page_tokens",
            "window_page_tokens",
            "window_tokens",
            "checkpoint_tokens",
        ];
        let lines = keys.iter().zip(layout).map(|(key, value)| format!("{key} = {value}\n"));
        here.write(
            "hybrid.toml",
            QUICK_PROFILE.replace("kv_tokens = 100000\n", &String::from_iter(lines)),
        );
        let workers = here.mocks(1, "--profile hybrid.toml --speed 4");
        let flags = "--max-model-len 1500 --max-sequences 1 --out worker.toml";
        here.succeeds(&format!("calibrate --url {} {flags}", workers.urls[0]));
        let profile: toml::Table = here.text("worker.toml").parse().unwrap();
        let found = keys.map(|key| profile.get(key).and_then(toml::Value::as_integer).unwrap_or(0));
        assert_eq!(found, layout);
    }
}

#[test]
fn an_estimated_profile_is_labelled_as_one() {
    let here = Scratch::new();
    let config = r#"{"hidden_size":4096,"num_hidden_layers":32,"num_attention_heads":32,"num_key_value_heads":8,
        "intermediate_size":14336,"vocab_size":128256,"max_position_embeddings":131072}"#;
    here.write("config.json", config);
    here.fails("calibrate --model-config config.json --out guess.toml", 2, "--gpu");
    here.succeeds("calibrate --model-config config.json --gpu-model H100 --out guess.toml");
    assert!(here.text("guess.toml").contains("Estimate, not measured"));
}
