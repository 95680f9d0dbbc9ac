//! The routing core's memory. This has a process to itself, so that nothing else is counted.
#![cfg(target_os = "linux")]

use std::sync::Arc;
use std::time::Duration;

use warmlane::Prefix;
use warmlane::routing::{
    Answer, Arrival, Fact, Outcome, PolicySpec, RequestId, Router, RouterSettings, SessionId,
    Usage, WorkerId,
};

#[test]
fn distinct_prompts_and_sessions_level_off_though_the_clock_is_frozen() {
    let now = Duration::from_secs(1);
    let mut settings = RouterSettings::default();
    settings.max_sessions = 1000;
    let mut router = Router::new(PolicySpec::preset("leastdelay").unwrap().build(), settings);
    for worker in [0, 1].map(WorkerId) {
        router.apply(now, Fact::WorkerAdded { worker, kv_tokens: 8000 });
    }
    let mut kilobytes_after = |numbers: std::ops::Range<u32>| {
        for number in numbers {
            let request = RequestId(number.into());
            let mut arrival = Arrival::new(request, Arc::new(Prefix::from_token_ids(&[number])));
            arrival.session = (number % 2 == 0).then_some(SessionId(request.0));
            arrival.streamed = number % 3 > 0;
            assert!(matches!(router.arrive(now, arrival), Answer::Send(_)));
            let mut usage = Usage::default();
            usage.output_tokens = Some(20);
            router.apply(now, Fact::Ended { request, outcome: Outcome::Completed, usage });
        }
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
        line.trim_end_matches("kB").trim().parse::<u32>().unwrap()
    };
    // A table that kept as little as an id for each request would add 800 KB.
    let (full, later) = (kilobytes_after(0..60_000), kilobytes_after(60_000..160_000));
    assert!(later < full + 600, "{full} KB, and then {later}");
}
