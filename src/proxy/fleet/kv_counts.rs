//! The metrics of one worker's KV events.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use metrics::Label;
use strum::{IntoStaticStr, VariantArray};

use crate::proxy::series::{Family, Series};

#[derive(Debug, Clone, Copy, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "snake_case")]
pub(crate) enum KvCount {
    Live,
    Replay,
    Stored,
    Removed,
    Unplaced,
    Cleared,
    Restart,
    Gap,
    Unreadable,
    Overflow,
}

impl KvCount {
    /// Its metric's name and help, and the label that it is a value of.
    fn family(self) -> (Family, &'static str) {
        match self {
            Self::Live | Self::Replay => {
                (("warmlane_kv_event_messages_total", "Messages of KV events received."), "via")
            }
            Self::Stored | Self::Removed | Self::Unplaced => {
                (("warmlane_kv_event_blocks_total", "The engine's blocks in KV events."), "change")
            }
            Self::Cleared | Self::Restart | Self::Gap | Self::Unreadable | Self::Overflow => (
                ("warmlane_kv_event_resets_total", "Times that all confirmed blocks were dropped."),
                "cause",
            ),
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct KvCounts {
    pub wanted: AtomicBool,
    pub connected: AtomicBool,
    totals: [AtomicU64; KvCount::VARIANTS.len()],
}

impl KvCounts {
    pub fn add(&self, count: KvCount, amount: usize) {
        self.totals[count as usize].fetch_add(amount as u64, Ordering::Relaxed);
    }

    pub fn render(&self, page: &Series, labels: &[Label]) {
        if !self.wanted.load(Ordering::Relaxed) {
            return;
        }
        let family =
            ("warmlane_kv_events_connected", "1 while the worker's KV events can be heard.");
        page.gauge(family, labels, f64::from(self.connected.load(Ordering::Relaxed)));
        for (count, total) in KvCount::VARIANTS.iter().zip(&self.totals) {
            let (family, label) = count.family();
            let labels = [labels, &[Label::new(label, <&str>::from(count))]].concat();
            page.counter(family, &labels).absolute(total.load(Ordering::Relaxed));
        }
    }
}
