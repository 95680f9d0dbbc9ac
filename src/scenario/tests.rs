use std::time::Duration;

use proptest::prelude::*;

use super::Change::{Crash, Drain, Join, Pace, Restart};
use super::*;

/// Each event is its time, its worker, its action and any further lines.
fn file(events: &[(&str, i64, &str, &str)]) -> String {
    let table = |(at, worker, action, more): &(&str, i64, &str, &str)| {
        format!("[[events]]\nat_secs = {at}\nworker = {worker}\naction = \"{action}\"\n{more}\n")
    };
    format!("version = 1\n{}", String::from_iter(events.iter().map(table)))
}

fn changes(events: &[(&str, i64, &str, &str)]) -> Vec<(u64, usize, Change)> {
    let changes = Scenario::from_toml(&file(events), 2).unwrap().changes();
    changes.into_iter().map(|(time, worker, change)| (time.as_secs(), worker, change)).collect()
}

fn secs(secs: u64) -> Duration {
    Duration::from_secs(secs)
}

#[test]
fn events_happen_in_order_of_time_and_then_of_the_file() {
    let events = [
        ("30", 2, "drain", ""),
        ("10.0", 0, "crash", ""),
        ("10", 0, "restart", ""),
        ("20", 2, "join", ""),
        ("5", 1, "slow", ""),
    ];
    let expected =
        [(5, 1, Pace(0.25)), (10, 0, Crash), (10, 0, Restart), (20, 2, Join), (30, 2, Drain)];
    assert_eq!(changes(&events), expected);
}

#[test]
fn a_hang_outranks_a_slowdown_which_goes_on_afterwards() {
    let events = [
        ("0", 0, "slow", "factor = 2\nfor_secs = 50"),
        ("10", 0, "hang", "for_secs = 10"),
        ("15", 0, "slow", "factor = 8\nfor_secs = 15"),
    ];
    let paces = [(0, 0.5), (10, 0.0), (15, 0.0), (20, 0.125), (30, 0.5), (50, 1.0)];
    assert_eq!(changes(&events), paces.map(|(time, pace)| (time, 0, Pace(pace))));
}

#[test]
fn the_end_of_a_hang_does_not_reach_the_workers_replacement() {
    let events =
        [("0", 0, "hang", "for_secs = 30"), ("10", 0, "restart", ""), ("20", 0, "hang", "")];
    assert_eq!(changes(&events), [(0, 0, Pace(0.0)), (10, 0, Restart), (20, 0, Pace(0.0))]);
}

#[test]
fn a_bad_scenario_is_refused_by_line() {
    let one = |at, worker, action, more| file(&[(at, worker, action, more)]);
    let cases = [
        (one("1", 0, "explode", ""), "line 5: unknown variant `explode`"),
        (one("1", 0, "crash", "when = 3"), "line 6: unknown field `when`"),
        (one("-1", 0, "crash", ""), "line 3: `at_secs` must be from 0"),
        (one("nan", 0, "crash", ""), "line 3: `at_secs` must be from 0"),
        (one("1e300", 0, "crash", ""), "line 3: `at_secs` must be from 0"),
        (one("\"1\"", 0, "crash", ""), "line 3: invalid type"),
        (one("1", 2, "crash", ""), "line 4: there is no worker 2 at 1 s"),
        (one("1", -1, "crash", ""), "line 4: there is no worker -1"),
        (one("1", 3, "join", ""), "line 4: the worker that joins at 1 s must be 2"),
        (one("1", 0, "slow", "factor = 0.5"), "line 6: `factor` must be from 1"),
        (one("1", 0, "hang", "factor = 2"), "line 6: `factor` is for `slow`"),
        (one("1", 0, "hang", "for_secs = 0"), "line 6: `for_secs` must be from"),
        (one("1", 0, "crash", "for_secs = 5"), "line 6: `for_secs` is for `hang` and `slow`"),
        (file(&[("9", 2, "join", ""), ("1", 2, "hang", "")]), "line 9: there is no worker 2"),
        (file(&[("1", 0, "crash", ""), ("2", 0, "drain", "")]), "line 9: worker 0 can't `drain`"),
        (file(&[("1", 0, "restart", ""); 1001]), "line 5003: a scenario has at most 1000 events"),
        ("\n[[events]]\nworker = 0".to_owned(), "line 2: missing field `at_secs`"),
        ("\nversion = 2\nnew = 1".to_owned(), "line 2: `version` is 2, but"),
        (String::new(), "line 1: it has no [[events]]"),
    ];
    for (text, expected) in cases {
        let error = Scenario::from_toml(&text, 2).unwrap_err().to_string();
        assert!(error.starts_with(expected), "{error}, not {expected}");
    }
    let error = Scenario::from_toml(&one("1", 10_000, "join", ""), 10_000).unwrap_err();
    assert_eq!(error.to_string(), "line 4: a fleet has at most 10000 workers");
}

#[test]
fn an_engines_time_passes_at_its_pace() {
    let mut clock = EngineClock::default();
    let odd = Duration::new(99_999_999, 999_999_999);
    assert_eq!((clock.engine_time(odd), clock.run_time(odd)), (odd, Some(odd)));
    clock.set_pace(secs(10), 1.0 / 3.0);
    assert_eq!((clock.engine_time(secs(16)), clock.run_time(secs(13))), (secs(12), Some(secs(19))));
    clock.set_pace(secs(16), 0.0);
    assert_eq!((clock.engine_time(secs(99)), clock.run_time(secs(13))), (secs(12), None));
    clock.set_pace(secs(100), 1.0);
    assert_eq!(clock.engine_time(secs(105)), secs(17));
    assert_eq!(clock.run_time(secs(13)), Some(secs(101)));
}

proptest! {
    #![proptest_config(crate::seeded_cases(500))]

    #[test]
    fn an_engine_woken_for_a_step_has_reached_it(
        paces in prop::collection::vec((0..1u64 << 50, 1.0..1000.0f64), 0..4),
        step in 0..1u64 << 57,
    ) {
        let mut clock = EngineClock::default();
        let mut now = Duration::ZERO;
        for (gap, factor) in paces {
            now += Duration::from_nanos(gap);
            let before = clock.engine_time(now);
            clock.set_pace(now, 1.0 / factor);
            prop_assert_eq!(clock.engine_time(now), before);
        }
        let step = Duration::from_nanos(step);
        prop_assert!(clock.engine_time(clock.run_time(step).unwrap()) >= step);
    }
}
