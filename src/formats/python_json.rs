//! JSON as Python writes it, with words for the numbers that JSON doesn't have.

use std::borrow::Cow;

use memchr::memmem;

/// The text with each of the `words` made `null`, except inside strings.
pub(crate) fn with_nulls_for<'a>(words: &[&str], text: &'a [u8]) -> Cow<'a, [u8]> {
    if words.iter().all(|word| memmem::find(text, word.as_bytes()).is_none()) {
        return text.into();
    }
    let mut json = Vec::with_capacity(text.len());
    let mut rest = text;
    let mut in_string = false;
    while let Some(&byte) = rest.first() {
        if !in_string
            && let Some(word) = words.iter().find(|word| rest.starts_with(word.as_bytes()))
        {
            json.extend(b"null");
            rest = &rest[word.len()..];
            continue;
        }
        in_string ^= byte == b'"';
        let (taken, after) = rest.split_at(if byte == b'\\' { rest.len().min(2) } else { 1 });
        json.extend(taken);
        rest = after;
    }
    json.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_words_outside_strings_are_replaced() {
        let text = br#"{"a:NaN": NaN, "b\":NaN": [-Infinity,NaN], "c\\":NaN}"#;
        let json = with_nulls_for(&["NaN", "Infinity", "-Infinity"], text);
        assert_eq!(*json, br#"{"a:NaN": null, "b\":NaN": [null,null], "c\\":null}"#[..]);
    }
}
