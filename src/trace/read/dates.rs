//! Dates as programs and spreadsheets write them. One with no zone is taken as UTC.

use jiff::Timestamp;
use jiff::civil::{self, DateTime};
use jiff::tz::TimeZone;

const PLAIN_DATES: [&str; 10] = [
    "%Y-%m-%d",
    "%Y/%m/%d",
    "%Y.%m.%d",
    "%d.%m.%Y",
    "%d %b %Y",
    "%d-%b-%Y",
    "%d %B %Y",
    "%b %d, %Y",
    "%B %d, %Y",
    "%b %d %Y",
];
const DAY_FIRST: [&str; 2] = ["%d/%m/%Y", "%d-%m-%Y"];
const MONTH_FIRST: [&str; 2] = ["%m/%d/%Y", "%m-%d-%Y"];
const TIMES: [&str; 4] = ["%I:%M:%S%.f %p", "%I:%M %p", "%H:%M:%S%.f", "%H:%M"];

#[derive(Debug, Clone, Copy)]
pub(super) enum Date {
    Plain(Timestamp),
    /// Such as 03/04/2024, which only the trace's other dates can settle. One reading is valid at least.
    YearLast {
        day_first: Option<civil::Date>,
        month_first: Option<civil::Date>,
        time: civil::Time,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Order {
    DayFirst,
    MonthFirst,
}

fn in_utc(time: DateTime) -> Option<Timestamp> {
    TimeZone::UTC.to_timestamp(time).ok()
}

impl Date {
    pub fn parse(text: &str) -> Option<Self> {
        let text = text.strip_suffix(" UTC").unwrap_or(text);
        if let Some(time) = text.parse().ok().or_else(|| in_utc(text.parse().ok()?)) {
            return Some(Self::Plain(time));
        }
        let (day, time) = text.split_at(text[..text.find(':')?].rfind(' ')?);
        let day = day.trim_end_matches([',', ' ']);
        let time = time.trim().replace(',', ".");
        let time = TIMES.iter().find_map(|layout| civil::Time::strptime(layout, &time).ok())?;
        // A year of two digits could stand anywhere in the date.
        let read = |layouts: &[&str]| {
            let dates = layouts.iter().filter_map(|layout| civil::Date::strptime(layout, day).ok());
            dates.into_iter().find(|date| date.year() >= 1000)
        };
        match (read(&DAY_FIRST), read(&MONTH_FIRST)) {
            (None, None) => in_utc(read(&PLAIN_DATES)?.to_datetime(time)).map(Self::Plain),
            (day_first, month_first) => Some(Self::YearLast { day_first, month_first, time }),
        }
    }

    pub fn timestamp(self, order: Order) -> Option<Timestamp> {
        match self {
            Self::Plain(time) => Some(time),
            Self::YearLast { day_first, month_first, time } => {
                let day = if order == Order::DayFirst { day_first } else { month_first };
                in_utc(day?.to_datetime(time))
            }
        }
    }
}

/// The order in which the dates are written, or `None` if both fit and give different gaps.
pub(super) fn order_of(dates: impl Iterator<Item = Date>) -> Option<Order> {
    let mut first_difference = None;
    let mut matters = false;
    for date in dates {
        let difference = match date {
            Date::YearLast { day_first: None, .. } => return Some(Order::MonthFirst),
            Date::YearLast { month_first: None, .. } => return Some(Order::DayFirst),
            Date::YearLast { day_first: Some(one), month_first: Some(other), .. } => {
                one.duration_since(other)
            }
            Date::Plain(_) => jiff::SignedDuration::ZERO,
        };
        matters |= *first_difference.get_or_insert(difference) != difference;
    }
    (!matters).then_some(Order::DayFirst)
}
