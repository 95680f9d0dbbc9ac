//! `index.html`: one file that needs no script and no network.

use std::io::{self, Write};
use std::path::Path;

use minijinja::value::Serde;
use serde::Serialize;

use super::figure::{Figure, Panel, Pen};
use super::findings::Findings;
use super::table::Table;
use crate::run::{FileError, RunInfo, write_file};

#[derive(Debug, Serialize)]
struct Key {
    colour: String,
    dashed: bool,
    gaps: usize,
    name: String,
}

#[derive(Debug, Serialize)]
struct Drawing {
    title: String,
    svg: String,
}

#[derive(Debug, Default, Serialize)]
pub(super) struct Section {
    heading: String,
    caption: String,
    /// Closed until the reader opens it.
    folded: bool,
    legend: Vec<Key>,
    drawings: Vec<Drawing>,
    tables: Vec<Table>,
    links: Vec<(String, String)>,
}

impl Section {
    pub fn new(heading: impl ToString, caption: impl ToString) -> Self {
        Self { heading: heading.to_string(), caption: caption.to_string(), ..Self::default() }
    }

    pub fn with_figure(self, figure: &Figure) -> io::Result<Self> {
        let key = |(pen, name): &(Pen, String)| Key {
            colour: pen.css(),
            dashed: *pen == Pen::Limit,
            gaps: pen.gaps(),
            name: name.clone(),
        };
        let drawing = |panel: &Panel| Ok(Drawing { title: panel.title.clone(), svg: panel.svg()? });
        let drawings = figure.panels.iter().map(drawing).collect::<io::Result<_>>()?;
        Ok(Self { legend: figure.legend.iter().map(key).collect(), drawings, ..self })
    }

    pub fn with_tables(self, tables: Vec<Table>) -> Self {
        Self { tables, ..self }
    }

    /// To the pages in these folders, each with its text.
    pub fn with_links(self, links: Vec<(String, String)>) -> Self {
        Self { links, ..self }
    }

    pub fn has_links(&self) -> bool {
        !self.links.is_empty()
    }

    pub fn folded(self) -> Self {
        Self { folded: true, ..self }
    }
}

#[derive(Serialize)]
struct Page<'a> {
    title: &'a str,
    findings: &'a Findings,
    sections: &'a [Section],
    info: &'a RunInfo,
    command: String,
    is_in_a_sweep: bool,
}

pub(super) fn write(
    folder: &Path,
    title: &str,
    findings: &Findings,
    info: &RunInfo,
    is_in_a_sweep: bool,
    sections: impl FnOnce() -> io::Result<Vec<Section>>,
) -> Result<(), FileError> {
    write_file(&folder.join("index.html"), |out| {
        let words = info.settings.command.iter().map(String::as_str);
        let command = shlex::Quoter::new().allow_nul(true).join(words).map_err(io::Error::other)?;
        let page = Page { title, findings, sections: &sections()?, info, command, is_in_a_sweep };
        // The name's extension turns escaping on.
        let html = minijinja::Environment::new().render_named_str(
            "page.html",
            include_str!("page.html"),
            Serde(&page),
        );
        out.write_all(html.map_err(io::Error::other)?.as_bytes())
    })
}
