use std::collections::BTreeSet;
use std::process::Stdio;

use super::with_trace;

#[test]
fn wrong_flags_and_files_are_named_before_anything_is_written() {
    let here = with_trace(2);
    here.write(
        "broken.jsonl",
        here.text("trace.jsonl").replacen("\"input_length\":768", "\"input_length\":\"many\"", 1),
    );
    here.write("typo.toml", "score = 'uncachd'");
    here.write("plan.toml", "wrokers = 2");
    here.write("none.toml", "workers = 0");
    here.write("secret.toml", "api_key = hush");
    for (flags, cause) in [
        ("--trace broken.jsonl", "broken.jsonl, line 2"),
        ("--trace missing.jsonl", "missing.jsonl"),
        ("--policy fastest", "leastwork, leastwork_kappa"),
        ("--policy typo.toml", "pending_prefill"),
        ("--policy sticky,sticky", "two arms are named `sticky`"),
        ("--router ../x=http://127.0.0.1:1", "can't name a folder"),
        ("--profile h21", "warmlane profiles"),
        ("--workers 0", "--workers"),
        ("--speed nan", "--speed"),
        ("--gpus 0", "needs --worker-urls"),
        ("--kv-tokens 5", "--kv-tokens: `kv_tokens` must be"),
        ("--config plan.toml", "unknown setting `wrokers`"),
        ("--config none.toml", "none.toml: `workers`: invalid value"),
        ("--config secret.toml", "secret.toml: line 1"),
        ("--resume --out nothing", "no run to --resume"),
        ("--out trace.jsonl/under", "cannot make the folder"),
    ] {
        assert!(!here.fails(&format!("compare {flags}"), 2, cause).stderr.contains("hush"));
    }
    assert!(!here.path("results").exists());
    here.fails("report .", 2, "holds no run");
    here.fails("--trace trace.jsonl", 2, "lists the commands");
}

#[test]
fn a_folder_is_refused_if_it_holds_a_name_that_any_command_writes() {
    let here = with_trace(2);
    let workers = here.mocks(1, "--profile quick.toml");
    let url = &workers.urls[0];
    let compare = "compare --trace trace.jsonl --policy sticky --repeats 1";
    let bench = format!("bench --url {url} --requests 2 --input-tokens 8 --output-tokens 2");
    let commands = [
        format!("{compare} --slo-ttft-ms 1000"),
        format!("{compare} --sweep workers=1"),
        format!("replay --url {url} --trace trace.jsonl"),
        format!("{bench} --rate 900 --repeats 1 --match-ttft-ms 1 --match-tpot-ms 1"),
        bench,
    ];
    let mut names = BTreeSet::new();
    for (out, command) in commands.iter().enumerate() {
        here.write(&format!("{out}/notes.txt"), "mine");
        here.succeeds(&format!("{command} --out {out}"));
        let entries = std::fs::read_dir(here.path(&out.to_string())).unwrap();
        names.extend(entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()));
    }
    names
        .retain(|name| !["notes.txt", "warmlane.json", "workers-1", "rate-900"].contains(&&**name));
    assert!(names.len() > 15, "{names:?}");
    for name in names {
        here.write(&format!("has-{name}/{name}"), "mine");
        here.fails(&format!("{compare} --out has-{name}"), 2, "choose another --out");
    }
    here.fails("report 0/runs/tracets/sticky/0", 2, "one run of a comparison");
}

#[test]
fn a_run_from_a_later_format_is_refused_by_its_version() {
    let here = with_trace(2);
    here.succeeds(
        "compare --trace trace.jsonl --policy sticky --repeats 1 --dispatch-mode tracets --out out",
    );
    let info = "out/runs/tracets/sticky/0/run.json";
    here.write(info, here.text(info).replacen("\"version\": 1", "\"version\": 2", 1));
    here.fails("report out", 2, "reads version 1");
}

#[test]
fn a_closed_pipe_is_no_failure_and_a_full_disk_is_named() {
    let here = with_trace(2);
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut command = here.command(
        "compare --trace trace.jsonl --policy sticky --repeats 1 --dispatch-mode tracets --out out",
    );
    assert!(command.stdout(writer.try_clone().unwrap()).stderr(writer).status().unwrap().success());

    if cfg!(target_os = "linux") {
        std::fs::remove_file(here.path("out/verdict.json")).unwrap();
        std::os::unix::fs::symlink("/dev/full", here.path("out/verdict.json")).unwrap();
        here.fails("report out", 2, "verdict.json: cannot write: No space left");
        assert_eq!(here.json("out/tracets.json")["sticky"]["n_ok"], 6);
        let full = std::fs::File::create("/dev/full").unwrap();
        assert_eq!(
            here.command("policies").stdout(full).stderr(Stdio::null()).status().unwrap().code(),
            Some(2)
        );
    }
}
