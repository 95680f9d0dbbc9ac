//! Command lines written for vllm-router, held against the table in the manual.

use crate::rig::*;
use crate::support::Scratch;

const MANUAL: &str = include_str!("../../../docs/migration.md");

/// The flags in the first column of a section's table.
fn flags_under(heading: &str) -> Vec<&'static str> {
    let section = MANUAL.split("\n## ").find(|section| section.starts_with(heading)).unwrap();
    let cells = section.lines().filter_map(|row| row.strip_prefix("| ")?.split('|').next());
    cells.flat_map(|cell| cell.split('`')).filter(|word| word.starts_with("--")).collect()
}

#[test]
fn a_command_line_with_every_shared_flag_runs_with_only_the_programs_name_changed() {
    let worker = Fake::new();
    let api = Fake::new();
    let line = format!(
        "--worker-urls {0} --host 127.0.0.1 --policy cache_aware --cache-threshold 0.3 \
        --balance-abs-threshold 64 --balance-rel-threshold 1.5 --max-payload-size 536870912 \
        --intra-node-data-parallel-size 1 --api-key k --log-level info --prometheus-host 127.0.0.1 \
        --request-id-headers x-request-id x-trace-id --request-timeout-secs 1800 \
        --retry-max-retries 5 --disable-retries --cb-failure-threshold 10 \
        --cb-timeout-duration-secs 60 --disable-circuit-breaker --health-failure-threshold 3 \
        --health-success-threshold 2 --health-check-timeout-secs 5 --health-check-interval-secs 60 \
        --health-check-endpoint /health --max-concurrent-requests 32768 --queue-size 0 \
        --enable-trace --otlp-traces-endpoint {1} --otel-sampling-ratio 0.1 --otel-excluded-paths /health \
        --service-discovery --selector app=vllm --service-discovery-port 8000 --service-discovery-namespace llm \
        --queue-timeout-secs 60 --kv-event-source {0}=tcp://{1} --kv-event-replay-source {0}=tcp://{1}",
        worker.url,
        worker.url.trim_start_matches("http://"),
    );
    let split = format!(
        "--vllm-pd-disaggregation --prefill {} --decode {} --prefill-policy cache_aware \
        --decode-policy round_robin --kv-connector nixl --pd-kv-events --service-discovery \
        --prefill-selector role=prefill --decode-selector role=decode",
        api.url, worker.url
    );
    let words = line.split(' ').chain(split.split(' '));
    let mut given: Vec<_> = words.filter(|word| word.starts_with("--")).collect();
    given.extend(["--port", "--prometheus-port"]);
    given.sort_unstable();
    given.dedup();
    let mut listed = flags_under("Flags that are accepted");
    listed.sort_unstable();
    assert_eq!(given, listed);

    for (line, policy, decode) in [(line, "cache_aware", 0), (split, "round_robin", 1)] {
        let router = Router::start(Scratch::new(), &format!("{line} --kubernetes-url {}", api.url));
        assert_eq!(router.served_by(&chat("hi")), decode);
        assert_eq!(router.admin(&get("/workers")).json()["policy"], policy);
    }
}

#[test]
fn a_flag_that_changes_nothing_here_is_accepted_with_one_warning() {
    let worker = Fake::new();
    let ignored = flags_under("Flags that are ignored");
    let switches = ["--enable-igw", "--enable-program-scheduling", "--profile"];
    let with_value =
        |flag: &&str| format!("{flag} {}", if switches.contains(flag) { "" } else { "1" });
    let flags = Vec::from_iter(ignored.iter().map(with_value)).join(" ");
    let line =
        format!("{flags} --max-tree-size=2 --worker-urls {} --policy rendezvous_hash", worker.url);
    let router = Router::start(Scratch::new(), &line);
    assert_eq!(router.admin(&post("/reload", "")).json()["policy"], "consistent_hash");
    assert_eq!(ignored.len(), 26);
    for flag in ignored {
        assert_eq!(router.log().matches(&format!("{flag} is ignored: ")).count(), 1, "{flag}");
    }
}

#[test]
fn flags_that_we_lack_are_reported_together_each_with_its_remedy() {
    let here = Scratch::new();
    let lacking = flags_under("Flags that are refused");
    let line =
        format!("{} --log-dir=logs --policy kv_aware --max-tree-size 1", lacking.join(" x "));
    let message = here.fails(&line, 2, "--access-log FILE").stderr;
    assert_eq!(lacking.len(), 10);
    for flag in lacking.into_iter().chain(["--policy kv_aware"]) {
        assert!([",", ":"].iter().any(|end| message.contains(&format!("{flag}{end}"))), "{flag}");
    }
    let about_keys = message.lines().find(|line| line.contains("validation-urls")).unwrap();
    assert!(about_keys.contains("--client-api-keys") && !message.contains("--max-tree-size"));
    assert!(!here.fails("--port 0 --polcy x", 2, "--policy").stderr.contains("migration"));
}

#[test]
fn only_with_no_policy_does_the_log_say_that_requests_may_be_held() {
    let says_so = |flags| Router::over(&[Fake::new()], flags).log().contains("for up to 180 s");
    assert_eq!(
        ["", "--policy leastdelay", "--cache-threshold 0.3"].map(says_so),
        [true, false, false]
    );
}
