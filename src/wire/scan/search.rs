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

type Window = [u8; BEHIND + LANES];

/// The bytes from just before `at`, with zeros where the body has none.
#[cold]
fn padded_window(body: &[u8], at: usize) -> Window {
    let (mut padded, from) = ([0; BEHIND + LANES], at.saturating_sub(BEHIND));
    let present = &body[from..body.len().min(at + LANES)];
    padded[BEHIND - (at - from)..][..present.len()].copy_from_slice(present);
    padded
}

/// A bit for each quote that may not be escaped, and one for each `\u` and `\/`.
#[inline(always)]
fn notable_bytes(window: &Window) -> (u32, u32) {
    let [twice_before, before, here] = [&window[..], &window[1..], &window[2..]];
    let after_backslash = is(before, b'\\');
    let quotes = is(here, b'"') & (!after_backslash | is(twice_before, b'\\'));
    (quotes.to_bitmask(), (after_backslash & (is(here, b'u') | is(here, b'/'))).to_bitmask())
}

#[inline(always)]
fn is(bytes: &[u8], wanted: u8) -> u8x16 {
    u8x16::from_array(*bytes.first_chunk().unwrap_or(&[0; LANES])).simd_eq(u8x16::splat(wanted))
}

/// `start` is just after the opening quote.
pub(super) fn string(body: &[u8], start: usize) -> Option<Extent> {
    let mut has_other_spellings = false;
    for at in (start..body.len()).step_by(LANES) {
        let (mut quotes, escapes) =
            match body.get(at.wrapping_sub(BEHIND)..).and_then(<[u8]>::first_chunk) {
                Some(window) => notable_bytes(window),
                None => notable_bytes(&padded_window(body, at)),
            };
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
