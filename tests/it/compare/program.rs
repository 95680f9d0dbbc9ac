//! Policies that are programs. These are shell scripts, so that the tests need no Python.

use serde_json::Value;

use super::with_trace;
use crate::support::Scratch;

const ONCE: &str =
    "compare --trace trace.jsonl --dispatch-mode thinktime --workers 2 --skip-figures --repeats 1";
const SEND: &str = r#"echo "{\"request\":$request,\"send\":$first}""#;

/// Writes `own/mine.toml`, whose program keeps what it is told and runs `on_scene` for each scene.
fn write_program(here: &Scratch, keys: &str, on_scene: &str) {
    here.write("own/mine.toml", format!("rule = 'program'\ncommand = ['sh', 'mine.sh']\n{keys}"));
    let script = format!(
        r#"while read -r line; do
            printf '%s\n' "$line" >> told.jsonl
            case $line in *'"scene"'*)
                request=${{line#*'"request":'}}; request=${{request%%,*}}
                first=${{line#*'"id":'}}; first=${{first%%,*}}
                {on_scene}
            esac
        done"#
    );
    here.write("own/mine.sh", script);
}

fn lines(here: &Scratch, file: &str) -> Vec<Value> {
    here.text(file).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn a_program_gives_the_records_of_the_formula_that_it_copies() {
    let here = with_trace(5);
    write_program(&here, "", &SEND.replace("$first", r#"$first,\"decision\":\"lowest_score\""#));
    here.write("formula.toml", "score = 'index'");
    let command = ONCE.replace("--repeats 1", "--repeats 2");
    here.succeeds(&format!("{command} --policy own/mine.toml,formula.toml --out out"));
    for repeat in 0..2 {
        let records =
            |name| here.text(&format!("out/runs/thinktime/{name}/{repeat}/requests.jsonl"));
        assert_eq!(records("mine"), records("formula"));
    }
    std::fs::remove_file(here.path("own/told.jsonl")).unwrap();
    here.succeeds("report out");
    assert!(!here.path("own/told.jsonl").exists());
}

#[test]
fn a_program_is_told_its_seed_its_parameters_and_each_event_and_can_hold() {
    let here = with_trace(1);
    let hold_once = format!(
        r#"if [ -z "$held" ]; then held=1; echo "{{\"request\":$request,\"hold\":\"room\",\"until\":2.5}}"; else {SEND}; fi"#
    );
    write_program(&here, "signals = ['uncached']\nweight = 1", &hold_once);
    here.succeeds(&format!("{ONCE} --policy own/mine.toml --seed 7 --sweep weight=3 --out out"));
    let told = lines(&here, "own/told.jsonl");
    assert_eq!((&told[0]["seed"], &told[0]["parameters"]["weight"]), (&7.into(), &3.into()));
    let types = Vec::from_iter(told.iter().map(|message| message["type"].as_str().unwrap()));
    assert_eq!(types[..6], ["start", "scene", "scene", "dispatched", "first_token", "ended"]);
    let worker = &told[2]["workers"][0];
    assert_eq!((worker.as_object().unwrap().len(), &worker["uncached"]), (2, &512.into()));
    assert_eq!((&told[3]["worker"], &told[5]["output_tokens"]), (&worker["id"], &3.into()));
    assert_eq!(told.last().unwrap()["type"], "ended");
    assert_eq!(
        lines(&here, "out/weight-3/runs/thinktime/mine/0/requests.jsonl")[0]["held_ms"],
        2500.0
    );
}

#[test]
fn a_program_that_fails_ends_the_command_with_its_cause_and_finished_runs_are_kept() {
    let here = with_trace(2);
    let command = format!("{ONCE} --policy sticky,own/mine.toml --out out");
    let answer = |keys: &str| format!(r#"echo '{{"request":'$request,'{keys}}}'"#);
    for (keys, on_scene, cause) in [
        ("", "exit 3".to_owned(), "`sh mine.sh` ended, with exit status: 3"),
        ("timeout_secs = 0.01", ":".to_owned(), "gave no answer in 10ms"),
        ("", "echo thinking".to_owned(), "answered `thinking`, but that is not JSON"),
        ("", "yes | tr -d '\\n'".to_owned(), "over the limit of 1 MiB"),
        ("", format!("{SEND}; {SEND}"), "answer each scene once"),
        ("", answer(r#""send":1"#), "not the `id` of one of the scene's workers"),
        ("", answer(r#""sned":1"#), "unknown field `sned`"),
        ("", answer(r#""until":1"#), "either `send` or `hold`"),
        ("", answer(r#""hold":"room","scores":[1]"#), "one for each of 2 workers"),
        ("", answer(r#""send":'$first',"decision":"<b>""#), "`decision` must be"),
    ] {
        write_program(&here, keys, &on_scene);
        let _ = std::fs::remove_dir_all(here.path("out"));
        let outcome = here.command(&command).env("RAYON_NUM_THREADS", "1").output().unwrap();
        crate::support::Outcome::from(outcome).failed(2, cause);
        assert_eq!(here.json("out/runs/thinktime/sticky/0/run.json")["status"], "complete");
        assert_eq!(here.text("out/runs/thinktime/mine/0/requests.jsonl"), "");
    }
    write_program(&here, "", SEND);
    here.succeeds(&format!("{command} --resume"));
}

#[test]
fn what_a_program_has_started_ends_with_it() {
    let here = with_trace(1);
    write_program(&here, "", "(sleep 30; echo survived >&2) & echo nonsense");
    let outcome = here.fails(&format!("{ONCE} --policy own/mine.toml"), 2, "not JSON");
    assert!(!outcome.stderr.contains("survived"));
}

#[test]
fn resuming_keeps_no_run_of_a_program_as_it_was_before_an_edit() {
    let here = with_trace(2);
    let command = format!("{ONCE} --policy own/mine.toml --out out");
    for (decision, flag) in [("before", ""), ("after", "--resume")] {
        let answer = format!(r#"$first,\"decision\":\"{decision}\""#);
        write_program(&here, "", &SEND.replace("$first", &answer));
        here.succeeds(&format!("{command} {flag}"));
        let records = lines(&here, "out/runs/thinktime/mine/0/requests.jsonl");
        assert_eq!(records[0]["decision"], decision);
    }
}

#[test]
fn a_plan_takes_a_program_and_ends_if_it_fails() {
    let here = with_trace(2);
    let command =
        "plan --trace trace.jsonl --profile h20 --slo-ttft-ms 9000 --policy own/mine.toml";
    write_program(&here, "", SEND);
    let said = here.succeeds(command).stdout;
    assert!(said.contains("1 worker") && !said.contains("warmlane serve"), "{said}");
    write_program(&here, "", "exit 3");
    here.fails(command, 2, "exit status: 3");
}

#[test]
fn a_program_is_refused_outside_simulation_and_a_faulty_file_by_its_cause() {
    let here = with_trace(1);
    write_program(&here, "", SEND);
    for command in ["serve --port 0", "compare --fleet mock"] {
        here.fails(&format!("{command} --policy own/mine.toml"), 2, "runs only in simulation");
    }
    assert!(!here.path("own/told.jsonl").exists());
    for (keys, cause) in [
        ("", "missing field `command`"),
        ("command = []", "`command` is empty"),
        ("command = ['./absent']", "`./absent` cannot be started"),
        ("command = ['sh']\nsignals = ['hits']", "unknown signal `hits`"),
        ("command = ['sh']\ntimeout_secs = nan", "`timeout_secs` must be"),
    ] {
        here.write("faulty.toml", format!("rule = 'program'\n{keys}"));
        here.fails(&format!("{ONCE} --policy faulty.toml"), 2, cause);
    }
}
