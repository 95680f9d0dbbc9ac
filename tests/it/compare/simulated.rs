use super::with_trace;

const SMALL: &str = "compare --trace trace.jsonl --workers 3 --dispatch-mode thinktime";

#[test]
fn the_default_comparison_writes_the_whole_folder() {
    let here = with_trace(1);
    let outcome = here.succeeds("compare --repeats 2 --sessions 40");
    let folder = std::fs::read_dir(here.path("results")).unwrap().next().unwrap().unwrap().path();
    let folder = folder.to_str().unwrap();
    for file in [
        "index.html",
        "summary.csv",
        "summary.md",
        "figs/comparison.svg",
        "figs/comparison.png",
        "runs/tracets/sticky/1/gpu.jsonl",
    ] {
        assert!(here.path(&format!("{folder}/{file}")).is_file(), "{file}");
    }
    let reports = here.json(&format!("{folder}/tracets.json"));
    let policies = Vec::from_iter(reports.as_object().unwrap().keys());
    assert_eq!(
        policies,
        ["leastdelay", "leastwork", "unified_ab", "unified_def", "sticky", "lmetric"]
    );
    assert!(
        outcome.stdout.starts_with("simulated: ") && outcome.stdout.contains("Under thinktime, ")
    );

    let report = &reports["sticky"];
    assert_eq!((&report["source"], &report["gpu_captured"]), (&"simulated".into(), &false.into()));
    assert!(report["per_worker"]["7"]["gpu_util_mean"].is_null());
    assert!(report["per_worker"]["0"]["busy_share"].as_f64().unwrap() > 0.0);
    assert!(report["floor"]["e2e_ms"]["mean"].as_f64() <= report["e2e_ms"]["mean"].as_f64());
    let ranking = &here.json(&format!("{folder}/verdict.json"))["thinktime"]["ttft_p90"];
    assert!(
        ranking["policies"]["sticky"]["vs_best"][1].is_number() && ranking["best"][0].is_string()
    );
}

#[test]
fn a_seed_fixes_everything_and_repeat_0_ignores_it() {
    let here = with_trace(20);
    for (out, seed) in [("a", 1), ("b", 1), ("c", 2)] {
        here.succeeds(&format!(
            "{SMALL} --policy leastwork,sticky --repeats 3 --seed {seed} --out {out}"
        ));
    }
    assert_eq!(here.text("a/verdict.json"), here.text("b/verdict.json"));
    assert_ne!(here.text("a/verdict.json"), here.text("c/verdict.json"));
    assert_eq!(here.text("a/thinktime.json"), here.text("c/thinktime.json"));
}

#[test]
fn one_policy_under_two_names_is_a_tie() {
    let here = with_trace(20);
    here.write("twin.toml", "rule = 'random'");
    let outcome = here.succeeds(&format!("{SMALL} --policy random,twin.toml --out out"));
    assert!(outcome.stdout.contains("it is a tie between random and twin"), "{}", outcome.stdout);
}

#[test]
fn report_rebuilds_every_output_from_the_records_alone() {
    let here = with_trace(20);
    let first = here.succeeds(&format!(
        "{SMALL} --policy leastwork,random --repeats 3 --slo-ttft-ms 200 --out out"
    ));
    let files =
        ["thinktime.json", "verdict.json", "index.html", "summary.csv", "figs/comparison.svg"]
            .map(|file| format!("out/{file}"));
    let before = files.each_ref().map(|file| here.text(file));
    files.iter().for_each(|file| std::fs::remove_file(here.path(file)).unwrap());
    assert_eq!(here.succeeds("report out").stdout, first.stdout);
    assert!(files.each_ref().map(|file| here.text(file)) == before);
}

#[test]
fn resume_makes_only_what_is_missing_and_refuses_other_settings() {
    let here = with_trace(20);
    let command = format!("{SMALL} --policy leastwork,sticky --repeats 2 --out out");
    here.succeeds(&command);
    let verdict = here.text("out/verdict.json");
    let kept = "out/runs/thinktime/sticky/0/requests.jsonl";
    let cut = "out/runs/thinktime/sticky/1/requests.jsonl";
    let marked = here.text(kept) + "\n";
    here.write(kept, &marked);
    here.write(cut, &here.text(cut)[..2000]);
    assert!(here.succeeds("report out").stdout.contains("PARTIAL"));

    here.fails(&command, 2, "--resume");
    here.fails(&format!("{command} --resume --seed 5"), 2, "`seed` was 0 and is now 5");
    here.fails(&format!("{command} --resume --max-output-tokens 2"), 2, "`trace` was");
    here.succeeds(&format!("{command} --resume"));
    assert_eq!((here.text("out/verdict.json"), here.text(kept)), (verdict, marked.clone()));

    let more = command.replace("--repeats 2", "--repeats 3");
    let said = here.succeeds(&format!("{more} --resume")).stdout;
    assert!(said.contains("mean of 3 repeats") && here.text(kept) == marked, "{said}");
    here.fails(&format!("{command} --resume"), 2, "not one of the runs asked for now");
}

