//! Prometheus's text format, in which engines and GPU exporters publish their figures.

/// One line of a page.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Sample<'a> {
    pub name: &'a str,
    labels: &'a str,
    pub value: f64,
}

/// Comments, broken lines and values that are not finite are left out.
pub(crate) fn samples(page: &str) -> impl Iterator<Item = Sample<'_>> {
    page.lines()
        .map(str::trim_start)
        .filter(|line| !line.starts_with('#'))
        .filter_map(Sample::parse)
}

impl<'a> Sample<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let (name, labels, rest) = match line.split_once('{') {
            Some((name, rest)) => {
                rest.rsplit_once('}').map(|(labels, rest)| (name.trim_end(), labels, rest))?
            }
            None => line.split_once([' ', '\t']).map(|(name, rest)| (name, "", rest))?,
        };
        let value =
            rest.split_whitespace().next()?.parse().ok().filter(|value: &f64| value.is_finite())?;
        Some(Self { name, labels, value })
    }

    /// A label's value, with any escapes as written. An empty one is the same as none.
    pub fn label(&self, wanted: &str) -> Option<&'a str> {
        let mut rest = self.labels;
        loop {
            let (name, quoted) = rest.split_once('"')?;
            let mut escaped = false;
            let (value, after) = quoted.split_once(|c| {
                let closes = c == '"' && !escaped;
                escaped = c == '\\' && !escaped;
                closes
            })?;
            if name.trim_matches([',', '=', ' ', '\t']) == wanted {
                return Some(value).filter(|value| !value.is_empty());
            }
            rest = after;
        }
    }

    pub fn number(&self, label: &str) -> Option<u32> {
        self.label(label)?.parse().ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_inside_a_labels_value_is_taken_for_syntax() {
        let page = r#"m{a="x,gpu=\"1\"} 5",b="\\", gpu = "2",c=""} 3 1700000000"#;
        let sample = samples(page).next().unwrap();
        assert_eq!((sample.name, sample.value, sample.number("gpu")), ("m", 3.0, Some(2)));
        assert_eq!(["b", "c", "pu"].map(|name| sample.label(name)), [Some(r"\\"), None, None]);
    }

    #[test]
    fn only_whole_lines_with_finite_values_are_samples() {
        let page = "# a 1\nb NaN\nc +Inf\nd{x=\"1\" 1\ne{}\nf\n\ng\t2\r\n";
        assert_eq!(Vec::from_iter(samples(page).map(|s| (s.name, s.value))), [("g", 2.0)]);
    }
}
