//! The engine's cache changes, worded as vLLM's KV events.

use serde_json::{Value, json};

use super::tokens::GENERATED_ID;
use crate::engine::{CacheChange, Page, Profile, StoredPage};
use crate::prefix::Prefix;

#[derive(Debug, Clone)]
pub(super) struct Prompt {
    pub token_ids: Vec<u32>,
    pub salt: Option<String>,
    pub session: Option<String>,
    /// A block for each page.
    pub prefix: Prefix,
}

impl Prompt {
    /// As in vLLM, a checkpoint's event has the ids of its whole step, and hashes for only a few.
    fn stored(&self, run: &[&StoredPage], profile: &Profile) -> Option<Value> {
        let first = run.first()?;
        let last = run.last()?;
        let id_at = |at: u32| self.token_ids.get(at as usize).copied().unwrap_or(GENERATED_ID);
        let (kind, block_size) = match first.page.is_checkpoint.then_some(profile.window_tokens) {
            None => ("full_attention", profile.page_tokens),
            Some(0) => ("mamba", profile.page_tokens),
            Some(_) => ("sliding_window", profile.checkpoint_page_tokens()),
        };
        let salt = self.salt.as_ref().map(|salt| [salt]);
        let extra_keys = |stored: &&StoredPage| salt.filter(|_| stored.tokens.end == block_size);
        let mut event = json!({
            "type": "BlockStored",
            "block_hashes": Vec::from_iter(run.iter().map(|stored| stored.page.hash)),
            "parent_block_hash": first.parent,
            "token_ids": Vec::from_iter((first.tokens.start..last.tokens.end).map(id_at)),
            "block_size": block_size,
            "lora_id": null,
            "medium": "GPU",
            "lora_name": null,
            "extra_keys": Vec::from_iter(run.iter().map(extra_keys)),
            "group_idx": group_of(first.page),
            "kv_cache_spec_kind": kind,
        });
        if kind == "sliding_window" {
            event["kv_cache_spec_sliding_window"] = profile.window_tokens.into();
        }
        if let Some(session) = &self.session {
            event["session_id"] = session.as_str().into();
        }
        Some(event)
    }
}

fn group_of(page: Page) -> u8 {
    page.is_checkpoint.into()
}

fn removed(page: Page, medium: &str) -> Value {
    json!({
        "type": "BlockRemoved", "block_hashes": [page.hash], "medium": medium,
        "group_idx": group_of(page),
    })
}

/// By default the tier's events hold only a hash.
fn offloaded(page: Page) -> Value {
    json!({
        "type": "BlockStored", "block_hashes": [page.hash], "parent_block_hash": null,
        "token_ids": [], "block_size": 0, "lora_id": null, "medium": "CPU", "lora_name": null,
        "group_idx": group_of(page),
    })
}

fn stored_page(change: &CacheChange) -> Option<&StoredPage> {
    if let CacheChange::Stored(stored) = change { Some(stored) } else { None }
}

