//! Policies that are programs in any language, asked over JSON lines. They run only in simulation,
//! where time stands still while a program thinks.

mod fault;
mod messages;
mod policy;
mod process;

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use serde::Deserialize;
use toml::{Table, Value};

use self::fault::Fault;
use self::policy::ProgramPolicy;
use crate::formats::version;
use crate::policies::formula::{SIGNALS, Signal};
use crate::routing::Policy;

const FORMAT_VERSION: i64 = 1;

/// A policy file whose rule is `program`, less its version, rule and description.
#[derive(Debug, Clone, Deserialize)]
struct Written {
    command: Vec<String>,
    signals: Option<Vec<String>>,
    timeout_secs: Option<f64>,
    #[serde(flatten)]
    parameters: Table,
}

/// A checked recipe. Nothing is started until a policy is built from it.
#[derive(Debug, Clone)]
pub(crate) struct Program {
    name: String,
    definition: Table,
    /// The policy file's, in which the program runs.
    folder: PathBuf,
    command: Vec<String>,
    signals: Vec<(&'static str, Signal)>,
    timeout: Duration,
    parameters: Table,
    /// The first fault of any of its processes. A policy has no other way to fail.
    fault: Arc<OnceLock<String>>,
}

impl Program {
    pub const RULE: &str = "program";
    const TIMEOUT_SECS: f64 = 30.0;

    pub fn new(name: &str, definition: Table, folder: &Path) -> Result<Self, String> {
        let mut keys = definition.clone();
        if let Some(found) = keys.remove("version") {
            version::check(&found, Value::Integer(FORMAT_VERSION))?;
        }
        keys.retain(|key, _| !matches!(key, "rule" | "description"));
        let written = keys.try_into().map_err(|error: toml::de::Error| {
            format!("rule {}: {}", Self::RULE, error.to_string().trim().replace('\n', " "))
        });
        let Written { command, signals, timeout_secs, parameters } = written?;
        if command.is_empty() {
            return Err(r#"`command` is empty: give one such as ["python3", "mine.py"]"#.to_owned());
        }
        let timeout_secs = timeout_secs.unwrap_or(Self::TIMEOUT_SECS);
        if !(0.001..=1e6).contains(&timeout_secs) {
            return Err("`timeout_secs` must be from 0.001 to 1000000".to_owned());
        }
        let signal = |name: String| {
            SIGNALS.into_iter().find(|(known, _)| *known == name).ok_or_else(|| {
                let known = SIGNALS.map(|(name, _)| name).join(", ");
                format!("unknown signal `{name}`; the signals are {known}")
            })
        };
        Ok(Self {
            name: name.to_owned(),
            definition,
            folder: folder.to_owned(),
            command,
            signals: match signals {
                Some(names) => names.into_iter().map(signal).collect::<Result<_, _>>()?,
                None => SIGNALS.to_vec(),
            },
            timeout: Duration::from_secs_f64(timeout_secs),
            parameters,
            fault: Arc::default(),
        })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn definition(&self) -> &Table {
        &self.definition
    }

    /// The same with another value for a parameter. Only the file says which the program has.
    pub fn with_parameter(&self, key: &str, value: f64) -> Result<Self, String> {
        let value = match self.parameters.get(key) {
            Some(Value::Integer(_)) if value.fract() == 0.0 => Value::Integer(value as i64),
            Some(_) => Value::Float(value),
            None => return Err(format!("the file of {} has no parameter `{key}`", self.name)),
        };
        let mut definition = self.definition.clone();
        definition.insert(key.to_owned(), value);
        Self::new(&self.name, definition, &self.folder)
    }

    /// Starts a process. Whatever the policy decides once there is a [`fault`](Self::fault) is void.
    pub fn build(&self, seed: u64) -> Box<dyn Policy> {
        Box::new(ProgramPolicy::start(self.clone(), seed))
    }

    /// Why it can't route real requests.
    pub fn refusal(&self) -> String {
        format!(
            "the policy {} is a program, which runs only in simulation, since every request would \
             wait for it: to serve it, write it in Rust, as docs/own-policy.md shows",
            self.name
        )
    }

    pub fn fault(&self) -> Option<&str> {
        self.fault.get().map(String::as_str)
    }

    fn blame(&self, fault: &Fault) {
        let command = self.command.join(" ");
        self.fault.get_or_init(|| format!("the policy {}: `{command}` {fault}", self.name));
    }
}
