use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process};

use super::with_trace;
use crate::rig::scripted::Reply;
use crate::rig::{Call, Fake, Fleet};
use crate::support::Process;

const SMALL: &str = "compare --trace trace.jsonl --dispatch-mode thinktime";

#[test]
fn a_mock_fleet_hits_as_its_simulation_does_and_report_sets_the_two_together() {
    let here = with_trace(8);
    let command = format!("{SMALL} --policy sticky,leastdelay --workers 2 --repeats 1");
    here.succeeds(&format!("{command} --fleet mock --speed 2 --out mock"));
    here.succeeds(&format!("{command} --out simulated"));
    let [mock, simulated] = ["mock", "simulated"]
        .map(|out| here.json(&format!("{out}/thinktime.json"))["sticky"].clone());
    assert_eq!(
        (&mock["source"], &mock["n_ok"], &mock["apc"]),
        (&"mock".into(), &24.into(), &simulated["apc"])
    );
    assert!(here.succeeds("report mock simulated").stdout.contains("mock beside simulated"));
    assert!(here.text("mock/agreement.md").contains("error %"));
}

#[test]
fn arms_on_lasting_workers_take_turns_and_each_starts_cold_and_idle() {
    let here = with_trace(6);
    let workers = here.mocks(2, "--profile quick.toml");
    let urls = workers.urls.join(" ");
    let outside = &workers.urls[1];
    let outcome = here.succeeds(&format!(
        "{SMALL} --worker-urls {urls} --policy sticky --router direct={outside} --repeats 2 --restart-command 'echo >> restarts' --out out"
    ));
    let order =
        outcome.stderr.lines().filter_map(|line| line.strip_prefix("running ")?.split(' ').next());
    assert_eq!(Vec::from_iter(order), ["sticky", "direct", "direct", "sticky"]);
    assert_eq!(here.text("restarts").len(), 4);

    let reports = here.json("out/thinktime.json");
    for report in reports.as_object().unwrap().values() {
        assert_eq!(report["apc"], report["apc_ceiling"]);
        assert_eq!(
            (&report["started_idle"], &report["started_cold"]),
            (&true.into(), &true.into())
        );
    }
    let direct = &reports["direct"]["per_worker"];
    assert_eq!((&direct["0"]["n"], &direct["1"]["n"]), (&0.into(), &18.into()));
    assert!(direct["1"]["ttft_p90_ms"].is_null());
}

#[test]
fn what_would_spoil_a_run_is_reported_before_it_starts() {
    let here = with_trace(2);
    let workers = here.mocks(1, "--profile quick.toml");
    let url = &workers.urls[0];
    let loading = Fake::loading();
    here.fails(&format!("{SMALL} --worker-urls {url} {}", loading.url), 1, "is not ready");
    here.fails(&format!("{SMALL} --worker-urls {url} --model other"), 2, "`mock` with --model");
    here.fails(&format!("compare --worker-urls {url}"), 2, "--fit-tokens 50000");
    assert!(!here.path("results").exists());
    here.fails(
        &format!("{SMALL} --worker-urls {url} --restart-command 'exit 3'"),
        1,
        "--restart-command failed",
    );
}

#[test]
fn failed_requests_stay_in_the_total_with_their_cause_and_are_not_retried() {
    let here = with_trace(2);
    let sound = here.mocks(1, "--profile quick.toml --model scripted");
    let broken = Fake::replying(|_| Reply::status(500));
    let urls = format!("{} {}", sound.urls[0], broken.url);
    here.fails(
        &format!("{SMALL} --worker-urls {urls} --policy round_robin --out out"),
        1,
        "3 requests failed with http_500",
    );
    let report = &here.json("out/thinktime.json")["round_robin"];
    assert_eq!([&report["n_total"], &report["n_ok"], &report["errors"]["http_500"]], [6, 3, 3]);
    assert_eq!((report["source"].as_str(), broken.bodies().len()), (Some("live"), 3));
}

