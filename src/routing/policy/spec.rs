//! Policy files: a rule's name and its parameters, and the presets built into the binary.

use std::fmt;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use toml::{Table, Value};

use super::{
    Policy, cache_aware, consistent_hash, dynamo, dynamo_queue, formula, least_requests,
    leastdelay, leastwork, llmd, llmd_affinity, llmd_gate, lmetric, power_of_two, random,
    round_robin, sticky, sticky_least_loaded, thunderagent, unified,
};
use crate::version;

const FORMAT_VERSION: i64 = 1;
/// The rule of a file that gives a `score` and names none.
const FORMULA: &str = "formula";

pub(crate) type Factory = Arc<dyn Fn() -> Box<dyn Policy> + Send + Sync>;
pub(crate) type Rule = fn(Table) -> Result<Factory, toml::de::Error>;
/// Those that a program has added to the built-in ones.
type OwnRules = &'static [(&'static str, Rule)];

const RULES: &[(&str, Rule)] = &[
    ("leastdelay", rule::<leastdelay::LeastDelay>),
    ("leastwork", rule::<leastwork::LeastWork>),
    ("unified", rule::<unified::Unified>),
    ("sticky", rule::<sticky::Sticky>),
    ("lmetric", rule::<lmetric::LMetric>),
    ("round_robin", rule::<round_robin::RoundRobin>),
    ("least_requests", rule::<least_requests::LeastRequests>),
    ("cache_aware", rule::<cache_aware::CacheAware>),
    ("dynamo", rule::<dynamo::Dynamo>),
    ("llmd", rule::<llmd::Llmd>),
    ("llmd_affinity", rule::<llmd_affinity::LlmdAffinity>),
    ("sticky_least_loaded", rule::<sticky_least_loaded::StickyLeastLoaded>),
    ("dynamo_queue", rule::<dynamo_queue::DynamoQueue>),
    ("llmd_gate", rule::<llmd_gate::LlmdGate>),
    ("thunderagent", rule::<thunderagent::ThunderAgent>),
    ("consistent_hash", rule::<consistent_hash::ConsistentHash>),
    ("power_of_two", rule::<power_of_two::PowerOfTwo>),
    ("random", rule::<random::Random>),
    (FORMULA, rule::<formula::Formula>),
];

macro_rules! presets {
    ($($name:literal),* $(,)?) => {
        &[$(($name, include_str!(concat!("../../../policies/", $name, ".toml")))),*]
    };
}

const PRESETS: &[(&str, &str)] = presets![
    "leastdelay",
    "leastdelay_batch",
    "leastwork",
    "leastwork_kappa",
    "unified_ab",
    "unified_def",
    "sticky",
    "lmetric",
    "lmetric_paper",
    "cache_aware",
    "dynamo",
    "llmd",
    "llmd_affinity",
    "sticky_least_loaded",
    "dynamo_queue",
    "llmd_gate",
    "thunderagent",
    "consistent_hash",
    "power_of_two",
    "least_requests",
    "round_robin",
    "random",
];

const ALIASES: &[(&str, &str)] = &[("lpwl", "leastwork"), ("unified", "unified_def")];

pub(crate) fn rule<P>(parameters: Table) -> Result<Factory, toml::de::Error>
where
    P: Policy + DeserializeOwned + Clone + Sync + 'static,
{
    let policy: P = parameters.try_into()?;
    Ok(Arc::new(move || Box::new(policy.clone())))
}

/// Why a policy could not be loaded.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum PolicyError {
    /// No preset has this name.
    #[error("unknown policy `{0}`: give a path to a .toml file, or one of {known}", known = names(PRESETS))]
    UnknownName(String),
    /// The file is not a valid policy.
    #[error("{0}")]
    Invalid(String),
}

fn names<T>(table: &[(&str, T)]) -> String {
    table.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(", ")
}

/// A named, checked recipe from which any number of fresh policies can be made.
#[derive(Clone)]
pub struct PolicySpec {
    name: String,
    description: String,
    definition: Table,
    factory: Factory,
    own_rules: OwnRules,
}

impl PolicySpec {
    /// The built-in policy with this name or alias.
    pub fn preset(name: &str) -> Result<Self, PolicyError> {
        let name = ALIASES.iter().find(|(alias, _)| *alias == name).map_or(name, |(_, name)| name);
        let preset = PRESETS.iter().find(|(known, _)| *known == name);
        Self::from_toml(name, preset.ok_or_else(|| PolicyError::UnknownName(name.to_owned()))?.1)
    }

