//! What the verdict is about, and what is said beside it.

use serde_json::Value;

use super::with_trace;

const SMALL: &str = "compare --trace trace.jsonl --dispatch-mode thinktime --repeats 3 --workers 2";

#[test]
fn rank_by_picks_the_winner_and_may_change_on_resuming() {
    let here = with_trace(21);
    let command = format!("{SMALL} --policy round_robin,sticky --out out");
    let first = here.succeeds(&command);
    assert!(first.stdout.contains("E2E mean above the best"));

    let resumed = here.succeeds(&format!("{command} --resume --rank-by turns_moved"));
    assert!(resumed.stdout.contains("sticky wins: its share of turns moved is 100.0% below"));
    assert!(resumed.stderr.contains("serve --policy sticky"), "{}", resumed.stderr);
    assert_eq!(here.succeeds("report out").stdout, resumed.stdout);

    let swept =
        here.succeeds(&format!("{SMALL} --policy round_robin,sticky --rank-by apc --sweep load=1"));
    assert!(swept.stdout.contains("on hit rate, sticky wins at load 1"), "{}", swept.stdout);
}

#[test]
fn a_metric_that_is_unknown_or_would_not_be_measured_is_refused() {
    let here = with_trace(1);
    here.fails("compare --rank-by speed", 2, "ttft_p95, ttft_p99, ttft_max");
    here.fails("compare --rank-by goodput_rps", 2, "needs --slo-ttft-ms");
    here.fails("compare --rank-by sustained_decode_tps", 2, "needs --concurrent-sessions");
    assert!(!here.path("results").exists());
}

#[test]
fn a_working_set_larger_than_the_pools_is_stated() {
    let here = with_trace(20);
    let command = format!("{SMALL} --policy sticky --concurrent-sessions 5");
    assert!(!here.succeeds(&command).stdout.contains("exceeds"));
    let outcome = here.succeeds(&format!("{command} --kv-tokens 1500 --out out"));
    assert!(outcome.stdout.contains("exceeds the fleet's KV pools of 3000 tokens"));
    // Five sessions, each with a prompt of 512 to 1280 tokens.
    let mean = &here.json("out/thinktime.json")["sticky"]["working_set"]["mean_tokens"];
    assert!((4000.0..5500.0).contains(&mean.as_f64().unwrap()), "{mean}");
}

#[test]
fn dropping_most_of_a_trace_is_a_warning_beside_the_verdict() {
    let here = with_trace(9);
    let command = format!("{SMALL} --policy sticky --cut-sessions-at-tokens");
    assert!(!here.succeeds(&format!("{command} 1100")).stderr.contains("are left out"));
    let outcome = here.succeeds(&format!("{command} 700 --out out"));
    let warning = "requests are left out, since sessions end";
    assert!(outcome.stderr.contains("warning: 78% of the trace"), "{}", outcome.stderr);
    assert!(
        here.text("out/summary.md").contains(warning)
            && here.text("out/index.html").contains(warning)
    );
    assert!(here.succeeds("report out").stderr.contains(warning));
}

#[test]
fn a_folder_without_the_newer_keys_is_reported_and_resumed() {
    let here = with_trace(5);
    let command = format!("{SMALL} --policy random --out out");
    here.succeeds(&command);
    let verdict = here.json("out/verdict.json");
    for repeat in 0..3 {
        let file = format!("out/runs/thinktime/random/{repeat}/run.json");
        let mut run = here.json(&file);
        let forget = |object: &mut Value, keys: &[&str]| {
            keys.iter().for_each(|key| drop(object.as_object_mut().unwrap().remove(*key).unwrap()));
        };
        forget(&mut run["settings"], &["withheld", "token_timeout_secs", "rank_by"]);
        forget(&mut run["trace"], &["concurrent_sessions", "cut"]);
        forget(&mut run, &["pool_tokens", "working_set"]);
        here.write(&file, run.to_string());
    }
    for command in ["report out".to_owned(), format!("{command} --resume")] {
        here.succeeds(&command);
        let rebuilt = here.json("out/verdict.json");
        assert_eq!(rebuilt["thinktime"]["ttft_max"], verdict["thinktime"]["ttft_max"]);
        assert!(rebuilt["thinktime"]["working_set_peak"].is_null());
    }
}

#[test]
fn another_releases_runs_are_ranked_again_but_not_mixed_with_ours_unsaid() {
    let here = with_trace(5);
    let resumed = |policy: &str, flags: &str| {
        let command =
            format!("{} --policy {policy} --out {policy}", SMALL.replace("--repeats 3", ""));
        here.run(&format!("{command} --repeats 1"));
        let file = format!("{policy}/runs/thinktime/{policy}/0/run.json");
        let mut run = here.json(&file);
        run["warmlane"] = "0.2.0".into();
        if policy == "leastdelay" {
            run["definition"]["description"] = "As it was".into();
        }
        here.write(&file, run.to_string());
        here.run(&format!("{command} --resume {flags}"))
    };
    resumed("leastdelay", "--repeats 1 --rank-by ttft_p90").succeeded();
    resumed("leastdelay", "--repeats 2").failed(2, "`policy.description` was");
    assert!(resumed("random", "--repeats 2").succeeded().stderr.contains("by warmlane 0.2.0"));
}

#[test]
fn tenants_and_priorities_are_in_every_output_and_can_be_ranked_by() {
    let here = with_trace(12);
    let tagged = |(number, row): (usize, &str)| match number / 3 % 2 {
        0 => row.replace('}', r#","tenant":"<b>chat","priority":-1}"#),
        _ => row.replace('}', r#","tenant":"batch"}"#),
    };
    here.write(
        "trace.jsonl",
        String::from_iter(here.text("trace.jsonl").lines().enumerate().map(tagged)),
    );
    let command = format!("{SMALL} --policy round_robin,sticky --rank-by");
    let said = here.succeeds(&format!("{command} ttft_p99:priority=-1 --out out")).stdout;
    assert!(said.contains("TTFT p99 for priority -1") && said.contains("tenant batch"), "{said}");
    assert_eq!(here.json("out/verdict.json")["thinktime"]["e2e_mean:tenant=batch"]["repeats"], 3);
    assert!(here.text("out/summary.csv").contains(",ttft_p99:priority=-1,sticky,"));
    assert!(here.text("out/figs/tenants.svg").contains("E2E mean, tenant batch"));
    assert!(here.text("out/figs/priorities.svg").contains("TTFT p99, priority -1"));
    assert!(!here.text("out/index.html").contains("<b>chat"));
    here.fails(&format!("{command} e2e_mean:tenant=other"), 2, "some requests have tenant other");
    here.fails(&format!("{command} apc:tenant=batch"), 2, "may end in :tenant=NAME");
}
