//! Policy files: a rule's name and its parameters.

use std::fmt;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use toml::{Table, Value};

use super::Policy;
use crate::formats::version;

const FORMAT_VERSION: i64 = 1;
/// The rule of a file that gives a `score` and names none.
pub(crate) const FORMULA: &str = "formula";

pub(crate) type Factory = Arc<dyn Fn() -> Box<dyn Policy> + Send + Sync>;
pub(crate) type Rule = fn(Table) -> Result<Factory, toml::de::Error>;
pub(crate) type Rules = &'static [(&'static str, Rule)];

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
    #[error("unknown policy `{0}`: give a path to a .toml file, or a built-in name")]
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
    built_in_rules: Rules,
    own_rules: Rules,
}

impl PolicySpec {
    pub(crate) fn new(
        name: &str,
        definition: Table,
        built_in_rules: Rules,
        own_rules: Rules,
    ) -> Result<Self, PolicyError> {
        let rules = [built_in_rules, own_rules].concat();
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
            Ok(factory) => Ok(Self {
                name: name.to_owned(),
                description,
                definition,
                factory,
                built_in_rules,
                own_rules,
            }),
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
            Self::new(&self.name, definition, self.built_in_rules, self.own_rules)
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
