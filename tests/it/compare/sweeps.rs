use super::with_trace;
use crate::support::QUICK_PROFILE;

const SMALL: &str = "compare --trace trace.jsonl --dispatch-mode thinktime --repeats 2";

#[test]
fn a_sweep_of_workers_finds_the_fewest_that_meet_the_slo_as_the_search_does() {
    let here = with_trace(20);
    let command = format!("{SMALL} --policy leastwork --slo-ttft-ms 150");
    here.succeeds(&format!("{command} --out searched"));
    let row = &here.json("searched/capacity.json")["rows"][0];
    let fewest = row["fewest_workers"]["value"].as_f64().unwrap();
    assert!(
        (2.0..8.0).contains(&fewest) && row["highest_load"]["value"].as_f64().unwrap() >= 1.0,
        "{row}"
    );

    let swept =
        here.succeeds(&format!("{command} --sweep workers={},{fewest} --out swept", fewest - 1.0));
    assert_eq!(
        here.json("swept/sweep.json")["slo_limit"]["thinktime"]["leastwork"]["value"],
        fewest
    );
    assert_eq!(here.succeeds("report swept").stdout, swept.stdout);
    here.fails(&format!("{command} --out swept"), 2, "holds a run already");
}

#[test]
fn a_sweep_of_load_multiplies_the_sessions() {
    let here = with_trace(10);
    here.succeeds(&format!("{SMALL} --policy sticky --sweep load=2,0.5 --out out"));
    let requests = ["0.5", "2"].map(|load| {
        here.json(&format!("out/load-{load}/thinktime.json"))["sticky"]["n_total"].clone()
    });
    assert_eq!(requests, [15, 60]);
    assert!(here.path("out/figs/sweep-thinktime.png").is_file());
}

#[test]
fn a_sweep_of_a_parameter_changes_only_the_policies_that_have_it() {
    let here = with_trace(10);
    here.succeeds(&format!("{SMALL} --policy unified_ab,sticky --sweep min_hit_share=1 --out out"));
    let reports = here.json("out/min_hit_share-1/thinktime.json");
    assert!(reports["unified_ab"]["decisions"]["affinity"].is_null());
    assert_eq!(reports["sticky"]["decisions"]["affinity"], 20);
    here.fails(&format!("{SMALL} --sweep unified_ab.overload=1"), 2, "overload_factor");
    here.fails(&format!("{SMALL} --sweep wrokers=1"), 2, "cannot --sweep `wrokers`");
}

#[test]
fn a_point_of_a_sweep_is_the_comparison_with_that_setting() {
    let here = with_trace(10);
    let command = format!("{SMALL} --policy sticky --workers 1 --skip-figures");
    here.write("slow.toml", QUICK_PROFILE.replace("step = 0.001", "step = 0.5"));
    here.write("quick.toml", QUICK_PROFILE);
    let cases = [
        ("--sweep kv_tokens=2000,9000", "kv_tokens-2000", "--kv-tokens 2000"),
        ("--sweep think-scale=1,50", "think_scale-50", "--think-scale 50"),
        ("--profile quick.toml --sweep step=0.1,0.5", "step-0.5", "--profile slow.toml"),
        ("--sweep profile=h20,slow.toml", "profile-2", "--profile slow.toml"),
    ];
    let session_ms = |folder: &str| {
        here.json(&format!("{folder}/thinktime.json"))["sticky"]["session_ms"].clone()
    };
    here.succeeds(&format!("{command} --out plain"));
    for (case, (sweep, point, flag)) in cases.into_iter().enumerate() {
        let swept = here.succeeds(&format!("{command} {sweep} --out swept{case}"));
        here.succeeds(&format!("{command} {flag} --out one{case}"));
        let figures = session_ms(&format!("swept{case}/{point}"));
        assert!(figures == session_ms(&format!("one{case}")) && figures != session_ms("plain"));
        assert_eq!(here.succeeds(&format!("report swept{case}")).stdout, swept.stdout);
    }
    here.fails(&format!("{command} --sweep step=1,1000"), 2, "`step` must be from 0 to 100");
}

