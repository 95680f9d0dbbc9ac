mod other_tools;

use std::io::Write;

use proptest::prelude::*;

use super::*;
use crate::trace::{Clock, Format, Shaping, Stats, parse, synthesize, write};

const OURS: &str = r#"{"chat_id":1,"parent_chat_id":-1,"timestamp":0.5,"input_length":1200,"output_length":12,"hash_ids":[1,2,3]}
{"chat_id":2,"parent_chat_id":-1,"timestamp":2,"input_length":600,"output_length":7,"hash_ids":[1,9]}
{"chat_id":3,"parent_chat_id":1,"timestamp":8.25,"input_length":1700,"output_length":3,"hash_ids":[1,2,4,5],"time_to_parent_chat":1.5}
"#;
const BURST: &str = "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n\
    5.5,GPT-4,1472,18,1490,API log\n45,ChatGPT,0,0,0,API log\n118.125,GPT-4,417,1276,1693,API log\n";
const CLAUDE: &str = r#"{"id":"a","block_size":64,"hash_id_scope":"local","requests":[
    {"t":0,"type":"n","in":130,"out":9,"hash_ids":[1,2],"api_time":2},
    {"t":3,"type":"subagent","duration_ms":null,"requests":[
        {"t":0,"type":"n","in":70,"out":0,"hash_ids":[7]},
        {"t":4,"type":"n","in":140,"out":5,"hash_ids":[7,8],"think_time":99}]},
    {"t":null,"type":"subagent","requests":null},
    {"t":500,"type":"s","in":200,"out":5,"hash_ids":[1,2,3]}]}"#;
const DYNAMO: &str = include_str!("../../../../tests/traces/dynamo.jsonl");
const TRACELAB: &str = include_str!("../../../../tests/traces/tracelab.jsonl");
const AIPERF: &str = include_str!("../../../../tests/traces/aiperf.jsonl");
const UNEVEN: &str = include_str!("../../../../tests/traces/uneven.jsonl");

fn try_read(bytes: impl AsRef<[u8]>) -> Result<Trace, ReadError> {
    read_bytes("t", bytes.as_ref(), &ReadOptions::default())
}

fn refusal(bytes: impl AsRef<[u8]>) -> String {
    try_read(bytes).unwrap_err().to_string()
}

