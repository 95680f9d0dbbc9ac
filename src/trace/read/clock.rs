//! Timestamps: dates, epoch times or offsets in some unit, to seconds from the trace's start.

use super::dates;
use super::error::{Files, ReadError};
use super::row::RawRow;
use super::time::Time;
use crate::trace::{Format, MAX_SECONDS};

/// Seconds since 1970 in the years 2001 to 2100. No offset from a trace's start begins this high.
const EPOCH_SECONDS: std::ops::Range<f64> = 1e9..4.1e9;

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum TimeUnit {
    S,
    Ms,
    Us,
    Ns,
}

impl TimeUnit {
    const ALL: [(Self, &str); 4] = [
        (Self::S, "seconds"),
        (Self::Ms, "milliseconds"),
        (Self::Us, "microseconds"),
        (Self::Ns, "nanoseconds"),
    ];

    fn per_second(self) -> f64 {
        1000_f64.powi(self as i32)
    }
}

/// Leaves every time that is given as [`Time::Seconds`].
pub(super) fn to_seconds(
    rows: &mut [RawRow],
    stated: Option<TimeUnit>,
    format: Format,
    files: &Files,
    notes: &mut Vec<String>,
) -> Result<(), ReadError> {
    let times = || rows.iter().filter_map(|row| Some((row.location, row.time?)));
    let numbers: Vec<f64> = times()
        .filter_map(|(_, time)| if let Time::Number(n) = time { Some(n) } else { None })
        .collect();
    let dates = || {
        times().filter_map(|(_, time)| if let Time::Date(date) = time { Some(date) } else { None })
    };
    let order = dates::order_of(dates()).ok_or_else(|| {
        files.general_error(
            "can't tell whether the dates give the day or the month first: write them as 2024-01-31",
        )
    })?;
    let first_date = dates().filter_map(|date| date.timestamp(order)).min();
    let origin = numbers.iter().copied().fold(f64::INFINITY, f64::min);

    if let Some((_, first)) = times().next()
        && let Some((location, _)) =
            times().find(|(_, time)| std::mem::discriminant(time) != std::mem::discriminant(&first))
    {
        return Err(files.error(location, "some timestamps are dates and some are numbers"));
    }
    let unit = match stated {
        Some(unit) => unit,
        None if format == Format::Dynamo => TimeUnit::Ms,
        None => infer_unit(&numbers, origin, format, notes)
            .map_err(|cause| files.general_error(cause))?,
    };
    for row in rows {
        let seconds = match (row.time, first_date) {
            (Some(Time::Number(number)), _) if number < 0.0 => {
                return Err(files.error(row.location, format!("`timestamp` is negative: {number}")));
            }
            (Some(Time::Number(number)), _) => (number - origin) / unit.per_second(),
            (Some(Time::Date(date)), Some(first)) => {
                let mixed =
                    "some dates give the day first and some the month: write them as 2024-01-31";
                let time = date.timestamp(order).ok_or_else(|| files.error(row.location, mixed))?;
                time.duration_since(first).as_secs_f64()
            }
            _ => continue,
        };
        if seconds > MAX_SECONDS {
            let cause = format!(
                "`timestamp` is over {MAX_SECONDS} s after the first; if the unit is wrong, give --time-unit"
            );
            return Err(files.error(row.location, cause));
        }
        row.time = Some(Time::Seconds(seconds));
    }
    Ok(())
}

fn infer_unit(
    numbers: &[f64],
    origin: f64,
    format: Format,
    notes: &mut Vec<String>,
) -> Result<TimeUnit, &'static str> {
    let is_epoch =
        |(unit, _): &(TimeUnit, &str)| EPOCH_SECONDS.contains(&(origin / unit.per_second()));
    if let Some((unit, name)) = TimeUnit::ALL.into_iter().find(is_epoch) {
        notes.push(format!("timestamps are read as {name} since 1970 (--time-unit)"));
        return Ok(unit);
    }
    let fractional = numbers.iter().any(|number| number.fract() != 0.0);
    let mean_gap = (numbers.iter().copied().fold(origin, f64::max) - origin) / numbers.len() as f64;
    match format {
        // Mooncake's are whole milliseconds, so fractions at such a rate suggest seconds.
        Format::Mooncake if fractional && mean_gap < 10.0 => Err(
            "can't tell whether the timestamps are seconds or, as in Mooncake's traces, milliseconds: give --time-unit",
        ),
        // Whole seconds, read as milliseconds, would come at a rate that few fleets see.
        Format::Mooncake if fractional || (mean_gap > 0.0 && mean_gap < 10.0) => {
            notes.push(
                "timestamps are read as milliseconds, as in Mooncake's traces (--time-unit)"
                    .to_owned(),
            );
            Ok(TimeUnit::Ms)
        }
        Format::Mooncake => Ok(TimeUnit::Ms),
        // Azure's are dates, which a spreadsheet turns into days since 1900.
        Format::Azure if (36_000.0..73_000.0).contains(&origin) => Err(
            "the timestamps look like a spreadsheet's day numbers: save them as dates, or give --time-unit if they aren't",
        ),
        Format::Azure if !numbers.is_empty() => Err(
            "the timestamps are numbers instead of dates, in a unit that can't be told: give --time-unit",
        ),
        _ => Ok(TimeUnit::S),
    }
}
