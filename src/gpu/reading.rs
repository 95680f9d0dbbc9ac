//! What is read of a GPU.

/// A figure is `None` unless every GPU of the group gave it.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) struct Reading {
    /// The mean over the group, in percent.
    pub utilization: Option<f64>,
    /// The sum over the group.
    pub memory_bytes: Option<u64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display)]
pub(super) enum Figure {
    /// In percent.
    #[strum(to_string = "utilisation")]
    Utilization,
    /// In bytes.
    #[strum(to_string = "memory")]
    Memory,
}
