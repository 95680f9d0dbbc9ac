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
    let workers = best["workers"].as_u64().unwrap();
    let policy = best["policy"].as_str().unwrap();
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

/// A worker whose pool holds one request of `steady_traffic`, which then takes about a second.
fn with_a_narrow_worker() -> Scratch {
    let here = Scratch::new();
    here.write(
        "worker.toml",
        "gpus = 2\nkv_tokens = 1600\nmax_model_len = 1600\nstep_tokens = 8192\nmax_sequences = 1\n\
         front = 0.0\nfront_per_token = 0.0\nstep = 0.01\ndecode_per_request = 0.0\n\
         decode_per_context_token = 0.0\nprefill_per_token = 1e-6\nprefill_per_token_squared = 0.0\n",
    );
    here
}

/// Requests come 0.4 s apart, so it takes three such workers to keep up. One in 25 is chat's.
fn steady_traffic() -> String {
    let row = |n: u32| {
        let tenant = if n % 25 == 24 { "chat" } else { "agents" };
        let row = serde_json::json!({"chat_id": n, "timestamp": 0.4 * f64::from(n),
            "input_length": 1000, "output_length": 100, "tenant": tenant});
        format!("{row}\n")
    };
    (0..100).map(row).collect()
}

const NARROW: &str = "plan --trace trace.jsonl --profile worker.toml --policy least_requests";

#[test]
fn a_fleet_must_keep_up_though_only_tpot_is_limited_and_a_lost_worker_is_priced() {
    let here = with_a_narrow_worker();
    here.write("trace.jsonl", steady_traffic());
    let said = here.succeeds(&format!("{NARROW} --slo-tpot-ms 50 --out plan")).stdout;
    let plan = here.json("plan/plan.json");
    assert_eq!(plan["options"][0]["workers"], 3, "{said}");
    assert_eq!(plan["with_one_lost"]["pass_rate"], 1.0);
    assert_eq!(plan["with_one_lost"]["keeps_up"], false);
    assert_eq!(plan["with_a_spare"]["gpus"], 8);
    assert!(said.contains("fell behind") && said.contains("takes 8 GPUs: 4 workers"), "{said}");
}

#[test]
fn a_small_tenants_own_limit_is_not_hidden_by_the_others() {
    let here = with_a_narrow_worker();
    here.write("trace.jsonl", steady_traffic());
    let plan =
        |limits: &str| here.succeeds(&format!("{NARROW} --tenant-slo-ttft-ms {limits}")).stdout;
    assert!(plan("chat=2000,agents=60000").starts_with("6 GPUs"));
    let said = plan("chat=1,agents=60000");
    assert!(said.starts_with("No fleet") && said.contains("from the tenant chat"), "{said}");
    here.fails(&format!("{NARROW} --tenant-slo-ttft-ms chat=1,chat=2"), 2, "`chat` is given one");
    here.fails(&format!("{NARROW} --tenant-slo-ttft-ms chta=1"), 2, "no tenant `chta`");
    here.fails(&format!("{NARROW} --tenant-slo-ttft-ms 1"), 2, "NAME=MS");
}

#[test]
fn requests_of_a_warm_up_that_are_too_slow_even_alone_rule_no_worker_out() {
    let here = with_a_narrow_worker();
    here.write("worker.toml", here.text("worker.toml").replace("1e-6", "1e-3"));
    // An agent's first turn takes a second to prefill, and its 9 others, from 6 s on, hit the cache.
    let turn = |n: u32| {
        let row = serde_json::json!({"session_id": 0, "chat_id": n, "timestamp": 5 * n,
            "parent_chat_id": i64::from(n) - 1, "time_to_parent_chat": 5, "input_length": 1025,
            "output_length": 2, "block_size": 512, "hash_ids": [1, 2, 3 + n]});
        format!("{row}\n")
    };
    here.write("trace.jsonl", String::from_iter((0..10).map(turn)));
    let command =
        "plan --trace trace.jsonl --profile worker.toml --policy sticky --slo-ttft-ms 500";
    let plan = |flags| here.succeeds(&format!("{command} {flags}")).stdout;
    assert!(plan("").starts_with("No fleet"));
    assert!(plan("--warmup-secs 5.5").starts_with("2 GPUs"));
    assert!(plan("--warmup-secs 1000").contains("leaves no request to judge"));
}

#[test]
fn agents_that_starve_are_not_hidden_by_those_that_are_served() {
    let here = with_a_narrow_worker();
    // One agent's 200 short turns pass, but for the two that wait 15 s behind another's long ones.
    let turns = |session: u32, turns: u32, output: u32| {
        (0..turns).map(move |turn| {
            let row = serde_json::json!({"session_id": session, "timestamp": 0, "delay": 0,
                "input_length": 10 + turn, "output_length": output});
            format!("{row}\n")
        })
    };
    here.write("trace.jsonl", String::from_iter(turns(0, 2, 1500).chain(turns(1, 200, 2))));
    let compare = "compare --trace trace.jsonl --profile worker.toml --policy least_requests \
        --dispatch-mode thinktime --slo-ttft-ms 1000 --workers 1 --repeats 1 --skip-figures --out one";
    here.succeeds(compare);
    let verdict = &here.json("one/verdict.json")["thinktime"];
    let mean = |key: &str| verdict[key]["policies"]["least_requests"]["mean"].as_f64().unwrap();
    assert!(mean("slo_pass_rate") > 0.95 && mean("slo_stalled_share") > 0.3, "{verdict}");
    assert_eq!(here.json("one/capacity.json")["rows"][0]["fewest_workers"]["value"], 2.0);
    here.succeeds(&format!("{NARROW} --slo-ttft-ms 1000 --out plan"));
    assert_eq!(here.json("plan/plan.json")["options"][0]["workers"], 2);
}

#[test]
fn a_chunk_limit_is_chosen_where_it_saves_a_worker() {
    let here = with_a_narrow_worker();
    let wide = here
        .text("worker.toml")
        .replace("1600", "100000")
        .replace("sequences = 1", "sequences = 64");
    here.write("worker.toml", wide.replace("1e-6", "1e-4"));
    // Short prompts keep coming through a prefill of 6 s, in steps of 0.8 s or of 0.05 s.
    let row = |n: u32| {
        let row = serde_json::json!({"chat_id": n, "timestamp": 0.2 * f64::from(n),
            "input_length": if n == 5 { 60_000 } else { 20 }, "output_length": 50});
        format!("{row}\n")
    };
    here.write("trace.jsonl", String::from_iter((0..60).map(row)));
    let flags =
        "--policy leastwork --long-prefill-token-threshold 512 --slo-ttft-ms 500 --out plan";
    let said =
        here.succeeds(&format!("plan --trace trace.jsonl --profile worker.toml {flags}")).stdout;
    assert!(said.starts_with("2 GPUs: 1 worker of worker, chunks of 512"), "{said}");
    assert!(said.contains("Without a chunk limit") && said.contains("nothing is served"), "{said}");
    assert!(
        here.text("plan/worker-1-chunk512.toml").contains("long_prefill_token_threshold = 512")
    );
}
