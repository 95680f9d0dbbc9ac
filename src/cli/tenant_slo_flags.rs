//! The flags for an SLO in which tenants have limits of their own.

use std::collections::{BTreeMap, BTreeSet};

use clap::Args;

use super::server_flags::SloFlags;
use super::values::within;
use crate::experiment::failure::Failure;
use crate::run::Slo;
use crate::trace::Trace;

fn tenant_limit(text: &str) -> Result<(String, f64), String> {
    let (name, limit) = text.rsplit_once('=').ok_or("expected NAME=MS, such as chat=2000")?;
    Ok((name.to_owned(), within(0.0..=1e12)(limit)?))
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Service-level objective")]
pub(super) struct TenantSloFlags {
    #[command(flatten)]
    common: SloFlags,
    /// Tenants' own limits on TTFT. Each such tenant must reach --slo-target by itself
    #[arg(long, value_name = "NAME=MS,..", value_delimiter = ',', value_parser = tenant_limit)]
    tenant_slo_ttft_ms: Vec<(String, f64)>,
    /// The same for TPOT
    #[arg(long, value_name = "NAME=MS,..", value_delimiter = ',', value_parser = tenant_limit)]
    tenant_slo_tpot_ms: Vec<(String, f64)>,
}

impl TenantSloFlags {
    /// That of the other tenants, which may have no limits. `None` if nobody has any.
    pub fn slo(&self) -> Option<Slo> {
        self.common.slo().or(self.names().next().map(|_| self.common.limits()))
    }

    pub fn tenant_slos(&self) -> BTreeMap<String, Slo> {
        let mut slos = BTreeMap::new();
        let common = self.common.limits();
        for (name, limit) in &self.tenant_slo_ttft_ms {
            slos.entry(name.clone()).or_insert(common).ttft_ms = Some(*limit);
        }
        for (name, limit) in &self.tenant_slo_tpot_ms {
            slos.entry(name.clone()).or_insert(common).tpot_ms = Some(*limit);
        }
        slos
    }

    /// A misspelt name would leave a tenant with no limit.
    pub fn check_tenants(&self, trace: &Trace) -> Result<(), Failure> {
        for limits in [&self.tenant_slo_ttft_ms, &self.tenant_slo_tpot_ms] {
            let mut seen = BTreeSet::new();
            if let Some((name, _)) = limits.iter().find(|(name, _)| !seen.insert(name)) {
                return Err(Failure::Input(format!(
                    "the tenant `{name}` is given one limit twice"
                )));
            }
        }
        let is_unknown = |&name: &&str| {
            trace.requests.iter().all(|request| request.tags().tenant.as_deref() != Some(name))
        };
        self.names().find(is_unknown).map_or(Ok(()), |name| {
            Err(Failure::Input(format!("the trace has no tenant `{name}` to give an SLO to")))
        })
    }

    fn names(&self) -> impl Iterator<Item = &str> {
        let limits = self.tenant_slo_ttft_ms.iter().chain(&self.tenant_slo_tpot_ms);
        limits.map(|(name, _)| name.as_str())
    }
}
