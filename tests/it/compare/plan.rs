use super::with_trace;
use crate::support::Scratch;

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
