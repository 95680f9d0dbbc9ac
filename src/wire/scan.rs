//! One pass over a JSON body that notes where each value lies, and copies and decodes nothing.
//!
//! It checks structure but not the spelling of numbers or escapes: the worker judges those.

use std::borrow::Cow;
use std::sync::LazyLock;

use memchr::memmem::Finder;
use memchr::{memchr, memchr2, memchr3};

/// Bounds the memory that a body of tiny values can take. A list of numbers counts as one.
pub(crate) const MAX_VALUES: usize = 1_000_000;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum ScanError {
    Malformed,
    TooDeep,
    TooManyValues,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Object,
    Array,
    /// An array of nothing but numbers, such as token ids, which is left as one piece of text.
    Numbers,
    String,
    /// A number, `true`, `false` or `null`.
    Scalar,
}

#[derive(Debug, Clone, Copy)]
struct Node {
    kind: Kind,
    /// The value's bytes, less any quotes or brackets.
    start: u32,
    end: u32,
    /// The index of the first node that isn't inside this one.
    next: u32,
}

/// A body's values in the order written. An object's keys and values alternate.
#[derive(Debug)]
pub(super) struct Tape<'a> {
    body: &'a [u8],
    nodes: Vec<Node>,
    /// Some string may be spelled in a way that another writer wouldn't choose.
    has_optional_escapes: bool,
}

fn has_optional_escapes(text: &[u8]) -> bool {
    static FINDERS: LazyLock<[Finder<'static>; 2]> =
        LazyLock::new(|| [Finder::new(b"\\u"), Finder::new(b"\\/")]);
    FINDERS.iter().any(|finder| finder.find(text).is_some())
}

impl<'a> Tape<'a> {
    pub fn scan(body: &'a [u8], max_depth: usize) -> Result<Self, ScanError> {
        u32::try_from(body.len()).map_err(|_| ScanError::TooManyValues)?;
        let mut scanner = Scanner { body, at: 0, nodes: Vec::with_capacity(32) };
        scanner.value(max_depth)?;
        match scanner.peek() {
            None => Ok(Self {
                body,
                nodes: scanner.nodes,
                has_optional_escapes: has_optional_escapes(body),
            }),
            Some(_) => Err(ScanError::Malformed),
        }
    }

    pub fn root(&self) -> Json<'_> {
        Json { tape: self, index: 0 }
    }
}

struct Scanner<'a> {
    body: &'a [u8],
    at: usize,
    nodes: Vec<Node>,
}

