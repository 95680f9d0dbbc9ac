//! One simulated request: what the policy saw and chose, and where its time went.

use std::time::Duration;

use indexmap::IndexSet;

use super::findings::Findings;
use super::table::{Cell, Table};
use super::words::{listed, time_span};
use crate::run::{Record, RunInfo, Split, seconds};

#[derive(Debug)]
pub(crate) struct Explanation {
    pub info: RunInfo,
    pub record: Record,
    /// The first time that the policy was asked, and the last.
    pub offers: Vec<Offer>,
    pub times_offered: usize,
}

#[derive(Debug)]
pub(crate) struct Offer {
    pub at: Duration,
    /// Its workers only prefill.
    pub is_for_prefill: bool,
    pub held_for: Option<&'static str>,
    pub workers: Vec<Appraised>,
}

/// A worker as the policy saw it.
#[derive(Debug)]
pub(crate) struct Appraised {
    pub worker: usize,
    pub is_chosen: bool,
    /// With its tie-breaks.
    pub score: Vec<f64>,
    pub terms: Vec<(&'static str, f64)>,
    pub has_room: Option<bool>,
    pub hit: u32,
    pub is_home: bool,
    pub requests: u32,
    pub pending_prefill: u64,
}

/// Scores have any scale, and may differ only in their fourth digit.
fn score_cell(value: Option<f64>) -> Cell {
    let whole_digits = |value: f64| value.abs().max(1.0).log10() as usize + 1;
    let decimals = value
        .filter(|value| value.fract() != 0.0)
        .map(|value| 5_usize.saturating_sub(whole_digits(value)));
    Cell::fixed(value, decimals.unwrap_or(0))
}

impl Offer {
    fn table(&self) -> Table {
        let send = if self.is_for_prefill { "have its prompt computed" } else { "send it" };
        let choice =
            self.held_for.map_or(send.to_owned(), |reason| format!("hold it for {reason}"));
        let title = format!("At {:.3} s the policy chose to {choice}", seconds(self.at));
        let mut table =
            Table::new(title, ["Worker", "Expected hit", "Requests", "Pending prefill"]);
        for one in &self.workers {
            let marks = [(one.is_home, " (home)"), (one.is_chosen, " (chosen)")];
            let marks = String::from_iter(marks.map(|(holds, mark)| if holds { mark } else { "" }));
            let counts = [one.hit as usize, one.requests as usize, one.pending_prefill as usize];
            table.push(format!("{}{marks}", one.worker), counts.map(Cell::count));
        }
        let workers = || self.workers.iter();
        for place in 0..workers().map(|one| one.score.len()).max().unwrap_or(0) {
            let name = if place == 0 { "Score" } else { "Tie-break" };
            table.add_column(name, workers().map(|one| score_cell(one.score.get(place).copied())));
        }
        for name in
            IndexSet::<&str>::from_iter(workers().flat_map(|one| &one.terms).map(|term| term.0))
        {
            let term =
                |one: &Appraised| one.terms.iter().find(|term| term.0 == name).map(|term| term.1);
            table.add_column(name, workers().map(term).map(score_cell));
        }
        if workers().any(|one| one.has_room.is_some()) {
            let word = |has_room| Cell::text(if has_room { "yes" } else { "no" });
            table.add_column(
                "Has room",
                workers().map(|one| one.has_room.map_or(Cell::Unknown, word)),
            );
        }
        table
    }
}

impl Explanation {
    pub fn findings(&self) -> Findings {
        let Self { info, record, .. } = self;
        let point = info.settings.sweep.as_ref().map(|point| format!(", at {point}"));
        let headline = format!(
            "{}: request {} (session {}, turn {}, {} prompt tokens) under {}, {}, repeat {}{}",
            info.source,
            record.index,
            record.session,
            record.turn,
            record.input_length,
            info.policy,
            info.mode,
            info.repeat,
            point.unwrap_or_default()
        );
        let sentences = [self.placement(), self.hit(), self.latency()];
        Findings {
            tables: self.offers.iter().map(Offer::table).collect(),
            verdict: sentences.into_iter().flatten().collect(),
            ..Findings::titled(headline)
        }
    }

    fn placement(&self) -> Option<String> {
        let Record { worker, decision, attempts, error, .. } = &self.record;
        let mut clauses = vec![match worker.zip(decision.as_ref()) {
            Some((worker, decision)) => format!("went to worker {worker} ({decision})"),
            None => "was never sent".to_owned(),
        }];
        let prefill_worker = self.record.prefill_worker;
        clauses.extend(prefill_worker.map(|worker| format!("pulled its KV from worker {worker}")));
        clauses.extend(
            (self.times_offered > 1)
                .then(|| format!("was put to the policy {} times", self.times_offered)),
        );
        clauses.extend((*attempts > 1).then(|| format!("had {attempts} attempts")));
        clauses.extend(
            self.record
                .preemptions
                .filter(|&times| times > 0)
                .map(|times| format!("had {times} preemptions")),
        );
        clauses.extend(error.as_ref().map(|error| format!("failed: {}", error.message)));
        Some(format!("It {}.", listed(&clauses)))
    }

    fn hit(&self) -> Option<String> {
        let Record { cached_tokens, best_cached_tokens, miss_cause, recomputed_tokens, .. } =
            self.record;
        let miss = miss_cause.zip(recomputed_tokens).map(|(cause, tokens)| {
            format!(", and computed {tokens} for the cause `{}`", <&str>::from(cause))
        });
        Some(format!(
            "It found {} tokens cached of a possible {}{}.",
            cached_tokens?,
            // The best is in the trace's order, which a run may depart from.
            best_cached_tokens.max(cached_tokens?),
            miss.unwrap_or_default()
        ))
    }

    fn latency(&self) -> Option<String> {
        let split = self.record.split_ms.filter(|_| self.record.e2e_ms() > 0.0)?;
        let parts = Split::NAMES.into_iter().zip(split.parts());
        let parts = parts
            .filter(|&(_, ms)| ms > 0.0)
            .map(|(name, ms)| format!("{} in {name}", time_span(ms)));
        Some(format!(
            "It took {}, against {} at best: {}.",
            time_span(self.record.e2e_ms()),
            time_span(self.record.floor_e2e_ms?),
            listed(&Vec::from_iter(parts))
        ))
    }
}
