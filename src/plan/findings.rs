//! A plan in words, tables, commands and JSON.

use indexmap::IndexMap;
use serde_json::{Value, json};

use super::answer::{Fleet, Range};
use super::candidates::{Candidate, Choices, Rejected};
use crate::calibrate::{Deployment, Gpu};
use crate::experiment::Experiment;
use crate::report::Findings;
use crate::report::table::{Cell, Table};
use crate::run::{FORMAT_VERSION, Slo};
use crate::trace::Cut;

pub(super) struct Plan<'a> {
    pub slo: Slo,
    pub base: &'a Experiment,
    pub choices: &'a Choices,
    /// The cheapest first.
    pub fleets: Vec<Fleet<'a>>,
    pub rejected: Vec<Rejected>,
    pub range: Option<Range>,
}

pub(super) fn counted(count: usize, thing: &str) -> String {
    format!("{count} {thing}{}", if count == 1 { "" } else { "s" })
}

impl Plan<'_> {
    pub fn findings(&self) -> Findings {
        let trace = &self.base.workload.info;
        let load = trace
            .concurrent_sessions
            .map(|count| format!(" with {count} sessions at once"))
            .unwrap_or_default();
        let question = format!("{} on {}{load}", self.slo, trace.name);
        let mut warnings = Vec::from_iter(trace.cut.and_then(Cut::warning));
        warnings.extend(self.choices.warnings.iter().cloned());
        let Some(best) = self.fleets.first() else {
            warnings.extend(
                self.choices.candidates.iter().find_map(|one| one.timing.estimate_caveat()),
            );
            let mut verdict =
                vec![format!("In simulation, nothing that was tried gives {question}.")];
            verdict.extend(self.reasons());
            return Findings {
                verdict,
                warnings,
                ..Findings::titled("No fleet meets the SLO".to_owned())
            };
        };
        let Candidate { levers, timing, .. } = best.candidate;
        warnings.extend(levers.fp8_kv.then(|| "FP8 KV can change a model's answers: test it, or plan with --kv-cache-dtype bfloat16".to_owned()));
        warnings.extend(timing.estimate_caveat().map(|caveat| format!("{caveat}. Measure one worker with `warmlane calibrate --url`, and plan again with --profile")));
        let mut verdict =
            vec![format!("That is the smallest fleet found to give {question}, in simulation.")];
        verdict.extend(self.range.map(certainty));
        verdict.extend(self.reasons());
        Findings {
            verdict,
            tables: Vec::from_iter(self.levers(best).into_iter().chain([self.options()])),
            commands: self.commands(best),
            warnings,
            ..Findings::titled(self.answer(best))
        }
    }

    fn answer(&self, Fleet { gpus, workers, policy, candidate }: &Fleet<'_>) -> String {
        let gpu = self
            .choices
            .deployment
            .map_or(Gpu::OTHER, |deployment| deployment.gpu)
            .name
            .to_uppercase();
        let each = candidate.name.clone().unwrap_or(candidate.gpus_per_worker.to_string());
        format!(
            "{}: {} of {each}{}, {policy}",
            counted(*gpus, &gpu),
            counted(*workers, "worker"),
            candidate.levers
        )
    }

    /// A sentence for each reason for which workers were ruled out.
    fn reasons(&self) -> impl Iterator<Item = String> {
        let mut by_reason = IndexMap::<&str, Vec<&str>>::new();
        for Rejected { worker, reason } in &self.rejected {
            by_reason.entry(reason).or_default().push(worker);
        }
        by_reason
            .into_iter()
            .map(|(reason, workers)| format!("Ruled out ({}): {reason}.", workers.join("; ")))
    }

    /// What the cheapest fleet costs when each choice is taken away, and the others are made again.
    fn levers(&self, best: &Fleet<'_>) -> Option<Table> {
        let mut table = Table::new("What each choice is worth", ["Instead", "GPUs", "More GPUs"]);
        let mut row = |name: String, is_instead: &dyn Fn(&Fleet<'_>) -> bool| {
            let cells = match self.fleets.iter().find(|fleet| is_instead(fleet)) {
                Some(fleet) => [Cell::count(fleet.gpus), Cell::count(fleet.gpus - best.gpus)],
                None => [Cell::text("SLO not met"), Cell::Unknown],
            };
            table.push(name, cells);
        };
        let (own, all) = (best.candidate, &self.choices.candidates);
        type IsOn = fn(&Candidate) -> bool;
        let switches: [(&str, IsOn); 2] = [
            ("FP8 KV", |one| one.levers.fp8_kv),
            ("CPU offload", |one| one.levers.kv_offloading_gib.is_some()),
        ];
        for (name, is_on) in
            switches.into_iter().filter(|(_, is_on)| all.iter().any(|one| is_on(one) != is_on(own)))
        {
            let word = if is_on(own) { "Without" } else { "With" };
            row(format!("{word} {name}"), &|fleet| is_on(fleet.candidate) != is_on(own));
        }
        if own.levers.count() == 2 && all.iter().any(|one| one.levers.count() == 0) {
            row("Without either".to_owned(), &|fleet| fleet.candidate.levers.count() == 0);
        }
        let sizes = all
            .chunk_by(|a, b| a.gpus_per_worker == b.gpus_per_worker)
            .map(|same| same[0].gpus_per_worker);
        for size in sizes.filter(|&size| size != own.gpus_per_worker) {
            row(format!("{} per worker", counted(size as usize, "GPU")), &|fleet| {
                fleet.candidate.gpus_per_worker == size
            });
        }
        for policy in
            self.base.arms.iter().map(|arm| arm.name()).filter(|&name| name != best.policy)
        {
            row(format!("The policy {policy}"), &|fleet| fleet.policy == policy);
        }
        (!table.rows.is_empty()).then_some(table)
    }

    fn options(&self) -> Table {
        let header = ["Worker", "Policy", "Workers", "GPUs", "KV pool, tokens", "Profile"];
        let mut table = Table::new("Every fleet that was sized", header);
        for &Fleet { gpus, workers, policy, candidate } in &self.fleets {
            let counts = [workers, gpus, candidate.timing.kv_tokens as usize].map(Cell::count);
            table.push(
                candidate,
                [Cell::text(policy)]
                    .into_iter()
                    .chain(counts)
                    .chain([Cell::text(&candidate.profile)]),
            );
        }
        table
    }

    fn commands(&self, best: &Fleet<'_>) -> Vec<String> {
        let policy = shlex::try_quote(best.policy).unwrap_or_default();
        let urls = if best.workers > 1 {
            format!("URL_1 ... URL_{}", best.workers)
        } else {
            "URL".to_owned()
        };
        let router = format!("warmlane serve --policy {policy} --worker-urls {urls}");
        let worker =
            self.choices.deployment.map(|deployment| vllm_command(deployment, best.candidate));
        worker.into_iter().chain([router]).collect()
    }

    pub fn json(&self, findings: &Findings) -> Value {
        json!({
            "version": FORMAT_VERSION,
            "source": "simulated",
            "answer": findings.headline,
            "slo": self.slo,
            "options": self.fleets,
            "ruled_out": self.rejected,
            "range": self.range,
            "commands": findings.commands,
            "warnings": findings.warnings,
            "trace": self.base.workload.info,
        })
    }
}

