//! One request as a file gives it, whatever the format calls its fields.

use std::sync::Arc;

use super::error::Location;
use super::time::Time;
use super::value::Value;
use crate::formats::version;
use crate::trace::ids::BlockIds;
use crate::trace::write::FORMAT_VERSION;
use crate::trace::{Format, Label, MAX_REQUESTS, MAX_SECONDS, MAX_TOKENS, Tags};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Field {
    ChatId,
    Parent,
    RequestId,
    Session,
    Turn,
    Kind,
    Model,
    Tenant,
    Priority,
    Timestamp,
    Think,
    DelayMillis,
    ToolWaitMillis,
    Elapsed,
    Input,
    AzureInput,
    BurstInput,
    Output,
    Ids,
    BlockSize,
    ConcurrentSessions,
    SessionsKnown,
    Version,
    RecordedBy,
    /// Marks the record as a Claude Code session instead of a row.
    Requests,
}

impl Field {
    /// Letter case, spaces and punctuation in a name don't matter.
    pub fn named(name: &str) -> Option<Self> {
        let letters = name
            .bytes()
            .filter(u8::is_ascii_alphanumeric)
            .map(|letter| letter.to_ascii_lowercase());
        Some(match &letters.take(32).collect::<smallvec::SmallVec<[u8; 32]>>()[..] {
            b"chatid" => Self::ChatId,
            b"parentchatid" => Self::Parent,
            b"requestid" => Self::RequestId,
            b"sessionid" => Self::Session,
            b"turn" => Self::Turn,
            b"type" => Self::Kind,
            b"model" => Self::Model,
            b"tenant" => Self::Tenant,
            b"priority" => Self::Priority,
            b"timestamp" => Self::Timestamp,
            b"timetoparentchat" => Self::Think,
            b"delay" => Self::DelayMillis,
            b"toolwaitms" => Self::ToolWaitMillis,
            b"elapsedtime" => Self::Elapsed,
            b"inputlength" => Self::Input,
            b"contexttokens" => Self::AzureInput,
            b"requesttokens" => Self::BurstInput,
            b"outputlength" | b"generatedtokens" | b"responsetokens" => Self::Output,
            b"hashids" => Self::Ids,
            b"blocksize" => Self::BlockSize,
            b"concurrentsessions" => Self::ConcurrentSessions,
            b"sessionsknown" => Self::SessionsKnown,
            b"recordedby" => Self::RecordedBy,
            b"version" => Self::Version,
            b"requests" => Self::Requests,
            _ => return None,
        })
    }

    pub fn is_length(self) -> bool {
        matches!(self, Self::Input | Self::AzureInput | Self::BurstInput | Self::Output)
    }

    /// A trace may use these names for something else, so no value of theirs is refused.
    pub fn is_tag(self) -> bool {
        matches!(
            self,
            Self::Model | Self::Tenant | Self::Priority | Self::RequestId | Self::RecordedBy
        )
    }

    pub fn is_time(self) -> bool {
        matches!(
            self,
            Self::Timestamp
                | Self::Think
                | Self::DelayMillis
                | Self::ToolWaitMillis
                | Self::Elapsed
        )
    }
}

#[derive(Debug, Clone, Default, PartialEq)]
pub(super) enum Parent {
    /// The row doesn't say, so it follows the row before it in its session.
    #[default]
    Unstated,
    None,
    Request(Label),
    /// The `request_id` of each request that it waits for.
    AllOf(Box<[Label]>),
}

#[derive(Debug, Default)]
pub(super) struct RawRow {
    pub location: Location,
    pub chat_id: Option<Label>,
    pub request_id: Option<Label>,
    pub parent: Parent,
    pub session: Option<Label>,
    pub turn: Option<u32>,
    pub kind: Option<Arc<str>>,
    pub tags: Option<Arc<Tags>>,
    pub has_odd_priority: bool,
    pub time: Option<Time>,
    pub think: Option<f64>,
    /// Seconds that the request itself took, from which its child's think time follows.
    pub elapsed: Option<f64>,
    pub input_tokens: u32,
    pub output_tokens: u32,
    /// What the provider's cache held of the prompt, in a format that has no ids.
    pub cached_tokens: u32,
    pub ids: Option<BlockIds>,
    pub block_size: Option<u32>,
    pub recorded_by: Option<Arc<str>>,
    pub concurrent_sessions: Option<u32>,
    /// It was converted from a format without sessions, so its lack of a parent says nothing.
    pub sessions_unknown: bool,
}

impl RawRow {
    /// Known once the trace's times are settled.
    pub fn seconds(&self) -> Option<f64> {
        if let Some(Time::Seconds(seconds)) = self.time { Some(seconds) } else { None }
    }
}

/// A row whose fields are still coming in.
#[derive(Debug, Default)]
pub(super) struct RowBuilder {
    row: RawRow,
    tags: Tags,
    input: Option<u32>,
    output: Option<u32>,
    /// Its delay and its wait for tools together, in seconds.
    waits: Option<f64>,
    format: Option<Format>,
    seen: u32,
}

impl RowBuilder {
    pub fn set(&mut self, field: Field, name: &str, value: Value<'_>) -> Result<(), String> {
        if self.has(field) && !field.is_tag() {
            return Err(format!("`{name}` is given twice"));
        }
        self.seen |= 1 << field as u32;
        named(name, self.store(field, value))
    }

