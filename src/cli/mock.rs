//! `warmlane mock`.

use std::net::SocketAddr;
use std::time::Duration;

use clap::{Args, ValueHint};
use futures_util::future::join_all;
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use super::values::{self, MAX_WORKERS, count, factor, within};
use super::{console, signals};
use crate::clock::Clock;
use crate::engine::{Profile, SchedulingPolicy};
use crate::failure::Failure;
use crate::mock::{self, EngineKind, Mock, MockSettings};
use crate::transport::{Address, bind};

/// How long the last replies get to leave their connections.
const FLUSH: Duration = Duration::from_millis(200);

#[derive(Debug, Args)]
#[command(after_help = "\
Prints each worker's URL once all are listening.

Example:
  warmlane mock --workers 2 --port 8000")]
pub(super) struct Flags {
    /// The number of workers, on consecutive ports
    #[arg(long, value_name = "N", value_parser = count::<usize>(1..=MAX_WORKERS), default_value_t = 8)]
    workers: usize,
    /// The first worker's port; 0 takes any that are free
    #[arg(long, default_value_t = 8000)]
    port: u16,
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// Run the workers' clock faster
    #[arg(long, value_name = "X", value_parser = factor, default_value_t = 1.0)]
    speed: f64,
    /// The workers' timing; workers take several in rotation
    #[arg(long, value_name = "NAME|FILE", value_delimiter = ',', value_parser = values::profile, value_hint = ValueHint::FilePath, default_value = Profile::DEFAULT_NAME)]
    profile: Vec<Profile>,
    /// The order in which they take requests, as in vLLM [default: the profile's, or fcfs]
    #[arg(long, value_name = "POLICY")]
    scheduling_policy: Option<SchedulingPolicy>,
    /// The name of the model that they serve
    #[arg(long, value_name = "NAME", default_value = mock::DEFAULT_MODEL)]
    model: String,
    /// The engine whose routes and metrics they have
    #[arg(long, value_name = "NAME", default_value = "vllm")]
    engine: EngineKind,
    /// Stop replies after this many tokens, unless the request sets ignore_eos or a lower limit
    /// [default: run to the request's limit]
    #[arg(long, value_name = "N", value_parser = count::<u32>(1..=1_000_000))]
    output_tokens: Option<u32>,
    /// Answer 401 to requests without this key
    #[arg(long, value_name = "KEY")]
    api_key: Option<String>,
    /// On SIGTERM, abort new requests and give those in flight this long to finish
    #[arg(long, value_name = "SECS", value_parser = within(0.0..=1e6), default_value_t = 0.0)]
    shutdown_timeout_secs: f64,
    /// Publish KV events: the first worker's port, with its replays on the next, and so on in
    /// pairs; 0 takes any that are free
    #[arg(long, value_name = "PORT")]
    kv_event_port: Option<u16>,
}

impl Flags {
    pub async fn run(self) -> Result<(), Failure> {
        let (mut stops, clock) = (signals::Stops::catch()?, Clock::start(self.speed));
        let (mut tasks, mut workers, mut urls) = (JoinSet::new(), Vec::new(), String::new());
        for (index, profile) in self.profile.iter().cycle().take(self.workers).enumerate() {
            let (listener, socket) = self.listen("--port", self.port, index)?;
            let scheduling_policy = self.scheduling_policy.unwrap_or(profile.scheduling_policy);
            let settings = MockSettings {
                profile: Profile { scheduling_policy, ..profile.clone() },
                model: self.model.clone(),
                engine: self.engine,
                output_tokens: self.output_tokens,
                api_key: self.api_key.clone(),
            };
            let (worker, serving) = Mock::start(listener, self.publisher(index)?, settings, clock);
            tasks.spawn(serving);
            workers.push(worker);
            urls += &format!("{}\n", Address::of_socket(socket));
        }
        console::print(urls)?;
        stops.next().await;
        let draining = async {
            join_all(workers.iter().map(Mock::drain)).await;
            tokio::time::sleep(FLUSH).await;
        };
        tokio::select! {
            _ = tokio::time::timeout(Duration::from_secs_f64(self.shutdown_timeout_secs), draining) => {}
            _ = stops.next() => {}
        }
        Ok(())
    }

    fn publisher(&self, worker: usize) -> Result<Option<mock::Publisher>, Failure> {
        let Some(first) = self.kv_event_port else { return Ok(None) };
        let (live, _) = self.listen("--kv-event-port", first, 2 * worker)?;
        let (replay, _) = self.listen("--kv-event-port", first, 2 * worker + 1)?;
        let publisher = mock::Publisher::new(live, replay);
        publisher.map(Some).map_err(|error| Failure::input(format!("--kv-event-port: {error}")))
    }

    /// On the port that is `index` after a flag's.
    fn listen(
        &self,
        flag: &str,
        first: u16,
        index: usize,
    ) -> Result<(TcpListener, SocketAddr), Failure> {
        let port = if first == 0 { Ok(0) } else { u16::try_from(usize::from(first) + index) };
        let port = port.map_err(|_| {
            Failure::input(format!("the workers' ports would run past 65535: lower {flag}"))
        })?;
        bind(&self.host, port).map_err(|error| Failure::Input(format!("{error} (--host, {flag})")))
    }
}
