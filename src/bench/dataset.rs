//! Prompts from a file: GSM8K, ShareGPT, or rows with a `prompt` or `messages`.

use std::io::Read;
use std::path::Path;

use serde_json::value::RawValue;
use serde_json::{Map, Value, json};

use super::grade::final_number;
use crate::run::FileError;
use crate::trace::{decode, is_comment};

const MAX_BYTES: u64 = 1 << 30;
const ASK_FOR_A_NUMBER: &str = "\nWork it out, and end with \"#### \" and the number alone.";
/// A row's fields that go into its request. Others, such as `id` or `model`, describe the row.
const REQUEST_FIELDS: &str = "tools tool_choice parallel_tool_calls functions function_call \
    response_format structured_outputs max_tokens max_completion_tokens min_tokens ignore_eos n \
    temperature top_p top_k min_p seed stop presence_penalty frequency_penalty repetition_penalty \
    logit_bias logprobs top_logprobs reasoning_effort chat_template_kwargs documents priority \
    add_generation_prompt continue_final_message";

#[derive(Debug, Clone)]
pub(super) enum Question {
    Text(String),
    Messages(Vec<Value>),
}

#[derive(Debug, Clone)]
pub(super) struct Item {
    pub question: Question,
    pub answer: Option<f64>,
    pub request_fields: Map<String, Value>,
}

/// At least one item, in the file's order.
#[derive(Debug)]
pub(crate) struct Dataset {
    pub name: String,
    pub(super) items: Vec<Item>,
}

impl Dataset {
    pub fn read(path: &Path) -> Result<Self, FileError> {
        let mut text = String::new();
        let read = std::fs::File::open(path)
            .and_then(|file| decode(file)?.take(MAX_BYTES + 1).read_to_string(&mut text));
        if read.map_err(|error| FileError::new(path, error))? as u64 > MAX_BYTES {
            return Err(FileError::new(path, "it is over the limit of 1 GiB"));
        }
        // The lines stay, empty, so that errors give the file's own line numbers.
        let lines = text.lines().flat_map(|line| [if is_comment(line) { "" } else { line }, "\n"]);
        let text = String::from_iter(lines);
        let rows = rows(&text).map_err(|error| {
            FileError::new(path, format!("it is not JSON or JSON Lines: {error}"))
        })?;
        let mut items = Vec::new();
        let mut first_unusable = None;
        for row in &rows {
            match serde_json::from_str(row.get()).ok().as_ref().and_then(item) {
                Some(item) => items.push(item),
                None => {
                    first_unusable =
                        first_unusable.or(Some(row.get().as_ptr().addr() - text.as_ptr().addr()))
                }
            }
        }
        const EXPECTED: &str = "a `question`, `prompt`, `messages` or `conversations`";
        if items.is_empty() {
            return Err(FileError::new(
                path,
                format!("it has no usable prompt: none of its {} rows has {EXPECTED}", rows.len()),
            ));
        }
        if let Some(offset) = first_unusable {
            let line = text[..offset].matches('\n').count() + 1;
            let unusable = rows.len() - items.len();
            tracing::warn!(
                "{}: {unusable} rows without {EXPECTED} are left out, the first on line {line}",
                path.display()
            );
        }
        Ok(Self {
            name: path.file_name().unwrap_or_default().to_string_lossy().into_owned(),
            items,
        })
    }

    pub fn len(&self) -> usize {
        self.items.len()
    }

    pub fn needs_chat(&self) -> bool {
        self.items.iter().any(|item| {
            matches!(item.question, Question::Messages(_))
                || item.request_fields.contains_key("tools")
        })
    }
}

fn rows(text: &str) -> serde_json::Result<Vec<&RawValue>> {
    let values: Vec<&RawValue> =
        serde_json::Deserializer::from_str(text).into_iter().collect::<Result<_, _>>()?;
    match values[..] {
        [only] if only.get().starts_with('[') => serde_json::from_str(only.get()),
        _ => Ok(values),
    }
}

