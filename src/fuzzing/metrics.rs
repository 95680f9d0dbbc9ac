//! The pages of engines and of dcgm-exporter.

use crate::gpu::ExporterPage;
use crate::wire::EngineMetrics;

/// Whatever the page, each figure is unknown or within its range.
pub fn metrics_pages(page: &[u8]) {
    for rank in [None, Some(0)] {
        let metrics = EngineMetrics::parse(page, rank);
        assert_ne!(metrics.kv_tokens, Some(0));
        for figure in [metrics.requests(), metrics.kv_usage, metrics.output_tokens] {
            assert!(figure.is_none_or(|value| value.is_finite() && value >= 0.0), "{metrics:?}");
        }
    }
    let [utilization, memory] = ExporterPage::parse(page).first_gpu();
    assert!(utilization.is_none_or(|percent| (0.0..=100.0).contains(&percent)));
    assert!(memory.is_none_or(|bytes| (0.0..2e15).contains(&bytes)));
}
