//! Lets a command line written for vllm-router run with only the program's name changed.

use std::ffi::OsString;

use clap::error::{ContextKind, ContextValue, ErrorKind};

/// vllm-router's flags for settings that we don't have.
const REFUSED: &str = "enable-program-scheduling program-scheduling-config-json prefill-policy \
    decode-policy router-temperature kv-penalty-host kv-penalty-external kv-penalty-disk \
    kv-aware-session-affinity-ttl-secs kv-event-block-size \
    kv-event-model pd-kv-events mini-lb vllm-pd-disaggregation prefill decode \
    worker-startup-timeout-secs worker-startup-check-interval eviction-interval-secs max-tree-size \
    wasm-middleware wasm-middleware-sha256 wasm-middleware-route enable-igw log-dir \
    selector prefill-selector decode-selector vllm-discovery-address kv-connector retry-initial-backoff-ms \
    retry-max-backoff-ms retry-backoff-multiplier retry-jitter-factor cb-success-threshold \
    cb-window-duration-secs rate-limit-tokens-per-second cors-allowed-origins";
const REFUSED_POLICY: &str = "kv_aware";

/// vllm-router has no subcommand, so flags with none before them are for `serve`.
pub(in crate::cli) fn as_subcommand(words: &[OsString]) -> Vec<OsString> {
    let mut words = words.to_vec();
    let first = words.get(1).and_then(|word| word.to_str()).unwrap_or_default();
    if first.starts_with("--") && !["--help", "--version"].contains(&first) {
        words.insert(1, "serve".into());
    }
    words
}

pub(in crate::cli) fn explain_peer_flag(mut error: clap::Error, typed: &[OsString]) -> clap::Error {
    let context = |kind| match error.get(kind) {
        Some(ContextValue::String(text)) => text.as_str(),
        _ => "",
    };
    let (flag, value) = (context(ContextKind::InvalidArg), context(ContextKind::InvalidValue));
    let cause = match error.kind() {
        ErrorKind::UnknownArgument if flag.starts_with("--service-discovery") => {
            format!("{flag} is a flag of vllm-router; warmlane finds pods by --worker-dns")
        }
        ErrorKind::UnknownArgument
            if REFUSED.split(' ').any(|refused| flag.strip_prefix("--") == Some(refused)) =>
        {
            format!("{flag} is a flag of vllm-router that warmlane has no setting for")
        }
        ErrorKind::ValueValidation if flag.starts_with("--policy ") && value == REFUSED_POLICY => {
            format!("{value} is a policy of vllm-router that warmlane doesn't have")
        }
        ErrorKind::UnknownArgument if as_subcommand(typed) != typed => {
            let tip = "flags with no command before them are those of `warmlane serve`, and \
                `warmlane --help` lists the commands";
            error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip.into()]));
            return error;
        }
        _ => return error,
    };
    let message = format!("{cause}: the table in docs/migration.md says what to do instead\n");
    clap::Error::raw(error.kind(), message)
}
