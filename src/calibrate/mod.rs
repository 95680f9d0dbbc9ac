//! A worker's profile: fitted to its measured timings, or estimated from published figures.

mod estimate;
mod fit;
mod layout;
mod probes;
mod transfer;

pub(crate) use estimate::{
    Config, Deployment, Estimate, EstimateError, Gpu, KvDtype, Quantization, estimate, is_hybrid,
    usual_error,
};
use http::uri::PathAndQuery;

use self::fit::Observation;
use self::probes::Prober;
use crate::engine::Profile;
use crate::experiment::failure::Failure;
use crate::formats::summary::Samples;
use crate::load::{Served, Target};
use crate::report::Findings;
use crate::report::table::{Cell, Table};
use crate::trace::TokenRange;
use crate::transport::Address;
use crate::wire::EngineMetrics;

/// vLLM's own on large GPUs, for a server that doesn't tell.
const DEFAULT_MAX_SEQUENCES: u32 = 1024;
const DEFAULT_STEP_TOKENS: u32 = 8192;
const SHORTEST_MODEL: u32 = 256;
/// A mean error past this, in percent, means that the model doesn't describe the worker well.
const POOR_FIT: f64 = 15.0;

/// What the user says of a worker, in place of what would be found out.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Sizes {
    pub kv_tokens: Option<u32>,
    pub max_model_len: Option<u32>,
    pub step_tokens: Option<u32>,
    pub max_sequences: Option<u32>,
    pub offload_tokens: Option<u32>,
}

/// Prompts grow until one takes `probe_seconds`.
pub(crate) async fn calibrate(
    target: &Target,
    served: &Served,
    tokens: TokenRange,
    given: Sizes,
    probe_seconds: f64,
    prefill_worker: Option<&Address>,
) -> Result<(Profile, Findings), Failure> {
    let metrics = EngineMetrics::parse(&page(target, "/metrics").await, None);
    let mut profile = sized(target, served, given, metrics).await?;
    let mut prober = Prober::new(target, tokens, profile.longest_request());
    let longest = prober.prefills(probe_seconds).await?;
    prober.batches(profile.max_sequences, profile.kv_tokens).await?;
    profile.step_tokens = match given.step_tokens {
        Some(tokens) => tokens,
        None if profile.max_sequences < 2 => DEFAULT_STEP_TOKENS,
        None => prober.step_tokens(longest).await?.unwrap_or(DEFAULT_STEP_TOKENS.max(longest)),
    };
    profile.page_tokens =
        metrics.page_tokens.or(prober.page_tokens()).unwrap_or(profile.page_tokens);
    let mut warnings = Vec::new();
    if prober.page_tokens().is_none() {
        warnings.push("no reply reported a cache hit: start vLLM with --enable-prefix-caching and --enable-prompt-tokens-details".to_owned());
    }
    warnings.extend(layout::probe(&prober, &mut profile, longest).await?);
    profile.kv_tokens = given.kv_tokens.unwrap_or(profile.kv_tokens);

    let (fitted, checks): (Vec<Observation>, Vec<_>) =
        prober.observations.iter().partition(|seen| !seen.is_check);
    let mut profile = fit::fit(&profile, &fitted);
    if profile.offload_tokens > 0 {
        let measured = prober.load_per_token(&profile, longest).await?;
        profile.offload_per_token = measured.unwrap_or(Profile::USUAL_OFFLOAD_PER_TOKEN);
        warnings.extend(measured.is_none().then(|| {
            "no load from the CPU tier could be timed, so `offload_per_token` is a guess".to_owned()
        }));
    }
    if let Some(address) = prefill_worker {
        // A hit then leaves one token to compute, as a transfer does.
        let length = (longest - 1) / profile.page_tokens * profile.page_tokens + 1;
        let length = if length > 1 { length } else { longest };
        profile.transfer_per_token =
            transfer::seconds_per_token(target, address, tokens, length).await?;
    }
    let error = |seen: &Observation| 100.0 * (seen.shape.seconds(&profile) / seen.seconds - 1.0);
    let mut table = Table::new(
        "Probes that were not fitted (times in ms)",
        ["Probe", "Measured", "Profile", "Error %"],
    );
    for seen in &checks {
        let millis =
            [seen.seconds, seen.shape.seconds(&profile)].map(|s| Cell::number(Some(s * 1000.0)));
        table.push(seen.shape, millis.into_iter().chain([Cell::Number(error(seen), 1)]));
    }
    let errors: Samples = checks.iter().map(|seen| error(seen).abs()).collect();
    let mean = errors.mean().unwrap_or(f64::NAN);
    let worst = errors.max().unwrap_or(f64::NAN);
    if mean > POOR_FIT {
        warnings.push("the profile fits poorly: make sure that this is one worker, not a router, and that it has no other traffic".to_owned());
    }
    let source = if served.is_mock { "mock" } else { "live" };
    let model = served.model.as_deref().unwrap_or("an unnamed model");
    let verdict = format!(
        "error of {mean:.1}% on average and {worst:.1}% at worst on {} probes that were not fitted",
        checks.len()
    );
    profile.longest_measured_prompt = Some(longest);
    profile.description =
        format!("Measured ({source}) on {model} with prompts up to {longest} tokens; {verdict}");
    let findings = Findings {
        tables: vec![table],
        verdict: [format!("The profile has an {verdict}.")]
            .into_iter()
            .chain(prefill_worker.map(|_| profile.link_in_words()))
            .collect(),
        warnings,
        ..Findings::titled(format!("{source}: {model} at {}", target.address))
    };
    Ok((profile, findings))
}

/// Empty if it can't be had.
async fn page(target: &Target, path: &'static str) -> bytes::Bytes {
    let path = PathAndQuery::from_static(path);
    let access = &target.access;
    target
        .client
        .fetch(&target.address, &path, access.key.as_ref(), access.token_timeout)
        .await
        .unwrap_or_default()
}

/// A profile with the worker's sizes and no times yet.
async fn sized(
    target: &Target,
    served: &Served,
    given: Sizes,
    metrics: EngineMetrics,
) -> Result<Profile, Failure> {
    // llama.cpp has slots, each as long as the model may be.
    let properties: serde_json::Value =
        serde_json::from_slice(&page(target, "/props").await).unwrap_or_default();
    let slots = properties["total_slots"].as_u64().and_then(|slots| u32::try_from(slots).ok());
    let unknown = |what: &str, flag: &str| {
        Failure::Input(format!(
            "{} doesn't publish {what}: give it with {flag} or, if that is a router, give one worker's --url",
            target.address
        ))
    };
    let max_model_len = given
        .max_model_len
        .or(served.max_tokens)
        .ok_or_else(|| unknown("its longest request", "--max-model-len"))?;
    let kv_tokens = given
        .kv_tokens
        .or(metrics.kv_tokens)
        .or(slots.map(|slots| slots.saturating_mul(max_model_len)));
    let kv_tokens = kv_tokens.ok_or_else(|| unknown("the size of its KV pool", "--kv-tokens"))?;
    if max_model_len.min(kv_tokens) < SHORTEST_MODEL {
        return Err(Failure::Input(format!(
            "a worker must take at least {SHORTEST_MODEL} tokens to be calibrated"
        )));
    }
    let max_sequences = given.max_sequences.or(slots).unwrap_or(DEFAULT_MAX_SEQUENCES);
    Ok(Profile {
        offload_tokens: given.offload_tokens.or(metrics.offload_tokens).unwrap_or(0),
        ..Profile::untimed(kv_tokens, max_model_len, DEFAULT_STEP_TOKENS, max_sequences)
    })
}
