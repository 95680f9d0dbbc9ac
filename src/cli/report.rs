//! `warmlane report`, and the report with which `compare` and `replay` end.

use std::path::{Path, PathBuf};

use clap::Args;
use tokio_util::sync::CancellationToken;

use super::console;
use crate::experiment::Results;
use crate::failure::Failure;
use crate::report::{Figures, agreement};

#[derive(Debug, Args)]
#[command(after_help = "\
Examples:
  warmlane report results/live
  warmlane report results/live results/simulated    also shows the simulator's error")]
pub(super) struct Flags {
    /// Folders that compare or replay wrote
    #[arg(value_name = "DIR", required = true)]
    folders: Vec<PathBuf>,
}

impl Flags {
    pub fn run(self) -> Result<(), Failure> {
        let mut comparisons = Vec::new();
        for (position, folder) in self.folders.iter().enumerate() {
            let (findings, comparison) = Results::load(folder)?.write(folder, Figures::Draw)?;
            console::print(if position > 0 { "\n" } else { "" })?;
            console::show(&findings, Some(&folder.join("index.html")))?;
            comparisons.extend(comparison.map(|comparison| (folder, comparison)));
        }
        let mut matched = false;
        for (folder, measured) in &comparisons {
            if let Some(findings) =
                comparisons.iter().find_map(|(_, simulated)| agreement(measured, simulated))
            {
                let path = folder.join("agreement.md");
                findings.save_markdown(&path)?;
                console::print("\n")?;
                console::show(&findings, Some(&path))?;
                matched = true;
            }
        }
        if comparisons.len() > 1 && !matched {
            tracing::info!(
                "note: a run is set beside a simulation only if they share a trace, its shaping, a mode and a policy"
            );
        }
        Ok(())
    }
}

/// Writes and prints the results, and gives the outcome that they call for.
pub(super) fn conclude(
    results: Results,
    folder: &Path,
    figures: Figures,
    stop: &CancellationToken,
) -> Result<(), Failure> {
    let failed = results.unplanned_failures();
    let (findings, _) = results.write(folder, figures).inspect_err(|_| point_to_records(folder))?;
    let main_file = if figures == Figures::Draw { "index.html" } else { "summary.md" };
    console::show(&findings, Some(&folder.join(main_file)))?;
    Failure::unless_clean(failed, stop.is_cancelled())
}

/// For a command that fails with records on disk and no report of them.
pub(super) fn point_to_records(folder: &Path) {
    tracing::info!("the records so far are kept, for `warmlane report {}`", folder.display());
}
