//! Finds what of our own crate a file names, however it spells the path.

use std::iter::Peekable;

/// From the crate's root.
pub type ModulePath = Vec<String>;

/// Words, `::` and single marks, without comments.
fn tokens(code: &str) -> Vec<&str> {
    let is_word = |c: char| c.is_alphanumeric() || c == '_';
    let mut tokens = Vec::new();
    for line in code.lines().filter(|line| !line.trim_start().starts_with("//")) {
        let mut rest = line.trim_start();
        while let Some(first) = rest.chars().next() {
            let length = match first {
                _ if is_word(first) => rest.find(|c| !is_word(c)).unwrap_or(rest.len()),
                _ if rest.starts_with("::") => 2,
                _ => first.len_utf8(),
            };
            tokens.push(&rest[..length]);
            rest = rest[length..].trim_start();
        }
    }
    tokens
}

/// Reads a path, or a tree of them in braces, that continues `path`.
fn read_tree<'a>(
    mut path: ModulePath,
    tokens: &mut Peekable<impl Iterator<Item = &'a str>>,
    found: &mut Vec<ModulePath>,
) {
    match tokens.next() {
        Some("{") => {
            while tokens.next_if_eq(&"}").is_none() {
                read_tree(path.clone(), tokens, found);
                while tokens.next_if(|&token| token != "," && token != "}").is_some() {}
                tokens.next_if_eq(&",");
            }
            return;
        }
        Some("crate") => path.clear(),
        Some("super") => drop(path.pop()),
        Some("self" | "*") | None => {}
        Some(name) => path.push(name.to_owned()),
    }
    match tokens.next_if_eq(&"::") {
        Some(_) => read_tree(path, tokens, found),
        None => found.push(path),
    }
}

/// Every path in the code of `module` that begins with `crate`, `super` or `self`.
pub fn named_in(module: &ModulePath, code: &str) -> Vec<ModulePath> {
    let all = tokens(code);
    let mut found = Vec::new();
    for (start, window) in all.windows(3).enumerate() {
        if let [before, "crate" | "super" | "self", "::"] | [before, "crate" | "super", "as"] =
            *window
            && !["::", "in"].contains(&before)
        {
            read_tree(module.clone(), &mut all[start + 1..].iter().copied().peekable(), &mut found);
        }
    }
    found
}

#[test]
fn a_path_is_resolved_however_it_is_spelt() {
    let module = ["a", "b"].map(str::to_owned).to_vec();
    for (code, expected) in [
        ("use crate::x::Y;", &["x::Y"][..]),
        ("use super::super::x::Y;", &["x::Y"]),
        ("let y = self::super::super::x::make();", &["x::make"]),
        ("use crate::{x::{self, Y as Z},\n w::*,};", &["x", "x::Y", "w"]),
        ("use {crate::x, super::c};", &["x", "a::c"]),
        ("use crate as root; use super::super::*;", &["", ""]),
        ("pub(crate) fn f(self) {}\npub(in crate::x) struct S;\n// crate::x", &[]),
    ] {
        let found: Vec<_> = named_in(&module, code).iter().map(|path| path.join("::")).collect();
        assert_eq!(found, expected, "{code}");
    }
}
