//! The cause of each cache miss, in the access log, the metrics and the status.

use serde_json::{Value, json};

use crate::rig::*;
use crate::support::{Mocks, QUICK_PROFILE, Scratch};

const MESSAGES: &str = "/v1/messages";

fn router_over(workers: usize) -> (Mocks, Router) {
    let here = Scratch::new();
    here.write("small.toml", QUICK_PROFILE.replace("100000", "20000").replace("50000", "10000"));
    let mocks = here.mocks(workers, "--profile small.toml --model m");
    let serve = format!("serve --worker-urls {} --policy sticky", mocks.urls.join(" "));
    let router = Router::start(here, &format!("{serve} --access-log access.jsonl"));
    (mocks, router)
}

/// Each part is a seed, and has about 1,000 tokens.
fn turn(route: &str, tool: usize, system: usize, dialogue: &[usize]) -> Value {
    let message = |role, seed: usize| json!({"role": role, "content": text(seed, 1000)});
    let mut messages = Vec::from_iter(dialogue.iter().map(|&seed| message("user", seed)));
    let tool = json!({"name": "f", "description": text(tool, 1000), "input_schema": {}});
    let mut body = json!({"model": "m", "max_tokens": 2, "tools": [tool]});
    if route == CHAT {
        messages.insert(0, message("system", system));
        body["tools"] = json!([{"type": "function", "function": tool}]);
    } else {
        body["system"] = text(system, 1000).into();
    }
    with(body, "messages", messages)
}

/// The line of a request, which must succeed.
#[track_caller]
fn line_of(router: &Router, request: Request) -> Value {
    let id = router.send(&request).ok().header("x-request-id").unwrap().to_owned();
    wait_for("its line", || {
        let log = router.here.text("access.jsonl");
        log.lines().find(|line| line.contains(&id))?.parse().ok()
    })
}

/// Its cause, its recomputed tokens in thousands, and its first changed message.
fn miss_in(line: &Value) -> Value {
    let thousands = (line["recomputed_tokens"].as_f64().unwrap() / 1000.0).round() as u64;
    json!([line["miss_cause"], thousands, line["first_changed_message"]])
}

#[test]
fn each_change_to_a_named_conversation_is_told_with_usage_or_without() {
    for (route, stream, first_of_dialogue) in
        [(CHAT, false, 1), (CHAT, true, 1), (MESSAGES, true, 0)]
    {
        let (_mocks, router) = router_over(1);
        let turns = [
            (turn(route, 1, 2, &[10]), json!(["new", 3, null])),
            (turn(route, 1, 2, &[10, 11]), json!([null, 0, null])),
            (turn(route, 1, 3, &[10, 11, 12]), json!(["system_changed", 3, null])),
            (turn(route, 4, 3, &[10, 11, 12, 13]), json!(["tools_changed", 5, null])),
            (
                turn(route, 4, 3, &[10, 11, 22, 13, 14]),
                json!(["history_changed", 2, first_of_dialogue + 2]),
            ),
            (turn(route, 4, 3, &[10, 11, 22, 13, 14]), json!([null, 0, null])),
        ];
        let lines = turns.map(|(body, expected)| {
            let line = line_of(&router, post(route, with(body, "stream", stream)).session("s"));
            assert_eq!(miss_in(&line), expected, "{line}");
            line
        });
        assert!(lines.iter().all(|line| line["session"] == lines[0]["session"]));

        let tokens = &lines[2]["recomputed_tokens"];
        let metrics = router.metrics();
        assert_eq!(
            metrics.sum("prefill_tokens_total cause=system_changed"),
            tokens.as_f64().unwrap()
        );
        assert!((3900.0..4500.0).contains(&metrics.sum("prefill_tokens_total cause=appended")));
        let seconds = metrics.sum("prefill_seconds_sum cause=system_changed");
        let in_status = wait_for("the status", || {
            let row =
                router.admin(&get("/status")).json()["prefill_by_cause"]["system_changed"].take();
            (row["tokens"] == *tokens).then_some(row)
        });
        assert!(seconds > 0.0 && (in_status["seconds"].as_f64().unwrap() - seconds).abs() < 0.002);
    }
}