fn field<'a>(row: &'a Value, name: &str) -> Option<&'a Value> {
    let found = row.as_object()?.iter().find(|(key, _)| key.trim().eq_ignore_ascii_case(name));
    found.map(|(_, value)| value).filter(|value| !value.is_null())
}

fn text(value: &Value) -> Option<String> {
    value.as_str().filter(|text| !text.trim().is_empty()).map(str::to_owned)
}

fn item(row: &Value) -> Option<Item> {
    // A line of OpenAI's batch files has the request in `body`.
    let row = field(row, "body").filter(|body| body.is_object()).unwrap_or(row);
    let request_fields = request_fields(row);
    if let Some(question) = field(row, "question").and_then(text) {
        let answer = field(row, "answer").and_then(|answer| match answer.as_str() {
            Some(worked) if worked.contains("####") => final_number(worked),
            Some(plain) => plain.trim().parse().ok(),
            None => answer.as_f64(),
        });
        let ask = if answer.is_some() { ASK_FOR_A_NUMBER } else { "" };
        return Some(Item { question: Question::Text(question + ask), answer, request_fields });
    }
    let prompt = || field(row, "prompt").or(field(row, "text")).and_then(text);
    let question = match messages(row) {
        Some(messages) => Question::Messages(messages),
        None => Question::Text(prompt().or_else(|| first_question(row)).or_else(|| text(row))?),
    };
    Some(Item { question, answer: None, request_fields })
}

/// Without the reference answer that closes a training example, unless the row asks to continue it.
fn messages(row: &Value) -> Option<Vec<Value>> {
    let mut messages = field(row, "messages")?.as_array()?.clone();
    if field(row, "continue_final_message") != Some(&Value::Bool(true)) {
        while messages.pop_if(|last| last["role"] == "assistant").is_some() {}
    }
    let have_roles = messages.iter().all(|message| message["role"].is_string());
    (have_roles && !messages.is_empty()).then_some(messages)
}

/// ShareGPT's turns have `from` and `value`, or `role` and `content`.
fn first_question(row: &Value) -> Option<String> {
    let turns = field(row, "conversations").or(field(row, "conversation"))?.as_array()?;
    let is_users = |turn: &&Value| {
        let speaker = field(turn, "from").or(field(turn, "role"));
        speaker.is_some_and(|speaker| speaker == "human" || speaker == "user")
    };
    let turn = turns.iter().find(is_users)?;
    text(field(turn, "value").or(field(turn, "content"))?)
}

fn request_fields(row: &Value) -> Map<String, Value> {
    let mut fields = Map::new();
    for name in REQUEST_FIELDS.split_whitespace() {
        match (name, field(row, name)) {
            ("tools", Some(listed)) => fields.extend(tools(listed).map(|all| (name.into(), all))),
            (_, value) => fields.extend(value.map(|value| (name.into(), value.clone()))),
        }
    }
    fields
}

/// Data sets often keep the list as text, and give each function without the API's wrapper.
fn tools(listed: &Value) -> Option<Value> {
    let parsed = listed.as_str().and_then(|text| serde_json::from_str::<Value>(text).ok());
    let wrapped = |tool: &Value| match tool.get("function") {
        None if tool.get("name").is_some() => json!({"type": "function", "function": tool}),
        _ => tool.clone(),
    };
    let all = parsed.as_ref().unwrap_or(listed).as_array()?;
    (!all.is_empty()).then(|| all.iter().map(wrapped).collect())
}

impl Question {
    /// The same with something else at its very start, so that the two share no prefix.
    pub fn after(&self, opening: &str) -> Self {
        match self {
            Self::Text(text) => Self::Text(format!("{opening} {text}")),
            Self::Messages(messages) => {
                let mut messages = messages.clone();
                match &mut messages[0]["content"] {
                    Value::Array(parts) => {
                        parts.insert(0, json!({"type": "text", "text": opening}))
                    }
                    content => {
                        *content =
                            format!("{opening} {}", content.as_str().unwrap_or_default()).into()
                    }
                }
                Self::Messages(messages)
            }
        }
    }
}
