//! Files as other tools write them.

use super::*;
use crate::trace::PromptTree;

fn lengths(trace: &Trace) -> Vec<u32> {
    trace.requests.iter().map(|request| request.input_tokens).collect()
}

fn reuse(trace: &Trace) -> Vec<u32> {
    PromptTree::new(trace).reuse(trace).iter().map(|reuse| reuse.tokens).collect()
}

fn links(trace: &Trace) -> Vec<(Option<usize>, Option<f64>)> {
    trace.requests.iter().map(|request| (request.parent, request.think)).collect()
}

fn has_note(trace: &Trace, words: &str) -> bool {
    trace.notes.iter().any(|note| note.contains(words))
}

fn read_as(text: &str, turn_rows: TurnRows) -> Trace {
    let options = ReadOptions { turn_rows: Some(turn_rows), ..ReadOptions::default() };
    read_bytes("t", text.as_bytes(), &options).unwrap()
}

#[test]
fn incremental_rows_get_their_history_unless_the_flag_says_otherwise() {
    let timed = AIPERF.replace("\"delay\":2000", "\"timestamp\":2000");
    let timed = timed.replace("\"delay\":500", "\"timestamp\":2500");
    for text in [AIPERF, &timed] {
        let trace = parse(text);
        assert_eq!(lengths(&trace), [1500, 2200, 2280, 1400]);
        assert_eq!(reuse(&trace), [0, 1500, 2200, 1024]);
        assert!(has_note(&trace, "--turn-rows whole"));
    }
    let without_ids = parse(&AIPERF.replace("hash_ids", "unknown"));
    assert_eq!(reuse(&without_ids), [0, 1500, 2200, 0]);
    assert_eq!(lengths(&read_as(AIPERF, TurnRows::Whole)), [1500, 600, 30, 1400]);
}

