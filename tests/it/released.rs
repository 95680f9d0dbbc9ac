//! What a release stored still opens, and its flags and metrics still exist. `tests/released/` has
//! each release's own files, which are never edited.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Value, json};

use crate::rig::*;
use crate::support::Scratch;

const RELEASES: [&str; 2] = ["0.1.0", "0.2.0"];

fn with_release(version: &str) -> Scratch {
    let here = Scratch::new();
    let release = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/released").join(version);
    for entry in walkdir::WalkDir::new(&release).into_iter().map(Result::unwrap) {
        if let Ok(bytes) = std::fs::read(entry.path()) {
            here.write(entry.path().strip_prefix(&release).unwrap().to_str().unwrap(), bytes);
        }
    }
    here
}

/// Later releases may add keys, and may round a figure's last digits differently.
#[track_caller]
fn assert_keeps(then: &Value, now: &Value, path: &str) {
    match (then, now) {
        (Value::Object(then), Value::Object(now)) => then.iter().for_each(|(key, value)| {
            let path = format!("{path}.{key}");
            assert_keeps(value, now.get(key).unwrap_or_else(|| panic!("{path} is gone")), &path);
        }),
        (Value::Array(then), Value::Array(now)) if then.len() == now.len() => {
            then.iter().zip(now).for_each(|(then, now)| assert_keeps(then, now, path));
        }
        (Value::Number(then), Value::Number(now)) => {
            let then = then.as_f64().unwrap();
            let now = now.as_f64().unwrap();
            assert!((then - now).abs() <= 1e-9 * then.abs(), "{path} was {then}, and is {now}");
        }
        _ => assert_eq!(then, now, "{path}"),
    }
}

/// Deletes a folder's reports, and has `report` make them again from its runs.
#[track_caller]
fn assert_rebuilds(version: &str, folder: &str, reports: &[&str]) {
    let here = with_release(version);
    let take = |file: &str| {
        let file = format!("{folder}/{file}");
        let text = here.text(&file);
        std::fs::remove_file(here.path(&file)).unwrap();
        (file, text)
    };
    let stored = Vec::from_iter(reports.iter().copied().map(take));
    let (summary, estimates) = take("summary.csv");
    here.succeeds(&format!("report {folder}"));
    for (file, then) in stored {
        let then = serde_json::from_str(&then).unwrap();
        assert_keeps(&then, &here.json(&file), &format!("{version}/{file}"));
    }
    let rebuilt = here.text(&summary);
    for line in estimates.lines() {
        assert!(rebuilt.lines().any(|kept| kept == line), "{version}/{summary}: {line}");
    }
}

#[test]
fn run_folders_rebuild_to_the_same_figures() {
    for version in RELEASES {
        assert_rebuilds(version, "comparison", &["thinktime.json", "verdict.json"]);
        assert_rebuilds(version, "replay", &["report.json"]);
    }
}

#[test]
fn a_sweep_rebuilds_to_the_same_figures() {
    let reports = [
        "sweep.json",
        "think_scale-1/thinktime.json",
        "think_scale-1/verdict.json",
        "think_scale-2/thinktime.json",
        "think_scale-2/verdict.json",
    ];
    assert_rebuilds("0.2.0", "sweep", &reports);
}

#[test]
fn a_plans_fleet_rebuilds_and_its_worker_gives_a_plan_with_the_same_keys() {
    assert_rebuilds("0.2.0", "plan/fleet", &["thinktime.json", "verdict.json"]);
    let here = with_release("0.2.0");
    assert_opens_whole(&here, "trace.jsonl", "plan/worker-1.toml");
    here.succeeds(
        "plan --profile plan/worker-1.toml --trace trace.jsonl --slo-ttft-ms 10000 --out again",
    );
    let [then, now] = ["plan", "again"].map(|run| here.json(&format!("{run}/plan.json")));
    assert_has_keys(&then, &now, "plan.json");
    assert_has_keys(&then["options"][0], &now["options"][0], "an option of plan.json");
    assert_keeps(&then["trace"], &now["trace"], "trace");
}

#[track_caller]
fn assert_has_keys(then: &Value, now: &Value, what: &str) {
    for key in then.as_object().unwrap().keys() {
        assert!(now.get(key).is_some(), "{what}: {key}");
    }
}

