//! `GET /status`, and the page at `/` that shows it.
//!
//! The status is sampled in the background. A call only gets the latest bytes, so no number of open
//! pages adds to the work under the routing lock.

mod history;
mod sampler;
mod silence;

use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use axum::extract::State;
use axum::response::{Html, IntoResponse};
use bytes::Bytes;
use http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE};

use self::sampler::Sampler;
use crate::proxy::admin::state::{Admin, Shared};
use crate::proxy::supervisor::Supervisor;

const INTERVAL: Duration = Duration::from_secs(1);
/// A very large fleet is sampled less often, so that this stays a small share of a core.
const INTERVAL_PER_WORKER: Duration = Duration::from_micros(500);

/// The page can load nothing, and can talk only to the router.
const CONTENT_POLICY: &str = "default-src 'none'; script-src 'unsafe-inline'; \
    style-src 'unsafe-inline'; img-src data:; connect-src 'self'; form-action 'none'";

#[derive(Clone)]
pub(super) struct LatestStatus(Arc<ArcSwap<Bytes>>);

impl LatestStatus {
    pub fn start(admin: Arc<Admin>, supervisor: &Supervisor) -> Self {
        let mut sampler = Sampler::new(admin.clone());
        let latest = Self(Arc::new(ArcSwap::from_pointee(sampler.sample())));
        let shared = latest.0.clone();
        supervisor.keep("sampling the status", async move {
            loop {
                let workers = admin.fleet.registry.len() as u32;
                tokio::time::sleep(INTERVAL.max(INTERVAL_PER_WORKER * workers)).await;
                shared.store(Arc::new(sampler.sample()));
            }
        });
        latest
    }

    pub fn response(&self) -> impl IntoResponse + use<> {
        let headers = [(CONTENT_TYPE, "application/json"), (CACHE_CONTROL, "no-store")];
        (headers, Bytes::clone(&self.0.load()))
    }
}

/// It has no data, and so needs no token. It asks for one if `/status` does.
pub(super) async fn page(State(admin): Shared) -> impl IntoResponse {
    let html = format!(
        include_str!("page.html"),
        style = include_str!("page.css"),
        script = concat!(
            include_str!("drawing.js"),
            include_str!("findings.js"),
            include_str!("page.js")
        ),
        needs_token = admin.fleet.settings.load().keys.admin.is_some(),
    );
    ([(CONTENT_SECURITY_POLICY, CONTENT_POLICY), (CACHE_CONTROL, "no-store")], Html(html))
}
