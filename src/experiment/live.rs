//! Runs over real sockets: the replayer, through the proxy or an outside router, onto workers.

use std::path::Path;
use std::sync::{Arc, mpsc};

use super::fleet::LOOPBACK;
use super::meter::Meter;
use super::mocks::LoopbackMocks;
use super::{Arm, Experiment, Job, Servers, Testbed, Watch};
use crate::dispatch::DispatchSettings;
use crate::experiment::failure::Failure;
use crate::gpu::{Reading, Sampler};
use crate::load::{Replay, UNREACHABLE};
use crate::proxy::{Launch, Running, Settings, WorkerSpec};
use crate::report::RunSummary;
use crate::routing::{PolicySpec, Role};
use crate::run::{GpuSample, Misses, Record, Run, RunInfo, RunWriter, Timeline, seconds};
use crate::runtime::clock::Clock;
use crate::transport::{Address, bind};

const MEBIBYTE: f64 = (1 << 20) as f64;

pub(super) struct Replayed {
    pub run: Run,
    /// Some request found no server to take it.
    met_an_outage: bool,
}

impl Experiment {
    /// A run that met an outage says nothing of its policy, so it is left to be made again.
    pub(super) async fn replay_all(
        &self,
        jobs: &[Job<'_>],
        servers: &Servers,
        watch: Watch<'_>,
    ) -> Result<Vec<RunSummary>, Failure> {
        let mut summaries = Vec::new();
        for job in jobs.iter().take_while(|_| !watch.stop.is_cancelled()) {
            let (Job { arm, mode, repeat, .. }, folder) = (job, self.folder_of(job));
            tracing::info!("running {} under {mode}, repeat {repeat}", arm.name());
            let Some(Replayed { mut run, met_an_outage }) =
                self.replay(job, servers, &folder, watch).await?
            else {
                break;
            };
            let has_failures = !run.records.iter().all(Record::is_ok);
            let lasting = if has_failures { servers.outage(arm).await } else { None };
            if met_an_outage || lasting.is_some() {
                tracing::warn!("a server was out of reach, so this run counts as partial");
                run.mark_partial(&folder)?;
            }
            summaries.push(RunSummary::of(&run));
            if let Some(outage) = lasting
                && servers.restart.is_none()
            {
                tracing::warn!("no more runs are made, since {outage}");
                break;
            }
        }
        Ok(summaries)
    }

    /// `None` if it was stopped before it began.
    pub(super) async fn replay(
        &self,
        job: &Job<'_>,
        servers: &Servers,
        folder: &Path,
        watch: Watch<'_>,
    ) -> Result<Option<Replayed>, Failure> {
        let speed = self.settings.speed;
        let (clock_speed, schedule_speed) =
            if self.settings.scaled_clock { (speed, 1.0) } else { (1.0, speed) };
        let clock = Clock::start(clock_speed);
        let scenario = self.settings.scenario.as_ref();
        let mut mocks = match self.fleet {
            Testbed::Mock(_) => Some(LoopbackMocks::start(&self.settings, clock).await?),
            _ => None,
        };
        let workers = match &mocks {
            Some(mocks) => mocks.addresses[..self.settings.workers].to_vec(),
            None => servers.workers.clone(),
        };
        let meter = Meter::new(&servers.access, &workers);
        let preparing = async {
            if let Some(restart) = &servers.restart {
                restart.run(&servers.access, &servers.needed_by(job.arm)).await?;
            }
            Ok::<_, Failure>(meter.read_when_idle().await)
        };
        let Some(before) = watch.stop.run_until_cancelled(preparing).await.transpose()? else {
            return Ok(None);
        };

        let mut order = job.worker_order(workers.len());
        let (proxy, address) = match job.arm {
            Arm::Outside { address, .. } => (None, address.clone()),
            Arm::Program(program) => return Err(Failure::Input(program.refusal())),
            Arm::Policy(policy) => {
                let lineup = self.settings.lineup();
                let ordered =
                    order.iter().map(|&worker| (&workers[worker], lineup.role_of(worker)));
                let (proxy, address) = start_proxy(
                    job.dispatch_settings(&self.settings),
                    policy,
                    ordered,
                    servers,
                    clock,
                )
                .await?;
                (Some(proxy), address)
            }
        };
        // The router numbers those that join as the scenario does, whatever the others' order.
        order.extend(self.settings.workers..self.settings.all_workers());
        let mut target = servers.access.target(address);
        // Like the router's longest hold, the token timeout is on the run's clock.
        target.access.token_timeout = target.access.token_timeout.div_f64(clock_speed);
        let replay = Arc::new(Replay {
            workload: self.workload.clone(),
            target,
            format: servers.format,
            tokens: servers.tokens,
            withheld: self.settings.withheld.clone(),
            salt: rand::random(),
            profiles: self.settings.profiles.clone(),
        });
        let template_tokens =
            watch.stop.run_until_cancelled(replay.template_tokens()).await.unwrap_or(0);
        let by_counters = proxy.is_none() && !workers.is_empty();
        // Taken after the request that measures the template, which is no part of the run.
        let counters = if by_counters { Some(meter.read().await) } else { None };

        let mut info = RunInfo { started_idle: before.idle(), ..self.info(job) };
        info.pool_tokens = info.pool_tokens.or(before.pool_tokens());
        let mut writer = RunWriter::create(folder, info)?;
        let schedule = job.schedule(&self.workload, schedule_speed);
        let clock = clock.restarted_in(Replay::LEAD);
        let (sampler, samples) = sample_gpus(servers, clock)?;
        let mut misses = Misses::new(&self.workload, &self.settings.profiles);
        let mut any_placed = false;
        let mut met_an_outage = false;
        let replayed = replay.run(schedule, template_tokens, clock, watch.stop, |mut record| {
            // A router's numbers for the workers are not the user's.
            if by_counters {
                record.worker = None;
                record.prefill_worker = None;
            } else if !workers.is_empty() {
                for worker in [&mut record.worker, &mut record.prefill_worker] {
                    *worker = worker.and_then(|place| order.get(place).copied());
                }
            }
            any_placed |= record.worker.is_some();
            met_an_outage |= record.error.as_ref().is_some_and(|error| error.cause == UNREACHABLE);
            (watch.progress)(1);
            misses.explain(std::slice::from_mut(&mut record));
            writer.add_records(vec![record])?;
            writer.add_gpu_samples(&samples.try_iter().collect::<Vec<_>>())
        });
        let replayed = match (scenario, &mut mocks, &proxy) {
            (Some(scenario), Some(mocks), Some(proxy)) => tokio::select! {
                biased;
                Err(failure) = mocks.act_out(scenario, proxy, clock) => Err(failure),
                replayed = replayed => replayed.map_err(Failure::from),
            },
            _ => replayed.await.map_err(Failure::from),
        };
        let sampled = sampler.is_some();
        drop(sampler);
        if let Some(proxy) = proxy {
            // A scenario's outages are the point of the run.
            met_an_outage |= scenario.is_none() && proxy.has_missed_a_worker();
            proxy.stop().await;
        }
        replayed?;
        if let Some(before) = counters {
            writer.info_mut().worker_totals = Some(meter.read().await.since(&before));
        } else if sampled && !any_placed {
            // The readings give each worker a row, whose traffic is unknown and not zero.
            writer.info_mut().worker_totals = Some(Vec::new());
        }
        let run = writer.finish(&self.workload)?;
        if self.settings.timeline {
            Timeline::of_records(&run.records).save(folder, &run.records)?;
        }
        Ok(Some(Replayed { run, met_an_outage }))
    }
}

async fn start_proxy(
    dispatch: DispatchSettings,
    policy: &PolicySpec,
    workers: impl Iterator<Item = (&Address, Role)>,
    servers: &Servers,
    clock: Clock,
) -> Result<(Running, Address), Failure> {
    let workers = workers
        .flat_map(|(address, role)| {
            WorkerSpec::ranks_of(address, 1).map(move |one| one.in_role(role))
        })
        .collect();
    let mut settings = Settings::for_experiment(
        workers,
        policy.clone(),
        dispatch,
        servers.access.settings.clone(),
    );
    settings.keys.worker = servers.access.key.clone();
    settings.kv_tokens = servers.kv_tokens;
    let (public, socket) = bind(LOOPBACK, 0)?;
    // The other half of the cores are the replayer's.
    let threads = std::thread::available_parallelism().map_or(1, |cores| cores.get().div_ceil(2));
    let running = Running::start(Launch::bare(settings, clock, public, threads)).await;
    Ok((running.map_err(Failure::cannot_start)?, Address::of_socket(socket)))
}

fn sample_gpus(
    servers: &Servers,
    clock: Clock,
) -> Result<(Option<Sampler>, mpsc::Receiver<GpuSample>), Failure> {
    let (sender, samples) = mpsc::channel();
    let note = move |worker, reading: Reading| {
        let _ = sender.send(GpuSample {
            time_s: seconds(clock.now()),
            worker,
            utilization_percent: reading.utilization,
            memory_mib: reading.memory_bytes.map(|bytes| bytes as f64 / MEBIBYTE),
        });
    };
    let sampler = servers.gpus.clone().map(|(gpus, groups)| {
        Sampler::start(gpus, move || groups.iter().cloned().enumerate().collect(), note)
    });
    Ok((sampler.transpose().map_err(Failure::cannot_start)?, samples))
}
