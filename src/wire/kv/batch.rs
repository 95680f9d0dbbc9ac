//! A message's msgpack payload, reduced to the events that decide a prefix hit.

use std::fmt;

use serde::de::value::MapAccessDeserializer;
use serde::de::{Error, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

use crate::prefix::hash_bytes;

/// An image's extra key, the deepest value known, lies six levels down.
const MAX_DEPTH: usize = 16;
/// The kinds of cache that keep every block of a prefix, as a sliding window does not.
const WHOLE_PREFIX_KINDS: [&str; 3] = ["full_attention", "mla_attention", "sink_full_attention"];

#[derive(Debug, PartialEq)]
pub(crate) struct Batch {
    pub rank: Option<u32>,
    pub events: Vec<Event>,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Event {
    Stored(Stored),
    Removed { hashes: Vec<u64>, group: u32 },
    Cleared,
}

/// A run of blocks, each the child of the last, that token ids alone tell apart.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Stored {
    /// The engine's own, which mean nothing but identity here.
    pub hashes: Vec<u64>,
    pub parent: Option<u64>,
    /// Exactly `block_tokens` for each hash.
    pub token_ids: Vec<u32>,
    /// At least 1.
    pub block_tokens: usize,
    pub adapter: Option<String>,
    /// Only with no parent.
    pub salt: Option<String>,
    /// The layers that these blocks are for.
    pub group: u32,
}

/// Leaves out events of unknown types, those about offloaded blocks or a sliding window's, and
/// blocks that depend on more than token ids, an adapter and a salt.
pub(crate) fn decode_batch(payload: &[u8]) -> Result<Batch, rmp_serde::decode::Error> {
    let mut decoder = rmp_serde::Deserializer::from_read_ref(payload);
    decoder.set_max_depth(MAX_DEPTH);
    decoder.deserialize_seq(BatchVisitor)
}

/// The fields of every type of event, under vLLM's names.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Fields {
    r#type: String,
    block_hashes: Vec<Hash>,
    parent_block_hash: Option<Hash>,
    token_ids: Vec<u32>,
    block_size: usize,
    lora_id: Option<i64>,
    medium: Option<String>,
    lora_name: Option<String>,
    extra_keys: Option<Vec<Option<Vec<ExtraKey>>>>,
    group_idx: Option<u32>,
    kv_cache_spec_kind: Option<String>,
    locality: Option<String>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum ExtraKey {
    Text(String),
    Other(IgnoredAny),
}

impl Fields {
    fn into_event(mut self) -> Option<Event> {
        let on_device = self.medium.as_deref().is_none_or(|medium| medium == "GPU")
            && self.locality.as_deref() != Some("REMOTE");
        let hashes = self.block_hashes.drain(..).map(|hash| hash.0).collect();
        let group = self.group_idx.unwrap_or(0);
        match &*self.r#type {
            "BlockStored" if on_device => self.into_stored(hashes, group).map(Event::Stored),
            "BlockRemoved" if on_device => Some(Event::Removed { hashes, group }),
            "AllBlocksCleared" if on_device => Some(Event::Cleared),
            _ => None,
        }
    }

    fn into_stored(self, mut hashes: Vec<u64>, group: u32) -> Option<Stored> {
        let Self { mut token_ids, block_size, lora_name: adapter, .. } = self;
        if self.kv_cache_spec_kind.is_some_and(|kind| !WHOLE_PREFIX_KINDS.contains(&&*kind))
            || (self.lora_id.is_some() && adapter.is_none())
            || token_ids.is_empty()
            || hashes.len().checked_mul(block_size) != Some(token_ids.len())
        {
            return None;
        }
        let parent = self.parent_block_hash.map(|hash| hash.0);
        let mut salt = None;
        for (index, keys) in self.extra_keys.iter().flatten().enumerate() {
            // An adapter's name comes first among every block's keys.
            match keys.as_deref().and_then(|keys| keys.get(usize::from(adapter.is_some())..)) {
                None | Some([]) => {}
                Some([ExtraKey::Text(text)]) if index == 0 && parent.is_none() => {
                    salt = Some(text.clone());
                }
                Some(_) => {
                    hashes.truncate(index);
                    break;
                }
            }
        }
        token_ids.truncate(hashes.len() * block_size);
        Some(Stored { hashes, parent, token_ids, block_tokens: block_size, adapter, salt, group })
    }
}

