//! The routes by which a trainer pauses an engine, puts it to sleep and clears its cache.

use std::sync::Arc;

use axum::extract::{Query, State};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde::Deserialize;
use serde_json::{Value, json};

use super::worker::{EngineDriver, Intake};

type Shared = State<Arc<EngineDriver>>;

#[derive(Debug, Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Mode {
    #[default]
    Abort,
    Wait,
    #[serde(alias = "in_place", alias = "retract")]
    Keep,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Asked {
    mode: Mode,
    clear_cache: Option<bool>,
    level: Option<u8>,
}

pub(super) fn vllm_routes() -> Router<Arc<EngineDriver>> {
    let is_paused =
        |worker: &EngineDriver| !matches!(worker.intake(), Intake::Running | Intake::Aborting);
    let is_asleep = |worker: &EngineDriver| matches!(worker.intake(), Intake::Asleep(_));
    Router::new()
        .route("/pause", post(pause))
        .route("/resume", post(resume))
        .route(
            "/is_paused",
            get(async move |State(worker): Shared| Json(json!({"is_paused": is_paused(&worker)}))),
        )
        .route("/sleep", post(sleep))
        .route("/wake_up", post(resume))
        .route(
            "/is_sleeping",
            get(async move |State(worker): Shared| {
                Json(json!({"is_sleeping": is_asleep(&worker)}))
            }),
        )
        .route("/reset_prefix_cache", post(reset_cache))
}

pub(super) fn sglang_routes() -> Router<Arc<EngineDriver>> {
    let pause = async |State(worker): Shared, Json(asked): Json<Asked>| {
        if matches!(asked.mode, Mode::Abort) {
            worker.abort_all();
        }
        worker.set_intake(Intake::Frozen);
    };
    Router::new()
        .route("/pause_generation", post(pause))
        .route("/continue_generation", post(resume))
        .route("/abort_request", post(async |State(worker): Shared| worker.abort_all()))
        .route("/flush_cache", get(reset_cache).post(reset_cache))
}

async fn pause(State(worker): Shared, Query(asked): Query<Asked>) -> Json<Value> {
    worker.set_intake(if matches!(asked.mode, Mode::Keep) {
        Intake::Frozen
    } else {
        Intake::Refusing
    });
    match asked.mode {
        Mode::Abort => worker.abort_all(),
        Mode::Wait => worker.until_idle().await,
        Mode::Keep => {}
    }
    if !matches!(asked.mode, Mode::Keep) && asked.clear_cache != Some(false) {
        worker.reset_cache();
    }
    Json(json!({"status": "paused"}))
}

async fn sleep(State(worker): Shared, Query(asked): Query<Asked>) {
    let level = asked.level.unwrap_or(1);
    worker.set_intake(Intake::Asleep(level));
    worker.abort_all();
    if level > 0 {
        worker.reset_cache();
    }
}

async fn resume(State(worker): Shared) -> Json<Value> {
    worker.set_intake(Intake::Running);
    Json(json!({"status": "resumed"}))
}

async fn reset_cache(State(worker): Shared) -> Json<Value> {
    Json(json!({"success": worker.reset_cache()}))
}
