//! Prompts from a file: GSM8K, ShareGPT, or rows with a `prompt` or `messages`.

use std::io::Read;
use std::path::Path;

use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::grade::final_number;
use crate::run::FileError;
use crate::trace::decode;

const MAX_BYTES: u64 = 1 << 30;
const ASK_FOR_A_NUMBER: &str = "\nWork it out, and end with \"#### \" and the number alone.";

#[derive(Debug, Clone)]
pub(super) enum Question {
    Text(String),
    Messages(Vec<Value>),
}

#[derive(Debug, Clone)]
pub(super) struct Item {
    pub question: Question,
    pub answer: Option<f64>,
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
        let rows = rows(&text).map_err(|error| {
            FileError::new(path, format!("it is not JSON or JSON Lines: {error}"))
        })?;
        let (mut items, mut first_unusable) = (Vec::new(), None);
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
            let (line, unusable) =
                (text[..offset].matches('\n').count() + 1, rows.len() - items.len());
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
        self.items.iter().any(|item| matches!(item.question, Question::Messages(_)))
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

fn item(row: &Value) -> Option<Item> {
    let field = |name: &str| {
        let found = row.as_object()?.iter().find(|(key, _)| key.trim().eq_ignore_ascii_case(name));
        found.map(|(_, value)| value)
    };
    let text =
        |value: &Value| value.as_str().filter(|text| !text.trim().is_empty()).map(str::to_owned);
    if let Some(question) = field("question").and_then(text) {
        let answer = field("answer").and_then(|answer| match answer.as_str() {
            Some(worked) if worked.contains("####") => final_number(worked),
            Some(plain) => plain.trim().parse().ok(),
            None => answer.as_f64(),
        });
        let ask = if answer.is_some() { ASK_FOR_A_NUMBER } else { "" };
        return Some(Item { question: Question::Text(question + ask), answer });
    }
    let messages = field("messages")
        .and_then(Value::as_array)
        .filter(|all| !all.is_empty() && all.iter().all(|m| m["role"].is_string()));
    let opening = || {
        let turns = field("conversations")?.as_array()?;
        text(&turns.iter().find(|turn| turn["from"] == "human" || turn["from"] == "user")?["value"])
    };
    let question = match messages {
        Some(messages) => Question::Messages(messages.clone()),
        None => Question::Text(
            field("prompt")
                .or(field("text"))
                .and_then(text)
                .or_else(opening)
                .or_else(|| text(row))?,
        ),
    };
    Some(Item { question, answer: None })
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
