use serde_json::{Value, json};

use crate::report::figure::Chart;
use crate::report::schema::Report;
use crate::report::tests::{record, run};
use crate::report::warnings::warnings;
use crate::report::{Comparison, RunSummary, sentence};
use crate::run::{Record, RequestError, Run, Status};
use crate::scenario::Scenario;

const CRASH_AND_JOIN: &str = "events = [
    {at_secs = 100, worker = 1, action = 'crash'},
    {at_secs = 200, worker = 3, action = 'join'},
]";

/// A request is due each second from 10 s to 410 s, and takes `latency` against a floor of 0.25 s.
fn steady(policy: &str, repeat: u32, latency: impl Fn(usize) -> f64) -> Run {
    let request = |due: usize| {
        let end = due as f64 + latency(due);
        let record = record(due - 10, 0, [due as f64, end, end], [9, 0, 1]);
        Record { attempts: 1, floor_e2e_ms: Some(250.0), ..record }
    };
    let mut run = run("thinktime", policy, repeat, (10..=410).map(request).collect());
    run.info.settings.scenario = Some(Scenario::from_toml(CRASH_AND_JOIN, 3).unwrap());
    run
}

fn losing(mut run: Run, losses: &[(usize, &str)]) -> Run {
    for &(due, cause) in losses {
        let error = RequestError { cause: cause.to_owned(), message: String::new() };
        run.records[due - 10].error = Some(error);
    }
    run
}

fn recoveries(run: &Run) -> Vec<Option<f64>> {
    Report::of(run).scenario.unwrap().events.iter().map(|event| event.recovery_s).collect()
}

fn compared(runs: &[Run]) -> Comparison {
    Comparison::new(runs.iter().map(RunSummary::of).collect()).unwrap()
}

#[test]
fn a_report_counts_attempts_and_only_the_losses_that_followed_a_fault() {
    let losses = [(50, "http_400"), (100, "error_event"), (101, "error_event"), (120, "http_503")];
    let mut run = losing(steady("a", 0, |_| 0.5), &losses);
    run.records[95].attempts = 3;
    run.records[110].attempts = 0;
    let report = Report::of(&run);
    let expected = json!({
        "attempts": 402, "retried": 1, "lost": 3, "losses": {"error_event": 2, "http_503": 1},
        "events": [
            {"at_secs": 100.0, "worker": 1, "action": "crash", "recovery_s": 20.5},
            {"at_secs": 200.0, "worker": 3, "action": "join", "recovery_s": 0.0},
        ],
    });
    assert_eq!(json!(report)["scenario"], expected);
    assert_eq!(report.unplanned_failures(), 1);
    assert_eq!(Vec::from_iter(report.per_worker.into_keys()), [0, 1, 2, 3]);

    run.info.settings.scenario.as_mut().unwrap().events.remove(0);
    assert_eq!(Report::of(&run).unplanned_failures(), 4, "a join harms nothing");
    run.info.settings.scenario = None;
    assert_eq!(json!(Report::of(&run)).get("scenario"), None::<&Value>);
}

#[test]
fn a_fleet_has_recovered_once_it_is_about_as_quick_as_it_was() {
    let slow = |span: std::ops::Range<usize>, latency| {
        recoveries(&steady("a", 0, |due| if span.contains(&due) { latency } else { 0.5 }))
    };
    assert_eq!(slow(100..411, 0.7), [Some(0.0), Some(0.0)]);
    assert_eq!(slow(100..211, 20.0), [Some(130.0), Some(30.0)]);
    assert_eq!(slow(100..411, 0.8), [None, None]);
    // One request that is stuck keeps the fleet unwell until it ends.
    assert_eq!(slow(99..100, 60.0), [Some(59.0), Some(0.0)]);
    // A calm that comes only as the trace runs out is no recovery.
    assert_eq!(slow(100..350, 5.0), [None, None]);

    let mut partial = steady("a", 0, |_| 0.5);
    partial.info.status = Status::Partial;
    assert_eq!(recoveries(&partial), [None, None]);
}

