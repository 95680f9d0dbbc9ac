//! How vLLM lays a model's layers out in its pool.
//!
//! A hybrid model's layers are put in groups of one kind and equal size, which draw pages of equal
//! size from one pool. A group with too few layers is padded.

use super::attention::{Attention, Kind};
use super::config::Config;

/// vLLM's `--block-size`, in the releases whose hybrid caches are modelled.
const HYBRID_PAGE_TOKENS: f64 = 64.0;
const PLAIN_PAGE_TOKENS: f64 = 16.0;

/// Sizes are those on one GPU.
#[derive(Debug, Clone, Copy)]
pub(super) struct PoolLayout {
    pub token_bytes: f64,
    pub page_tokens: f64,
    pub window_tokens: f64,
    pub window_page_tokens: f64,
    pub checkpoint_bytes: f64,
    /// What a running request keeps that is in no checkpoint.
    pub state_bytes: f64,
}

impl PoolLayout {
    pub fn of(config: &Config, layers: &[Attention]) -> Self {
        let sum = |part: fn(&Attention) -> f64| layers.iter().map(part).sum::<f64>();
        let plain = Self {
            token_bytes: sum(|layer| layer.kv_bytes),
            page_tokens: PLAIN_PAGE_TOKENS,
            window_tokens: 0.0,
            window_page_tokens: 0.0,
            checkpoint_bytes: 0.0,
            state_bytes: sum(|layer| layer.state_bytes),
        };
        let of_kinds = |kinds: &[Kind]| {
            Vec::from_iter(
                layers
                    .iter()
                    .filter(|layer| kinds.contains(&layer.kind) && layer.state_bytes > 0.0),
            )
        };
        let recurrent = of_kinds(&[Kind::Linear, Kind::Mamba]);
        let is_recurrent = !recurrent.is_empty();
        let others = if is_recurrent { recurrent } else { of_kinds(&[Kind::Window]) };
        let full_layers = layers.iter().filter(|layer| layer.kv_bytes > 0.0).count();
        let Some(other) = others.first().filter(|_| full_layers > 0) else { return plain };

        let fewer = full_layers.min(others.len());
        let more = full_layers.max(others.len());
        let group = if 2 * more < 3 * fewer { more } else { fewer };
        let padded = |layers: usize| layers.next_multiple_of(group) as f64;
        let layer_bytes = plain.token_bytes / full_layers as f64;
        let hybrid = Self {
            token_bytes: layer_bytes * padded(full_layers),
            state_bytes: (plain.state_bytes - other.state_bytes * others.len() as f64).max(0.0),
            ..plain
        };
        if is_recurrent {
            // A page grows until it holds one state, with the small one of the layer's convolution.
            let pages = (other.state_bytes / layer_bytes / HYBRID_PAGE_TOKENS).floor() + 1.0;
            let page_tokens = pages * HYBRID_PAGE_TOKENS;
            let checkpoint_bytes = page_tokens * layer_bytes * padded(others.len());
            return Self { page_tokens, checkpoint_bytes, ..hybrid };
        }
        let window_tokens = config.number(&["sliding_window"]).unwrap_or(1.0).ceil();
        // The kind of layer with less KV per token gets longer pages, and a hit ends on one of those.
        let window_bytes = other.state_bytes / window_tokens;
        let stretch = (window_bytes / layer_bytes).max(layer_bytes / window_bytes);
        let page_tokens = HYBRID_PAGE_TOKENS * if stretch.fract() == 0.0 { stretch } else { 1.0 };
        let has_shorter_pages = window_bytes > layer_bytes && page_tokens > HYBRID_PAGE_TOKENS;
        let window_page_tokens = if has_shorter_pages { HYBRID_PAGE_TOKENS } else { 0.0 };
        let own_page = if has_shorter_pages { HYBRID_PAGE_TOKENS } else { page_tokens };
        let kept_tokens = (window_tokens / own_page).ceil() * own_page;
        let checkpoint_bytes = kept_tokens * window_bytes * padded(others.len());
        Self { page_tokens, window_tokens, window_page_tokens, checkpoint_bytes, ..hybrid }
    }
}