    /// The names of the built-in policies.
    pub fn preset_names() -> impl Iterator<Item = &'static str> {
        PRESETS.iter().map(|(name, _)| *name)
    }

    /// The policy that the text of a policy file describes.
    pub fn from_toml(name: &str, text: &str) -> Result<Self, PolicyError> {
        let definition = text
            .parse()
            .map_err(|error: toml::de::Error| PolicyError::Invalid(error.to_string()))?;
        Self::from_table(name, definition, &[])
    }

    pub(crate) fn is_built_in(name: &str) -> bool {
        Self::preset(name).is_ok() || RULES.iter().any(|(rule, _)| *rule == name)
    }

    pub(crate) fn from_table(
        name: &str,
        definition: Table,
        own_rules: OwnRules,
    ) -> Result<Self, PolicyError> {
        let rules = [RULES, own_rules].concat();
        let invalid = |message: String| Err(PolicyError::Invalid(message));
        let mut parameters = definition.clone();
        if let Some(found) = parameters.remove("version") {
            version::check(&found, Value::Integer(FORMAT_VERSION)).map_err(PolicyError::Invalid)?;
        }
        let description = match parameters.remove("description") {
            Some(Value::String(description)) => description,
            Some(_) => return invalid("`description` must be a string".to_owned()),
            None => String::new(),
        };
        let implied = parameters.contains_key("score").then(|| Value::from(FORMULA));
        let Some(rule_name) = parameters.remove("rule").or(implied) else {
            return invalid(format!(
                "`rule` is missing: give a `score` formula, or one of {}",
                names(&rules)
            ));
        };
        let Some((_, rule)) = rules.iter().find(|(known, _)| rule_name.as_str() == Some(known))
        else {
            return invalid(format!("unknown rule {rule_name}; the rules are {}", names(&rules)));
        };
        for (key, value) in &parameters {
            let number = value.as_float().or(value.as_integer().map(|integer| integer as f64));
            let may_be_negative = rule_name.as_str() == Some(FORMULA)
                || own_rules.iter().any(|(own, _)| rule_name.as_str() == Some(own));
            if number.is_some_and(|n| !(n.is_finite() && (n >= 0.0 || may_be_negative))) {
                return invalid(format!(
                    "`{key}` must be a finite number of at least 0, not {value}"
                ));
            }
        }
        match rule(parameters) {
            Ok(factory) => {
                Ok(Self { name: name.to_owned(), description, definition, factory, own_rules })
            }
            Err(error) => invalid(format!(
                "rule {rule_name}: {}",
                error.to_string().trim().replace('\n', " ")
            )),
        }
    }

    /// The same policy with one parameter changed.
    pub(crate) fn with_parameter(&self, key: &str, value: f64) -> Result<Self, PolicyError> {
        let with = |value| {
            let mut definition = self.definition.clone();
            definition.insert(key.to_owned(), value);
            Self::from_table(&self.name, definition, self.own_rules)
        };
        match with(Value::Float(value)) {
            Err(_) if value.fract() == 0.0 => with(Value::Integer(value as i64)),
            changed => changed,
        }
    }

    /// Its name in reports.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its rule in a sentence, if its file gives one.
    pub fn description(&self) -> &str {
        &self.description
    }

    pub(crate) fn definition(&self) -> &Table {
        &self.definition
    }

    /// A policy that has seen nothing yet.
    pub fn build(&self) -> Box<dyn Policy> {
        (self.factory)()
    }
}

impl fmt::Debug for PolicySpec {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("PolicySpec").field(&self.name).field(&self.definition).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_file_in_policies_is_a_described_preset() {
        let folder = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/policies")).unwrap();
        let files: Vec<_> =
            folder.map(|entry| entry.unwrap().path()).filter(|path| path.is_file()).collect();
        assert_eq!(files.len(), PRESETS.len());
        for path in files {
            let spec = PolicySpec::preset(path.file_stem().unwrap().to_str().unwrap()).unwrap();
            assert!(!spec.description().is_empty(), "{path:?}");
        }
        assert_eq!(PolicySpec::preset("lpwl").unwrap().name(), "leastwork");
    }

    #[test]
    fn a_faulty_file_is_refused_with_its_cause() {
        for (text, cause) in [
            ("", "`rule` is missing"),
            ("rule = 'stick'", "leastwork, unified, sticky"),
            ("rule = 'unified'\noverload = 2", "overload_factor"),
            ("rule = 'unified'\noverload_factor = 'two'", "overload_factor"),
            ("rule = 'leastwork'\nkappa = nan", "`kappa` must be a finite number"),
            ("rule = 'leastwork'\nkappa = -1", "`kappa` must be a finite number"),
            ("rule = 'sticky'\nversion = 2", "reads version 1"),
            ("rule = ", "line 1"),
            (
                "score = 'uncachd + 1'",
                "`uncachd` in `uncachd + 1`; the signals are prompt_tokens, hit",
            ),
            ("score = 'maximum(hit, 1)'", "`maximum` is not a function"),
            ("score = '(hit'", "is not a formula"),
            ("score = 'hit'\ntie_braeks = ['index']", "unknown key `tie_braeks`"),
            ("score = 'hit'\nhit = 'all'", "or a number that they use"),
        ] {
            let message = PolicySpec::from_toml("p", text).unwrap_err().to_string();
            assert!(message.contains(cause), "{text:?}: {message}");
        }
    }
}
