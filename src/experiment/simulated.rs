//! Runs in virtual time, on all cores.

use std::time::Duration;

use rayon::prelude::*;

use super::{Experiment, Job, Watch};
use crate::failure::Failure;
use crate::report::RunSummary;
use crate::run::{RunWriter, Workload};
use crate::sim::{Routers, Simulation};

impl Experiment {
    /// `None` for an arm that can't be simulated.
    pub(super) fn simulation<'a>(
        &'a self,
        job: &Job<'_>,
        workload: &'a Workload,
        workers: usize,
    ) -> Option<Simulation<'a>> {
        job.arm.check().ok()?;
        let schedule = job.schedule(workload, self.settings.speed);
        let (profiles, order) = (&self.settings.profiles, job.worker_order(workers));
        let routers = Routers::with(
            |seed| job.arm.build(seed),
            job.dispatch_settings(&self.settings),
            self.settings.replication,
        )?;
        let timeout = self.settings.token_timeout_secs.map(Duration::from_secs_f64);
        let simulation = Simulation::new(workload, schedule, routers, profiles, &order)
            .withholding(&self.settings.withheld)
            .with_tenant_weights(&self.settings.tenant_weights)
            .with_scenario(self.settings.scenario.as_ref())
            .with_token_timeout(timeout.unwrap_or(Duration::MAX));
        Some(simulation)
    }

    pub(super) fn simulate_all(
        &self,
        jobs: &[Job<'_>],
        watch: Watch<'_>,
    ) -> Result<Vec<RunSummary>, Failure> {
        let run = |job: &Job<'_>| {
            let mut writer = RunWriter::create(&self.folder_of(job), self.info(job))?;
            let records = self
                .simulation(job, &self.workload, self.settings.workers)
                .map(|simulation| simulation.run_while(watch.stop, |_| job.arm.check().is_ok()))
                .unwrap_or_default();
            job.arm.check()?;
            (watch.progress)(records.len());
            writer.add_records(records)?;
            Ok(RunSummary::of(&writer.finish(&self.workload)?))
        };
        // Taken in order, so that an interruption leaves whole repeats.
        jobs.iter().take_while(|_| !watch.stop.is_cancelled()).par_bridge().map(run).collect()
    }
}
