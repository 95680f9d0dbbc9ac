//! `--tenants`: names, priorities and weights for clients' keys.

use std::ops::RangeInclusive;
use std::sync::Arc;

use indexmap::IndexMap;
use serde::Deserialize;

use crate::formats::version;
use crate::routing::{Class, TenantId};
use crate::transport::Secret;

const FORMAT_VERSION: u32 = 1;
/// Each has series on the metrics page, and each key is compared on every request.
const MOST_TENANTS: usize = 1000;
const MOST_NAME_BYTES: usize = 64;
const WEIGHTS: RangeInclusive<f32> = 0.001..=1000.0;
const DEFAULT_NAME: &str = "default";

#[derive(Debug)]
pub(crate) struct Tenant {
    pub name: Arc<str>,
    pub keys: Vec<Secret>,
    /// That of a request which asks for no priority.
    usual: Class,
    highest_priority: i32,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    version: Option<u32>,
    #[serde(default)]
    tenants: IndexMap<String, Entry>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    /// Left untyped, since an error about its type would quote a key.
    keys: Option<toml::Value>,
    #[serde(default)]
    priority: i32,
    highest_priority: Option<i32>,
    weight: Option<f32>,
}

impl Tenant {
    /// The class of one of its requests. None is more urgent than the tenant may be.
    pub fn class(&self, asked: Option<i32>) -> Class {
        let priority = asked.map_or(self.usual.priority, |asked| asked.max(self.highest_priority));
        Class { priority, ..self.usual }
    }

    /// Its keys are those that may speak for other tenants.
    pub fn is_default(&self) -> bool {
        &*self.name == DEFAULT_NAME
    }

    /// Reads a file of tenants. The `unnamed` keys go to the one called `default`. If a header can
    /// name tenants, no other needs a key.
    pub fn list(text: &str, unnamed: &[Secret], by_header: bool) -> Result<Vec<Arc<Self>>, String> {
        // The error's own text quotes the line, which may hold a key.
        let File { version, mut tenants } = toml::from_str(text).map_err(|error| {
            let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
            let cause = error.message().split('"').next().unwrap_or_default().trim_end();
            format!("line {}: {cause}", before.matches('\n').count() + 1)
        })?;
        version::check(&version.unwrap_or(FORMAT_VERSION), FORMAT_VERSION)?;
        if !(1..=MOST_TENANTS).contains(&tenants.len()) {
            return Err(format!("it must have from 1 to {MOST_TENANTS} [tenants.NAME] tables"));
        }
        if !unnamed.is_empty() {
            tenants.entry(DEFAULT_NAME.to_owned()).or_default();
        }
        let mut list: Vec<Arc<Self>> = Vec::new();
        for (name, entry) in tenants {
            let more_keys = if name == DEFAULT_NAME { unnamed } else { &[] };
            let tenant = Self::new(&name, entry, more_keys)
                .map_err(|cause| format!("tenant `{}`: {cause}", name.escape_debug()))?;
            if tenant.keys.is_empty() && !by_header {
                return Err(format!(
                    "tenant `{name}`: `keys` must list one or more keys, unless --tenant-header is set"
                ));
            }
            let shares_a_key =
                |other: &&Arc<Self>| other.keys.iter().any(|key| tenant.keys.contains(key));
            if let Some(other) = list.iter().find(shares_a_key) {
                return Err(format!("tenants `{}` and `{name}` have a key in common", other.name));
            }
            list.push(Arc::new(tenant));
        }
        if by_header && !list.iter().any(|tenant| tenant.is_default() && !tenant.keys.is_empty()) {
            return Err(format!(
                "--tenant-header is believed only with a key of the tenant `{DEFAULT_NAME}`: put the gateway's key in --client-api-keys"
            ));
        }
        Ok(list)
    }

    fn new(name: &str, entry: Entry, more_keys: &[Secret]) -> Result<Self, String> {
        let is_plain = |letter: char| letter.is_alphanumeric() || "_-.@ ".contains(letter);
        if !(1..=MOST_NAME_BYTES).contains(&name.len()) || !name.chars().all(is_plain) {
            return Err(format!(
                "a name has 1 to {MOST_NAME_BYTES} bytes of letters, digits, spaces and _-.@"
            ));
        }
        let priority = entry.priority;
        let weight = entry.weight.unwrap_or(1.0);
        let highest_priority = entry.highest_priority.unwrap_or(priority);
        if highest_priority > priority {
            return Err("`highest_priority` can't exceed `priority`, since lower goes first".into());
        }
        if !WEIGHTS.contains(&weight) {
            return Err(format!("`weight` must be from {} to {}", WEIGHTS.start(), WEIGHTS.end()));
        }
        let listed = entry
            .keys
            .iter()
            .flat_map(|keys| keys.as_array().map_or(std::slice::from_ref(keys), Vec::as_slice));
        let keys = listed.map(|key| Secret::new(key.as_str()?));
        let keys = keys.chain(more_keys.iter().cloned().map(Some)).collect::<Option<Vec<_>>>();
        let keys = keys.ok_or("`keys` must list keys that a header can carry")?;
        let usual = Class { priority, tenant: TenantId::named(name), weight };
        Ok(Self { name: name.into(), keys, usual, highest_priority })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TWO: &str = "[tenants.chat]\nkeys = ['a']\npriority = -1\nhighest_priority = -5\nweight = 2\n\
        [tenants.batch]\nkeys = 'b'\npriority = 3\n";

    #[test]
    fn a_request_may_lower_its_priority_and_raise_it_only_as_far_as_its_tenant_may() {
        let tenants = Tenant::list(TWO, &[Secret::new("c").unwrap()], false).unwrap();
        let asked = [None, Some(-9), Some(-3), Some(7)];
        let given = |tenant: &Arc<Tenant>| asked.map(|asked| tenant.class(asked).priority);
        assert_eq!(
            Vec::from_iter(tenants.iter().map(given)),
            [[-1, -5, -3, 7], [3, 3, 3, 7], [0, 0, 0, 7]]
        );
        assert_eq!((&*tenants[2].name, tenants[0].class(None).weight), ("default", 2.0));
    }

    #[test]
    fn a_faulty_file_is_refused_with_its_cause_and_without_its_keys() {
        for (from, to, cause) in [
            ("'b'", "'a'", "`chat` and `batch` have a key in common"),
            ("'b'", "[]", "`batch`: `keys`"),
            ("'b'", "['swordfish', 7]", "`batch`: `keys`"),
            ("'b'", "swordfish", "line 7"),
            ("= 3", "= 'swordfish'", "line 8"),
            ("weight = 2", "weight = 0", "`weight`"),
            ("weight = 2", "wieght = 2", "wieght"),
            ("= -5", "= 5", "lower goes first"),
            ("batch", "\"a\\nb\"", "a name has"),
            (TWO, "", "[tenants.NAME]"),
            (TWO, "version = 2", "version 1"),
        ] {
            let message = Tenant::list(&TWO.replace(from, to), &[], false).unwrap_err();
            assert!(message.contains(cause) && !message.contains("swordfish"), "{message}");
        }
    }
}
