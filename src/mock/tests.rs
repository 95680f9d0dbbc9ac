//! What a scenario does to a mock worker.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::events::Prompt;
use super::worker::{EngineDriver, Generation, Handling, Intake};
use super::{KvPorts, Mock, MockFleet, MockSettings, tokens};
use crate::engine::Profile;
use crate::runtime::clock::Clock;
use crate::scenario::Change;
use crate::transport::zmtp::{Connection, Role};
use crate::transport::{Port, bind};

const HOST: &str = "127.0.0.1";

fn settings() -> MockSettings {
    MockSettings::of(Profile::preset("h20").unwrap())
}

/// A fleet of one, with the addresses of its HTTP and of its KV events.
async fn one_mock(running: usize) -> (MockFleet, SocketAddr, SocketAddr) {
    let [(http, address), (live, events), (replay, _)] = [0; 3].map(|any| bind(HOST, any).unwrap());
    let kv_ports = KvPorts { live: Port::new(live), replay: Port::new(replay) };
    let mock = Mock::new(Port::new(http), Some(kv_ports), settings(), Clock::start(100.0));
    (MockFleet::start(vec![mock], running).await.unwrap(), address, events)
}

/// Returns once the worker has taken the request.
async fn stream(address: SocketAddr, output_tokens: u32) -> TcpStream {
    let body = serde_json::json!({
        "prompt": vec![7; 2000], "max_tokens": output_tokens, "stream": true,
        "stream_options": {"include_usage": true},
    })
    .to_string();
    let head = "POST /v1/completions HTTP/1.1\r\nhost: mock\r\nconnection: close";
    let request = format!("{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len());
    let mut socket = TcpStream::connect(address).await.unwrap();
    socket.write_all(request.as_bytes()).await.unwrap();
    socket.read_u8().await.unwrap();
    socket
}

async fn rest_of(mut socket: TcpStream) -> Result<String, ErrorKind> {
    let mut text = String::new();
    socket.read_to_string(&mut text).await.map_err(|error| error.kind())?;
    Ok(text)
}

async fn finds_its_prompt_cached(address: SocketAddr) -> bool {
    let reply = rest_of(stream(address, 2).await).await.unwrap();
    !reply.split_once("\"cached_tokens\":").unwrap().1.starts_with('0')
}

async fn refuses(address: SocketAddr) -> bool {
    let refusal = TcpStream::connect(address).await.err();
    refusal.is_some_and(|error| error.kind() == ErrorKind::ConnectionRefused)
}

#[tokio::test]
async fn a_crash_cuts_every_connection_and_a_restart_has_the_same_ports_and_no_cache() {
    let (mut fleet, address, events) = one_mock(1).await;
    for _ in 0..2 {
        assert!(!finds_its_prompt_cached(address).await);
        assert!(finds_its_prompt_cached(address).await);
        let mut subscriber = Connection::dial(HOST, events.port(), Role::Sub).await.unwrap();
        fleet.apply(0, Change::Pace(0.0)).await.unwrap();
        let open = stream(address, 2).await;

        fleet.apply(0, Change::Crash).await.unwrap();
        assert_eq!(rest_of(open).await, Err(ErrorKind::ConnectionReset));
        while subscriber.receive().await.is_ok() {}
        for address in [address, events] {
            assert!(refuses(address).await);
            assert!(bind(HOST, address.port()).is_err(), "another socket took the port");
        }
        fleet.apply(0, Change::Restart).await.unwrap();
    }
}

#[tokio::test]
async fn a_joiner_keeps_its_port_and_refuses_until_it_joins() {
    let (mut fleet, address, _) = one_mock(0).await;
    assert!(refuses(address).await);
    assert!(bind(HOST, address.port()).is_err(), "another socket took the port");
    fleet.apply(0, Change::Join).await.unwrap();
    assert!(!finds_its_prompt_cached(address).await);
}

#[tokio::test]
async fn a_drain_finishes_what_it_has_and_takes_nothing_new_until_a_restart() {
    let (mut fleet, address, _) = one_mock(1).await;
    let is_aborted = async |socket| rest_of(socket).await.unwrap().contains("\"abort\"");
    fleet.apply(0, Change::Pace(0.0)).await.unwrap();
    let earlier = stream(address, 2).await;
    fleet.apply(0, Change::Drain).await.unwrap();
    assert!(is_aborted(stream(address, 2).await).await);
    fleet.apply(0, Change::Pace(1.0)).await.unwrap();
    assert!(!is_aborted(earlier).await);
    fleet.apply(0, Change::Restart).await.unwrap();
    assert!(!is_aborted(stream(address, 2).await).await);
}

fn driven_worker() -> Arc<EngineDriver> {
    let worker = EngineDriver::new(settings(), Clock::start(1.0), None, ([127, 0, 0, 1], 0).into());
    let driven = worker.clone();
    tokio::spawn(async move { driven.drive().await });
    worker
}

fn submit(worker: &Arc<EngineDriver>) -> Generation {
    let token_ids = vec![7; 2000];
    let prefix = tokens::paged(&token_ids, "", worker.settings.profile.page_tokens);
    worker.submit(
        worker.clock.now(),
        Handling::default(),
        vec![(Prompt { token_ids, salt: None, session: None, prefix }, 500)],
    )
}

#[tokio::test(start_paused = true)]
async fn a_slow_engine_takes_its_factor_times_as_long() {
    let seconds_at = async |pace| {
        let worker = driven_worker();
        worker.set_pace(pace);
        submit(&worker).end().await.unwrap();
        worker.clock.now().as_secs_f64()
    };
    let factor = seconds_at(0.25).await / seconds_at(1.0).await;
    assert!((factor - 4.0).abs() < 0.01, "{factor}");
}

#[tokio::test(start_paused = true)]
async fn resuming_from_a_pause_does_not_end_a_hang() {
    let worker = driven_worker();
    let mut generation = submit(&worker);
    let mut ends = async || tokio::time::timeout(Duration::from_secs(999), generation.end()).await;
    worker.set_pace(0.0);
    worker.set_intake(Intake::Frozen);
    worker.set_intake(Intake::Running);
    assert!(ends().await.is_err());
    worker.set_intake(Intake::Frozen);
    worker.set_pace(1.0);
    assert!(ends().await.is_err());
    worker.set_intake(Intake::Running);
    assert!(ends().await.is_ok());
}
