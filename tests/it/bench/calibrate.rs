use crate::support::Scratch;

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
fn an_estimated_profile_is_labelled_as_one() {
    let here = Scratch::new();
    let config = r#"{"hidden_size":4096,"num_hidden_layers":32,"num_attention_heads":32,"num_key_value_heads":8,
        "intermediate_size":14336,"vocab_size":128256,"max_position_embeddings":131072}"#;
    here.write("config.json", config);
    here.fails("calibrate --model-config config.json --out guess.toml", 2, "--gpu");
    here.succeeds("calibrate --model-config config.json --gpu-model H100 --out guess.toml");
    assert!(here.text("guess.toml").contains("Estimate, not measured"));
}
