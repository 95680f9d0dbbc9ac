//! Finds where a long string or list of numbers ends, and in the same pass how it is spelled.

use memchr::{memchr, memchr2, memchr3};
use wide::u8x16;

/// What every 64-bit target has registers for.
const LANES: usize = 16;
/// A byte's meaning depends on this many before it, unless those are all backslashes.
const BEHIND: usize = 2;

/// Where a value ends, and whether another writer might spell it differently.
pub(super) struct Extent {
    pub end: usize,
    pub has_other_spellings: bool,
}

/// Text is searched this many registers at a time, since most of it holds nothing of note.
const STRIDE: usize = 4 * LANES;

type Window = [u8; BEHIND + LANES];

/// The bytes from just before `at`, with zeros where the body has none.
#[cold]
fn padded_window(body: &[u8], at: usize) -> Window {
    let (mut padded, from) = ([0; BEHIND + LANES], at.saturating_sub(BEHIND));
    let present = &body[from..body.len().min(at + LANES)];
    padded[BEHIND - (at - from)..][..present.len()].copy_from_slice(present);
    padded
}

/// Each quote that may not be escaped, and each `\u` and `\/`.
#[inline(always)]
fn notable_bytes(window: &[u8]) -> (u8x16, u8x16) {
    let [twice_before, before, here] = [window, &window[1..], &window[2..]];
    let after_backslash = is(before, b'\\');
    let quotes = is(here, b'"') & (!after_backslash | is(twice_before, b'\\'));
    (quotes, after_backslash & (is(here, b'u') | is(here, b'/')))
}

/// Passes over the strides in which the string can't end. Also says if they have another spelling.
fn skip_strides(body: &[u8], mut at: usize) -> (usize, bool) {
    let mut all_escapes = u8x16::splat(0);
    while let Some(window) = body[at - BEHIND..].first_chunk::<{ BEHIND + STRIDE }>() {
        let parts = std::array::from_fn::<_, { STRIDE / LANES }, _>(|n| {
            notable_bytes(&window[n * LANES..])
        });
        let (quotes, escapes) =
            parts.into_iter().reduce(|a, b| (a.0 | b.0, a.1 | b.1)).unwrap_or_default();
        if quotes.to_bitmask() != 0 {
            break;
        }
        all_escapes |= escapes;
        at += STRIDE;
    }
    (at, all_escapes.to_bitmask() != 0)
}

#[inline(always)]
fn is(bytes: &[u8], wanted: u8) -> u8x16 {
    u8x16::from_array(*bytes.first_chunk().unwrap_or(&[0; LANES])).simd_eq(u8x16::splat(wanted))
}

/// `start` is just after the opening quote.
pub(super) fn string(body: &[u8], start: usize) -> Option<Extent> {
    let mut has_other_spellings = false;
    let mut at = start;
    while at < body.len() {
        let (quotes, escapes) = match body
            .get(at.wrapping_sub(BEHIND)..)
            .and_then(<[u8]>::first_chunk::<{ BEHIND + LANES }>)
        {
            Some(window) => notable_bytes(window),
            None => notable_bytes(&padded_window(body, at)),
        };
        let [mut quotes, escapes] = [quotes, escapes].map(u8x16::to_bitmask);
        while quotes != 0 {
            let lane = quotes.trailing_zeros();
            let end = at + lane as usize;
            if body[..end].iter().rev().take_while(|&&byte| byte == b'\\').count() % 2 == 0 {
                has_other_spellings |= escapes.trailing_zeros() < lane;
                return Some(Extent { end, has_other_spellings });
            }
            quotes &= quotes - 1;
        }
        has_other_spellings |= escapes != 0;
        at += LANES;
        // Keys and short values have ended by then.
        if at - start == 2 * LANES && at <= body.len() {
            let (end, has_escapes) = skip_strides(body, at);
            has_other_spellings |= has_escapes;
            at = end;
        }
    }
    None
}

/// `None` unless a list that holds only scalars runs from `start`.
pub(super) fn numbers(body: &[u8], start: usize) -> Option<Extent> {
    let is_dense =
        |bytes: &&[u8; 64]| bytes.iter().fold(true, |all, byte| all & (b','..=b'9').contains(byte));
    let start = start + 64 * body[start..].as_chunks().0.iter().take_while(is_dense).count();
    // Stopping at `[` too keeps nested lists from being searched over and over.
    let end = start + memchr3(b']', b'[', b'"', &body[start..])?;
    let rest = &body[start..end];
    (body[end] == b']' && memchr(b'{', rest).is_none()).then(|| Extent {
        end,
        has_other_spellings: memchr2(b' ', b'\n', rest)
            .or_else(|| memchr2(b'\t', b'\r', rest))
            .is_some(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_string_is_read_alike_wherever_its_escape_and_its_end_fall() {
        for (escape, is_optional) in
            [(r#"\""#, false), (r#"\\\""#, false), (r"\\", false), (r"\/", true)]
        {
            for (before, after) in
                (0..170).flat_map(|before| [0, 1, 70].map(|after| (before, after)))
            {
                let text = format!("{}{escape}{}", "a".repeat(before), "a".repeat(after));
                let body = format!(r#""{text}","\/{}""#, "b".repeat(100));
                let found = string(body.as_bytes(), 1).unwrap();
                assert_eq!(
                    (found.end, found.has_other_spellings),
                    (1 + text.len(), is_optional),
                    "{text}"
                );
                assert!(string(&body.as_bytes()[..=text.len()], 1).is_none(), "{text}");
            }
        }
    }
}
