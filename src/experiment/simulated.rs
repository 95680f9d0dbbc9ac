//! Runs in virtual time, on all cores.

use std::time::Duration;

use rayon::prelude::*;
use tokio_util::sync::CancellationToken;

use super::{Experiment, Job, Watch};
use crate::experiment::failure::Failure;
use crate::report::RunSummary;
use crate::routing::Policy;
use crate::run::{FleetSizes, Misses, Record, RunWriter, Timeline, Workload};
use crate::sim::{Routers, Simulation};

impl Experiment {
    /// `None` for an arm that can't be simulated. `wrap` may put something around each policy.
    pub(super) fn simulation<'a>(
        &'a self,
        job: &Job<'_>,
        workload: &'a Workload,
        workers: usize,
        wrap: impl Fn(Box<dyn Policy>) -> Box<dyn Policy>,
    ) -> Option<Simulation<'a>> {
        job.arm.check().ok()?;
        let schedule = job.schedule(workload, self.settings.speed);
        let lineup = self.settings.lineup();
        let order = job.worker_order(workers);
        let routers = Routers::with(
            |seed| job.arm.build(seed).map(&wrap),
            job.dispatch_settings(&self.settings),
            self.settings.replication,
        )?;
        let timeout = self.settings.token_timeout_secs.map(Duration::from_secs_f64);
        let simulation = Simulation::new(workload, schedule, routers, lineup, &order)
            .withholding(&self.settings.withheld)
            .with_tenant_weights(&self.settings.tenant_weights)
            .with_scenario(self.settings.scenario.as_ref())
            .with_token_timeout(timeout.unwrap_or(Duration::MAX));
        Some(simulation)
    }

    /// A run's records, in the order that they ended.
    pub(super) fn simulate(
        &self,
        job: &Job<'_>,
        wrap: impl Fn(Box<dyn Policy>) -> Box<dyn Policy>,
        timeline: Option<&mut Timeline>,
        sizes: &mut FleetSizes,
        stop: &CancellationToken,
    ) -> Result<Vec<Record>, Failure> {
        let simulation = self.simulation(job, &self.workload, self.settings.workers, wrap);
        let mut records = simulation.map_or_else(Vec::new, |simulation| {
            simulation
                .with_timeline(timeline)
                .with_autoscale(self.settings.autoscale, sizes)
                .run_while(stop, |_| job.arm.check().is_ok())
        });
        job.arm.check()?;
        Misses::new(&self.workload, &self.settings.profiles).explain(&mut records);
        Ok(records)
    }

    pub(super) fn simulate_all(
        &self,
        jobs: &[Job<'_>],
        watch: Watch<'_>,
    ) -> Result<Vec<RunSummary>, Failure> {
        let run = |job: &Job<'_>| {
            let folder = self.folder_of(job);
            let mut writer = RunWriter::create(&folder, self.info(job))?;
            let mut timeline = self.settings.timeline.then(Timeline::default);
            let sizes = &mut writer.info_mut().fleet_sizes;
            let records =
                self.simulate(job, |policy| policy, timeline.as_mut(), sizes, watch.stop)?;
            (watch.progress)(records.len());
            timeline.map(|timeline| timeline.save(&folder, &records)).transpose()?;
            writer.add_records(records)?;
            Ok(RunSummary::of(&writer.finish(&self.workload)?))
        };
        // Taken in order, so that an interruption leaves whole repeats.
        jobs.iter().take_while(|_| !watch.stop.is_cancelled()).par_bridge().map(run).collect()
    }
}
