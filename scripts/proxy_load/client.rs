//! Connections that each send a request as soon as the last has been answered.

use std::io::{self, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use crate::bodies::{Bodies, Scenario};
use crate::message::Connection;

const PATIENCE: Duration = Duration::from_secs(20);

/// The figures as JSON. Any failed request is an error, since a refusal would be measured as a cheap request.
pub fn load(
    port: u16,
    scenario: Scenario,
    connections: u64,
    time: Duration,
    seed: u64,
) -> io::Result<String> {
    let bodies: Vec<_> = (0..connections).map(|n| Bodies::new(scenario, seed << 32 | n)).collect();
    let started = Instant::now();
    let start = |bodies| std::thread::spawn(move || send_until(started + time, port, bodies));
    let mut latencies = Vec::new();
    for thread in bodies.into_iter().map(start).collect::<Vec<_>>() {
        latencies.extend(thread.join().map_err(|_| io::Error::other("a client panicked"))??);
    }
    latencies.sort();
    let requests = latencies.len();
    let seconds = started.elapsed().as_secs_f64();
    let p99 = latencies[requests * 99 / 100].as_micros();
    Ok(format!(r#"{{"requests":{requests},"seconds":{seconds},"p99_us":{p99}}}"#))
}

fn send_until(end: Instant, port: u16, mut bodies: Bodies) -> io::Result<Vec<Duration>> {
    let mut connection = Connection::new(TcpStream::connect(("127.0.0.1", port))?)?;
    connection.writer().set_read_timeout(Some(PATIENCE))?;
    let mut latencies = Vec::new();
    while latencies.is_empty() || Instant::now() < end {
        let (path, body) = bodies.next_request();
        let head =
            format!("POST {path} HTTP/1.1\r\nhost: 127.0.0.1\r\ncontent-type: application/json");
        let request = format!("{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len());
        let sent = Instant::now();
        connection.writer().write_all(request.as_bytes())?;
        connection.read_message()?;
        latencies.push(sent.elapsed());
        if !connection.first_line.contains(" 200") {
            return Err(io::Error::other(connection.first_line.trim()));
        }
    }
    Ok(latencies)
}
