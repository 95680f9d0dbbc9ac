//! A full disk, a read-only folder, a port in use and a closed pipe, for each command they can meet.
#![cfg(target_os = "linux")]

use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Resource, Rlimit, geteuid, prlimit};

use crate::rig::Fake;
use crate::rig::scripted::Reply;
use crate::support::{Outcome, Process, Scratch};

const NOBODY: u32 = 65534;
const REQUESTS: usize = 60;
const COMPARE: &str = "compare --policy sticky --repeats 1 --dispatch-mode tracets";
const ESTIMATE: &str = "calibrate --model-config config.json --gpu-model h100";

/// A folder with what the commands read, and a server for those that need one.
fn setting() -> (Scratch, Fake) {
    let here = Scratch::new();
    let row =
        |n| format!(r#"{{"timestamp":{n},"input_length":8,"output_length":1,"hash_ids":[{n}]}}"#);
    here.write("trace.jsonl", Vec::from_iter((0..REQUESTS).map(row)).join("\n"));
    let model = r#"{"hidden_size":512,"num_hidden_layers":4,"num_attention_heads":8,
        "intermediate_size":2048,"vocab_size":32000,"max_position_embeddings":4096}"#;
    here.write("config.json", model);
    (here, Fake::replying(|_| Reply::tokens(1)))
}

fn bench(server: &Fake) -> String {
    format!("bench --url {} --requests {REQUESTS} --input-tokens 8 --output-tokens 1", server.url)
}

