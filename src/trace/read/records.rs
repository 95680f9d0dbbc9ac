//! Splits JSON text into its top-level objects, whether they are lines or the items of an array.
//!
//! It only follows brackets and strings. That lets it hold each record to the limits before
//! anything is parsed, and give each one's line.

use std::io::BufRead;

pub(super) const MAX_RECORD_BYTES: usize = 64 << 20;
const MAX_DEPTH: u32 = 32;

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
    in_string: bool,
    escaped: bool,
    /// The last byte that was neither in a string nor white space.
    last: u8,
}

enum Boundary {
    /// The record ends after this many bytes.
    After(usize),
    TooDeep,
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
                b'{' | b'[' => self.depth += 1,
                b'}' | b']' if self.depth == 1 => return Some(Boundary::After(index)),
                b'}' | b']' => self.depth -= 1,
                _ => {}
            }
            self.last = byte;
        }
        None
    }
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
        while skipped <= MAX_RECORD_BYTES {
            let bytes = self.text.fill_buf().map_err(|error| (self.line, error.to_string()))?;
            if bytes.is_empty() {
                return match self.in_array {
                    true => Err((self.line, "the file ends before its array does".to_owned())),
                    false => Ok(false),
                };
            }
            let length = bytes.iter().position(|&byte| byte == b'{').unwrap_or(bytes.len());
            for &byte in &bytes[..length] {
                match byte {
                    b'\n' => self.line += 1,
                    // Zeros are what a crash leaves, and joined files keep their byte-order marks.
                    b' ' | b'\t' | b'\r' | b',' | 0 | 0x1a | 0xef | 0xbb | 0xbf => {}
                    b'[' if !self.in_array => self.in_array = true,
                    b']' if self.in_array => self.in_array = false,
                    _ => {
                        return Err((
                            self.line,
                            format!("expected a JSON object, not `{}`", byte.escape_ascii()),
                        ));
                    }
                }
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
