//! Parsers for flags' values, each with its limits.

use std::ops::RangeInclusive;
use std::path::Path;
use std::time::Duration;

use clap::builder::RangedU64ValueParser;
use indexmap::IndexSet;

use crate::engine::Profile;
use crate::experiment::failure::Failure;
use crate::proxy::WorkerSpec;
use crate::run::read_text;
use crate::scenario::Scenario;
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

pub(super) fn names_a_file(text: &str) -> bool {
    text.contains('/') || text.ends_with(".toml") || Path::new(text).is_file()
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

/// A scenario's text, which can be checked only once the fleet's size is known.
#[derive(Debug, Clone)]
pub(super) struct ScenarioFile {
    path: String,
    text: String,
}

impl ScenarioFile {
    pub fn read(path: &str) -> Result<Self, String> {
        let text = read_text(Path::new(path)).map_err(|error| error.to_string())?;
        Ok(Self { path: path.to_owned(), text })
    }

    pub fn for_workers(&self, workers: usize) -> Result<Scenario, Failure> {
        Scenario::from_toml(&self.text, workers)
            .map_err(|error| Failure::Input(format!("{}, {error}", self.path)))
    }
}

/// With what was typed for it.
pub(super) fn named_profile(text: &str) -> Result<(String, Profile), String> {
    Ok((text.to_owned(), profile(text)?))
}

/// Names profiles by their files alone, unless the folders are what tells them apart.
pub(super) fn with_short_names(mut profiles: Vec<(String, Profile)>) -> Vec<(String, Profile)> {
    let short = |path: &str| {
        let file = Path::new(path).file_name().unwrap_or_default().to_string_lossy();
        file.trim_end_matches(".toml").to_owned()
    };
    let names = IndexSet::<String>::from_iter(profiles.iter().map(|(path, _)| short(path)));
    if names.len() == profiles.len() {
        profiles.iter_mut().zip(names).for_each(|((path, _), name)| *path = name);
    }
    profiles
}

/// As vLLM reads it: `128k` is 128,000 and `128K` is 131,072.
pub(super) fn context_length(text: &str) -> Result<u32, String> {
    let units = [('k', 1e3), ('K', 1024.0), ('m', 1e6), ('M', 1024.0 * 1024.0)];
    let with_unit = units.iter().find_map(|&(end, unit)| Some((text.strip_suffix(end)?, unit)));
    let (number, unit) = with_unit.unwrap_or((text, 1.0));
    let tokens = number.trim().parse().map(|n: f64| (n * unit).round());
    let most = Profile::MAX_COUNT;
    match tokens {
        Ok(tokens) if (2.0..=most as f64).contains(&tokens) => Ok(tokens as u32),
        _ => Err(format!("expected from 2 to {most} tokens, such as 131072 or 128K")),
    }
}

pub(super) fn refuse_repeated_workers(urls: &[Address]) -> Result<(), Failure> {
    match WorkerSpec::first_repeated(urls) {
        Some(url) => Err(Failure::Input(format!("--worker-urls lists {url} twice"))),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_context_length_is_read_as_vllm_reads_it() {
        let read = ["4096", "128k", "128K", "25.6k", "1M", "1", "k", "nan"].map(context_length);
        let expected = [4096, 128_000, 131_072, 25_600, 1 << 20, 0, 0, 0];
        assert_eq!(read.map(Result::unwrap_or_default), expected);
    }

    #[test]
    fn profiles_keep_their_folders_only_if_their_files_have_one_name() {
        let names = |paths: [&str; 2]| {
            let profiles = paths.map(|path| (path.to_owned(), profile("h20").unwrap()));
            Vec::from_iter(with_short_names(profiles.into()).into_iter().map(|(name, _)| name))
        };
        assert_eq!(names(["x/a.toml", "glm-5.1"]), ["a", "glm-5.1"]);
        assert_eq!(names(["x/a.toml", "y/a.toml"]), ["x/a.toml", "y/a.toml"]);
    }
}