/// Each command that prints and ends, with a file that it leaves.
fn printing_commands(server: &Fake) -> [(String, Option<&'static str>); 12] {
    let url = &server.url;
    [
        (format!("{COMPARE} --trace trace.jsonl --out a"), Some("a/index.html")),
        ("report a".to_owned(), None),
        (format!("replay --url {url} --trace trace.jsonl --out b"), Some("b/report.json")),
        (format!("{} --out c", bench(server)), Some("c/bench.json")),
        (format!("{ESTIMATE} --out d.toml"), Some("d.toml")),
        ("trace stats trace.jsonl".to_owned(), None),
        ("trace stats trace.jsonl --json".to_owned(), None),
        ("trace convert trace.jsonl --out -".to_owned(), None),
        ("trace synth --sessions 2 --out -".to_owned(), None),
        ("policies".to_owned(), None),
        ("completions bash".to_owned(), None),
        ("--help".to_owned(), None),
    ]
}

fn closed_pipe() -> std::io::PipeWriter {
    std::io::pipe().unwrap().1
}

#[test]
fn a_closed_pipe_fails_no_command_and_loses_no_file() {
    let (here, server) = setting();
    for (arguments, file) in printing_commands(&server) {
        let status = here.command(&arguments).stdout(closed_pipe()).stderr(closed_pipe()).status();
        assert_eq!(status.unwrap().code(), Some(0), "{arguments}");
        assert!(file.is_none_or(|file| !here.text(file).is_empty()), "{arguments}");
    }
}

#[test]
fn standard_output_on_a_full_disk_is_named_and_loses_no_file() {
    let (here, server) = setting();
    let mock = ("mock --workers 1 --port 0".to_owned(), None);
    for (arguments, file) in printing_commands(&server).into_iter().chain([mock]) {
        let output = here.command(&arguments).stdout(File::create("/dev/full").unwrap()).output();
        Outcome::from(output.unwrap()).failed(2, "cannot write to standard output: No space left");
        assert!(file.is_none_or(|file| !here.text(file).is_empty()), "{arguments}");
    }
}

#[test]
fn a_file_on_a_full_disk_is_named_and_a_measured_profile_is_still_printed() {
    let (here, _) = setting();
    for name in ["full", "full.gz", "full.zst", "trace.svg"] {
        symlink("/dev/full", here.path(name)).unwrap();
    }
    for (arguments, file) in [
        ("trace convert trace.jsonl --out full", "full"),
        ("trace convert trace.jsonl --out full.gz", "full.gz"),
        ("trace synth --sessions 1 --out full.zst", "full.zst"),
        ("trace stats trace.jsonl --figs .", "trace.svg"),
    ] {
        here.fails(arguments, 2, &format!("{file}: cannot write: No space left"));
    }
    let outcome = here.fails(&format!("{ESTIMATE} --out full"), 2, "full: cannot write: No space");
    assert!(outcome.stdout.contains("kv_tokens = "));
}

fn limit_files(child: &Child, bytes: u64) {
    let limit = Rlimit { current: Some(bytes), maximum: Some(bytes) };
    prlimit(Some(Pid::from_child(child)), Resource::Fsize, limit).unwrap();
}

/// Runs a command whose files can't grow past `bytes`. It must begin by reading standard input,
/// which keeps it waiting until the limit is set.
fn run_limited(here: &Scratch, arguments: &str, input: &str, bytes: u64) -> Outcome {
    let mut command = here.command(arguments);
    let pipes = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = pipes.spawn().unwrap();
    limit_files(&child, bytes);
    child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    child.wait_with_output().unwrap().into()
}

#[test]
fn a_run_that_runs_out_of_room_keeps_its_records_and_says_how_to_go_on() {
    let (here, server) = setting();
    let trace = here.text("trace.jsonl");
    let url = &server.url;
    let full = "requests.jsonl: cannot write: File too large";

    let compare = format!("{COMPARE} --trace - --out a");
    run_limited(&here, &compare, &trace, 4096).failed(2, full).failed(2, "--resume");
    run_limited(&here, &format!("{compare} --resume"), &trace, 1 << 30).succeeded();
    assert_eq!(here.json("a/tracets.json")["sticky"]["n_ok"], REQUESTS);

    let replay = format!("replay --url {url} --trace - --out b");
    run_limited(&here, &replay, &trace, 4096).failed(2, full).failed(2, "warmlane report b");
    here.succeeds("report b");
    assert_eq!(
        here.json("b/report.json")["n_ok"],
        here.text("b/requests.jsonl").matches('\n').count()
    );

    let load_test = format!("{} --config /dev/stdin --out c", bench(&server));
    run_limited(&here, &load_test, "version = 1", 4096).failed(2, full);
    assert!(here.text("c/requests.jsonl").matches('\n').count() > 1);
}

#[test]
fn records_whose_report_finds_no_room_can_be_reported_later() {
    let (here, _) = setting();
    let compare = format!("{COMPARE} --trace - --out a");
    run_limited(&here, &compare, &here.text("trace.jsonl"), 40_000)
        .failed(2, "File too large")
        .failed(2, "warmlane report a");
    here.succeeds("report a");
    assert_eq!(here.json("a/tracets.json")["sticky"]["n_ok"], REQUESTS);
}

#[test]
fn a_file_that_finds_no_room_leaves_the_old_one_whole_even_behind_a_link() {
    let (here, _) = setting();
    here.write("kept/old.jsonl", "old");
    symlink("kept/old.jsonl", here.path("link.jsonl")).unwrap();
    for out in ["kept/old.jsonl", "link.jsonl"] {
        let convert = format!("trace convert - --out {out}");
        run_limited(&here, &convert, &here.text("trace.jsonl"), 100).failed(2, "File too large");
        assert_eq!(here.text("kept/old.jsonl"), "old");
        assert_eq!(fs::read_dir(here.path("kept")).unwrap().count(), 1);
    }
    here.succeeds("trace convert trace.jsonl --out link.jsonl");
    assert_eq!(here.text("kept/old.jsonl").lines().count(), REQUESTS);
}

/// Root may write anywhere, so it runs the command as nobody: by a descriptor, since nobody may
/// not be let into the build folder.
fn run_unprivileged(here: &Scratch, arguments: &str) -> Outcome {
    let usual = here.command(arguments);
    let binary = File::open(usual.get_program()).unwrap();
    let mut command = Command::new(format!("/proc/self/fd/{}", binary.as_raw_fd()));
    command.args(usual.get_args()).current_dir(here.path("")).env_clear();
    if geteuid().is_root() {
        command.uid(NOBODY).gid(NOBODY);
    }
    command.output().unwrap().into()
}

#[test]
fn a_read_only_folder_is_named_before_any_request_is_sent() {
    let (here, server) = setting();
    here.succeeds(&format!("{COMPARE} --trace trace.jsonl --out done"));
    fs::create_dir(here.path("empty")).unwrap();
    let set_mode = |mode| {
        for entry in walkdir::WalkDir::new(here.path("")) {
            fs::set_permissions(entry.unwrap().path(), Permissions::from_mode(mode)).unwrap();
        }
    };
    let url = &server.url;
    let page = here.text("done/index.html");
    set_mode(0o555);
    let outcomes = [
        (format!("{COMPARE} --trace trace.jsonl"), "results"),
        (format!("{COMPARE} --trace trace.jsonl --out empty/new"), "empty/new"),
        (format!("{COMPARE} --trace trace.jsonl --worker-urls {url} --out empty"), "empty/"),
        (
            format!("replay --url {url} --trace trace.jsonl --prompt-format text --out empty"),
            "empty/",
        ),
        (format!("{} --api chat --warmup 2 --out empty", bench(&server)), "empty/"),
        (
            format!("calibrate --url {url} --kv-tokens 99 --max-model-len 99 --out empty/p"),
            "empty/p",
        ),
        ("report done".to_owned(), "done/"),
        ("trace convert trace.jsonl --out empty/t".to_owned(), "empty/t"),
        ("trace synth --sessions 1 --out empty/t".to_owned(), "empty/t"),
        ("trace stats trace.jsonl --figs empty".to_owned(), "empty/"),
        (
            "serve --worker-urls --port 0 --prometheus-port 0 --record empty/t".to_owned(),
            "--record",
        ),
    ]
    .map(|(arguments, place)| (run_unprivileged(&here, &arguments), place));
    set_mode(0o755);
    for (outcome, place) in outcomes {
        outcome.failed(2, "Permission denied").failed(2, place);
    }
    assert_eq!((server.bodies().len(), here.text("done/index.html")), (0, page));
}

#[test]
fn a_folder_is_refused_once_a_run_has_written_there_but_not_after_a_false_start() {
    let (here, server) = setting();
    let load_test = format!("{} --rate 500,1000 --out a", bench(&server));
    here.fails(&format!("{load_test} --restart-command 'exit 1'"), 1, "--restart-command");
    here.succeeds(&load_test);
    here.fails(&format!("{COMPARE} --out a"), 2, "holds a run already");
}

#[test]
fn a_port_in_use_is_named_and_leaves_no_recording() {
    let (here, server) = setting();
    let port = server.url.rsplit(':').next().unwrap();
    for arguments in [
        format!("mock --workers 1 --port {port}"),
        format!("serve --worker-urls --record t --port {port} --prometheus-port 0"),
        format!("serve --worker-urls --record t --port 0 --prometheus-port {port}"),
    ] {
        here.fails(
            &arguments,
            2,
            &format!("cannot listen on 127.0.0.1:{port}: Address already in use"),
        );
    }
    assert!(!here.path("t").exists());
}

#[test]
fn a_router_serves_on_when_its_recording_has_no_room_and_nobody_reads_its_log() {
    let (here, server) = setting();
    let serve =
        format!("serve --worker-urls {} --port 0 --prometheus-port 0 --record t", server.url);
    let mut command = here.command(&format!("{serve} --log-level debug --log-format json"));
    let mut router = Process(command.stderr(Stdio::piped()).spawn().unwrap());
    limit_files(&router.0, 1000);
    let log = serde_json::Deserializer::from_reader(router.0.stderr.take().unwrap()).into_iter();
    let address = log
        .map(Result::unwrap)
        .find_map(|line: serde_json::Value| Some(line["address"].as_str()?.to_owned()));
    let url = format!("http://{}", address.unwrap());
    for out in ["a", "b"] {
        here.succeeds(&format!("replay --url {url} --trace trace.jsonl --out {out}"));
    }
    assert_eq!(router.0.try_wait().unwrap(), None);
    here.succeeds("trace stats t");
}
