//! Trying the router beside another: passing traffic through, and `report` on two access logs.

use rustix::process::Signal;
use serde_json::json;

use crate::rig::*;
use crate::support::Scratch;

/// 40 conversations of 3 turns, one every `gap` seconds. The tenant `a` has short prompts and a TTFT
/// of about a second, and `b` long ones and `ttft_of_b`.
fn log(gap: i64, ttft_of_b: f64) -> String {
    let line = |number: i64| {
        let session = number / 3;
        let spread = 0.9 + 0.05 * (number / 6 % 5) as f64;
        let (tenant, tokens, ttft) =
            if session % 2 == 0 { ("a", 1000, 1000.0) } else { ("b", 30_000, ttft_of_b) };
        let line = json!({
            "time": jiff::Timestamp::from_second(1_800_000_000 + number * gap).unwrap().to_string(),
            "request_id": number.to_string(), "session": session.to_string(), "tenant": tenant,
            "outcome": "ok", "status": 200, "ttft_ms": ttft * spread, "e2e_ms": 9000.0 * spread,
            "prompt_tokens": tokens, "cached_tokens": tokens / 2, "output_tokens": 50,
        });
        format!("{line}\n")
    };
    (0..120).map(line).collect()
}

/// The row of a group in a table, with single spaces.
fn row(report: &str, table: &str, group: &str) -> String {
    let mut lines = report.lines().skip_while(|line| *line != table);
    let row = lines.find(|line| line.starts_with(group)).expect(report);
    Vec::from_iter(row[group.len()..].split_whitespace()).join(" ")
}

#[test]
fn a_change_is_found_in_its_tenant_and_its_length_and_nowhere_else() {
    let here = Scratch::new();
    here.write("before", log(10, 8000.0));
    here.write("after", log(10, 2000.0) + "{\"time\": \"cut sh");
    let outcome = here.succeeds("report before after");
    let ttft = |group| row(&outcome.stdout, "Mean TTFT", group);
    assert_eq!(ttft("tenant b"), "8.00 s 2.00 s -75% -76% to -74% 8.80 s 2.20 s");
    assert_eq!(ttft("prompts of 16,000 to 64,000"), ttft("tenant b"));
    assert!(ttft("tenant a").contains("+0% -5% to +5%"), "{}", outcome.stdout);
    assert!(outcome.stdout.contains("Mean TTFT changed by -67% ("));
    assert!(outcome.stdout.contains("Mean E2E can't be told apart"));
    assert!(outcome.stderr.contains("after: 1 lines") && !outcome.stderr.contains("loads differ"));
}

#[test]
fn each_bad_end_is_a_loss_and_an_unknown_one_is_left_out_with_a_warning() {
    let here = Scratch::new();
    here.write("before", log(10, 8000.0));
    let mut after = log(10, 8000.0);
    for word in ["worker_error", "unreachable", "timeout", "abandoned", "OK"] {
        after = after.replacen("\"ok\"", &format!("\"{word}\""), 1);
    }
    here.write("after", after);
    let outcome = here.succeeds("report before after");
    assert!(row(&outcome.stdout, "Lost requests", "all").starts_with("0.000 0.034"));
    assert!(outcome.stderr.contains("after: 1 lines"), "{}", outcome.stderr);
}

#[test]
fn a_stream_that_is_shed_after_its_200_is_lost_and_a_refused_model_is_rejected() {
    let here = Scratch::new();
    here.write("before", log(10, 8000.0));
    let refuse = |(number, line): (usize, &str)| {
        let mut line: serde_json::Value = line.parse().unwrap();
        if let Some(&status) = [200, 404, 404].get(number % 12) {
            (line["outcome"], line["status"]) = ("refused".into(), status.into());
        }
        format!("{line}\n")
    };
    here.write("after", String::from_iter(log(10, 8000.0).lines().enumerate().map(refuse)));
    let report = here.succeeds("report before after").stdout;
    assert!(row(&report, "Lost requests", "all").starts_with("0.000 0.083"), "{report}");
    assert!(row(&report, "Rejected requests", "all").starts_with("0.000 0.167"), "{report}");
}

#[test]
fn loads_that_differ_for_each_worker_get_a_warning() {
    let here = Scratch::new();
    here.write("before", log(10, 8000.0));
    here.write("after", log(30, 2000.0));
    here.write("mix", log(10, 8000.0).replace("\"b\"", "\"a\"").replace(":50}", ":99}"));
    let warnings = |arguments| here.succeeds(&format!("report {arguments}")).stderr;
    assert!(warnings("before after").contains("requests a minute by -67%"));
    assert!(!warnings("before after --workers 6,2").contains("loads differ"));
    assert!(warnings("before mix").contains("output tokens by +98%, the share of a by +50 points"));
    here.write("trace", "{\"input_length\": 5}\n");
    here.fails("report before trace", 2, "trace: it has no access log's line");
    here.fails("report before", 2, "two access logs");
    here.fails("report before after --workers 6", 2, "two counts");
}

#[test]
fn the_manuals_first_step_changes_nothing_and_its_log_can_be_reported() {
    let manual = include_str!("../../../docs/trial.md").replace("\\\n", " ");
    let command = manual.lines().find_map(|line| line.strip_prefix("warmlane ")).unwrap();
    let present = Fake::new();
    let mut router = Router::start(
        Scratch::new(),
        &command.replace("http://present-router:30000", &present.url),
    );
    let request = post(CHAT, with(chat_body("hi"), "model", "unlisted")).bearer("own").session("s");
    router.served_by(&request);
    let passed = ["authorization", "x-session-id"]
        .map(|name| present.last_call().header(name).map(str::to_owned));
    assert_eq!(passed, ["Bearer own", "s"].map(|value| Some(value.to_owned())));
    for (sent, status) in (2..).zip([503, 429, 500].repeat(4)) {
        present.script(move |call| call.fail(status));
        router.send(&request).refused(status, "scripted");
        assert_eq!(present.count(), sent);
    }
    router.signal(Signal::TERM);
    router.exit_status();
    let report = router.here.succeeds("report before.jsonl before.jsonl").stdout;
    assert!(row(&report, "Lost requests", "all").starts_with("0.923 0.923"), "{report}");
}
