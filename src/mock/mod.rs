//! The engine model behind vLLM's or SGLang's HTTP interface, on the real clock.

mod control;
mod events;
mod generate;
mod pages;
mod publisher;
mod reply;
mod request;
mod routes;
mod settings;
mod tokens;
mod worker;

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::OptionFuture;
use tokio::net::TcpListener;

pub(crate) use self::publisher::Publisher;
pub(crate) use self::settings::{DEFAULT_MODEL, EngineKind, MockSettings};
use self::worker::{Intake, Worker};
use crate::clock::Clock;
use crate::transport::Server;

/// As uvicorn does.
const KEEP_ALIVE: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub(crate) struct Mock(Arc<Worker>);

impl Mock {
    /// It serves for as long as the future is polled.
    pub fn start(
        listener: TcpListener,
        publisher: Option<Publisher>,
        settings: MockSettings,
        clock: Clock,
    ) -> (Self, impl Future<Output = ()>) {
        let worker = Worker::new(settings, clock, publisher.as_ref().map(|one| one.log.clone()));
        let server = Server::new(routes::app(worker.clone()), None, KEEP_ALIVE);
        let publishing = OptionFuture::from(publisher.map(Publisher::run));
        (Self(worker.clone()), async move {
            tokio::join!(server.run(listener), worker.drive(), publishing);
        })
    }

    /// Aborts new requests from now on, and returns when those in flight have ended.
    pub async fn drain(&self) {
        self.0.set_intake(Intake::Aborting);
        self.0.until_idle().await;
    }
}