#[test]
fn unrelated_prompts_in_a_session_are_kept_whole_with_a_warning() {
    let rows = [0, 1, 2].map(|turn| {
        let ids = [2 * turn, 2 * turn + 1];
        format!(r#"{{"session_id":1,"timestamp":{turn}e3,"input_length":1024,"output_length":6,"hash_ids":{ids:?}}}"#)
    });
    let trace = parse(&rows.join("\n"));
    assert!(lengths(&trace) == [1024; 3] && has_note(&trace, "warning: sessions share only 0%"));
    assert_eq!(lengths(&read_as(&rows.join("\n"), TurnRows::Incremental)), [1024, 2054, 3084]);
    assert!(!has_note(&read_bundled().unwrap(), "share only"));
}

#[test]
fn dynamos_requests_arrive_when_received_and_overlapping_ones_run_together() {
    let trace = parse(DYNAMO);
    assert_eq!((trace.format, trace.sessions.len()), (Format::Dynamo, 2));
    assert_eq!(timestamps(&trace), [0.0, 0.1, 3.0, 4.0]);
    assert_eq!(links(&trace), [(None, None), (None, None), (Some(0), Some(1.0)), (None, None)]);
    assert_eq!(reuse(&trace), [0, 0, 16, 0]);
    assert!(has_note(&trace, "line 5: the request has no hashes"));

    let bare =
        DYNAMO.lines().map(|line| line.parse::<serde_json::Value>().unwrap()["event"].take());
    assert_same(DYNAMO, [("no envelope", serde_json::to_vec(&Vec::from_iter(bare)).unwrap())]);
    let flat = OURS.replace("\"timestamp", "\"event\":\"chat\",\"timestamp");
    assert_same(OURS, [("a column named event", flat.into())]);
}

#[test]
fn a_tracelab_round_starts_with_the_prompt_before_it_unless_it_shrank() {
    let trace = parse(TRACELAB);
    assert_eq!((trace.format, trace.clock), (Format::TraceLab, Clock::PerSession));
    assert_eq!(timestamps(&trace), [0.0, 0.0, 8.0, 30.0]);
    assert_eq!(links(&trace)[2..], [(Some(0), Some(3.0)), (Some(2), Some(21.0))]);
    assert_eq!(reuse(&trace), [0, 0, 1000, 256]);
    assert!(has_note(&trace, "no block ids"));
}

#[test]
fn rows_with_no_times_run_only_at_a_fixed_concurrency() {
    let trace = parse(&OURS.replace("timestamp", "unknown"));
    let refused = Shaping::default().apply(trace.clone(), 0).unwrap_err();
    assert!(refused.to_string().contains("--concurrent-sessions"));
    let closed_loop = Shaping { concurrent_sessions: Some(2), ..Shaping::default() };
    assert_eq!(closed_loop.apply(trace, 0).unwrap().concurrent_sessions, Some(2));
}

#[test]
fn ids_of_uneven_size_are_read_in_proportion() {
    let trace = parse(UNEVEN);
    assert_eq!(reuse(&trace), [0, 1120, 1232]);
    assert!(has_note(&trace, "28 to 36 tokens"));

    let one_odd_row = OURS.replace(":600", ":6000");
    assert!(refusal(&one_odd_row).contains("--uneven-ids"));
    let options = ReadOptions { block_size: Some(BlockSize::Uneven), ..ReadOptions::default() };
    assert_eq!(reuse(&read_bytes("t", one_odd_row.as_bytes(), &options).unwrap())[1], 1200);
}

fn with_subagent(marker: f64, inner: [(f64, u32, &str); 2]) -> Trace {
    let request = |(t, blocks, ids): (f64, u32, &str)| {
        format!(r#"{{"t":{t},"in":{},"out":5,"hash_ids":{ids},"api_time":7}}"#, blocks * 64)
    };
    let first = request((0.0, 1, "[1]"));
    let inner = inner.map(request).join(",");
    parse(&format!(
        r#"{{"block_size":64,"requests":[{first},{{"t":{marker},"type":"subagent","requests":[{inner}]}}]}}"#
    ))
}

#[test]
fn a_sub_agents_times_may_be_on_the_sessions_clock_and_its_requests_may_overlap() {
    let parents = |trace: &Trace| Vec::from_iter(trace.requests.iter().map(|r| r.parent));
    for (marker, first) in [(600.0, 600.5), (8.0, 8.0)] {
        let apart = with_subagent(marker, [(first, 1, "[2]"), (first + 1.0, 2, "[3,4]")]);
        assert_eq!(timestamps(&apart), [0.0, first, first + 1.0]);
        assert_eq!(parents(&apart), [None, Some(0), Some(0)]);
    }
    let growing = with_subagent(8.0, [(0.0, 1, "[2]"), (6.0, 2, "[2,4]")]);
    assert_eq!((growing.duration(), parents(&growing)[2]), (14.0, Some(1)));
}

#[test]
fn null_words_are_text_in_json_and_missing_in_csv() {
    for word in ["NA", "none", "null"] {
        let row = format!(
            r#"{{"session_id":"{word}","timestamp":0,"input_length":9,"output_length":1}}"#
        );
        assert_eq!(parse(&row.repeat(2)).sessions.len(), 1);
        let rows = format!("{word},0,9,1\n").repeat(2);
        let table = format!("session_id,timestamp,input_length,output_length\n{rows}");
        assert_eq!(parse(&table).sessions.len(), 2);
    }
}

#[test]
fn an_endless_pipe_of_blank_lines_is_refused() {
    for text in [OURS, BURST] {
        let pipe = text.as_bytes().chain(std::io::repeat(b'\n'));
        let refused = add_file(&mut Reading::default(), "t", pipe).unwrap_err().to_string();
        assert!(refused.contains("the limit of"), "{refused}");
    }
}

#[test]
fn a_fault_in_a_table_has_its_line_however_lines_end() {
    let text = "timestamp,input_length,output_length\n0,9,\"1\"\n1,9,1\n2,many,1\n3,9,1";
    for end in ["\n", "\r\n", "\r", "\r\r\n"] {
        assert!(refusal(text.replace('\n', end)).contains("line 4: `input_length`"), "{end:?}");
    }
}

#[test]
fn requests_that_overlap_in_a_sessions_own_list_run_side_by_side() {
    let request = |(t, took, own): (f64, f64, u32)| {
        format!(r#"{{"t":{t},"in":192,"out":500,"hash_ids":[1,2,{own}],"api_time":{took}}}"#)
    };
    let requests = [(0.0, 2.0, 3), (5.0, 40.0, 4), (5.2, 41.0, 5), (5.4, 40.0, 6), (50.0, 2.0, 7)];
    let trace =
        parse(&format!(r#"{{"block_size":64,"requests":[{}]}}"#, requests.map(request).join(",")));
    let after = |parent, think| (Some(parent), Some(think));
    assert_eq!(links(&trace)[1..], [after(0, 3.0), after(0, 3.2), after(0, 3.4), after(2, 3.8)]);

    let burst = "Timestamp,Session ID,Elapsed time,Request tokens,Response tokens\n\
        0,a,1,9,1\n2,a,9,9,1\n3,a,9,9,1";
    assert_eq!(links(&parse(burst))[1..], [after(0, 1.0), after(0, 2.0)]);
}

#[test]
fn an_agentic_row_waits_for_what_it_names_and_then_for_its_delay_and_its_tools() {
    let row = |(id, second, rest): (&str, u32, &str)| {
        format!(
            r#"{{"request_id":"{id}","session_id":"s","timestamp":{second}000,"input_length":{second}00,"output_length":1{rest}}}"#
        )
    };
    let rows = [
        ("a", 1, ""),
        ("b", 5, r#","wait_for":["a"],"delay":10.0,"tool_wait_ms":3000.0"#),
        ("c", 6, r#","wait_for":["a"],"tool_wait_ms":500"#),
        ("d", 7, ""),
        ("e", 9, r#","wait_for":["c","b"],"delay":250"#),
    ];
    let text = rows.map(row).join("\n");
    let trace = parse(&text);
    let after = |parent, think| (Some(parent), Some(think));
    assert_eq!(links(&trace)[1..], [after(0, 3.01), after(0, 0.5), (None, None), after(2, 0.25)]);
    assert!(has_note(&trace, "1 requests have several in `wait_for`"));
    assert!(refusal(text.replace(r#"["c","b"]"#, r#"["e"]"#)).contains("5: `wait_for` leads back"));
    assert!(refusal(text.replace(r#"["c","b"]"#, "7")).contains("line 5: `wait_for`"));
}

proptest! {
    #![proptest_config(crate::seeded_cases(100))]

    #[test]
    fn a_growing_session_reads_alike_from_aiperf_and_tracelab(
        turns in proptest::collection::vec((1..3000_u32, 0..500_u32), 1..12),
    ) {
        let mut aiperf = String::new();
        let mut tracelab = String::new();
        let mut prompts = vec![0];
        let mut history = 0;
        for (round, (new, output)) in turns.into_iter().enumerate() {
            let prompt = history + new;
            aiperf += &format!(r#"{{"session_id":1,"delay":0,"input_length":{new},"output_length":{output}}}"#);
            tracelab += &format!(r#"{{"session_id":1,"round_index":{round},"input_tokens_total":{prompt},"output_tokens":{output}}}"#);
            prompts.push(prompt);
            history = prompt + output;
        }
        for trace in [read_as(&aiperf, TurnRows::Incremental), parse(&tracelab)] {
            prop_assert_eq!(&lengths(&trace)[..], &prompts[1..]);
            prop_assert_eq!(&reuse(&trace)[..], &prompts[..prompts.len() - 1]);
        }
    }

    #[test]
    fn dynamos_requests_wait_only_for_those_that_had_ended(
        requests in proptest::collection::vec((0..50_u32, 1..20_u32), 1..12),
    ) {
        let event = |&(start, took): &(u32, u32)| format!(
            r#"{{"event_type":"request_end","agent_context":{{"session_id":1}},"request":{{"request_received_ms":{start}e3,"total_time_ms":{took}000,"input_tokens":{took}}}}}"#
        );
        let trace = parse(&String::from_iter(requests.iter().map(event)));
        let end = |request: &crate::trace::Request| request.timestamp + f64::from(request.input_tokens);
        for request in &trace.requests {
            let ended = trace.requests.iter().map(end).filter(|&end| end <= request.timestamp);
            let waited_for = request.parent.map(|parent| end(&trace.requests[parent]));
            prop_assert_eq!(waited_for, ended.reduce(f64::max));
        }
    }
}
