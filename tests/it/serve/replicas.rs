//! A replica whose Redis is of no use. `.ci/checks/replicas.py` has the cases with a real one.

use std::net::TcpListener;

use crate::rig::*;
use crate::support::Scratch;

#[test]
fn with_redis_hung_or_gone_a_replica_serves_and_says_so_without_the_password() {
    let fleet = Fleet::of(1);
    let hung = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("redis://:hunter2@localhost:{}", hung.local_addr().unwrap().port());
    let router = Router::over(&fleet, &format!("--redis-url {url}"));
    router.served_by(&chat("while it hangs"));
    drop(hung);
    router.served_by(&chat("when it has gone"));
    router.await_log("serving from this replica's own view");
    let metrics = router.metrics();
    assert_eq!([metrics.sum("sharing_up"), metrics.sum("sharing_peers")], [0.0; 2]);
    assert!(metrics.sum("sharing_errors_total") > 0.0 && !router.log().contains("hunter2"));
}

#[test]
fn a_wrong_url_is_refused_without_being_repeated() {
    let command = "serve --worker-urls --redis-url http://:hunter2@127.0.0.1";
    assert!(!Scratch::new().fails(command, 2, "--redis-url").stderr.contains("hunter2"));
}