#[test]
fn a_sweep_gives_a_shared_warning_once_and_is_partial_without_one_of_its_points() {
    let here = with_trace(5);
    let said = here.succeeds(&format!(
        "{SMALL} --policy sticky --sweep workers=1,2,3 --skip-figures --out out"
    ));
    assert_eq!(said.stderr.matches("with under 100 requests").count(), 1, "{}", said.stderr);
    assert!(!said.stdout.contains("PARTIAL"));
    std::fs::remove_dir_all(here.path("out/workers-3")).unwrap();
    assert!(here.run("report out").stdout.contains("PARTIAL"));
}

#[test]
fn every_output_of_an_estimated_profile_gives_its_error() {
    let here = with_trace(4);
    here.write("measured.toml", QUICK_PROFILE);
    here.write("estimated.toml", format!("estimate_error = 17.0\n{QUICK_PROFILE}"));
    for (name, error) in [("measured", None), ("estimated", Some(17.0))] {
        here.succeeds(&format!(
            "{SMALL} --policy leastwork --slo-ttft-ms 150 --profile {name}.toml --out {name}"
        ));
        for (file, place) in [
            ("verdict.json", "/thinktime/e2e_mean"),
            ("thinktime.json", "/leastwork"),
            ("capacity.json", ""),
        ] {
            let json = here.json(&format!("{name}/{file}"));
            assert_eq!(json.pointer(place).unwrap()["estimate_error"].as_f64(), error, "{file}");
        }
        for (file, mark) in [("summary.md", "estimate (±17%)"), ("summary.csv", "estimate_error")]
        {
            let text = here.text(&format!("{name}/{file}"));
            assert_eq!(text.contains(mark), error.is_some(), "{name}/{file}");
        }
    }
}

#[test]
fn speculation_and_the_chunk_limit_are_swept_as_keys_of_the_profile() {
    let here = with_trace(10);
    here.write("drafting.toml", format!("{QUICK_PROFILE}draft_tokens = 3\n"));
    let means = |key: &str, value: &str, figure: &str| {
        let flags =
            "--profile drafting.toml --workers 1 --policy sticky --skip-figures --think-scale 0";
        let said = here.succeeds(&format!("{SMALL} {flags} --sweep {key}=0,{value} --out {key}"));
        assert!((said.stdout + &said.stderr).contains("has not been checked"));
        ["0", value].map(|value| {
            let report = here.json(&format!("{key}/{key}-{value}/thinktime.json"));
            report["sticky"][figure]["mean"].as_f64().unwrap()
        })
    };
    let [none_accepted, most_accepted] = means("accepted_tokens", "2.5", "e2e_ms");
    assert!(most_accepted < none_accepted);
    let [whole, in_small_chunks] = means("long_prefill_token_threshold", "16", "ttft_ms");
    assert!(in_small_chunks > whole);
}

#[test]
fn a_sweep_gives_margins_and_names_and_each_points_page_says_what_it_is() {
    let here = with_trace(21);
    here.write("quick.toml", QUICK_PROFILE);
    let said = here.succeeds(
        "compare --trace trace.jsonl --dispatch-mode thinktime --repeats 3 --slo-ttft-ms 900 \
         --policy round_robin,sticky --rank-by turns_moved --sweep profile=h20,quick.toml --out out"
    );
    let margin = "sticky wins at profile h20 (by 100.0% over round_robin) and quick (by";
    assert!(said.stdout.contains(margin), "{}", said.stdout);
    assert!(here.text("out/summary.csv").ends_with(",quick\n"));
    let [sweep, point] = ["out", "out/profile-2"].map(|at| here.text(&format!("{at}/index.html")));
    for text in ["Profile: quick, with a KV pool", "at profile quick", r#"href="../index.html""#] {
        assert!(point.contains(text) && !sweep.replace("wins at", "").contains(text), "{text}");
    }
    assert!(sweep.contains(r#"href="./profile-2/index.html">profile quick<"#));
    assert!([sweep, point].iter().all(|page| page.contains("SLO: TTFT ≤ 900 ms")));
}
