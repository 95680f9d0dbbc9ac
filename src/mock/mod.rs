//! The engine model behind vLLM's HTTP interface, on the real clock.

mod events;
mod publisher;
mod reply;
mod request;
mod routes;
mod tokens;
mod worker;

use std::time::Duration;

use futures_util::future::OptionFuture;
pub(crate) use publisher::Publisher;
use tokio::net::TcpListener;

use crate::clock::Clock;
use crate::engine::Profile;
use crate::transport::Server;

/// As uvicorn does.
const KEEP_ALIVE: Duration = Duration::from_secs(5);

pub(crate) const DEFAULT_MODEL: &str = "mock";

/// Serves one worker for as long as this is polled.
pub(crate) async fn serve(listener: TcpListener, profile: Profile, model: String, clock: Clock) {
    serve_with_events(listener, None, profile, model, clock).await;
}

/// As [`serve`], and publishes its KV events.
pub(crate) async fn serve_with_events(
    listener: TcpListener,
    publisher: Option<Publisher>,
    profile: Profile,
    model: String,
    clock: Clock,
) {
    let log = publisher.as_ref().map(|publisher| publisher.log.clone());
    let worker = worker::Worker::new(profile, model, clock, log);
    let server = Server::new(routes::app(worker.clone()), None, KEEP_ALIVE);
    let publishing = OptionFuture::from(publisher.map(Publisher::run));
    tokio::join!(server.run(listener), worker.drive(), publishing);
}
