//! Traces as CSV: Azure's, BurstGPT's, or ours saved from a data frame or a spreadsheet.

use std::borrow::Cow;
use std::io::{self, BufRead, Read};

use super::error::ReadError;
use super::numbers::Notation;
use super::reading::Reading;
use super::row::{Field, RowBuilder};
use super::value::Value;

/// The header may stand below this many lines of title.
const MAX_TITLE_LINES: u64 = 50;
const MAX_ROW_BYTES: u64 = 16 << 20;
/// This much of the table is read ahead, to learn how it writes its numbers.
const PREVIEW_BYTES: u64 = 1 << 18;
const DELIMITERS: [u8; 4] = [b',', b';', b'\t', b'|'];
const UNKNOWN_FORMAT: &str = "not a trace in a known format: expected JSON objects, or a CSV header with a timestamp and \
    `ContextTokens` (Azure), `Request tokens` (BurstGPT) or `input_length`";

struct Header {
    line: u64,
    delimiter: u8,
    /// A return before a line feed is trimmed with the last cell's white space.
    line_end: u8,
    columns: Vec<(String, Option<Field>)>,
    notation: Notation,
}

pub(super) fn read(mut text: impl BufRead, reading: &mut Reading) -> Result<(), ReadError> {
    let header = find_header(&mut text).map_err(|error| reading.error(1, error))?;
    let mut header = header.ok_or_else(|| reading.error(1, UNKNOWN_FORMAT))?;
    let mut preview = Vec::new();
    let previewed = text.by_ref().take(PREVIEW_BYTES).read_to_end(&mut preview);
    previewed.map_err(|error| reading.error(header.line + 1, error))?;
    header.learn_notation(&preview);
    // Ending the last line too makes its number work out as the others' do.
    let line_end = [header.line_end];
    let text = (&preview[..]).chain(text).chain(&line_end[..]).take(MAX_ROW_BYTES);
    let mut rows = csv_reader(header.delimiter, header.line_end, text);
    let mut record = csv::ByteRecord::new();
    loop {
        let more = rows.read_byte_record(&mut record);
        // The reader now stands after the row's line end. Its own start would count blank lines in.
        // It counts only line feeds, so in a file with none each row is taken as a line.
        let last_line = header.line + (rows.position().line() - 1).max(rows.position().record());
        if rows.get_ref().limit() == 0 {
            let cause = format!("no row within the limit of {} MiB", MAX_ROW_BYTES >> 20);
            return Err(reading.error(last_line, cause));
        }
        if !more.map_err(|error| reading.error(last_line + 1, error))? {
            return Ok(());
        }
        let line = last_line - memchr::memchr_iter(b'\n', record.as_slice()).count() as u64;
        if let Some(cell) = record.iter().find(|cell| header.has_swallowed_a_row(cell)) {
            // With no closing quote at all, the file's last line end is in the cell too.
            let line = line + u64::from(cell.ends_with(b"\n"));
            return Err(reading
                .error(line, "a quote is not closed, so its cell runs on over the next rows"));
        }
        let repeats_header =
            cells(&record).zip(&header.columns).all(|(cell, (name, _))| cell == *name);
        if repeats_header || cells(&record).all(|cell| cell.is_empty()) {
            continue;
        }
        rows.get_mut().set_limit(MAX_ROW_BYTES);
        let row = header.row(&record).and_then(|row| row.finish(reading.at(line)));
        let (format, row) = row.map_err(|cause| reading.error(line, cause))?;
        reading.push(format, row)?;
    }
}

fn cells(record: &csv::ByteRecord) -> impl Iterator<Item = Cow<'_, str>> {
    record.iter().map(|cell| match String::from_utf8_lossy(cell) {
        Cow::Borrowed(text) => text.trim_matches(is_blank).into(),
        Cow::Owned(text) => text.trim_matches(is_blank).to_owned().into(),
    })
}

fn is_blank(character: char) -> bool {
    character.is_whitespace() || matches!(character, '\u{feff}' | '\u{200b}' | '\u{1a}')
}

fn csv_reader<R: Read>(delimiter: u8, line_end: u8, text: R) -> csv::Reader<R> {
    csv::ReaderBuilder::new()
        .delimiter(delimiter)
        .terminator(csv::Terminator::Any(line_end))
        .has_headers(false)
        .flexible(true)
        .from_reader(text)
}

fn find_header(text: &mut impl BufRead) -> io::Result<Option<Header>> {
    let start = text.fill_buf()?;
    let line_end = if start.contains(&b'\n') { b'\n' } else { b'\r' };
    for line in 1..=MAX_TITLE_LINES + 1 {
        let mut bytes = Vec::new();
        text.by_ref().take(1 << 16).read_until(line_end, &mut bytes)?;
        if bytes.trim_ascii_start().starts_with(b"{\"") {
            return Err(io::Error::other(format!("expected a JSON object, as on line {line}")));
        }
        for delimiter in DELIMITERS {
            let Some(Ok(names)) = csv_reader(delimiter, line_end, &bytes[..]).byte_records().next()
            else {
                continue;
            };
            let columns: Vec<_> =
                cells(&names).map(|name| (name.to_string(), Field::named(&name))).collect();
            let fields: Vec<Field> = columns.iter().filter_map(|&(_, field)| field).collect();
            if fields.len() >= 2 && fields.iter().any(|field| field.is_length()) {
                return Ok(Some(Header {
                    line,
                    delimiter,
                    line_end,
                    columns,
                    notation: Notation::new(delimiter),
                }));
            }
        }
    }
    Ok(None)
}

impl Header {
    fn learn_notation(&mut self, preview: &[u8]) {
        // The last row may be cut in the middle of a number.
        let end = match preview.len() as u64 {
            PREVIEW_BYTES => memchr::memrchr(self.line_end, preview).unwrap_or(0),
            _ => preview.len(),
        };
        for record in
            csv_reader(self.delimiter, self.line_end, &preview[..end]).byte_records().flatten()
        {
            for ((_, field), cell) in self.columns.iter().zip(cells(&record)) {
                field.inspect(|&field| self.notation.observe(field, &cell));
            }
        }
    }

    /// A cell may span lines, but hardly one that is a full row of numbers.
    fn has_swallowed_a_row(&self, cell: &[u8]) -> bool {
        cell.split(|&byte| byte == self.line_end).skip(1).any(|line| {
            let cells = || line.split(|&byte| byte == self.delimiter);
            let is_number = |cell: &[u8]| cell.trim_ascii().first().is_some_and(u8::is_ascii_digit);
            cells().count() >= self.columns.len()
                && cells().filter(|cell| is_number(cell)).count() >= 2
        })
    }

    fn row(&self, record: &csv::ByteRecord) -> Result<RowBuilder, String> {
        if cells(record).skip(self.columns.len()).any(|cell| !cell.is_empty()) {
            return Err(format!(
                "the row has {} cells, but the header {}",
                record.len(),
                self.columns.len()
            ));
        }
        let mut row = RowBuilder::default();
        let padded = cells(record).chain(std::iter::repeat(Cow::default()));
        for ((name, field), cell) in self.columns.iter().zip(padded) {
            let Some(field) = *field else { continue };
            let plain =
                self.notation.plain(field, &cell).map_err(|cause| format!("`{name}` {cause}"))?;
            row.set(field, name, Value::of_cell(plain.as_deref().unwrap_or(&cell)))?;
        }
        Ok(row)
    }
}
