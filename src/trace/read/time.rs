//! A timestamp as a file gives it.

use super::dates::Date;
use super::value::Value;

#[derive(Debug, Clone, Copy)]
pub(super) enum Time {
    /// In a unit that is yet to be told.
    Number(f64),
    Date(Date),
    Seconds(f64),
}

impl Time {
    pub fn of(value: &Value<'_>) -> Result<Option<Self>, String> {
        match (value.number(), value) {
            (Err(_), Value::Text(text)) => {
                Date::parse(text).map(Self::Date).map(Some).ok_or_else(|| {
                    format!("must be a number or a date such as 2024-01-31 18:17:03, not {value}")
                })
            }
            (number, _) => Ok(number?.map(Self::Number)),
        }
    }
}
