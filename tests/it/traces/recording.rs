//! `serve --record`, fed by `replay`, in front of mock workers.

use std::collections::HashMap;
use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};

use super::{ceiling, conversations, rows, stats};
use crate::rig::*;
use crate::support::{Mocks, Process, Scratch};

fn serve_command(workers: &Mocks, record: &str) -> String {
    format!("serve --worker-urls {} --policy leastwork --record {record}", workers.urls.join(" "))
}

/// A router that records into a folder which outlasts it.
struct Recording<'a> {
    here: &'a Scratch,
    router: Router,
}

impl<'a> Recording<'a> {
    fn start(here: &'a Scratch, workers: &Mocks, record: &str) -> Self {
        let command = serve_command(workers, &format!("'{}'", here.path(record).display()));
        Self { here, router: Router::start(Scratch::new(), &command) }
    }

    fn wait_for_rows(&self, outcome: &str, rows: usize) {
        self.router
            .await_metric(&format!("recorded_requests_total outcome={outcome}"), rows as f64);
    }

    /// Replays the conversations, and returns what `replay` wrote to standard error.
    fn replay(&self, flags: &str) -> String {
        self.here.write("t.jsonl", conversations());
        let url = format!("http://{}", self.router.address);
        self.here
            .succeeds(&format!("replay --url {url} --trace t.jsonl --speed 20 --out out {flags}"))
            .stderr
    }

    fn chat(&self, messages: &[Value]) {
        self.router.served_by(&chat_of(messages));
    }
}

fn chat_of(messages: &[Value]) -> Request {
    post(CHAT, json!({"messages": messages, "max_tokens": 3}))
}

fn message(role: &str, content: impl Into<String>) -> Value {
    json!({"role": role, "content": content.into()})
}

/// Each session's prompt and output lengths, in a fixed order.
fn lengths_by_session(trace: &str) -> Vec<Vec<(u64, u64)>> {
    let mut sessions = HashMap::<_, Vec<_>>::new();
    for row in rows(trace) {
        let [input, output] =
            ["input_length", "output_length"].map(|key| row[key].as_u64().unwrap());
        sessions.entry(row["session_id"].to_string()).or_default().push((input, output));
    }
    let mut sessions: Vec<_> = sessions.into_values().collect();
    sessions.iter_mut().for_each(|turns| turns.sort_unstable());
    sessions.sort();
    sessions
}

fn round_trip(format: &str) {
    let here = Scratch::new();
    let workers = here.mocks(2, "--profile quick.toml");
    let proxy = Recording::start(&here, &workers, "recorded.jsonl");
    let warnings = proxy.replay(&format!("--prompt-format {format}"));
    proxy.wait_for_rows("written", 24);
    drop(proxy);

    let recorded = here.text("recorded.jsonl");
    assert_eq!(lengths_by_session(&recorded), lengths_by_session(&conversations()));
    let before = ceiling(&here, "t.jsonl");
    let after = ceiling(&here, "recorded.jsonl");
    assert!(before > 0.5 && (before - after).abs() < 0.02, "{before} became {after}");
    assert!(!warnings.contains("prompt lengths differ"), "{warnings}");
    assert_eq!(stats(&here, "recorded.jsonl")["think_time_s"]["n"], 18);
}

#[test]
fn a_replay_of_token_ids_is_recorded_as_it_was_sent() {
    round_trip("ids");
}

#[test]
fn a_replay_of_text_is_recorded_as_it_was_sent() {
    round_trip("text");
}

#[test]
fn a_replay_of_text_reports_how_far_its_lengths_drifted() {
    let here = Scratch::new();
    let workers = here.mocks(1, "--profile quick.toml");
    // The mock's chat template alone has six tokens, and a message has at least one more.
    here.write("t.csv", "timestamp,input_length,output_length\n0,2,1\n0,300,1\n");
    let url = &workers.urls[0];
    let outcome =
        here.succeeds(&format!("replay --url {url} --trace t.csv --prompt-format text --out out"));
    assert!(outcome.stderr.contains("prompt lengths differ"), "{}", outcome.stderr);
    let drift = &here.json("out/report.json")["prompt_drift"];
    assert_eq!(
        (&drift["requests_that_differ"], &drift["largest_error_tokens"]),
        (&json!(1), &json!(5))
    );
}

