//! Lets a command line written for vllm-router run with only the program's name changed.

use std::ffi::OsString;

use clap::error::{ContextKind, ContextValue, ErrorKind};
use indexmap::{IndexMap, IndexSet};

/// Flags that change nothing here, and why. One that ends in `=` takes a value.
const IGNORED: [(&str, &str); 12] = [
    (
        "worker-startup-timeout-secs= worker-startup-check-interval=",
        "the router starts with its workers down, and /readiness says when one is up",
    ),
    (
        "eviction-interval-secs= eviction-interval= max-tree-size=",
        "the prefix index is always bounded by each worker's KV pool",
    ),
    (
        "retry-initial-backoff-ms= retry-max-backoff-ms= retry-backoff-multiplier= retry-jitter-factor=",
        "a retry goes to another worker at once",
    ),
    (
        "cb-success-threshold= cb-window-duration-secs=",
        "an ejected worker comes back by passing a trickle of requests",
    ),
    ("enable-igw", "requests are always routed by model"),
    (
        "enable-program-scheduling program-scheduling-config-json=",
        "sessions are admitted by the default policy, which you get by leaving out --policy",
    ),
    (
        "router-temperature= kv-penalty-host= kv-penalty-external= kv-penalty-disk= kv-aware-session-affinity-ttl-secs=",
        "it tunes only vllm-router's kv_aware policy",
    ),
    (
        "kv-event-block-size= kv-event-model=",
        "the events give the block size, and the worker its model",
    ),
    ("backend= runtime=", "each worker's engine is detected"),
    ("pool-idle-timeout-secs=", "idle connections are closed before vLLM would close them"),
    ("history-backend=", "stored responses stay on their workers"),
    ("profile", "call /start_profile on the workers themselves"),
];

/// Flags for what warmlane doesn't do, and the remedy.
const LACKING: [(&str, &str); 6] = [
    (
        "api-key-validation-urls",
        "no outside service is asked about keys. List the clients' keys in --client-api-keys or --tenants",
    ),
    (
        "wasm-middleware wasm-middleware-sha256 wasm-middleware-route",
        "there are no plugins. Run that logic in a gateway in front, and let only the gateway in with --client-api-keys",
    ),
    (
        "pd-disaggregation mini-lb epd-config",
        "SGLang's split and encoder workers are not supported. For vLLM's NixlConnector, give --vllm-pd-disaggregation",
    ),
    (
        "vllm-discovery-address",
        "workers can't register themselves. Give --prefill and --decode, or their selectors",
    ),
    ("rate-limit-tokens-per-second cors-allowed-origins", "set this in a gateway in front"),
    ("log-dir", "collect standard error, and give --access-log FILE for a line per request"),
];

const KV_AWARE: &str =
    "leave it out for the default, which also weighs cache against load, or give --policy dynamo";

/// A command line in warmlane's terms.
pub(in crate::cli) struct Translation {
    pub words: Vec<OsString>,
    /// One for each flag that was left out.
    pub warnings: IndexSet<String>,
}

/// vllm-router has no subcommand, so flags with none before them are for `serve`.
fn lacks_a_subcommand(words: &[OsString]) -> bool {
    let first = words.get(1).and_then(|word| word.to_str()).unwrap_or_default();
    first.starts_with("--") && !["--help", "--version"].contains(&first)
}

/// A flag's entry in a table, and whether it takes a value.
fn look_up(table: &[(&str, &'static str)], name: &str) -> Option<(&'static str, bool)> {
    table.iter().find_map(|&(flags, advice)| {
        let flag = flags.split(' ').find(|flag| flag.trim_end_matches('=') == name)?;
        Some((advice, flag.ends_with('=')))
    })
}

pub(in crate::cli) fn translate(typed: &[OsString]) -> Result<Translation, clap::Error> {
    let mut words = typed.to_vec();
    if lacks_a_subcommand(typed) {
        words.insert(1, "serve".into());
    }
    if words.get(1).is_none_or(|command| command != "serve") {
        return Ok(Translation { words, warnings: IndexSet::new() });
    }
    let mut translation = Translation { words: Vec::new(), warnings: IndexSet::new() };
    let mut lacking = IndexMap::<&str, IndexSet<String>>::new();
    let mut words = words.into_iter().peekable();
    while let Some(word) = words.next() {
        let flag = word.to_str().and_then(|word| word.strip_prefix("--")).unwrap_or_default();
        let (name, joined) = flag.split_once('=').map_or((flag, None), |(a, b)| (a, Some(b)));
        let mut take_value = || {
            let is_value = |next: &OsString| !next.as_encoded_bytes().starts_with(b"--");
            joined.map(OsString::from).or_else(|| words.next_if(is_value))
        };
        if let Some((reason, takes_a_value)) = look_up(&IGNORED, name) {
            if takes_a_value {
                take_value();
            }
            translation.warnings.insert(format!("--{name} is ignored: {reason}"));
        } else if let Some((remedy, _)) = look_up(&LACKING, name) {
            lacking.entry(remedy).or_default().insert(format!("--{name}"));
        } else if ["policy", "prefill-policy", "decode-policy"].contains(&name)
            && let Some(policy) = take_value()
        {
            if policy == "kv_aware" {
                lacking.entry(KV_AWARE).or_default().insert(format!("--{name} kv_aware"));
            }
            // Ours is a rendezvous hash.
            let policy =
                if policy == "rendezvous_hash" { "consistent_hash".into() } else { policy };
            translation.words.push([format!("--{name}=").into(), policy].into_iter().collect());
        } else {
            translation.words.push(word);
        }
    }
    if lacking.is_empty() {
        return Ok(translation);
    }
    let line = |(remedy, flags): (&str, IndexSet<String>)| {
        format!("  {}: {remedy}\n", Vec::from_iter(flags).join(", "))
    };
    let lines: String = lacking.into_iter().map(line).collect();
    let message =
        format!("warmlane lacks these settings of vllm-router (docs/migration.md):\n{lines}");
    Err(clap::Error::raw(ErrorKind::UnknownArgument, message))
}

/// Says where an unknown flag was looked for, if the user named no command.
pub(in crate::cli) fn with_a_tip(mut error: clap::Error, typed: &[OsString]) -> clap::Error {
    if error.kind() == ErrorKind::UnknownArgument && lacks_a_subcommand(typed) {
        let tip = "flags with no command before them are those of `warmlane serve`, and \
            `warmlane --help` lists the commands";
        error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip.into()]));
    }
    error
}
