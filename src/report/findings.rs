//! What a command has found, for a terminal and as Markdown.

use std::fmt;
use std::io::Write;
use std::path::Path;

use serde::Serialize;

use super::table::{Table, markdown_text, printable};
use crate::run::{FileError, write_file};

/// What a user is told. Its `Display` is for a terminal, and leaves the warnings out.
#[derive(Debug, Default, Serialize)]
pub(crate) struct Findings {
    pub headline: String,
    /// Sentences that the page has under the headline.
    pub conditions: Vec<String>,
    pub verdict: Vec<String>,
    pub coverage: Option<&'static str>,
    pub tables: Vec<Table>,
    /// What the tables' words mean.
    pub terms: Option<&'static str>,
    pub warnings: Vec<String>,
    /// Shell commands that act on the verdict.
    pub commands: Vec<String>,
}

impl Findings {
    pub fn titled(headline: String) -> Self {
        Self { headline, ..Self::default() }
    }

    pub fn save_markdown(&self, path: &Path) -> Result<(), FileError> {
        let warnings = self.warnings.iter().map(|warning| format!("Warning: {warning}"));
        let text =
            self.verdict.iter().cloned().chain(self.coverage.map(str::to_owned)).chain(warnings);
        write_file(path, |out| {
            writeln!(out, "# {}", markdown_text(&self.headline))?;
            text.into_iter()
                .try_for_each(|paragraph| writeln!(out, "\n{}", markdown_text(&paragraph)))?;
            self.tables.iter().try_for_each(|table| write!(out, "\n{}", table.markdown()))?;
            self.terms.iter().try_for_each(|terms| writeln!(out, "\n{terms}"))?;
            self.commands
                .iter()
                .try_for_each(|command| writeln!(out, "\n    {}", printable(command)))
        })
    }

    pub(super) fn save_tables(&self, folder: &Path, estimates: &Table) -> Result<(), FileError> {
        self.save_markdown(&folder.join("summary.md"))?;
        write_file(&folder.join("summary.csv"), |out| estimates.write_csv(out))
    }
}

impl fmt::Display for Findings {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(formatter, "{}", printable(&self.headline))?;
        self.tables.iter().try_for_each(|table| writeln!(formatter, "\n{table}"))?;
        self.terms.iter().try_for_each(|terms| writeln!(formatter, "\n{terms}"))?;
        let mut text = self.verdict.iter().map(String::as_str).chain(self.coverage).peekable();
        if text.peek().is_some() {
            writeln!(formatter)?;
        }
        text.try_for_each(|sentence| writeln!(formatter, "{}", printable(sentence)))?;
        self.commands
            .iter()
            .try_for_each(|command| writeln!(formatter, "\n  {}", printable(command)))
    }
}
