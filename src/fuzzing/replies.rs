//! What workers answer: HTTP framing, streams, plain replies, errors and lists of models.

use crate::transport::read_in_pieces;
use crate::wire::{Api, ReplyWatcher, fault_in, parse_models};

/// What is seen of a reply doesn't depend on how its bytes were cut into reads.
pub fn replies(body: &[u8]) {
    let watchers = [
        ReplyWatcher::skimming,
        ReplyWatcher::by_choice,
        || ReplyWatcher::reading(true),
        || ReplyWatcher::plain(Api::Responses),
        || ReplyWatcher::plain(Api::Generate),
    ];
    for new in watchers {
        let watch = |read_bytes: usize| {
            let mut watcher = new();
            body.chunks(read_bytes).for_each(|read| watcher.feed(read));
            let unfinished = watcher.unfinished_bytes();
            watcher.finish();
            (watcher.progress().clone(), unfinished)
        };
        let whole = watch(usize::MAX);
        assert!(whole.0.token_events <= whole.0.events);
        for read_bytes in [1, 2 + body.len() % 61] {
            assert_eq!(watch(read_bytes), whole, "in reads of {read_bytes}");
        }
    }
    assert_eq!(read_in_pieces(body, 1), read_in_pieces(body, usize::MAX));
    fault_in(body);
    assert!(parse_models(body).is_none_or(|models| !models.is_empty()));
}
