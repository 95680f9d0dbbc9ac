//! Prometheus series, each registered together with its help text.

use metrics::{Counter, Histogram, Key, Label, Level, Metadata, Recorder};
use metrics_exporter_prometheus::{Matcher, PrometheusBuilder, PrometheusRecorder};

const METADATA: Metadata<'static> = Metadata::new(module_path!(), Level::INFO, None);

const LATENCY_BUCKETS: [f64; 18] = [
    0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.0, 3.5, 5.0, 10.0, 20.0, 35.0, 60.0, 120.0, 300.0,
    600.0, 1800.0,
];
const TPOT_BUCKETS: [f64; 14] =
    [0.002, 0.005, 0.0075, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.2, 0.5, 1.0, 2.5];
const DECISION_BUCKETS: [f64; 11] =
    [1e-6, 2.5e-6, 5e-6, 1e-5, 2.5e-5, 5e-5, 1e-4, 2.5e-4, 1e-3, 1e-2, 0.1];

/// A name and its help text.
pub(crate) type Family = (&'static str, &'static str);

/// No label holds a value that a client chose.
pub(crate) struct Series(PrometheusRecorder);

impl Series {
    pub fn new() -> Self {
        let ending_in = |suffix: &str| Matcher::Suffix(suffix.to_owned());
        // Without buckets the exporter renders summaries, which can't be merged across replicas.
        let builder = PrometheusBuilder::new()
            .set_buckets(&LATENCY_BUCKETS)
            .and_then(|all| all.set_buckets_for_metric(ending_in("tpot_seconds"), &TPOT_BUCKETS))
            .and_then(|all| {
                all.set_buckets_for_metric(ending_in("decision_seconds"), &DECISION_BUCKETS)
            });
        Self(builder.expect("the bucket lists are not empty").build_recorder())
    }

    /// It shows as 0 from now on, since Prometheus sees no increase in a series that starts at 1.
    pub fn counter(&self, (name, help): Family, labels: &[Label]) -> Counter {
        self.0.describe_counter(name.into(), None, help.into());
        self.0.register_counter(&Key::from_parts(name, labels.iter()), &METADATA)
    }

    pub fn histogram(&self, (name, help): Family, labels: &[Label]) -> Histogram {
        self.0.describe_histogram(name.into(), None, help.into());
        self.0.register_histogram(&Key::from_parts(name, labels.iter()), &METADATA)
    }

    /// An unknown value has no series.
    pub fn gauge(&self, (name, help): Family, labels: &[Label], value: impl Into<Option<f64>>) {
        if let Some(value) = value.into() {
            self.0.describe_gauge(name.into(), None, help.into());
            self.0.register_gauge(&Key::from_parts(name, labels.iter()), &METADATA).set(value);
        }
    }

    /// Moves samples into their buckets. They would pile up whenever nobody scrapes.
    pub fn upkeep(&self) {
        self.0.handle().run_upkeep();
    }

    pub fn render(&self) -> String {
        self.0.handle().render()
    }
}

pub(crate) fn label(key: &'static str, value: impl Into<&'static str>) -> [Label; 1] {
    [Label::new(key, value.into())]
}
