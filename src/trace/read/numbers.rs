//! Numbers as spreadsheets write them, with a decimal comma or marks between their thousands.
//!
//! `1.234` alone could be either, so the file's other numbers decide.

use super::row::Field;

fn is_mark(character: char) -> bool {
    matches!(character, ',' | '.' | '\'' | '’') || character.is_whitespace()
}

/// A number with at least one mark, cut at its last.
struct Marked<'a> {
    before: &'a str,
    mark: char,
    after: &'a str,
    may_be_thousands: bool,
    may_be_decimal: bool,
}

impl<'a> Marked<'a> {
    fn of(field: Field, cell: &'a str) -> Option<Self> {
        let numeric = (field.is_length() || field.is_time())
            && cell.chars().all(|c| c.is_ascii_digit() || is_mark(c));
        if !numeric {
            return None;
        }
        let (before, after) = cell.rsplit_once(is_mark)?;
        let mark = cell[before.len()..].chars().next()?;
        let mut groups = before.split(is_mark);
        let leading = groups.next().unwrap_or_default();
        let well_grouped = (1..=3).contains(&leading.len())
            && !leading.starts_with('0')
            && groups.all(|group| group.len() == 3);
        let alone = before == leading;
        let repeated = before.contains(mark);
        let may_be_thousands = well_grouped && after.len() == 3 && (alone || repeated);
        // A count has no fraction, so 1.234 tokens can only be 1234.
        let may_be_decimal = matches!(mark, ',' | '.')
            && (alone || well_grouped && !repeated)
            && !(may_be_thousands && field.is_length() && after != "000");
        Some(Self { before, mark, after, may_be_thousands, may_be_decimal })
    }

    /// The file's decimal mark, if this number shows it.
    fn shown_decimal_mark(&self) -> Option<char> {
        match (self.may_be_thousands, self.may_be_decimal, self.mark) {
            (false, true, mark) => Some(mark),
            (true, false, ',') => Some('.'),
            (true, false, '.') => Some(','),
            _ => None,
        }
    }
}

#[derive(Debug)]
pub(super) struct Notation {
    delimiter: u8,
    decimal_points: bool,
    decimal_commas: bool,
}

impl Notation {
    pub fn new(delimiter: u8) -> Self {
        Self { delimiter, decimal_points: false, decimal_commas: false }
    }

    pub fn observe(&mut self, field: Field, cell: &str) {
        let mark = Marked::of(field, cell).and_then(|number| number.shown_decimal_mark());
        self.decimal_points |= mark == Some('.');
        self.decimal_commas |= mark == Some(',');
    }

    /// The cell as Rust reads numbers, if that differs from how it is written.
    pub fn plain(&self, field: Field, cell: &str) -> Result<Option<String>, String> {
        let Some(number) = Marked::of(field, cell) else { return Ok(None) };
        let Marked { before, mark, after, .. } = number;
        let thousands = match (number.may_be_thousands, number.may_be_decimal) {
            (false, false) => return Ok(None),
            (true, true) => self.marks_thousands(field, mark).ok_or_else(|| {
                format!(
                    "is {cell}, which could be {before}.{after} or {before}{after}: save the file \
                     with decimal points and no thousands separators"
                )
            })?,
            (thousands, _) => thousands,
        };
        let point = if thousands { "" } else { "." };
        Ok(Some(format!("{}{point}{after}", before.replace(is_mark, ""))))
    }

    fn marks_thousands(&self, field: Field, mark: char) -> Option<bool> {
        match (self.decimal_points, self.decimal_commas, self.delimiter, mark) {
            (true, false, ..) => Some(mark == ','),
            (false, true, ..) => Some(mark == '.'),
            (.., b',', _) => Some(mark == ','),
            _ if field.is_length() => None,
            (.., b';', _) | (.., '.') => Some(false),
            _ => None,
        }
    }
}
