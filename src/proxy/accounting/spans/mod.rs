//! `--enable-trace`: OpenTelemetry spans for a request, each of its waits and each of its attempts.
//!
//! A span is made from the record when it ends, and goes to the SDK's bounded queue. A thread of the
//! SDK's exports those, so a slow or dead collector costs spans and never delays a request.

mod attributes;
mod collector;

use std::io;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use http::HeaderMap;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{SpanContext, SpanKind, Status, TraceContextExt, TraceFlags, TraceId};
use opentelemetry::{Context, InstrumentationScope, KeyValue};
use opentelemetry_http::HeaderExtractor;
use opentelemetry_otlp::{Protocol, SpanExporter, WithExportConfig, WithHttpConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{
    BatchSpanProcessor, Sampler, SamplingDecision, ShouldSample, SpanData, SpanProcessor,
};

use self::collector::Collector;
use super::key::RecordKey;
use crate::proxy::request::{Milestone, Observer, RequestOutcome, RequestRecord, Traced};
use crate::proxy::series::Series;
use crate::runtime::clock::Clock;
use crate::transport::ClientSettings;

const NAME: &str = env!("CARGO_PKG_NAME");
const VERSION: &str = env!("CARGO_PKG_VERSION");
/// How long a shutdown waits for the last spans.
const LAST_SPANS: Duration = Duration::from_secs(2);

pub(crate) struct Tracing {
    /// With none, OpenTelemetry's own variables or its default apply.
    pub endpoint: Option<String>,
    /// Of the traces that start here. A client's own choice is followed.
    pub sampling_ratio: f64,
    pub excluded_routes: Vec<String>,
}

pub(crate) struct Spans {
    processor: BatchSpanProcessor,
    sampler: Sampler,
    excluded_routes: Vec<String>,
    scope: InstrumentationScope,
    key: Arc<RecordKey>,
    clock: Clock,
}

fn resource() -> Resource {
    let resource = Resource::builder().with_attribute(KeyValue::new("service.version", VERSION));
    let is_named = std::env::var_os("OTEL_SERVICE_NAME").is_some()
        || std::env::var("OTEL_RESOURCE_ATTRIBUTES").is_ok_and(|all| all.contains("service.name="));
    if is_named { resource } else { resource.with_service_name(NAME) }.build()
}

impl Spans {
    pub(super) fn start(
        settings: Tracing,
        key: Arc<RecordKey>,
        client: &ClientSettings,
        clock: Clock,
        series: &Series,
    ) -> io::Result<Self> {
        let mut exporter = SpanExporter::builder()
            .with_http()
            .with_protocol(Protocol::HttpBinary)
            .with_http_client(Collector::new(client, series)?);
        if let Some(endpoint) = settings.endpoint {
            exporter = exporter.with_endpoint(endpoint);
        }
        let exporter = exporter
            .build()
            .map_err(|error| io::Error::other(format!("--enable-trace: {error}")))?;
        let mut processor = BatchSpanProcessor::builder(exporter).build();
        processor.set_resource(&resource());
        Ok(Self {
            processor,
            sampler: Sampler::TraceIdRatioBased(settings.sampling_ratio),
            excluded_routes: settings.excluded_routes,
            scope: InstrumentationScope::builder(NAME).with_version(VERSION).build(),
            key,
            clock,
        })
    }

    /// `None` for a request that isn't sampled, whose worker then gets the client's headers as they are.
    pub fn begin(&self, route: &str, headers: &HeaderMap) -> Option<Traced> {
        let context = TraceContextPropagator::new()
            .extract_with_context(&Context::new(), &HeaderExtractor(headers));
        let parent = context.span().span_context().clone();
        let (trace, is_sampled) = if parent.is_valid() {
            (parent.trace_id(), parent.is_sampled())
        } else {
            let trace = TraceId::from(rand::random::<u128>().max(1));
            let sampled =
                self.sampler.should_sample(None, trace, route, &SpanKind::Server, &[], &[]);
            (trace, sampled.decision == SamplingDecision::RecordAndSample)
        };
        (is_sampled && !self.excluded_routes.iter().any(|excluded| excluded == route)).then(|| {
            let id = rand::random::<u64>().max(1);
            let state = parent.trace_state().clone();
            let own = SpanContext::new(trace, id.into(), TraceFlags::SAMPLED, false, state);
            Traced { own, parent: parent.span_id() }
        })
    }

    /// A child of the request's span, from `start` on our clock until now.
    fn child(&self, traced: &Traced, name: &'static str, start: Duration) -> SpanData {
        let (now, end_time) = (self.clock.now(), SystemTime::now());
        SpanData {
            span_context: traced.child(rand::random()),
            parent_span_id: traced.own.span_id(),
            parent_span_is_remote: false,
            span_kind: SpanKind::Internal,
            name: name.into(),
            start_time: end_time - now.saturating_sub(start),
            end_time,
            attributes: Vec::new(),
            dropped_attributes_count: 0,
            events: Default::default(),
            links: Default::default(),
            status: Status::Unset,
            instrumentation_scope: self.scope.clone(),
        }
    }

    pub(super) fn flush(&self) {
        // A failure has been logged by the collector's client.
        let _ = self.processor.shutdown_with_timeout(LAST_SPANS);
    }
}

fn request_status(record: &RequestRecord, outcome: RequestOutcome) -> Status {
    match &record.refusal {
        Some(refusal) if record.status >= Some(500) => Status::error(refusal.cause()),
        None if outcome.is_workers_failure() => Status::error(<&str>::from(outcome)),
        _ => Status::Unset,
    }
}

impl Observer for Spans {
    fn observe(&self, milestone: Milestone<'_>, record: &RequestRecord) {
        let Some(traced) = record.traced.as_deref() else { return };
        self.processor.on_end(match milestone {
            Milestone::WaitEnded(_, waited) => SpanData {
                attributes: attributes::of_wait(waited),
                ..self.child(
                    traced,
                    "warmlane.wait",
                    self.clock.now().saturating_sub(waited.total()),
                )
            },
            Milestone::AttemptEnded(attempt) => SpanData {
                span_context: traced.attempt(record.attempts.len()),
                span_kind: SpanKind::Client,
                attributes: attributes::of_attempt(attempt),
                status: (attempt.error.as_ref())
                    .map_or(Status::Unset, |error| Status::error(error.to_string())),
                ..self.child(traced, "warmlane.attempt", attempt.dispatched)
            },
            Milestone::Ended(outcome) => SpanData {
                span_context: traced.own.clone(),
                parent_span_id: traced.parent,
                parent_span_is_remote: traced.parent != opentelemetry::SpanId::INVALID,
                span_kind: SpanKind::Server,
                attributes: attributes::of_request(record, outcome, &self.key),
                status: request_status(record, outcome),
                ..self.child(traced, "warmlane.request", record.arrived)
            },
            _ => return,
        });
    }
}
