//! The series of each named tenant.

use std::sync::Arc;

use dashmap::DashMap;
use metrics::{Counter, Histogram, Label};
use strum::VariantArray;

use crate::proxy::request::{Milestone, Observer, RequestOutcome, RequestRecord};
use crate::proxy::series::{Family, Series};
use crate::proxy::settings::Tenant;

const REQUESTS: Family = ("warmlane_tenant_requests_total", "A tenant's requests that have ended.");
const PROMPT_TOKENS: Family = (
    "warmlane_tenant_prompt_tokens_total",
    "Prompt tokens of a tenant's successful requests, from usage or else estimated.",
);
const OUTPUT_TOKENS: Family =
    ("warmlane_tenant_output_tokens_total", "Tokens generated for a tenant.");
const WAITS: Family =
    ("warmlane_tenant_wait_seconds", "Time for which a tenant's requests were queued or held.");
const TTFT: Family =
    ("warmlane_tenant_ttft_seconds", "Time from a tenant's streamed request to its first token.");
const E2E: Family =
    ("warmlane_tenant_e2e_seconds", "Time from a tenant's successful request to its end.");

struct Handles {
    /// In the order of the outcomes.
    requests: Vec<Counter>,
    prompt_tokens: Counter,
    output_tokens: Counter,
    waits: Histogram,
    ttft: Histogram,
    e2e: Histogram,
}

pub(super) struct TenantMetrics {
    series: Arc<Series>,
    by_name: DashMap<Arc<str>, Arc<Handles>, foldhash::fast::RandomState>,
}

impl TenantMetrics {
    /// Tenants that a reload adds get their series with their first request.
    pub fn new(series: Arc<Series>, tenants: &[Arc<Tenant>]) -> Self {
        let metrics = Self { series, by_name: DashMap::default() };
        tenants.iter().for_each(|tenant| drop(metrics.handles(&tenant.name)));
        metrics
    }

    fn handles(&self, name: &Arc<str>) -> Arc<Handles> {
        let register = || {
            let series = &self.series;
            let tenant = [Label::new("tenant", name.clone())];
            let requests = |outcome: &RequestOutcome| {
                let outcome = Label::new("outcome", <&str>::from(outcome));
                series.counter(REQUESTS, &[tenant[0].clone(), outcome])
            };
            Arc::new(Handles {
                requests: RequestOutcome::VARIANTS.iter().map(requests).collect(),
                prompt_tokens: series.counter(PROMPT_TOKENS, &tenant),
                output_tokens: series.counter(OUTPUT_TOKENS, &tenant),
                waits: series.histogram(WAITS, &tenant),
                ttft: series.histogram(TTFT, &tenant),
                e2e: series.histogram(E2E, &tenant),
            })
        };
        self.by_name.entry(name.clone()).or_insert_with(register).clone()
    }
}

impl Observer for TenantMetrics {
    fn observe(&self, milestone: Milestone<'_>, record: &RequestRecord) {
        let (Milestone::Ended(outcome), Some(name)) = (milestone, &record.tenant) else { return };
        let handles = self.handles(name);
        handles.requests[outcome as usize].increment(1);
        handles.waits.record(record.waited.total());
        let Some(attempt) = record.deciding_attempt() else { return };
        handles.output_tokens.increment(attempt.usage.output_tokens.unwrap_or(0).into());
        if let Some(first) = attempt.first_token() {
            handles.ttft.record(first.saturating_sub(record.arrived));
        }
        if let Some((ended, RequestOutcome::Ok)) = record.ended {
            let prompt = attempt.usage.prompt_tokens.or(record.estimated_tokens);
            handles.prompt_tokens.increment(prompt.unwrap_or(0).into());
            handles.e2e.record(ended.saturating_sub(record.arrived));
        }
    }
}
