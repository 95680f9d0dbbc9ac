//! Edits a request's body without rewriting it.

/// Sets top-level members of a JSON object by appending them, since in both engines the last of a
/// duplicate key wins. Each value is raw JSON. `None` if the body is no object.
pub(crate) fn with_members(body: &[u8], members: &[(&str, &str)]) -> Option<Vec<u8>> {
    let open = body.trim_ascii_end().strip_suffix(b"}")?;
    let mut has_members = !open.trim_ascii().strip_prefix(b"{")?.is_empty();
    let added: usize = members.iter().map(|(key, value)| key.len() + value.len() + 4).sum();
    let mut edited = Vec::with_capacity(body.len() + added);
    edited.extend_from_slice(open);
    for (key, value) in members {
        let comma = if has_members { "," } else { "" };
        for part in [comma, "\"", key, "\":", value] {
            edited.extend_from_slice(part.as_bytes());
        }
        has_members = true;
    }
    edited.extend_from_slice(&body[open.len()..]);
    Some(edited)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn members_go_before_the_closing_brace_and_no_other_byte_changes() {
        for (body, expected) in [
            (" { \"a\" : {} }\n", Some(" { \"a\" : {} ,\"a\":1,\"b\":[]}\n")),
            ("{ }", Some("{ \"a\":1,\"b\":[]}")),
            ("[{}]", None),
            ("}", None),
            ("", None),
        ] {
            let edited = with_members(body.as_bytes(), &[("a", "1"), ("b", "[]")]);
            assert_eq!(edited.as_deref(), expected.map(str::as_bytes), "{body}");
        }
    }
}
