//! `warmlane report`, and the report with which `compare` and `replay` end.

use std::path::{Path, PathBuf};

use clap::Args;
use tokio_util::sync::CancellationToken;

use super::console;
use super::values::count;
use crate::experiment::Results;
use crate::experiment::failure::Failure;
use crate::report::{AccessLog, Figures, agreement, before_and_after};

#[derive(Debug, Args)]
#[command(after_help = "\
Examples:
  warmlane report results/live
  warmlane report results/live results/simulated    also shows the simulator's error
  warmlane report before.jsonl after.jsonl          compares two routers' access logs")]
pub(super) struct Flags {
    /// Folders that compare or replay wrote, or two access logs: before and after
    #[arg(value_name = "PATH", required = true)]
    paths: Vec<PathBuf>,
    /// For access logs: the workers behind each, so that loads are compared for each worker
    #[arg(long, value_name = "BEFORE,AFTER", value_delimiter = ',', value_parser = count::<u32>(1..=1_000_000))]
    workers: Vec<u32>,
}

impl Flags {
    pub fn run(self) -> Result<(), Failure> {
        if self.paths.iter().any(|path| path.exists() && !path.is_dir()) {
            return self.compare_logs();
        }
        if !self.workers.is_empty() {
            return Err(Failure::input("--workers is only for access logs"));
        }
        let mut comparisons = Vec::new();
        for (position, folder) in self.paths.iter().enumerate() {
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

    fn compare_logs(&self) -> Result<(), Failure> {
        let [before, after] = &self.paths[..] else {
            return Err(Failure::input(
                "give folders that compare or replay wrote, or two access logs: before and after. Join replicas' logs with `cat`",
            ));
        };
        let workers = match self.workers[..] {
            [] => None,
            [before, after] => Some([before, after]),
            _ => return Err(Failure::input("--workers takes two counts, as in --workers 6,2")),
        };
        let logs = [AccessLog::read(before)?, AccessLog::read(after)?];
        console::show(&before_and_after(logs.each_ref(), workers), None)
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
