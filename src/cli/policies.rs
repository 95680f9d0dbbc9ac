//! What `--policy` takes: a preset, a rule that this binary has added, or a file.

use std::path::Path;
use std::sync::OnceLock;

use toml::{Table, Value};

use super::values::names_a_file;
use crate::experiment::Arm;
use crate::experiment::failure::Failure;
use crate::external::Program;
use crate::routing::{PolicyError, PolicySpec, Rule};
use crate::run::read_text;

/// Not passed along, since flags are parsed by plain functions, and again on each reload.
static OWN_RULES: OnceLock<Vec<(&str, Rule)>> = OnceLock::new();

pub(super) fn own_rules() -> &'static [(&'static str, Rule)] {
    OWN_RULES.get().map_or(&[], Vec::as_slice)
}

pub(super) fn set_own_rules(rules: Vec<(&'static str, Rule)>) -> Result<(), Failure> {
    for (place, &(name, _)) in rules.iter().enumerate() {
        let is_repeated = rules[..place].iter().any(|&(earlier, _)| earlier == name);
        if is_repeated || name == Program::RULE || PolicySpec::is_built_in(name) {
            return Err(Failure::Input(format!("cannot add the rule `{name}`: the name is taken")));
        }
    }
    OWN_RULES.set(rules).map_err(|_| Failure::input("a process can run only one command line"))
}

/// An added rule's name stands for that rule with no parameters.
pub(super) fn named(name: &str) -> Result<PolicySpec, PolicyError> {
    if own_rules().iter().any(|&(own, _)| own == name) {
        let definition = Table::from_iter([("rule".to_owned(), Value::from(name))]);
        return PolicySpec::from_table(name, definition, own_rules());
    }
    PolicySpec::preset(name)
}

pub(super) fn arm(text: &str) -> Result<Arm, String> {
    match named(text.trim()) {
        Ok(policy) => Ok(Arm::Policy(policy)),
        Err(_) if names_a_file(text) => from_file(Path::new(text)),
        Err(error @ PolicyError::UnknownName(_)) => {
            let names = PolicySpec::preset_names().chain(own_rules().iter().map(|&(name, _)| name));
            Err(format!("{error}: {}", Vec::from_iter(names).join(", ")))
        }
        Err(error) => Err(error.to_string()),
    }
}

fn from_file(path: &Path) -> Result<Arm, String> {
    let name = path.file_stem().unwrap_or_default().to_string_lossy();
    let text = read_text(path).map_err(|error| error.to_string())?;
    let definition: Table = text.parse().map_err(|error: toml::de::Error| error.to_string())?;
    if definition.get("rule").and_then(Value::as_str) == Some(Program::RULE) {
        return Program::new(&name, definition, path.parent().unwrap_or(path)).map(Arm::Program);
    }
    let policy = PolicySpec::from_table(&name, definition, own_rules());
    policy.map(Arm::Policy).map_err(|error| error.to_string())
}

/// With what was typed for it.
pub(super) fn named_arm(text: &str) -> Result<(String, Arm), String> {
    Ok((text.trim().to_owned(), arm(text)?))
}

/// One that can route real requests.
pub(super) fn servable(text: &str) -> Result<PolicySpec, String> {
    match arm(text)? {
        Arm::Policy(policy) => Ok(policy),
        Arm::Program(program) => Err(program.refusal()),
        Arm::Outside { name, .. } => Err(format!("{name} is not a policy")),
    }
}
