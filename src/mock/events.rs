//! The engine's cache changes, worded as vLLM's KV events.

use std::ops::Range;

use serde_json::{Value, json};

use crate::engine::CacheChange;
use crate::prefix::Prefix;

#[derive(Debug, Clone)]
pub(super) struct Prompt {
    pub token_ids: Vec<u32>,
    pub salt: Option<String>,
    /// A block for each page.
    pub prefix: Prefix,
}

impl Prompt {
    fn stored(&self, run: Range<usize>) -> Value {
        let (blocks, size) = (self.prefix.blocks(), self.prefix.block_len(0) as usize);
        let extra_keys =
            |block| if block == 0 { self.salt.as_ref().map(|salt| [salt]) } else { None };
        json!({
            "type": "BlockStored",
            "block_hashes": Vec::from_iter(blocks[run.clone()].iter().map(|block| block.hash)),
            "parent_block_hash": run.start.checked_sub(1).map(|parent| blocks[parent].hash),
            "token_ids": self.token_ids[run.start * size..run.end * size],
            "block_size": size,
            "lora_id": null,
            "medium": "GPU",
            "lora_name": null,
            "extra_keys": Vec::from_iter(run.map(extra_keys)),
            "group_idx": 0,
            "kv_cache_spec_kind": "full_attention",
        })
    }
}

/// One event for each run of a prompt's blocks, and one for every other change.
pub(super) fn events<'a>(
    changes: &[CacheChange],
    prompt_of: impl Fn(u64) -> Option<&'a Prompt>,
) -> Vec<Value> {
    let runs = changes.chunk_by(|&before, &after| match before {
        CacheChange::Stored { request, block } => {
            after == CacheChange::Stored { request, block: block + 1 }
        }
        _ => false,
    });
    let event = |run: &[CacheChange]| match run[0] {
        CacheChange::Stored { request, block } => {
            Some(prompt_of(request)?.stored(block..block + run.len()))
        }
        CacheChange::Evicted { hash } => Some(
            json!({"type": "BlockRemoved", "block_hashes": [hash], "medium": "GPU", "group_idx": 0}),
        ),
        CacheChange::Cleared => Some(json!({"type": "AllBlocksCleared"})),
    };
    runs.filter_map(event).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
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

    #[test]
    fn each_event_is_vllms_but_for_its_hashes() {
        let token_ids: Vec<u32> = (1000..1068).collect();
        let prefix = paged(&token_ids, "tenant-a", 32);
        let prompt = Prompt { token_ids, salt: Some("tenant-a".to_owned()), prefix };
        let stored = |block| CacheChange::Stored { request: 0, block };
        let changes = [
            stored(0),
            stored(1),
            stored(1),
            CacheChange::Evicted { hash: 1 },
            CacheChange::Cleared,
        ];
        let real = [3, 1, 5, 6].map(|index| {
            let batch: Value = rmp_serde::from_slice(&captured_messages()[index].payload).unwrap();
            unhashed(batch[1][0].clone())
        });
        let ours = events(&changes, |_| Some(&prompt));
        assert_eq!(Vec::from_iter(ours.into_iter().map(unhashed)), real);
    }
}
