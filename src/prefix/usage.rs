//! The token counts that an engine reports with a reply.

/// Token counts from a reply. What the reply didn't say is `None`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct Usage {
    /// The whole prompt, cached tokens included.
    pub prompt_tokens: Option<u32>,
    /// The part of the prompt that the engine found in its cache.
    pub cached_tokens: Option<u32>,
    /// Generated tokens.
    pub output_tokens: Option<u32>,
}
