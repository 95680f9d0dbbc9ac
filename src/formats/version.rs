//! Refuses a file whose format is of a version that this build doesn't read.

use std::fmt::Display;

pub(crate) fn check<F, O>(found: &F, ours: O) -> Result<(), String>
where
    F: PartialEq<O> + Display,
    O: Display,
{
    if *found == ours { Ok(()) } else { Err(format!("`version` {}", mismatch(found, ours))) }
}

/// The complaint without its subject, for a reader that names the field as its file spells it.
pub(crate) fn mismatch(found: impl Display, ours: impl Display) -> String {
    format!("is {found}, but this warmlane reads version {ours}")
}
