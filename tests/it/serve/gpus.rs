//! The real NVML sampler, on the stand-in library.

use std::process::Command;

use serde_json::{Value, json};

use super::rig::*;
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
    let (here, worker) = (with_stand_in(), Fake::new());
    for (gpus, cause) in [("4", "it has 4"), ("GPU-9", "GPU-9"), ("first", "index or UUID")] {
        let flags = format!("--gpus {gpus} --nvml-library ./nvml.so --port 0 --prometheus-port 0");
        here.fails(&format!("serve --worker-urls {} {flags}", worker.url), 2, cause);
    }
}
