//! Every format and source, through `trace stats` and `trace convert`.

use std::fs::File;

use serde_json::Value;

use super::{conversations, rows, stats};
use crate::support::Scratch;

const MOONCAKE: &str = r#"{"timestamp":0,"input_length":1024,"output_length":5,"hash_ids":[0,1]}
{"timestamp":1500,"input_length":1100,"output_length":7,"hash_ids":[0,1,2]}"#;
/// Id 7 stands second in one prompt and third in another, and the first turn has two children.
const BAILIAN: &str = r#"{"chat_id":4,"parent_chat_id":-1,"timestamp":3.5,"input_length":32,"output_length":5,"hash_ids":[1,7]}
{"chat_id":8,"parent_chat_id":4,"timestamp":9,"input_length":48,"output_length":5,"hash_ids":[1,2,7]}
{"chat_id":9,"parent_chat_id":4,"timestamp":11,"input_length":48,"output_length":5,"hash_ids":[1,7,3]}"#;
const AZURE: &str = "TIMESTAMP,ContextTokens,GeneratedTokens\r\n\
    2024-01-31 23:59:59.5000000,900,10\r\n2024-02-01 00:00:02.0000000,70,3\r\n";
const BURSTGPT: &str = "Timestamp,Session ID,Elapsed time,Model,Request tokens,Response tokens\n\
    5,a,2,GPT-4,400,20\n9,,1,GPT-4,0,0\n30,a,3,GPT-4,700,0\n";
const CLAUDE: &str = r#"{"id":"a","block_size":64,"requests":[
    {"t":0,"type":"n","in":128,"out":9,"hash_ids":[1,2],"api_time":2},
    {"t":20,"type":"s","in":200,"out":5,"hash_ids":[1,2,3]}]}"#;

fn figures(mut stats: Value) -> Value {
    stats.as_object_mut().unwrap().retain(|key, _| key != "format" && key != "notes");
    stats
}

#[test]
fn every_format_is_detected_and_converts_without_loss() {
    let here = Scratch::new();
    for (text, format, sessions, seconds, ceiling) in [
        (MOONCAKE, "mooncake", 2, 1.5, 1024.0 / 2124.0),
        (BAILIAN, "warmlane", 1, 7.5, 48.0 / 128.0),
        (AZURE, "azure", 2, 2.5, 0.0),
        (BURSTGPT, "burstgpt", 2, 25.0, 0.0),
        (CLAUDE, "claude_code", 1, 20.0, 128.0 / 328.0),
    ] {
        here.write("source", text);
        let read = stats(&here, "source");
        let found =
            ["format", "sessions", "duration_s", "apc_ceiling"].map(|key| read[key].clone());
        let expected: [Value; 4] = [format.into(), sessions.into(), seconds.into(), ceiling.into()];
        assert_eq!(found, expected);
        for name in ["out.jsonl", "out.jsonl.gz", "out.jsonl.zst"] {
            here.succeeds(&format!("trace convert source --out {name}"));
            assert_eq!(figures(stats(&here, name)), figures(read.clone()), "{format} as {name}");
        }
        let once = here.text("out.jsonl");
        assert_eq!(here.succeeds("trace convert out.jsonl --out -").stdout, once, "{format}");
    }
}

#[test]
fn standard_input_and_a_folder_of_parts_read_as_the_file_does() {
    let here = Scratch::new();
    let text = conversations();
    here.write("whole.jsonl", &text);
    let whole = figures(stats(&here, "whole.jsonl"));

    let (early, late) = text.split_at(text[..text.len() / 2].rfind('\n').unwrap());
    here.write("parts/b/early.jsonl", early);
    here.write("parts/a.jsonl.zst", zstd::encode_all(late.as_bytes(), 1).unwrap());
    here.write("parts/empty.jsonl", "");
    assert_eq!(figures(stats(&here, "parts")), whole);
    assert!(here.succeeds("trace stats parts").stderr.contains("warning: empty.jsonl, line 1"));

    here.succeeds("trace convert whole.jsonl --out packed.gz");
    let input = File::open(here.path("packed.gz")).unwrap();
    let piped = here.command("trace stats - --json").stdin(input).output().unwrap();
    assert_eq!(figures(serde_json::from_slice(&piped.stdout).unwrap()), whole);
}

#[test]
fn a_conversion_never_replaces_what_it_reads() {
    let here = Scratch::new();
    here.write("traces/a.jsonl", MOONCAKE);
    for source in ["traces/a.jsonl", "traces"] {
        here.fails(&format!("trace convert {source} --out traces/a.jsonl"), 2, "would be lost");
    }
    assert_eq!(here.text("traces/a.jsonl"), MOONCAKE);
}

#[test]
fn a_broken_row_stops_every_command_with_its_file_and_line() {
    let here = Scratch::new();
    here.write("bad.jsonl", BAILIAN.replace("[1,2,7]", "[1]"));
    for command in ["trace stats", "trace convert --out out", "compare --out out --trace"] {
        here.fails(&format!("{command} bad.jsonl"), 2, "bad.jsonl, line 2: `hash_ids` has 1 ids");
        assert!(!here.path("out").exists());
    }
    here.fails("trace stats absent.jsonl", 2, "absent.jsonl");
}

#[test]
fn a_small_file_that_unpacks_past_a_limit_is_refused() {
    let here = Scratch::new();
    let frame = |bytes: &[u8]| zstd::encode_all(bytes, 1).unwrap();
    for (start, filler, limit) in
        [(r#"{"a":"#, b'[', "limit of 32"), (AZURE, b'9', "limit of 16 MiB")]
    {
        // Ten gibibytes, as frames of one mebibyte.
        here.write(
            "packed",
            [frame(start.as_bytes()), frame(&vec![filler; 1 << 20]).repeat(10_240)].concat(),
        );
        here.fails("trace stats packed", 2, limit);
    }
}

#[test]
fn a_conversion_says_that_its_source_had_no_sessions() {
    let here = Scratch::new();
    here.write("mooncake.jsonl", MOONCAKE);
    let converted = rows(&here.succeeds("trace convert mooncake.jsonl --out -").stdout);
    assert!(
        converted.iter().all(|row| row["sessions_known"] == false && row["session_id"].is_null())
    );
}

#[test]
fn statistics_are_drawn_on_request() {
    let here = Scratch::new();
    here.write("t.jsonl", conversations());
    let tables = here.succeeds("trace stats t.jsonl --figs figs").stdout;
    assert!(tables.contains("from the same session") && tables.contains("Think time"));
    assert!(here.text("figs/trace.svg").contains("Hit rate by cache size"));
    assert!(here.path("figs/trace.png").exists());
}
