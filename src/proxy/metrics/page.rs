//! Series, each registered together with its help text.

use metrics::{Counter, Histogram, Key, Label, Level, Metadata, Recorder};
use metrics_exporter_prometheus::PrometheusRecorder;

const METADATA: Metadata<'static> = Metadata::new(module_path!(), Level::INFO, None);

/// A name and its help text.
pub(in crate::proxy) type Family = (&'static str, &'static str);

pub(in crate::proxy) struct Page(pub PrometheusRecorder);

impl Page {
    pub fn counter(&self, (name, help): Family, labels: &[Label]) -> Counter {
        self.0.describe_counter(name.into(), None, help.into());
        self.0.register_counter(&Key::from_parts(name, labels.iter()), &METADATA)
    }

    pub fn histogram(&self, family: Family) -> Histogram {
        self.labelled_histogram(family, &[])
    }

    pub fn labelled_histogram(&self, (name, help): Family, labels: &[Label]) -> Histogram {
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
}
