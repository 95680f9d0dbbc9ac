//! The real sampler, on a stand-in for NVML and on dcgm-exporter's page.

use std::process::Command;

use serde_json::{Value, json};

use crate::rig::*;
use crate::support::Scratch;

const GIB: f64 = (1 << 30) as f64;

/// A folder that holds the stand-in as `nvml.so`.
pub fn with_stand_in() -> Scratch {
    let here = Scratch::new();
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/nvml_stand_in.c");
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-fPIC", source, "-o"]).arg(here.path("nvml.so"));
    assert!(compiler.status().unwrap().success());
    here
}

/// Requests that share nothing, this many seconds apart.
pub fn trace(requests: u32, gap: f64) -> String {
    let row = |n: u32| {
        let row = json!({
            "chat_id": n, "parent_chat_id": -1, "timestamp": f64::from(n) * gap,
            "input_length": 1024, "output_length": 2, "hash_ids": [2 * n, 2 * n + 1],
        });
        format!("{row}\n")
    };
    (0..requests).map(row).collect()
}

fn serve(here: Scratch, fleet: &Fleet, flags: &str) -> Router {
    let urls: Vec<&str> = fleet.iter().map(|worker| &*worker.url).collect();
    Router::start(here, &format!("serve --worker-urls {} {flags}", urls.join(" ")))
}

/// The report of a run that lasts for several samples, and its warnings.
fn compare(here: &Scratch, workers: usize, flags: &str) -> (Value, String) {
    let mocks = here.mocks(workers, "--profile quick.toml");
    here.write("trace.jsonl", trace(4, 1.0));
    let run = "--trace trace.jsonl --policy round_robin --dispatch-mode tracets --out out";
    let urls = mocks.urls.join(" ");
    let outcome = here.succeeds(&format!("compare --worker-urls {urls} {run} {flags}"));
    (here.json("out/tracets.json")["round_robin"].take(), outcome.stderr)
}

fn of_each_worker(report: &Value, field: &str) -> Vec<Option<f64>> {
    let workers = report["per_worker"].as_object().unwrap().values();
    workers.map(|worker| worker.get(field).unwrap().as_f64()).collect()
}

#[test]
fn serve_exports_what_each_workers_gpus_give_and_nothing_for_the_rest() {
    let fleet = Fleet::of(5);
    let flags = "--gpus 0,0+GPU-1,2,3,1+3 --nvml-library ./nvml.so";
    let router = serve(with_stand_in(), &fleet, flags);
    router.await_log("GPU 3 gives no memory");
    let reading = |name: &str| -> Vec<Option<f64>> {
        let metrics = router.metrics();
        (0..5).map(|worker| metrics.values(&format!("{name} worker={worker}")).pop()).collect()
    };
    assert_eq!(reading("gpu_utilization_ratio"), [Some(0.4), Some(0.5), None, None, None]);
    let memory = [Some(GIB), Some(3.0 * GIB), Some(3.0 * GIB), None, None];
    assert_eq!(reading("gpu_memory_used_bytes"), memory);
    assert_eq!(router.log().matches("GPU 3 gives no utilisation").count(), 1);
}

#[test]
fn compare_reports_what_each_workers_gpus_give_and_null_for_the_rest() {
    let (report, _) = compare(&with_stand_in(), 3, "--gpus 0+1,GPU-2,3 --nvml-library ./nvml.so");
    assert_eq!(report["gpu_captured"], true);
    assert_eq!(of_each_worker(&report, "gpu_util_mean"), [Some(50.0), None, None]);
    assert_eq!(of_each_worker(&report, "gpu_mem_max_mb"), [Some(3072.0), Some(3072.0), None]);
}

#[test]
fn with_no_driver_there_is_one_warning_and_no_reading() {
    let flags = "--gpus 0,1 --nvml-library ./absent.so";
    let fleet = Fleet::of(2);
    let router = serve(Scratch::new(), &fleet, flags);
    router.served_by(&chat("hi"));
    assert_eq!(router.log().matches("no GPU readings").count(), 1);
    assert!(router.metrics().0.keys().all(|series| !series.contains("gpu")));

    let (report, warnings) = compare(&Scratch::new(), 2, flags);
    assert_eq!(warnings.matches("no GPU readings").count(), 1);
    assert_eq!(report["gpu_captured"], false);
    assert_eq!(of_each_worker(&report, "gpu_util_mean"), [None, None]);
}

