//! `warmlane bench` and `calibrate`.

mod calibrate;
mod measurement;
mod rates;
mod workloads;

use serde_json::Value;

use crate::rig::Fake;
use crate::support::Scratch;

/// The command for a scripted server, whose replies claim prompts of 8 tokens.
fn against(server: &Fake, flags: &str) -> String {
    format!("bench --url {} --warmup 0 --out out {flags}", server.url)
}

fn results(here: &Scratch, command: &str) -> Value {
    here.succeeds(command);
    here.json("out/bench.json")
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is no number"))
}
