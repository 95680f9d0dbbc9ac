//! `--prefill-workers`, and what `plan` and `calibrate` say of a split.

use serde_json::Value;

use super::with_trace;
use crate::support::Scratch;

const COMPARE: &str = "compare --trace trace.jsonl --workers 3 --policy round_robin --repeats 1 \
    --dispatch-mode thinktime --skip-figures";

fn prefill_workers(here: &Scratch, folder: &str) -> Vec<Value> {
    let lines = here.text(&format!("{folder}/runs/thinktime/round_robin/0/requests.jsonl"));
    let records = lines.lines().map(|line| line.parse::<Value>().unwrap());
    let sound = records.inspect(|record| assert!(record["error"].is_null(), "{record}"));
    let mut workers = Vec::from_iter(sound.map(|record| record["prefill_worker"].clone()));
    workers.sort_by_key(Value::to_string);
    workers.dedup();
    workers
}

#[test]
fn prefill_workers_can_be_swept_and_run_on_the_mock() {
    let here = with_trace(6);
    here.succeeds(&format!("{COMPARE} --sweep prefill_workers=0,1,2 --out sweep"));
    let at = |workers| prefill_workers(&here, &format!("sweep/prefill_workers-{workers}"));
    assert_eq!(
        [at(0), at(1), at(2)],
        [vec![Value::Null], vec![0.into()], vec![0.into(), 1.into()]]
    );
    let mock =
        here.succeeds(&format!("{COMPARE} --prefill-workers 1 --fleet mock --speed 5 --out mock"));
    assert!(mock.stdout.contains("on 1 prefill and 2 decode workers"), "{}", mock.stdout);
    assert_eq!(prefill_workers(&here, "mock"), [0]);
    let explained = here.succeeds(&format!("{COMPARE} --prefill-workers 1 --explain 0")).stdout;
    for words in ["have its prompt computed", "pulled its KV from worker 0"] {
        assert!(explained.contains(words), "{explained}");
    }
    here.fails(&format!("{COMPARE} --prefill-workers 3"), 2, "leaves none");
    here.fails(&format!("{COMPARE} --prefill-profile h20"), 2, "needs --prefill-workers");
}

#[test]
fn calibrate_times_a_transfer() {
    let here = Scratch::new();
    here.write(
        "linked.toml",
        format!("{}transfer_per_token = 1e-3\n", crate::support::QUICK_PROFILE),
    );
    let mocks = here.mocks(2, "--profile linked.toml");
    let urls = format!("--prefill-url {} --url {}", mocks.urls[0], mocks.urls[1]);
    here.succeeds(&format!(
        "calibrate {urls} --max-model-len 400 --max-sequences 1 --out out.toml"
    ));
    let profile: toml::Table = here.text("out.toml").parse().unwrap();
    assert!(profile["transfer_per_token"].as_float() > Some(1e-4), "{profile}");
}

#[test]
fn a_plan_splits_only_where_that_saves_gpus() {
    let here = Scratch::new();
    let row = |n: u32| {
        let ids = Vec::from_iter(n * 100..n * 100 + 8);
        let row = serde_json::json!({"timestamp": n * 700, "input_length": 4096, "output_length": 200, "hash_ids": ids});
        format!("{row}\n")
    };
    here.write("documents.jsonl", String::from_iter((0..150).map(row)));
    let plan = |link: &str| {
        let profile = crate::support::QUICK_PROFILE
            .replace("1e-6", "2e-4")
            .replace("step = 0.001", "step = 0.02");
        here.write("worker.toml", format!("{profile}gpus = 1\ntransfer_per_token = {link}\n"));
        let flags = "--policy leastdelay --long-prefill-token-threshold 0 --slo-ttft-ms 3000 --slo-tpot-ms 22";
        let printed = here.succeeds(&format!(
            "plan --trace documents.jsonl --profile worker.toml {flags} --out {link}"
        ));
        (here.json(&format!("{link}/plan.json"))["options"][0].clone(), printed.stdout)
    };
    let (fast, printed) = plan("1e-6");
    assert!(
        fast["prefill_workers"].as_u64() > Some(0) && printed.contains("--prefill"),
        "{printed}"
    );
    let (slow, printed) = plan("1e-2");
    assert!(slow["prefill_workers"] == 0 && printed.contains("saves no GPUs"), "{printed}");
    assert!(fast["gpus"].as_u64() < slow["gpus"].as_u64());
}