#[test]
fn unnamed_conversations_are_told_apart_by_their_prefixes() {
    let here = Scratch::new();
    let workers = here.mocks(2, "--profile quick.toml");
    let proxy = Recording::start(&here, &workers, "recorded.jsonl");
    let mut chats = vec![vec![message("system", "Answer briefly. ".repeat(200))]; 3];
    for turn in 0..3 {
        for (number, chat) in chats.iter_mut().enumerate() {
            chat.push(message("user", format!("Question {turn} of chat {number}. ").repeat(30)));
            proxy.chat(chat);
            proxy.wait_for_rows("written", 3 * turn + number + 1);
            chat.push(message("assistant", "So it is."));
        }
    }
    let recorded = rows(&here.text("recorded.jsonl"));
    for (earlier, later) in recorded.iter().zip(&recorded[3..]) {
        assert_eq!(later["parent_chat_id"], earlier["chat_id"]);
    }
    let stats = stats(&here, "recorded.jsonl");
    assert_eq!(stats["sessions"], 3);
    assert!(stats["reuse_across_sessions"].as_f64().unwrap() > 0.1);
}

#[test]
fn a_recording_has_no_text_and_no_id_that_a_guess_could_be_tested_against() {
    let here = Scratch::new();
    let workers = here.mocks(1, "--profile quick.toml");
    let [one, other] = ["one.jsonl", "other.jsonl"].map(|name| {
        let proxy = Recording::start(&here, &workers, name);
        let secret = message("user", "My password is swordfish. ".repeat(40));
        proxy.router.served_by(&chat_of(&[secret]).session("marguerite"));
        proxy.wait_for_rows("written", 1);
        rows(&here.text(name)).remove(0)
    });
    let texts: Vec<&str> = one.as_object().unwrap().values().filter_map(Value::as_str).collect();
    assert_eq!(
        texts,
        ["recorded", one["session_id"].as_str().unwrap(), one["recorded_by"].as_str().unwrap()]
    );
    assert!(!one.to_string().contains("marguerite") && !one.to_string().contains("swordfish"));
    assert_ne!(one["session_id"], other["session_id"]);
    let [ids, other_ids] = [&one, &other].map(|row| row["hash_ids"].as_array().unwrap());
    assert!(ids.len() > 1 && ids.iter().all(|id| !other_ids.contains(id)));
    let refusal = here.fails("trace stats one.jsonl other.jsonl", 2, "under another key").stderr;
    assert!(refusal.contains("one.jsonl") && refusal.contains("other.jsonl"), "{refusal}");
    here.write("both.jsonl", here.text("one.jsonl") + &here.text("other.jsonl"));
    assert!(here.succeeds("trace stats both.jsonl").stderr.contains("the key of the others"));
}

/// Two conversations of six turns, through the routers in turn. Their first messages have few tokens
/// for their bytes and the others many, so routers that first see different turns place them apart.
fn converse_through(routers: &[Router], worker: &Fake, is_named: bool) {
    let mut chats = [0, 1].map(|chat| vec![message("user", text(chat, 6000))]);
    for turn in 0..6 {
        let usage = json!({"prompt_tokens": 4000 + 500 * turn, "completion_tokens": 1});
        worker.script(move |call| {
            call.reply(200, "", &json!({"choices": [], "usage": usage}).to_string())
        });
        let router = &routers[turn % routers.len()];
        for (number, chat) in chats.iter_mut().enumerate() {
            let written = router.metrics().sum("recorded_requests_total outcome=written");
            router.served_by(&if is_named { chat_of(chat).session(number) } else { chat_of(chat) });
            router.await_metric("recorded_requests_total outcome=written", written + 1.0);
            chat.extend([message("assistant", "Done."), message("user", text(turn, 250))]);
        }
    }
}

#[test]
fn the_recordings_of_routers_with_one_key_read_as_one_routers_does() {
    for is_named in [true, false] {
        let here = Scratch::new();
        let worker = Fake::new();
        here.write("key", "0123456789abcdef");
        let recording_to = |name: &str| {
            let record = here.path(name);
            let key = here.path("key");
            let flags = format!("--record {record:?} --record-key-file {key:?}");
            Router::over(std::slice::from_ref(&worker), &flags)
        };
        converse_through(&[recording_to("alone.jsonl")], &worker, is_named);
        converse_through(&["a.jsonl", "b.jsonl"].map(recording_to), &worker, is_named);
        let joined = stats(&here, "a.jsonl b.jsonl");
        assert_eq!([&joined["sessions"], &joined["think_time_s"]["n"]], [2, 10], "{is_named}");
        let alone = ceiling(&here, "alone.jsonl");
        let joined = ceiling(&here, "a.jsonl b.jsonl");
        assert!(alone > 0.78 && (alone - joined).abs() < 0.01, "{alone} became {joined}");
        here.succeeds("trace convert b.jsonl a.jsonl --out joined.jsonl");
        let turns = rows(&here.text("joined.jsonl")).into_iter().map(|row| row["turn"].clone());
        assert_eq!(Value::from_iter(turns), json!([1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6]));
    }
}