#[test]
fn a_gpu_that_is_not_there_is_refused_at_the_start() {
    let here = with_stand_in();
    let worker = Fake::new();
    for (gpus, cause) in [
        ("4", "it has 4"),
        ("GPU-9", "GPU-9"),
        ("first", "index or UUID"),
        ("0@host", "URL after @"),
    ] {
        let flags = format!("--gpus {gpus} --nvml-library ./nvml.so --port 0 --prometheus-port 0");
        here.fails(&format!("serve --worker-urls {} {flags}", worker.url), 2, cause);
    }
}

/// GPUs 0 and 1 are sound, 2 is split by MIG and 3 gives blanks.
fn exporter() -> Fake {
    let rows = [
        (0, "", "40", "1024"),
        (1, "", "60", "2048"),
        (2, r#"GPU_I_PROFILE="1g.10gb",GPU_I_ID="3","#, "0", "9"),
        (3, "", "2147483634", "9223372036854775794"),
    ];
    let lines = rows.map(|(gpu, mig, utilization, memory)| {
        let labels = format!(r#"gpu="{gpu}",UUID="GPU-{gpu}",modelName="NVIDIA H20",{mig}Hostname="a""#);
        format!("DCGM_FI_DEV_GPU_UTIL{{{labels}}} {utilization}\nDCGM_FI_DEV_FB_USED{{{labels}}} {memory}\n")
    });
    let exporter = Fake::new();
    exporter.page("/metrics", 200, &lines.concat());
    exporter
}

#[test]
fn serve_reads_other_hosts_beside_its_own_and_has_no_series_while_an_exporter_is_away() {
    let fleet = Fleet::of(3);
    let exporter = exporter();
    let here = with_stand_in();
    let urls = Vec::from_iter(fleet.iter().map(|worker| &worker.url));
    let at = &exporter.url;
    let listing = format!("worker_urls = {urls:?}\ngpus = ['0', '0+GPU-1@{at}/metrics', '2@{at}']");
    here.write("workers.toml", listing);
    let router = Router::start(here, "serve --worker-file workers.toml --nvml-library ./nvml.so");
    let reads = |utilization: &[f64], memory: &[f64]| {
        until("the readings", || {
            let metrics = router.metrics();
            metrics.values("gpu_utilization_ratio") == utilization
                && metrics.values("gpu_memory_used_bytes") == memory
        });
    };
    reads(&[0.4, 0.5], &[GIB, 3.0 * GIB]);
    router.await_log("split by MIG");
    exporter.stop();
    reads(&[0.4], &[GIB]);
    exporter.start();
    reads(&[0.4, 0.5], &[GIB, 3.0 * GIB]);
    assert_eq!(router.log().matches(&format!("no GPU readings from {at}")).count(), 1);
}

#[test]
fn compare_reports_what_an_exporter_gives_and_null_for_the_rest() {
    let exporter = exporter();
    let away = Fake::new();
    away.stop();
    let flags = format!("--gpus 0+1@{0},2@{0},3@{0},0@{1}", exporter.url, away.url);
    let (report, warnings) = compare(&Scratch::new(), 4, &flags);
    assert_eq!(report["gpu_captured"], true);
    assert_eq!(of_each_worker(&report, "gpu_util_mean"), [Some(50.0), None, None, None]);
    assert_eq!(of_each_worker(&report, "gpu_mem_max_mb"), [Some(3072.0), None, None, None]);
    assert!(warnings.contains("connection refused") && !warnings.contains("NVML"), "{warnings}");
}

#[test]
fn replay_reads_gpus_and_leaves_their_traffic_unknown_where_no_reply_names_a_worker() {
    let here = Scratch::new();
    let exporter = exporter();
    let mocks = here.mocks(1, "--profile quick.toml");
    here.write("trace.jsonl", trace(4, 1.0));
    let url = &mocks.urls[0];
    let gpus = &exporter.url;
    here.succeeds(&format!("replay --url {url} --trace trace.jsonl --gpus 1@{gpus} --out out"));
    let report = here.json("out/report.json");
    assert_eq!(of_each_worker(&report, "gpu_util_mean"), [Some(60.0)]);
    assert_eq!(of_each_worker(&report, "n"), [None]);
}