#[test]
fn a_file_gives_an_experiment_and_flags_win_over_it() {
    let here = with_trace(5);
    here.write("plans/mine.toml", "score = 'uncached'");
    here.write(
        "plans/plan.toml",
        "trace = '../trace.jsonl'\npolicy = ['sticky', 'mine.toml']\ndispatch_mode = 'tracets'\nworkers = 2\nrepeats = 5\napi_key = 'hush'",
    );
    here.succeeds("compare --config plans/plan.toml --repeats 1 --out out");
    let run = here.json("out/runs/tracets/mine/0/run.json");
    assert_eq!((&run["settings"]["workers"], &run["settings"]["repeats"]), (&2.into(), &1.into()));
    assert!(!run.to_string().contains("hush"));
    let repeated = shlex::try_join(
        run["settings"]["command"].as_array().unwrap()[1..]
            .iter()
            .map(|word| word.as_str().unwrap()),
    );
    here.succeeds(&format!("{} --out again", repeated.unwrap()));
    assert_eq!(here.text("again/tracets.json"), here.text("out/tracets.json"));
}

#[test]
fn names_from_files_stay_text() {
    let here = with_trace(5);
    here.write("=<img src=x>&|.toml", "rule = 'sticky'");
    std::fs::rename(here.path("trace.jsonl"), here.path("<b>\u{1b}.jsonl")).unwrap();
    let outcome = here.succeeds("compare --trace '<b>\u{1b}.jsonl' --policy '=<img src=x>&|.toml,random' --repeats 2 --dispatch-mode tracets --out out");
    for file in ["out/index.html", "out/figs/comparison.svg"] {
        let text = here.text(file);
        assert!(
            text.contains("&lt;img src=x&gt;&amp;")
                && !text.contains("<img")
                && !text.contains("<b>\u{1b}"),
            "{file}"
        );
    }
    assert!(here.text("out/summary.csv").contains(",'=<img"));
    assert!(here.text("out/summary.md").contains(r"| =\<img src=x\>\&\| |"));
    assert!(!outcome.stdout.contains('\u{1b}'));
}

#[test]
fn an_overloaded_fleet_and_a_short_trace_are_warned_of() {
    let outcome = with_trace(1).succeeds(
        "compare --sessions 25 --start-spread-secs 1 --workers 1 --policy sticky --repeats 1",
    );
    assert!(
        outcome.stderr.contains("saturated under thinktime") && outcome.stderr.contains("p99"),
        "{}",
        outcome.stderr
    );
}

#[test]
fn the_pool_the_hold_limit_and_the_pace_take_effect_and_are_stated() {
    let here = with_trace(1);
    let run = |out: &str, flags: &str| {
        let command = "compare --sessions 60 --workers 2 --policy leastdelay --repeats 1";
        let outcome =
            here.succeeds(&format!("{command} --dispatch-mode tracets --out {out} {flags}"));
        let report = &here.json(&format!("{out}/tracets.json"))["leastdelay"];
        (
            report["apc"].as_f64().unwrap(),
            report["held_ms"]["p99"].as_f64().unwrap(),
            outcome.stdout,
        )
    };
    let (apc, held, _) = run("plain", "");
    assert!(run("roomy", "--kv-tokens 10000000").0 > apc);
    assert!(held > 500.0 && run("impatient", "--max-hold-secs 0.5").1 == 500.0);
    assert!(run("fast", "--speed 2").2.contains("sent at 2 times its pace"));
}

#[test]
fn a_run_that_lasts_for_centuries_ends() {
    let here = with_trace(1);
    let trace = here.text("trace.jsonl").replace("\"timestamp\":0.04", "\"timestamp\":9e7");
    here.write("long.jsonl", trace);
    here.succeeds(
        "compare --trace long.jsonl --speed 0.001 --repeats 1 --dispatch-mode tracets --out out",
    );
    assert_eq!(here.json("out/tracets.json")["leastdelay"]["n_ok"], 3);
}

#[test]
fn a_list_in_one_string_of_a_config_file_may_mix_names_and_paths() {
    let here = with_trace(1);
    here.write("plan/mine.toml", "score = 'uncached'");
    here.write(
        "plan/plan.toml",
        "policy = 'sticky,mine.toml'\ntrace = '../trace.jsonl'\nrepeats = 1",
    );
    here.succeeds("compare --config plan/plan.toml --out out");
    assert_eq!(here.json("out/tracets.json")["mine"]["n_ok"], 3);
}
