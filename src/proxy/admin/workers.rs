//! The routes that list and change the workers. Each answers with the list as it then is.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, State};
use bytes::Bytes;
use http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};

use super::rejection::{JsonResult, Rejection, bad_request};
use super::state::Shared;
use super::worker_status::{WorkerStatus, id_of};
use crate::proxy::fleet::{Fleet, Upstream};
use crate::routing::Role;
use crate::transport::Address;

/// The worker with this index or id, or those at this URL.
fn named(name: &str, fleet: &Fleet) -> Result<Vec<Arc<Upstream>>, Rejection> {
    let address = name.parse::<Address>().ok().map(|address| address.to_string());
    let mut workers = fleet.registry.all();
    workers.retain(|worker| {
        name.parse() == Ok(worker.index)
            || address == Some(worker.spec.address.to_string())
            || name == worker.url
            || name == id_of(worker)
    });
    if workers.is_empty() {
        let cause = "no worker has that index or URL: GET /workers lists them";
        return Err(Rejection(StatusCode::NOT_FOUND, cause.to_owned()));
    }
    Ok(workers)
}

fn listing(fleet: &Fleet) -> Json<Value> {
    let workers = WorkerStatus::of_all(fleet);
    Json(json!({"policy": fleet.settings.load().policy.name(), "workers": workers}))
}

pub(super) async fn list(State(admin): Shared) -> Json<Value> {
    listing(&admin.fleet)
}

pub(super) async fn add(State(admin): Shared, body: Bytes) -> JsonResult {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct NewWorker {
        url: String,
        #[serde(default)]
        role: Role,
    }
    let NewWorker { url, role } = serde_json::from_slice(&body).map_err(|error| {
        // The parser's message may quote a URL with a password.
        let cause = Some(format!(": {error}")).filter(|cause| !cause.contains(['@', '?']));
        bad_request(format!(r#"expected {{"url": "http://..."}}{}"#, cause.unwrap_or_default()))
    })?;
    let address = url.parse::<Address>().map_err(bad_request)?;
    let fleet = &admin.fleet;
    let settings = fleet.settings.load_full();
    if role == Role::Prefill && !settings.is_split {
        return Err(bad_request("a prefill worker needs --vllm-pd-disaggregation"));
    }
    let added = fleet.roster.give(&fleet.registry, &settings, &address, role)?;
    admin.control.prober.probe_new(added).await;
    Ok(listing(fleet))
}

/// SGLang's clients also send fields such as `worker_type`.
pub(super) async fn add_leniently(admin: Shared, body: Bytes) -> JsonResult {
    let fields: Value = serde_json::from_slice(&body).unwrap_or_default();
    if matches!(fields["worker_type"].as_str(), Some("prefill" | "decode")) {
        return Err(bad_request("SGLang's split of prefill from decode is not supported"));
    }
    add(admin, json!({"url": fields["url"]}).to_string().into()).await
}

pub(super) async fn remove(State(admin): Shared, Path(name): Path<String>) -> JsonResult {
    let fleet = &admin.fleet;
    fleet.roster.take_away(&fleet.registry, &named(&name, fleet)?)?;
    Ok(listing(fleet))
}

/// slime adds a server with all its ranks, and removes it by the first entry that has its URL.
pub(super) async fn remove_server(admin: Shared, Path(name): Path<String>) -> JsonResult {
    let url = named(&name, &admin.fleet)?.first().map(|worker| worker.spec.address.to_string());
    remove(admin, Path(url.unwrap_or(name))).await
}

pub(super) async fn set_draining(
    State(admin): Shared,
    Path(name): Path<String>,
    draining: bool,
) -> JsonResult {
    for worker in named(&name, &admin.fleet)? {
        admin.fleet.registry.tell(&worker, |all, now| all.set_draining(now, worker.id, draining));
    }
    Ok(listing(&admin.fleet))
}

pub(super) async fn reload(State(admin): Shared) -> JsonResult {
    let outcome = admin.control.reloads.reload().await;
    outcome.map_err(|cause| bad_request(format!("the old settings stay in force: {cause}")))?;
    Ok(listing(&admin.fleet))
}