#[test]
fn a_winner_that_loses_more_is_doubted_and_not_recommended() {
    let with_losses = |of_a: &[(usize, &str)], of_b: &[(usize, &str)]| {
        let a = |repeat| losing(steady("a", repeat, |_| 0.25), of_a);
        let b = |repeat| losing(steady("b", repeat, |_| 0.5), of_b);
        compared(&[a(0), a(1), b(0), b(1)])
    };
    let lost = [(100, "timeout"), (101, "timeout")];
    let doubt = "but a lost more requests than b (2.0 a run against 1.0), which may flatter it";
    let unequal = with_losses(&lost, &lost[..1]);
    assert!(sentence::verdict(&unequal)[0].contains(doubt));
    assert_eq!(unequal.winner(), None);
    let equal = with_losses(&lost, &lost);
    assert!(!sentence::verdict(&equal)[0].contains("flatter"));
    assert_eq!(equal.winner(), Some("a"));
}

#[test]
fn the_tables_give_means_and_say_how_often_a_fleet_never_recovered() {
    let a = |repeat, due| losing(steady("a", repeat, |_| 0.5), &[(due, "timeout")]);
    let b = |repeat, after| steady("b", repeat, |due| if due < 100 { 0.5 } else { after });
    let comparison = compared(&[a(0, 100), a(1, 110), b(0, 0.5), b(1, 2.0)]);
    let tables = super::results(&comparison, &comparison.modes[0]);
    let text = String::from_iter(tables.iter().map(|table| table.markdown()));
    for line in [
        "| Policy | Attempts | Requests retried | Requests lost | to timeout |",
        "| a | 401.0 | 0.0 | 1.0 | 1.0 |",
        "| b | 401.0 | 0.0 | 0.0 | 0.0 |",
        "| 1: crash of worker 1 at 100 s | 5.50 s | never in 1 of 2 |",
    ] {
        assert!(text.contains(line), "{line}\n{text}");
    }
}

#[test]
fn figures_mark_each_event_where_their_own_axis_has_it() {
    let comparison = compared(&[losing(steady("a", 0, |_| 0.5), &[(100, "timeout")])]);
    let mode = &comparison.modes[0];
    let Chart::Shades { marks, rows, .. } = &comparison.load_panels(mode)[0].chart else {
        panic!()
    };
    assert_eq!((marks[0].x, marks[1].x, rows.len()), (90.0, 190.0, 4));
    let failed = &comparison.course_panels(mode)[2];
    let Chart::Timeline { marks, lines } = &failed.chart else { panic!() };
    assert_eq!((marks[0].x, marks[1].x), (100.0, 200.0));
    assert!(lines[0].points.iter().all(|&(time, count)| count == f64::from(time > 100.5)));
}

#[test]
fn line_charts_leave_off_a_straggler_unless_it_is_lost() {
    let last_times = |losses: &[(usize, &str)]| {
        let run = steady("a", 0, |due| if due == 300 { 5000.0 } else { 0.5 });
        let comparison = compared(&[losing(run, losses)]);
        Vec::from_iter(comparison.course_panels(&comparison.modes[0]).iter().map(|panel| {
            let Chart::Timeline { lines, .. } = &panel.chart else { panic!() };
            lines[0].points.last().unwrap().0
        }))
    };
    assert!(last_times(&[]).iter().all(|time| (380.0..411.0).contains(time)));
    assert_eq!(last_times(&[(300, "timeout")])[2], 5300.0);
}

#[test]
fn an_event_after_the_last_request_is_warned_of() {
    let mut run = steady("a", 0, |_| 0.5);
    let warns = |run: &Run| {
        let all = warnings(&compared(std::slice::from_ref(run)));
        all.iter().any(|text| text.contains("before the scenario's join"))
    };
    assert!(!warns(&run));
    run.info.settings.scenario.as_mut().unwrap().events[1].at_secs = 500.0;
    assert!(warns(&run));
}