fn certainty(Range { error_percent, gpus_if_faster, gpus_if_slower }: Range) -> String {
    let [faster, slower] = [gpus_if_faster, gpus_if_slower].map(|gpus| {
        gpus.map_or("no fleet of them would do".to_owned(), |gpus| {
            format!("it would need {}", counted(gpus, "GPU"))
        })
    });
    format!(
        "If real workers are {error_percent:.0}% faster, {faster}. If they are that much slower, {slower}."
    )
}

fn vllm_command(
    deployment: Deployment,
    Candidate { gpus_per_worker, levers, timing, .. }: &Candidate,
) -> String {
    let model = deployment.quantization.map_or("MODEL".to_owned(), |format| {
        format!("MODEL_IN_{format}").to_uppercase().replace("_IN_NONE", "")
    });
    let mut command = format!(
        "vllm serve {model} --tensor-parallel-size {gpus_per_worker} --max-model-len {}",
        timing.max_model_len
    );
    if deployment.memory_utilization != Deployment::MEMORY_UTILIZATION {
        command += &format!(" --gpu-memory-utilization {}", deployment.memory_utilization);
    }
    if levers.fp8_kv {
        command += " --kv-cache-dtype fp8";
    }
    if let Some(gib) = levers.kv_offloading_gib {
        command += &format!(" --kv-offloading-size {gib}");
    }
    command + " --enable-prefix-caching --enable-prompt-tokens-details"
}
