//! The manual's commands and lists are those of the binary.

use std::path::Path;

use crate::support::Scratch;

/// The README and every page, by name.
fn pages() -> Vec<(String, String)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let files = std::fs::read_dir(root.join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let page = |path: std::path::PathBuf| {
        (path.display().to_string(), std::fs::read_to_string(path).unwrap())
    };
    files.chain([root.join("README.md")]).map(page).collect()
}

/// The arguments of each `warmlane` command in a page's shell blocks.
fn commands(page: &str) -> Vec<String> {
    let blocks = page
        .split("```sh\n")
        .skip(1)
        .map(|rest| rest.split("```").next().unwrap().replace("\\\n", " "));
    let of_block = |block: String| {
        Vec::from_iter(
            block.lines().filter_map(|line| Some(line.strip_prefix("warmlane ")?.to_owned())),
        )
    };
    blocks.flat_map(of_block).collect()
}

#[test]
fn the_commands_for_comparing_run_as_written() {
    let here = Scratch::new();
    let commands = commands(include_str!("../../docs/comparing.md"));
    assert!(commands.len() > 3);
    for command in commands {
        here.succeeds(&command);
    }
}

#[test]
fn the_other_commands_that_need_no_server_run_on_small_inputs() {
    let here = Scratch::new();
    std::fs::create_dir(here.path("claude-code")).unwrap();
    for trace in ["traffic.jsonl", "conversation_trace.jsonl", "claude-code/sessions.jsonl"] {
        here.succeeds(&format!("trace synth --sessions 4 --out {trace}"));
    }
    for profile in ["worker", "results/plan/tp4-kv8", "results/plan/tp2-kv8-offload"] {
        here.write(&format!("{profile}.toml"), include_str!("../../profiles/h20.toml"));
    }
    let pages = pages().into_iter().filter(|(name, _)| !name.ends_with("comparing.md"));
    let offline: Vec<String> = pages
        .flat_map(|(_, page)| commands(&page))
        .filter(|command| command.starts_with("compare") || command.starts_with("trace"))
        .collect();
    assert!(offline.len() > 5);
    for command in offline {
        // A closed loop would copy the sessions back up.
        let command = command.replace("--concurrent-sessions 24", "--concurrent-sessions 1");
        let command = command.replace("sessions=6,12,24,48,96", "sessions=1");
        let is_large = command.starts_with("compare") && !command.contains("--sessions");
        let smaller = if is_large { "--sessions 4 --repeats 1" } else { "" };
        let command = command.replace("--repeats 1", "");
        here.succeeds(&format!("{command} {smaller}"));
    }
}

#[test]
fn every_flag_in_a_command_of_the_manual_exists() {
    let here = Scratch::new();
    for (name, command) in
        pages().iter().flat_map(|(name, page)| commands(page).into_iter().map(move |c| (name, c)))
    {
        let words = Vec::from_iter(
            command.split_whitespace().take_while(|word| !["|", "#", "&&"].contains(word)),
        );
        let subcommand = match words[0] {
            "trace" => words[..2].join(" "),
            flag if flag.starts_with("--") => "serve".to_owned(),
            name => name.to_owned(),
        };
        let help = here.succeeds(&format!("help {subcommand}")).stdout;
        for flag in words.iter().filter(|word| word.starts_with("--")) {
            assert!(help.split_whitespace().any(|word| word == *flag), "{name}: {flag}");
        }
    }
}

#[test]
fn every_policy_and_signal_is_in_the_manual() {
    let here = Scratch::new();
    let page = include_str!("../../docs/policies.md");
    here.write("typo.toml", "score = 'x'");
    let refusal = here.fails("compare --policy typo.toml", 2, "the signals are ").stderr;
    let signals =
        refusal.split_once("the signals are ").unwrap().1.lines().next().unwrap().split(", ");
    for name in signals.chain(Vec::from_iter(warmlane::routing::PolicySpec::preset_names())) {
        assert!(page.contains(&format!("`{name}`")), "{name}");
    }
    here.write("stalls.toml", include_str!("../../policies/examples/stalls.toml"));
    here.succeeds("compare --policy stalls.toml --sessions 5 --repeats 1 --dispatch-mode tracets");
}
