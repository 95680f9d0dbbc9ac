use serde_json::{Value, json};

use crate::support::Scratch;

/// The hits of a turn that rewrites the last 5,000 of 20,000 tokens, and of one that only appends.
fn hits(layer_kind: &str, flags: &str) -> [u64; 2] {
    let here = Scratch::new();
    let config = json!({"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32,
        "num_key_value_heads": 8, "intermediate_size": 14_336, "vocab_size": 128_256,
        "sliding_window": 128, "layer_types": (["full_attention", layer_kind].repeat(16))});
    here.write("config.json", config.to_string());
    let row = |chat: i32, parent: i32, tokens: u32, ids: Vec<u32>| {
        let row = json!({"chat_id": chat, "parent_chat_id": parent, "timestamp": 30 * chat,
            "input_length": tokens, "output_length": 8, "block_size": 512, "hash_ids": ids});
        format!("{row}\n")
    };
    let rows = [
        row(0, -1, 20_400, (0..40).collect()),
        row(1, 0, 21_504, (0..30).chain(100..112).collect()),
        row(2, -1, 20_400, (200..240).collect()),
        row(3, 2, 21_504, (200..239).chain(300..303).collect()),
    ];
    here.write("trace.jsonl", rows.concat());
    here.succeeds("calibrate --model-config config.json --gpu-model h200 --max-model-len 32768 --out worker.toml");
    here.succeeds(&format!(
        "compare --trace trace.jsonl --profile worker.toml --workers 1 --policy leastwork \
         --dispatch-mode thinktime --repeats 1 --skip-figures --out out {flags}"
    ));
    let records = here.text("out/runs/thinktime/leastwork/0/requests.jsonl");
    let records: Vec<Value> = records.lines().map(|line| line.parse().unwrap()).collect();
    [1, 3].map(|index| records[index]["cached_tokens"].as_u64().unwrap())
}

#[test]
fn on_a_hybrid_model_a_rewrite_misses_and_an_append_hits_despite_its_partial_block() {
    assert_eq!(hits("sliding_attention", ""), [0, 20_352]);
    assert_eq!(hits("linear_attention", ""), [0, 20_160]);
}

#[test]
fn under_full_attention_a_rewrite_keeps_the_rest_and_appends_are_assumed_only_if_asked() {
    assert_eq!(hits("full_attention", ""), [15_360, 19_968]);
    assert_eq!(hits("full_attention", "--assume-appends"), [15_360, 20_400]);
}