#[test]
fn an_outage_stops_a_comparison_and_its_run_is_made_again_on_resuming() {
    let here = with_trace(1);
    let fleet = Fleet::silent(1);
    let command =
        format!("{SMALL} --worker-urls {} --policy sticky,random --out out", fleet[0].url);
    let outcome = std::thread::scope(|scope| {
        let comparing = scope.spawn(|| here.run(&command));
        fleet[0].next_call();
        fleet[0].stop();
        comparing.join().unwrap()
    });
    outcome.failed(1, "no more runs are made");
    assert_eq!(here.json("out/thinktime.json")["sticky"]["status"], "partial");
    assert!(!here.path("out/runs/thinktime/random").exists());

    fleet[0].script(Call::succeed);
    fleet[0].start();
    here.succeeds(&format!("{command} --resume"));
    assert_eq!(here.json("out/thinktime.json")["sticky"]["n_ok"], 3);
}

#[test]
fn a_run_is_partial_if_a_worker_was_away_for_part_of_it_or_a_router_has_none_left() {
    let here = with_trace(1);
    let fleet = Fleet::silent(2);
    let flags = format!("--worker-urls {} {} --policy round_robin", fleet[0].url, fleet[1].url);
    std::thread::scope(|scope| {
        scope.spawn(|| here.fails(&format!("{SMALL} {flags} --out away"), 1, "out of reach"));
        let first_turn = fleet[0].next_call();
        fleet[1].stop();
        first_turn.succeed();
        let third_turn = fleet[0].next_call();
        fleet[1].start();
        third_turn.succeed();
    });
    assert_eq!(here.json("away/thinktime.json")["round_robin"]["status"], "partial");

    let router = Fake::replying(|_| Reply::status(503));
    router.page("/readiness", 503, "");
    here.fails(&format!("{SMALL} --router r={} --repeats 2", router.url), 1, "no more runs");
}

#[test]
fn the_same_replay_twice_on_one_server_gives_the_same_hit_rate() {
    let here = with_trace(4);
    let workers = here.mocks(1, "--profile quick.toml");
    let rates = ["first", "second"].map(|out| {
        here.succeeds(&format!("replay --url {} --trace trace.jsonl --out {out}", workers.urls[0]));
        here.json(&format!("{out}/report.json"))["apc"].as_f64().unwrap()
    });
    assert!(rates[0] == rates[1] && rates[0] > 0.5, "{rates:?}");
}

#[test]
fn a_server_that_counts_other_lengths_and_no_hits_is_reported_as_such() {
    let here = with_trace(1);
    let server = Fake::replying(|body| Reply::tokens(body["max_tokens"].as_u64().unwrap()));
    let outcome =
        here.succeeds(&format!("replay --url {} --trace trace.jsonl --out out", server.url));
    assert!(
        outcome.stderr.contains("prompt lengths differ")
            && outcome.stderr.contains("--enable-prompt-tokens-details")
    );
    let report = here.json("out/report.json");
    assert!(
        report["apc"].is_null()
            && report["throughput"]["prefill_tps"].is_null()
            && report["floor"].is_null()
    );
    assert_eq!(report["prompt_drift"]["requests_that_differ"], 3);
}

#[test]
fn an_interrupt_leaves_a_report_of_what_finished() {
    let here = with_trace(1);
    here.write(
        "slow.jsonl",
        here.text("trace.jsonl").replace("\"timestamp\":0.04", "\"timestamp\":9000"),
    );
    let mut command = here.command(
        "compare --trace slow.jsonl --dispatch-mode tracets --fleet mock --workers 1 --out out",
    );
    let mut process = Process(command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap());
    let records = here.path("out/runs/tracets/leastdelay/0/requests.jsonl");
    crate::rig::until("two records", || {
        assert_eq!(process.0.try_wait().unwrap(), None);
        std::fs::read_to_string(&records).unwrap_or_default().lines().count() >= 2
    });
    kill_process(Pid::from_child(&process.0), Signal::INT).unwrap();
    assert_eq!(process.0.wait().unwrap().code(), Some(130));
    let report = &here.json("out/tracets.json")["leastdelay"];
    assert_eq!((report["status"].as_str(), report["n_ok"].as_u64()), (Some("partial"), Some(2)));
}
