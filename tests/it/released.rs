//! What was written against a release, or stored with one, keeps working. `tests/released/` has
//! each release's own files, which are never edited.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Value, json};

use crate::rig::*;
use crate::support::Scratch;

fn with_release() -> Scratch {
    let (here, root) = (Scratch::new(), Path::new(env!("CARGO_MANIFEST_DIR")));
    let release = root.join("tests/released/0.1.0");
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
            let (then, now) = (then.as_f64().unwrap(), now.as_f64().unwrap());
            assert!((then - now).abs() <= 1e-9 * then.abs(), "{path} was {then}, and is {now}");
        }
        _ => assert_eq!(then, now, "{path}"),
    }
}

#[test]
fn its_run_folders_rebuild_to_the_same_figures() {
    let here = with_release();
    let files = ["comparison/thinktime.json", "comparison/verdict.json", "replay/report.json"];
    let (stored, estimates) =
        (files.map(|file| here.json(file)), here.text("comparison/summary.csv"));
    files.iter().for_each(|file| std::fs::remove_file(here.path(file)).unwrap());
    here.succeeds("report comparison");
    here.succeeds("report replay");
    for (file, then) in files.iter().zip(stored) {
        assert_keeps(&then, &here.json(file), file);
    }
    let rebuilt = here.text("comparison/summary.csv");
    assert!(estimates.lines().all(|line| rebuilt.lines().any(|kept| kept == line)));
}

#[test]
fn its_trace_and_policy_give_the_figures_that_they_gave() {
    let here = with_release();
    here.succeeds(
        "compare --trace trace.jsonl --workers 2 --policy leastwork,formula.toml \
         --dispatch-mode thinktime --repeats 1 --skip-figures --out again",
    );
    let [then, now] =
        ["comparison", "again"].map(|run| here.json(&format!("{run}/thinktime.json")));
    for key in ["ttft_ms", "e2e_ms", "apc"] {
        assert_keeps(&then["leastwork"][key], &now["leastwork"][key], key);
    }
    assert_eq!(now["formula"]["n_ok"], then["formula"]["n_ok"]);
}

#[test]
fn its_recording_and_profile_open_whole() {
    let here = with_release();
    here.succeeds(
        "compare --trace recording.jsonl --profile profile.toml --workers 2 --policy sticky \
         --dispatch-mode tracets --repeats 1 --skip-figures --out out",
    );
    let rows = here.text("recording.jsonl").lines().count();
    assert_eq!(here.json("out/tracets.json")["sticky"]["n_ok"], rows);
    let mut profile: Value = toml::from_str(&here.text("profile.toml")).unwrap();
    profile.as_object_mut().unwrap().remove("version");
    let used = &here.json("out/runs/tracets/sticky/0/run.json")["settings"]["profiles"][0];
    assert_keeps(&profile, used, "profile");
}

#[test]
fn its_bench_files_keep_their_keys() {
    let here = with_release();
    let mocks = here.mocks(1, "--profile quick.toml");
    let sizes = "--requests 4 --input-tokens 64 --output-tokens 4";
    here.succeeds(&format!("bench --url {} {sizes} --out again", mocks.urls[0]));
    for file in ["bench.json", "vllm-bench.json"] {
        let [then, now] = ["bench", "again"].map(|run| here.json(&format!("{run}/{file}")));
        for key in then.as_object().unwrap().keys() {
            assert!(now.get(key).is_some(), "{file}: {key}");
        }
    }
}

#[test]
fn its_flags_exist() {
    let (here, mut helps) = (Scratch::new(), BTreeMap::new());
    for line in include_str!("../released/0.1.0/flags.txt").lines() {
        let (command, flag) = line.rsplit_once(' ').unwrap();
        let help =
            helps.entry(command).or_insert_with(|| here.succeeds(&format!("help {command}")));
        assert!(help.stdout.split_whitespace().any(|word| word == flag), "{line}");
    }
    assert!(helps.len() > 8);
}

#[test]
fn its_config_serves_with_every_metric_of_the_same_type() {
    let here = with_release();
    let (mocks, names) = (here.mocks(1, "--profile quick.toml"), here.text("metrics.txt"));
    let flags = format!("--worker-urls {} --record recording.jsonl", mocks.urls[0]);
    let router = Router::start(here, &format!("serve --config serve.toml {flags}"));
    router
        .served_by(&post(COMPLETIONS, json!({"prompt": [1, 2], "max_tokens": 3, "stream": true})));
    for line in names.lines() {
        until(line, || router.admin(&get("/metrics")).text().contains(&format!("# TYPE {line}\n")));
    }
}
