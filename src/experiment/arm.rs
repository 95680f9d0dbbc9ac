//! The things that an experiment compares.

use indexmap::IndexSet;

use crate::experiment::failure::Failure;
use crate::external::Program;
use crate::routing::{Policy, PolicySpec};
use crate::transport::Address;

const MAX_NAME_BYTES: usize = 200;

#[derive(Debug, Clone)]
pub(crate) enum Arm {
    Policy(PolicySpec),
    Program(Program),
    /// A router or a server that is running already.
    Outside {
        name: String,
        address: Address,
    },
}

impl Arm {
    pub fn name(&self) -> &str {
        match self {
            Self::Policy(policy) => policy.name(),
            Self::Program(program) => program.name(),
            Self::Outside { name, .. } => name,
        }
    }

    pub fn definition(&self) -> serde_json::Value {
        match self {
            Self::Policy(policy) => serde_json::json!(policy.definition()),
            Self::Program(program) => serde_json::json!(program.definition()),
            Self::Outside { address, .. } => serde_json::json!({"url": address.to_string()}),
        }
    }

    pub fn with_parameter(&self, key: &str, value: f64) -> Result<Self, String> {
        match self {
            Self::Policy(policy) => {
                policy.with_parameter(key, value).map(Self::Policy).map_err(|e| e.to_string())
            }
            Self::Program(program) => program.with_parameter(key, value).map(Self::Program),
            Self::Outside { name, .. } => {
                Err(format!("the outside router {name} has no parameters"))
            }
        }
    }

    /// A policy that has seen nothing yet. `None` for an outside router.
    pub(super) fn build(&self, seed: u64) -> Option<Box<dyn Policy>> {
        match self {
            Self::Policy(policy) => Some(policy.build()),
            Self::Program(program) => Some(program.build(seed)),
            Self::Outside { .. } => None,
        }
    }

    /// Fails once its program has, after which its simulations mean nothing.
    pub fn check(&self) -> Result<(), Failure> {
        let Self::Program(program) = self else { return Ok(()) };
        program.fault().map_or(Ok(()), |fault| Err(Failure::input(fault)))
    }

    /// Each names a folder of runs.
    pub fn check_names(arms: &[Self]) -> Result<(), String> {
        let mut seen = IndexSet::new();
        for name in arms.iter().map(Arm::name) {
            let is_a_path = matches!(name, "" | "." | "..")
                || name.contains(|c: char| c == '/' || c.is_control());
            if is_a_path || name.len() > MAX_NAME_BYTES {
                return Err(format!("`{name}` can't name an arm, since it can't name a folder"));
            }
            // Some file systems ignore case.
            if !seen.insert(name.to_lowercase()) {
                return Err(format!(
                    "two arms are named `{name}`: rename a file or a --router, or list it once"
                ));
            }
        }
        Ok(())
    }

    pub fn address(&self) -> Option<&Address> {
        match self {
            Self::Policy(_) | Self::Program(_) => None,
            Self::Outside { address, .. } => Some(address),
        }
    }
}
