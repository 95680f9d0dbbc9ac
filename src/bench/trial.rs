//! One run of a load test: a fresh server if asked, a warm-up, and then each request when it is due.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use ring::digest;
use tokio::task::JoinSet;

use super::prompts::RequestSpec;
use super::row::Row;
use super::settings::Bench;
use crate::experiment::Watch;
use crate::experiment::failure::Failure;
use crate::load::Target;
use crate::prefix::hash_pair;
use crate::run::LineWriter;
use crate::runtime::clock::Clock;

#[derive(Debug)]
pub(super) struct Trial {
    /// `None` for a closed loop.
    pub rate: Option<f64>,
    /// In order of index.
    pub rows: Vec<Row>,
    pub prompts_sha256: String,
}

impl Trial {
    pub fn duration(&self) -> f64 {
        self.rows.iter().map(|row| row.end_s).fold(0.0, f64::max)
    }
}

impl Bench {
    /// `number` counts the trials before this one, none of whose made-up prompts it repeats. `None`
    /// if it was stopped before it began.
    pub(super) async fn trial(
        &self,
        rate: Option<f64>,
        number: usize,
        folder: &Path,
        watch: Watch<'_>,
    ) -> Result<Option<Trial>, Failure> {
        let target = Arc::new(self.access.target(self.address.clone()));
        let first_serial = number * (self.warm_ups + self.requests);
        let cache_salt = rand::random();
        let turn = |index: usize, is_warm_up: bool| {
            let serial = (first_serial + index + if is_warm_up { self.requests } else { 0 }) as u64;
            RequestSpec { index, serial, seed: self.seed, cache_salt, is_warm_up }
        };
        let preparing = self.prepare(&target, (0..self.warm_ups).map(|index| turn(index, true)));
        if watch.stop.run_until_cancelled(preparing).await.transpose()?.is_none() {
            return Ok(None);
        }

        let schedule = rate.map(|rate| {
            self.arrivals.schedule(rate, self.requests, hash_pair(self.seed, number as u64))
        });
        let mut prompts_digest = digest::Context::new(&digest::SHA256);
        let mut upcoming = (0..self.requests).map(|index| {
            let (probe, prompt) = self.prompts.probe(turn(index, false));
            prompts_digest.update((prompt + "\n").as_bytes());
            (index, probe)
        });
        let mut file = LineWriter::create(folder.join("requests.jsonl"))?;
        let mut rows = Vec::new();
        let mut in_flight = JoinSet::new();
        // Each body is built as the one before is sent, so ahead of its own time.
        let mut next = upcoming.next();
        let clock = Clock::start(1.0);
        while next.is_some() || !in_flight.is_empty() {
            let has_room = self.arrivals.concurrency.is_none_or(|most| in_flight.len() < most);
            let due = match &next {
                Some((index, _)) if has_room => {
                    Some(schedule.as_ref().map_or_else(|| clock.now(), |times| times[*index]))
                }
                _ => None,
            };
            tokio::select! {
                biased;
                () = watch.stop.cancelled() => break,
                () = clock.sleep_until(due) => {
                    let (Some((index, probe)), target) = (next.take(), target.clone()) else { continue };
                    in_flight.spawn(async move { (index, due, target.measure(probe, clock).await) });
                    next = upcoming.next();
                }
                Some(ended) = in_flight.join_next() => {
                    let (index, due, measured) = ended.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()));
                    let row = Row::new(self, index, due.unwrap_or(Duration::ZERO), measured);
                    file.append(std::slice::from_ref(&row))?;
                    rows.push(row);
                    (watch.progress)(1);
                }
            }
        }
        rows.sort_unstable_by_key(|row| row.index);
        let prompts_sha256 =
            prompts_digest.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        Ok(Some(Trial { rate, rows, prompts_sha256 }))
    }

    async fn prepare(
        &self,
        target: &Target,
        warm_ups: impl Iterator<Item = RequestSpec>,
    ) -> Result<(), Failure> {
        if let Some(restart) = &self.restart {
            restart.run(&self.access, std::slice::from_ref(&self.address)).await?;
        }
        let mut errors = Vec::new();
        for turn in warm_ups {
            let measured = target.measure(self.prompts.probe(turn).0, Clock::start(1.0)).await;
            errors.extend(measured.error.clone().or_else(|| self.prompts.wrong_shape(&measured)));
        }
        let Some(first) = errors.first() else { return Ok(()) };
        let cause = format!("the first with {}: {}", first.cause, first.message);
        if errors.len() == self.warm_ups {
            return Err(Failure::Server(format!("every warm-up request failed, {cause}")));
        }
        tracing::warn!("{} of {} warm-up requests failed, {cause}", errors.len(), self.warm_ups);
        Ok(())
    }
}