/// An array's next element. Defaults at its end are left off, and newer releases add to it.
fn next<'de, T: Deserialize<'de> + Default, A: SeqAccess<'de>>(
    array: &mut A,
) -> Result<T, A::Error> {
    Ok(array.next_element()?.unwrap_or_default())
}

struct BatchVisitor;

impl<'de> Visitor<'de> for BatchVisitor {
    type Value = Batch;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an array of a time, events and a rank")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut array: A) -> Result<Batch, A::Error> {
        let _time: IgnoredAny = next(&mut array)?;
        let events: Vec<AnyEvent> =
            array.next_element()?.ok_or_else(|| Error::missing_field("events"))?;
        let rank = next(&mut array)?;
        IgnoredAny.visit_seq(array)?;
        Ok(Batch { rank, events: events.into_iter().filter_map(|event| event.0).collect() })
    }
}

struct AnyEvent(Option<Event>);

impl<'de> Deserialize<'de> for AnyEvent {
    fn deserialize<D: Deserializer<'de>>(decoder: D) -> Result<Self, D::Error> {
        decoder.deserialize_any(EventVisitor).map(|fields| Self(fields.into_event()))
    }
}

struct EventVisitor;

impl<'de> Visitor<'de> for EventVisitor {
    type Value = Fields;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an event, as a map or as an array that begins with its type")
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Fields, A::Error> {
        Fields::deserialize(MapAccessDeserializer::new(map))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut array: A) -> Result<Fields, A::Error> {
        let mut fields = Fields { r#type: next(&mut array)?, ..Fields::default() };
        match &*fields.r#type {
            "BlockStored" => {
                fields.block_hashes = next(&mut array)?;
                fields.parent_block_hash = next(&mut array)?;
                fields.token_ids = next(&mut array)?;
                fields.block_size = next(&mut array)?;
                fields.lora_id = next(&mut array)?;
                fields.medium = next(&mut array)?;
                fields.lora_name = next(&mut array)?;
                fields.extra_keys = next(&mut array)?;
                fields.group_idx = next(&mut array)?;
                fields.kv_cache_spec_kind = next(&mut array)?;
            }
            "BlockRemoved" => {
                fields.block_hashes = next(&mut array)?;
                fields.medium = next(&mut array)?;
                fields.group_idx = next(&mut array)?;
            }
            _ => {}
        }
        IgnoredAny.visit_seq(array)?;
        Ok(fields)
    }
}

struct Hash(u64);

impl<'de> Deserialize<'de> for Hash {
    fn deserialize<D: Deserializer<'de>>(decoder: D) -> Result<Self, D::Error> {
        decoder.deserialize_any(HashVisitor).map(Self)
    }
}

struct HashVisitor;

