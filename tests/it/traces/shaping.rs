//! The shaping flags, alone and together.

use std::collections::{HashMap, HashSet};

use serde_json::Value;

use super::{ceiling, conversations, rows, stats};
use crate::support::Scratch;

/// A folder with the conversations as `t.jsonl` and, shaped, as `shaped.jsonl`.
fn shaped(flags: &str) -> (Scratch, Vec<Value>) {
    let here = Scratch::new();
    here.write("t.jsonl", conversations());
    here.succeeds(&format!("trace convert t.jsonl --out shaped.jsonl {flags}"));
    let rows = rows(&here.text("shaped.jsonl"));
    (here, rows)
}

#[test]
fn copies_share_no_block_with_their_originals() {
    let (here, rows) = shaped("--load 3");
    let first_blocks: HashSet<_> = rows.iter().map(|row| &row["hash_ids"][0]).collect();
    assert_eq!((rows.len(), first_blocks.len()), (72, 3));
    assert!((ceiling(&here, "shaped.jsonl") - ceiling(&here, "t.jsonl")).abs() < 1e-9);
}

#[test]
fn the_seed_decides_which_sessions_are_sampled() {
    let sample = |seed: u32| shaped(&format!("--sessions 3 --seed {seed}")).1;
    assert_eq!(sample(1).len(), 12);
    assert_eq!(sample(1), sample(1));
    assert!((2..6).any(|seed| sample(seed) != sample(1)));
}

#[test]
fn no_more_sessions_overlap_than_were_asked_for() {
    let mut spans = HashMap::new();
    for row in shaped("--concurrent-sessions 2").1 {
        let time = row["timestamp"].as_f64().unwrap();
        spans.entry(row["session_id"].to_string()).or_insert((time, time)).1 = time;
    }
    let running_at =
        |time| spans.values().filter(|(from, to)| (*from..*to).contains(&time)).count();
    assert_eq!(spans.values().map(|&(start, _)| running_at(start)).max(), Some(2));
}

#[test]
fn every_flag_at_once_shapes_a_comparison_as_it_does_a_conversion() {
    let flags = "--think-scale 2 --max-think-secs 12 --start-spread-secs 20 --window-start-secs 1 --window-end-secs 55 \
        --sessions 4 --load 2.5 --shared-prefix-tokens 512 --max-output-tokens 3 --fit-tokens 1000 \
        --cut-sessions-at-tokens 900 --concurrent-sessions 3 --seed 5";
    let (here, rows) = shaped(flags);
    let length = |row: &Value, key: &str| row[key].as_u64().unwrap();
    assert!(
        rows.iter().all(|row| length(row, "input_length") + length(row, "output_length") <= 900)
    );
    assert_eq!(stats(&here, "shaped.jsonl")["think_time_s"]["p99"], 12.0);

    let compare = "compare --policy sticky --dispatch-mode tracets --repeats 1 --workers 2";
    here.succeeds(&format!("{compare} --trace t.jsonl {flags} --out direct"));
    here.succeeds(&format!("{compare} --trace shaped.jsonl --seed 5 --out converted"));
    let report = |folder: &str| here.json(&format!("{folder}/tracets.json"))["sticky"].clone();
    assert_eq!(report("direct")["n_total"], rows.len());
    assert_eq!(report("direct")["ttft_ms"], report("converted")["ttft_ms"]);

    let run = here.json("direct/runs/tracets/sticky/0/run.json");
    let notes = run["trace"]["notes"].to_string();
    for flag in flags.split(' ').filter(|word| word.starts_with("--") && *word != "--seed") {
        assert!(notes.contains(flag), "{flag} is not in {notes}");
    }
}

#[test]
fn shaping_that_leaves_nothing_or_too_much_names_its_flag() {
    let (here, _) = shaped("");
    for (flags, cause) in [
        ("--window-start-secs 20 --window-end-secs 10", "--window-start-secs"),
        ("--cut-sessions-at-tokens 100", "--fit-tokens 100"),
        ("--load 1000000", "limit of 20000000 requests"),
        ("--load 0", "--load"),
    ] {
        here.fails(&format!("trace convert t.jsonl --out - {flags}"), 2, cause);
    }
}

#[test]
fn a_file_that_is_replaced_stays_as_private_as_it_was() {
    use std::os::unix::fs::PermissionsExt;
    let (here, _) = shaped("");
    std::fs::set_permissions(here.path("shaped.jsonl"), PermissionsExt::from_mode(0o600)).unwrap();
    here.succeeds("trace convert t.jsonl --out shaped.jsonl");
    assert_eq!(here.path("shaped.jsonl").metadata().unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
fn each_kind_of_synthetic_trace_is_seeded_scaled_and_marked() {
    let here = Scratch::new();
    let mut seen = HashSet::new();
    for kind in ["study", "agents", "rollouts", "mixed"] {
        let synth = |seed: u32| {
            here.succeeds(&format!("trace synth --kind {kind} --sessions 9 --seed {seed} --out t"));
            here.text("t")
        };
        assert!(synth(1) == synth(1) && seen.insert(synth(1)) && seen.insert(synth(2)), "{kind}");
        let stats = stats(&here, "t");
        assert_eq!((&stats["sessions"], &stats["synthetic"]), (&9.into(), &true.into()), "{kind}");
    }
    here.fails("trace synth --kind agents --sessions 600000 --out t", 2, "at most 500000");
}
