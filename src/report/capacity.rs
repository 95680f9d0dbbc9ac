//! The most load and the fewest workers at which each policy meets an SLO.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::table::{Cell, Table};
use crate::run::{FORMAT_VERSION, FileError, Objective, Slo, read_json, write_json};
use crate::trace::DispatchMode;

const FILE: &str = "capacity.json";

/// The contents of `capacity.json`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Capacity {
    version: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    estimate_error: Option<f64>,
    pub slo: Slo,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    tenant_slos: BTreeMap<String, Slo>,
    pub rows: Vec<CapacityRow>,
}

/// A figure is `None` if nothing that was tried met the SLO.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct CapacityRow {
    #[serde(rename = "dispatch_mode")]
    pub mode: DispatchMode,
    pub policy: String,
    pub highest_load: Option<Bound>,
    pub fewest_workers: Option<Bound>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Bound {
    pub value: f64,
    /// Nothing harder was tried, so the true limit may lie beyond.
    pub end_of_range: bool,
}

impl Bound {
    pub(super) fn cell(bound: Option<Self>, beyond: &str) -> Cell {
        match bound {
            None => Cell::text("not met"),
            Some(Self { value, end_of_range: true }) => Cell::text(format!("{value} or {beyond}")),
            Some(Self { value, .. }) => Cell::text(value),
        }
    }
}

impl Capacity {
    pub fn new(
        objective: Objective<'_>,
        estimate_error: Option<f64>,
        rows: Vec<CapacityRow>,
    ) -> Self {
        let tenant_slos = objective.tenants.clone();
        Self { version: FORMAT_VERSION, estimate_error, slo: objective.slo, tenant_slos, rows }
    }

    pub fn save(&self, folder: &Path) -> Result<(), FileError> {
        write_json(&folder.join(FILE), self)
    }

    pub(super) fn load(folder: &Path) -> Result<Option<Self>, FileError> {
        let path = folder.join(FILE);
        path.exists().then(|| read_json(&path)).transpose()
    }

    pub(super) fn table(&self) -> Table {
        let objective = Objective { slo: self.slo, tenants: &self.tenant_slos };
        let title = format!("Capacity (simulated), with {objective}");
        let mut table =
            Table::new(title, ["Policy", "Mode", "Highest load (× this trace)", "Fewest workers"]);
        for row in &self.rows {
            let bounds =
                [Bound::cell(row.highest_load, "more"), Bound::cell(row.fewest_workers, "fewer")];
            table.push(&row.policy, [Cell::text(row.mode)].into_iter().chain(bounds));
        }
        table
    }
}
