//! `warmlane mock`.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::time::Duration;

use clap::{Args, ValueHint};

use super::values::{self, MAX_WORKERS, ScenarioFile, count, factor, within};
use super::{console, signals};
use crate::engine::{Profile, SchedulingPolicy};
use crate::experiment::failure::Failure;
use crate::mock::{self, EngineKind, KvPorts, Mock, MockError, MockFleet, MockSettings};
use crate::runtime::clock::Clock;
use crate::scenario::Scenario;
use crate::transport::{Address, Port, bind};

/// How long the last replies get to leave their connections.
const FLUSH: Duration = Duration::from_millis(200);

#[derive(Debug, Args)]
#[command(after_help = "\
Prints each worker's URL once all are listening. A worker that joins in a --scenario is listed too,
and refuses until then.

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
    /// A TOML file of events that crash, restart, hang, slow, drain and add workers. Its times
    /// count from when the URLs are printed, on the workers' clock
    #[arg(long, value_name = "FILE", value_parser = ScenarioFile::read, value_hint = ValueHint::AnyPath)]
    scenario: Option<ScenarioFile>,
}

impl Flags {
    pub async fn run(self) -> Result<(), Failure> {
        let scenario =
            self.scenario.as_ref().map(|file| file.for_workers(self.workers)).transpose()?;
        let all_workers = self.workers + scenario.as_ref().map_or(0, Scenario::joins);
        let mut stops = signals::Stops::catch()?;
        let clock = Clock::start(self.speed);
        let mut mocks = Vec::new();
        let mut urls = String::new();
        for (index, profile) in self.profile.iter().cycle().take(all_workers).enumerate() {
            let (port, socket) = self.listen("--port", self.port, index)?;
            let scheduling_policy = self.scheduling_policy.unwrap_or(profile.scheduling_policy);
            let settings = MockSettings {
                profile: Profile { scheduling_policy, ..profile.clone() },
                model: self.model.clone(),
                engine: self.engine,
                output_tokens: self.output_tokens,
                api_key: self.api_key.clone(),
            };
            mocks.push(Mock::new(port, self.kv_ports(index)?, settings, clock));
            urls += &format!("{}\n", Address::of_socket(socket));
        }
        let mut fleet = MockFleet::start(mocks, self.workers).await?;
        console::print(urls)?;
        tokio::select! {
            Err(error) = act_out(scenario, &mut fleet, clock.restarted_in(Duration::ZERO)) => return Err(error.into()),
            _ = stops.next() => {}
        }
        let draining = async {
            fleet.drain().await;
            tokio::time::sleep(FLUSH).await;
        };
        tokio::select! {
            _ = tokio::time::timeout(Duration::from_secs_f64(self.shutdown_timeout_secs), draining) => {}
            _ = stops.next() => {}
        }
        Ok(())
    }

    fn kv_ports(&self, worker: usize) -> Result<Option<KvPorts>, Failure> {
        let Some(first) = self.kv_event_port else { return Ok(None) };
        let (live, _) = self.listen("--kv-event-port", first, 2 * worker)?;
        let (replay, _) = self.listen("--kv-event-port", first, 2 * worker + 1)?;
        Ok(Some(KvPorts { live, replay }))
    }

    /// On the port that is `index` after a flag's.
    fn listen(&self, flag: &str, first: u16, index: usize) -> Result<(Port, SocketAddr), Failure> {
        let port = if first == 0 { Ok(0) } else { u16::try_from(usize::from(first) + index) };
        let port = port.map_err(|_| {
            Failure::input(format!("the workers' ports would run past 65535: lower {flag}"))
        })?;
        let (listener, socket) = bind(&self.host, port)
            .map_err(|error| Failure::Input(format!("{error} (--host, {flag})")))?;
        Ok((Port::new(listener), socket))
    }
}

async fn act_out(
    scenario: Option<Scenario>,
    fleet: &mut MockFleet,
    clock: Clock,
) -> Result<Infallible, MockError> {
    for (time, worker, change) in scenario.iter().flat_map(Scenario::changes) {
        clock.sleep_until(time).await;
        fleet.apply(worker, change).await?;
        tracing::info!("at {time:?}, worker {worker} {change}");
    }
    std::future::pending().await
}
