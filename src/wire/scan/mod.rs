//! One pass over a JSON body that notes where each value lies, and copies and decodes nothing.
//!
//! It checks structure but not the spelling of numbers or escapes: the worker judges those.

mod search;

use std::borrow::Cow;

use self::search::Extent;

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
    /// It has optional escapes or white space.
    has_other_spellings: bool,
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
}

impl<'a> Tape<'a> {
    pub fn scan(body: &'a [u8], max_depth: usize) -> Result<Self, ScanError> {
        u32::try_from(body.len()).map_err(|_| ScanError::TooManyValues)?;
        // The engines' parser skips a byte order mark, so we must see what it will.
        let at = if body.starts_with("\u{feff}".as_bytes()) { 3 } else { 0 };
        let mut scanner = Scanner { body, at, nodes: Vec::with_capacity(32) };
        scanner.value(max_depth)?;
        match scanner.peek() {
            None => Ok(Self { body, nodes: scanner.nodes }),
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

    /// Notes a value that begins at the current position, and moves to its end.
    fn push(
        &mut self,
        kind: Kind,
        Extent { end, has_other_spellings }: Extent,
    ) -> Result<(), ScanError> {
        if self.nodes.len() == MAX_VALUES {
            return Err(ScanError::TooManyValues);
        }
        self.nodes.push(Node {
            kind,
            has_other_spellings,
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
            && self.peek().is_some_and(|first| first.is_ascii_digit() || first == b'-')
            && let Some(extent) = search::numbers(self.body, self.at)
        {
            self.push(Kind::Numbers, extent)?;
            return self.expect(close);
        }
        let index = self.nodes.len();
        self.push(kind, Extent { end: self.at, has_other_spellings: false })?;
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

    fn string(&mut self) -> Result<(), ScanError> {
        self.expect(b'"')?;
        self.push(Kind::String, search::string(self.body, self.at).ok_or(ScanError::Malformed)?)?;
        self.at += 1;
        Ok(())
    }

    fn scalar(&mut self) -> Result<(), ScanError> {
        let spelling = self.body[self.at..]
            .iter()
            .take_while(|byte| byte.is_ascii_alphanumeric() || b"+-.".contains(byte));
        match spelling.count() {
            0 => Err(ScanError::Malformed),
            length => self
                .push(Kind::Scalar, Extent { end: self.at + length, has_other_spellings: false }),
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
            _ if !self.node().has_other_spellings => raw.into(),
            Kind::String => respell(raw).into(),
            _ => without_white_space(raw).into(),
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
        fn a_long_value_has_one_spelling_wherever_its_escapes_and_spaces_fall(text in r#"(a{0,40}[\\"/ué]{1,4}){0,6}"#, ids in 0..200_usize) {
            let value = serde_json::json!([text, vec![10; ids]]);
            let spellings = |json: &str| {
                let tape = Tape::scan(json.as_bytes(), 4).unwrap();
                Vec::from_iter(tape.root().children().map(|child| child.spelling().into_owned()))
            };
            let plain = spellings(&value.to_string());
            prop_assert_eq!(&plain, &spellings(&written_otherwise(&value)));
            prop_assert_eq!(&plain, &spellings(&value.to_string().replace("0]", "0 ]")));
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
