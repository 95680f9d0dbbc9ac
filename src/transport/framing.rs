//! Where a reply's head and body end, in bytes that may be cut anywhere (RFC 9112).

use std::io;

use http::header::{CONNECTION, CONTENT_LENGTH, TRANSFER_ENCODING};
use http::{HeaderMap, HeaderName, HeaderValue, Method, Response, StatusCode, Version};

const MAX_HEADERS: usize = 100;
const MAX_HEAD_BYTES: usize = 64 << 10;

pub(super) fn malformed(what: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, what)
}

/// The head that these bytes begin with, and its length. `None` if more is to come.
pub(super) fn parse_head(bytes: &[u8]) -> io::Result<Option<(Response<()>, usize)>> {
    let mut fields = [const { std::mem::MaybeUninit::uninit() }; MAX_HEADERS];
    let mut parsed = httparse::Response::new(&mut []);
    let progress = httparse::ParserConfig::default()
        .parse_response_with_uninit_headers(&mut parsed, bytes, &mut fields)
        .map_err(|error| malformed(format!("the reply is not HTTP/1.1: {error}")))?;
    let httparse::Status::Complete(length) = progress else {
        let is_endless = bytes.len() > MAX_HEAD_BYTES;
        return if is_endless {
            Err(malformed("the reply's head is over 64 KiB"))
        } else {
            Ok(None)
        };
    };
    let mut head = Response::new(());
    *head.status_mut() = StatusCode::from_u16(parsed.code.unwrap_or(0)).map_err(malformed)?;
    *head.version_mut() =
        if parsed.version == Some(1) { Version::HTTP_11 } else { Version::HTTP_10 };
    // With room for those that a proxy adds.
    head.headers_mut().reserve(parsed.headers.len() + 4);
    for field in parsed.headers {
        let name = HeaderName::from_bytes(field.name.as_bytes()).map_err(malformed)?;
        head.headers_mut().append(name, HeaderValue::from_bytes(field.value).map_err(malformed)?);
    }
    if head.headers().contains_key(TRANSFER_ENCODING) {
        head.headers_mut().remove(CONTENT_LENGTH);
    }
    Ok(Some((head, length)))
}

/// The items of a header that is a list.
fn items(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &[u8]> {
    let lines = headers.get_all(name).into_iter().map(HeaderValue::as_bytes);
    let items = lines.flat_map(|line| line.split(|&byte| byte == b',')).map(<[u8]>::trim_ascii);
    items.filter(|item| !item.is_empty())
}

pub(super) fn keeps_alive(head: &Response<()>) -> bool {
    head.version() == Version::HTTP_11
        && !items(head.headers(), CONNECTION).any(|item| item.eq_ignore_ascii_case(b"close"))
}

/// What the next byte of a body is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Framing {
    /// One of this many that are left.
    Length(u64),
    UntilClosed,
    /// A digit of a chunk's size, after any that have come.
    ChunkSize(Option<u64>),
    /// The rest of the line that gave this size.
    ChunkExtension(u64),
    Chunk(u64),
    ChunkEnd,
    Trailer {
        is_line_empty: bool,
    },
    Ended,
    Malformed,
}

impl Framing {
    pub fn of(head: &Response<()>, method: &Method) -> io::Result<Self> {
        if method == Method::HEAD || matches!(head.status().as_u16(), 204 | 304) {
            return Ok(Self::Ended);
        }
        if head.headers().contains_key(TRANSFER_ENCODING) {
            let mut codings = items(head.headers(), TRANSFER_ENCODING);
            return match (codings.next(), codings.next()) {
                (Some(only), None) if only.eq_ignore_ascii_case(b"chunked") => {
                    Ok(Self::ChunkSize(None))
                }
                _ => Err(malformed("the reply has a transfer coding other than chunked")),
            };
        }
        let mut lengths = head.headers().get_all(CONTENT_LENGTH).iter().map(HeaderValue::as_bytes);
        let Some(first) = lengths.next() else { return Ok(Self::UntilClosed) };
        let is_sound = first.iter().all(u8::is_ascii_digit) && lengths.all(|other| other == first);
        match str::from_utf8(first).ok().and_then(|text| text.parse().ok()) {
            Some(0) if is_sound => Ok(Self::Ended),
            Some(length) if is_sound => Ok(Self::Length(length)),
            _ => Err(malformed("the reply's content-length is not one number")),
        }
    }