impl Scanner<'_> {
    /// The next byte that isn't white space, which is left to be read.
    fn peek(&mut self) -> Option<u8> {
        while self.body.get(self.at)?.is_ascii_whitespace() {
            self.at += 1;
        }
        Some(self.body[self.at])
    }

    fn eat(&mut self, byte: u8) -> bool {
        let found = self.peek() == Some(byte);
        self.at += usize::from(found);
        found
    }

    fn expect(&mut self, byte: u8) -> Result<(), ScanError> {
        if self.eat(byte) { Ok(()) } else { Err(ScanError::Malformed) }
    }

    /// Notes a value that runs from the current position to `end`, and moves there.
    fn push(&mut self, kind: Kind, end: usize) -> Result<(), ScanError> {
        if self.nodes.len() == MAX_VALUES {
            return Err(ScanError::TooManyValues);
        }
        self.nodes.push(Node {
            kind,
            start: self.at as u32,
            end: end as u32,
            next: self.nodes.len() as u32 + 1,
        });
        self.at = end;
        Ok(())
    }

    fn value(&mut self, depth_left: usize) -> Result<(), ScanError> {
        let (kind, close) = match self.peek() {
            Some(b'"') => return self.string(),
            Some(b'{') => (Kind::Object, b'}'),
            Some(b'[') => (Kind::Array, b']'),
            _ => return self.scalar(),
        };
        let depth_left = depth_left.checked_sub(1).ok_or(ScanError::TooDeep)?;
        self.at += 1;
        if kind == Kind::Array
            && let Some(end) = self.end_of_numbers()
        {
            self.push(Kind::Numbers, end)?;
            return self.expect(close);
        }
        let index = self.nodes.len();
        self.push(kind, self.at)?;
        if !self.eat(close) {
            loop {
                if kind == Kind::Object {
                    self.string()?;
                    self.expect(b':')?;
                }
                self.value(depth_left)?;
                if !self.eat(b',') {
                    break;
                }
            }
            self.expect(close)?;
        }
        self.nodes[index].next = self.nodes.len() as u32;
        Ok(())
    }

    fn end_of_numbers(&mut self) -> Option<usize> {
        self.peek().filter(|first| first.is_ascii_digit() || *first == b'-')?;
        let rest = &self.body[self.at..];
        // Stopping at `[` too keeps nested lists from being searched over and over.
        let length = memchr3(b']', b'[', b'"', rest)?;
        (rest[length] == b']' && memchr(b'{', &rest[..length]).is_none())
            .then_some(self.at + length)
    }

    fn string(&mut self) -> Result<(), ScanError> {
        self.expect(b'"')?;
        let text = &self.body[self.at..];
        let is_escaped = |quote: usize| {
            text[..quote].iter().rev().take_while(|&&byte| byte == b'\\').count() % 2 == 1
        };
        let length = memchr::memchr_iter(b'"', text)
            .find(|&quote| !is_escaped(quote))
            .ok_or(ScanError::Malformed)?;
        self.push(Kind::String, self.at + length)?;
        self.at += 1;
        Ok(())
    }

    fn scalar(&mut self) -> Result<(), ScanError> {
        let spelling = self.body[self.at..]
            .iter()
            .take_while(|byte| byte.is_ascii_alphanumeric() || b"+-.".contains(byte));
        match spelling.count() {
            0 => Err(ScanError::Malformed),
            length => self.push(Kind::Scalar, self.at + length),
        }
    }
}

/// A value on a [`Tape`].
#[derive(Debug, Clone, Copy)]
pub(super) struct Json<'t> {
    tape: &'t Tape<'t>,
    index: usize,
}

impl<'t> Json<'t> {
    fn node(self) -> Node {
        self.tape.nodes[self.index]
    }

    pub fn kind(self) -> Kind {
        self.node().kind
    }

    fn raw(self) -> &'t [u8] {
        &self.tape.body[self.node().start as usize..self.node().end as usize]
    }

    pub fn is(self, scalar: &[u8]) -> bool {
        self.kind() == Kind::Scalar && self.raw() == scalar
    }

    /// An array's items, or an object's keys and values in turn.
    pub fn children(self) -> impl Iterator<Item = Self> {
        let end = self.node().next as usize;
        let at = move |index| (index < end).then_some(Self { index, ..self });
        std::iter::successors(at(self.index + 1), move |child| at(child.node().next as usize))
    }

    fn pairs(self) -> impl Iterator<Item = (Cow<'t, [u8]>, Self)> {
        let mut children =
            self.children().take(if self.kind() == Kind::Object { usize::MAX } else { 0 });
        std::iter::from_fn(move || Some((children.next()?.spelling(), children.next()?)))
    }

    /// An object's members that aren't null.
    pub fn members(self) -> impl Iterator<Item = (Cow<'t, [u8]>, Self)> {
        self.pairs().filter(|(_, value)| !value.is(b"null"))
    }

    /// The members with these names, found in one pass. Of two with one name, the last counts.
    pub fn fields<const N: usize>(self, names: [&str; N]) -> [Option<Self>; N] {
        let mut found = [None; N];
        for (key, value) in self.pairs() {
            if let Some(position) = names.iter().position(|name| name.as_bytes() == &*key) {
                found[position] = Some(value).filter(|value| !value.is(b"null"));
            }
        }
        found
    }

    /// A string, number or list of numbers in the one spelling that every writer's comes to:
    /// that of serde_json for strings, and with no white space for lists.
    pub fn spelling(self) -> Cow<'t, [u8]> {
        let raw = self.raw();
        match self.kind() {
            Kind::String if self.tape.has_optional_escapes && has_optional_escapes(raw) => {
                respell(raw).into()
            }
            Kind::Numbers
                if memchr2(b' ', b'\n', raw).or_else(|| memchr2(b'\t', b'\r', raw)).is_some() =>
            {
                without_white_space(raw).into()
            }
            _ => raw.into(),
        }
    }

    /// A string's value.
    pub fn text(self) -> Option<String> {
        (self.kind() == Kind::String).then_some(())?;
        if !self.raw().contains(&b'\\') {
            return str::from_utf8(self.raw()).ok().map(str::to_owned);
        }
        let quoted = &self.tape.body[self.node().start as usize - 1..=self.node().end as usize];
        serde_json::from_slice(quoted).ok()
    }
}

