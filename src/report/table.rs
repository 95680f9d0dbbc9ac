//! A table, and its forms for a terminal, a spreadsheet and Markdown. Cells stay text in each.

use std::fmt;
use std::io::{self, Write};

use comfy_table::{CellAlignment, presets};
use serde::ser::{Serialize, SerializeStruct};

use super::words::{decimals_for_three_digits, time_span};

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Cell {
    Text(String),
    /// With the decimals to show. A spreadsheet gets them all.
    Number(f64, usize),
    /// Shown in the unit that suits it, except to a spreadsheet.
    Milliseconds(f64),
    Unknown,
}

impl Cell {
    pub fn text(text: impl ToString) -> Self {
        Self::Text(text.to_string())
    }

    pub fn count(count: usize) -> Self {
        Self::Number(count as f64, 0)
    }

    pub fn fixed(value: Option<f64>, decimals: usize) -> Self {
        value.map_or(Self::Unknown, |value| Self::Number(value, decimals))
    }

    /// With decimals enough for three digits.
    pub fn number(value: Option<f64>) -> Self {
        Self::fixed(value, decimals_for_three_digits(value.unwrap_or_default()))
    }

    pub fn time(milliseconds: Option<f64>) -> Self {
        milliseconds.map_or(Self::Unknown, Self::Milliseconds)
    }
}

impl fmt::Display for Cell {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Text(text) => formatter.write_str(&printable(text)),
            Self::Number(value, decimals) => write!(formatter, "{value:.decimals$}"),
            Self::Milliseconds(value) => formatter.write_str(&time_span(*value)),
            Self::Unknown => formatter.write_str("-"),
        }
    }
}

impl Serialize for Cell {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// Without the characters that a terminal would obey or XML would refuse.
pub(crate) fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() || matches!(c, '\u{fffe}' | '\u{ffff}'), "\u{fffd}")
}

pub(crate) fn markdown_text(text: &str) -> String {
    let mut escaped = String::new();
    let characters: Vec<char> = printable(text).chars().collect();
    for (position, &character) in characters.iter().enumerate() {
        let in_word =
            |position: usize| characters.get(position).is_some_and(|c| c.is_alphanumeric());
        let plain_underscore =
            character == '_' && in_word(position.wrapping_sub(1)) && in_word(position + 1);
        if "\\`*_[]<>|&~#$".contains(character) && !plain_underscore {
            escaped.push('\\');
        }
        escaped.push(character);
    }
    escaped
}

#[derive(Debug, Clone)]
pub(crate) struct Table {
    pub title: String,
    pub header: Vec<String>,
    pub rows: Vec<Vec<Cell>>,
}

impl Table {
    pub fn new(title: impl ToString, header: impl IntoIterator<Item: ToString>) -> Self {
        let header = header.into_iter().map(|name| name.to_string()).collect();
        Self { title: title.to_string(), header, rows: Vec::new() }
    }

    pub fn push(&mut self, name: impl ToString, cells: impl IntoIterator<Item = Cell>) {
        self.rows.push([Cell::text(name)].into_iter().chain(cells).collect());
    }

    /// Rows that `cells` doesn't reach get an unknown one.
    pub fn add_column(&mut self, name: impl ToString, cells: impl IntoIterator<Item = Cell>) {
        self.header.push(name.to_string());
        let mut cells = cells.into_iter();
        self.rows.iter_mut().for_each(|row| row.push(cells.next().unwrap_or(Cell::Unknown)));
    }

    fn is_numeric(&self, column: usize) -> bool {
        self.rows
            .iter()
            .any(|row| matches!(row.get(column), Some(Cell::Number(..) | Cell::Milliseconds(_))))
    }

    pub fn markdown(&self) -> String {
        let line = |cells: Vec<String>| format!("| {} |\n", cells.join(" | "));
        let rule = (0..self.header.len()).map(|c| if self.is_numeric(c) { "--:" } else { "---" });
        let mut text = format!("{}\n\n", markdown_text(&self.title));
        text += &line(self.header.iter().map(|name| markdown_text(name)).collect());
        text += &line(rule.map(str::to_owned).collect());
        for row in &self.rows {
            text += &line(row.iter().map(|cell| markdown_text(&cell.to_string())).collect());
        }
        text
    }

    pub fn write_csv(&self, out: impl Write) -> io::Result<()> {
        let mut out = csv::Writer::from_writer(out);
        out.write_record(&self.header)?;
        for row in &self.rows {
            out.write_record(row.iter().map(|cell| match cell {
                // A spreadsheet would take it for a formula.
                Cell::Text(text) if text.trim_start().starts_with(['=', '+', '-', '@']) => {
                    format!("'{cell}")
                }
                Cell::Text(_) => cell.to_string(),
                Cell::Number(value, _) | Cell::Milliseconds(value) => value.to_string(),
                Cell::Unknown => String::new(),
            }))?;
        }
        out.flush()
    }
}

/// For the page's template.
impl Serialize for Table {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self { title, header, rows } = self;
        let is_numeric = Vec::from_iter((0..header.len()).map(|column| self.is_numeric(column)));
        let mut table = serializer.serialize_struct("Table", 4)?;
        table.serialize_field("title", title)?;
        table.serialize_field("header", header)?;
        table.serialize_field("rows", rows)?;
        table.serialize_field("is_numeric", &is_numeric)?;
        table.end()
    }
}

impl fmt::Display for Table {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut table = comfy_table::Table::new();
        table
            .load_style(presets::NOTHING)
            .set_header(self.header.iter().map(|name| printable(name)))
            .add_rows(&self.rows);
        for (index, column) in table.column_iter_mut().enumerate() {
            column.set_padding((0, 2));
            if self.is_numeric(index) {
                column.set_cell_alignment(CellAlignment::Right);
            }
        }
        write!(formatter, "{}\n{}", printable(&self.title), table.trim_fmt())
    }
}
