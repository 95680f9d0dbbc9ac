//! `workload.toml`: a load test frozen as the flags that repeat it.

use std::io::Write;
use std::path::Path;

use serde_json::json;

use super::Flags;
use crate::bench::{Bench, Content};
use crate::cli::console;
use crate::run::{FORMAT_VERSION, FileError, write_file};

impl Flags {
    /// Writes the workload at the chosen rate. It has no seed, so no later run repeats these prompts.
    pub(super) fn freeze(&self, bench: &Bench, rate: f64) -> Result<(), FileError> {
        let (Bench { prompts, arrivals, slo, .. }, path) =
            (bench, bench.folder.join("workload.toml"));
        let whole = |path: &Path| {
            std::path::absolute(path).ok().map(|path| path.to_string_lossy().into_owned())
        };
        let shape = if let Content::Shape { input_tokens, tokens } = prompts.content {
            Some((input_tokens, tokens.to_string()))
        } else {
            None
        };
        let (input_tokens, token_range) = shape.unzip();
        let mut settings = json!({
            "version": FORMAT_VERSION,
            "rate": rate,
            "arrival": arrivals.kind,
            "burstiness": self.burstiness,
            "concurrency": arrivals.concurrency,
            "requests": bench.requests,
            "warmup": bench.warm_ups,
            "api": prompts.api_name(),
            "input_tokens": input_tokens,
            "output_tokens": prompts.output_tokens,
            "token_range": token_range,
            "dataset": self.dataset.as_deref().and_then(whole),
            "schema": self.schema.as_deref().and_then(whole),
            "schema_share": self.schema.as_ref().map(|_| self.schema_share),
            "extra_body": self.extra_body.as_ref().map(|fields| json!(fields).to_string()),
            "slo_ttft_ms": slo.and_then(|slo| slo.ttft_ms),
            "slo_tpot_ms": slo.and_then(|slo| slo.tpot_ms),
            "slo_target": slo.map(|slo| slo.target),
        });
        settings
            .as_object_mut()
            .into_iter()
            .for_each(|settings| settings.retain(|_, value| !value.is_null()));
        write_file(&path, |out| {
            out.write_all(toml::to_string(&settings).map_err(std::io::Error::other)?.as_bytes())
        })?;
        console::note(format_args!("wrote {}: run it with --config", path.display()));
        Ok(())
    }
}