#[test]
fn an_eviction_is_told_by_the_reply_and_outweighs_a_small_change() {
    let (mocks, router) = router_over(1);
    let send = |dialogue| line_of(&router, post(CHAT, turn(CHAT, 1, 2, dialogue)).session("s"));
    let crowd = |seeds: [usize; 3]| {
        for seed in seeds {
            let body = json!({"prompt": text(seed, 8000), "max_tokens": 1});
            Connection::to(&mocks.urls[0]).send(&post(COMPLETIONS, body)).reply().ok();
        }
    };
    send(&[10]);
    crowd([101, 102, 103]);
    assert_eq!(miss_in(&send(&[10, 11])), json!(["evicted", 3, null]));
    crowd([104, 105, 106]);
    assert_eq!(miss_in(&send(&[10, 21, 12])), json!(["evicted", 4, null]));
}

#[test]
fn token_ids_that_differ_only_after_the_last_whole_block_were_not_evicted() {
    let (_mocks, router) = router_over(1);
    let causes = [(2500, 0), (2100, 900), (1000, 3000)].map(|(kept, new)| {
        let ids = Vec::from_iter((0..kept).chain(std::iter::repeat_n(kept, new)));
        let request = post(COMPLETIONS, json!({"prompt": ids, "max_tokens": 1})).session("s");
        line_of(&router, request)["miss_cause"].take()
    });
    assert_eq!(json!(causes), json!(["new", null, "history_changed"]));
}

#[test]
fn a_turn_on_another_worker_has_moved() {
    let (_mocks, router) = router_over(2);
    let send = |dialogue| line_of(&router, post(CHAT, turn(CHAT, 1, 2, dialogue)));
    let home = &send(&[10])["worker"];
    router.admin(&post(&format!("/workers/{home}/drain"), "")).ok();
    assert_eq!(miss_in(&send(&[10, 11])), json!(["moved", 3, null]));
}

#[test]
fn a_retry_is_not_the_turn_after_its_own_failed_attempt() {
    let fleet = Fleet::of(2);
    fleet[0].script(|call| call.fail(503));
    let router = Router::over(&fleet, "--policy sticky --access-log access.jsonl");
    let line = line_of(&router, post(CHAT, turn(CHAT, 1, 2, &[10])));
    assert_eq!((&line["attempts"], miss_in(&line)), (&json!(2), json!(["new", 3, null])));
}

#[test]
fn a_turn_that_was_refused_is_not_taken_to_have_been_evicted() {
    let (_mocks, router) = router_over(1);
    let too_long = Vec::from_iter(10..30);
    let refuse = |system| {
        router.send(&post(CHAT, turn(CHAT, 1, system, &too_long)).session("s")).refused(400, "");
    };
    let miss = |system, dialogue| {
        miss_in(&line_of(&router, post(CHAT, turn(CHAT, 1, system, dialogue)).session("s")))
    };
    assert_eq!(miss(2, &too_long[..1]), json!(["new", 3, null]));
    refuse(2);
    assert_eq!(miss(2, &too_long[..3]), json!([null, 0, null]));
    refuse(3);
    assert_eq!(miss(3, &too_long[..4]), json!(["system_changed", 4, null]));
}

#[test]
fn an_edit_of_the_last_message_does_not_hide_a_later_change_of_history() {
    let (_mocks, router) = router_over(1);
    let dialogues: [&[usize]; 4] = [&[10, 11], &[10, 11, 12], &[10, 11, 22], &[10, 21, 22, 13]];
    let [first, .., last] =
        dialogues.map(|all| line_of(&router, post(CHAT, turn(CHAT, 1, 2, all)).session("s")));
    assert_eq!(miss_in(&last), json!(["history_changed", 2, 2]));
    assert_eq!(last["session"], first["session"]);
}

#[test]
fn under_one_name_another_system_prompt_with_another_task_is_a_new_conversation() {
    let (_mocks, router) = router_over(1);
    let [parent, child] = [turn(CHAT, 1, 2, &[10]), turn(CHAT, 3, 4, &[20])]
        .map(|body| line_of(&router, post(CHAT, body).session("s")));
    assert!(child["miss_cause"] == "new" && child["session"] != parent["session"], "{child}");
}