fn timestamps(trace: &Trace) -> Vec<f64> {
    trace.requests.iter().map(|request| request.timestamp).collect()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn assert_same(clean: &str, variants: impl IntoIterator<Item = (&'static str, Vec<u8>)>) {
    for (name, bytes) in variants {
        let trace = try_read(bytes).unwrap_or_else(|error| panic!("{name}: {error}"));
        assert_eq!(trace.digest(), parse(clean).digest(), "{name}");
    }
}

#[test]
fn encodings_line_ends_and_compression_change_nothing() {
    for clean in [OURS, BURST, CLAUDE, DYNAMO, TRACELAB, AIPERF] {
        let utf16 = |mark: &str, order: fn(u16) -> [u8; 2]| {
            format!("{mark}{clean}").encode_utf16().flat_map(order).collect()
        };
        assert_same(
            clean,
            [
                ("byte-order mark", format!("\u{feff}{clean}").into()),
                ("UTF-16 LE", utf16("\u{feff}", u16::to_le_bytes)),
                ("UTF-16 BE", utf16("\u{feff}", u16::to_be_bytes)),
                ("CRLF", clean.replace('\n', "\r\n").into()),
                ("CR", clean.replace('\n', "\r").into()),
                ("blank lines", format!("\n{}", clean.replace('\n', "\n\n")).into()),
                ("no last line end", clean.trim_end().into()),
                ("gzip", gzip(clean.as_bytes())),
                ("zstd", zstd::encode_all(clean.as_bytes(), 1).unwrap()),
            ],
        );
    }
}

#[test]
fn json_as_data_frames_save_it_reads_the_same() {
    let rows: Vec<serde_json::Value> = OURS.lines().map(|line| line.parse().unwrap()).collect();
    let times = |[a, b, c]: [&str; 3]| {
        OURS.replace(":0.5,", a).replace("stamp\":2,", &format!("stamp\"{b}")).replace(":8.25,", c)
    };
    assert_same(
        OURS,
        [
            ("array", serde_json::to_vec(&rows).unwrap()),
            ("indented array", serde_json::to_vec_pretty(&rows).unwrap()),
            (
                "floats",
                OURS.replace("\":12,", "\":12.0,")
                    .replace("id\":1,", "id\":1.0,")
                    .replace("[1,9]", "[1.0,9.0]")
                    .into(),
            ),
            (
                "quoted numbers",
                OURS.replace(":1200", ":\"1200\"")
                    .replace("parent_chat_id\":1", "parent_chat_id\":\"1\"")
                    .into(),
            ),
            (
                "nulls",
                OURS.replace(":-1,", ":null,\"time_to_parent_chat\":null,\"session_id\":null,")
                    .into(),
            ),
            ("remarks", format!("# March {{1}}\n```json\n{OURS}// done\n```").into()),
            ("NaN", OURS.replace(":-1,", ": NaN,").into()),
            ("letter case", OURS.replace("input_length", "Input_Length").into()),
            ("unsorted", OURS.lines().rev().collect::<Vec<_>>().join("\n").into()),
            ("epoch seconds", times([":1700000000.5,", ":1700000002,", ":1700000008.25,"]).into()),
            (
                "epoch milliseconds",
                times([":1700000000500,", ":1700000002000,", ":1700000008250,"]).into(),
            ),
            (
                "ISO",
                times([
                    ":\"2024-03-01T00:00:00.5Z\",",
                    ":\"2024-03-01 00:00:02\",",
                    ":\"2024-03-01T01:00:08.25+01:00\",",
                ])
                .into(),
            ),
        ],
    );
}

#[test]
fn tables_as_spreadsheets_save_them_read_the_same() {
    let european = BURST.replace(',', ";").replace('.', ",");
    assert_same(
        BURST,
        [
            ("upper case", BURST.to_uppercase().into()),
            ("tabs", BURST.replace(',', "\t").into()),
            ("decimal commas", european.clone().into()),
            ("points between thousands", european.replace("1472", "1.472").into()),
            ("commas between thousands", BURST.replace("1472", "\"1,472\"").into()),
            ("title", format!("Requests, March\n\n{BURST}").into()),
            ("title in brackets", format!("[Export] March\n{BURST}").into()),
            ("empty cells", format!("{BURST},,,,,\n").into()),
            (
                "index column",
                BURST.lines().map(|line| format!(",{line}\n")).collect::<String>().into(),
            ),
        ],
    );
}

#[test]
fn a_files_other_numbers_tell_thousands_from_decimals() {
    let table = |rows: &str| {
        format!("Timestamp\tRequest tokens\tResponse tokens\n0\t9\t1\n{}", rows.replace(' ', "\t"))
    };
    for (rows, seconds, tokens) in [
        ("1,185 2,000 1\n2000,5 9 1", 1.185, 2),
        ("1,185 2,000 1\n2000.5 9 1", 1185.0, 2000),
        ("1.185 2.000 1\n2000 1.472 1", 1185.0, 2000),
        ("1.185 2.000 1\n2000 1472.000 1", 1.185, 2),
    ] {
        let request = &parse(&table(rows)).requests[1];
        assert_eq!((request.timestamp, request.input_tokens), (seconds, tokens), "{rows}");
    }
    assert!(
        refusal(table("5 2.000 1")).contains("line 3: `Request tokens` is 2.000, which could be")
    );
    assert!(refusal(table("1,185 9 1")).contains("line 3: `Timestamp` is 1,185, which could be"));
}

#[test]
fn an_open_quote_does_not_swallow_rows() {
    assert!(
        refusal(BURST.replace("0,0,API", "0,0,\"API")).contains("line 3: a quote is not closed")
    );
    assert_same(BURST, [("a cell of two lines", BURST.replace("API log", "\"API,\nlog\"").into())]);
}

#[test]
fn dates_are_read_in_any_order_that_can_be_told() {
    let table =
        |[a, b]: [&str; 2]| format!("TIMESTAMP;ContextTokens;GeneratedTokens\n{a};9;1\n{b};9;1");
    for dates in [
        ["12/03/2024 23:59:00", "13/03/2024 00:00:30,5"],
        ["3/12/2024 11:59 PM", "3/13/2024 12:00:30.5 AM"],
        ["03/04/2024 9:59", "03/04/2024 10:00:30.5"],
        ["31 Jan 2024 23:59:00", "February 1, 2024, 00:00:30.5"],
        ["31.01.2024 23:59", "2024/02/01 00:00:30.5"],
    ] {
        assert_eq!(parse(&table(dates)).duration(), 90.5, "{dates:?}");
    }
    for (dates, cause) in [
        (["03/04/2024 23:59", "04/04/2024 00:00"], "can't tell whether the dates"),
        (["13/04/2024 23:59", "04/14/2024 00:00"], "line 3: some dates give the day first"),
        (["24/04/13 23:59", "24/04/14 00:00"], "line 2: `TIMESTAMP` must be"),
    ] {
        assert!(refusal(table(dates)).contains(cause), "{dates:?}");
    }
}

#[test]
fn ids_that_spell_numbers_stay_apart_and_rounded_ones_are_refused() {
    let table = |names: &[&str]| {
        let rows: String = names.iter().map(|name| format!("1,{name},9,1\n")).collect();
        format!("Timestamp,Session ID,Request tokens,Response tokens\n{rows}")
    };
    let names = ["1234e056", "7", "007", "7.0", "12e3", "12000", "1.1", "1.10"];
    assert_eq!(parse(&table(&names)).sessions.len(), 7);
    assert!(refusal(table(&["1.79819E+15"])).contains("a spreadsheet has rounded"));
}

#[test]
fn what_is_no_trace_is_told_what_it_is() {
    for (text, cause) in [
        (r#"{"question":"?"}"#, "not a trace in a known format"),
        (r#"{"chat_id":{"0":1,"1":2}}"#, "orient=\"records\""),
        ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("PAR1\0\0", "Parquet"),
    ] {
        assert!(refusal(text).contains(cause), "{text}");
    }
}

#[test]
fn a_row_that_is_one_id_short_is_reported() {
    let notes = parse(&OURS.replace("[1,9]", "[1]")).notes;
    assert!(notes.iter().any(|note| note.contains("line 2: `hash_ids` has no id")), "{notes:?}");
    assert!(
        parse(OURS)
            .notes
            .iter()
            .any(|note| note.contains("425 to 566 tokens, and is taken as 512"))
    );
}

#[test]
fn sessions_with_only_delays_share_no_clock() {
    let first = (r#""session_id":"a""#, 600, "[0,1]");
    let trace = parse(&mooncake(&[first, (r#""session_id":"a","delay":2500"#, 900, "[0,3]")]));
    assert_eq!((timestamps(&trace), trace.clock), (vec![0.0, 2.5], Clock::PerSession));
}

#[test]
fn a_sessions_entries_may_be_unsorted_or_all_on_its_clock() {
    let mut session: serde_json::Value = CLAUDE.parse().unwrap();
    session["requests"].as_array_mut().unwrap().rotate_right(1);
    assert_same(CLAUDE, [("unsorted", session.to_string().into())]);

    let relative = CLAUDE.replace(r#""t":3,"#, r#""t":30,"#);
    let absolute = relative.replace(r#"0,"type":"n","in":70"#, r#"30,"type":"n","in":70"#);
    let trace = parse(&absolute.replace(r#""t":4,"#, r#""t":34,"#));
    assert_eq!(trace.digest(), parse(&relative).digest());
    assert!(trace.notes[0].contains("from the session's start"));
}

#[test]
fn a_recording_cut_at_any_byte_and_continued_loses_only_that_row() {
    let recording = OURS.replace("{\"chat_id", "{\"type\":\"recorded\",\"chat_id");
    let [first, second, third] = recording.lines().collect::<Vec<_>>()[..] else { panic!() };
    for end in 1..second.len() {
        let cut = &second[..end];
        let mut files =
            vec![format!("{first}\n{cut}\n{third}\n"), format!("{first}\n{third}\n{cut}\0\0")];
        files.extend(cut.contains("recorded\"").then(|| format!("{cut}\n{first}\n{third}")));
        for file in files {
            let trace = parse(&file);
            assert_eq!(trace.requests.len(), 2, "{file}");
            assert!(trace.notes[0].contains("the recording was cut off"), "{file}");
        }
    }
}

#[test]
fn a_broken_row_is_refused_with_its_line_and_cause() {
    for (from, to, expected) in [
        (r#""timestamp":2,"#, "", "line 2: `timestamp` is missing"),
        (
            r#""timestamp":2,"#,
            r#""timestamp":"soon","#,
            "line 2: `timestamp` must be a number or a date",
        ),
        (r#""timestamp":2,"#, r#""timestamp":1e300,"#, "line 2: `timestamp` is over"),
        (":600", ":-600", "line 2: `input_length` must be a whole number"),
        (":600", ":600.5", "line 2: `input_length` must be a whole number"),
        (":600", ":99999999999", "line 2: `input_length` is 99999999999, over the limit"),
        (
            ":600",
            ":6000",
            "line 2: `hash_ids` has 2 ids, but a prompt of 6000 tokens has 12 blocks of 512",
        ),
        ("[1,9]", "[1,1e30]", "line 2: `hash_ids`: a block id must be"),
        (",\"hash_ids\":[1,9]", "", "line 2: `hash_ids` is missing"),
        ("[1,9]}", "[1,", "line 2: "),
        ("[1,9]}", "[1,9]", "line 2: not valid JSON"),
        ("[1,9]}", "[1,9]} oops", "line 2: expected a JSON object"),
        (
            r#"{"chat_id":2"#,
            r#"{"chat_id":1"#,
            "line 2: duplicate `chat_id` 1, first seen at t, line 1",
        ),
        (
            r#":1,"parent_chat_id":-1"#,
            r#":1,"parent_chat_id":3"#,
            "line 1: `parent_chat_id` leads back to this row",
        ),
        (r#"{"chat_id":2"#, r#"{"version":2,"chat_id":2"#, "line 2: `version` is 2"),
    ] {
        let message = refusal(OURS.replace(from, to));
        assert!(message.starts_with(&format!("t, {expected}")), "{to}: {message}");
    }
    assert!(
        refusal(BURST.replace("417", "many").replace('\n', "\r\n\r\n"))
            .starts_with("t, line 7: `Request tokens`")
    );
    assert!(
        refusal(CLAUDE.replace("\"in\":140,", ""))
            .contains("entry 2 of `requests`: entry 2 of `requests`: `in` is missing")
    );
    assert_eq!(refusal("\n"), "t: it holds no requests");
    assert!(refusal("hello\n").contains("not a trace in a known format"));
}

#[test]
fn a_missing_parent_is_reported_and_its_child_kept() {
    let trace = parse(&OURS.replace("parent_chat_id\":1", "parent_chat_id\":77"));
    assert_eq!(trace.sessions.len(), 3);
    assert!(trace.notes.concat().contains("line 3: its parent, `chat_id` 77, is missing"));
}

fn mooncake(rows: &[(&str, u32, &str)]) -> String {
    let row = |(time, length, ids): &(&str, u32, &str)| {
        format!("{{{time},\"input_length\":{length},\"output_length\":1,\"hash_ids\":{ids}}}\n")
    };
    rows.iter().map(row).collect()
}

#[test]
fn mooncake_times_are_milliseconds_and_ties_keep_file_order() {
    let times = [1, 2, 9, 9, 11].map(|millis| format!("\"timestamp\":{millis}"));
    let rows: Vec<_> = times
        .iter()
        .zip([600, 601, 900, 602, 603])
        .map(|(time, length)| (&**time, length, "[0,1]"))
        .collect();
    let trace = parse(&mooncake(&rows));
    assert_eq!(timestamps(&trace), [0.0, 0.001, 0.008, 0.008, 0.01]);
    assert_eq!((trace.requests[2].input_tokens, trace.has_sessions), (900, false));
}

#[test]
fn a_mooncake_session_follows_its_delays() {
    let trace = parse(&mooncake(&[
        (r#""session_id":"a","timestamp":1000"#, 600, "[0,1]"),
        (r#""session_id":"b","timestamp":2000"#, 600, "[0,2]"),
        (r#""session_id":"a","delay":2500"#, 900, "[0,3]"),
    ]));
    let last = &trace.requests[2];
    assert_eq!((last.parent, last.think, last.timestamp, last.turn), (Some(0), Some(2.5), 2.5, 2));
}

#[test]
fn what_cannot_be_told_is_refused_with_its_flag() {
    let fractional =
        mooncake(&[("\"timestamp\":0.25", 600, "[0,1]"), ("\"timestamp\":1.5", 600, "[0,1]")]);
    assert!(refusal(&fractional).contains("--time-unit"));
    let odd_blocks = mooncake(&[("\"timestamp\":0", 951, "[0,1,2,3,4,5,6,7,8,9]")]);
    assert!(refusal(&odd_blocks).contains("96 to 105 tokens: give --block-size"));
    let options =
        ReadOptions { block_size: Some(BlockSize::Tokens(100)), ..ReadOptions::default() };
    assert_eq!(read_bytes("t", odd_blocks.as_bytes(), &options).unwrap().block_tokens, 100);
}

#[test]
fn ids_are_exact_to_64_bits_and_need_not_be_chained() {
    let at = "\"timestamp\":0";
    let ceiling = |a, b| Stats::of(&parse(&mooncake(&[(at, 32, a), (at, 32, b)]))).apc_ceiling;
    assert_eq!(ceiling("[1,5]", "[4294967297,5]"), 0.0);
    assert_eq!(ceiling("[18446744073709551615,1]", "[18446744073709551614,1]"), 0.0);
    assert_eq!(ceiling("[18446744073709551615,1]", "[18446744073709551615,2]"), 0.25);
}

#[test]
fn azure_dates_and_burstgpt_sessions_give_their_times() {
    let azure = parse(
        "TIMESTAMP,ContextTokens,GeneratedTokens\r\n2023-01-31 23:59:59.5000000,10,1\r\n2023-02-01 00:00:01.2500000,10,1\r\n",
    );
    assert_eq!((azure.format, timestamps(&azure)), (Format::Azure, vec![0.0, 1.75]));
    let burst = parse(
        "Timestamp,Session ID,Elapsed time,Request tokens,Response tokens\n1,x,4,9,1\n2,,1,9,1\n11,x,1,9,1",
    );
    assert_eq!((burst.sessions.len(), burst.requests[2].think), (2, Some(6.0)));
}

#[test]
fn a_sub_agent_runs_beside_its_parent() {
    let trace = parse(CLAUDE);
    let links: Vec<_> = trace.requests.iter().map(|r| (r.timestamp, r.parent, r.think)).collect();
    assert_eq!(
        links,
        [
            (0.0, None, None),
            (3.0, Some(0), Some(1.0)),
            (7.0, Some(1), Some(4.0)),
            (500.0, Some(0), Some(498.0))
        ]
    );
    let shaped = Shaping::default().apply(trace, 0).unwrap();
    assert_eq!((shaped.duration(), shaped.requests[1].output_tokens), (62.0, 1));
}

#[test]
fn a_folders_sessions_share_nothing_even_as_copies() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("a.json"), CLAUDE).unwrap();
    std::fs::write(folder.path().join("b.json.gz"), gzip(CLAUDE.as_bytes())).unwrap();
    std::fs::write(folder.path().join("LICENSE"), "text").unwrap();
    let stats = Stats::of(&read(&[folder.path().to_owned()], &ReadOptions::default()).unwrap());
    assert_eq!((stats.sessions, stats.requests, stats.reuse_across_sessions), (2, 8, 0.0));
    assert_eq!(stats.apc_ceiling, (64.0 + 128.0) / 540.0);
}

#[test]
fn only_a_recording_may_end_in_half_a_row() {
    let recording = OURS.replace("{\"chat_id", "{\"type\":\"recorded\",\"chat_id");
    let trace = parse(&recording[..recording.len() - 30]);
    assert_eq!(trace.requests.len(), 2);
    assert!(trace.notes[0].contains("line 3: the recording was cut off"));
    assert!(refusal(&OURS[..OURS.len() - 30]).contains("line 3: not valid JSON"));
}

#[test]
fn endless_or_deep_input_is_refused_at_its_limit() {
    let endless = |start: &'static str, filler| {
        add_file(&mut Reading::default(), "t", start.as_bytes().chain(std::io::repeat(filler)))
    };
    for (start, filler, limit) in [
        ("{\"a\":", b'[', "limit of 32"),
        ("{\"a\":\"", b'x', "limit of 64 MiB"),
        (BURST, b'x', "limit of 16 MiB"),
    ] {
        assert!(endless(start, filler).unwrap_err().to_string().contains(limit), "{start}");
    }
    let crowded = format!("{{\"requests\":[{}{{}}]}}", "{},".repeat(250_000));
    assert!(refusal(crowded).contains("limit of 250000 objects"));
    let packed = gzip(OURS.as_bytes());
    assert!(refusal(&packed[..packed.len() - 12]).contains("compressed data is cut short"));
}

proptest! {
    #![proptest_config(crate::seeded_cases(3000))]

    #[test]
    fn damaged_files_are_read_or_refused_without_a_panic(
        clean in proptest::sample::select(&[OURS, BURST, CLAUDE, DYNAMO, TRACELAB, AIPERF, UNEVEN][..]),
        edits in proptest::collection::vec((any::<prop::sample::Index>(), 0..6_usize, "[-0-9e.,;:\"\\[\\]{}\n\r é]{0,4}"), 1..4),
    ) {
        let mut bytes = clean.as_bytes().to_vec();
        for (at, removed, inserted) in edits {
            let start = at.index(bytes.len());
            bytes.splice(start..(start + removed).min(bytes.len()), inserted.bytes());
        }
        if let Ok(trace) = try_read(&bytes) {
            let concurrent_sessions = (trace.clock == Clock::Absent).then_some(1);
            let trace = Shaping { concurrent_sessions, ..Shaping::default() }.apply(trace, 0).unwrap();
            for (index, request) in trace.requests.iter().enumerate() {
                prop_assert!(request.parent.is_none_or(|parent| parent < index));
                prop_assert_eq!(request.ids.len(), request.input_tokens.div_ceil(trace.block_tokens));
            }
            prop_assert!(timestamps(&trace).is_sorted());
        }
    }
}

proptest! {
    #![proptest_config(crate::seeded_cases(20))]

    #[test]
    fn any_shaped_trace_reads_back_as_it_was_written(seed: u64, load in 0.3..3.0, fit in 500..50_000_u32, concurrent in proptest::option::of(1..5_usize)) {
        let shaping = Shaping { load: Some(load), fit_tokens: Some(fit), concurrent_sessions: concurrent, ..Shaping::default() };
        let trace = shaping.apply(synthesize(6, seed), seed).unwrap();
        let mut bytes = Vec::new();
        write(&trace, &mut bytes).unwrap();
        prop_assert_eq!(try_read(bytes).unwrap().digest(), trace.digest());
    }
}
