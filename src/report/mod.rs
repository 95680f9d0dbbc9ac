//! Records to summaries, verdicts, tables, figures and a page. It needs nothing but the records.

mod access;
mod agreement;
mod breakdown;
mod capacity;
mod comparison;
mod curves;
mod explanation;
pub(crate) mod figure;
mod findings;
mod groups;
mod losses;
mod metric;
mod outputs;
mod page;
mod panels;
mod recovery;
mod saturation;
mod scenario;
mod schema;
mod sentence;
mod sessions;
mod standing;
mod sweep;
pub(crate) mod table;
mod tables;
#[cfg(test)]
mod tests;
mod throughput;
mod tradeoffs;
mod traffic;
mod verdict;
mod warnings;
mod words;
mod workers;

pub(crate) use access::{AccessLog, before_and_after};
pub(crate) use agreement::agreement;
pub(crate) use capacity::{Bound, Capacity, CapacityRow};
pub(crate) use comparison::{Comparison, RunSummary};
pub(crate) use explanation::{Appraised, Explanation, Offer};
pub(crate) use findings::Findings;
#[cfg(test)]
pub(crate) use groups::per_tenant;
pub(crate) use metric::{check_measurable, metric_key};
pub(crate) use outputs::{Figures, write_comparison, write_page, write_single, write_sweep};
pub(crate) use standing::Standing;
pub(crate) use sweep::Sweep;
pub(crate) use traffic::{trace_figure, trace_findings};
