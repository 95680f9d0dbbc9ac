//! Keeps the password in a refused URL out of the error, which often goes to a log.

use std::ffi::OsString;

use clap::error::{ContextKind, ContextValue};

/// The error, with dots for what it quotes of a word that may hold a secret.
pub(super) fn redacted(mut error: clap::Error, words: &[OsString]) -> clap::Error {
    let has_secret = |text: &str| text.contains('@') || text.contains("://") && text.contains('?');
    for kind in [ContextKind::InvalidValue, ContextKind::InvalidArg, ContextKind::InvalidSubcommand]
    {
        let Some(ContextValue::String(quoted)) = error.get(kind) else { continue };
        // A comma in a password splits the URL, and the quoted half then looks harmless.
        let is_from_a_secret = words.iter().map(|word| word.to_string_lossy()).any(|word| {
            has_secret(&word) && word.contains(quoted.as_str()) && !quoted.starts_with("--")
        });
        if is_from_a_secret || has_secret(quoted) {
            error.insert(kind, ContextValue::String("...".to_owned()));
        }
    }
    error
}
