//! Finds where a long string or list of numbers ends, and in the same pass how it is spelled.

use memchr::{memchr, memchr2, memchr3};
use wide::u8x32;

const LANES: usize = 32;
/// A byte's meaning depends on this many before it, unless those are all backslashes.
const BEHIND: usize = 2;

/// Where a value ends, and whether another writer might spell it differently.
pub(super) struct Extent {
    pub end: usize,
    pub has_other_spellings: bool,
}

/// The bytes from just before `at`, with zeros where the body has none.
fn window(body: &[u8], at: usize) -> [u8; BEHIND + LANES] {
    let whole = at.checked_sub(BEHIND).and_then(|from| body[from..].first_chunk());
    whole.copied().unwrap_or_else(|| {
        let (mut padded, from) = ([0; BEHIND + LANES], at.saturating_sub(BEHIND));
        let present = &body[from..body.len().min(at + LANES)];
        padded[BEHIND - (at - from)..][..present.len()].copy_from_slice(present);
        padded
    })
}

/// A bit for each quote from `at` on that may not be escaped, and one for each `\u` and `\/`.
fn notable_bytes(body: &[u8], at: usize) -> (u32, u32) {
    let window = window(body, at);
    let is = |behind: usize, byte: u8| {
        let lanes: [u8; LANES] = std::array::from_fn(|lane| window[BEHIND - behind + lane]);
        u8x32::from_array(lanes).simd_eq(u8x32::splat(byte))
    };
    let after_backslash = is(1, b'\\');
    let quotes = is(0, b'"') & (!after_backslash | is(2, b'\\'));
    (quotes.to_bitmask(), (after_backslash & (is(0, b'u') | is(0, b'/'))).to_bitmask())
}

/// `start` is just after the opening quote.
pub(super) fn string(body: &[u8], start: usize) -> Option<Extent> {
    let mut has_other_spellings = false;
    for at in (start..body.len()).step_by(LANES) {
        let (mut quotes, escapes) = notable_bytes(body, at);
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
