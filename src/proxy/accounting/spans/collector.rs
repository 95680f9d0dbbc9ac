//! Carries the OTLP exporter's requests over our own client, so that there is only one TLS stack.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Limited};
use metrics::Counter;
use opentelemetry_http::{HttpClient, HttpError};
use tokio::runtime::{self, Runtime};

use crate::proxy::series::{Family, Series, label};
use crate::transport::{Address, Call, Client, ClientSettings};

const EXPORTS: Family =
    ("warmlane_span_exports_total", "Attempts to send a batch of spans to the collector.");
const TIMEOUT: Duration = Duration::from_secs(10);
const MOST_REPLY_BYTES: usize = 1 << 20;

#[derive(Debug)]
pub(super) struct Collector {
    /// The exporter's thread has none of its own. `None` only while this is dropped.
    runtime: Option<Runtime>,
    client: Client,
    sent: Counter,
    failed: Counter,
    is_failing: AtomicBool,
}

impl Collector {
    pub fn new(settings: &ClientSettings, series: &Series) -> io::Result<Self> {
        let [sent, failed] =
            ["ok", "error"].map(|outcome| series.counter(EXPORTS, &label("outcome", outcome)));
        let runtime = Some(runtime::Builder::new_current_thread().enable_all().build()?);
        Ok(Self { runtime, client: Client::new(settings), sent, failed, is_failing: false.into() })
    }

    async fn post(&self, request: &Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        let uri = request.uri();
        let parts = uri.scheme().zip(uri.authority()).zip(uri.path_and_query());
        let ((scheme, authority), path) = parts.ok_or("the endpoint is not a URL")?;
        let address: &Address = &format!("{scheme}://{authority}").parse()?;
        let method = request.method();
        let headers = request.headers();
        let body = request.body();
        let response = self.client.send(Call { address, method, path, headers, body }).await?;
        let (head, body) = response.into_parts();
        let body = Limited::new(body, MOST_REPLY_BYTES).collect().await?;
        Ok(Response::from_parts(head, body.to_bytes()))
    }

    fn note(&self, fault: Option<String>) {
        let was_failing = self.is_failing.swap(fault.is_some(), Relaxed);
        if fault.is_some() { &self.failed } else { &self.sent }.increment(1);
        match fault {
            Some(fault) if !was_failing => tracing::warn!(
                "spans are lost until the collector takes them, by OTLP over HTTP (--otlp-traces-endpoint): {fault}"
            ),
            None if was_failing => tracing::info!("the collector takes spans again"),
            _ => {}
        }
    }
}

#[async_trait::async_trait]
impl HttpClient for Collector {
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        let posting = async { tokio::time::timeout(TIMEOUT, self.post(&request)).await? };
        let outcome = self.runtime.as_ref().ok_or("it has stopped")?.block_on(posting);
        self.note(match &outcome {
            Ok(response) if response.status().is_success() => None,
            Ok(response) => Some(format!("it answered {}", response.status())),
            Err(error) => Some(error.to_string()),
        });
        outcome
    }
}

impl Drop for Collector {
    /// A runtime that is simply dropped panics inside another, as this is when the start fails.
    fn drop(&mut self) {
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}
