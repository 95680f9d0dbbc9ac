//! `--config`: a TOML file whose keys are a command's flags, so that the two can never disagree.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use clap::error::ErrorKind;
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Command, ValueHint};
use toml::{Table, Value};

use super::policies::own_rules;
use super::redaction::redacted;
use crate::formats::version;
use crate::run::read_text;

const FORMAT_VERSION: i64 = 1;
const CONFIG: &str = "config";

/// The command line, with a flag added for each setting in its file that it doesn't give itself.
pub(super) fn expand(
    program: &Command,
    mut words: Vec<OsString>,
) -> Result<Vec<OsString>, clap::Error> {
    let Ok(matches) = program.clone().ignore_errors(true).try_get_matches_from(&words) else {
        return Ok(words);
    };
    let Some((name, given)) = matches.subcommand() else { return Ok(words) };
    let (Some(command), Ok(Some(path))) =
        (program.find_subcommand(name), given.try_get_one::<PathBuf>(CONFIG))
    else {
        return Ok(words);
    };
    let flags = read_text(path).map_err(|error| error.to_string()).and_then(|text| {
        flags_in(&text, path.parent().unwrap_or(path), command, given)
            .map_err(|cause| format!("{}: {cause}", path.display()))
    });
    words.extend(flags.map_err(|cause| clap::Error::raw(ErrorKind::InvalidValue, cause + "\n"))?);
    Ok(words)
}

fn flags_in(
    text: &str,
    folder: &Path,
    command: &Command,
    given: &ArgMatches,
) -> Result<Vec<OsString>, String> {
    // The error's own text quotes the line, which may hold a key.
    let mut settings: Table = text.parse().map_err(|error: toml::de::Error| {
        let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
        format!("line {}: {}", before.matches('\n').count() + 1, error.message())
    })?;
    if settings.is_empty() {
        return Err("it holds no settings".to_owned());
    }
    if let Some(found) = settings.remove("version") {
        version::check(&found, Value::Integer(FORMAT_VERSION))?;
    }
    let known = || command.get_arguments().filter(|flag| flag.get_id() != CONFIG);
    let mut flags = Vec::new();
    for (key, value) in &settings {
        let long = key.replace('_', "-");
        let Some(flag) = known().find(|flag| flag.get_long() == Some(&long)) else {
            let keys: Vec<_> =
                known().filter_map(Arg::get_long).map(|long| long.replace('-', "_")).collect();
            return Err(format!("unknown setting `{key}`; the settings are {}", keys.join(", ")));
        };
        let source = given.value_source(flag.get_id().as_str());
        if matches!(source, Some(ValueSource::CommandLine | ValueSource::EnvVariable)) {
            continue;
        }
        let is_switch = matches!(flag.get_action(), ArgAction::SetTrue);
        let may_be_bare = flag.get_num_args().is_some_and(|values| values.min_values() == 0);
        if value.as_array().is_some_and(Vec::is_empty) {
            if flag.is_hide_env_values_set() {
                return Err(format!(
                    "`{key}` is empty, which would let anyone in: if that is meant, leave it out"
                ));
            }
            flags.extend(may_be_bare.then(|| format!("--{long}").into()));
        }
        for value in value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice) {
            let text = match value {
                Value::Boolean(on) if is_switch => {
                    flags.extend(on.then(|| format!("--{long}").into()));
                    continue;
                }
                _ if is_switch => return Err(format!("`{key}` must be true or false")),
                Value::String(text) => beside(folder, flag, text),
                Value::Integer(number) => number.to_string().into(),
                Value::Float(number) => number.to_string().into(),
                _ => return Err(format!("`{key}` must be a string, a number or a list of them")),
            };
            let word: OsString = [format!("--{long}=").into(), text].into_iter().collect();
            check_value(command, &word).map_err(|cause| format!("`{key}`: {cause}"))?;
            flags.push(word);
        }
    }
    Ok(flags)
}

/// Parses one flag alone, so that a wrong value can be blamed on the file.
fn check_value(command: &Command, word: &OsString) -> Result<(), String> {
    match command.clone().no_binary_name(true).try_get_matches_from([word]) {
        Err(error)
            if matches!(error.kind(), ErrorKind::InvalidValue | ErrorKind::ValueValidation) =>
        {
            Err(in_a_line(&redacted(error, std::slice::from_ref(word))))
        }
        _ => Ok(()),
    }
}

/// An error's cause, without the usage that follows it.
pub(super) fn in_a_line(error: &clap::Error) -> String {
    let text = error.to_string();
    let cause = text.split("\n\n").next().unwrap_or_default().trim_start_matches("error: ");
    cause.split_whitespace().collect::<Vec<_>>().join(" ")
}

/// A path in the file counts from the file's folder, so that the two can move together.
fn beside(folder: &Path, flag: &Arg, text: &str) -> OsString {
    if let Some(comma) = flag.get_value_delimiter().filter(|&comma| text.contains(comma)) {
        let items = text.split(comma).map(|item| beside(folder, flag, item));
        return Vec::from_iter(items).join(OsStr::new(&comma.to_string()));
    }
    let is_path = match flag.get_value_hint() {
        ValueHint::AnyPath => text != "-",
        // A name or a path.
        ValueHint::FilePath => text.contains('/') || text.ends_with(".toml"),
        _ => false,
    };
    if is_path { folder.join(text).into() } else { text.into() }
}

/// The command that repeats a run, without its keys, its config file and its folder.
pub(super) fn repeatable(program: &Command, words: &[OsString]) -> Vec<String> {
    // Only the binary that added a rule can repeat a run of it.
    let own_binary = words.first().filter(|_| !own_rules().is_empty());
    let binary = own_binary.and_then(|path| Path::new(path).file_name()?.to_str());
    let mut kept = vec![binary.unwrap_or("warmlane").to_owned()];
    let words: Vec<String> =
        words.iter().skip(1).map(|word| word.to_string_lossy().into_owned()).collect();
    let flags = words
        .first()
        .and_then(|name| program.find_subcommand(name))
        .into_iter()
        .flat_map(Command::get_arguments);
    let left_out = flags.filter(|flag| {
        flag.is_hide_env_values_set() || [CONFIG, "out", "resume"].contains(&flag.get_id().as_str())
    });
    let left_out: Vec<&Arg> = left_out.collect();
    let mut words = words.into_iter();
    while let Some(word) = words.next() {
        let name = word.strip_prefix("--").and_then(|rest| rest.split('=').next());
        match left_out.iter().find(|flag| name.is_some() && flag.get_long() == name) {
            Some(flag) if flag.get_action().takes_values() && !word.contains('=') => {
                drop(words.next())
            }
            Some(_) => {}
            None => kept.push(word),
        }
    }
    kept
}
