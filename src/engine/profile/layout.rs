//! The room that a hybrid model's sliding windows or recurrent states take in the pool.

use super::Profile;

/// A running request has the state that it reads, the one that it writes, and a checkpoint.
const STATES_AT_PEAK: u64 = 3;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::engine) enum Layers {
    Window,
    Recurrent,
}

/// The layers that keep no KV for a whole context. They are paged too: a window has a page for
/// each page of its tokens, and a recurrent state is one page, that of its last token.
#[derive(Debug, Clone, Copy)]
pub(in crate::engine) struct Layout {
    pub layers: Layers,
    pub page_tokens: u32,
    /// A hit ends on a page of the KV, which is this many of theirs.
    pub pages_per_kv_page: u32,
    /// A hit needs this many of their pages before its end.
    pub checkpoint_pages: u32,
    /// What one of their pages takes of the pool, in tokens.
    pub page_size: u32,
}

impl Layout {
    /// The number of the last page, up to this one, at which a hit can end.
    pub fn aligned(self, page: u32) -> u32 {
        page - page % self.pages_per_kv_page
    }
}

impl Profile {
    /// Whether a hit can end only at a checkpoint.
    pub fn is_hybrid(&self) -> bool {
        self.checkpoint_tokens > 0
    }

    /// The length of a page of its windows or states.
    pub fn checkpoint_page_tokens(&self) -> u32 {
        let has_own_pages = self.window_tokens > 0 && self.window_page_tokens > 0;
        if has_own_pages { self.window_page_tokens } else { self.page_tokens }
    }

    pub(in crate::engine) fn layout(&self) -> Option<Layout> {
        self.is_hybrid().then(|| {
            let page_tokens = self.checkpoint_page_tokens();
            let checkpoint_pages = self.window_tokens.div_ceil(page_tokens).max(1);
            Layout {
                layers: if self.window_tokens > 0 { Layers::Window } else { Layers::Recurrent },
                page_tokens,
                pages_per_kv_page: self.page_tokens / page_tokens,
                checkpoint_pages,
                page_size: self.checkpoint_tokens.div_ceil(checkpoint_pages),
            }
        })
    }

    /// The most pages of windows or states that a request of this length holds at once.
    pub(in crate::engine) fn peak_pages(&self, layout: Layout, tokens: u32) -> u64 {
        if layout.layers == Layers::Recurrent {
            return STATES_AT_PEAK + u64::from(self.draft_tokens);
        }
        // A window's pages are freed only when the step that has passed them has ended.
        let in_flight = u64::from(self.step_tokens) * (1 + u64::from(self.async_scheduling));
        let reach = (u64::from(self.window_tokens) - 1 + in_flight).min(tokens.into());
        reach.div_ceil(layout.page_tokens.into()) + 1
    }

    /// The most of the pool that a request of this length holds at once.
    fn peak_tokens(&self, layout: Layout, tokens: u32) -> u64 {
        u64::from(tokens.next_multiple_of(self.page_tokens))
            + self.peak_pages(layout, tokens) * u64::from(layout.page_size)
    }

    /// The longest request that fits in the pool, with its windows or states.
    pub fn longest_in_pool(&self) -> u32 {
        let room = self.usable_kv_tokens().saturating_sub(self.state_pages());
        let Some(layout) = self.layout() else { return room };
        // A step's chunk of a prompt may begin and end inside a page.
        let room_to_spare = u64::from(room.saturating_sub(layout.page_size));
        let mut fitting = 0;
        let mut too_long = room + 1;
        while too_long - fitting > 1 {
            let middle = fitting.midpoint(too_long);
            if self.peak_tokens(layout, middle) <= room_to_spare {
                fitting = middle;
            } else {
                too_long = middle;
            }
        }
        fitting
    }

    /// The size that vLLM gives for its pool: the tokens of as many longest requests as would fit.
    pub fn published_kv_tokens(&self) -> u32 {
        let Some(layout) = self.layout() else { return self.kv_tokens };
        let pool = u64::from(self.kv_tokens / self.page_tokens * self.page_tokens);
        let longest = self.longest_request();
        (pool * u64::from(longest) / self.peak_tokens(layout, longest)) as u32
    }
}
