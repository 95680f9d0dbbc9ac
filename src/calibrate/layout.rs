//! Finds out whether a live worker has sliding windows or recurrent state, and what they take.
//!
//! Its hits tell how much of a prompt's end is kept. The pool that it publishes is not the memory
//! that it has, so that comes from how its gauge of KV usage grows with a request's length.

use super::probes::Prober;
use crate::engine::Profile;
use crate::experiment::failure::Failure;

/// Well past any model's window, and short enough to be quick.
const LONGEST_PROBE: u32 = 16_384;
const FEWEST_PAGES: u32 = 4;

/// Gives a hybrid worker's profile its layout and its real pool. Returns a warning if that failed.
pub(super) async fn probe(
    prober: &Prober<'_>,
    profile: &mut Profile,
    longest_prompt: u32,
) -> Result<Option<String>, Failure> {
    // An engine that hits to the token, as llama.cpp does, has no pages to probe.
    let Some(page) = prober.hit_alignment().filter(|&tokens| tokens > 1) else { return Ok(None) };
    let most_pages = ((longest_prompt - 1) / page).min(FEWEST_PAGES.max(LONGEST_PROBE / page));
    if most_pages < 2 || prober.keeps_first_page(page, most_pages).await? {
        return Ok(None);
    }
    tracing::info!("measuring a hybrid model's checkpoints");
    let mut kept_pages = 1;
    let mut too_many = most_pages;
    while too_many - kept_pages > 1 {
        let middle = kept_pages.midpoint(too_many);
        if prober.keeps_first_page(page, middle).await? {
            kept_pages = middle;
        } else {
            too_many = middle;
        }
    }
    let mut usage = [0.0; 3];
    for (reading, pages) in usage.iter_mut().zip([0, kept_pages, most_pages]) {
        *reading = prober.kv_usage(page, pages).await?.unwrap_or(f64::NAN);
    }
    let Some(hybrid) = from_usage(profile, page, [kept_pages, most_pages], usage) else {
        return Ok(Some(
            "it hits only at checkpoints, as a hybrid model does, but its `vllm:kv_cache_usage_perc` didn't \
             give their size. The profile has full attention, so real hit rates may be lower: copy \
             `checkpoint_tokens` and `window_tokens` from an estimate by --model-config"
                .to_owned(),
        ));
    };
    *profile = hybrid;
    Ok(None)
}

/// `usage` is that of one request with no whole page, with a checkpoint's pages, and with more.
fn from_usage(
    published: &Profile,
    page_tokens: u32,
    [kept_pages, most_pages]: [u32; 2],
    [empty, at_kept, at_most]: [f64; 3],
) -> Option<Profile> {
    let page = f64::from(page_tokens);
    let pool = f64::from(most_pages - kept_pages) * page / (at_most - at_kept);
    // A window grows with a short prompt, beside its KV. A recurrent state doesn't.
    let window_tokens = kept_pages * page_tokens;
    let window = (at_kept - empty) * pool - f64::from(window_tokens);
    let state = empty * pool - page;
    let is_window = window > state / 2.0;
    // A request with no whole page holds one page of its window, which may be the shorter kind.
    let per_kv_page = (window / f64::from(kept_pages) / state).round() as u32;
    let has_shorter_pages = is_window && per_kv_page > 1 && page_tokens.is_multiple_of(per_kv_page);
    let with_async = |async_scheduling| {
        let profile = Profile {
            page_tokens,
            kv_tokens: (pool + page).round() as u32,
            checkpoint_tokens: if is_window { window } else { state }.round() as u32,
            window_tokens: if is_window { window_tokens } else { 0 },
            window_page_tokens: if has_shorter_pages { page_tokens / per_kv_page } else { 0 },
            async_scheduling,
            ..published.clone()
        };
        profile.checked().ok().filter(Profile::is_hybrid)
    };
    // Async scheduling doubles the windows that a prefill holds, which shows in the published pool.
    let error = |profile: &Profile| profile.published_kv_tokens().abs_diff(published.kv_tokens);
    [false, true].into_iter().filter_map(with_async).min_by_key(error)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gauge_that_is_missing_or_does_not_grow_gives_no_layout() {
        let published = Profile::untimed(100_000, 8192, 2048, 8);
        let layout = |usage| from_usage(&published, 100, [1, 11], usage);
        let state = layout([0.004, 0.005, 0.015]).unwrap();
        assert_eq!(
            [state.kv_tokens, state.checkpoint_tokens, state.window_tokens],
            [100_100, 300, 0]
        );
        for usage in [[f64::NAN, 0.005, 0.015], [0.1, 0.1, 0.1], [0.3, 0.2, 0.1]] {
            assert_eq!(layout(usage), None, "{usage:?}");
        }
    }
}