impl Visitor<'_> for HashVisitor {
    type Value = u64;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a block's hash, as an integer or as bytes")
    }

    fn visit_u64<E>(self, hash: u64) -> Result<u64, E> {
        Ok(hash)
    }

    fn visit_i64<E>(self, hash: i64) -> Result<u64, E> {
        Ok(hash.cast_unsigned())
    }

    fn visit_bytes<E>(self, hash: &[u8]) -> Result<u64, E> {
        Ok(hash_bytes(0, hash))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;
    use crate::wire::kv::captured_messages;

    fn decode(events: Value) -> Vec<Event> {
        decode_batch(&rmp_serde::to_vec(&json!([0.5, events])).unwrap()).unwrap().events
    }

    /// Two blocks of two tokens, with these fields changed.
    fn store(changes: Value) -> Vec<Event> {
        let mut event = json!({"block_hashes": [7, 8], "token_ids": [1, 2, 3, 4], "block_size": 2, "type": "BlockStored"});
        event.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        decode(json!([event]))
    }

    fn stored() -> Stored {
        let (hashes, token_ids) = (vec![7, 8], vec![1, 2, 3, 4]);
        Stored { hashes, token_ids, block_tokens: 2, ..Stored::default() }
    }

    #[test]
    fn vllms_own_messages_are_read() {
        let batches: Vec<Batch> =
            captured_messages().iter().map(|m| decode_batch(&m.payload).unwrap()).collect();
        let salted = Stored {
            hashes: vec![158587027064618347, 1527173126770996547],
            token_ids: (1000..1064).collect(),
            block_tokens: 32,
            salt: Some("tenant-a".to_owned()),
            ..Stored::default()
        };
        assert_eq!(batches[3], Batch { rank: Some(0), events: vec![Event::Stored(salted)] });
        let removed = Event::Removed { hashes: vec![9939604838047613594], group: 0 };
        assert_eq!((&batches[5].events[0], &batches[6].events[0]), (&removed, &Event::Cleared));
    }

    #[test]
    fn arrays_of_any_length_say_what_maps_do() {
        let events = decode(json!([
            ["BlockStored", [7, 8], null, [1, 2, 3, 4], 2],
            ["BlockStored", [7, 8], -1, [1, 2, 3, 4], 2, null, "GPU", null, null, 3, null, {"new": []}],
            ["BlockRemoved", [7], "CPU"],
            ["BlockPinned", "anything"],
            ["BlockRemoved", [8], "GPU", 3, "LOCAL"],
            ["AllBlocksCleared"],
        ]));
        let expected = [
            Event::Stored(stored()),
            Event::Stored(Stored { parent: Some(u64::MAX), group: 3, ..stored() }),
            Event::Removed { hashes: vec![8], group: 3 },
            Event::Cleared,
        ];
        assert_eq!(events, expected);
    }

    #[test]
    fn hashes_may_be_bytes() {
        let payload = b"\x92\x00\x91\x92\xacBlockRemoved\x93\xc4\x02ab\xc4\x02cd\xc4\x02ab";
        let [Event::Removed { hashes, .. }] = &decode_batch(payload).unwrap().events[..] else {
            panic!("not one removal")
        };
        assert!(hashes[0] == hashes[2] && hashes[0] != hashes[1]);
    }

    #[test]
    fn an_adapter_and_a_salt_are_told_apart_and_an_image_ends_the_run() {
        let named = |name: &str| Some(name.to_owned());
        assert_eq!(
            store(json!({"lora_name": "a", "extra_keys": [["a", "s"], ["a"]], "new": [{}]})),
            [Event::Stored(Stored { adapter: named("a"), salt: named("s"), ..stored() })]
        );
        assert_eq!(
            store(json!({"extra_keys": [null, [["image", 0]]]})),
            [Event::Stored(Stored { hashes: vec![7], token_ids: vec![1, 2], ..stored() })]
        );
    }

    #[test]
    fn stores_that_promise_no_hit_are_left_out() {
        for changes in [
            json!({"medium": "CPU"}),
            json!({"locality": "REMOTE"}),
            json!({"kv_cache_spec_kind": "sliding_window"}),
            json!({"lora_id": 1}),
            json!({"block_size": 3}),
            json!({"block_size": 0, "token_ids": []}),
        ] {
            assert_eq!(store(changes.clone()), [], "{changes}");
        }
    }

    #[test]
    fn deep_nesting_and_false_lengths_are_errors() {
        for payload in [&[0x91; 100_000][..], b"\x92\x00\xdd\xff\xff\xff\xff", b"\x91\x00", b""] {
            assert!(decode_batch(payload).is_err());
        }
    }

    proptest! {
        #![proptest_config(crate::seeded_cases(500))]

        #[test]
        fn whatever_is_read_from_a_damaged_message_has_ids_for_each_block(
            message in 0..7_usize,
            damage in proptest::collection::vec(any::<(prop::sample::Index, u8)>(), 1..4),
        ) {
            let mut payload = captured_messages()[message].payload.to_vec();
            for (place, byte) in damage {
                *place.get_mut(&mut payload) = byte;
            }
            for event in decode_batch(&payload).into_iter().flat_map(|batch| batch.events) {
                if let Event::Stored(Stored { hashes, token_ids, block_tokens, .. }) = event {
                    prop_assert!(block_tokens > 0 && hashes.len() * block_tokens == token_ids.len());
                }
            }
        }
    }
}
