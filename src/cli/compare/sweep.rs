//! `--sweep`, and what one of its points changes.

use std::str::FromStr;

use super::flags::MAX_REPLICAS;
use crate::cli::values::{MAX_WORKERS, factor, within};
use crate::experiment::{Arm, Experiment, Fleet};
use crate::failure::Failure;
use crate::run::{Axis, SweepPoint};
use crate::trace::MAX_REQUESTS;

const MAX_POINTS: usize = 100;

/// Its points, in ascending order.
#[derive(Debug, Clone)]
pub(super) struct SweepFlag(pub Vec<SweepPoint>);

impl FromStr for SweepFlag {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, values) = text.split_once('=').ok_or("expected load=1,2 or workers=4,8 or a policy's parameter, as in unified_ab.overload_factor=1,2")?;
        let axis = Axis::from(name.trim().to_owned());
        let whole = |text: &str, most: u64| match within(1.0..=most as f64)(text)? {
            value if value.fract() == 0.0 => Ok(value),
            _ => Err(format!("expected whole numbers of {axis}")),
        };
        let value = |text: &str| match axis {
            Axis::Load => factor(text),
            Axis::Workers => whole(text, MAX_WORKERS),
            Axis::Replicas => whole(text, MAX_REPLICAS),
            Axis::ConcurrentSessions => whole(text, MAX_REQUESTS as u64),
            Axis::Parameter(_) => within(0.0..=1e15)(text),
        };
        let mut values = values.split(',').map(value).collect::<Result<Vec<_>, _>>()?;
        values.sort_by(f64::total_cmp);
        values.dedup();
        if values.len() > MAX_POINTS {
            return Err(format!("a sweep has at most {MAX_POINTS} values"));
        }
        Ok(Self(values.into_iter().map(|value| SweepPoint { axis: axis.clone(), value }).collect()))
    }
}

/// Moves an experiment to a point. A load or a concurrency is in its workload already.
pub(super) fn move_to(experiment: &mut Experiment, point: &SweepPoint) -> Result<(), Failure> {
    experiment.settings.sweep = Some(point.clone());
    match &point.axis {
        Axis::Load | Axis::ConcurrentSessions => Ok(()),
        Axis::Workers => set_workers(experiment, point.value as usize),
        Axis::Replicas => {
            experiment.settings.replication.replicas = point.value as u32;
            Ok(())
        }
        Axis::Parameter(name) => set_parameter(&mut experiment.arms, name, point.value),
    }
}

fn set_workers(experiment: &mut Experiment, workers: usize) -> Result<(), Failure> {
    if experiment.arms.iter().any(|arm| matches!(arm, Arm::Outside { .. })) {
        return Err(Failure::input("--sweep can't change the workers of an outside --router"));
    }
    if let Fleet::Running(servers) = &mut experiment.fleet {
        if workers > servers.workers.len() {
            return Err(Failure::Input(format!(
                "--sweep asks for {workers} workers, but --worker-urls has {}",
                servers.workers.len()
            )));
        }
        servers.workers.truncate(workers);
        servers.gpus.iter_mut().for_each(|(_, groups)| groups.truncate(workers));
        experiment.settings.worker_urls.truncate(workers);
    }
    experiment.settings.workers = workers;
    Ok(())
}

/// A bare key is set in every policy that has it.
fn set_parameter(arms: &mut [Arm], name: &str, value: f64) -> Result<(), Failure> {
    let (only, key) =
        name.rsplit_once('.').map_or((None, name), |(policy, key)| (Some(policy), key));
    let (mut taken, mut refusal) = (false, "no such policy is compared".to_owned());
    for arm in arms.iter_mut().filter(|arm| only.is_none_or(|only| arm.name() == only)) {
        let Arm::Policy(policy) = arm else { continue };
        match policy.with_parameter(key, value) {
            Ok(changed) => (*policy, taken) = (changed, true),
            Err(error) if only.is_some() => refusal = error.to_string(),
            Err(_) => {
                refusal = "it is not load, concurrent_sessions, workers, replicas or a parameter of any policy compared"
                    .to_owned()
            }
        }
    }
    if taken { Ok(()) } else { Err(Failure::Input(format!("cannot --sweep `{name}`: {refusal}"))) }
}
