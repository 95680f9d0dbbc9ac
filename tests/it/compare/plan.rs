use super::with_trace;
use crate::support::{QUICK_PROFILE, Scratch};

const PLAN: &str = "plan --trace trace.jsonl --model-config config.json --gpu-model l4";
const CONFIG: &str = r#"{"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32,
    "num_key_value_heads": 8, "intermediate_size": 14336, "vocab_size": 128256}"#;

fn with_a_model() -> Scratch {
    let here = with_trace(20);
    here.write("config.json", CONFIG);
    here
}

#[test]
fn a_comparison_confirms_the_plan_and_refutes_a_worker_less() {
    let here = with_a_model();
    let said =
        here.succeeds(&format!("{PLAN} --tensor-parallel-size 1,2 --slo-ttft-ms 1500 --out plan"));
    let plan = here.json("plan/plan.json");
    let best = &plan["options"][0];
    let (workers, policy) = (best["workers"].as_u64().unwrap(), best["policy"].as_str().unwrap());
    assert!(
        said.stdout.starts_with(&format!("{} L4s: {workers} workers", best["gpus"])),
        "{said:?}"
    );
    assert!(said.stdout.contains("vllm serve") && said.stdout.contains("warmlane serve"));

    let compared = here.succeeds(&format!(
        "compare --trace trace.jsonl --profile plan/{} --policy {policy} --slo-ttft-ms 1500 \
         --dispatch-mode thinktime --repeats 3 --sweep workers={},{workers} --out check",
        best["profile"].as_str().unwrap(),
        workers - 1,
    ));
    let limit = &here.json("check/sweep.json")["slo_limit"]["thinktime"][policy];
    assert_eq!(limit["value"], workers as f64);
    let pages = [here.text("plan/index.html"), here.text("check/index.html")];
    for text in
        [said.stdout + &said.stderr, compared.stdout + &compared.stderr].iter().chain(&pages)
    {
        assert!(text.contains("estimated, not measured"));
    }
}

#[test]
fn an_slo_that_no_fleet_can_meet_is_answered_with_what_a_request_takes_alone() {
    let here = with_a_model();
    let said = here.succeeds(&format!("{PLAN} --slo-ttft-ms 5 --out plan")).stdout;
    assert!(said.starts_with("No fleet") && said.contains("even alone"), "{said}");
    assert_eq!(here.json("plan/plan.json")["options"], serde_json::json!([]));
    here.fails(PLAN, 2, "--slo-ttft-ms");
}

#[test]
fn every_listed_profile_can_be_planned_with() {
    let here = with_trace(4);
    let listed = here.succeeds("profiles").stdout;
    let names =
        Vec::from_iter(listed.lines().filter_map(|line| Some(line.split_once(": a KV")?.0)));
    assert!(names.contains(&"qwen3-32b-2xh100"));
    let flags = format!("--profile {} --slo-ttft-ms 5000", names.join(","));
    here.succeeds(&format!("plan --trace trace.jsonl {flags} --out plan"));
    assert_eq!(here.json("plan/plan.json")["options"][0]["gpus"], 1);
}

#[test]
fn its_commands_start_the_fleet_that_was_simulated() {
    let here = with_a_model();
    here.write("my policy.toml", "score = 'requests'");
    here.succeeds(&format!(
        "{PLAN} --tensor-parallel-size 2 --kv-cache-dtype bfloat16 --offload-gib-per-gpu 0 \
         --policy 'my policy.toml' --slo-ttft-ms 60000 --out plan"
    ));
    let plan = here.json("plan/plan.json");
    let [worker, router] = [0, 1].map(|line| plan["commands"][line].as_str().unwrap());
    assert!(worker.contains("--tensor-parallel-size 2 ") && worker.contains("dtype bfloat16"));
    assert_eq!(router, "warmlane serve --policy 'my policy.toml' --worker-urls URL");
    assert_eq!(plan["pass_rate"], 1.0);
}

#[test]
fn a_model_that_no_node_holds_is_spread_over_nodes() {
    let here = with_a_model();
    let larger = CONFIG.replace(r#"layers": 32"#, r#"layers": 480"#);
    here.write("config.json", larger);
    here.succeeds(&format!("{PLAN} --policy llmd --slo-ttft-ms 1000000 --out plan"));
    let plan = here.json("plan/plan.json");
    assert_eq!(plan["options"][0]["gpus_per_worker"], 16);
    assert!(plan["ruled_out"][3]["reason"].as_str().unwrap().contains("no room for KV"), "{plan}");
}

#[test]
fn a_flag_that_would_be_ignored_and_a_file_that_would_be_replaced_are_refused() {
    let here = with_trace(4);
    let command = "plan --trace trace.jsonl --profile h20 --slo-ttft-ms 5000";
    here.fails(&format!("{command} --offload-gib-per-gpu 64"), 2, "--offload-gib-per-gpu");
    here.fails(&format!("{command} --gpu-model h100"), 2, "--gpu-model");
    here.write("mine/worker-1.toml", "mine");
    here.fails(&format!("{command} --out mine"), 2, "worker-1.toml");
    assert_eq!(here.text("mine/worker-1.toml"), "mine");
}

#[test]
fn prompts_far_longer_than_a_profile_was_measured_with_are_warned_of() {
    let here = with_trace(3);
    for (measured, is_extrapolated) in [(500, true), (1000, false)] {
        here.write("worker.toml", format!("{QUICK_PROFILE}longest_measured_prompt = {measured}"));
        for command in ["plan --slo-ttft-ms 5000", "compare --repeats 1 --skip-figures"] {
            let flags = "--trace trace.jsonl --profile worker.toml --policy llmd";
            let said = here.succeeds(&format!("{command} {flags}")).stderr;
            assert_eq!(said.contains("trace's, which reach 1280"), is_extrapolated, "{said}");
        }
    }
}
