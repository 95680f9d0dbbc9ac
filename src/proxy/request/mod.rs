//! The one record of a request, from its arrival to its end, and how consumers hear of it.

mod attempt;
mod observers;
mod prefill;
mod record;
mod refusal;
mod trace;

pub(crate) use self::attempt::Attempt;
pub(crate) use self::observers::{Milestone, Observer, Observers, OpenRecord};
pub(crate) use self::prefill::Prefill;
pub(crate) use self::record::{RequestOutcome, RequestRecord, Stage};
pub(crate) use self::refusal::{Refusal, shortened};
pub(crate) use self::trace::Traced;
