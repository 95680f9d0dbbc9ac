//! Traces as CSV: Azure's, BurstGPT's, or ours saved from a data frame or a spreadsheet.

use std::io::{self, BufRead, Read};

use super::records::MAX_RECORD_BYTES;
use super::row::{Field, RowBuilder};
use super::value::Value;
use super::{ReadError, Reading};

/// The header may stand below this many lines of title.
const MAX_TITLE_LINES: u64 = 50;
const DELIMITERS: [u8; 4] = [b',', b';', b'\t', b'|'];
const UNKNOWN_FORMAT: &str = "not a trace in a known format: expected JSON objects, or a CSV header with a timestamp and \
    `ContextTokens` (Azure), `Request tokens` (BurstGPT) or `input_length`";

struct Header {
    line: u64,
    delimiter: u8,
    columns: Vec<(String, Option<Field>)>,
}

pub(super) fn read(mut text: impl BufRead, reading: &mut Reading) -> Result<(), ReadError> {
    let header = find_header(&mut text).map_err(|error| reading.error(1, error))?;
    let header = header.ok_or_else(|| reading.error(1, UNKNOWN_FORMAT))?;
    // Ending the last line too makes its number work out as the others' do.
    let text = text.chain(&b"\n"[..]);
    let mut rows = csv_reader(header.delimiter, Lines { text, since_row: 0, after_return: false });
    let mut record = csv::ByteRecord::new();
    loop {
        let more = rows.read_byte_record(&mut record);
        // The reader now stands after the row's line end. Its own start would count blank lines in.
        let line = header.line + rows.position().line() - 1;
        if !more.map_err(|error| reading.error(line + 1, error))? {
            return Ok(());
        }
        let cells: Vec<_> = record.iter().map(String::from_utf8_lossy).collect();
        let repeats_header = cells
            .iter()
            .zip(&header.columns)
            .all(|(cell, (name, _))| cell.trim_matches(is_blank) == name);
        if repeats_header || cells.iter().all(|cell| cell.trim_matches(is_blank).is_empty()) {
            continue;
        }
        rows.get_mut().since_row = 0;
        let row = header.row(&cells).and_then(|row| row.finish(reading.at(line)));
        let (format, row) = row.map_err(|cause| reading.error(line, cause))?;
        reading.push(format, row)?;
    }
}

fn is_blank(character: char) -> bool {
    character.is_whitespace() || matches!(character, '\u{feff}' | '\u{200b}' | '\u{1a}')
}

fn csv_reader<R: Read>(delimiter: u8, text: R) -> csv::Reader<R> {
    csv::ReaderBuilder::new()
        .delimiter(delimiter)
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
        if bytes.trim_ascii_start().starts_with(b"{") {
            return Err(io::Error::other(format!("expected a JSON object, as on line {line}")));
        }
        for delimiter in DELIMITERS {
            let Some(Ok(names)) = csv_reader(delimiter, &bytes[..]).byte_records().next() else {
                continue;
            };
            let names = names
                .iter()
                .map(|name| String::from_utf8_lossy(name).trim_matches(is_blank).to_owned());
            let columns: Vec<_> = names.map(|name| (name.clone(), Field::named(&name))).collect();
            let fields: Vec<Field> = columns.iter().filter_map(|&(_, field)| field).collect();
            if fields.len() >= 2 && fields.iter().any(|field| field.is_length()) {
                return Ok(Some(Header { line, delimiter, columns }));
            }
        }
    }
    Ok(None)
}

impl Header {
    fn row(&self, cells: &[std::borrow::Cow<'_, str>]) -> Result<RowBuilder, String> {
        if cells.iter().skip(self.columns.len()).any(|cell| !cell.trim().is_empty()) {
            return Err(format!(
                "the row has {} cells, but the header {}",
                cells.len(),
                self.columns.len()
            ));
        }
        let mut row = RowBuilder::default();
        for (index, (name, field)) in self.columns.iter().enumerate() {
            let Some(field) = *field else { continue };
            let cell = cells.get(index).map_or("", |cell| cell.trim_matches(is_blank));
            let plain =
                self.plain_number(field, cell).map_err(|cause| format!("`{name}` {cause}"))?;
            row.set(field, name, Value::of_text(plain.as_deref().unwrap_or(cell)))?;
        }
        Ok(row)
    }

    /// Rewrites a number that has a decimal comma or separators between its thousands.
    fn plain_number(&self, field: Field, cell: &str) -> Result<Option<String>, String> {
        let is_separator = |c: char| matches!(c, ',' | '.' | '\'' | '’') || c.is_whitespace();
        let numeric = (field.is_length() || field.is_time())
            && cell.chars().all(|c| c.is_ascii_digit() || is_separator(c));
        let Some((whole, last)) = cell.rsplit_once(is_separator).filter(|_| numeric) else {
            return Ok(None);
        };
        let separator = &cell[whole.len()..cell.len() - last.len()];
        let mut groups = whole.split(is_separator);
        let leading = groups.next().unwrap_or_default();
        let well_grouped = (1..=3).contains(&leading.len())
            && !leading.starts_with('0')
            && groups.all(|g| g.len() == 3);
        let digits = |text: &str| text.replace(is_separator, "");
        let alone = whole == leading;
        let may_be_thousands =
            well_grouped && last.len() == 3 && (alone || whole.contains(separator));
        let may_be_decimal =
            matches!(separator, "," | ".") && (alone || well_grouped && !whole.contains(separator));

        let thousands = match (may_be_thousands, may_be_decimal) {
            (false, false) => return Ok(None),
            (true, true) if field.is_length() && last == "000" && self.delimiter != b',' => {
                return Err(format!(
                    "is {cell}, which could be {whole} or {whole}000: save the file without thousands separators"
                ));
            }
            // A count has no fraction, so 1.234 tokens can only be 1234.
            (true, true) if field.is_length() && self.delimiter != b',' => true,
            (true, true) => self.delimiter == b',' && separator == ",",
            (thousands, _) => thousands,
        };
        Ok(Some(format!("{}{}{last}", digits(whole), if thousands { "" } else { "." })))
    }
}

/// Gives the CSV reader text whose lines all end in `\n`, and holds each row to the size limit.
struct Lines<R> {
    text: R,
    since_row: usize,
    after_return: bool,
}

impl<R: BufRead> Read for Lines<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        if self.since_row > MAX_RECORD_BYTES {
            return Err(io::Error::other(format!(
                "no row within the limit of {} MiB",
                MAX_RECORD_BYTES >> 20
            )));
        }
        let mut written = 0;
        while written == 0 && !out.is_empty() {
            let bytes = self.text.fill_buf()?;
            if bytes.is_empty() {
                break;
            }
            let taken = bytes.len().min(out.len());
            for &byte in &bytes[..taken] {
                if !(std::mem::replace(&mut self.after_return, byte == b'\r') && byte == b'\n') {
                    out[written] = if byte == b'\r' { b'\n' } else { byte };
                    written += 1;
                }
            }
            self.text.consume(taken);
            self.since_row += taken;
        }
        Ok(written)
    }
}
