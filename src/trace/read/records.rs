//! Splits JSON text into its top-level objects, whether they are lines or the items of an array.
//!
//! It only follows brackets and strings. That lets it hold each record to the limits before
//! anything is parsed, and give each one's line.

use std::io::BufRead;

const MAX_RECORD_BYTES: usize = 64 << 20;
const MAX_DEPTH: u32 = 32;
/// An object of two bytes takes a hundred times that once parsed.
const MAX_OBJECTS: u32 = 250_000;
/// What starts a line that people put above or between records: comments, and Markdown's fences.
const COMMENT_STARTS: &[u8] = b"#/`";

pub(crate) fn is_comment(line: &str) -> bool {
    line.trim_start().bytes().next().is_some_and(|byte| COMMENT_STARTS.contains(&byte))
}

/// Whether the first thing in a text, comments aside, is an object or an array of them.
pub(super) fn looks_like_json(start: &[u8]) -> bool {
    let mut rest = start.trim_ascii_start();
    while rest.first().is_some_and(|byte| COMMENT_STARTS.contains(byte)) {
        let Some(end) = memchr::memchr2(b'\n', b'\r', rest) else { return false };
        rest = rest[end..].trim_ascii_start();
        if rest.is_empty() {
            return false;
        }
    }
    match rest {
        [b'[', inside @ ..] => {
            !inside.trim_ascii_start().first().is_some_and(u8::is_ascii_alphanumeric)
        }
        _ => matches!(rest.first(), None | Some(b'{')),
    }
}

#[derive(Debug)]
pub(super) struct Record<'a> {
    pub line: u64,
    pub text: &'a [u8],
    /// The input ended inside it.
    pub cut_short: bool,
}

#[derive(Debug, Default)]
struct Nesting {
    depth: u32,
    objects: u32,
    in_string: bool,
    escaped: bool,
    /// The last byte that was neither in a string nor white space.
    last: u8,
}

enum Boundary {
    /// The record ends after this many bytes.
    After(usize),
    TooDeep,
    TooManyObjects,
}

impl Nesting {
    /// A broken line ends where no valid record could go on, so that it doesn't swallow the next.
    fn scan(&mut self, bytes: &[u8]) -> Option<Boundary> {
        let mut index = 0;
        while let Some(&byte) = bytes.get(index) {
            index += 1;
            if self.in_string {
                match byte {
                    b'\n' => return Some(Boundary::After(index - 1)),
                    _ if self.escaped => self.escaped = false,
                    b'\\' => self.escaped = true,
                    b'"' => self.in_string = false,
                    _ => {}
                }
                continue;
            }
            match byte {
                b' ' | b'\t' | b'\r' | b'\n' => continue,
                b'"' => self.in_string = true,
                b'{' if self.depth > 0 && !b",[:".contains(&self.last) => {
                    return Some(Boundary::After(index - 1));
                }
                b'{' | b'[' if self.depth == MAX_DEPTH => return Some(Boundary::TooDeep),
                b'{' if self.objects == MAX_OBJECTS => return Some(Boundary::TooManyObjects),
                b'{' => (self.depth, self.objects) = (self.depth + 1, self.objects + 1),
                b'[' => {
                    self.depth += 1;
                    let skipped = leading_numbers(&bytes[index..]);
                    index += skipped;
                    self.last = bytes[index - 1];
                    continue;
                }
                b'}' | b']' if self.depth == 1 => return Some(Boundary::After(index)),
                b'}' | b']' => self.depth -= 1,
                _ => {}
            }
            self.last = byte;
        }
        None
    }
}

/// A length at the start that is only digits, commas and spaces, and doesn't end in a space.
/// Lists of ids are nearly all of a trace, and fixed-size pieces let the compiler vectorise this.
fn leading_numbers(bytes: &[u8]) -> usize {
    let plain = |byte: &u8| byte.is_ascii_digit() | (*byte == b',') | (*byte == b' ');
    let pieces = bytes.as_chunks::<32>().0.iter();
    let whole = pieces.take_while(|piece| piece.iter().fold(true, |all, byte| all & plain(byte)));
    bytes[..32 * whole.count()].trim_ascii_end().len()
}

#[derive(Debug)]
pub(super) struct Records<R> {
    text: R,
    record: Vec<u8>,
    line: u64,
    in_array: bool,
}

/// A line and a cause.
pub(super) type Fault = (u64, String);

impl<R: BufRead> Records<R> {
    pub fn new(text: R) -> Self {
        Self { text, record: Vec::new(), line: 1, in_array: false }
    }

    pub fn next(&mut self) -> Result<Option<Record<'_>>, Fault> {
        if !self.skip_to_record()? {
            return Ok(None);
        }
        let line = self.line;
        let mut nesting = Nesting::default();
        self.record.clear();
        let cut_short = loop {
            let bytes = self.text.fill_buf().map_err(|error| (line, error.to_string()))?;
            let (length, ended) = match nesting.scan(bytes) {
                Some(Boundary::After(length)) => (length, true),
                Some(Boundary::TooDeep) => {
                    return Err((line, format!("nested deeper than the limit of {MAX_DEPTH}")));
                }
                Some(Boundary::TooManyObjects) => {
                    return Err((
                        line,
                        format!("a record has more than the limit of {MAX_OBJECTS} objects"),
                    ));
                }
                None if bytes.is_empty() => break true,
                None => (bytes.len(), false),
            };
            if self.record.len() + length > MAX_RECORD_BYTES {
                return Err((
                    line,
                    format!("a record is longer than the limit of {} MiB", MAX_RECORD_BYTES >> 20),
                ));
            }
            self.record.extend_from_slice(&bytes[..length]);
            self.text.consume(length);
            if ended {
                break false;
            }
        };
        self.line += memchr::memchr_iter(b'\n', &self.record).count() as u64;
        Ok(Some(Record { line, text: &self.record, cut_short }))
    }

    /// Passes over what may stand between records. False at the end of the input.
    fn skip_to_record(&mut self) -> Result<bool, Fault> {
        let mut skipped = 0;
        let mut in_comment = false;
        while skipped <= MAX_RECORD_BYTES {
            let bytes = self.text.fill_buf().map_err(|error| (self.line, error.to_string()))?;
            if bytes.is_empty() {
                return if self.in_array {
                    Err((self.line, "the file ends before its array does".to_owned()))
                } else {
                    Ok(false)
                };
            }
            let mut length = 0;
            for &byte in bytes {
                match byte {
                    b'\n' => (self.line, in_comment) = (self.line + 1, false),
                    b'\r' => in_comment = false,
                    _ if in_comment || COMMENT_STARTS.contains(&byte) => in_comment = true,
                    b'{' => break,
                    // Zeros are what a crash leaves, and joined files keep their byte-order marks.
                    b' ' | b'\t' | b',' | 0 | 0x1a | 0xef | 0xbb | 0xbf => {}
                    b'[' if !self.in_array => self.in_array = true,
                    b']' if self.in_array => self.in_array = false,
                    _ => {
                        return Err((
                            self.line,
                            format!("expected a JSON object, not `{}`", byte.escape_ascii()),
                        ));
                    }
                }
                length += 1;
            }
            let found = length < bytes.len();
            self.text.consume(length);
            if found {
                return Ok(true);
            }
            skipped += length;
        }
        Err((
            self.line,
            format!("more than the limit of {} MiB of blank space", MAX_RECORD_BYTES >> 20),
        ))
    }
}
