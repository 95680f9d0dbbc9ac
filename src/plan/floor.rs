//! The best that any fleet of one kind of worker could do: each request alone, with every possible hit.

use std::sync::Arc;

use crate::engine::Profile;
use crate::experiment::Experiment;
use crate::formats::summary::Samples;
use crate::run::{Attainment, Objective, Record, Slo, Window};
use crate::trace::Schedule;

/// An answer is marginal if requests that are too slow even alone use up this share of the misses
/// that the SLO allows.
const MARGINAL_SHARE_OF_MISSES: f64 = 0.8;

/// Of the tenant that fares worst.
#[derive(Debug, Clone)]
pub(super) struct Floor {
    /// `None` for those that have no SLO of their own.
    pub tenant: Option<Arc<str>>,
    /// The share of requests that meet the SLO.
    pub pass_rate: f64,
    /// The limits that the SLO's share of requests would meet, each taken alone.
    pub ttft_ms: f64,
    pub tpot_ms: f64,
}

impl Floor {
    /// Of the requests that a run would be judged by, so not those of a warm-up. `None` if that is all.
    pub fn of(base: &Experiment, profile: &Profile, objective: Objective<'_>) -> Option<Self> {
        let Experiment { workload, settings, .. } = base;
        let schedule = Schedule::new(&workload.trace, settings.modes[0], settings.speed, None);
        let mut records = workload.records_alone(schedule, profile);
        let window = Window::judged(&records, &workload.info, settings)?;
        records.retain(|record| window.contains(record.due_s));
        let attainment = Attainment::of(objective, &records, Some(window), settings.speed);
        let (tenant, pass_rate) = attainment.worst_group()?;
        records.retain(|record| objective.group_of(record) == tenant);
        let needed = |latency: fn(&Record) -> Option<f64>| {
            let sorted = Samples::from_iter(records.iter().filter_map(latency));
            let rank = (objective.slo.target * sorted.values().len() as f64).ceil() as usize;
            sorted.values().get(rank.saturating_sub(1)).map_or(0.0, |ms| ms.ceil())
        };
        Some(Self {
            tenant: tenant.cloned(),
            pass_rate,
            ttft_ms: needed(Record::ttft_ms),
            tpot_ms: needed(Record::tpot_ms),
        })
    }

    pub fn leaves_little_margin(&self, slo: Slo) -> bool {
        1.0 - self.pass_rate > MARGINAL_SHARE_OF_MISSES * (1.0 - slo.target)
    }
}
