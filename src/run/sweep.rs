//! Where in a sweep a run stands.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The setting that a sweep varies.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub(crate) enum Axis {
    Load,
    ConcurrentSessions,
    Workers,
    Replicas,
    Profile,
    /// Another flag, a key of the profile, or a key of a policy file, alone or as `POLICY.KEY`.
    Parameter(String),
}

impl From<String> for Axis {
    fn from(name: String) -> Self {
        match name.as_str() {
            "load" => Self::Load,
            "concurrent_sessions" | "concurrent-sessions" => Self::ConcurrentSessions,
            "workers" => Self::Workers,
            "replicas" => Self::Replicas,
            "profile" => Self::Profile,
            _ => Self::Parameter(name),
        }
    }
}

impl From<Axis> for String {
    fn from(axis: Axis) -> Self {
        axis.to_string()
    }
}

impl fmt::Display for Axis {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Load => "load",
            Self::ConcurrentSessions => "concurrent_sessions",
            Self::Workers => "workers",
            Self::Replicas => "replicas",
            Self::Profile => "profile",
            Self::Parameter(name) => name,
        })
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct SweepPoint {
    pub axis: Axis,
    /// For a profile, its place in the list from 1, and then the label is its name.
    pub value: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub label: Option<String>,
    /// How many the sweep was to have. Runs of 0.1.0 don't say.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub points: Option<usize>,
}

impl fmt::Display for SweepPoint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} {}", self.axis, self.name())
    }
}

impl SweepPoint {
    pub fn name(&self) -> String {
        self.label.clone().unwrap_or(self.value.to_string())
    }

    /// Safe in a path and in a link, whatever a policy is called.
    pub fn folder_name(&self) -> String {
        let axis = self.axis.to_string().replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        format!("{axis}-{}", self.value)
    }
}
