//! A field's value as people's tools write it: `12`, `12.0`, `"12"`, null or nothing at all.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use serde::de::{self, Deserialize, Deserializer, SeqAccess, Visitor};
use serde_json::value::RawValue;

use crate::prefix::hash_bytes;
use crate::trace::ids::BlockIds;
use crate::trace::{Label, MAX_TOKENS};

/// Past this, a float no longer stands for one integer.
const LARGEST_EXACT_FLOAT: f64 = (1_u64 << 53) as f64;
/// How tables spell a missing value.
const NULL_WORDS: [&str; 7] = ["null", "nan", "none", "na", "n/a", "<na>", "#n/a"];

#[derive(Debug, Clone, Default, PartialEq)]
pub(super) enum Value<'a> {
    #[default]
    Missing,
    Integer(i128),
    Float(f64),
    Text(Cow<'a, str>),
    Ids(BlockIds),
}

impl<'a> Value<'a> {
    /// Text stays text, since the session `007` is not the session `7`.
    fn of_text(text: &'a str) -> Self {
        match text.trim() {
            "" => Self::Missing,
            text => Self::Text(text.into()),
        }
    }

    /// CSV has no null but words for it.
    pub fn of_cell(cell: &'a str) -> Self {
        Some(Self::of_text(cell)).filter(|value| !value.spells_null()).unwrap_or_default()
    }

    /// Where only a number or a list could stand, a null word can mean nothing else even in JSON.
    pub fn spells_null(&self) -> bool {
        match self {
            Self::Text(text) => NULL_WORDS.iter().any(|word| text.eq_ignore_ascii_case(word)),
            other => *other == Self::Missing,
        }
    }

    fn into_owned(self) -> Value<'static> {
        match self {
            Self::Missing => Value::Missing,
            Self::Integer(number) => Value::Integer(number),
            Self::Float(number) => Value::Float(number),
            Self::Text(text) => Value::Text(text.into_owned().into()),
            Self::Ids(ids) => Value::Ids(ids),
        }
    }

    /// The number that this is or spells.
    fn spelled(&self) -> Option<Value<'static>> {
        match *self {
            Self::Integer(number) => Some(Value::Integer(number)),
            Self::Float(number) => Some(Value::Float(number)),
            Self::Text(ref text) => text.parse().ok().map(Value::Integer).or_else(|| {
                text.parse().ok().filter(|number: &f64| number.is_finite()).map(Value::Float)
            }),
            Self::Missing | Self::Ids(_) => None,
        }
    }

    pub fn as_integer(&self) -> Option<i128> {
        match self.spelled()? {
            Value::Integer(number) => Some(number),
            Value::Float(number)
                if number.fract() == 0.0 && number.abs() <= LARGEST_EXACT_FLOAT =>
            {
                Some(number as i128)
            }
            _ => None,
        }
    }

    /// The number in an id. A hexadecimal id can happen to spell one, as `12e4` and `0012` do.
    fn as_numeric_id(&self) -> Option<i128> {
        let Self::Text(text) = self else { return self.as_integer() };
        let digits = text.strip_prefix('-').unwrap_or(text);
        let padded = digits.starts_with('0') && digits != "0" && !digits.starts_with("0.");
        let hexadecimal = digits.contains(['e', 'E']) && !digits.contains(['.', '+']);
        if padded || hexadecimal || is_rounded(text) { None } else { self.as_integer() }
    }

    pub fn number(&self) -> Result<Option<f64>, String> {
        match self.spelled() {
            Some(Value::Integer(number)) => Ok(Some(number as f64)),
            Some(Value::Float(number)) => Ok(Some(number)),
            _ if self.spells_null() => Ok(None),
            _ => Err(format!("must be a number, not {self}")),
        }
    }

    pub fn count(&self, limit: u32) -> Result<Option<u32>, String> {
        match self.as_integer() {
            _ if self.spells_null() => Ok(None),
            Some(count) if count > limit.into() => {
                Err(format!("is {count}, over the limit of {limit}"))
            }
            Some(count @ 0..) => Ok(Some(count as u32)),
            _ => Err(format!("must be a whole number from 0 to {limit}, not {self}")),
        }
    }

    pub fn label(&self) -> Result<Option<Label>, String> {
        match (self, self.as_numeric_id()) {
            (Self::Missing, _) => Ok(None),
            (_, Some(number)) => Ok(Some(
                u64::try_from(number)
                    .map_or_else(|_| Label::Text(number.to_string().into()), Label::Number),
            )),
            (Self::Text(text), _) if is_rounded(text) => Err(format!(
                "is {text}, an id that a spreadsheet has rounded: save the column as text"
            )),
            (Self::Text(text), _) => Ok(Some(Label::Text(text.as_ref().into()))),
            _ => Err(format!("must be a whole number or text, not {self}")),
        }
    }

    /// A model's or a tenant's, if this can be one.
    pub fn name(&self) -> Option<Arc<str>> {
        match self {
            Self::Text(text) if self.as_numeric_id().is_none() => Some(text.as_ref().into()),
            _ => self.as_numeric_id().map(|number| number.to_string().into()),
        }
    }

    /// Takes any JSON, and a list or an object as missing.
    pub fn of_any(json: &RawValue) -> Value<'static> {
        serde_json::from_str(json.get()).unwrap_or(Value::Missing).into_owned()
    }

    pub fn is_minus_one(&self) -> bool {
        self.as_integer() == Some(-1)
    }

    pub fn into_ids(self) -> Result<Option<BlockIds>, String> {
        match self {
            _ if self.spells_null() => Ok(None),
            Self::Ids(ids) => Ok(Some(ids)),
            // A data frame saved as CSV has its lists as text.
            Self::Text(text) if text.starts_with('[') => match serde_json::from_str(&text) {
                Ok(Value::Ids(ids)) => Ok(Some(ids)),
                _ => Err("must be a list of whole numbers".to_owned()),
            },
            _ => Err(format!("must be a list, not {self}")),
        }
    }

    fn block_id(&self) -> Option<u64> {
        // Python's hashes are signed.
        let in_range =
            |id| u64::try_from(id).ok().or(i64::try_from(id).ok().map(i64::cast_unsigned));
        self.as_numeric_id().and_then(in_range).or_else(|| match self {
            Self::Text(text) => Some(hash_bytes(0, text.as_bytes())),
            _ => None,
        })
    }
}

