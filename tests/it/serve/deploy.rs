//! The files in `deploy/`, held against the router as it runs.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use crate::rig::*;
use crate::support::Scratch;

/// The words of PromQL that the queries use, and the labels that Prometheus adds.
const PROMQL: &str = "sum avg avg_over_time max_over_time quantile_over_time max min rate increase \
    histogram_quantile absent by on and or unless m h d up job instance";

/// A router that has every series, those of GPUs, recording, discovery and replicas included.
pub fn exporting_everything() -> (Router, Fake) {
    let worker = Fake::new();
    let gauges = ["kv_cache_usage_perc", "prefix_cache_queries_total", "prefix_cache_hits_total"];
    worker.page("/metrics", 200, &gauges.map(|name| format!("vllm:{name} 0\n")).concat());
    let flags = "--gpus 0 --nvml-library ./nvml.so --record traffic.jsonl --kv-events";
    let flags = format!("{flags} --tenants tenants.toml --redis-url redis+unix:///no/such/socket");
    let flags = format!("{flags} --enable-trace --otlp-traces-endpoint {}", worker.url);
    let flags = format!("serve --worker-urls {0} --worker-dns {0} {flags}", worker.url);
    let here = super::gpus::with_stand_in();
    here.write("tenants.toml", "[tenants.a]\nkeys = ['k']");
    let router = Router::start(here, &flags);
    router.served_by(&stream("hi").bearer("k"));
    until("a GPU reading", || !router.metrics().values("gpu_utilization_ratio").is_empty());
    until("a follower", || !router.metrics().values("kv_events_connected").is_empty());
    (router, worker)
}

/// Each query, followed by the labels that its legend uses.
fn collect_queries(value: &Value, queries: &mut Vec<String>) {
    if let Some(query) = value["expr"].as_str() {
        let legend = value["legendFormat"].as_str().unwrap().split("{{").skip(1);
        let labels: Vec<_> = legend.filter_map(|piece| piece.split("}}").next()).collect();
        queries.push(format!("{query} {}", labels.join(" ")));
    }
    let children = value.as_array().into_iter().flatten();
    children
        .chain(value.as_object().into_iter().flat_map(|object| object.values()))
        .for_each(|child| collect_queries(child, queries));
}

/// Checks every name in a query, and every value that it matches a label against.
#[track_caller]
fn assert_exported(query: &str, series: &BTreeMap<String, f64>) {
    let is_separator = |c: char| !c.is_ascii_alphanumeric() && c != '_' && c != '$';
    let words = |text: &'_ str| -> Vec<String> {
        let words = text.split(is_separator).map(|w| w.trim_start_matches(char::is_numeric));
        words.filter(|word| !word.is_empty() && !word.starts_with('$')).map(str::to_owned).collect()
    };
    let used = words(query);
    let named = |series: &&String| used.iter().any(|word| series.split('{').next() == Some(word));
    let known: BTreeSet<String> = series.keys().filter(named).flat_map(|s| words(s)).collect();
    for word in &used {
        let is_promql = PROMQL.split(' ').any(|own| own == word) || word == "warmlane";
        assert!(is_promql || known.contains(word), "`{word}` is not exported: {query}");
    }
}

#[test]
fn the_dashboard_and_the_alerts_ask_only_for_what_is_exported() {
    let (router, _worker) = exporting_everything();
    let series = router.metrics().0;
    let mut queries = Vec::new();
    let dashboard: Value = include_str!("../../../deploy/grafana-dashboard.json").parse().unwrap();
    collect_queries(&dashboard, &mut queries);
    let rules = include_str!("../../../deploy/alerts.yml");
    let alerts = rules.lines().filter_map(|line| line.trim().strip_prefix("expr: "));
    let alerts: Vec<String> = alerts.map(str::to_owned).collect();
    assert_eq!(alerts.len(), rules.matches("- alert:").count());
    assert!(queries.len() > 10 && alerts.iter().all(|query| query.contains("warmlane")));
    queries.iter().chain(&alerts).for_each(|query| assert_exported(query, &series));
}

#[test]
fn every_alert_has_a_test_for_promtool() {
    for name in after(include_str!("../../../deploy/alerts.yml"), "- alert: ") {
        let selector = format!("alertname=\"{name}\"");
        assert!(include_str!("../../../deploy/alerts.test.yml").contains(&selector), "{name}");
    }
}

#[test]
fn the_example_settings_serve_with_or_without_their_optional_lines() {
    let example = include_str!("../../../deploy/warmlane.toml");
    let worker = Fake::new();
    let is_optional = |line: &str| line.starts_with('#') && line.contains(" = ");
    let needs_files = |line: &str| line.contains("/etc/") || line.contains("/var/");
    let uncommented = example.lines().map(|line| {
        if is_optional(line) && !needs_files(line) { line.trim_start_matches('#') } else { line }
    });
    for settings in [example.to_owned(), uncommented.collect::<Vec<_>>().join("\n")] {
        let here = Scratch::new();
        here.write("warmlane.toml", settings);
        let overrides = format!("--worker-urls {} --gpus 0 --nvml-library ./absent.so", worker.url);
        let router = Router::start(here, &format!("serve --config warmlane.toml {overrides}"));
        assert_eq!(router.served_by(&chat("hi")), 0);
    }
}

/// What follows `start` on each line that has it, up to a comma or a brace.
fn after<'a>(manifest: &'a str, start: &str) -> Vec<&'a str> {
    let lines = manifest.lines().filter(|line| !line.trim().starts_with('#'));
    lines.filter_map(|line| line.split_once(start)?.1.split([',', '}']).next()).collect()
}

#[test]
fn the_image_that_the_dockerfile_builds_is_the_one_that_the_chart_wants() {
    let version = env!("CARGO_PKG_VERSION");
    assert!(
        include_str!("../../../deploy/Dockerfile").contains(&format!("-t warmlane:{version} ."))
    );
    assert_eq!(after(include_str!("../../../deploy/chart/Chart.yaml"), "appVersion: "), [version]);
}
