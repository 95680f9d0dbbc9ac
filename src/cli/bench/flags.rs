//! The flags of `bench`.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use serde_json::{Map, Value};

use crate::bench::ArrivalKind;
use crate::cli::server_flags::{AccessFlags, RestartFlags, SloFlags};
use crate::cli::values::{count, factor, within};
use crate::trace::MAX_TOKENS;
use crate::transport::Address;

const MAX_REQUESTS: u64 = 1_000_000;
const WORKLOAD: &str = "Workload";
const RATES: &str = "Choosing a rate";

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(super) enum Route {
    Completions,
    Chat,
}

fn json_object(text: &str) -> Result<Map<String, Value>, String> {
    serde_json::from_str(text).map_err(|error| format!("expected a JSON object: {error}"))
}

#[derive(Debug, Args)]
#[command(after_help = "\
Examples:
  warmlane bench --url http://127.0.0.1:8000 --rate 4 --output-tokens 1 --slo-ttft-ms 1256
  warmlane bench --url http://127.0.0.1:8000 --dataset gsm8k.jsonl --concurrency 128 --warmup 10
  warmlane bench --url http://127.0.0.1:8000 --schema schemas/ --rate 32 --arrival poisson")]
pub(in crate::cli) struct Flags {
    /// The server or router
    #[arg(long, value_name = "URL")]
    pub(super) url: Address,
    /// Requests per second, each sent on time whatever is in flight. Several give a curve
    #[arg(long, value_name = "R", value_delimiter = ',', value_parser = factor)]
    pub(super) rate: Vec<f64>,
    /// The most requests in flight [default: no limit with --rate, otherwise 1]
    #[arg(long, value_name = "N", value_parser = count::<usize>(1..=MAX_REQUESTS))]
    pub(super) concurrency: Option<usize>,
    /// Requests in a trial [default: a data set's rows, otherwise 64]
    #[arg(long, value_name = "N", value_parser = count::<usize>(1..=MAX_REQUESTS))]
    pub(super) requests: Option<usize>,
    /// The length of each generated prompt [default: 2048]
    #[arg(long, value_name = "N", value_parser = count::<u32>(1..=MAX_TOKENS.into()), conflicts_with_all = ["dataset", "schema"])]
    pub(super) input_tokens: Option<u32>,
    /// The output length: exact for generated prompts [default: 128], else a cap [default: 512]
    #[arg(long, value_name = "N", value_parser = count::<u32>(1..=MAX_TOKENS.into()))]
    pub(super) output_tokens: Option<u32>,
    /// The folder to write [default: a new dated one under results/]
    #[arg(long, value_name = "DIR")]
    pub(super) out: Option<PathBuf>,
    /// A workload file: TOML whose keys are these flags. Flags given here win
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,

    /// GSM8K, ShareGPT, or JSON Lines with `prompt` or `messages`
    #[arg(long, value_name = "FILE", help_heading = WORKLOAD)]
    pub(super) dataset: Option<PathBuf>,
    /// A JSON Schema for structured output, or a folder of them
    #[arg(long, value_name = "PATH", help_heading = WORKLOAD)]
    pub(super) schema: Option<PathBuf>,
    /// The share of requests that carry a schema
    #[arg(long, value_name = "SHARE", value_parser = within(0.0..=1.0), default_value_t = 1.0, requires = "schema", help_heading = WORKLOAD)]
    pub(super) schema_share: f64,
    /// The route [default: completions for generated prompts, otherwise chat]
    #[arg(long, value_name = "API", help_heading = WORKLOAD)]
    pub(super) api: Option<Route>,
    /// Fields to add to each body; a null takes one out
    #[arg(long, value_name = "JSON", value_parser = json_object, help_heading = WORKLOAD)]
    pub(super) extra_body: Option<Map<String, Value>>,
    /// The gaps between requests [default: even, or gamma with --burstiness]
    #[arg(long, value_name = "KIND", help_heading = WORKLOAD)]
    pub(super) arrival: Option<ArrivalKind>,
    /// The shape of gamma gaps: 1 is Poisson, and less is burstier
    #[arg(long, value_name = "X", value_parser = within(0.01..=1e6), help_heading = WORKLOAD)]
    pub(super) burstiness: Option<f64>,
    /// Requests sent one by one before each trial, and not counted
    #[arg(long, value_name = "N", value_parser = count::<usize>(0..=10_000), default_value_t = 1, help_heading = WORKLOAD)]
    pub(super) warmup: usize,
    /// Seeds generated prompts and random gaps [default: a new one, which is recorded]
    #[arg(long, value_name = "N", help_heading = WORKLOAD)]
    pub(super) seed: Option<u64>,

    #[command(flatten)]
    pub(super) slo: SloFlags,
    /// Search from --rate for the highest rate that meets the SLO
    #[arg(long, conflicts_with_all = ["match_ttft_ms", "repeats"], help_heading = RATES)]
    pub(super) find_rate: bool,
    /// Choose the rate whose mean TTFT is nearest to this, and save it in workload.toml
    #[arg(long, value_name = "MS", value_parser = within(0.001..=1e9), requires_all = ["match_tpot_ms", "rate"], help_heading = RATES)]
    pub(super) match_ttft_ms: Option<f64>,
    /// The mean TPOT to match as well
    #[arg(long, value_name = "MS", value_parser = within(0.001..=1e9), requires = "match_ttft_ms", help_heading = RATES)]
    pub(super) match_tpot_ms: Option<f64>,
    /// Trials of each rate, in rotated order [default: 3 when matching, otherwise 1]
    #[arg(long, value_name = "N", value_parser = count::<usize>(1..=100), requires = "rate", help_heading = RATES)]
    pub(super) repeats: Option<usize>,
    /// Treat --rate as per GPU, for this many GPUs
    #[arg(long, value_name = "N", value_parser = count::<u32>(1..=100_000), default_value_t = 1, requires = "rate", help_heading = RATES)]
    pub(super) gpu_count: u32,
    #[command(flatten)]
    pub(super) restart: RestartFlags,
    #[command(flatten)]
    pub(super) access: AccessFlags,
}
