//! The engine model behind vLLM's HTTP interface, on the real clock.

mod reply;
mod request;
mod routes;
mod tokens;
mod worker;

use std::time::Duration;

use tokio::net::TcpListener;

use crate::clock::Clock;
use crate::engine::Profile;
use crate::transport::Server;

/// As uvicorn does.
const KEEP_ALIVE: Duration = Duration::from_secs(5);

pub(crate) const DEFAULT_MODEL: &str = "mock";

/// Serves one worker for as long as this is polled.
pub(crate) async fn serve(listener: TcpListener, profile: Profile, model: String, clock: Clock) {
    let worker = worker::Worker::new(profile, model, clock);
    let server = Server::new(routes::app(worker.clone()), None, KEEP_ALIVE);
    tokio::join!(server.run(listener), worker.drive());
}