    /// Adds the body's own bytes to `body`, and returns whatever follows its end.
    pub fn decode<'a>(&mut self, mut bytes: &'a [u8], body: &mut Vec<u8>) -> &'a [u8] {
        while let Some((&byte, rest)) = bytes.split_first() {
            let mut take = |most: u64| {
                let (taken, rest) = bytes.split_at(most.min(bytes.len() as u64) as usize);
                body.extend_from_slice(taken);
                (most - taken.len() as u64, rest)
            };
            (*self, bytes) = match *self {
                Self::Ended | Self::Malformed => break,
                Self::UntilClosed => (Self::UntilClosed, take(u64::MAX).1),
                Self::Length(left) => match take(left) {
                    (0, rest) => (Self::Ended, rest),
                    (left, rest) => (Self::Length(left), rest),
                },
                Self::Chunk(left) => match take(left) {
                    (0, rest) => (Self::ChunkEnd, rest),
                    (left, rest) => (Self::Chunk(left), rest),
                },
                between_chunks => (between_chunks.after(byte), rest),
            };
        }
        bytes
    }

    fn after(self, byte: u8) -> Self {
        match (self, byte) {
            (Self::ChunkSize(size), _) if let Some(digit) = char::from(byte).to_digit(16) => {
                let shifted = size.unwrap_or(0).checked_mul(16);
                shifted
                    .map_or(Self::Malformed, |size| Self::ChunkSize(Some(size + u64::from(digit))))
            }
            (Self::ChunkSize(Some(0)) | Self::ChunkExtension(0), b'\n') => {
                Self::Trailer { is_line_empty: true }
            }
            (Self::ChunkSize(Some(size)) | Self::ChunkExtension(size), b'\n') => Self::Chunk(size),
            (Self::ChunkSize(Some(size)), b'\r' | b';' | b' ' | b'\t')
            | (Self::ChunkExtension(size), _) => Self::ChunkExtension(size),
            (Self::ChunkEnd | Self::Trailer { .. }, b'\r') => self,
            (Self::ChunkEnd, b'\n') => Self::ChunkSize(None),
            (Self::Trailer { is_line_empty: true }, b'\n') => Self::Ended,
            (Self::Trailer { .. }, _) => Self::Trailer { is_line_empty: byte == b'\n' },
            _ => Self::Malformed,
        }
    }
}

/// A whole reply's body and how far it got, when read in pieces of a size.
#[cfg(any(test, fuzzing))]
pub(crate) fn read_in_pieces(reply: &[u8], size: usize) -> Option<(Vec<u8>, String)> {
    let (head, length) = parse_head(reply).ok()??;
    let mut framing = Framing::of(&head, &Method::POST).ok()?;
    let mut body = Vec::new();
    reply[length..].chunks(size).for_each(|piece| _ = framing.decode(piece, &mut body));
    Some((body, format!("{framing:?}")))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const CHUNKED: &str = "transfer-encoding: Chunked,\r\ncontent-length: 1";

    fn reply(fields: &str, body: &str) -> Vec<u8> {
        format!("HTTP/1.1 200 OK\r\n{fields}\r\n\r\n{body}").into_bytes()
    }

    #[test]
    fn each_framing_gives_the_same_body_however_it_is_cut() {
        for (fields, bytes, body, state) in [
            ("content-length: 5\r\ncontent-length: 5", "hello, and more", "hello", "Ended"),
            ("content-length: 9", "hello", "hello", "Length(4)"),
            ("server: x", "hello", "hello", "UntilClosed"),
            (
                CHUNKED,
                "2\r\nhe\r\n00A;x=1\r\nllo\r\nthere\r\n0\r\na: b\r\n\r\n",
                "hello\r\nthere",
                "Ended",
            ),
            (CHUNKED, "2\r\nhe\r\n0\r\n", "he", "Trailer { is_line_empty: true }"),
            (CHUNKED, "2\r\nhello\r\n", "he", "Malformed"),
            (CHUNKED, "\r\n", "", "Malformed"),
            (CHUNKED, "10000000000000000\r\n", "", "Malformed"),
        ] {
            for size in 1..=bytes.len() {
                let read = read_in_pieces(&reply(fields, bytes), size);
                assert_eq!(read, Some((body.into(), state.into())), "{bytes:?} by {size}");
            }
        }
    }

    #[test]
    fn unsound_lengths_other_codings_and_endless_heads_are_refused() {
        for length in ["-1", "+1", "", "1, 1", "99999999999999999999"] {
            assert_eq!(read_in_pieces(&reply(&format!("content-length: {length}"), "x"), 1), None);
        }
        assert_eq!(read_in_pieces(&reply("transfer-encoding: gzip, chunked", ""), 1), None);
        assert!(
            parse_head(format!("HTTP/1.1 200 OK\r\na: {}", "x".repeat(70_000)).as_bytes()).is_err()
        );
    }

    #[test]
    fn only_http_1_1_without_close_keeps_its_connection() {
        let keeps = |head: &[u8]| keeps_alive(&parse_head(head).unwrap().unwrap().0);
        assert!(keeps(&reply("connection: keep-alive", "")));
        assert!(!keeps(&reply("connection: x, Close", "")) && !keeps(b"HTTP/1.0 200 OK\r\n\r\n"));
    }

    proptest! {
        #![proptest_config(crate::seeded_cases(2000))]

        #[test]
        fn a_damaged_reply_reads_the_same_whole_and_bytewise(at: prop::sample::Index, byte: u8) {
            let mut bytes = reply(CHUNKED, "2\r\nhe\r\n3;x\r\nllo\r\n0\r\na: b\r\n\r\n");
            *at.get_mut(&mut bytes) = byte;
            prop_assert_eq!(read_in_pieces(&bytes, 1), read_in_pieces(&bytes, 1000));
        }
    }
}
