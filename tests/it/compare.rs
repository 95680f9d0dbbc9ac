//! `warmlane compare` and `report`.

use crate::support::Scratch;

#[test]
fn a_policy_runs_through_the_proxy_onto_running_workers() {
    let here = Scratch::new();
    let workers = here.mocks(2, "--profile quick.toml");
    let flags = format!(
        "compare --worker-urls {} --sessions 5 --speed 1000 --max-output 4 --policy sticky",
        workers.urls.join(" ")
    );
    here.fails(&flags, 2, "--fit-tokens 50000");
    let outcome = here.succeeds(&format!("{flags} --fit-tokens 4000 --out out"));
    assert!(outcome.stdout.starts_with("mock: "));
    assert_eq!(here.json("out/thinktime.json")["sticky"]["started_idle"], true);
}
