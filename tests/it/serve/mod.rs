//! `warmlane serve`, and the mock worker.

mod accounting;
mod admin;
mod bypass;
mod deploy;
mod discovery;
mod failover;
mod gpus;
mod health;
mod holding;
mod keys;
mod kv_events;
mod logs;
mod metrics;
mod migration;
mod mock;
mod models;
mod overload;
mod placement;
mod reload;
mod replicas;
mod routes;
mod shutdown;
mod streams;
mod tls;
