//! What Prometheus scrapes. No label holds a value that a client chose.

mod page;
mod sharing;
mod workers;

use std::time::Duration;

use dashmap::DashMap;
use metrics::{Counter, Histogram, Label};
use metrics_exporter_prometheus::{Matcher, PrometheusBuilder};
use strum::{VariantArray, VariantNames};

pub(super) use self::page::{Family, Page};
pub(super) use self::workers::WorkerCounts;
use super::Proxy;
use super::refusal::Refusal;
use crate::routing::{Dispatch, HoldReason};

const LATENCY_BUCKETS: [f64; 18] = [
    0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.0, 3.5, 5.0, 10.0, 20.0, 35.0, 60.0, 120.0, 300.0,
    600.0, 1800.0,
];
const TPOT_BUCKETS: [f64; 14] =
    [0.002, 0.005, 0.0075, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.2, 0.5, 1.0, 2.5];
const DECISION_BUCKETS: [f64; 11] =
    [1e-6, 2.5e-6, 5e-6, 1e-5, 2.5e-5, 5e-5, 1e-4, 2.5e-4, 1e-3, 1e-2, 0.1];

const DECISIONS: Family = ("warmlane_decisions_total", "Dispatches, by the policy's reason.");
const REFUSALS: Family =
    ("warmlane_refusals_total", "Requests that the router answered with an error of its own.");
const WAITS: Family =
    ("warmlane_wait_seconds", "Time for which held requests waited, by what for.");
const WAITING: Family = ("warmlane_waiting_requests", "Held requests, by what they wait for.");
const RELOADS: Family = ("warmlane_reloads_total", "Attempts to reload the settings.");

fn reason_label(reason: HoldReason) -> [Label; 1] {
    [Label::new("reason", <&str>::from(reason))]
}

/// The series of the router as a whole, with their handles resolved once.
pub(super) struct Metrics {
    page: Page,
    pub ttft: Histogram,
    pub tpot: Histogram,
    pub e2e: Histogram,
    pub decision_seconds: Histogram,
    pub retries: Counter,
    pub failures: Counter,
    hold: Histogram,
    room_wait: Histogram,
    prefill_wait: Histogram,
    moves: Counter,
    decisions: DashMap<&'static str, Counter, foldhash::fast::RandomState>,
}

impl Metrics {
    pub fn new() -> Self {
        // Without buckets the exporter renders summaries, which can't be merged across replicas.
        let builder = PrometheusBuilder::new()
            .set_buckets(&LATENCY_BUCKETS)
            .and_then(|builder| {
                builder
                    .set_buckets_for_metric(Matcher::Suffix("tpot_seconds".into()), &TPOT_BUCKETS)
            })
            .and_then(|builder| {
                builder.set_buckets_for_metric(
                    Matcher::Suffix("decision_seconds".into()),
                    &DECISION_BUCKETS,
                )
            });
        let page = Page(builder.expect("the bucket lists are not empty").build_recorder());
        // Prometheus sees no increase in a series that first appears at 1.
        for cause in Refusal::VARIANTS {
            page.counter(REFUSALS, &[Label::new("cause", *cause)]).increment(0);
        }
        for outcome in ["ok", "error"] {
            page.counter(RELOADS, &[Label::new("outcome", outcome)]).increment(0);
        }
        Self {
            ttft: page.histogram((
                "warmlane_ttft_seconds",
                "Time from a streamed request's arrival to its first token.",
            )),
            tpot: page.histogram((
                "warmlane_tpot_seconds",
                "Mean time between a streamed request's tokens.",
            )),
            e2e: page.histogram((
                "warmlane_e2e_seconds",
                "Time from a successful request's arrival to its end.",
            )),
            decision_seconds: page.histogram((
                "warmlane_decision_seconds",
                "Time taken to choose and book a worker.",
            )),
            hold: page.histogram((
                "warmlane_hold_seconds",
                "Time for which the policy held the requests that it held.",
            )),
            room_wait: page.labelled_histogram(WAITS, &reason_label(HoldReason::Room)),
            prefill_wait: page.labelled_histogram(WAITS, &reason_label(HoldReason::Prefill)),
            moves: page.counter(
                (
                    "warmlane_session_moves_total",
                    "Dispatches to another worker than the session's last.",
                ),
                &[],
            ),
            retries: page.counter(
                ("warmlane_retries_total", "Attempts made after another had failed."),
                &[],
            ),
            failures: page.counter(
                ("warmlane_failures_total", "Requests whose client saw a worker's failure."),
                &[],
            ),
            decisions: DashMap::default(),
            page,
        }
    }

