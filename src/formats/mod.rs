//! Pieces of file and wire formats that several modules read or write.

pub(crate) mod exposition;
pub(crate) mod python_json;
pub(crate) mod summary;
pub(crate) mod version;
