//! Parsers for flags' values, each with its limits.

use std::ops::RangeInclusive;
use std::path::Path;
use std::time::Duration;

use clap::builder::RangedU64ValueParser;

use crate::engine::Profile;
use crate::failure::Failure;
use crate::proxy::WorkerSpec;
use crate::routing::PolicySpec;
use crate::run::read_text;
use crate::transport::{Address, Secret};

pub(super) const MAX_WORKERS: u64 = WorkerSpec::MOST as u64;
pub(super) const MAX_REPLICAS: u64 = 64;

pub(super) fn within(range: RangeInclusive<f64>) -> impl Fn(&str) -> Result<f64, String> + Clone {
    move |text| {
        let number = text.trim().parse().ok().filter(|number| range.contains(number));
        number.ok_or_else(|| format!("expected a number from {} to {}", range.start(), range.end()))
    }
}

pub(super) fn count<T: TryFrom<u64> + Clone + Send + Sync>(
    range: RangeInclusive<u64>,
) -> RangedU64ValueParser<T> {
    RangedU64ValueParser::new().range(range)
}

/// A multiple of a speed or a load.
pub(super) fn factor(text: &str) -> Result<f64, String> {
    within(0.001..=1e6)(text)
}

pub(super) fn seconds(text: &str) -> Result<Duration, String> {
    within(0.001..=1e8)(text).map(Duration::from_secs_f64)
}

/// A default for a flag that [`seconds`] parses.
pub(super) fn in_seconds(time: Duration) -> String {
    time.as_secs_f64().to_string()
}

/// Not a parser for clap, which would print the value that it refused.
pub(super) fn secret(flag: &str, key: &str) -> Result<Secret, Failure> {
    Secret::new(key).ok_or_else(|| {
        Failure::Input(format!("{flag} is empty, or has characters that a header can't carry"))
    })
}

fn names_a_file(text: &str) -> bool {
    text.contains('/') || text.ends_with(".toml") || Path::new(text).is_file()
}

pub(super) fn policy(text: &str) -> Result<PolicySpec, String> {
    match PolicySpec::preset(text.trim()) {
        Err(_) if names_a_file(text) => {
            let path = Path::new(text);
            let name = path.file_stem().unwrap_or_default().to_string_lossy();
            PolicySpec::from_toml(&name, &read_text(path).map_err(|error| error.to_string())?)
                .map_err(|error| error.to_string())
        }
        preset => preset.map_err(|error| error.to_string()),
    }
}

pub(super) fn profile(text: &str) -> Result<Profile, String> {
    match Profile::preset(text) {
        Some(profile) => Ok(profile),
        None if names_a_file(text) => {
            Profile::from_toml(&read_text(Path::new(text)).map_err(|error| error.to_string())?)
                .map_err(|error| error.to_string())
        }
        None => Err(
            "unknown profile: give a .toml file, such as `warmlane calibrate` writes, or a name \
            that `warmlane profiles` lists, such as h20"
                .to_owned(),
        ),
    }
}

/// With its name, or its file's.
pub(super) fn named_profile(text: &str) -> Result<(String, Profile), String> {
    let name = text.rsplit('/').next().unwrap_or(text).trim_end_matches(".toml");
    Ok((name.to_owned(), profile(text)?))
}

pub(super) fn refuse_repeated_workers(urls: &[Address]) -> Result<(), Failure> {
    match WorkerSpec::first_repeated(urls) {
        Some(url) => Err(Failure::Input(format!("--worker-urls lists {url} twice"))),
        None => Ok(()),
    }
}
