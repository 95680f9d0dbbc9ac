//! Load tests of any OpenAI-compatible server, on the measuring client that replays use.

mod arrivals;
mod dataset;
mod grade;
mod output;
mod prompts;
mod rates;
mod row;
mod schemas;
mod settings;
mod summary;
mod trial;

pub(crate) use arrivals::{ArrivalKind, Arrivals};
pub(crate) use dataset::Dataset;
pub(crate) use prompts::{Content, Prompts};
pub(crate) use rates::{Goal, OperatingPoint};
pub(crate) use schemas::Schemas;
pub(crate) use settings::Bench;

use self::trial::Trial;
use crate::experiment::Watch;
use crate::experiment::failure::Failure;
use crate::report::Findings;

#[derive(Debug)]
pub(crate) struct Outcome {
    pub findings: Findings,
    pub failed_requests: usize,
    /// The rate that matched an operating point, if one was sought.
    pub matched_rate: Option<f64>,
    /// What ended it after some trials, such as a server that died of the load.
    pub cut_short_by: Option<Failure>,
}

impl Bench {
    pub async fn run(&self, goal: &Goal, watch: Watch<'_>) -> Result<Outcome, Failure> {
        let mut trials = Vec::new();
        let outcome = match goal {
            Goal::Measure(rate) => {
                self.trial(*rate, 0, &self.folder, watch).await.map(|trial| trials.extend(trial))
            }
            Goal::Curve { rates, trials: each, .. } => {
                self.curve(rates, *each, &mut trials, watch).await
            }
            Goal::HighestFeasible { start } => self.search(*start, &mut trials, watch).await,
        };
        let rows = || trials.iter().flat_map(|trial: &Trial| &trial.rows);
        if !rows().any(|row| row.error.is_none()) {
            outcome?;
            let first = rows().find_map(|row| row.error.as_ref()).ok_or(Failure::Interrupted)?;
            return Err(Failure::Server(format!(
                "every request failed, the first with {}: {}",
                first.cause, first.message
            )));
        }
        let failed_requests = rows().filter(|row| row.error.is_some()).count();
        let (findings, matched_rate) = match goal {
            Goal::Measure(_) => (self.write_trial(&trials[0], &self.folder, true)?, None),
            _ => self.write_rates(goal, &trials, watch.stop.is_cancelled() || outcome.is_err())?,
        };
        Ok(Outcome { findings, failed_requests, matched_rate, cut_short_by: outcome.err() })
    }
}
