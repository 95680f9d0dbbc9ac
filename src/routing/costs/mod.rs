//! What prefill and decode cost, learned from the replies that pass.
//!
//! Every timing seen is a sum of seven non-negative rates, each times a known amount of work. The
//! workers of a pool share those rates, so twins are never told apart by noise. Each worker then has
//! a slowdown for prefill and one for decode, which count only as far as its replies bear them out.

mod filter;
mod model;
mod slowdown;

pub(super) use self::filter::CostFilter;
pub use self::model::CostModel;
pub(super) use self::model::{ByPhase, Timing, Work};
pub(super) use self::slowdown::Slowdown;
