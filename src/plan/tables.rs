//! A plan's tables.

use indexmap::IndexSet;

use super::answer::{Plan, SizedFleet, counted};
use super::candidates::KvOptions;
use crate::report::table::{Cell, Table};

type IsInstead<'a> = Box<dyn Fn(&SizedFleet<'_>) -> bool + 'a>;

impl Plan<'_> {
    /// What the cheapest fleet costs when each choice is taken away, and the others are made again.
    pub(super) fn worth_of_choices(&self, best: &SizedFleet<'_>) -> Option<Table> {
        let header = ["Instead", "GPUs", "More GPUs", "The cheapest such fleet"];
        let mut table = Table::new("What each choice is worth", header);
        for (name, is_instead) in self.alternatives(best) {
            let cells = match self.fleets.iter().find(|fleet| is_instead(fleet)) {
                Some(fleet @ &SizedFleet { gpus, workers, policy, candidate, .. }) => [
                    Cell::count(gpus),
                    Cell::count(gpus - best.gpus),
                    Cell::text(format!("{workers} × {candidate}{}, {policy}", fleet.roles())),
                ],
                None => [Cell::Unknown, Cell::Unknown, Cell::text("none found")],
            };
            table.push(name, cells);
        }
        (!table.rows.is_empty()).then_some(table)
    }

    fn alternatives(&self, best: &SizedFleet<'_>) -> Vec<(String, IsInstead<'_>)> {
        let own = best.candidate;
        let all = &self.choices.candidates;
        let mut rows = Vec::<(String, IsInstead<'_>)>::new();
        type IsOn = fn(KvOptions) -> bool;
        let switches: [(&str, IsOn); 2] =
            [("FP8 KV", |kv| kv.fp8_kv), ("CPU offload", |kv| kv.kv_offloading_gib.is_some())];
        for (name, is_on) in switches {
            let has_it = is_on(own.kv);
            if all.iter().any(|other| is_on(other.kv) != has_it) {
                let name = format!("{} {name}", if has_it { "Without" } else { "With" });
                rows.push((name, Box::new(move |fleet| is_on(fleet.candidate.kv) != has_it)));
            }
        }
        if rows.len() == 2 && own.kv.count() > 0 {
            rows.push(("With neither".to_owned(), Box::new(|f| f.candidate.kv.count() == 0)));
        }
        let has_limit = own.long_prefill_token_threshold.is_some();
        let differs = move |fleet: &SizedFleet<'_>| {
            fleet.candidate.long_prefill_token_threshold.is_some() != has_limit
        };
        if has_limit || !self.choices.with_chunk_limits(own).is_empty() {
            let name = format!("{} a chunk limit", if has_limit { "Without" } else { "With" });
            rows.push((name, Box::new(differs)));
        }
        if best.prefill_workers > 0 {
            rows.push(("Without a split".to_owned(), Box::new(|f| f.prefill_workers == 0)));
        }
        if own.name.is_some() {
            for other in all.iter().filter(|other| other.name != own.name) {
                let name = format!("The profile {other}");
                rows.push((name, Box::new(|fleet| fleet.candidate.profile == other.profile)));
            }
        } else {
            let sizes = IndexSet::<u32>::from_iter(all.iter().map(|one| one.gpus_per_worker));
            for size in sizes.into_iter().filter(|&size| size != own.gpus_per_worker) {
                let name = format!("{} per worker", counted(size as usize, "GPU"));
                rows.push((name, Box::new(move |fleet| fleet.candidate.gpus_per_worker == size)));
            }
        }
        for policy in self.policies.iter().filter(|&policy| policy != best.policy) {
            rows.push((format!("The policy {policy}"), Box::new(move |f| f.policy == policy)));
        }
        rows
    }

    pub(super) fn every_fleet(&self) -> Table {
        let header = ["Worker", "Policy", "Workers", "GPUs", "KV pool, k tokens", "Profile"];
        let mut table = Table::new("Every fleet that was sized", header);
        for fleet @ &SizedFleet { gpus, workers, policy, candidate, .. } in &self.fleets {
            let pool = Cell::number(Some(f64::from(candidate.timing.kv_tokens) / 1000.0));
            let policy = Cell::text(policy);
            let profile = Cell::text(&candidate.profile);
            table.push(
                format!("{candidate}{}", fleet.roles()),
                [policy, Cell::count(workers), Cell::count(gpus), pool, profile],
            );
        }
        table
    }
}
