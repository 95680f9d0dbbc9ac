//! The number that a worked answer arrives at.

/// The first number after the last `####` or, failing that, the last number of all.
pub(super) fn final_number(text: &str) -> Option<f64> {
    let marked = text.rsplit_once("####").and_then(|(_, result)| numbers(result).next());
    marked.or_else(|| numbers(text).last())
}

fn numbers(text: &str) -> impl Iterator<Item = f64> {
    let words = text.split(|c: char| !(c.is_ascii_digit() || ",.-$".contains(c)));
    words.filter_map(|word| {
        let digits = word.replace([',', '$'], "");
        let digits = digits.trim_end_matches(['.', '-']);
        // In `7-2` the dash is no sign.
        digits
            .parse()
            .ok()
            .or_else(|| digits.rsplit('-').next()?.trim_start_matches('.').parse().ok())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_the_result_however_it_is_written() {
        for (text, expected) in [
            ("3 + 4 = 7\n#### 1,250", Some(1250.0)),
            ("#### -3 degrees, after 2 hours", Some(-3.0)),
            ("She pays -$18.50.", Some(-18.5)),
            ("So 9-2", Some(2.0)),
            ("It is 12. ####", Some(12.0)),
            ("No idea... - sorry", None),
        ] {
            assert_eq!(final_number(text), expected, "{text}");
        }
    }
}
