//! Arrivals that `scripts/scheduler_accuracy.py --record` replayed on vLLM's own scheduler.

use serde::Deserialize;

use super::*;

const TRACE_BLOCK_TOKENS: u32 = 512;

#[derive(Deserialize)]
struct Worker {
    profile: String,
    published: u32,
}

/// A request, and how it fared on vLLM.
#[derive(Deserialize)]
struct Recorded {
    arrival: f64,
    /// Runs of block ids, each as its first and its length.
    ids: Vec<(u64, u64)>,
    tokens: u32,
    output: u32,
    cached: u32,
    ttft: f64,
    e2e: f64,
}

impl Recorded {
    fn prefix(&self, page_tokens: u32) -> Prefix {
        let ids = self.ids.iter().flat_map(|&(first, count)| first..first + count);
        let chained = Vec::from_iter(ids.scan(0, |chain, id| {
            *chain = hash_pair(*chain, id);
            Some(*chain)
        }));
        paged(self.tokens, page_tokens, |end| chained[((end - 1) / TRACE_BLOCK_TOKENS) as usize])
    }
}

fn check(name: &str, recording: &str) {
    let (first, rest) = recording.split_once('\n').unwrap();
    let worker: Worker = serde_json::from_str(first).unwrap();
    let profile = Profile::from_toml(&worker.profile).unwrap();
    let recorded: Vec<Recorded> =
        rest.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let request = |one: &Recorded| (one.arrival, one.prefix(profile.page_tokens), one.output);
    let (served, _) = serve_prompts(profile.clone(), recorded.iter().map(request).collect());
    let sum = |part: fn(&Recorded, &Served) -> f64| -> f64 {
        recorded.iter().zip(&served).map(|(vllms, ours)| part(vllms, ours)).sum()
    };
    let pool = f64::from(profile.published_kv_tokens()) / f64::from(worker.published) - 1.0;
    let hits = sum(|vllms, ours| f64::from(ours.cached) - f64::from(vllms.cached))
        / sum(|vllms, _| vllms.tokens.into());
    let ttft =
        sum(|vllms, ours| ours.first_token - vllms.arrival) / sum(|vllms, _| vllms.ttft) - 1.0;
    let e2e = sum(|vllms, ours| ours.end - vllms.arrival) / sum(|vllms, _| vllms.e2e) - 1.0;
    for (what, error, most) in
        [("pool", pool, 0.005), ("hits", hits, 0.03), ("TTFT", ttft, 0.05), ("E2E", e2e, 0.05)]
    {
        assert!(error.abs() < most, "{name}: {what} off by {error}");
    }
}

#[test]
fn pools_hits_and_latencies_are_those_of_vllms_scheduler() {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/vllm_scheduler");
    let files = Vec::from_iter(std::fs::read_dir(folder).unwrap().map(|file| file.unwrap().path()));
    assert!(!files.is_empty());
    for path in files {
        check(&path.display().to_string(), &std::fs::read_to_string(&path).unwrap());
    }
}
