//! What is logged, and what never is.

use serde_json::Value;

use crate::rig::*;
use crate::support::Scratch;

#[test]
fn no_prompt_reply_session_or_key_is_logged_even_when_things_fail() {
    for format in ["text", "json"] {
        let fleet = Fleet::of(2);
        let here = Scratch::new();
        let keys =
            "api_key = \"SECRET-1\"\nclient_api_keys = [\"SECRET-2\"]\nadmin_token = \"SECRET-3\"";
        here.write("w.toml", keys);
        let flags = format!("--config w.toml --log-level debug --log-format {format}");
        let urls = format!("{} {}", fleet[0].url, fleet[1].url);
        let router = Router::start(here, &format!("serve --worker-urls {urls} {flags}"));
        const ERROR: &str = "data: {\"error\": {\"code\": 500, \"message\": \"SECRET\"}}\n\n";
        let scripts: [fn(&Call); 5] = [
            Call::succeed,
            |call| call.reply(500, "", "SECRET"),
            |call| call.open_stream().end(ERROR),
            |call| call.open_stream().send(TOKEN).end(ERROR),
            |call| call.open_stream().send(TOKEN).cut(),
        ];
        let request = stream("SECRET prompt").session("SECRET").header("x-request-id", "traced");
        for script in scripts {
            fleet.iter().for_each(|worker| worker.script(script));
            router.send(&request.clone().bearer("SECRET-2")).text();
        }
        router.send(&request.bearer("SECRET-wrong")).refused(401, "API key");
        let unknown = post("/v1/chat/completions?key=SECRET", r#"{"model": "SECRET"}"#);
        router.send(&unknown.bearer("SECRET-2")).refused(404, "model");
        for broken in ["api_key = SECRET", "api_key = \"SECRET\\nx\"", "api_key = {a = \"SECRET\"}"]
        {
            router.here.write("w.toml", broken);
            router.admin(&post("/reload", "").bearer("SECRET-3")).refused(400, "old settings");
        }

        let log = router.log();
        assert!(!log.contains("SECRET"), "{log}");
        for message in ["attempt failed", "attempt ended", "broke off", "refused: unauthorized"] {
            let line = log.lines().find(|line| line.contains(message)).unwrap();
            assert!(line.contains("traced"), "{line}");
        }
        if format == "json" {
            let lines: Vec<Value> = log.lines().map(|l| serde_json::from_str(l).unwrap()).collect();
            assert!(lines.iter().all(|line| line["level"].is_string()));
            assert!(lines.iter().any(|line| line["request_id"] == "traced"));
        }
    }
}

#[test]
fn a_sound_request_logs_nothing_by_default() {
    let fleet = Fleet::of(1);
    let router = Router::over(&fleet, "");
    router.await_log("worker is serving");
    let before = router.log();
    router.served_by(&stream("hi"));
    assert_eq!(router.log(), before);
}
