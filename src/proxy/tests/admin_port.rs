//! An admin port that is taken to be beyond loopback, which a test's own ports never are.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::*;
use crate::proxy::{AdminPort, Launch, Running};
use crate::transport::bind;

#[tokio::test]
async fn with_no_token_only_its_metrics_are_open() {
    let settings = Rig::new(0, "leastdelay").fleet.settings.load().as_ref().clone();
    let [(public, _), (listener, address)] = [(); 2].map(|()| bind("127.0.0.1", 0).unwrap());
    let admin = Some(AdminPort { listener, is_local: false, shares_worker_routes: false });
    let launch = Launch { admin, ..Launch::bare(settings, Clock::start(1.0), public, 1) };
    let _running = Running::start(launch).await.unwrap();
    for (call, status) in
        [("GET /metrics", 200), ("GET /workers", 403), ("GET /status", 403), ("POST /reload", 403)]
    {
        let mut socket = TcpStream::connect(address).await.unwrap();
        let mut reply = String::new();
        let head =
            format!("{call} HTTP/1.1\r\nauthorization: Bearer any\r\nconnection: close\r\n\r\n");
        socket.write_all(head.as_bytes()).await.unwrap();
        socket.read_to_string(&mut reply).await.unwrap();
        assert!(reply.starts_with(&format!("HTTP/1.1 {status}")), "{call}: {reply}");
    }
}