/// Whether it is a long number as a spreadsheet shortens one, such as 1.79819E+15.
fn is_rounded(text: &str) -> bool {
    let Some((digits, exponent)) = text.split_once("E+").or_else(|| text.split_once("e+")) else {
        return false;
    };
    digits.replace(',', ".").parse::<f64>().is_ok()
        && exponent.parse().is_ok_and(|exponent: usize| exponent >= digits.len().max(10))
}

impl fmt::Display for Value<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Missing => formatter.write_str("null"),
            Self::Integer(number) => number.fmt(formatter),
            Self::Float(number) => write!(formatter, "{number:?}"),
            Self::Text(text) if text.len() <= 40 && self.spelled().is_some() => text.fmt(formatter),
            Self::Text(text) => {
                write!(formatter, "{:?}", text.chars().take(40).collect::<String>())
            }
            Self::Ids(_) => formatter.write_str("a list"),
        }
    }
}

struct ValueVisitor;

impl<'de> Visitor<'de> for ValueVisitor {
    type Value = Value<'de>;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a number, text, null or a list of block ids")
    }

    fn visit_unit<E>(self) -> Result<Self::Value, E> {
        Ok(Value::Missing)
    }

    fn visit_u64<E>(self, number: u64) -> Result<Self::Value, E> {
        Ok(Value::Integer(number.into()))
    }

    fn visit_i64<E>(self, number: i64) -> Result<Self::Value, E> {
        Ok(Value::Integer(number.into()))
    }

    fn visit_f64<E>(self, number: f64) -> Result<Self::Value, E> {
        Ok(Value::Float(number))
    }

    fn visit_bool<E>(self, value: bool) -> Result<Self::Value, E> {
        Ok(Value::Text(value.to_string().into()))
    }

    fn visit_str<E>(self, text: &str) -> Result<Self::Value, E> {
        Ok(Value::of_text(text).into_owned())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self::Value, A::Error> {
        let mut ids = BlockIds::default();
        let mut room = MAX_TOKENS;
        while let Some(BlockId(id)) = items.next_element()? {
            room = room.checked_sub(1).ok_or_else(|| {
                de::Error::custom(format!("a list has more than the limit of {MAX_TOKENS} ids"))
            })?;
            ids.push(id);
        }
        ids.shrink_to_fit();
        Ok(Value::Ids(ids))
    }
}

impl<'de: 'a, 'a> Deserialize<'de> for Value<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ValueVisitor)
    }
}

/// Apart from [`Value`] because a trace has tens of millions, nearly all plain integers.
struct BlockId(u64);

impl BlockId {
    fn of<E: de::Error>(value: Value<'_>) -> Result<Self, E> {
        let refusal =
            || E::custom(format!("a block id must be a whole number below 2^64, not {value}"));
        value.block_id().map(Self).ok_or_else(refusal)
    }
}

struct BlockIdVisitor;

impl Visitor<'_> for BlockIdVisitor {
    type Value = BlockId;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a block id")
    }

    fn visit_u64<E>(self, id: u64) -> Result<BlockId, E> {
        Ok(BlockId(id))
    }

    fn visit_i64<E: de::Error>(self, id: i64) -> Result<BlockId, E> {
        BlockId::of(Value::Integer(id.into()))
    }

    fn visit_f64<E: de::Error>(self, id: f64) -> Result<BlockId, E> {
        BlockId::of(Value::Float(id))
    }

    fn visit_str<E: de::Error>(self, id: &str) -> Result<BlockId, E> {
        BlockId::of(Value::Text(id.trim().into()))
    }
}

impl<'de> Deserialize<'de> for BlockId {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(BlockIdVisitor)
    }
}
