//! A plan in words and as JSON.

use indexmap::IndexMap;
use serde_json::{Value, json};

use super::answer::{Plan, Range, SizedFleet, counted};
use super::candidates::{Candidate, Rejected};
use super::commands;
use super::floor::Floor;
use crate::calibrate::Gpu;
use crate::report::{Findings, Standing};
use crate::run::{FORMAT_VERSION, MOST_STALLED_SHARE};
use crate::trace::Cut;

impl Plan<'_> {
    pub fn findings(&self) -> Findings {
        let Some(best) = self.fleets.first() else { return self.why_not() };
        let Candidate { kv, timing, name, .. } = best.candidate;
        let mut verdict = vec![format!(
            "That is the smallest fleet found to give {}, in simulation, while it keeps up and sessions \
             spend under {:.0}% of their time waiting past the limit.",
            self.question(),
            100.0 * MOST_STALLED_SHARE
        )];
        if let Some(standing) = &self.standing {
            verdict.push(format!("On it, {}.", self.outcome(standing)));
            verdict
                .extend(standing.price.iter().map(|price| format!("The price is that {price}.")));
        }
        verdict.extend(self.loss_of_a_worker(best));
        verdict.extend(best.candidate.long_prefill_token_threshold.map(|limit| {
            format!("The workers need vLLM's --long-prefill-token-threshold {limit}.")
        }));
        verdict.push(self.worth_of_a_split(best));
        verdict.extend(self.range.map(certainty));
        if let Some(name) = name
            && !timing.description.is_empty()
        {
            verdict
                .push(format!("The profile {name}: {}.", timing.description.trim_end_matches('.')));
        }
        verdict.extend(self.reasons());

        let mut warnings = self.warnings(Some(best.candidate));
        for compared in self.standing.iter().flat_map(|standing| &standing.warnings) {
            if !warnings.iter().any(|own| own.starts_with(compared)) {
                warnings.push(compared.clone());
            }
        }
        if kv.fp8_kv {
            warnings.push(
                "FP8 KV can change a model's answers: test it, or plan with --kv-cache-dtype bfloat16"
                    .to_owned(),
            );
        }
        if let Some(floor) = self.floor(best.candidate)
            && floor.leaves_little_margin(self.objective.slo)
        {
            warnings.push(format!(
                "only {} would meet the SLO even alone on an idle worker, so a slightly looser limit may need far \
                 fewer GPUs",
                percent(floor.pass_rate)
            ));
        }
        let worker = commands::vllm(best, self.base.workload.trace.longest_request());
        Findings {
            verdict,
            tables: self.worth_of_choices(best).into_iter().chain([self.every_fleet()]).collect(),
            commands: worker
                .into_iter()
                .chain(commands::router(&self.base.settings.command[0], best))
                .collect(),
            warnings,
            ..Findings::titled(answer(best))
        }
    }

    fn outcome(&self, standing: &Standing) -> String {
        let (whose, of_all) = if self.objective.tenants.is_empty() {
            ("", "")
        } else {
            ("for the tenant that fared worst, ", "Over all tenants, ")
        };
        let mut text = format!(
            "{whose}{} met the SLO and sessions were stalled for {:.1}% of their time",
            percent(standing.pass_rate.unwrap_or(0.0)),
            100.0 * standing.stalled_share.unwrap_or(0.0)
        );
        if let Some((p99, longest)) = standing.ttft_p99_ms.zip(standing.ttft_max_ms) {
            text += &format!(
                ". {of_all}TTFT p99 was {:.1} s, and the longest {:.1} s",
                p99 / 1000.0,
                longest / 1000.0
            );
        }
        if !standing.keeps_up {
            text += ". It fell behind its arrivals";
        }
        text
    }

    fn worth_of_a_split(&self, best: &SizedFleet<'_>) -> String {
        let link = best.candidate.timing.link_in_words();
        let whole = self.fleets.iter().find(|fleet| fleet.prefill_workers == 0);
        let saved = whole.map_or(0, |whole| whole.gpus - best.gpus);
        let tried = Vec::from_iter(self.splits_tried.iter().map(usize::to_string)).join(" or ");
        if saved > 0 {
            format!("Splitting prefill from decode saves {}. {link}", counted(saved, "GPU"))
        } else if tried.is_empty() {
            "Splitting prefill from decode saves no GPUs, since it takes two workers.".to_owned()
        } else {
            format!(
                "Splitting prefill from decode saves no GPUs, with {tried} of the workers for prefill. {link}"
            )
        }
    }

    fn loss_of_a_worker(&self, best: &SizedFleet<'_>) -> Option<String> {
        let outcome = match best.workers - best.prefill_workers {
            1 => "nothing is served".to_owned(),
            _ => self.outcome(self.with_one_lost.as_ref()?),
        };
        let spare = answer(&self.with_a_spare()?);
        let role = if best.prefill_workers > 0 { "decode " } else { "" };
        Some(format!(
            "With one {role}worker lost, {outcome}. To hold the SLO through that takes {spare}."
        ))
    }

    fn why_not(&self) -> Findings {
        let floors = self.choices.candidates.iter().filter_map(|one| Some((one, self.floor(one)?)));
        let longest = self.base.workload.trace.longest_request();
        let lateness = |floor: &Floor| match self.objective.slo.ttft_ms {
            Some(_) => (-floor.pass_rate, floor.ttft_ms),
            None => (-floor.pass_rate, floor.tpot_ms),
        };
        let quickest = floors
            .filter(|(one, _)| longest <= one.timing.longest_request())
            .reduce(|a, b| if lateness(&b.1) < lateness(&a.1) { b } else { a });
        let warnings = self.warnings(quickest.as_ref().map(|&(candidate, _)| candidate));
        let mut verdict = vec![format!("Nothing that was tried gives {}.", self.question())];
        verdict.extend(quickest.map(|(candidate, Floor { tenant, pass_rate, ttft_ms, tpot_ms })| {
            let whose = tenant.map(|name| format!(" from the tenant {name}")).unwrap_or_default();
            format!(
                "On the quickest worker ({candidate}), {}{whose} would meet the SLO if each ran alone with every possible \
                 hit. The SLO's share would then be within a TTFT of {ttft_ms} ms, or a TPOT of {tpot_ms} ms, so a \
                 fleet needs limits somewhat above those.",
                percent(pass_rate)
            )
        }));
        verdict.extend(self.reasons());
        Findings { verdict, warnings, ..Findings::titled("No fleet meets the SLO".to_owned()) }
    }

    fn question(&self) -> String {
        let trace = &self.base.workload.info;
        let load = trace.concurrent_sessions.map(|count| format!(" with {count} sessions at once"));
        format!("{} on {}{}", self.objective, trace.name, load.unwrap_or_default())
    }

    fn floor(&self, candidate: &Candidate) -> Option<Floor> {
        Floor::of(self.base, &candidate.timing, self.objective)
    }

    /// Of the trace, of all the choices, and of the worker that the plan speaks of.
    fn warnings(&self, candidate: Option<&Candidate>) -> Vec<String> {
        let trace = &self.base.workload.info;
        let mut warnings = Vec::from_iter(trace.cut.and_then(Cut::warning));
        warnings.extend(self.choices.warnings.iter().cloned());
        if let Some(Candidate { timing, assumptions, .. }) = candidate {
            warnings.extend(assumptions.iter().cloned());
            warnings.extend(timing.speculation_caveat());
            let caveat =
                timing.estimate_caveat().or(timing.extrapolation_caveat(trace.longest_prompt));
            warnings.extend(caveat.map(|caveat| {
                format!("{caveat}. Measure one worker with `warmlane calibrate --url`, and plan again with --profile")
            }));
        }
        warnings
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

    pub fn json(&self, findings: &Findings) -> Value {
        json!({
            "version": FORMAT_VERSION,
            "source": "simulated",
            "answer": findings.headline,
            "slo": self.objective.slo,
            "tenant_slos": self.objective.tenants,
            "pass_rate": self.standing.as_ref().and_then(|standing| standing.pass_rate),
            "outcome": self.standing,
            "with_one_lost": self.with_one_lost,
            "with_a_spare": self.with_a_spare(),
            "options": self.fleets,
            "ruled_out": self.rejected,
            "range": self.range,
            "commands": findings.commands,
            "warnings": findings.warnings,
            "trace": self.base.workload.info,
        })
    }
}

fn answer(fleet: &SizedFleet<'_>) -> String {
    let SizedFleet { gpus, workers, policy, candidate, .. } = *fleet;
    let gpu = candidate.deployment.map_or(Gpu::OTHER, |deployment| deployment.gpu);
    let each = candidate.name.clone().unwrap_or(candidate.gpus_per_worker.to_string());
    let gpus = counted(gpus, &gpu.name.to_uppercase());
    let workers = counted(workers, "worker");
    format!("{gpus}: {workers} of {each}{}{}, {policy}", candidate.options(), fleet.roles())
}

/// Rounded down, so that a share which misses the target never reads as if it met it.
fn percent(share: f64) -> String {
    format!("{:.1}% of requests", (1000.0 * share).floor() / 10.0)
}

fn certainty(Range { error_percent, gpus_if_faster, gpus_if_slower }: Range) -> String {
    let [faster, slower] = [Some(gpus_if_faster), gpus_if_slower].map(|gpus| {
        gpus.map_or("no fleet of them would do".to_owned(), |gpus| {
            format!("it would need {}", counted(gpus, "GPU"))
        })
    });
    format!(
        "If real workers are {error_percent:.0}% faster, {faster}. If they are that much slower, {slower}."
    )
}
