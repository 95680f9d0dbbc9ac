//! `--sweep`, and what one of its points changes.

use std::str::FromStr;

use crate::cli::values::{self, MAX_REPLICAS, MAX_WORKERS, factor, within};
use crate::engine::Profile;
use crate::experiment::failure::Failure;
use crate::experiment::{Arm, Experiment, Testbed};
use crate::run::{Axis, SweepPoint};
use crate::trace::MAX_REQUESTS;

const MAX_POINTS: usize = 100;

/// Its points, in ascending order or, for profiles, as they were given.
#[derive(Debug, Clone)]
pub(super) struct SweepFlag {
    pub points: Vec<SweepPoint>,
    /// One for each point, if those are what is swept.
    pub profiles: Vec<Profile>,
}

impl FromStr for SweepFlag {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, values) = text
            .split_once('=')
            .ok_or("expected NAME=A,B, such as load=1,2 or kv_tokens=200000,400000")?;
        let axis = Axis::from(name.trim().to_owned());
        if values.split(',').count() > MAX_POINTS {
            return Err(format!("a sweep has at most {MAX_POINTS} values"));
        }
        let point = |value, label| SweepPoint { axis: axis.clone(), value, label, points: None };
        if axis == Axis::Profile {
            let named = values.split(',').map(values::named_profile);
            let named = values::with_short_names(named.collect::<Result<_, _>>()?);
            let (names, profiles): (Vec<_>, _) = named.into_iter().unzip();
            let points =
                (1..).zip(names).map(|(number, name)| point(f64::from(number), Some(name)));
            return Ok(Self { points: points.collect(), profiles });
        }
        let whole = |text: &str, most: u64| match within(1.0..=most as f64)(text)? {
            value if value.fract() == 0.0 => Ok(value),
            _ => Err(format!("expected whole numbers of {axis}")),
        };
        let value = |text: &str| match axis {
            Axis::Load => factor(text),
            Axis::Workers => whole(text, MAX_WORKERS),
            Axis::Replicas => whole(text, MAX_REPLICAS),
            Axis::ConcurrentSessions => whole(text, MAX_REQUESTS as u64),
            Axis::Profile | Axis::Parameter(_) => within(0.0..=1e15)(text),
        };
        let mut values = values.split(',').map(value).collect::<Result<Vec<_>, _>>()?;
        values.sort_by(f64::total_cmp);
        values.dedup();
        Ok(Self {
            points: values.into_iter().map(|value| point(value, None)).collect(),
            profiles: Vec::new(),
        })
    }
}

pub(super) fn set_workers(experiment: &mut Experiment, workers: usize) -> Result<(), Failure> {
    if experiment.settings.autoscale.is_some() {
        return Err(Failure::input("--sweep can't change the workers that --autoscale chooses"));
    }
    if experiment.arms.iter().any(|arm| matches!(arm, Arm::Outside { .. })) {
        return Err(Failure::input("--sweep can't change the workers of an outside --router"));
    }
    if let Testbed::Running(servers) = &mut experiment.fleet {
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

/// A bare key is set in every policy that has it. Says whether any had.
pub(super) fn set_parameter(arms: &mut [Arm], name: &str, value: f64) -> Result<bool, String> {
    let (only, key) =
        name.rsplit_once('.').map_or((None, name), |(policy, key)| (Some(policy), key));
    let mut taken = false;
    for arm in arms.iter_mut().filter(|arm| only.is_none_or(|only| arm.name() == only)) {
        match arm.with_parameter(key, value) {
            Ok(changed) => (*arm, taken) = (changed, true),
            Err(cause) if only.is_some() || arm.definition().get(key).is_some() => {
                return Err(cause);
            }
            Err(_) => {}
        }
    }
    Ok(taken)
}

/// Sets a number in every profile, and says whether profiles have one of that name.
pub(super) fn set_in_profiles(
    profiles: &mut [Profile],
    name: &str,
    value: f64,
) -> Result<bool, String> {
    let key = name.strip_prefix("profile.").unwrap_or(name);
    for profile in profiles.iter_mut() {
        let Some(changed) = profile.with_number(key, value) else { return Ok(false) };
        *profile = changed.map_err(|error| error.to_string())?;
    }
    Ok(!profiles.is_empty())
}
