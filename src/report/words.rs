//! Lists and times as people write them, and counts of words.

use std::collections::BTreeMap;

pub(super) fn listed(names: &[String]) -> String {
    match names {
        [] => String::new(),
        [only] => only.clone(),
        [rest @ .., last] => format!("{} and {last}", rest.join(", ")),
    }
}

pub(super) fn counts<'a>(words: impl Iterator<Item = &'a str>) -> BTreeMap<String, usize> {
    let mut counts = BTreeMap::<&str, usize>::new();
    words.for_each(|word| *counts.entry(word).or_default() += 1);
    counts.into_iter().map(|(word, count)| (word.to_owned(), count)).collect()
}

/// To about three digits, in the unit that suits its size.
pub(super) fn time_span(milliseconds: f64) -> String {
    let (value, unit) = match milliseconds.abs() {
        ..999.5 => (milliseconds, "ms"),
        ..600e3 => (milliseconds / 1e3, "s"),
        ..7200e3 => return format!("{:.1} min", milliseconds / 60e3),
        _ => return format!("{:.1} h", milliseconds / 3600e3),
    };
    format!("{value:.*} {unit}", if value == 0.0 { 0 } else { decimals_for_three_digits(value) })
}

pub(super) fn decimals_for_three_digits(value: f64) -> usize {
    usize::from(value.abs() < 100.0) + usize::from(value.abs() < 10.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_takes_the_unit_that_suits_it() {
        let shown = [0.0, 7.823, 999.7, -5622.0, 306_000.0, 900_000.0, 9_466_662.0].map(time_span);
        assert_eq!(shown, ["0 ms", "7.82 ms", "1.00 s", "-5.62 s", "306 s", "15.0 min", "2.6 h"]);
    }
}
