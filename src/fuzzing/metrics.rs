//! The pages of engines and of dcgm-exporter.

use crate::gpu::ExporterPage;
use crate::wire::EngineMetrics;

/// Whatever the page, each figure is unknown or within its range.
pub fn metrics_pages(page: &[u8]) {
    for rank in [None, Some(0)] {
        let metrics = EngineMetrics::parse(&String::from_utf8_lossy(page), rank);
        assert_ne!(metrics.kv_tokens, Some(0));
        for figure in [metrics.requests(), metrics.kv_usage, metrics.output_tokens] {
            assert!(figure.is_none_or(|value| value.is_finite() && value >= 0.0), "{metrics:?}");
        }
    }
    ExporterPage::parse(page);
}