fn without_white_space(text: &[u8]) -> Vec<u8> {
    // Writing every byte and moving on only past those to keep avoids an unpredictable branch.
    let mut kept = vec![0; text.len()];
    let mut length = 0;
    for &byte in text {
        kept[length] = byte;
        length += usize::from(byte > b' ');
    }
    kept.truncate(length);
    kept
}

fn respell(raw: &[u8]) -> Vec<u8> {
    let quoted = [b"\"", raw, b"\""].concat();
    let respelled =
        serde_json::from_slice::<String>(&quoted).and_then(|text| serde_json::to_vec(&text));
    // A lone surrogate has no other spelling.
    let mut text = respelled.unwrap_or(quoted);
    text.pop();
    text.remove(0);
    text
}

#[cfg(test)]
pub(super) mod tests {
    use proptest::prelude::*;
    use serde_json::Value;

    use super::*;
    use crate::wire::written_otherwise;

    pub fn any_json() -> impl Strategy<Value = Value> {
        let text = || "[a-c\"\\\\/u\n\u{1}é😀\\[\\]{},: ]{0,6}";
        let leaf = prop_oneof![
            any::<bool>().prop_map(Value::from),
            (-99..99).prop_map(Value::from),
            text().prop_map(Value::from)
        ];
        leaf.prop_recursive(4, 40, 5, move |inner| {
            prop_oneof![
                proptest::collection::vec(inner.clone(), 0..5).prop_map(Value::from),
                proptest::collection::vec((text(), inner), 0..5).prop_map(Value::from_iter),
            ]
        })
    }

    fn rebuild(json: Json<'_>) -> Value {
        let parse = |open: &str, text: &[u8], close: &str| {
            serde_json::from_slice::<Value>(&[open.as_bytes(), text, close.as_bytes()].concat())
                .unwrap()
        };
        match json.kind() {
            Kind::Object => json
                .members()
                .map(|(key, value)| {
                    (parse("\"", &key, "\"").as_str().unwrap().to_owned(), rebuild(value))
                })
                .collect(),
            Kind::Array => json.children().map(rebuild).collect(),
            Kind::Numbers => parse("[", &json.spelling(), "]"),
            Kind::String => json.text().unwrap().into(),
            Kind::Scalar => parse("", &json.spelling(), ""),
        }
    }

    #[test]
    fn depth_and_size_are_limited() {
        let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
        assert!(Tape::scan(nested(8).as_bytes(), 8).is_ok());
        assert_eq!(Tape::scan(nested(9).as_bytes(), 8).unwrap_err(), ScanError::TooDeep);
        let many = format!("[{}[]]", "[],".repeat(MAX_VALUES));
        assert_eq!(Tape::scan(many.as_bytes(), 8).unwrap_err(), ScanError::TooManyValues);
    }

    proptest! {
        #![proptest_config(crate::seeded_cases(1000))]

        #[test]
        fn reads_what_serde_json_reads(value in any_json()) {
            for text in [value.to_string(), written_otherwise(&value)] {
                prop_assert_eq!(&rebuild(Tape::scan(text.as_bytes(), 16).unwrap().root()), &value);
            }
        }

        #[test]
        fn accepts_all_that_serde_json_accepts_and_never_panics(value in any_json(), at: prop::sample::Index, byte: u8) {
            let mut text = value.to_string().into_bytes();
            *at.get_mut(&mut text) = byte;
            let scanned = Tape::scan(&text, 16);
            prop_assert!(scanned.is_ok() || serde_json::from_slice::<Value>(&text).is_err());
        }
    }
}