#[test]
fn a_restarted_router_goes_on_with_a_key_that_only_its_user_can_read() {
    let here = Scratch::new();
    let worker = Fake::new();
    let mut chat = vec![message("user", text(0, 3000))];
    for name in ["monday.jsonl", "tuesday.jsonl"] {
        let serve = format!("serve --worker-urls {} --record {:?}", worker.url, here.path(name));
        let elsewhere = Scratch::new();
        std::fs::create_dir_all(here.path("state")).unwrap();
        std::os::unix::fs::symlink(here.path("state"), elsewhere.path(".state")).unwrap();
        let router = Router::start(elsewhere, &serve);
        router.served_by(&chat_of(&chat));
        router.await_metric("recorded_requests_total outcome=written", 1.0);
        chat.extend([message("assistant", "Done."), message("user", text(1, 100))]);
    }
    assert_eq!(stats(&here, "monday.jsonl tuesday.jsonl")["sessions"], 1);
    assert!(ceiling(&here, "monday.jsonl tuesday.jsonl") > 0.45);
    let key = "state/warmlane/record-key";
    assert_eq!(here.path(key).metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert!(!here.text("monday.jsonl").contains(here.text(key).trim()));
    here.write("short", "password");
    let serve = "serve --worker-urls --port 0 --prometheus-port 0 --record t.jsonl";
    here.fails(&format!("{serve} --record-key-file short"), 2, "at least 16 random bytes");
}

#[test]
#[cfg(target_os = "linux")]
fn a_full_disk_is_counted_and_logged_once_and_fails_no_request() {
    let here = Scratch::new();
    let workers = here.mocks(2, "--profile quick.toml");
    let proxy = Recording::start(&here, &workers, "/dev/full");
    proxy.replay("");
    assert_eq!(here.json("out/report.json")["n_ok"], 24);
    proxy.wait_for_rows("failed", 24);
    assert_eq!(proxy.router.log().matches("cannot record to /dev/full").count(), 1);
}

#[test]
fn a_recording_cut_by_a_crash_loads_with_a_warning_and_can_go_on() {
    let here = Scratch::new();
    let workers = here.mocks(1, "--profile quick.toml");
    let record_two_and_die = || {
        let proxy = Recording::start(&here, &workers, "recorded.jsonl");
        for text in ["One. ", "Two. "] {
            proxy.chat(&[message("user", text.repeat(200))]);
        }
        proxy.wait_for_rows("written", 2);
    };
    let expect_requests = |requests: usize| {
        let warnings = here.succeeds("trace stats recorded.jsonl").stderr;
        assert!(warnings.contains("warning: recorded.jsonl, line 2: the recording was cut off"));
        assert_eq!(stats(&here, "recorded.jsonl")["requests"], requests);
    };
    record_two_and_die();
    let whole = here.text("recorded.jsonl");
    here.write("recorded.jsonl", &whole[..=whole.rfind(',').unwrap()]);
    expect_requests(1);
    record_two_and_die();
    expect_requests(3);
}

#[test]
fn a_recording_that_is_rotated_goes_on_in_a_new_file() {
    let here = Scratch::new();
    let workers = here.mocks(1, "--profile quick.toml");
    let proxy = Recording::start(&here, &workers, "recorded.jsonl");
    for (rows, kept_as) in [(1, "monday.jsonl"), (2, "tuesday.jsonl")] {
        proxy.chat(&[message("user", "Hello")]);
        proxy.wait_for_rows("written", rows);
        std::fs::rename(here.path("recorded.jsonl"), here.path(kept_as)).unwrap();
        assert_eq!(here.text(kept_as).lines().count(), 1);
    }
}

#[test]
fn a_file_that_new_rows_would_spoil_is_left_alone() {
    let here = Scratch::new();
    let workers = here.mocks(1, "--profile quick.toml");
    let proxy = Recording::start(&here, &workers, "recorded.jsonl");
    proxy.chat(&[message("user", "Hello")]);
    proxy.wait_for_rows("written", 1);
    here.write("t.jsonl", conversations());
    here.write("mine.json", r#"{"version":1,"name":"mine"}"#);
    here.succeeds("trace convert recorded.jsonl --out converted.jsonl");
    for (record, cause) in [
        ("recorded.jsonl --record-block-size 64", "was recorded with --record-block-size"),
        ("t.jsonl", "is not a recording"),
        ("mine.json", "is not a recording"),
        ("converted.jsonl", "is not a recording"),
    ] {
        let log = std::fs::File::create(here.path("refusal.log")).unwrap();
        let mut serve = Process(
            here.command(&(serve_command(&workers, record) + " --port 0 --prometheus-port 0"))
                .stderr(log)
                .spawn()
                .unwrap(),
        );
        assert_eq!(
            wait_for("serve to refuse the file", || serve.0.try_wait().unwrap()).code(),
            Some(2)
        );
        assert!(here.text("refusal.log").contains(cause), "{record}");
    }
}

#[test]
fn parallel_agents_under_one_name_are_recorded_as_separate_lines() {
    let here = Scratch::new();
    let workers = here.mocks(2, "--profile quick.toml");
    for (file, has_agent_ids) in [("by-header.jsonl", true), ("by-prompt.jsonl", false)] {
        let proxy = Recording::start(&here, &workers, file);
        // With the header, even agents that are given the same task are told apart.
        let task = |agent: usize| format!("Task {}. ", if has_agent_ids { 0 } else { agent });
        let mut chats = [0, 1, 2].map(|agent| vec![message("user", task(agent).repeat(300))]);
        for turn in 0..9 {
            let agent = turn % 3;
            let chat = &mut chats[turn % 3];
            let request = chat_of(chat).header("x-claude-code-session-id", "s");
            let named = request.clone().header("x-claude-code-agent-id", agent);
            proxy.router.served_by(if has_agent_ids { &named } else { &request });
            proxy.wait_for_rows("written", turn + 1);
            chat.extend([message("assistant", "Done."), message("user", "Go on. ".repeat(40))]);
        }
        let recorded = rows(&here.text(file));
        for (earlier, later) in recorded.iter().zip(&recorded[3..]) {
            assert_eq!(later["parent_chat_id"], earlier["chat_id"], "{file}");
        }
        assert_eq!(proxy.router.metrics().sum("sessions"), 3.0);
    }
}

#[test]
fn a_conversation_whose_reasoning_is_dropped_each_turn_is_recorded_as_one() {
    let here = Scratch::new();
    let workers = here.mocks(2, "--profile quick.toml");
    let proxy = Recording::start(&here, &workers, "recorded.jsonl");
    let mut history = vec![message("system", "Be brief. ".repeat(300)), message("user", "Fix it.")];
    for turn in 0..5 {
        let step =
            [message("assistant", "ls"), message("tool", format!("file{turn} ").repeat(200))];
        let mut with_reasoning = step.clone();
        with_reasoning[0]["reasoning_content"] = "Hm. ".repeat(100).into();
        proxy.chat(&[&history[..], &with_reasoning].concat());
        proxy.wait_for_rows("written", turn + 1);
        history.extend(step);
    }
    assert_eq!(rows(&here.text("recorded.jsonl"))[4]["turn"], 5);
}

#[test]
fn events_of_several_tokens_are_recorded_by_the_engines_own_counters() {
    for accepted in ["vllm:spec_decode_num_accepted_tokens_total", "unknown"] {
        let worker = Fake::new();
        worker.script(|call| call.open_stream().send(&TOKEN.repeat(120)).end(DONE));
        let count = |tokens: u32| {
            let page =
                format!("vllm:generation_tokens_total {tokens}\n{accepted} {}\n", tokens / 3 * 2);
            worker.page("/metrics", 200, &page);
            worker.await_probe();
        };
        let flags = format!("--record t.jsonl {QUICK_PROBES}");
        let router = Router::over(std::slice::from_ref(&worker), &flags);
        for tokens in [0, 360] {
            count(tokens);
            router.served_by(&stream("hi"));
        }
        router.await_metric("recorded_requests_total outcome=written", 2.0);
        let rows = rows(&router.here.text("t.jsonl"));
        assert_eq!([&rows[0]["output_length"], &rows[1]["output_length"]], [120, 360]);
    }
}