/// One event for each run of a prompt's pages, and one for every other change. The tier's come last.
pub(super) fn events<'a>(
    changes: Vec<CacheChange>,
    profile: &Profile,
    prompt_of: impl Fn(u64) -> Option<&'a Prompt>,
) -> Vec<Value> {
    let (mut changes, of_tier): (Vec<_>, Vec<_>) = changes.into_iter().partition(|change| {
        !matches!(change, CacheChange::Offloaded(_) | CacheChange::EvictedFromTier(_))
    });
    changes.extend(of_tier);
    let continues = |before: &StoredPage, after: &StoredPage| {
        let prompt_tokens = prompt_of(after.request).map_or(0, |prompt| prompt.prefix.tokens());
        before.request == after.request
            && before.page.is_checkpoint == after.page.is_checkpoint
            && after.tokens.end <= prompt_tokens
            && (after.page.is_checkpoint || after.parent == Some(before.page.hash))
    };
    let runs = changes.chunk_by(|before, after| {
        stored_page(before).zip(stored_page(after)).is_some_and(|(a, b)| continues(a, b))
    });
    let event = |run: &[CacheChange]| match run[0] {
        CacheChange::Stored(StoredPage { request, .. }) => {
            prompt_of(request)?.stored(&Vec::from_iter(run.iter().filter_map(stored_page)), profile)
        }
        CacheChange::Evicted(page) => Some(removed(page, "GPU")),
        CacheChange::Offloaded(page) => Some(offloaded(page)),
        CacheChange::EvictedFromTier(page) => Some(removed(page, "CPU")),
        CacheChange::Cleared => Some(json!({"type": "AllBlocksCleared"})),
    };
    runs.filter_map(event).collect()
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::engine::{Engine, Sequence};
    use crate::mock::tokens::paged;
    use crate::wire::kv::captured_messages;

    /// With each hash replaced by whether there is one.
    fn unhashed(mut event: Value) -> Value {
        for (key, value) in event.as_object_mut().unwrap() {
            match &**key {
                "block_hashes" => *value = value.as_array().unwrap().len().into(),
                "parent_block_hash" => *value = value.is_u64().into(),
                _ => {}
            }
        }
        event
    }

    /// All that an engine publishes for 68 tokens and this many more of output.
    fn published(profile: &str, session: Option<&str>, output_tokens: u32) -> Vec<Value> {
        let mut profile: toml::Table = profile.parse().unwrap();
        profile.insert("page_tokens".to_owned(), 32.into());
        let mut whole = toml::Table::try_from(Profile::preset("h20").unwrap()).unwrap();
        whole.extend(profile);
        let profile: Profile = whole.try_into().unwrap();
        let token_ids: Vec<u32> = (1000..1068).collect();
        let prefix = paged(&token_ids, "tenant-a", 32);
        let mut engine = Engine::new(profile.clone());
        engine.note_cache_changes();
        engine.submit(Duration::ZERO, Sequence::new(0, prefix.clone(), output_tokens));
        engine.advance(Duration::from_secs(100), &mut Vec::new());
        let salt = Some("tenant-a".to_owned());
        let session = session.map(str::to_owned);
        let prompt = Prompt { token_ids, salt, session, prefix };
        events(engine.cache_changes(), &profile, |_| Some(&prompt))
    }

    fn each(events: &[Value], key: &str) -> Value {
        events.iter().map(|event| event[key].clone()).collect()
    }

    #[test]
    fn each_event_is_vllms_but_for_its_hashes() {
        let real = [3, 5, 6].map(|index| {
            let batch: Value = rmp_serde::from_slice(&captured_messages()[index].payload).unwrap();
            unhashed(batch[1][0].clone())
        });
        let changes = vec![
            CacheChange::Evicted(Page { hash: 1, is_checkpoint: false }),
            CacheChange::Cleared,
        ];
        let others = events(changes, &Profile::preset("h20").unwrap(), |_| None);
        let ours = published("", None, 1).into_iter().chain(others);
        assert_eq!(Vec::from_iter(ours.map(unhashed)), real);
    }

    #[test]
    fn output_is_announced_a_page_at_a_time_under_the_prompts_session() {
        let events = published("", Some("s"), 70);
        assert_eq!(each(&events, "session_id"), json!(["s", "s", "s"]));
        assert_eq!(events[1]["parent_block_hash"], events[0]["block_hashes"][1]);
        assert_eq!(events[2]["parent_block_hash"], events[1]["block_hashes"][0]);
        assert_eq!(events[2]["token_ids"], json!(vec![GENERATED_ID; 32]));
    }

    #[test]
    fn a_state_has_the_hash_of_its_last_block_and_the_tier_gives_only_hashes() {
        let events = published("checkpoint_tokens = 32\noffload_tokens = 9000000", None, 1);
        assert_eq!(each(&events, "medium"), json!(["GPU", "GPU", "CPU", "CPU", "CPU"]));
        assert_eq!(each(&events, "group_idx"), json!([1, 0, 1, 0, 0]));
        let state = &events[0];
        let last_block = &events[1]["block_hashes"][1];
        assert_eq!(state["kv_cache_spec_kind"], "mamba");
        assert_eq!(state["block_hashes"], json!([last_block]));
        assert_eq!(state["token_ids"], events[1]["token_ids"]);
        assert_eq!(events[4]["block_hashes"], json!([last_block]));
        assert_eq!(events[4]["token_ids"], json!([]));
    }
}