    /// For a series that is defined beside the code that counts it.
    pub fn counter(&self, family: Family, labels: &[Label]) -> Counter {
        self.page.counter(family, labels)
    }

    pub fn dispatched(&self, dispatch: &Dispatch, held_before: Duration) {
        let register =
            || self.page.counter(DECISIONS, &[Label::new("decision", dispatch.decision)]);
        self.decisions.entry(dispatch.decision).or_insert_with(register).increment(1);
        if dispatch.held_for > held_before {
            self.hold.record(dispatch.held_for - held_before);
        }
        let waits = [
            (&self.room_wait, dispatch.held_for_room),
            (&self.prefill_wait, dispatch.held_for_prefill),
        ];
        for (histogram, wait) in waits.into_iter().filter(|(_, wait)| !wait.is_zero()) {
            histogram.record(wait);
        }
        if dispatch.moved {
            self.moves.increment(1);
        }
    }

    pub fn refused(&self, cause: &'static str) {
        self.page.counter(REFUSALS, &[Label::new("cause", cause)]).increment(1);
    }

    pub fn reloaded(&self, succeeded: bool) {
        self.page
            .counter(RELOADS, &[Label::new("outcome", if succeeded { "ok" } else { "error" })])
            .increment(1);
    }

    /// Moves samples into their buckets. They would pile up whenever nobody scrapes.
    pub fn upkeep(&self) {
        self.page.0.handle().run_upkeep();
    }
}

impl Proxy {
    pub(super) fn render_metrics(&self) -> String {
        let page = Page(PrometheusBuilder::new().build_recorder());
        for status in self.worker_statuses() {
            workers::render(&page, &status);
        }
        let (held, sessions) =
            self.dispatcher.with_router(|router, _| (router.held(), router.sessions()));
        for (family, value) in [
            (
                (
                    "warmlane_admitted_requests",
                    "Requests that count towards --max-concurrent-requests.",
                ),
                self.admission.in_flight(),
            ),
            (
                (
                    "warmlane_queued_requests",
                    "Requests waiting for a place under --max-concurrent-requests.",
                ),
                self.admission.queued(),
            ),
            (("warmlane_held_requests", "Requests that the policy is holding."), held),
            (
                ("warmlane_buffered_bytes", "Request bodies in memory."),
                self.admission.buffered_bytes(),
            ),
            (("warmlane_sessions", "Sessions remembered."), sessions),
        ] {
            page.gauge(family, &[], value as f64);
        }
        for &reason in HoldReason::VARIANTS {
            let waiting = self.dispatcher.with_router(|router, _| router.held_for(reason));
            page.gauge(WAITING, &reason_label(reason), waiting as f64);
        }
        sharing::render(&page, self);
        let info = [
            Label::new("version", env!("CARGO_PKG_VERSION")),
            Label::new("policy", self.settings.load().policy.name().to_owned()),
        ];
        page.gauge(("warmlane_info", "The version and the policy in force."), &info, 1.0);
        for (outcome, rows) in self.recorder.iter().flat_map(|recorder| recorder.counts()) {
            let family = (
                "warmlane_recorded_requests_total",
                "Requests offered to --record, by what became of them.",
            );
            page.counter(family, &[Label::new("outcome", outcome)]).absolute(rows);
        }
        self.metrics.page.0.handle().render() + &page.0.handle().render()
    }
}
