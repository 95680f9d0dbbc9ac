//! `--enable-trace`. `.ci/checks/spans.py` decodes the spans with OpenTelemetry's own messages.

use rustix::process::Signal;

use crate::rig::*;
use crate::support::Scratch;

const TRACE: &str = "0af7651916cd43dd8448eb211c80319c";
const PARENT: &str = "b7ad6b7169203331";

fn tracing_to(collector: &Fake, workers: &[Fake], flags: &str) -> Router {
    let endpoint = collector.url.trim_start_matches("http://");
    Router::over(workers, &format!("--enable-trace --otlp-traces-endpoint {endpoint} {flags}"))
}

#[test]
fn only_a_sampled_request_gets_a_new_parent_and_its_spans_go_out_at_a_shutdown() {
    let collector = Fake::new();
    let fleet = Fleet::of(1);
    let flags = "--otel-sampling-ratio 0 --otel-excluded-paths /v1/completions";
    let mut router = tracing_to(&collector, &fleet, flags);
    let passed_on = |request: Request| {
        router.served_by(&request);
        fleet[0].last_call().header("traceparent").map(str::to_owned)
    };
    let [unsampled, sampled] = ["00", "01"].map(|flags| format!("00-{TRACE}-{PARENT}-{flags}"));
    let excluded = post(COMPLETIONS, "{}").header("traceparent", &sampled);
    assert_eq!(passed_on(excluded).as_ref(), Some(&sampled));
    assert_eq!(passed_on(chat("hi").header("traceparent", &unsampled)), Some(unsampled));
    assert_eq!(passed_on(chat("hi").header("traceparent", "junk")).unwrap(), "junk");
    assert_eq!(passed_on(chat("hi")), None);
    let ours = passed_on(chat("SECRET").bearer("SECRET").header("traceparent", &sampled)).unwrap();
    assert!(ours.starts_with(&format!("00-{TRACE}-")) && ours.ends_with("-01") && ours != sampled);

    router.signal(Signal::TERM);
    assert_eq!(router.exit_status(), Some(0));
    let exported = Vec::from_iter(collector.calls().iter().flat_map(|call| call.body.to_vec()));
    let count = |bytes: &[u8]| memchr::memmem::find_iter(&exported, bytes).count();
    let attempt = u64::from_str_radix(ours.split('-').nth(2).unwrap(), 16).unwrap();
    assert_eq!(
        [count(b"warmlane.request"), count(&attempt.to_be_bytes()), count(b"SECRET")],
        [1, 1, 0]
    );
    assert_eq!(collector.last_call().path(), "/v1/traces");
}

#[test]
fn a_collector_that_hangs_or_dies_stops_neither_serving_nor_a_shutdown() {
    let collector = Fake::new();
    let fleet = Fleet::of(1);
    collector.fall_silent();
    let mut router = tracing_to(&collector, &fleet, "");
    // These are more spans than the exporter's batch and its queue hold together.
    (0..3000).fold(Connection::to(&router.address), |open, _| {
        open.send(&get("/v1/models")).reply().reuse()
    });
    collector.next_call();
    router.served_by(&chat("hi"));
    collector.stop();
    until("two failures", || router.metrics().sum("span_exports_total outcome=error") >= 2.0);
    router.served_by(&chat("hi"));
    router.signal(Signal::TERM);
    assert_eq!(router.exit_status(), Some(0));
    assert_eq!(router.log().matches("spans are lost").count(), 1);
}

#[test]
fn an_endpoint_that_is_no_url_is_refused() {
    for endpoint in ["grpc://127.0.0.1:1", "127.0.0.1:port", "http://me:key@127.0.0.1:1"] {
        let serve = format!("serve --worker-urls --enable-trace --otlp-traces-endpoint {endpoint}");
        Scratch::new().fails(&serve, 2, "expected HOST:PORT");
    }
}
