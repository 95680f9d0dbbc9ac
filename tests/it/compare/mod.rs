//! `warmlane compare`, `replay` and `report`.

mod autoscale;
mod bad_input;
mod clients;
mod closed_loop;
mod explaining;
mod hybrid;
mod plan;
mod program;
mod running_fleet;
mod scenario;
mod simulated;
mod split;
mod sweeps;
mod verdict;

use serde_json::json;

use crate::support::Scratch;

/// A folder with `trace.jsonl`: sessions of three turns, each turn two blocks longer.
fn with_trace(sessions: u64) -> Scratch {
    let row = |session: u64, turn: u64| {
        let id = session * 3 + turn;
        let blocks = 4 + session % 3 + 2 * turn;
        let row = json!({
            "chat_id": id,
            "parent_chat_id": if turn == 0 { -1 } else { id as i64 - 1 },
            "timestamp": session as f64 * 0.01 + turn as f64 * 0.02,
            "time_to_parent_chat": 0.01,
            "input_length": blocks * 128,
            "output_length": 3 + session % 5,
            "hash_ids": Vec::from_iter((0..blocks).map(|block| session * 100 + block)),
        });
        format!("{row}\n")
    };
    let here = Scratch::new();
    here.write(
        "trace.jsonl",
        (0..sessions).flat_map(|s| (0..3).map(move |turn| row(s, turn))).collect::<String>(),
    );
    here
}