#[test]
fn traces_and_policies_give_the_figures_that_they_gave() {
    for (version, of_leastwork) in [("0.1.0", "comparison"), ("0.2.0", "sweep/think_scale-1")] {
        let here = with_release(version);
        here.succeeds(
            "compare --trace trace.jsonl --workers 2 --policy leastwork,formula.toml \
             --dispatch-mode thinktime --repeats 1 --skip-figures --out again",
        );
        let report = |folder, policy| here.json(&format!("{folder}/thinktime.json"))[policy].take();
        let [then, now] = [of_leastwork, "again"].map(|folder| report(folder, "leastwork"));
        for key in ["ttft_ms", "e2e_ms", "apc"] {
            assert_keeps(&then[key], &now[key], &format!("{version}: {key}"));
        }
        assert_eq!(report("again", "formula")["n_ok"], report("comparison", "formula")["n_ok"]);
    }
}

/// Every row of the trace is served, and every key of the profile is used.
#[track_caller]
fn assert_opens_whole(here: &Scratch, trace: &str, profile: &str) {
    here.succeeds(&format!(
        "compare --trace {trace} --profile {profile} --workers 2 --policy sticky \
         --dispatch-mode tracets --repeats 1 --skip-figures --out out"
    ));
    assert_eq!(here.json("out/tracets.json")["sticky"]["n_ok"], here.text(trace).lines().count());
    let mut keys: Value = toml::from_str(&here.text(profile)).unwrap();
    keys.as_object_mut().unwrap().remove("version");
    let used = &here.json("out/runs/tracets/sticky/0/run.json")["settings"]["profiles"][0];
    assert_keeps(&keys, used, profile);
}

#[test]
fn recordings_and_profiles_open_whole() {
    for version in RELEASES {
        assert_opens_whole(&with_release(version), "recording.jsonl", "profile.toml");
    }
}

#[test]
fn bench_files_keep_their_keys() {
    for version in RELEASES {
        let here = with_release(version);
        let mocks = here.mocks(1, "--profile quick.toml");
        let sizes = "--requests 4 --input-tokens 64 --output-tokens 4";
        here.succeeds(&format!("bench --url {} {sizes} --out again", mocks.urls[0]));
        for file in ["bench.json", "vllm-bench.json"] {
            let [then, now] = ["bench", "again"].map(|run| here.json(&format!("{run}/{file}")));
            assert_has_keys(&then, &now, &format!("{version}/{file}"));
        }
    }
}

#[test]
fn flags_exist() {
    let mut helps = BTreeMap::new();
    for version in RELEASES {
        let here = with_release(version);
        for line in here.text("flags.txt").lines() {
            let (command, flag) = line.rsplit_once(' ').unwrap();
            let help = helps
                .entry(command.to_owned())
                .or_insert_with(|| here.succeeds(&format!("help {command}")));
            assert!(help.stdout.split_whitespace().any(|word| word == flag), "{version}: {line}");
        }
    }
    assert!(helps.len() > 8);
}

fn completion() -> Request {
    post(COMPLETIONS, json!({"prompt": [1, 2], "max_tokens": 3, "stream": true}))
}

#[test]
fn configs_serve_with_every_metric_of_the_same_type() {
    for version in RELEASES {
        let here = with_release(version);
        let mocks = here.mocks(1, "--profile quick.toml");
        let names = here.text("metrics.txt");
        let flags = format!("--worker-urls {} --record recording.jsonl", mocks.urls[0]);
        let router = Router::start(here, &format!("serve --config serve.toml {flags}"));
        router.served_by(&completion());
        for line in names.lines() {
            let declaration = format!("# TYPE {line}\n");
            until(line, || router.admin(&get("/metrics")).text().contains(&declaration));
        }
    }
}

#[test]
fn tenants_keep_their_keys_and_priorities_and_the_access_log_its_fields() {
    let here = with_release("0.2.0");
    let mocks = here.mocks(1, "--profile quick.toml");
    let stored = here.text("access.jsonl");
    let log = here.path("again.jsonl");
    let flags = "--tenants tenants.toml --access-log again.jsonl";
    let router = Router::start(here, &format!("serve --worker-urls {} {flags}", mocks.urls[0]));
    assert_eq!(router.send(&completion()).status, 401);
    for (key, tenant, priority) in [("key-a", "chat", -1), ("key-b", "batch", 0)] {
        router.served_by(&completion().bearer(key));
        let now = wait_for("its line in the access log", || {
            let text = std::fs::read_to_string(&log).ok()?;
            let mut lines = text.lines().flat_map(serde_json::from_str::<Value>);
            lines.find(|line| line["tenant"] == tenant)
        });
        assert_eq!(now["priority"], priority);
        for line in stored.lines() {
            assert_has_keys(&serde_json::from_str(line).unwrap(), &now, "the access log");
        }
    }
}