    pub fn wait_for(&mut self, requests: &[Value<'_>]) -> Result<(), String> {
        let ids = requests.iter().filter_map(|request| request.label().transpose());
        self.row.parent = Parent::AllOf(named("wait_for", ids.collect())?);
        Ok(())
    }

    pub fn has(&self, field: Field) -> bool {
        self.seen & 1 << field as u32 != 0
    }

    pub fn has_a_length(&self) -> bool {
        [Field::Input, Field::AzureInput, Field::BurstInput, Field::Output]
            .into_iter()
            .any(|field| self.has(field))
    }

    fn store(&mut self, field: Field, value: Value<'_>) -> Result<(), String> {
        let row = &mut self.row;
        match field {
            Field::ChatId => row.chat_id = value.label()?,
            Field::Parent if value.is_minus_one() => row.parent = Parent::None,
            Field::Parent => row.parent = value.label()?.map_or(Parent::None, Parent::Request),
            Field::RequestId => row.request_id = value.label().unwrap_or_default(),
            Field::Session => row.session = value.label()?,
            Field::Turn => row.turn = value.count(u32::MAX)?,
            Field::Kind => row.kind = value.label()?.map(|label| label.to_string().into()),
            Field::Model => self.tags.model = value.name(),
            Field::RecordedBy => row.recorded_by = value.name(),
            Field::Tenant => self.tags.tenant = value.name(),
            Field::Priority => match value.as_integer() {
                Some(priority) => {
                    self.tags.priority = priority.clamp(i32::MIN.into(), i32::MAX.into()) as i32
                }
                None => row.has_odd_priority = !value.spells_null(),
            },
            Field::Timestamp => row.time = Time::of(&value)?,
            // Some traces write -1 for a first turn, as they do for its parent.
            Field::Think if value.is_minus_one() => {}
            Field::Think => row.think = duration(&value, 1.0)?,
            Field::DelayMillis | Field::ToolWaitMillis => {
                if let Some(seconds) = duration(&value, 1000.0)? {
                    self.waits = Some((self.waits.unwrap_or(0.0) + seconds).min(MAX_SECONDS));
                }
            }
            Field::Elapsed => row.elapsed = duration(&value, 1.0)?,
            Field::Input | Field::AzureInput | Field::BurstInput => {
                self.input = value.count(MAX_TOKENS)?
            }
            Field::Output => self.output = value.count(MAX_TOKENS)?,
            Field::Ids => row.ids = value.into_ids()?,
            Field::BlockSize => row.block_size = at_least_one(value.count(MAX_TOKENS)?)?,
            Field::ConcurrentSessions => {
                row.concurrent_sessions = at_least_one(value.count(MAX_REQUESTS as u32)?)?
            }
            Field::SessionsKnown => {
                row.sessions_unknown =
                    matches!(&value, Value::Text(text) if text.eq_ignore_ascii_case("false"))
            }
            Field::Version => {
                if let Ok(Some(found)) = value.count(u32::MAX)
                    && found > FORMAT_VERSION
                {
                    return Err(version::mismatch(found, FORMAT_VERSION));
                }
            }
            Field::Requests => {}
        }
        match field {
            Field::AzureInput => self.format = Some(Format::Azure),
            Field::BurstInput => self.format = Some(Format::BurstGpt),
            _ => {}
        }
        Ok(())
    }

    pub fn finish(self, location: Location) -> Result<(Format, RawRow), String> {
        let ours = self.has(Field::ChatId) || self.has(Field::Parent);
        let format = self.format.unwrap_or(if ours { Format::Warmlane } else { Format::Mooncake });
        let (input_name, output_name) = match format {
            Format::Azure => ("ContextTokens", "GeneratedTokens"),
            Format::BurstGpt => ("Request tokens", "Response tokens"),
            _ => ("input_length", "output_length"),
        };
        let missing = |name| format!("`{name}` is missing");
        let input_tokens = self.input.ok_or_else(|| missing(input_name))?;
        let output_tokens = self.output.ok_or_else(|| missing(output_name))?;
        // The tables log failed calls with no tokens, and their conversions keep those.
        if input_tokens == 0 && self.format.is_none() && !self.has(Field::Version) {
            return Err(format!("`{input_name}` is 0, and a prompt needs at least one token"));
        }
        if ours && self.row.chat_id.is_none() {
            return Err(missing("chat_id"));
        }
        let tags = (self.tags != Tags::default()).then(|| self.tags.into());
        let think = self.row.think.or(self.waits);
        Ok((format, RawRow { location, tags, think, input_tokens, output_tokens, ..self.row }))
    }
}

fn at_least_one(count: Option<u32>) -> Result<Option<u32>, String> {
    if count == Some(0) { Err("must be at least 1".to_owned()) } else { Ok(count) }
}

pub(super) fn duration(value: &Value<'_>, units_per_second: f64) -> Result<Option<f64>, String> {
    match value.number()?.map(|number| number / units_per_second) {
        Some(seconds) if !(0.0..=MAX_SECONDS).contains(&seconds) => {
            Err(format!("must be a time from 0 to {MAX_SECONDS} s, not {value}"))
        }
        seconds => Ok(seconds),
    }
}

pub(super) fn named<T>(field: &str, result: Result<T, String>) -> Result<T, String> {
    result.map_err(|cause| format!("`{field}` {cause}"))
}
