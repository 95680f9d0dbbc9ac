//! `warmlane trace`, and recording.

mod reading;
mod recording;
mod shaping;

use serde_json::{Value, json};

use crate::support::Scratch;

/// Six sessions of four growing turns, in 128-token blocks, of which all share the first two.
fn conversations() -> String {
    let mut text = String::new();
    for (turn, session) in (0..4).flat_map(|turn| (0..6).map(move |session| (turn, session))) {
        let (id, tokens): (i64, i64) = (10 * turn + session, 1500 + 700 * turn + 37 * session);
        let whole = (0..tokens / 128).map(|n| if n < 2 { n } else { 1000 * (session + 1) + n });
        let partial = (tokens % 128 > 0).then_some(90_000 + id);
        let row = json!({
            "chat_id": id,
            "parent_chat_id": if turn == 0 { -1 } else { id - 10 },
            "session_id": format!("customer-{session}"),
            "timestamp": 10 * turn + session,
            "time_to_parent_chat": (turn > 0).then_some(8),
            "input_length": tokens,
            "output_length": 2 + turn + session,
            "hash_ids": whole.chain(partial).collect::<Vec<_>>(),
        });
        text += &format!("{row}\n");
    }
    text
}

fn stats(here: &Scratch, path: &str) -> Value {
    serde_json::from_str(&here.succeeds(&format!("trace stats {path} --json")).stdout).unwrap()
}

fn ceiling(here: &Scratch, path: &str) -> f64 {
    stats(here, path)["apc_ceiling"].as_f64().unwrap()
}

fn rows(text: &str) -> Vec<Value> {
    text.lines().map(|line| line.parse().unwrap()).collect()
}
