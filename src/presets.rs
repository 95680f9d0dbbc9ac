//! The built-in rules by name, and the policy files that are built into the binary.

use toml::Table;

use crate::policies::{
    cache_aware, consistent_hash, dynamo, dynamo_queue, formula, least_requests, leastdelay,
    leastwork, llmd, llmd_affinity, llmd_gate, lmetric, power_of_two, random, round_robin, sticky,
    sticky_least_loaded, thunderagent, unified,
};
use crate::routing::{FORMULA, PolicyError, PolicySpec, Rule, Rules, rule};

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
        &[$(($name, include_str!(concat!("../policies/", $name, ".toml")))),*]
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
    "dynamo_conditional",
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

    /// `own_rules` are those that a program has added.
    pub(crate) fn from_table(
        name: &str,
        definition: Table,
        own_rules: Rules,
    ) -> Result<Self, PolicyError> {
        Self::new(name, definition, RULES, own_rules)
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
