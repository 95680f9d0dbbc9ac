//! The dispatcher's memory. This has a process to itself, so that nothing else is counted.
#![cfg(target_os = "linux")]

use std::sync::Arc;
use std::time::Duration;

use warmlane::Prefix;
use warmlane::dispatch::{Answer, Arrival, AttemptEnd, DispatchSettings, Dispatcher, WorkerInfo};
use warmlane::routing::{PolicySpec, RequestId, SessionId, Usage, WorkerId};

#[test]
fn distinct_prompts_and_sessions_level_off_though_the_clock_is_frozen() {
    let now = Duration::from_secs(1);
    let mut settings = DispatchSettings::default();
    settings.max_sessions = 1000;
    let mut dispatcher =
        Dispatcher::new(PolicySpec::preset("leastdelay").unwrap().build(), settings);
    for worker in [0, 1].map(WorkerId) {
        dispatcher.add_worker(now, worker, WorkerInfo::with_kv_tokens(8000));
    }
    let mut kilobytes_after = |numbers: std::ops::Range<u32>| {
        for number in numbers {
            let request = RequestId(number.into());
            let mut arrival = Arrival::new(request, Arc::new(Prefix::from_token_ids(&[number])));
            arrival.session = (number % 2 == 0).then_some(SessionId(request.0));
            arrival.streamed = number % 3 > 0;
            assert!(matches!(dispatcher.arrive(now, arrival), Answer::Send(_)));
            let mut usage = Usage::default();
            usage.output_tokens = Some(20);
            dispatcher.attempt_ended(now, request, AttemptEnd::Completed, usage);
        }
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
        line.trim_end_matches("kB").trim().parse::<u32>().unwrap()
    };
    // A table that kept as little as an id for each request would add 800 KB.
    let full = kilobytes_after(0..60_000);
    let later = kilobytes_after(60_000..160_000);
    assert!(later < full + 600, "{full} KB, and then {later}");
}
